"""Works out why a call could not be delivered, and when the caller should come back."""

import math

from multidict import CIMultiDict

from proxy.core.availability import Availability, healthiest
from proxy.core.denials import QUEUEING
from proxy.core.events import BlockedScope
from proxy.core.limits import timestamp
from proxy.gateway.call import Candidate
from proxy.gateway.context import Caller, Rejected

STATUSES: frozendict[str, int] = frozendict(ready=200, paused=429, evicted=429, down=503)
CODES = frozendict({"paused": "rate_limit_exceeded", "evicted": "quota_exhausted", "down": "unavailable"})


def rules_out_retry(found: Availability, caller: Caller, now: float) -> bool:
    """Only a pause that ends before the job's next slot is worth a retry."""
    too_late = max(now, found.resets_at or now) >= caller.slot_ends
    return found.state != "ready" and (found.state != "paused" or too_late)


def state_headers(found: Availability, caller: Caller, now: float) -> CIMultiDict[str]:
    headers = CIMultiDict({"x-tidegate-state": str(found.state)})
    if found.resets_at is not None:
        headers["x-tidegate-resets-at"] = timestamp(found.resets_at)
    if rules_out_retry(found, caller, now):
        # Runtimes ignore this header, and would sleep through a `Retry-After` of any length.
        headers["x-should-retry"] = "false"
    elif found.resets_at is not None:
        headers["retry-after"] = str(max(1, math.ceil(found.resets_at - now)))
    return headers


def own_fault(candidate: Candidate) -> Rejected | None:
    """Returns the reason if the call itself is why this target will not take it."""
    denial, verdict = candidate.denial, candidate.verdict
    if denial and denial.cause == "never":
        return Rejected(413, "request_too_large", denial.reason)
    if verdict and verdict.kind in ("bad_request", "too_large"):
        code = "reply_too_large" if verdict.kind == "too_large" else "unusable_reply"
        return Rejected(502, code, verdict.reason)
    # No circuit has opened, so no other call has met the same error.
    has_circuit = denial and denial.cause in ("block", "trial")
    if verdict and candidate.error and candidate.closed and not has_circuit:
        return Rejected(502, "rejected_by_target", verdict.reason)
    return candidate.skipped


def _availability_for(candidate: Candidate, now: float) -> Availability:
    """The target's state as this call has met it. Its own failures count, although no circuit is open."""
    denial, verdict = candidate.denial, candidate.verdict
    is_backing_off = candidate.backoff and not (denial and denial.scope.id.belongs_to_caller)
    if verdict and (candidate.closed or is_backing_off) and (denial is None or denial.cause in QUEUEING):
        if verdict.kind in ("throttled", "exhausted"):
            return Availability("paused", verdict.reason, now + max(candidate.backoff, 1))
        return Availability("down", verdict.reason)
    return Availability.of_denial(denial, now) if denial else Availability("paused", "its queue is too long")


def route_availability(candidates: list[Candidate], now: float, *, quoting: bool = True) -> Availability:
    """Without `quoting`, the reason leaves out complaints about the call, which may repeat its prompt."""
    targets, reasons = [], []
    for candidate in candidates:
        label = candidate.target.label
        if fault := own_fault(candidate):
            reasons.append(f"{label}: {fault if quoting or not candidate.error else 'it rejected the call'}")
            continue
        targets.append(found := _availability_for(candidate, now))
        until = f" until {timestamp(found.resets_at)}" if found.resets_at else ""
        if found.denial and found.denial.scope.id.belongs_to_caller:
            label = found.denial.scope.label
        reasons.append(f"{label} is {found.state}{until}: {found.reason}")
    best = healthiest(targets) if targets else Availability("down")
    return Availability(best.state, "; ".join(dict.fromkeys(reasons)), best.resets_at)


def blocked_scopes(candidates: list[Candidate]) -> tuple[BlockedScope, ...]:
    blocked = []
    for denial in (candidate.denial for candidate in candidates):
        if denial and denial.cause in ("block", "trial", "cap", "never"):
            scope, never = denial.scope, denial.cause == "never"
            is_cap = never or denial.cause == "cap"
            blocked.append(
                BlockedScope(scope.name, scope.label, denial.reason, denial.resets_at, is_cap, never)
            )
    return tuple(blocked)
