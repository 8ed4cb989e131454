"""One call's progress: its time, and what it has met at each target."""

import asyncio
import math
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from proxy.config.model import Params, Route
from proxy.core.admit import Permit
from proxy.core.demand import Demand
from proxy.core.denials import AdmissionQuery, Denial
from proxy.core.events import CallReport
from proxy.core.queue import FlowKey
from proxy.core.retry import Tries
from proxy.core.scopes import KeyScopes, LimitScope
from proxy.core.selection import Affinity, order_keys
from proxy.core.verdict import Verdict
from proxy.dialects.base import BULKY, USUAL_MAX_OUTPUT, Request, UnsupportedCall
from proxy.dialects.exchange import Exchange, prepare
from proxy.dialects.params import as_priced
from proxy.gateway.balance import Assignment
from proxy.gateway.clock import monotonic
from proxy.gateway.context import Caller, Rejected, Reply
from proxy.gateway.prompt_cache import CacheUse
from proxy.gateway.registry import KeySet, Target, TargetRegistry
from proxy.gateway.runtimes import SHORTEST_WAIT, Runtime, recognise
from proxy.gateway.worst_case import Exposure, add_worst_case
from proxy.store.base import Store


class Candidate(Struct, eq=False):
    """A target that a call may use, with what the call has met there."""

    key_set: KeySet
    is_primary: bool  # it is the route's first target, or balanced with that one
    affinity: Affinity = Affinity.NONE
    tries: Tries = Tries()
    not_before: float = 0.0  # when its backoff ends, on the monotonic clock
    last_backoff: float = 0.0
    demoted: bool = False  # it is tried again only if no other target is ready
    closed: bool = False  # it is not tried again
    skipped: Rejected | None = None  # why it was never tried
    verdict: Verdict | None = None  # of the last attempt
    error: Reply | None = None  # what the target answered, if the caller may be given that
    denial: Denial | None = None  # why the call last had to wait for it
    is_capped: bool = False  # a cap on tokens or money applies
    # Set when the target has refused an output cap that Tidegate added.
    largest_cap: int | None = None
    cap_is_models: bool = False  # the refusal was about the model, and not about this prompt's length
    renamed_cap: bool = False
    supported: bool = False  # the call has been prepared for it once, so it can take the call
    exchange: Exchange | None = None  # the prepared call
    exchange_key: str = ""  # the key that it was prepared for
    cache: CacheUse | None = None  # set if the target may cache some of the prompt
    # Set while Tidegate asks for the flex tier: the standard tier's keys, and when to turn to them.
    standard: KeySet | None = None
    flex_until: float = math.inf
    assignment: Assignment | None = None  # set if it is a member of a balanced group
    params: Params | None = None
    exposure: Exposure | None = None  # replaces the call's, if `params` change it

    @property
    def target(self) -> Target:
        return self.key_set.target

    @property
    def backoff(self) -> float:
        """What is left of the pause before its next attempt."""
        return max(0.0, self.not_before - monotonic()) if self.not_before else 0.0

    @property
    def group(self) -> Assignment | None:
        """Set if the call may as well go to another member of its balanced group."""
        return self.assignment if self.assignment and self.target.label in self.assignment.equals else None

    def as_sent(self, request: Request) -> Request:
        """The request with its `params`, for reading the terms on which it is billed."""
        return as_priced(request, self.params.fields) if self.params else request

    def output_cap(self, asked: int | None) -> int | None:
        return self.params.bound(asked) if self.params else asked

    def skip(self, status: int, code: str, reason: str) -> None:
        self.closed, self.skipped = True, Rejected(status, code, reason)

    def unsupported(self, reason: str) -> None:
        self.skip(400, "unsupported_by_target", reason)

    def keys_in_order(self, store: Store, query: AdmissionQuery) -> tuple[KeyScopes, ...]:
        keys = self.key_set.keys
        if len(keys) == 1:
            return keys
        in_use, cached = self.target.memory.key_in_use, query.cached or {}
        return order_keys(store.view, keys, in_use, self.tries, store.now(), cached, query.demand.run)

    def leave_flex(self) -> None:
        if self.standard:
            self.key_set, self.standard, self.flex_until, self.exchange = self.standard, None, math.inf, None

    def stay_on_key(self, permit: Permit) -> None:
        """Prompt caches belong to an account, so later calls prefer the key that had room for this one."""
        had_no_choice = permit.trials or permit.demand.cached or self.tries.failed_keys
        if len(self.key_set.keys) > 1 and not had_no_choice:
            self.target.memory.key_in_use = permit.key.id


class Call(Struct, eq=False):
    request: Request
    caller: Caller
    report: CallReport
    began: float  # on the monotonic clock
    registry: TargetRegistry
    route: Route
    caller_scopes: tuple[LimitScope, ...] = ()  # the scopes of its job and its client
    candidates: list[Candidate] = []
    issuers: dict[str, str] = {}  # the provider and key that issued each id that it names
    is_free: bool = False  # a look-up or the like, which spends no limit
    exposure: Exposure | None = None  # set if a cap applies to any of its candidates
    planned_at: float = 0.0
    is_probe: bool = False
    probed_for: Request | None = None  # for a probe: the call whose failure it checks
    probes: list[asyncio.Task[None]] = []  # the probes that check its failures
    own_wait: float = 0.0  # the time that it has waited for its job's or client's limits
    warm_waited: float = 0.0  # the time that it has waited for other calls to cache its prompt
    _runtime: Runtime | Literal[False] | None = False  # False until it is first needed

    @property
    def runtime(self) -> Runtime | None:
        if self._runtime is False:
            self._runtime = recognise(self.request, self.caller.headers)
        return self._runtime

    def time_to_wait(self, now: float) -> float:
        """How much longer it may wait. `now` is on the store's clock."""
        left = min(self.max_wait - self.report.waited, self.caller.slot_ends - now)
        age = monotonic() - self.began
        if age + left > SHORTEST_WAIT and self.runtime:
            return min(left, self.runtime.longest_wait - age)
        return left

    def is_abandoned(self) -> bool:
        """Whether its runtime has given it up. Hermes does so without closing the connection."""
        age = monotonic() - self.began
        return age > SHORTEST_WAIT and self.runtime is not None and age >= self.runtime.survives

    @property
    def guesses_api(self) -> bool:
        """Whether it is preflight's probe, of a model that may not serve Chat Completions at all."""
        return self.is_probe and self.probed_for is None

    @property
    def max_wait(self) -> float:
        caller = self.caller
        allowed = self.route.retry.max_wait if caller.max_wait is None else caller.max_wait
        # Past its timeout an SDK would send the call again, and both would be paid for.
        return allowed if self.request.stream else min(allowed, caller.sdk_timeout / 2)

    @property
    def warm_wait(self) -> float:
        """The longest that it waits for the sake of a prompt cache."""
        allowed = self.route.warm_wait
        # The wait comes on top of a reply that may itself take most of the caller's timeout.
        longest = min(allowed, self.caller.sdk_timeout / 10)
        return 0.0 if allowed == math.inf or not self.caller.rank else longest

    @property
    def flow(self) -> FlowKey:
        """Queues share a target fairly between flows."""
        return self.caller.rank, (self.caller.job_name, self.report.client)

    def adopt(self, new: Call) -> None:
        """Takes over a plan made after a reload, and keeps what the call has met at each target."""
        tried = {(each.target.label, each.affinity): each for each in self.candidates if each.tries.attempts}
        self.registry, self.route, self.caller_scopes = new.registry, new.route, new.caller_scopes
        self.exposure, self.candidates = new.exposure, []
        for candidate in new.candidates:
            before = tried.get((candidate.target.label, candidate.affinity))
            if before and not candidate.closed:
                candidate = replace(
                    before,
                    key_set=candidate.standard or candidate.key_set,
                    is_primary=candidate.is_primary,
                    is_capped=candidate.is_capped,
                    cache=candidate.cache,
                    assignment=candidate.assignment,
                    params=candidate.params,
                    exposure=candidate.exposure,
                    standard=None,
                    flex_until=math.inf,
                    supported=False,
                    exchange=None,
                )
            self.candidates.append(candidate)

    def demand(self, candidate: Candidate) -> Demand:
        request, target = self.request, candidate.target
        if self.is_free:
            return Demand(requests=0, rank=self.caller.rank, free=True)
        if not target.model:
            return Demand(rank=self.caller.rank)
        estimator = target.memory.estimator
        demand = Demand(estimator.input(request.input_tokens), rank=self.caller.rank, free=target.free)
        demand.run, demand.burndown = self.caller.run_key, target.burndown
        if request.generates:
            cap = candidate.output_cap(request.output_cap) or 0
            most, choices = target.settings.max_output, request.choices
            if most and cap > most:
                cap = most
            longest = cap or most or USUAL_MAX_OUTPUT
            demand.output, demand.choices = estimator.output(longest) * choices, choices
            demand.cap, demand.longest = cap * choices, longest * choices
        if candidate.is_capped and (exposure := candidate.exposure or self.exposure):
            add_worst_case(demand, request, candidate.key_set, exposure, self.planned_at)
            learned = None if target.settings.max_output else target.memory.largest_cap
            largest = candidate.largest_cap or learned
            if largest and request.generates and not demand.cap:
                demand.longest, demand.must_send_cap = min(demand.longest, largest * demand.choices), True
        return demand

    def query(self, candidate: Candidate, since: float = math.inf) -> AdmissionQuery:
        policy = self.registry.config.hold
        query = AdmissionQuery(self.demand(candidate), policy, since)
        query.ignores_holds = not policy.enabled and not candidate.tries.account_errors
        if len(self.candidates) == 1 and not self.is_probe:
            query.patience = self.max_wait
        if (cache := candidate.cache) and cache.is_cacheable:
            query.demand.may_be_cached, query.cached = True, cache.cached(candidate.key_set.headers)
            query.stays_until = self.planned_at + self.warm_wait
        return query

    def check_support(self, candidate: Candidate) -> asyncio.Future[None] | None:
        """Closes the candidate if its target cannot take the call. A large call is checked in a thread."""
        if candidate.supported or candidate.closed:
            return None
        if len(self.request.body) > BULKY:
            return asyncio.get_running_loop().run_in_executor(None, self._check_support, candidate)
        self._check_support(candidate)
        return None

    def _check_support(self, candidate: Candidate) -> None:
        key_id = candidate.key_set.likely_key_id
        try:
            candidate.exchange = self._prepare(candidate, key_id, None)
            candidate.exchange_key, candidate.supported = key_id, True
        except UnsupportedCall as error:
            candidate.unsupported(str(error))

    async def exchange(self, candidate: Candidate, permit: Permit) -> Exchange:
        key_id, output_cap, tool_uses = permit.key.id, permit.output_cap, permit.tool_uses
        same_reasoning = key_id == candidate.exchange_key or not self.request.reasoning_ids
        if candidate.exchange and same_reasoning and output_cap is None and tool_uses is None:
            return candidate.exchange
        if len(self.request.body) > BULKY:
            return await asyncio.to_thread(self._prepare, candidate, key_id, output_cap, tool_uses)
        return self._prepare(candidate, key_id, output_cap, tool_uses)

    def _prepare(
        self, candidate: Candidate, key_id: str, output_cap: int | None, tool_uses: int | None = None
    ) -> Exchange:
        request, target = self.request, candidate.target
        foreign: frozenset[str] = frozenset()
        if request.reasoning_ids:
            owner = owner_name(target.provider.name, key_id)
            # Reasoning whose issuer is unknown is assumed to come from the route's primary provider.
            unseen = owner if target.provider.name == self.route.primary.provider else None
            foreign = frozenset([n for n in request.reasoning_ids if self.issuers.get(n, unseen) != owner])
        name = target.provider.name
        model = target.model or next(each.model for each in self.route.targets if each.provider == name)
        cap = candidate.output_cap(output_cap and max(1, output_cap // request.choices))
        return prepare(
            request,
            target.wire,
            model,
            strip_reasoning=foreign,
            output_cap=cap,
            max_output=target.settings.max_output,
            tool_uses=tool_uses,
            tier=candidate.key_set.tier if candidate.standard else None,
            params=candidate.params.fields if candidate.params else None,
            shares_prefix=candidate.cache is not None and candidate.cache.is_shared,
        )


def new_report(request: Request, caller: Caller) -> CallReport:
    client = caller.client.name if caller.client else None
    return CallReport(
        id=caller.id,
        api=request.api.name,
        counts_tokens=request.api.counts_tokens,
        is_lookup=request.method == "GET" and not request.state_ids,
        job=caller.job_name,
        run=caller.run,
        client=client,
        stream=request.stream,
        trace=_trace_headers(caller) if "traceparent" in caller.headers else (),
    )


def _trace_headers(caller: Caller) -> tuple[tuple[str, str], ...]:
    headers = caller.headers
    return tuple((name, headers[name]) for name in ("traceparent", "tracestate") if name in headers)


def owner_name(provider: str, key_id: str) -> str:
    return f"{key_id} {provider}"


def size_name(issued: str) -> str:
    """The name of the pin that holds a stored response's size in tokens."""
    return f"size {issued}"
