"""Times one work through several contenders, in short rounds that take turns."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, field
from statistics import median

import aiohttp
import msgspec

from bench.results import added
from bench.rig.generator import Request, Tally, drive, send
from bench.rig.plan import Gateway
from bench.rig.process import RigError, cpu_seconds, resident_bytes
from bench.speed.stage import Stage
from bench.speed.upstream import EMBEDDINGS_BYTES
from bench.speed.works import SMALL, WORKS, Work

WATCH_RATE = 200  # small calls a second, while a heavy one is under way
WARM_UP = 0.3


class Timing(msgspec.Struct):
    """Medians of the rounds. Times are seconds, and memory is bytes."""

    work: str
    contender: str
    cpu: float | None = None  # for each call, or each event of a stream
    cpu_rounds: list[float] = []
    calls_per_second: float | None = None
    busy: float | None = None  # the share of its core that it used
    added_p50: float | None = None
    added_p99: float | None = None
    stall: float | None = None  # the slowest small call beside a heavy one
    memory: int | None = None
    error: str | None = None


@dataclass
class Entry:
    gateway: Gateway
    request: Request
    loads: list[tuple[Tally, float]] = field(default_factory=list)  # with the CPU that each took
    lone: list[float] = field(default_factory=list)
    stalls: list[float] = field(default_factory=list)
    error: str | None = None


async def compare(stage: Stage, name: str, gateways: Mapping[str, Gateway]) -> list[Timing]:
    """`gateways` must hold "direct", which the added latency is measured from."""
    work = WORKS[name]
    entries = {
        contender: Entry(gateway, work.request(gateway, stage.settings.seed))
        for contender, gateway in gateways.items()
        if work.suits(contender)
    }
    for step in (_warm_up, *[_round] * stage.settings.rounds):
        for entry in entries.values():
            try:
                if not entry.error:
                    await step(stage, work, entry)
            except (RigError, aiohttp.ClientError, TimeoutError) as error:
                entry.error = str(error) or type(error).__name__
    floor = entries["direct"].lone
    return [
        _timing(name, contender, entry, floor)
        for contender, entry in entries.items()
        if entry.gateway.child or (work.heavy and not entry.error)  # the rig's own stall is worth a row
    ]


async def _warm_up(stage: Stage, work: Work, entry: Entry) -> None:
    async with asyncio.timeout(60), await send(stage.session, entry.request) as reply:
        body = await reply.read()
    whole = len(body) > EMBEDDINGS_BYTES / 2 if work.api == "embeddings" else b"boat" in body
    if reply.status != 200 or not whole:
        raise RigError(f"{reply.status} {body[:160].decode(errors='replace')}")
    if not work.heavy and not work.paced:
        await drive(stage.session, entry.request, seconds=WARM_UP, connections=stage.settings.connections)


async def _round(stage: Stage, work: Work, entry: Entry) -> None:
    session, seconds, child = stage.session, stage.settings.seconds, entry.gateway.child
    if child:
        before = cpu_seconds(child.pid)
        connections = 1 if work.heavy else stage.settings.connections
        tally = checked(await drive(session, entry.request, seconds=seconds, connections=connections))
        entry.loads.append((tally, cpu_seconds(child.pid) - before))
    if work.heavy:
        small = SMALL.request(entry.gateway, stage.settings.seed)
        checked(await drive(session, small, seconds=seconds, calls=3))
        heavy, watch = await asyncio.gather(
            drive(session, entry.request, seconds=seconds),
            drive(session, small, seconds=seconds, rate=WATCH_RATE),
        )
        entry.lone += checked(heavy).latencies
        entry.stalls.append(max(checked(watch).latencies))
    elif not work.paced:  # a paced stream's time is the upstream's timers
        entry.lone += checked(await drive(session, entry.request, seconds=seconds / 3)).latencies


def checked(tally: Tally) -> Tally:
    if tally.failures or tally.unfinished:
        raise RigError(f"calls failed: {dict(tally.failures)}; {tally.unfinished} never ended")
    return tally


def _timing(name: str, contender: str, entry: Entry, floor: list[float]) -> Timing:
    timing = Timing(name, contender, error=entry.error, stall=median(entry.stalls) if entry.stalls else None)
    if entry.gateway.child and not entry.error:
        timing.cpu_rounds = [cpu / tally.calls / WORKS[name].units for tally, cpu in entry.loads]
        timing.cpu = median(timing.cpu_rounds)
        timing.calls_per_second = median(tally.rate for tally, _ in entry.loads)
        timing.busy = median(cpu / tally.seconds for tally, cpu in entry.loads)
        timing.added_p50, timing.added_p99 = added(entry.lone, floor, 0.5), added(entry.lone, floor, 0.99)
        timing.memory = resident_bytes(entry.gateway.child.pid)
    return timing
