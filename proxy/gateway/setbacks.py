"""What a failed attempt means for the rest of its call."""

import random

from proxy.core.retry import after_failure, backoff, shuts_key
from proxy.core.verdict import Verdict
from proxy.gateway.attempt import Attempt
from proxy.gateway.context import Rejected


def goes_round(attempt: Attempt, verdict: Verdict, now: float) -> bool:
    """Notes on the leg when it may be tried again. False if the call may go nowhere else either."""
    if attempt.ours:
        raise Rejected(503, "proxy_overloaded", verdict.reason)
    call, leg = attempt.call, attempt.leg
    leg.verdict, leg.error, leg.exchange = verdict, attempt.reply, None
    leg.attempts += 1
    leg.walls += shuts_key(verdict)

    at_fault = verdict.kind == "bad_request" and leg.is_first
    may_have_made = call.request.creates and attempt.processed
    if at_fault or may_have_made or attempt.out_of_time:
        leg.closed, call.legs = True, [leg]
        return False

    policy = call.route.retry
    spent = leg.attempts - min(leg.walls, len(leg.keyring.paths) - 1)
    step = after_failure(verdict, spent, attempt.silent, policy)
    leg.closed = step == "never"
    leg.demoted = step == "later" and not (leg.home and verdict.kind == "throttled")
    if not leg.closed and verdict.kind in ("overloaded", "throttled") and not verdict.wait:
        wait = leg.pause = backoff(policy, spent, leg.pause, random.random())
        if verdict.kind == "overloaded":
            wait = max(wait, leg.keyring.desk.allowance.spend(call.max_wait - call.report.waited, now))
        leg.not_before = now + wait
    return True
