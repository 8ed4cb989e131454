"""Thousands of calls at once: open streams, and a long queue."""

import asyncio
from statistics import median

from bench.rig import tidegate
from bench.rig.plan import Gateway
from bench.rig.process import cpu_seconds, resident_bytes
from bench.stress.kit import PATIENCE, Dam, Ending, Finding, Trial, chat_body, until

MOST_BYTES_EACH = 100_000
WAVE = 500  # connections opened at once, to stay within the listen backlog
SLOTS = 8
TIMED_CALLS = 1000
ROUNDS = 5


async def streams(trial: Trial) -> list[Finding]:
    """5,000 streams are open at once."""
    count = trial.scaled(5000)
    async with Dam() as dam, tidegate.serve(trial.config(dam.url), trial.site) as gateway:
        idle = await _warm(trial, gateway, dam)
        calls: list[asyncio.Task[Ending]] = []
        while len(calls) < count:
            wave = range(min(WAVE, count - len(calls)))
            calls.extend(asyncio.create_task(trial.call(gateway, chat_body(stream=True))) for _ in wave)
            await until(lambda: dam.held == len(calls), "the streams are open")
        each = (resident_bytes(gateway.process.pid) - idle) / count
        dam.opened.set()
        whole = sum(ending.whole for ending in await asyncio.gather(*calls))
    return [
        Finding("streams that ended whole", whole, at_least=count),
        Finding("memory for each", each / 1000, "kB", MOST_BYTES_EACH / 1000),
    ]


async def queue(trial: Trial) -> list[Finding]:
    """10,000 calls wait for 8 slots, and admission costs what it does with 100."""
    few, many = trial.scaled(100) + SLOTS, trial.scaled(10_000) + SLOTS
    async with Dam() as dam, tidegate.serve(trial.config(dam.url, concurrency=SLOTS), trial.site) as gateway:
        idle = await _warm(trial, gateway, dam)
        crowd = _Crowd(trial, gateway, dam)
        await crowd.grow(few)
        short = await crowd.cost()
        await crowd.grow(many)
        each = (resident_bytes(gateway.process.pid) - idle) / many
        long = await crowd.cost()
        await crowd.disperse()
    return [
        Finding("calls that failed", crowd.failed, at_most=0),
        Finding("memory for each waiter", each / 1000, "kB", MOST_BYTES_EACH / 1000),
        Finding(f"CPU a call, {few - SLOTS:,} waiting", short * 1e6, "µs"),
        Finding(f"CPU a call, {many - SLOTS:,} waiting", long * 1e6, "µs"),
        Finding("the second over the first", long / short, "\N{MULTIPLICATION SIGN}", 1.5),
    ]


async def _warm(trial: Trial, gateway: Gateway, dam: Dam) -> int:
    """Gives the memory that the proxy takes once it has served a call."""
    dam.opened.set()
    await trial.call(gateway, chat_body())
    dam.opened.clear()
    return resident_bytes(gateway.process.pid)


class _Crowd:
    """Callers of 20 jobs that call again at once, so that the queue keeps its length."""

    def __init__(self, trial: Trial, gateway: Gateway, dam: Dam) -> None:
        self._trial, self._gateway, self._dam = trial, gateway, dam
        self._callers: list[asyncio.Task[None]] = []
        self._calling = True
        self.ended = self.failed = 0

    async def _call(self, job: str) -> None:
        while self._calling:
            ending = await self._trial.call(self._gateway, chat_body(), **{"x-tidegate-job": job})
            self.ended += 1
            self.failed += not ending.whole

    async def grow(self, count: int) -> None:
        self._dam.opened.clear()
        async with asyncio.timeout(PATIENCE):
            while (have := len(self._callers)) < count:
                wave = range(have, min(have + WAVE, count))
                self._callers += [asyncio.create_task(self._call(f"job-{each % 20}")) for each in wave]
                while await self._queued() < len(self._callers) - SLOTS:
                    await asyncio.sleep(0.05)

    async def _queued(self) -> int:
        return sum(target["queued"] for target in (await self._trial.status(self._gateway))["targets"])

    async def cost(self) -> float:
        self._dam.opened.set()
        return median([await self._round() for _ in range(ROUNDS)])

    async def _round(self) -> float:
        pid, ended = self._gateway.process.pid, self.ended
        began = cpu_seconds(pid)
        await until(lambda: self.ended >= ended + self._trial.scaled(TIMED_CALLS), "the queue moves")
        return (cpu_seconds(pid) - began) / (self.ended - ended)

    async def disperse(self) -> None:
        self._calling = False
        await asyncio.gather(*self._callers)
