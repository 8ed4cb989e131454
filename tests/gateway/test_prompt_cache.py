"""Calls that share a prompt pay to cache it once, and a wrong guess costs only a short wait."""

import asyncio
import base64
import random
from dataclasses import replace

import pytest

from bench.provider import Error, Limit
from bench.rig import sample_text
from bench.rig.clockwork import FakeProvider, World, now, on_fake_clock
from bench.rig.spec import Endpoint
from bench.scenarios.conversations import MARK, Conversation
from bench.scenarios.fake_clock import run_on_fake_clock
from bench.scenarios.model import TrialSpec
from bench.scenarios.vendors import CLAUDE, GPT
from tests.gateway.agents_kit import with_rig

DOCUMENT = sample_text.of_tokens(random.Random(1), 8000)
SHORT_OF_INPUT = {
    "retry-after": "20",
    "anthropic-ratelimit-input-tokens-limit": "20000",
    "anthropic-ratelimit-input-tokens-remaining": "1000",
}


@pytest.mark.parametrize(
    "scenario", ["fanout", "fanout-streamed", "fanout-counted", "agents-translated", "agents-keys", "growing"]
)
def test_whole_agents_meet_their_goals(scenario):
    result = run_on_fake_clock(TrialSpec(scenario, "tidegate", seed=7, size=0.5))
    assert result.met, [str(check) for check in result.checks]


def question(number, api="messages", marked=True, document=DOCUMENT):
    return Conversation(document, f"Question {number}").fields(api, 0, marked=marked)


async def herd(rig, count=6, api="messages", marked=True, **request):
    return await asyncio.gather(
        *(rig.ask(question(n, api, marked), api=api, **request) for n in range(count))
    )


def writes(sim):
    return sum(call.cache.written > 1000 for call in sim.calls if call.status == 200)


@with_rig
async def test_one_call_writes_and_a_later_herd_does_not_wait(rig):
    sim = await rig.start(CLAUDE)
    assert sorted(map(round, await herd(rig))) == [2] + [4] * 5
    await asyncio.sleep(200)
    assert (set(map(round, await herd(rig))), writes(sim)) == ({2}, 1)


@pytest.mark.parametrize(
    ("setup", "asked"),
    [
        ({"route": {"warm_wait": "off"}}, {}),
        ({"settings": {"jobs": {"urgent": {"priority": "high"}}}}, {"job": "urgent"}),
        ({}, {"marked": False}),
    ],
    ids=["off", "high priority", "no marks"],
)
@with_rig
async def test_calls_that_wait_for_no_cache(rig, setup, asked):
    await rig.start(CLAUDE, **setup)
    assert max(await herd(rig, 4, **asked)) < 2.1


@with_rig
async def test_calls_that_share_only_a_small_part_do_not_wait(rig):
    await rig.start(CLAUDE)
    own = [Conversation(DOCUMENT[:8000], f"{n} {DOCUMENT}", ["page"]) for n in range(4)]
    assert (
        max(await asyncio.gather(*(rig.ask(each.fields("messages", 0, marked=True)) for each in own))) < 2.1
    )


@pytest.mark.parametrize(("timeout", "wait"), [(None, 15), (70, 7)])
@with_rig
async def test_the_wait_for_a_slow_first_call_is_bounded(rig, timeout, wait):
    await rig.start(CLAUDE, latency=50.0)
    assert sorted(map(round, await herd(rig, 3, timeout=timeout))) == [50, 50 + wait, 50 + wait]


@with_rig
async def test_if_the_first_call_fails_another_takes_its_place(rig):
    sim = await rig.start(CLAUDE)
    sim.script(Error(529, "Overloaded"))
    assert max(await herd(rig)) < 6
    assert writes(sim) == 1


@with_rig
async def test_a_provider_that_caches_nothing_costs_one_wait(rig):
    await rig.start(CLAUDE, cache=None)
    assert max(await herd(rig)) < 4.5
    assert max(await herd(rig)) < 2.5


@with_rig
async def test_a_translation_is_marked_for_a_herd_and_not_for_a_lone_call(rig):
    sim = await rig.start(CLAUDE)
    await rig.ask(question(0, "chat", False, DOCUMENT[::-1]), api="chat")
    assert b"cache_control" not in sim.calls[0].raw
    await herd(rig, api="chat", marked=False)
    assert (writes(sim), sum(bool(call.cache.read) for call in sim.calls)) == (1, 5)


@pytest.mark.parametrize("preset", ["anthropic", "none"])
@with_rig
async def test_a_provider_that_counts_cache_reads_after_all_is_not_flooded(rig, preset):
    counting = replace(CLAUDE.cache, reads_count=True)
    provider = {"preset": preset, "dialect": "anthropic"}
    sim = await rig.start(CLAUDE, provider, cache=counting, limits=[Limit("input", 150_000)])
    assert max(await herd(rig, 50)) < 1.1 * (50 * 8000 - 150_000) / 2500 + 4
    assert sum(call.status == 429 for call in sim.calls) <= 5


@with_rig
async def test_a_provider_with_no_preset_is_found_to_count_no_cache_reads(rig):
    await rig.start(CLAUDE, {"preset": "none", "dialect": "anthropic"}, limits=[Limit("input", 150_000)])
    assert max(await herd(rig, 80)) < 10


@with_rig
async def test_a_cached_prompt_may_be_longer_than_a_declared_limit(rig):
    await rig.start(CLAUDE, {"limits": {"itpm": 6000}})
    await rig.ask(question(0))
    await asyncio.sleep(90)
    assert max(await herd(rig)) < 5


@with_rig
async def test_a_cache_that_has_gone_passes_no_cap(rig):
    sim = await rig.start(CLAUDE, {"limits": {"usd": "0.5/day"}}, cache=replace(CLAUDE.cache, life=5.0))
    await herd(rig)
    await asyncio.sleep(10)
    outcomes = await asyncio.gather(*(rig.ask(question(n)) for n in range(40)), return_exceptions=True)
    assert sum(isinstance(outcome, float) for outcome in outcomes) >= 10
    assert sim.bill <= 0.5


@with_rig
async def test_nothing_is_hashed_for_a_provider_that_has_shown_no_cache(rig, monkeypatch):
    monkeypatch.setattr("proxy.gateway.prompt_cache.read_prefixes", None)
    await rig.start(GPT, {"preset": "none"}, cache=None)
    assert max(await herd(rig, 4, "chat", False)) < 2.1


@with_rig
async def test_a_new_conversation_that_is_refused_does_not_hold_up_a_cached_one(rig):
    sim = await rig.start(CLAUDE, limits=[Limit("input", 20_000)])
    await rig.ask(question(0))
    sim.script(Error(429, "Too many input tokens", headers=SHORT_OF_INPUT))
    cold = asyncio.create_task(rig.ask(question(1, document=DOCUMENT[::-1][:16000])))
    await asyncio.sleep(1)
    assert await rig.ask(question(2)) < 2.5
    assert await cold > 20


def text(words, mark=MARK):
    return {"type": "text", "text": words} | mark


def turns(*contents):
    """The user's turns, with an answer between each and the next."""
    answer = {"role": "assistant", "content": "Go on."}
    return [turn for content in contents for turn in (answer, {"role": "user", "content": content})][1:]


def with_changing_note(turn):
    note = text(f"x-anthropic-billing-header: cc_version=2.1.80; cch={turn:05x};", {})
    return {"system": [note, text(DOCUMENT)], "messages": turns(*["Next."] * turn, [text("Next.")])}


def with_only_the_last_turn_as_a_block(turn):
    *earlier, last = [DOCUMENT, *["Next."] * turn]
    return {"messages": turns(*earlier, [text(last)])}


def with_screenshots(turn):
    data = (base64.b64encode(random.Random(n).randbytes(150_000)).decode() for n in range(turn))
    sources = ({"type": "base64", "media_type": "image/png", "data": each} for each in data)
    shots = ([{"type": "image", "source": source}] for source in sources)
    return {"messages": turns(DOCUMENT, *shots)} | MARK


@pytest.mark.parametrize(
    ("body", "api"),
    [
        (with_changing_note, "messages"),
        (with_only_the_last_turn_as_a_block, "messages"),
        (with_only_the_last_turn_as_a_block, "chat"),
        (with_screenshots, "messages"),
    ],
)
@with_rig
async def test_a_cached_turn_does_not_wait_however_its_agent_writes_it(rig, body, api):
    await rig.start(CLAUDE, limits=[Limit("input", 12_000)])
    assert max([await rig.ask(body(turn), api=api) for turn in range(4)]) < 2.5


@with_rig
async def test_a_conversation_goes_on_at_once_at_a_replica_that_has_not_seen_it(rig):
    sim = await rig.start(CLAUDE, limits=[Limit("input", 30_000)])
    talks = [Conversation(f"{n} {DOCUMENT}", "Read it.", ["page"]) for n in range(3)]
    elsewhere = Endpoint(sim.url, CLAUDE.model, "k1")
    for each in talks:
        await rig.ask(each.fields("messages", 0, marked=True), endpoint=elsewhere)
    await rig.ask()  # its headers show that little is left
    took = await asyncio.gather(*(rig.ask(each.fields("messages", 1, marked=True)) for each in talks))
    assert (round(min(took)), max(took) < 4.5) == (2, True)


@with_rig
async def test_unindexed_conversations_that_are_not_cached_draw_few_refusals(rig):
    sim = await rig.start(CLAUDE, limits=[Limit("input", 30_000)])
    await asyncio.gather(*(rig.ask(question(0, document=f"Other {n} {DOCUMENT}")) for n in range(3)))
    talks = [Conversation(f"{n} {DOCUMENT}", "Read it.", ["page"]) for n in range(8)]
    await asyncio.gather(*(rig.ask(each.fields("messages", 1, marked=True)) for each in talks))
    assert sum(call.status == 429 for call in sim.calls) <= 2


@with_rig
async def test_a_gemini_caller_reaches_a_provider_that_caches_whole_prompts(rig):
    await rig.start(replace(GPT, model="deepseek-chat"), {"preset": "deepseek"})
    body = {"contents": [{"parts": [{"text": DOCUMENT}]}]}
    reply = await rig.http.post(f"{rig.gateway.root}/v1beta/models/main:generateContent", json=body)
    assert reply.status_code == 200


def test_a_call_that_its_own_job_holds_up_does_not_hold_up_others_after_a_failed_write():
    async def story():
        a, errors = FakeProvider(latency=1), [Error(400, "bad parameter")]
        settings = {
            "providers": {"a": {"preset": "deepseek"}},
            "routes": {"main": ["a/deepseek-chat"]},
            "jobs": {"slow": {"limits": {"rpm": 1}}, "other": {}},
        }
        async with World(settings, a=a) as world:

            async def ends(job, after):
                await asyncio.sleep(after)
                await world.call("main", words=5000, job=job)
                return now() - began

            await world.call("main", job="slow")
            a.fault, began = lambda: errors.pop() if errors else None, now()
            return await asyncio.gather(ends("other", 0), ends("slow", 0.002), ends("other", 0.004))

    failed, slow, other = on_fake_clock(story())
    assert failed < other < 2 and slow > 55
