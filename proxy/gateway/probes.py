"""Sends one-token calls to find out whether a target works, when real calls have not shown it."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from msgspec import Struct

from proxy.core.breaker import LONGEST_NEEDED
from proxy.core.circuit import circuit_kind
from proxy.core.events import CallReport
from proxy.core.limits import PRIORITY_RANK
from proxy.core.observe import AnnounceKeyOutage, Observe, Unprobed, has_open_circuit
from proxy.core.retry import AttemptResult
from proxy.core.state import state_of
from proxy.core.verdict import OK, Finding
from proxy.dialects.base import Request
from proxy.dialects.exchange import probe_request
from proxy.gateway.admission import Dispatcher
from proxy.gateway.attempt import Attempt
from proxy.gateway.call import Call, Candidate, new_report
from proxy.gateway.clock import monotonic
from proxy.gateway.context import Caller
from proxy.gateway.downstream import NOBODY, DownstreamWriter
from proxy.gateway.plan import note_caps
from proxy.gateway.registry import KeySet, Target
from proxy.gateway.tasks import cancel_all
from proxy.gateway.upstream import Upstream
from proxy.store.base import Store

TURN_WAIT = 30.0  # the longest that a probe waits for a permit
ANSWER_WAIT = 10.0  # beyond the time that the failed attempt took
TRUSTED_FOR = 30.0  # after a probe passes, account errors start no other for this long
TRANSIENT = ("throttled", "overloaded")
MOST_INCONCLUSIVE = 4
VERDICT_WAIT = 2.0  # how long a failed call waits for its probes before the caller is told


class Prober(Struct):
    _store: Store
    _upstream: Upstream
    _dispatcher: Dispatcher
    _sink: Callable[[CallReport], None]
    _running: dict[str, asyncio.Task[None]] = {}  # by the scope of the model and key

    def follow_up(self, attempt: Attempt, result: AttemptResult) -> None:
        """Starts probing if the failed attempt may be the target's fault, and no other call will tell."""
        call, failure = attempt.call, attempt.failure
        if failure is None or not self._is_needed(attempt, result.finding, failure):
            return
        scope = failure.permit.key.model_scope.name
        if scope not in self._running:
            probing = self._probe_keys(call, attempt.candidate.target, failure, ANSWER_WAIT + result.took)
            self._running[scope] = asyncio.create_task(probing)
            self._running[scope].add_done_callback(lambda _: self._running.pop(scope))
        call.probes.append(self._running[scope])

    def _is_needed(self, attempt: Attempt, finding: Finding, failure: Observe) -> bool:
        breaker = state_of(self._store.view, failure.permit.key.model_scope.name).health.breaker
        since_passed = self._store.now() - breaker.passed_at
        if circuit_kind(failure.verdict) and breaker.overruled and since_passed < TRUSTED_FOR:
            return False
        if finding is not Finding.NOTED:
            return finding is Finding.SUSPECT
        if not failure.can_probe or failure.stalled or failure.verdict.kind == "bad_request":
            return False
        call, candidate = attempt.call, attempt.candidate
        if since_passed <= failure.age:  # another call has passed since this one arrived
            return False
        # A lone call is running out of attempts, and there is no other traffic to judge the target by.
        return candidate.closed or candidate.tries.attempts >= call.route.retry.attempts - 1 > 1

    async def _probe_keys(self, call: Call, target: Target, failure: Observe, timeout: float) -> None:
        if not await self._confirms(call, target, failure.permit.key.id, failure, timeout):
            return
        # An outage is the whole target's only if the other keys fail too.
        for other in failure.other_keys if failure.verdict.kind == "overloaded" else ():
            is_down = has_open_circuit(self._store.view, other, self._store.now())
            if not is_down and not await self._confirms(call, target, other.id, failure, timeout):
                breaker = state_of(self._store.view, other.model_scope.name).health.breaker
                if breaker.works_since(failure.permit.at):
                    await self._store.apply(AnnounceKeyOutage(failure))
                return

    async def _confirms(
        self, call: Call, target: Target, key_id: str, failure: Observe, timeout: float
    ) -> bool:
        """Probes one key until a probe passes or a circuit opens. Returns whether one opened."""
        key_set = target.pinned[key_id] if len(target.pinned) > 1 else target.key_set
        if tier := failure.permit.key.model_scope.id.tier:
            key_set = key_set.at_tier(tier)  # the evidence belongs where the failure was counted
        inconclusive = 0
        for _ in range(LONGEST_NEEDED):
            if has_open_circuit(self._store.view, key_set.keys[0], self._store.now()):
                return True
            result = await self.send(call, key_set, call.request, TURN_WAIT, timeout)
            # A probe that is still silent has lasted longer than the call did, so it has fared better.
            verdict = (result.verdict or OK) if result else None
            if verdict and verdict.kind in TRANSIENT and verdict.kind != failure.verdict.kind:
                inconclusive += 1  # a stray 429 or 503 says nothing about the failure in question
                if inconclusive < MOST_INCONCLUSIVE:
                    continue
            if result is None or verdict is None or verdict.kind != failure.verdict.kind:
                if verdict is not OK and key_id == failure.permit.key.id:
                    await self._store.apply(Unprobed(failure))
                return False
            if result.finding is Finding.CONCLUSIVE:
                return True
        return False

    async def send(
        self, asking: Call, key_set: KeySet, failed: Request | None, wait: float, timeout: float | None = None
    ) -> AttemptResult | None:
        """Sends one probe, unless it cannot be admitted within `wait`. It uses the API of `failed`."""
        target, store = key_set.target, self._store
        request = probe_request(failed.api if failed else None, target.wire, target.model)
        rank = PRIORITY_RANK["high"] if failed else asking.caller.rank
        caller = Caller(id=asking.caller.id, job_name=asking.caller.job_name, rank=rank, max_wait=wait)
        report = new_report(request, caller)
        call = Call(request, caller, report, monotonic(), asking.registry, asking.route)
        call.candidates, call.planned_at = [Candidate(key_set, True)], store.now()
        call.is_probe, call.probed_for = True, failed
        note_caps(call)
        if (grant := await self._dispatcher.acquire(call)) is None:
            return None
        attempt = Attempt(call, *grant, DownstreamWriter(NOBODY), store, lambda *_: False)
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    await attempt.run(self._upstream)
        finally:
            if report.usd:  # it is on the provider's bill, so it belongs in the spend; it is no job's call
                report.id, report.job, report.kind = f"{report.id}-probe", None, "probe"
                report.took = monotonic() - call.began
                report.outcome, report.status = "delivered", 200
                self._sink(report)
        await store.sync()
        return report.attempts[-1]

    async def close(self) -> None:
        await cancel_all(*self._running.values())


async def await_probes(call: Call) -> None:
    """Gives the call's probes a moment, so that its refusal can say whether the target is at fault."""
    if pending := [probe for probe in call.probes if not probe.done()]:
        await asyncio.wait(pending, timeout=VERDICT_WAIT)
