"""Ends a call: fills in its report, and builds the reply if that is not a provider's answer."""

from msgspec import json
from multidict import CIMultiDict

from proxy.core.events import BlockedScope, CallReport
from proxy.core.verdict import Verdict
from proxy.dialects.base import Request
from proxy.dialects.errors import error_body, error_event
from proxy.gateway.admission import Dispatcher
from proxy.gateway.attempt import Attempt
from proxy.gateway.call import Call, Candidate
from proxy.gateway.context import Caller, Rejected, Reply
from proxy.gateway.downstream import DownstreamWriter
from proxy.gateway.headers import stamped
from proxy.gateway.refusal import blocked_scopes, own_fault, route_availability, state_headers
from proxy.gateway.refusal_wording import reason_header, word_refusal
from proxy.store.base import Store


def note_delivery(attempt: Attempt, store: Store) -> None:
    call, report = attempt.call, attempt.call.report
    report.outcome, report.status = "delivered", attempt.reply.status if attempt.reply else 200
    if not attempt.candidate.is_primary:
        primaries = [each for each in call.candidates if each.is_primary]
        passed = [each for each in primaries if each.denial or each.closed or each.verdict]
        report.fell_back, report.blocked = True, blocked_scopes(passed)
        for candidate in filter(_rejected_by_primary, passed):  # any incident of the target explains it
            scope = candidate.target.scope
            report.blocked += (BlockedScope(scope.name, scope.label, "it rejected the call", None, False),)
        if passed:
            report.reason = route_availability(passed, store.now(), quoting=False).reason
    elif attempt.candidate.assignment:  # only calls show that another member's cap is spent
        others = [each for each in call.candidates if each.is_primary and each is not attempt.candidate]
        capped = [each for each in others if each.denial and not each.denial.scope.id.belongs_to_caller]
        report.blocked = tuple(each for each in blocked_scopes(capped) if each.is_cap)


async def break_off(call: Call, downstream: DownstreamWriter, verdict: Verdict) -> Reply | None:
    """Ends a stream that failed after output had reached the caller, when no retry is possible."""
    report, status = call.report, 429 if verdict.kind in ("throttled", "exhausted") else 502
    report.outcome, report.status = "broken", 200
    report.reason = verdict.kind if verdict.scope == "call" else report.attempts[-1].message
    message = f"{report.target} failed in the middle of its answer: {verdict.reason}"
    error = Rejected(status, "stream_interrupted", message)
    return await _send_error_event(call.request, call.caller, downstream, error)


async def reject(
    request: Request, caller: Caller, report: CallReport, downstream: DownstreamWriter, error: Rejected
) -> Reply | None:
    report.outcome, report.status, report.reason = "rejected", error.status, error.logged
    if downstream.started:
        return await _send_error_event(request, caller, downstream, error)
    return error.reply(caller.dialect, caller.id)


async def refuse(
    call: Call, downstream: DownstreamWriter, dispatcher: Dispatcher, store: Store
) -> Reply | None:
    """Answers a call that no target can take, or none in time."""
    request, caller, report = call.request, call.caller, call.report
    if request.api.counts_tokens and not any(map(_found_malformed, call.candidates)):
        return _estimate(call)
    for candidate in call.candidates:
        if candidate.verdict and candidate.verdict.kind == "empty" and candidate.error:
            return await _deliver_empty(call, candidate, candidate.error, downstream)

    await store.sync()  # a hold is stored before anyone is told of it
    for candidate in call.candidates:
        verdict = candidate.verdict
        if candidate.closed and verdict and verdict.kind not in ("bad_request", "too_large"):
            candidate.denial = dispatcher.prospect(call, candidate).worst
    now = store.now()
    if all(map(own_fault, call.candidates)) or any(map(_rejected_by_primary, call.candidates)):
        return await _blame_caller(call, downstream, now)
    found = route_availability(call.candidates, now)
    status, code, message, resets_at = word_refusal(call, found, now)
    report.outcome, report.status, report.blocked = "refused", status, blocked_scopes(call.candidates)
    report.state, report.resets_at = found.state, found.resets_at
    report.reason = route_availability(call.candidates, now, quoting=False).reason
    if downstream.started:
        return await _send_error_event(request, caller, downstream, Rejected(status, code, message))
    headers = stamped(state_headers(found, caller, now), report, len(report.attempts))
    headers["content-type"], headers["x-tidegate-reason"] = "application/json", reason_header(found.reason)
    return Reply(status, headers, error_body(caller.dialect, status, code, message, resets_at))


def _found_malformed(candidate: Candidate) -> bool:
    """Whether a token count was rejected as malformed. Other errors only say that the server cannot count."""
    verdict, error = candidate.verdict, candidate.error
    at_fault = candidate.is_primary and verdict is not None and verdict.kind == "bad_request"
    return at_fault and error is not None and error.status in (400, 422)


def _rejected_by_primary(candidate: Candidate) -> bool:
    """Whether the route's first target gave an error that the caller would have got with no proxy."""
    is_uncertain = candidate.verdict is not None and not candidate.verdict.certain
    return candidate.is_primary and is_uncertain and bool(own_fault(candidate))


async def _deliver_empty(
    call: Call, candidate: Candidate, reply: Reply, downstream: DownstreamWriter
) -> Reply | None:
    """No other target did better, so the caller gets the empty answer as it came."""
    report = call.report
    report.outcome, report.status, report.target = "delivered", reply.status, candidate.target.label
    if downstream.started:
        await downstream.say(reply.body)
        return None
    stamped(reply.headers, report, len(report.attempts))
    return reply


def _estimate(call: Call) -> Reply:
    """Agents count tokens before they compact. An estimate serves them better than an error."""
    report = call.report
    report.outcome, report.status = "delivered", 200
    headers = CIMultiDict({"content-type": "application/json", "x-tidegate-estimated": "true"})
    body = json.encode(call.request.api.token_count(call.request.input_tokens))
    return Reply(200, stamped(headers, report, len(report.attempts)), body)


async def _blame_caller(call: Call, downstream: DownstreamWriter, now: float) -> Reply | None:
    """Rejects a call for a fault of its own, with a provider's error if there is one."""
    candidate = next((each for each in call.candidates if each.error and own_fault(each)), call.candidates[0])
    report, fault = call.report, own_fault(candidate)
    assert fault is not None
    report.blocked = blocked_scopes(call.candidates)  # a limit that is too low for it is news to the operator
    if candidate.error is None:
        raise Rejected(fault.status, fault.code, route_availability(call.candidates, now).reason)
    report.outcome, report.status = "rejected", candidate.error.status
    if downstream.started:
        error = Rejected(candidate.error.status, "invalid_request", str(fault))
        return await _send_error_event(call.request, call.caller, downstream, error)
    stamped(candidate.error.headers, report, len(report.attempts))
    return candidate.error


async def _send_error_event(
    request: Request, caller: Caller, downstream: DownstreamWriter, error: Rejected
) -> Reply | None:
    """The reply's status has been sent, so the error must be an event in its stream."""
    said = {"opening": downstream.opening, "latest": downstream.latest}
    event = error_event(request, caller.dialect, error.status, error.code, str(error), **said)
    await downstream.end_with(event)
    return None
