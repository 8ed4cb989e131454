"""Jobs and runs that are known only from a runtime's calls."""

import asyncio

import pytest

from bench.provider import faults
from bench.rig.clockwork import EPOCH, FakeProvider, now, sleep_until, wall
from tests.harness import until
from tests.jobs.kit import DAY, HOUR, MINUTE, agent, described, on_clock, outcomes, tick, world_of
from tests.runtime_calls import JOB_ID, PATHS, RETRY_NOTE, call_of, send, send_in

PER_RUN = {"per_run": {"requests": 3}}


async def test_three_cron_jobs_on_one_base_url_each_have_their_own_cap(provider, tidegate, state):
    caps = {"digest": 1, "Inbox-Triage": 2, "*": 3}
    jobs = {name: {"limits": {"requests": f"{cap}/30d"}} for name, cap in caps.items()}
    proxy = await tidegate(await provider(), jobs=jobs, state=state)
    for title, api, cap in zip(("digest", "inbox triage", "Tidy up!"), PATHS, (1, 2, 3), strict=True):
        answers = [await send(proxy, "openclaw", api, job=title, run=run) for run in range(cap + 1)]
        assert [answer.status for answer in answers] == [200] * cap + [429]
    status = (await proxy.get("/status")).json
    assert {job["name"]: len(job["recent"]) for job in status["jobs"]} == {
        "digest": 2,
        "Inbox-Triage": 3,
        "tidy-up": 4,
    }
    assert {limit["owner"] for limit in status["limits"]} == {"digest", "Inbox-Triage", "tidy-up"}


async def test_a_label_names_only_a_job_of_the_file_and_gives_way_to_the_url(provider, tidegate):
    proxy = await tidegate(await provider(), jobs={"digest": {}, JOB_ID: {}})
    await send(proxy, "openclaw", prefix="/jobs/by-url")
    await send(proxy, "openclaw", headers={"x-tidegate-job": "by-header"})
    await send(proxy, "openclaw", job="日报")
    await send(proxy, "openclaw", job=None, run=2)
    await until(lambda: len(proxy.reports) == 4)
    assert [report.job for report in proxy.reports] == ["by-url", "by-header", JOB_ID, None]
    other = await tidegate(await provider(), jobs={"digest": {}})
    await send(other, "openclaw", job="a private title")
    assert "private" not in f"{other.reports}{(await other.get('/status')).text}"


@pytest.mark.parametrize("api", PATHS)
async def test_a_first_call_that_openclaw_sends_again_still_names_its_job(provider, tidegate, api):
    proxy = await tidegate(await provider(), jobs={"digest": {}})
    for run, note in enumerate((RETRY_NOTE, RETRY_NOTE * 3, "A user quotes this:\n")):
        await send(proxy, "openclaw", api, run=run, note=note)
    await until(lambda: len(proxy.reports) == 3)
    assert [report.job for report in proxy.reports] == ["digest", "digest", None]


@pytest.mark.parametrize("prefix", ["", "/jobs/digest"])
async def test_a_run_keeps_its_caps_when_openclaw_compacts_it(provider, tidegate, state, prefix):
    proxy = await tidegate(await provider(), jobs={"digest": PER_RUN}, state=state)
    trace = {"traceparent": call_of("openclaw")[1]["traceparent"]}
    assert (await send(proxy, "sdk", headers=trace)).status == 200  # no run has this trace yet
    answers = [
        await send(proxy, "openclaw", prefix=prefix),
        await send(proxy, "sdk", prefix=prefix, headers=trace),  # the call for a summary has its own prompt
        await send(proxy, "openclaw", prefix=prefix, job=None),
        await send(proxy, "openclaw", prefix=prefix, job=None),
        await send(proxy, "openclaw", job=None, run=2),
        await send(proxy, "sdk", prefix="/jobs/other", headers=trace),
    ]
    assert [answer.status for answer in answers] == [200, 200, 200, 429, 200, 200]
    await until(lambda: len(proxy.reports) == 7)
    assert [report.job for report in proxy.reports] == [None, *["digest"] * 4, None, "other"]


@pytest.mark.parametrize("walled", [False, True])
async def test_the_paths_that_hermes_tries_do_not_make_its_job_look_failed(provider, tidegate, walled):
    a, b = await provider(), await provider()
    proxy = await tidegate(a, b, jobs={"j": {"schedule": "0 0 1 1 *"}})
    if walled:
        a.fail(faults.NO_CREDIT)
    assert (await send(proxy, "hermes", prefix="/jobs/j")).status == 200
    assert (await proxy.get("/jobs/j/v1/props")).status == (429 if walled else 404)
    [slot] = (await proxy.get("/status")).json["jobs"][0]["recent"]
    assert (slot["outcome"], slot["refused"]) == ("delivered", 0)


async def test_headers_still_override_the_job_that_a_label_names(provider, tidegate):
    proxy = await tidegate(await provider(), jobs={"digest": {}})
    await proxy.post("/hold?target=a&for=100s")
    assert (await send(proxy, "openclaw", headers={"x-tidegate-max-wait": "0"})).status == 429


async def test_a_header_or_a_parent_session_names_the_run(provider, tidegate):
    proxy, job = await tidegate(await provider(), jobs={"j": PER_RUN}), "/jobs/j"
    parent = {"x-opencode-parent-session-id": "ses_1"}
    for run in range(1, 5):
        last = await send(proxy, "opencode", prefix=job, run=run, headers=parent if run > 1 else {})
    assert (last.status, (await send(proxy, "opencode", prefix=job, run=9)).status) == (424, 200)
    named = [await send(proxy, "sdk", prefix=job, headers={"x-tidegate-run": "r1"}) for _ in range(4)]
    assert [answer.status for answer in named] == [200, 200, 200, 429]
    assert (await send(proxy, "sdk", prefix=job, headers={"x-tidegate-run": "a b"})).status == 400


@on_clock
async def test_a_run_has_a_line_takes_no_lease_and_ends_quietly_when_idle():
    a = FakeProvider()
    async with world_of(a, job={"schedule": "0 0 * * *"}) as world:
        await asyncio.gather(*(send_in(world, "openclaw", job="brief", run=run) for run in (1, 1, 2)))
        assert outcomes(world) == ["running", "running"] and described(world)["running"]
        assert (await tick(world, agent(world))).status == 0
        await asyncio.sleep(6 * MINUTE)
        runs = described(world)["recent"]
        assert [(run["outcome"], run["calls"]) for run in runs] == [("done", 1), ("done", 1), ("done", 2)]
        assert runs[-1]["ended"] < "2027-01-04T00:00:05Z"
        await send_in(world, "openclaw", job="brief", run=1)  # a slow tool had kept it quiet
        assert (outcomes(world), world.events) == (["running", "done", "done"], [])


@on_clock
async def test_a_run_does_not_end_during_a_long_call():
    async with world_of(FakeProvider(latency=20 * MINUTE)) as world:
        calling = asyncio.create_task(send_in(world, "opencode", "brief"))
        await asyncio.sleep(19 * MINUTE)
        assert outcomes(world) == ["running"]
        await calling
        await asyncio.sleep(6 * MINUTE)
        assert outcomes(world) == ["done"]


@pytest.mark.parametrize(
    ("fault", "outcome"), [(wall(EPOCH + DAY), "evicted"), (lambda: faults.too_long(9, 1), "failed")]
)
@on_clock
async def test_a_run_ends_with_its_last_calls_outcome(fault, outcome):
    a = FakeProvider()
    async with world_of(a) as world:
        await send_in(world, "opencode", "brief")
        a.fault = fault
        await send_in(world, "opencode", "brief")
        await asyncio.sleep(6 * MINUTE)
        assert (outcomes(world), "gave_up" in world.events) == ([outcome], False)


@on_clock
async def test_a_runaway_run_costs_one_runs_budget_even_across_a_restart(tmp_path):
    a, b = FakeProvider(), FakeProvider()
    async with world_of(a, b, job=PER_RUN, state=str(tmp_path / "state.db")) as world:
        for _ in range(2):
            replies = await asyncio.gather(*(send_in(world, "openclaw", job="brief") for _ in range(10)))
            await asyncio.sleep(3 * HOUR)
            await world.restart()
        assert (len(a.calls), b.calls, outcomes(world)) == (3, [], ["capped"])
        assert "x-tidegate-resets-at" not in replies[-1].headers
        assert world.events == ["gave_up"] and "3 requests/run" in world.notices[0]["text"]
        assert (await send_in(world, "openclaw", job="brief", run=2)).status == 200


@on_clock
async def test_a_compacted_run_keeps_its_job_across_a_restart(tmp_path):
    async with world_of(FakeProvider(), job=PER_RUN, state=str(tmp_path / "state.db")) as world:
        assert (await send_in(world, "openclaw", job="brief")).status == 200
        await world.restart()
        assert [(await send_in(world, "openclaw", job=None)).status for _ in range(3)] == [200, 200, 429]


@on_clock
async def test_a_slot_stands_for_the_run_of_a_runtime_that_names_none():
    a = FakeProvider()
    async with world_of(a, job=PER_RUN | {"schedule": "0 0 * * *"}) as world:
        for hour in range(48):
            await sleep_until(EPOCH + hour * HOUR)
            await send_in(world, "hermes", "brief")
        assert [int((call.time - EPOCH) // HOUR) for call in a.calls] == [0, 1, 2, 24, 25, 26]


@on_clock
async def test_what_is_stored_of_runs_stays_bounded():
    async with world_of(FakeProvider(), job=PER_RUN) as world:
        for run in range(200):
            await send_in(world, "opencode", "brief", run=run)
        assert outcomes(world).count("running") == 64
        await asyncio.sleep(20 * MINUTE)
        await send_in(world, "opencode", "brief", run=200)
        await asyncio.sleep(20 * MINUTE)
        counted = [name for name in world.service.store.view.current if name.startswith("run:")]
        assert len(counted) == len(outcomes(world)) == 24


@on_clock
async def test_a_busy_job_keeps_the_counts_of_only_its_last_five_minutes():
    async with world_of(FakeProvider(), job=PER_RUN) as world:
        for run in range(300):
            await sleep_until(EPOCH + 3 * run)
            await send_in(world, "opencode", "brief", run=run)
        assert 100 <= sum(name.startswith("run:") for name in world.service.store.view.current) <= 110


@on_clock
async def test_a_run_keeps_its_count_after_a_long_call_among_many_other_runs():
    a = FakeProvider(latency=8 * MINUTE)
    async with world_of(a, job={"per_run": {"requests": 1}}) as world:
        await asyncio.gather(*(send_in(world, "opencode", "brief", run=run) for run in range(100)))
        await asyncio.sleep(MINUTE)
        await asyncio.gather(*(send_in(world, "opencode", "brief", run=run) for run in range(100)))
        assert len(a.calls) == 100


@on_clock
async def test_runs_keep_their_counts_while_their_calls_wait_out_a_hold():
    a = FakeProvider()
    async with world_of(a, job={"per_run": {"requests": 2}}) as world:

        async def two_calls(run):
            return [(await send_in(world, "opencode", "brief", run=run)).status for _ in range(2)]

        await asyncio.gather(*(send_in(world, "opencode", "brief", run=run) for run in range(100)))
        a.fault = wall(now() + 6 * MINUTE)
        await asyncio.gather(*map(two_calls, range(100)))
        assert a.statuses.count(200) == 200


@on_clock
async def test_the_runs_of_two_jobs_share_no_reservation_for_having_one_id():
    jobs = {
        name: {"route": "main", "needs": {"requests": 6}, "max_wait": "1s"} for name in ("brief", "other")
    }
    async with world_of(FakeProvider(), jobs=jobs, providers={"a": {"limits": {"rpd": 10}}}) as world:
        replies = [
            await send_in(world, "opencode", job, run=1) for job in ("brief", "other", "other", "brief")
        ]
        assert [reply.status for reply in replies] == [200, 429, 429, 200]


@on_clock
async def test_a_run_that_needs_more_than_a_whole_limit_is_refused_before_it_spends_any():
    a = FakeProvider()
    async with world_of(
        a, job={"needs": {"requests": 11}}, providers={"a": {"limits": {"rpd": 10}}}
    ) as world:
        reply = await send_in(world, "opencode", "brief")
        await asyncio.sleep(MINUTE)
        assert (reply.headers["x-tidegate-state"], a.calls, world.events) == ("evicted", [], ["gave_up"])
        assert "it may need 11 requests" in world.notices[0]["text"]


@on_clock
async def test_an_idle_run_hides_no_missed_slot():
    async with world_of(FakeProvider(), job={"schedule": "* * * * *"}) as world:
        await send_in(world, "opencode", "brief")
        await asyncio.sleep(3 * MINUTE)
        assert now() < EPOCH + 4 * MINUTE and world.events == ["missed_run"]
