"""Applies the retry policy (`core/retry.py`) to a call after a failed attempt."""

import random

from proxy.core.caps import LEAST_OUTPUT
from proxy.core.retry import AttemptResult, Circumstances, Retry, Stop, decide
from proxy.core.selection import Affinity
from proxy.core.verdict import Finding, Verdict
from proxy.dialects.costs import is_about_prompt, lower_cap_from, wants_new_cap_name
from proxy.gateway import flex
from proxy.gateway.attempt import Attempt
from proxy.gateway.clock import monotonic
from proxy.gateway.context import Rejected


def prepare_retry(attempt: Attempt, result: AttemptResult, store_time: float) -> bool:
    """Notes on the candidate whether and when it may be tried again. False if the call must stop."""
    call, candidate, verdict = attempt.call, attempt.candidate, result.verdict
    assert verdict is not None
    if result.local:
        raise Rejected(503, "proxy_overloaded", verdict.reason)
    candidate.exchange = None
    if candidate.standard and not result.out_of_time:
        flex.after_failure(candidate, verdict)
        return True
    if _refused_our_cap(attempt, verdict):
        return True
    # If a 429 is the target's trouble, the caller is told when to come back, instead of its error.
    throttled = verdict.kind == "throttled" and result.finding is not Finding.OWN
    candidate.verdict, candidate.error = verdict, None if throttled else attempt.reply
    candidate.tries = candidate.tries.after(result)
    given = Circumstances(
        keys=len(candidate.key_set.keys),
        is_primary=candidate.is_primary,
        is_issuer=candidate.affinity is Affinity.ISSUER,
        creates=call.request.creates,
        last_backoff=candidate.last_backoff,
    )
    decision = decide(result, candidate.tries, given, call.route.retry, random.random())
    if not isinstance(decision, Retry):
        candidate.closed = True
        if isinstance(decision, Stop):
            call.candidates = [candidate]
        return not isinstance(decision, Stop)
    candidate.demoted = decision.demoted
    # An attempt that hung may have used up the call's time. It has paused long enough, so it goes at once.
    is_late = verdict.rule == "timeout" and call.time_to_wait(store_time) <= 0
    if (wait := decision.backoff) and not is_late:
        candidate.last_backoff, now = wait, monotonic()
        if verdict.kind == "overloaded":
            patience = call.max_wait - call.report.waited
            wait = max(wait, candidate.target.memory.retry_budget.spend(patience, now))
        candidate.not_before = now + wait
    return True


def _refused_our_cap(attempt: Attempt, verdict: Verdict) -> bool:
    """Whether the target rejected an output cap that Tidegate added. If so, the next attempt gets another."""
    request, sent = attempt.call.request, attempt.permit.output_cap
    if not sent or request.output_cap or verdict.kind not in ("bad_request", "too_large"):
        return False
    memory = attempt.candidate.target.memory
    if wants_new_cap_name(verdict.reason) and not attempt.candidate.renamed_cap:
        memory.new_cap_name = attempt.candidate.renamed_cap = True
        return True
    lower = lower_cap_from(verdict.reason, sent // request.choices)
    if lower is None or lower < LEAST_OUTPUT:
        return False
    attempt.candidate.largest_cap = lower
    attempt.candidate.cap_is_models = not is_about_prompt(verdict.reason)
    return True
