"""A stress trial that injects every kind of fault at random for ten minutes."""

import asyncio
import random
import signal
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from statistics import median
from typing import Any

import aiohttp
import anthropic
import msgspec
import openai

from bench.provider import AutomaticCache, Call, Flex, Limit, MarkedCache, Prices, SimProvider, faults
from bench.provider.faults import Reply
from bench.provider.prompt import Json
from bench.results import MIB
from bench.rig import tidegate
from bench.rig.load_generator import call_headers
from bench.rig.process import Child, resident_bytes
from bench.rig.redis_server import redis_server
from bench.rig.sdk import CALLS_PER_CLIENT, ReportedFailure, SdkClients, SdkRequest
from bench.rig.spec import KEY, Api, Gateway
from bench.stress.support import TEXT, CallResult, Finding, StressContext, chat_body

SECONDS = 600
CALLERS = 24
SLOTS = 8
FAULT_SHARE = 0.1
HUNG_AFTER = 90.0
SETTLING = 3.0
APIS: tuple[Api, ...] = ("chat", "responses", "messages")
ROUTES = ("main", "buffered", "alone", "capped")
KEYS = (KEY, f"{KEY}-second")
PRICES = Prices()
USD_A_SECOND = 0.0005  # sizes the cap so that it runs out during the trial
MOST_TURNS = 4
DOCUMENTS = 5  # few enough that runs share them
# Faults that hold a key for a minute are kept rare, or there would be little time to test the others.
FAULTS = [reply for reply in faults.SUITE.values() if reply not in (faults.NO_CREDIT, faults.BAD_KEY)]
FAULTS = [*FAULTS, faults.throttle(0.5), faults.OUTAGE] * 10 + [faults.NO_CREDIT, faults.BAD_KEY]


class _FlakyProvider(SimProvider):
    """A provider that fails a random share of its calls."""

    def __init__(self, seed: int, **settings: Any) -> None:
        super().__init__(latency=0.02, token_gap=0.005, limits=[Limit("requests", 6000)], keep=0, **settings)
        self._rng = random.Random(seed)
        self.fault_share = FAULT_SHARE

    def _scripted_reply(self, call: Call) -> Reply | None:
        return self._rng.choice(FAULTS) if self._rng.random() < self.fault_share else None


async def chaos(trial: StressContext) -> list[Finding]:
    """Provider faults, callers that leave or dawdle, reloads and a frozen Redis, for ten minutes."""
    most_usd, account = USD_A_SECOND * SECONDS * trial.size + 0.1, dict.fromkeys(KEYS, "acme")
    async with (
        _FlakyProvider(trial.seed, cache=AutomaticCache(), flex=Flex(), accounts=account) as first,
        _FlakyProvider(-trial.seed - 1, cache=MarkedCache()) as second,
        _FlakyProvider(trial.seed + 1000, cache=AutomaticCache()) as paid,
        redis_server(trial.folder) as redis,
        tidegate.serve(
            _config(first.url, second.url, paid.url, most_usd, redis.url), trial.workspace
        ) as gateway,
    ):
        run = _ChaosRun(trial, gateway, redis.child)
        async with asyncio.TaskGroup() as group:
            group.create_task(run.disrupt())
            group.create_task(run.sample_memory())
            for number in range(CALLERS):
                group.create_task(run.keep_calling(random.Random(f"{trial.seed} {number}")))
        await asyncio.sleep(SETTLING)
        status = await trial.status(gateway)
        held = sum(target["queued"] + target["in_flight"] for target in status["targets"])
        held += first.in_flight + second.in_flight + paid.in_flight + status["store"]["degraded"]
        first.fault_share = second.fault_share = 0
        await run.release()
        after = await asyncio.gather(*(trial.call(gateway, chat_body("alone")) for _ in range(2 * SLOTS)))

    lines = [msgspec.json.decode(line) for line in trial.workspace.file(".log").read_bytes().splitlines()]
    logged = Counter(line["id"] for line in lines if line["event"] == "call")
    fifth = max(1, len(run.memory) // 5)
    # A run's count is kept for five minutes, so memory only levels off in the second half.
    growth = median(run.memory[-fifth:]) - median(run.memory[-2 * fifth : -fifth])
    outcomes = run.outcomes
    return [
        Finding("whole answers", outcomes["whole"], at_least=1),
        Finding("clear errors", outcomes["error"]),
        Finding("callers that left", outcomes["left"]),
        Finding("runs that finished", outcomes["run"], at_least=1),
        Finding("reloads", outcomes["reload"]),
        Finding("times that Redis froze", outcomes["freeze"]),
        Finding("answers cut or spliced", outcomes["cut"], at_most=0),
        Finding("connections dropped", outcomes["dropped"], at_most=0),
        Finding("calls that hung", outcomes["hung"], at_most=0),
        Finding("the bill, of its cap", 100 * paid.bill / most_usd, "%", at_most=100),
        Finding("calls logged twice", logged.total() - len(logged), at_most=0),
        Finding("faults inside the proxy", sum("trace" in line for line in lines), at_most=0),
        Finding("slots and places held afterwards", held, at_most=0),
        Finding("calls delivered afterwards", sum(each.whole for each in after), at_least=len(after)),
        Finding("memory at the end", run.memory[-1] / MIB, "MiB"),
        Finding("growth from the fourth fifth to the last", growth / MIB, "MiB", 2),
    ]


def _config(first: str, second: str, paid: str, most_usd: float, redis: str) -> Json:
    limits = {"concurrency": SLOTS, "tokens": "1000000000/24h"}
    price = {"input": PRICES.input, "output": PRICES.output, "cached_input": PRICES.input * PRICES.cache_read}
    both = ["first/sim", "second/sim"]
    return {
        "state": redis,
        "providers": {
            "first": {
                "base_url": first,
                "keys": list(KEYS),
                "limits": limits,
                "pools": {"all": {"models": ["sim*"], "limits": {"rpm": 6000}}},
            },
            "second": {"base_url": second, "dialect": "anthropic", "keys": KEY, "limits": limits},
            "paid": {
                "base_url": paid,
                "keys": KEY,
                "limits": {"usd": f"{most_usd:f}/24h"},
                "models": {"sim": {"price": price}},
            },
        },
        "routes": {
            "main": {"targets": both, "fallback_after": "1s"},
            "buffered": {"targets": both[::-1], "fallback_after": "1s", "buffer": True},
            "alone": {"targets": both[:1]},
            "capped": {"targets": ["paid/sim", *both], "fallback_after": "1s"},
        },
        "jobs": {
            route: {
                "route": route,
                "max_wait": "5s",
                "tier": "flex" if route == "main" else "standard",
                "needs": {"tokens": 20_000},
                "per_run": {"requests": 100},
            }
            for route in ROUTES
        },
        "retry": {"base": "0.1s", "cap": "1s", "max_wait": "5s"},
        "timeouts": {"first_token": "1s", "idle": "1s", "reply": "1s", "total": "4s"},
    }


class _ChaosRun:
    """Runs the callers, the disruptions and the memory sampling, and counts their outcomes."""

    def __init__(self, trial: StressContext, gateway: Gateway, redis: Child) -> None:
        self._trial, self._gateway, self._redis = trial, gateway, redis
        self._ends_at = time.monotonic() + SECONDS * trial.size
        self.outcomes: Counter[str] = Counter()
        self.memory: list[int] = []

    @property
    def _running(self) -> bool:
        return time.monotonic() < self._ends_at

    async def sample_memory(self) -> None:
        while self._running:
            self.memory.append(resident_bytes(self._gateway.process.pid))
            await asyncio.sleep(self._trial.size)

    async def disrupt(self) -> None:
        rng = random.Random(self._trial.seed)
        while self._running:
            action = rng.choice(("reload", "reload", "release", "release", "freeze"))
            self.outcomes[action] += 1
            if action == "reload":
                self._gateway.process.send(signal.SIGHUP)
            elif action == "release":
                await self.release()
            else:
                self._redis.send(signal.SIGSTOP)
                await asyncio.sleep(rng.uniform(0.1, 1 + 15 * self._trial.size))
                self._redis.send(signal.SIGCONT)
            await asyncio.sleep(rng.uniform(0.5, 3))

    async def release(self) -> None:
        for provider in ("first", "second"):
            async with self._trial.session.post(f"{self._gateway.root}/release?target={provider}") as reply:
                reply.raise_for_status()

    async def keep_calling(self, rng: random.Random) -> None:
        while self._running:
            async with AsyncExitStack() as stack:
                callers = SdkClients(stack)
                for _ in range(CALLS_PER_CLIENT):
                    ways: list[Callable[[random.Random, SdkClients], Awaitable[str]]]
                    ways = [self._call_with_sdk, self._run_agent, self._call_slowly, self._call_and_leave]
                    try:
                        async with asyncio.timeout(HUNG_AFTER):
                            end = await rng.choice(ways)(rng, callers)
                    except TimeoutError:
                        end = "hung"
                    self.outcomes[end] += 1
                    if not self._running:
                        return
                    await asyncio.sleep(rng.uniform(0, 0.2))

    async def _call_with_sdk(self, rng: random.Random, callers: SdkClients) -> str:
        request = SdkRequest(api=rng.choice(APIS), stream=rng.random() < 0.7)
        try:
            text = await callers.answer(self._gateway.endpoints[rng.choice(ROUTES)], request)
        except openai.APIConnectionError, anthropic.APIConnectionError:
            return "dropped"
        except openai.APIError, anthropic.APIError, ReportedFailure:
            return "error"
        return "whole" if text == TEXT else "cut"

    async def _run_agent(self, rng: random.Random, _: SdkClients) -> str:
        """Makes one run of a job: a conversation that grows from a long document, until a call fails."""
        job = rng.choice(ROUTES)
        headers = {"x-tidegate-job": job, "x-tidegate-run": rng.randbytes(8).hex()}
        turns = [{"role": "user", "content": f"Tide table {rng.randrange(DOCUMENTS)}. " * 1000}]
        for _turn in range(rng.randint(1, MOST_TURNS)):
            body = chat_body(job, messages=turns, stream=rng.random() < 0.7, max_tokens=64)
            result = await self._trial.call(self._gateway, body, **headers)
            if not result.whole:
                return "error" if result.error else "cut" if result.status else "dropped"
            turns += {"role": "assistant", "content": TEXT}, {"role": "user", "content": "Go on."}
        self.outcomes["run"] += 1
        return "whole"

    async def _call_slowly(self, rng: random.Random, _: SdkClients) -> str:
        """Sends the request and reads the reply slowly, in small pieces."""
        body = chat_body(rng.choice(ROUTES), "tide " * rng.randrange(5000), stream=rng.random() < 0.7)

        async def trickle() -> AsyncIterator[bytes]:
            for start in range(0, len(body), step := len(body) // 4):
                yield body[start : start + step]
                await asyncio.sleep(rng.uniform(0, 0.05))

        url, received = f"{self._gateway.root}/v1/chat/completions", b""
        try:
            async with self._trial.session.post(
                url, data=trickle(), headers=call_headers(), read_bufsize=64
            ) as reply:
                async for piece in reply.content.iter_chunked(256):
                    received += piece
                    await asyncio.sleep(rng.uniform(0, 0.05))
        except aiohttp.ClientError:
            return "dropped"
        result = CallResult(reply.status, received)
        return "whole" if result.whole else "error" if result.error else "cut"

    async def _call_and_leave(self, rng: random.Random, callers: SdkClients) -> str:
        """Disconnects at a random time: while sending, queued, waiting for output or reading the answer."""
        with suppress(TimeoutError):
            async with asyncio.timeout(rng.uniform(0, rng.choice((0.01, 0.1, 0.5)))):
                return await rng.choice((self._call_with_sdk, self._run_agent, self._call_slowly))(
                    rng, callers
                )
        return "left"
