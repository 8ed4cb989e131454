"""A few seconds' worth of simulated worlds, the small ones that once failed, and proof that they can fail."""

import msgspec
import pytest
from click.testing import CliRunner

from bench.cli import main
from bench.simulate.draw import draw
from bench.simulate.play import play
from bench.simulate.promises import broken_promises
from bench.simulate.shrink import as_data, shrink
from bench.simulate.world import World
from proxy.gateway.runtimes import Work


def world(provider, *callers, fallbacks=(), **more):
    return msgspec.convert({"seed": 1, "providers": [provider, *fallbacks], "callers": callers} | more, World)


def step_back(at):
    return {"at": at, "kind": "clock-step", "amount": -3600}


SHRUNK = {
    "a stream says stop, then flows": world({"troubles": [{"fault": "early-stop"}]}, {"stream": True}),
    "a hung stream with no fallback": world(
        {"troubles": [{"fault": "hang", "share": 0.3}]}, {"width": 10, "stream": True, "timeout": 30}
    ),
    "a pause when the clock goes back": world(
        {"retry_after": True, "quotas": [{"amount": 60, "window": "fixed"}]},
        {"start": 13, "width": 120, "gap": 0.3},
        actions=[step_back(47)],
    ),
    "a hold when the clock goes back": world(
        {}, actions=[{"at": 41, "kind": "hold", "amount": 100}, step_back(65)]
    ),
    "a limit lifted with its headers": world(
        {"headers": "openai", "quotas": [{"amount": 20, "end": 52}]}, {}
    ),
    "many prompts that draw 429s": world({"troubles": [{"fault": "429", "share": 0.2, "by_prompt": True}]}),
    "a spare key that sees only bad prompts": world(
        {"keys": 2, "latency": 8, "troubles": [{"fault": "403", "share": 0.2, "by_prompt": True}]}
    ),
    "streams that break on every key": world(
        {"keys": 2, "troubles": [{"fault": "cut", "end": 200}]}, {"width": 25, "stream": True}
    ),
    "a hold while a spare key is probed": world(
        {"keys": 2, "troubles": [{"fault": "403", "share": 0.2, "by_prompt": True}]},
        {"width": 40, "stream": True},
        actions=[{"at": 97, "kind": "hold"}],
        seed=1197,
    ),
    "background work when the clock goes back over midnight": world(
        {"usd_cap": 0.1},
        {"turns": 4, "fan_out": 3, "work": "background"},
        actions=[step_back(110)],
        seed=1555,
    ),
    "a restart after the clock has gone back over midnight": world(
        {"usd_cap": 0.02},
        {"turns": 60, "max_tokens": 200},
        {"start": 3800, "turns": 60, "max_tokens": 200},
        actions=[step_back(104), {"at": 108, "kind": "restart"}],
    ),
    "the last calls of a daily limit that two models share": world(
        {"preset": True, "headers": "openai", "quotas": [{"amount": 66, "period": 86400, "window": "fixed"}]},
        {"start": 6, "width": 30, "gap": 0.3, "model": "m2"},
        {"start": 21, "turns": 4, "fan_out": 10},
    ),
    "an outage that only flex calls meet": world(
        {"vendor": "openai", "troubles": [{"fault": "retired", "start": 5, "end": 200}]},
        {"width": 60, "gap": 1, "work": "flex"},
    ),
    "a stray 529 meets the trial of a mended key": world(
        {"troubles": [{"fault": "529", "share": 0.3}, {"fault": "403", "start": 20, "end": 420}]},
        {"turns": 20},
        seed=500313,
    ),
    "an outage whose failures are slower than a probe's usual wait": world(
        {"latency": 8, "troubles": [{"fault": "cut", "start": 17, "end": 217}]},
        {"start": 36, "width": 20},
        fallbacks=[{}],
        seed=500047,
    ),
    "calls larger than a learned limit, and errors with no headers": world(
        {
            "vendor": "openai",
            "headers": "openai",
            "quotas": [{"amount": 8000, "unit": "tokens", "end": 105}],
            "troubles": [{"fault": "retired", "share": 0.2, "by_prompt": True}],
        },
        {"width": 15, "max_tokens": 64000},
        seed=500273,
    ),
    "a stream that hangs past its job's slot": world(
        {"troubles": [{"fault": "hang", "share": 0.1}]},
        {"turns": 20, "stream": True, "job": 0},
        jobs=[{"scheduled": True}],
        seed=1000238,
    ),
    "an outage under a learned daily limit": world(
        {
            "headers": "openai",
            "quotas": [{"amount": 9, "period": 86400, "window": "fixed"}],
            "troubles": [{"fault": "529", "start": 17, "end": 37}],
        },
        {"turns": 2},
        {"start": 20, "width": 3},
        {"start": 100, "turns": 5},
    ),
    "an outage meets a herd that shares a prompt": draw(1000779, redis=False),
    "a herd meets an outage of one key": draw(1003266, redis=False),
    "a spare key that sees only bad prompts at the flex tier": draw(1003996, redis=False),
    "a call larger than a learned limit passes": draw(1000187, redis=False),
    "streams that break at the flex tier": draw(1004159, redis=False),
    "a probe that outlasts its preflight": draw(1004250, redis=False),
    "a sliding window that opens a little at first": draw(1005541, redis=False),
    "a bad prompt meets the trial of an account with new credit": draw(1006682, redis=False),
    "a runtime's run needs more than a whole limit": draw(1006393, redis=False),
    "resets given as dates, when the clock has gone back": draw(1007155, redis=False),
    "a slow answer ends after its model is retired": draw(1013946, redis=False),
    "a window that was taken for an hour's is lifted": draw(1016738, redis=False),
    "a model is retired on one key": draw(1016041, redis=False),
    "an empty stream that reports no output": draw(1002437, redis=False),
    "bad prompts at the flex tier": world(
        {"keys": 2, "troubles": [{"fault": "403", "share": 0.2, "by_prompt": True}]},
        {"width": 12, "work": "flex"},
        seed=453,
    ),
    "a call that is too large for a limit": world(
        {"vendor": "openai", "quotas": [{"amount": 8000, "unit": "tokens", "declared": True}]},
        {"max_tokens": 64000},
    ),
    "two runs that open alike in a balanced group": world(
        {},
        {},
        {"start": 45, "turns": 5, "grows": True, "job": 0, "trace": 2},
        {"start": 47, "job": 0, "trace": 3},
        providers=[{}, {}],
        jobs=[{}],
        balance=[1, 1],
        seed=1411,
    ),
    "two jobs on three replicas": world(
        {"latency": 8},
        {"width": 2, "job": 0},
        {"width": 2, "job": 1},
        jobs=[{"concurrency": 1}] * 2,
        replicas=3,
    ),
}


@pytest.mark.parametrize("name", SHRUNK)
def test_small_worlds(name, redis_url):
    assert broken_promises(play(SHRUNK[name], redis_url)) == {}


# The last two have retries of bad prompts in a row, and a daily limit miscounted while calls are under way.
@pytest.mark.parametrize("seed", [*range(40), 1598, 1678])
def test_drawn_worlds(seed, redis_url):
    assert broken_promises(play(draw(seed), redis_url)) == {}


def test_a_world_is_the_same_each_time_and_survives_being_printed():
    printed = msgspec.convert(as_data(draw(7, redis=False)), World)
    first, second = (play(each).proxied for each in (draw(7, redis=False), printed))
    assert first == second


def test_a_proxy_that_shuts_too_soon_is_caught_and_the_world_shrinks(monkeypatch):
    monkeypatch.setattr(
        "proxy.core.observe.Observe._count_failure",
        lambda _, control, health: control.mark_down(control.permit.key.target_scope),
    )
    poison = {"fault": "500", "share": 0.2, "by_prompt": True}
    large = world({"keys": 2, "troubles": [poison, {"fault": "infinity"}]}, {"width": 8}, jobs=[{}])
    small = shrink(large, lambda each: "false-notice" in broken_promises(play(each)))
    assert as_data(small) == {"seed": 1, "providers": [{"troubles": [poison]}]}


GUARDED = world(
    {},
    {"turns": 9, "job": 0, "trace": 1},
    {"turns": 9, "job": 0, "trace": 2, "stream": True},
    {"start": 5, "turns": 9, "job": 1},
    jobs=[{"per_run": 4}, {"per_run": 5}],
    actions=[{"at": 1, "kind": "hold-job", "amount": 20, "job": 1}],
)


def test_each_run_gets_its_per_run():
    run = play(GUARDED)
    assert broken_promises(run) == {}
    assert sum(outcome.delivered for outcome in run.proxied) == 4 + 4 + 5


@pytest.mark.parametrize(
    ("name", "fault", "complaint"),
    [
        ("proxy.web.work.quick_match", lambda *_: None, "got 9 answers"),
        ("proxy.web.work.read_work", lambda runtime, *_: Work(runtime, ("job0",), "same"), "got only"),
        ("proxy.core.manual.Hold.apply", lambda *_: None, "while its job was held"),
    ],
)
def test_a_broken_guard_rail_is_caught(monkeypatch, name, fault, complaint):
    monkeypatch.setattr(name, fault)
    assert complaint in broken_promises(play(GUARDED))["guard-rails"]


def test_the_command_runs_a_printed_world_and_names_a_bad_one():
    good = CliRunner().invoke(
        main, ["simulate", "--world", '{"seed": 1, "providers": [{}], "callers": [{}]}']
    )
    assert (good.exit_code, "No promise was broken" in good.output) == (0, True)
    bad = CliRunner().invoke(main, ["simulate", "--world", '{"seed": 1, "providers": [{"kyes": 2}]}'])
    assert (bad.exit_code, "kyes" in bad.output) == (2, True)
