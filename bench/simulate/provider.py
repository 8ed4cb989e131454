"""A provider that behaves as its world describes, and keeps its own records and its own bill."""

import asyncio
import math
import zlib
from collections import Counter
from dataclasses import dataclass, replace
from email.utils import formatdate
from random import Random

from bench.provider import (
    AutomaticCache,
    Behaviour,
    Error,
    Limit,
    Limiter,
    MarkedCache,
    Prices,
    faults,
    signals,
)
from bench.provider.cache import Entries, InvalidMarks, Lookup
from bench.provider.prompt import Api, Json, Prompt, read_prompt
from bench.rig.clockwork import now
from bench.simulate import replies
from bench.simulate.replies import Reply, error_reply
from bench.simulate.world import Fault, Provider, Trouble
from proxy.gateway.upstream import TransportError

TRANSIT = 0.02
PRIORITY_FACTOR = 2.5
SEARCHES, SEARCH_USD, SEARCH_TOKENS = 8, 0.01, 5000
BACKGROUND_SECONDS = 20.0
USD_PER_MILLION = {"input": 2.0, "output": 8.0}
CHAT_ONLY = ("object-content", "early-stop", "no-finish")
PRICES = Prices(USD_PER_MILLION["input"], USD_PER_MILLION["output"])
PROBE = "probe"  # the name given to a call that the proxy made itself


def elapsed() -> float:
    return asyncio.get_running_loop().time()


@dataclass
class Seen:
    """One attempt, as the provider recorded it."""

    time: float
    call: str
    key: int
    model: str
    api: Api = "chat"
    flex: bool = False  # it asked for that tier
    trouble: Trouble | None = None
    limited: bool = False
    answered: bool = False  # a whole answer left the provider
    usd: float = 0.0


class SimulatedProvider:
    """Answers calls from the proxy or the SDK, with no socket."""

    def __init__(self, name: str, spec: Provider, seed: int) -> None:
        self.name, self.spec, self._seed = name, spec, seed
        self.seen: list[Seen] = []
        self._attempts: Counter[str] = Counter()
        self._background: dict[str, tuple[float, Json]] = {}  # when each ends, and its usage
        self._behaviour = Behaviour(headers=spec.headers, retry_after=spec.retry_after)
        if spec.vendor == "anthropic":
            self._behaviour.cache = MarkedCache(life=spec.cache_life)
            self._behaviour.headers = "none" if spec.headers == "none" else "anthropic"
        elif spec.vendor == "openai":
            self._behaviour.cache, self._behaviour.charge = AutomaticCache(life=spec.cache_life), "max"
        self._cached = Entries()
        self._limiters: dict[tuple[int, int], Limiter] = {}

    @property
    def bill(self) -> float:
        return sum(seen.usd for seen in self.seen)

    def _luck(self, *about: object) -> float:
        """Returns a random number that depends only on `about`, so both runs of a world get the same."""
        return Random(zlib.crc32(repr((self._seed, self.name, *about)).encode())).random()

    def _trouble(self, seen: Seen, attempt: int) -> Trouble | None:
        found = [
            trouble
            for trouble in self.spec.troubles
            if trouble.is_on(seen.time)
            and trouble.key in (None, seen.key)
            and trouble.model in (None, seen.model)
            and not (trouble.fault in ("cut", "empty") and seen.api == "responses")
            and not (trouble.fault in CHAT_ONLY and seen.api == "messages")
            and not (trouble.by_prompt and seen.call == PROBE)
            and self._luck(trouble.fault, seen.call, 0 if trouble.by_prompt else attempt) < trouble.share
        ]
        return min(found, key=lambda trouble: (trouble.fault in replies.ODD, -trouble.share), default=None)

    def account_of(self, key: int) -> int:
        return 0 if self.spec.account else key

    def _limiter(self, key: int) -> Limiter:
        quotas = [quota for quota in self.spec.quotas if elapsed() < (quota.end or math.inf)]
        if (key, len(quotas)) not in self._limiters:
            limits = [Limit(q.unit, q.amount, q.period, q.window) for q in quotas if q.unit != "slots"]
            slots = next((quota.amount for quota in quotas if quota.unit == "slots"), None)
            self._limiters[key, len(quotas)] = Limiter(limits, slots)
        return self._limiters[key, len(quotas)]

    async def send(self, key: int, api: Api, body: Json) -> Reply:
        await asyncio.sleep(TRANSIT)
        if not body:
            return Reply(200, {}, [(0.0, b'{"data": []}')])
        if name := body.get("poll"):
            ends, usage = self._background[name]
            return Reply(200, {}, replies.response(name, usage if elapsed() >= ends else None))
        prompt = read_prompt(body)
        flex = self.spec.vendor == "openai" and body.get("service_tier") == "flex"
        seen = Seen(elapsed(), _call_name(body), key, prompt.model, api, flex)
        self.seen.append(seen)
        self._attempts[seen.call] += 1
        attempt = self._attempts[seen.call]
        seen.trouble = self._trouble(seen, attempt)
        error = await self._fail(seen.trouble) if seen.trouble else None
        if not error and (prompt.max_tokens or 0) > (self.spec.max_output or math.inf):
            error = Error(400, f"max_tokens must be at most {self.spec.max_output}")
        if not error and flex and elapsed() < self.spec.flex_full_until:
            seen.limited, seen.trouble = True, None
            error = faults.flex_full(math.ceil(self.spec.flex_full_until - elapsed()))
        reply = error_reply(error, api) if error else await self._answer(seen, prompt, attempt)
        reply.headers = {**reply.headers, "date": formatdate(now(), usegmt=True)}
        if self.spec.account:
            name = "anthropic-organization-id" if api == "messages" else "openai-organization"
            reply.headers = {**reply.headers, name: f"org-{self.name}"}
        try:
            await asyncio.sleep(TRANSIT)
        except asyncio.CancelledError:
            reply.close()
            raise
        return reply

    async def _fail(self, trouble: Trouble) -> Error | None:
        match trouble.fault:
            case "refused":
                raise TransportError("cannot connect", sent=False)
            case "reset" | "slow-reset":
                await asyncio.sleep(replies.LONG_SILENCE if trouble.fault == "slow-reset" else TRANSIT)
                raise TransportError("it closed the connection without an answer")
            case "hang":
                await asyncio.Event().wait()
            case "wall":
                wait = math.ceil((trouble.end or 0) - elapsed())
                headers = {"retry-after": str(wait)} if self.spec.vendor == "anthropic" else {}
                message = f"Usage limit reached. Try again in {wait}s."
                return Error(429, message, "usage_limit_reached", headers=headers)
        return replies.ERRORS.get(trouble.fault)

    def _usage(self, seen: Seen, prompt: Prompt, output: int, searches: int) -> tuple[Json, float]:
        """Returns the usage that the reply will report, and the dollars that go on the bill."""
        priority = prompt.body.get("service_tier") == "priority"
        tier = "priority" if priority else "flex" if seen.flex else None
        prompt = replace(prompt, tokens=prompt.tokens + searches * SEARCH_TOKENS, tier=tier)
        usd = PRICES.of(prompt, output) * (PRIORITY_FACTOR if priority else 1) + searches * SEARCH_USD
        usd *= 1 - self.spec.discount
        read, written, _ = prompt.cache
        usage: Json = {"prompt_tokens": prompt.tokens, "completion_tokens": output, "service_tier": tier}
        if seen.api == "messages":
            usage = {"input_tokens": prompt.uncached, "output_tokens": output}
            usage |= {"cache_read_input_tokens": read, "cache_creation_input_tokens": written}
        elif read:
            usage["prompt_tokens_details"] = {"cached_tokens": read}
        return usage | ({"cost": usd} if self.spec.discount else {}), usd

    async def _answer(self, seen: Seen, prompt: Prompt, attempt: int) -> Reply:
        fault: Fault | None = seen.trouble.fault if seen.trouble else None
        account = self.account_of(seen.key)
        behaviour, limiter, lookup = self._behaviour, self._limiter(account), Lookup()
        try:
            if behaviour.cache:
                lookup = behaviour.cache.look_up(self._cached, str(account), seen.api, prompt, now())
        except InvalidMarks as invalid:
            return error_reply(Error(400, str(invalid)), seen.api)
        prompt = replace(prompt, cache=lookup.use)
        refusal = limiter.admit(behaviour.admission_cost(prompt), now())
        headers = signals.limit_headers(behaviour.headers, limiter.readings(now()), now())
        if refusal:
            seen.limited, seen.trouble = True, None
            error = signals.refusal_error(refusal, prompt.model, behaviour)
            return error_reply(replace(error, headers={**headers, **error.headers}), seen.api)
        longest = prompt.max_tokens or self.spec.max_output or self.spec.answer_tokens
        output = 0 if fault == "empty" else min(self.spec.answer_tokens, longest)
        body = prompt.body
        searches = min(SEARCHES, body.get("max_tool_calls", SEARCHES)) if body.get("tools") else 0
        usage, usd = self._usage(seen, prompt, output, searches)
        runs_on = body.get("background") or (self.spec.bills_abandoned and not prompt.stream)

        def end(whole: bool) -> None:
            limiter.release(behaviour.late_charge(output), now())
            seen.answered = whole and fault != "empty"
            if whole or (runs_on and fault != "cut"):
                seen.usd = usd

        if seen.flex and self.spec.flex_queue and not body.get("background"):
            try:
                await asyncio.sleep(self.spec.flex_queue)
            except asyncio.CancelledError:  # a call that leaves the queue is not billed
                limiter.release(0, now())
                raise
        if seen.api == "responses":
            name = f"resp_{self.name}{len(self._background)}_{seen.call}"
            self._background[name] = elapsed() + BACKGROUND_SECONDS, usage
            chunks = replies.response(name, None if body.get("background") else usage, searches)
            return Reply(200, headers, chunks, end)
        seconds = self.spec.latency * (0.5 + self._luck("latency", seen.call, attempt))
        self._cached.apply(lookup, now(), now() + seconds / len(replies.PIECES))
        if fault == "junk-headers":
            headers |= replies.JUNK_HEADERS
        if prompt.stream:
            headers["content-type"] = "text/event-stream"
            stream = replies.message_stream if seen.api == "messages" else replies.stream
            return Reply(200, headers, stream(usage, fault, seconds), end)
        whole = replies.whole_message if seen.api == "messages" else replies.whole
        reply = Reply(200, headers, whole(usage, fault), end)
        try:
            await asyncio.sleep(seconds)
        except asyncio.CancelledError:
            reply.close()
            raise
        return reply


def _call_name(body: Json) -> str:
    """Returns the name with which a caller opens its newest message."""
    content = body.get("input") or body["messages"][-1]["content"]
    opening: str = (content if isinstance(content, str) else content[0]["text"]).partition(" ")[0]
    return opening if opening.startswith("call-") else PROBE
