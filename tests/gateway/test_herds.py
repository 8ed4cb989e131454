"""Herds on a fake clock: how many calls the provider refuses, and how near the ideal time they end."""

import asyncio
import random

import pytest

from bench.provider import Cost, Limit, Limiter, faults
from bench.rig.clockwork import FakeProvider, World, now, on_fake_clock
from bench.scenarios.ideal import Demand, ideal_ends

ROUTES = {"routes": {"main": {"targets": ["a/m"]}}}


async def herd(*, quota="rpm", declared=True, window="bucket", size=1, **behaviour):
    """Gives the share of calls delivered, 429s for each call, and the time over the ideal."""
    if quota == "rpm":
        amount = round(60 * size * random.choice((2, 3, 4)))
        limit = Limit("requests", amount, window=window, origin=now() + random.uniform(20, 55))
        words = [10] * round(amount * 1.5)
    elif quota == "rps":
        limit = Limit("requests", round(random.randint(3, 6) * size), period=1, window=window)
        words = [10] * round(40 * limit.amount)
    else:
        limit, words = Limit("tokens", size * random.choice((200_000, 300_000)), window=window), []
        while sum(words) < limit.amount * 1.5:
            words.append(round(10 ** random.uniform(2, 4)))
    a = FakeProvider(limits=[limit], **{"latency": random.uniform(0.5, 1), "output_tokens": 30} | behaviour)
    limits = {"models": {"m": {"limits": {quota: limit.amount}}}} if declared else {}
    async with World(ROUTES | {"providers": {"a": limits}}, a=a) as world:
        began = now()
        replies = await asyncio.gather(*(world.call("main", n, {"max_tokens": 4000}) for n in words))
        took = now() - began
    demands = [Demand(began, Cost(input=n + 7), a.behaviour.latency + 2 * a.transit, 30) for n in words]
    ideal = ideal_ends(demands, Limiter([limit]))[-1] - began
    delivered = sum(reply.status == 200 for reply in replies)
    return delivered / len(words), a.statuses.count(429) / len(words), took / ideal


BARE = {"headers": "none", "retry_after": False}
HERDS = {
    "rpm": ({}, 0.01, 1.05),
    "rpm, no headers": ({"headers": "none"}, 0.01, 1.05),
    "tpm": ({"quota": "tpm"}, 0.05, 1.1),
    "tpm, no headers": ({"quota": "tpm", "headers": "none"}, 0.05, 1.1),
    "rpm learned": ({"declared": False}, 0.02, 1.08),
    "tpm learned": ({"declared": False, "quota": "tpm"}, 0.02, 1.08),
    # Calls on open connections overtake those that must connect, so their headers show too much room.
    "rpm learned, slow to connect": ({"declared": False, "handshake": 1.0}, 0.03, 1.08),
    "tpm learned, slow to connect": (
        {"declared": False, "quota": "tpm", "handshake": 0.3, "size": 3},
        0.02,
        1.08,
    ),
    "bare 429s": ({"declared": False, "quota": "rps"} | BARE, 0.15, 1.2),
    **{
        f"{window} window, {name}": ({"window": window} | hints, 0.08, 1.12)
        for window in ("sliding", "fixed")
        for name, hints in {"headers": {}, "Retry-After": {"headers": "none"}, "bare": BARE}.items()
    },
    # Nothing says when it opens, and asking more often would pass the share of refusals.
    "fixed window, bare": ({"window": "fixed"} | BARE, 0.08, 1.2),
}


@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.parametrize("name", HERDS)
def test_a_herd_is_delivered_near_the_ideal_time(name, seed):
    terms, most_refused, slowest = HERDS[name]
    delivered, refused, ratio = on_fake_clock(herd(**terms), seed)
    assert delivered == 1
    assert refused <= most_refused
    assert ratio <= slowest


async def outage(callers, seconds):
    a, ends = FakeProvider(), now() + seconds
    a.fault = lambda: faults.OUTAGE if now() < ends else None

    async def caller():
        await asyncio.sleep(random.random())
        return (await world.call("main")).status

    async with World(ROUTES, a=a) as world:
        statuses = await asyncio.gather(*(caller() for _ in range(callers)))
    return statuses.count(200) / callers, a.statuses.count(503), now() - ends


@pytest.mark.parametrize(("callers", "seconds"), [(50, 20), (500, 20), (50, 150)])
def test_an_outage_is_met_with_one_trial_at_a_time(callers, seconds):
    delivered, wasted, late = on_fake_clock(outage(callers, seconds))
    assert delivered == 1
    assert wasted <= 20
    assert late <= max(15, seconds / 4)


@pytest.mark.parametrize("callers", [1, 2])
def test_a_few_callers_in_a_loop_learn_a_slow_limit_from_bare_429s(callers):
    async def story():
        a = FakeProvider(limits=[Limit("requests", 20)], latency=0.3, **BARE)
        async with World(ROUTES, a=a) as world:
            ends = now() + 600

            async def loop():
                while now() < ends:
                    await world.call("main")

            await asyncio.gather(*(loop() for _ in range(callers)))
        return a.statuses

    statuses = on_fake_clock(story())
    assert statuses.count(200) > 210 and statuses.count(429) < 100


def test_a_learned_limit_outlasts_a_larger_call_whose_caller_leaves():
    async def story():
        a = FakeProvider(limits=[Limit("tokens", 5000)])
        async with World(ROUTES, a=a) as world:
            await world.call("main")
            await asyncio.sleep(60)
            a.transit = 5
            large = asyncio.create_task(world.call("main", words=9000))
            await asyncio.sleep(1)
            large.cancel()
            await asyncio.sleep(300)
            a.transit = 0.02
            await asyncio.gather(*(world.call("main", words=3000) for _ in range(3)))
        return a.statuses

    assert on_fake_clock(story()) == [200] * 4
