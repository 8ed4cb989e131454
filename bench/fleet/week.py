"""The week itself: one provider, six morning jobs, a backfill, and two bad mornings."""

import asyncio
import json
from collections import Counter
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any

import httpx2
import openai

from bench.fleet.machine import FakeMachine
from bench.provider import Error, Limit, faults
from bench.rig.clockwork import EPOCH, FakeProvider, World, now, on_fake_clock, sleep_until
from proxy.core.limits import DAY, HOUR

DAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")
JOBS = ("briefing", "inbox", "news", "review", "sales", "standup")
BACKFILL = "backfill"
NINE, BACKFILL_AT = 9 * HOUR, 1 * HOUR
DUE_WITHIN = HOUR
HEADROOM = 0.2
AT_ONCE = 4  # of one job's calls
THROTTLE, OUTAGE = "throttled\n10 min", "outage\n12 min"
TROUBLE = {2: (THROTTLE, 600), 4: (OUTAGE, 720)}  # by day, from 09:00


@dataclass(frozen=True)
class Arm:
    title: str
    proxied: bool = False
    backfill_share: float = 1.0  # of the daily quota, that the backfill asks for
    gap: float = 0.0  # between the morning jobs' starts


ARMS = {
    "sdk": Arm("SDK alone"),
    "tuned": Arm("SDK alone, rationed and staggered", backfill_share=1 - HEADROOM, gap=60),
    "tidegate": Arm("Tidegate", proxied=True),
}


@dataclass(frozen=True)
class Slot:
    job: str
    day: int
    delivered: bool
    took: float  # from 09:00 to the command's last end
    status: int


@dataclass(frozen=True)
class Week:
    arm: str
    seed: int
    quota: int
    slots: list[Slot]
    backfilled: list[int]  # calls, by day
    turned_away: int  # calls that the provider answered with anything but a 200
    notices: list[dict[str, Any]]

    @property
    def delivered(self) -> list[Slot]:
        return [slot for slot in self.slots if slot.delivered]


def play(arm: str, seed: int, calls: int) -> Week:
    """`calls` is what each morning job makes. The provider's limits grow with it."""
    return on_fake_clock(_Fleet(arm, calls).live(seed), seed)


def _trouble() -> Error | None:
    day, second = divmod(now() - EPOCH, DAY)
    kind, lasts = TROUBLE.get(int(day), ("", 0))
    if not NINE <= second < NINE + lasts:
        return None
    return faults.OUTAGE if kind == OUTAGE else faults.throttle(round(NINE + lasts - second) + 1)


class _Fleet:
    def __init__(self, arm: str, calls: int) -> None:
        self._name, self._arm = arm, ARMS[arm]
        self._calls, self._rpm, self._quota = calls, 3 * calls, 50 * calls
        limits = [Limit("requests", self._rpm), Limit("requests", self._quota, DAY, "fixed", EPOCH)]
        self._provider = FakeProvider(limits=limits, latency=2.0)
        self._provider.fault = _trouble
        self._world: World | None = None
        self._answered: Counter[tuple[str, int]] = Counter()
        http = httpx2.AsyncClient(transport=httpx2.MockTransport(self._carry), trust_env=False)
        self._sdk = openai.AsyncOpenAI(api_key="key", base_url="http://fleet.invalid/v1", http_client=http)

    def _settings(self) -> dict[str, Any]:
        morning = {"route": "main", "schedule": "0 9 * * *", "stagger": "2m"}
        limits = {"rpm": self._rpm, "rpd": self._quota}
        return {
            "providers": {"a": {"limits": limits, "headroom": f"{HEADROOM:.0%}"}},
            "routes": {"main": ["a/m"]},
            "jobs": {job: morning | {"needs": {"requests": self._calls}} for job in JOBS}
            | {BACKFILL: {"route": "main", "schedule": "0 1 * * *", "priority": "low"}},
        }

    async def live(self, seed: int) -> Week:
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(self._sdk)
            await self._sdk.models.list()  # its first call uses a thread, which this clock would not wait for
            if self._arm.proxied:
                self._world = await stack.enter_async_context(World(self._settings(), a=self._provider))
            days = range(len(DAYS))
            nights = asyncio.gather(*(self._tick(BACKFILL, EPOCH + day * DAY + BACKFILL_AT) for day in days))
            slots = await asyncio.gather(*(self._slot(job, day) for day in days for job in JOBS))
            await nights
            await sleep_until(EPOCH + len(DAYS) * DAY)
        backfilled = [self._answered[BACKFILL, day] for day in days]
        turned_away = sum(status != 200 for status in self._provider.statuses)
        notices = self._world.notices if self._world else []
        return Week(self._name, seed, self._quota, slots, backfilled, turned_away, notices)

    async def _slot(self, job: str, day: int) -> Slot:
        due = EPOCH + day * DAY + NINE
        status = await self._tick(job, due + JOBS.index(job) * self._arm.gap)
        once = self._answered[job, day] == self._calls
        return Slot(job, day, status == 0 and once and now() - due < DUE_WITHIN, now() - due, status)

    async def _tick(self, job: str, at: float) -> int:
        await sleep_until(at)
        if self._world:
            return await FakeMachine(self._world, job, self._command).run()
        return await self._command(job, "")

    async def _command(self, job: str, run: str) -> int:
        """An agent that fails once the SDK gives up on a call."""
        wanted = round(self._quota * self._arm.backfill_share) if job == BACKFILL else self._calls
        width = 1 if job == BACKFILL else AT_ONCE
        for done in range(0, wanted, width):
            step = (self._ask(job, run) for _ in range(min(width, wanted - done)))
            if not all(await asyncio.gather(*step)):
                return 1
        return 0

    async def _ask(self, job: str, run: str) -> bool:
        body = {"model": "main", "messages": [{"role": "user", "content": "What is the state of the tide?"}]}
        try:
            await self._sdk.post(
                "/chat/completions", cast_to=object, body=body, options={"headers": {"job": job, "run": run}}
            )
        except openai.APIStatusError:
            return False
        self._answered[job, int((now() - EPOCH) // DAY)] += 1
        return True

    async def _carry(self, request: httpx2.Request) -> httpx2.Response:
        """Stands in for the network."""
        body, headers = json.loads(request.content or "{}"), request.headers
        if self._world is None:
            raw = await self._provider.answer("key", body)
            return httpx2.Response(raw.status, headers=dict(raw.headers), json=raw.body)
        timeout = float(headers["x-stainless-read-timeout"])
        reply = await self._world.call(
            body["model"], fields=body, job=headers["job"], run=headers["run"], sdk_timeout=timeout
        )
        return httpx2.Response(reply.status, headers=dict(reply.headers), content=reply.body)
