"""What a scenario works with: providers, gateways, callers and a clock."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from bench.provider import Behaviour, SimProvider, WebhookSink
from bench.provider.answer import stock_text
from bench.rig import tidegate
from bench.rig.gateways import PEERS, STARTERS
from bench.rig.plan import Api, Endpoint, Gateway, Plan, Site
from bench.rig.redis_server import RedisServer, redis_server
from bench.rig.sdk import Ask, Callers, ReportedFailure, StatusError
from bench.scenarios.model import Outcome, Result, Spec

ROUTE = "work"
PATIENCE = 300.0
OURS = ("direct", "tidegate")
ANY = (*OURS, *PEERS)


class Trial:
    def __init__(
        self,
        spec: Spec,
        folder: Path,
        peers: Path | None,
        stack: AsyncExitStack,
        on_begin: Callable[[], None],
    ) -> None:
        self.spec = spec
        self.chance = random.Random(f"{spec.scenario} {spec.seed}")  # the same through every gateway
        self.callers = Callers(stack)
        self.redis: RedisServer | None = None
        self.began = time.monotonic()
        self._marks: list[tuple[float, str]] = []
        self._site = Site(folder, spec.via, peers=peers)
        self._stack = stack
        self._on_begin = on_begin

    def scaled(self, amount: float) -> int:
        return max(1, round(amount * self.spec.size))

    async def provider(self, behaviour: Behaviour) -> SimProvider:
        return await self._stack.enter_async_context(SimProvider(behaviour))

    async def sink(self) -> WebhookSink:
        return await self._stack.enter_async_context(WebhookSink())

    async def gateway(self, plan: Plan, suffix: str = "") -> Gateway:
        site = replace(self._site, name=self._site.name + suffix)
        return await self._stack.enter_async_context(STARTERS[self.spec.via](plan, site))

    async def fleet(self, plan: Plan, replicas: int) -> list[Gateway]:
        """One gateway, or several that share a Redis."""
        if replicas == 1 or self.spec.via == "direct":
            return [await self.gateway(plan)] * replicas
        self.redis = await self._stack.enter_async_context(redis_server(self._site.folder))
        shared = replace(plan, redis=self.redis.url)
        fleet = [await self.gateway(shared, f"-{number}") for number in range(replicas)]
        await tidegate.until_acquainted(fleet)
        return fleet

    async def begin(self, *kinds: Ask) -> None:
        """Warm the SDKs on these kinds of call, and start the clock."""
        await self.callers.warm(*kinds)
        self._on_begin()
        self.began = time.monotonic()

    def now(self) -> float:
        return time.monotonic() - self.began

    async def sleep_until(self, moment: float) -> None:
        await asyncio.sleep(max(0.0, moment - self.now()))

    def mark(self, label: str, moment: float | None = None) -> None:
        self._marks.append((self.now() if moment is None else moment, label))

    async def call(
        self,
        endpoint: Endpoint,
        ask: Ask,
        answerer: Behaviour,
        *,
        label: str = "",
        patience: float = PATIENCE,
    ) -> Outcome:
        """Make one call, which is whole only if it brings exactly what `answerer` says."""
        outcome = Outcome(self.now(), 0.0, "raised", answerer.duration(answerer.output_tokens), label)
        try:
            async with asyncio.timeout(patience):
                text = await self.callers.answer(endpoint, ask)
            outcome.ending = (
                "whole" if text == (answerer.text or stock_text(answerer.output_tokens)) else "cut"
            )
        except TimeoutError:
            outcome.ending = "hung"
        except ReportedFailure:
            outcome.ending = "flagged"
        except Exception as error:  # whatever the SDK raises is what an agent would get
            outcome.error = f"{type(error).__name__}: {error}"[:300]
            if isinstance(error, StatusError):
                with suppress(KeyError, ValueError):
                    outcome.comes_back_in = float(error.response.headers["retry-after"])
                if outcome.comes_back_in is None and isinstance(error.body, dict):
                    outcome.comes_back_in = error.body.get("resets_in_seconds")
        outcome.end = self.now()
        return outcome

    def result(self, outcomes: list[Outcome], *providers: SimProvider) -> Result:
        calls = (call for provider in providers for call in provider.calls if call.api != "models")
        seen = sorted((call.time - self.began, call.status) for call in calls)
        return Result(self.spec, outcomes, seen, marks=self._marks)


async def all_at_once(calls: Iterable[Coroutine[Any, Any, Outcome]]) -> list[Outcome]:
    """Start the calls as fast as the SDK can, but yield between them: the provider shares this loop."""
    async with asyncio.TaskGroup() as group:
        tasks = []
        for call in calls:
            tasks.append(group.create_task(call))
            await asyncio.sleep(0)
    return [task.result() for task in tasks]


@dataclass(frozen=True)
class Scenario:
    about: str
    play: Callable[[Trial], Awaitable[Result]]
    vias: tuple[str, ...] = ANY
    api: Api = "chat"
    needs_redis: bool = False
