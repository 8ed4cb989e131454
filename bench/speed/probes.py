"""Timings of Tidegate alone: Redis, its other endpoints, and the start of each command."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import replace
from statistics import median

import msgspec

from bench.results import MIB
from bench.rig import tidegate
from bench.rig.generator import Request, drive
from bench.rig.plan import Gateway, Route, Upstream
from bench.rig.process import RigError, cpu_seconds, python_module, resident_bytes, spawn
from bench.rig.redis_server import redis_server
from bench.speed.compare import WARM_UP, checked, compare
from bench.speed.stage import Stage
from bench.speed.works import AMPLE, SMALL

FLEETS = (1, 3, 10)
TARGETS = 500
SAVED_REPLY = 'HTTP/1.1 429 Too Many Requests\r\nretry-after: 20\r\n\r\n{"error": {"message": "Slow down"}}'


class Reading(msgspec.Struct):
    what: str
    value: float
    unit: str
    goal: str = ""


async def redis(stage: Stage) -> list[Reading]:
    """One replica against the embedded store."""
    async with AsyncExitStack() as stack:
        names = ("direct", "tidegate", "tidegate-redis")
        gateways = {name: await stack.enter_async_context(stage.start(name)) for name in names}
        embedded, shared = await compare(stage, "small", gateways)
    if not (embedded.cpu and embedded.calls_per_second and shared.cpu and shared.calls_per_second):
        raise RigError(str(embedded.error or shared.error))
    share, added = 100 * shared.calls_per_second / embedded.calls_per_second, 1e3 * (shared.added_p50 or 0)
    return [
        Reading("throughput, of the embedded store's", share, "%", _goal("at least 60", share >= 60)),
        Reading("the same, were only the proxy's CPU the limit", 100 * embedded.cpu / shared.cpu, "%"),
        Reading("added latency p50, embedded", 1e3 * (embedded.added_p50 or 0), "ms"),
        Reading("added latency p50, Redis", added, "ms", _goal("under 1", added < 1)),
    ]


def _goal(goal: str, met: bool) -> str:
    return f"{goal}: {'met' if met else 'MISSED'}"


async def swaps(stage: Stage) -> list[Reading]:
    """Fleets that are saturated on one quota, and then idle."""
    return [reading for count in FLEETS for reading in await _swaps(stage, count)]


async def _swaps(stage: Stage, count: int) -> list[Reading]:
    settings, span = stage.settings, stage.settings.rounds * stage.settings.seconds
    async with AsyncExitStack() as stack:
        store = await stack.enter_async_context(redis_server(stage.folder))
        plan = replace(stage.plan, redis=store.url)
        sites = [stage.site(f"replica-{index}", index) for index in range(count)]
        fleet = [await stack.enter_async_context(tidegate.start(plan, site)) for site in sites]
        await tidegate.until_acquainted(fleet)

        async def saturate(seconds: float) -> int:
            requests = (SMALL.request(replica, settings.seed) for replica in fleet)
            loads = (
                drive(stage.session, each, seconds=seconds, connections=settings.connections)
                for each in requests
            )
            return sum(checked(tally).calls for tally in await asyncio.gather(*loads))

        async def counts() -> list[float]:
            stores = [await tidegate.store_status(replica) for replica in fleet]
            totals = [sum(each[name] for each in stores) for name in ("swaps", "lost_swaps")]
            return [*totals, cpu_seconds(store.child.pid), time.monotonic()]

        await saturate(WARM_UP)
        before = await counts()
        calls = await saturate(span)
        after = await counts()
        await asyncio.sleep(span)
        idle = (cpu_seconds(store.child.pid) - after[2]) / span
    tried, lost, cpu, seconds = (new - old for new, old in zip(after, before, strict=True))
    return [
        Reading(f"throughput of a fleet of {count}", calls / seconds, "calls/s"),
        Reading("  swaps for each call", tried / calls, ""),
        Reading("  swaps lost", 100 * lost / max(1, tried), "%"),
        Reading("  Redis's CPU for each swap", 1e6 * cpu / max(1, tried), "µs"),
        Reading("  Redis's CPU for each call", 1e6 * cpu / calls, "µs"),
        Reading("  at that, Redis's core is full at", calls / cpu, "calls/s"),
        Reading("  Redis's core, for each idle replica", 100 * idle / count, "%"),
    ]


async def endpoints(stage: Stage) -> list[Reading]:
    """Preflight, /status and /metrics, once each of 500 targets has had a call."""
    url = stage.plan.upstreams[0].url
    upstreams = (
        Upstream(f"p{index // 10}", url, limits=AMPLE, model=f"m{index}") for index in range(TARGETS)
    )
    plan = replace(stage.plan, routes={upstream.model: Route((upstream,)) for upstream in upstreams})
    async with tidegate.start(plan, stage.site("many-targets")) as gateway:
        for route in plan.routes:
            checked(
                await drive(
                    stage.session, replace(SMALL, route=route).request(gateway, 0), seconds=1, calls=1
                )
            )
        readings = [Reading(f"ready with {TARGETS} targets", gateway.ready_after, "s")]
        for path in ("/preflight?route=m0&tokens=1000", "/status", "/metrics"):
            seconds = stage.settings.rounds * stage.settings.seconds / 3
            tally = checked(await drive(stage.session, Request(gateway.root + path), seconds=seconds))
            readings.append(Reading(f"{path.partition('?')[0]}, median", 1e3 * median(tally.latencies), "ms"))
        return [*readings, Reading("memory", resident_bytes(gateway.process.pid) / MIB, "MiB")]


async def start(stage: Stage) -> list[Reading]:
    """From launch until `serve` is ready, or until another command has ended."""
    ready = []
    for _ in range(stage.settings.rounds):
        async with stage.start("tidegate") as gateway:
            ready.append(gateway.ready_after)
    config, reply = stage.site("tidegate").file(".yaml"), stage.folder / "reply.txt"
    reply.write_text(SAVED_REPLY)
    times: dict[str, list[float]] = {"serve": ready}
    async with stage.start("tidegate") as gateway:
        for _ in range(stage.settings.rounds):
            (stage.folder / "init" / "tidegate.yaml").unlink(missing_ok=True)
            for arguments in (
                ["--help"],
                ["init"],
                ["check", "--config", str(config)],
                ["status"],
                ["preflight", "openai"],
                ["run", "job", "--route", "openai", "--", "true"],
                ["hold", "gpt/sim", "--for", "1h"],
                ["release", "gpt/sim"],
                ["explain", str(reply)],
            ):
                times.setdefault(arguments[0], []).append(await _time_command(stage, gateway, arguments))
    return [Reading(f"tidegate {name}", 1e3 * median(values), "ms") for name, values in times.items()]


async def _time_command(stage: Stage, gateway: Gateway, arguments: list[str]) -> float:
    log = stage.folder / arguments[0].lstrip("-") / f"{arguments[0].lstrip('-')}.log"
    log.parent.mkdir(exist_ok=True)
    command, variables = python_module("proxy", *arguments), {"TIDEGATE_URL": gateway.root}
    async with spawn(command, log, variables=variables, core=stage.site("").core) as child:
        if await asyncio.wait_for(child.process.wait(), 60):
            raise child.failure("failed")
        return time.monotonic() - child.started


PROBES: dict[str, Callable[[Stage], Awaitable[list[Reading]]]] = {
    "redis": redis,
    "swaps": swaps,
    "endpoints": endpoints,
    "start": start,
}
