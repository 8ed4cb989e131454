"""What agents that ignore `x-should-retry` need from a refusal."""

import time

import pytest

from bench.provider import Wall, faults

CODEX = {"user-agent": "codex_exec/0.177.4 (Debian 12.0.0; x86_64)"}
WEEK = 7 * 86400


def respond(proxy, headers):
    call = {"model": "main", "input": "Hello", "stream": True}
    return proxy.post("/v1/responses", json=call, headers=headers)


async def test_a_wall_has_the_type_on_which_codex_stops(provider, tidegate):
    sim = await provider()
    sim.fail(Wall(WEEK))
    answer = await respond(await tidegate(sim), {})
    assert (answer.status, answer.error["type"]) == (429, "usage_limit_reached")
    assert answer.error["resets_at"] == pytest.approx(time.time() + WEEK, abs=300)


@pytest.mark.parametrize("state", ["evicted", "paused"])
async def test_codex_gets_no_retry_after_to_sleep_on(provider, tidegate, state):
    sim = await provider()
    sim.fail(Wall(WEEK) if state == "evicted" else faults.throttle(600))
    proxy = await tidegate(sim, jobs={"often": {"schedule": "* * * * *"}})
    job = {"x-tidegate-job": "often"}  # the pause outlasts its slot
    codex, other = await respond(proxy, job | CODEX), await respond(proxy, job)
    assert codex.headers["x-tidegate-state"] == state
    assert "retry-after" not in codex.headers and "retry-after" in other.headers
    assert codex.headers["x-tidegate-resets-at"] == other.headers["x-tidegate-resets-at"]


async def test_codex_may_sleep_through_a_pause(provider, tidegate):
    sim = await provider()
    sim.fail(faults.throttle(600))
    answer = await respond(await tidegate(sim), CODEX)
    assert (answer.headers["x-tidegate-state"], answer.error["type"]) == ("paused", "rate_limit_error")
    assert int(answer.headers["retry-after"]) > 500
