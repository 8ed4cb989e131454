"""The one loop: choose a target, wait for admission, send, judge, then deliver or go round."""

import random
from collections.abc import Callable
from functools import partial

from msgspec import json
from multidict import CIMultiDict

from proxy.config.model import Config
from proxy.core.events import CallReport
from proxy.core.retry import after_failure, backoff, shuts_key
from proxy.core.verdict import OK, Verdict
from proxy.dialects.base import Request
from proxy.dialects.errors import error_body, error_event
from proxy.gateway.admission import Admission, Interrupted
from proxy.gateway.attempt import Attempt
from proxy.gateway.call import Call, Leg
from proxy.gateway.context import Caller, Outlet, Rejected, Reply
from proxy.gateway.directory import Directory
from proxy.gateway.mouth import Mouth
from proxy.gateway.plan import find_route, lay_out
from proxy.gateway.refusal import CODES, own_fault, route_standing, walls
from proxy.gateway.upstream import Upstream
from proxy.store.base import Store


class Gateway:
    def __init__(
        self, config: Config, store: Store, upstream: Upstream, sink: Callable[[CallReport], None]
    ) -> None:
        self.directory = Directory(config)
        self.store = store
        self.upstream = upstream
        self.admission = Admission(store)
        self.sink = sink
        self.stopping = False

    def reload(self, config: Config) -> None:
        self.directory = Directory(config)
        self.admission.interrupt()

    def stop(self) -> None:
        self.stopping = True
        self.admission.interrupt()

    async def serve(self, request: Request, caller: Caller, outlet: Outlet) -> Reply | None:
        """Gives the whole reply, or None if it went through the outlet."""
        began, mouth = self.store.now(), Mouth(outlet)
        report = new_report(request, caller)
        if request.stream:
            mouth.keep_alive(caller.id, caller.sdk_timeout)
        try:
            try:
                reply = await self._deliver(await self.plan(request, caller, report, began), mouth)
            except Rejected as error:
                report.outcome, report.status, report.reason = "rejected", error.status, error.logged
                reply = await _fail(request, caller, mouth, error, rejection_headers(error, caller.id))
            return reply
        finally:
            mouth.hush()
            report.took = self.store.now() - began
            self.sink(report)

    async def plan(self, request: Request, caller: Caller, report: CallReport, began: float) -> Call:
        named = request.state_ids + request.reasoning_ids
        issuers = await self.store.owners(named) if named else {}
        directory = self.directory
        route = find_route(directory, request, caller, issuers)
        call = Call(request, caller, report, began, directory, route, issuers=issuers)
        report.model, report.route = request.model, route.name
        await lay_out(call, began)
        return call

    async def _deliver(self, call: Call, mouth: Mouth) -> Reply | None:
        report = call.report
        while True:
            if self.stopping:
                raise Rejected(503, "shutting_down", "the proxy is shutting down; try again")
            if call.directory is not self.directory:
                call = await self._replan(call)
            try:
                grant = await self.admission.acquire(call)
            except Interrupted:
                continue
            if grant is None:
                return await self._refuse(call, mouth)

            leg, ticket = grant
            report.target = leg.keyring.desk.label
            if not leg.attempts:
                leg.keyring.desk.allowance.earn()
            attempt = Attempt(call, leg, ticket, mouth, self.store)
            verdict = await attempt.run(self.upstream, partial(self.admission.another_is_ready, call, leg))
            if attempt.ours:
                raise Rejected(503, "proxy_overloaded", verdict.reason)
            report.verdicts += ((report.target, verdict.kind),)

            if verdict is OK:
                self._note_delivery(call, leg, attempt)
                return attempt.reply
            if mouth.answering:
                return await _break_off(call, mouth, verdict)
            self._note_failure(call, leg, attempt, verdict)

    async def _replan(self, old: Call) -> Call:
        """After a reload. A call whose route has gone keeps to the old one."""
        try:
            call = await self.plan(old.request, old.caller, old.report, old.began)
        except Rejected:
            old.directory = self.directory
            return old
        tried = {leg.keyring.desk.label: leg for leg in old.legs if leg.attempts}
        for leg in call.legs:
            if before := tried.get(leg.keyring.desk.label):
                leg.attempts, leg.verdict, leg.error = before.attempts, before.verdict, before.error
                leg.not_before, leg.demoted, leg.closed = (
                    before.not_before,
                    before.demoted,
                    before.closed or leg.closed,
                )
        return call

    def _note_delivery(self, call: Call, leg: Leg, attempt: Attempt) -> None:
        report = call.report
        report.outcome, report.status = "delivered", attempt.reply.status if attempt.reply else 200
        if not leg.is_first:
            passed = [
                other
                for other in call.legs
                if other.is_first and (other.obstacle or other.closed or other.verdict)
            ]
            report.fell_back, report.walls = True, walls(passed)
            if passed:
                call.legs = passed
                report.reason = route_standing(call, self.store.now(), quoting=False).reason

    def _note_failure(self, call: Call, leg: Leg, attempt: Attempt, verdict: Verdict) -> None:
        policy, now = call.route.retry, self.store.now()
        leg.verdict, leg.error, leg.exchange = verdict, attempt.reply, None
        leg.attempts += 1
        leg.walls += shuts_key(verdict)
        spent = leg.attempts - min(leg.walls, len(leg.keyring.paths) - 1)
        step = after_failure(verdict, spent, attempt.silent, policy)
        leg.closed = step == "never"
        leg.demoted = step == "later" and not (leg.home and verdict.kind == "throttled")
        if step != "never" and verdict.kind in ("overloaded", "throttled") and not verdict.wait:
            leg.pause = backoff(policy, spent, leg.pause, random.random())
            owed = 0.0
            if verdict.kind == "overloaded":
                owed = leg.keyring.desk.allowance.spend(call.max_wait - call.report.waited, now)
            leg.not_before = now + max(leg.pause, owed)

        at_fault = verdict.kind == "bad_request" and leg is call.legs[0]
        may_have_made = call.request.creates and attempt.processed
        if at_fault or may_have_made or attempt.out_of_time:
            leg.closed, call.legs = True, [leg]

    async def _refuse(self, call: Call, mouth: Mouth) -> Reply | None:
        request, caller, report = call.request, call.caller, call.report
        faults = [own_fault(leg) for leg in call.legs]
        if request.api == "count_tokens":
            # Agents count before they compact. An estimate serves them better than an error.
            report.outcome, report.status = "delivered", 200
            headers = CIMultiDict({"content-type": "application/json", "x-tidegate-estimated": "true"})
            return Reply(
                200, _own_headers(call, headers), json.encode({"input_tokens": request.input_tokens})
            )
        if all(faults):
            leg = next((leg for leg in call.legs if leg.error), call.legs[0])
            fault = own_fault(leg)
            assert fault is not None
            if leg.error is None:
                raise Rejected(fault.status, fault.code, route_standing(call, self.store.now()).reason)
            report.outcome, report.status = "rejected", leg.error.status
            _own_headers(call, leg.error.headers)
            if not mouth.started:
                return leg.error
            return await _fail(
                request, caller, mouth, Rejected(leg.error.status, "invalid_request", str(fault)), None
            )

        await self.store.sync()  # a hold is stored before anyone is told of it
        for leg in call.legs:
            if leg.closed and not own_fault(leg):
                self.admission.prospect(call, leg)
        now = self.store.now()
        standing = route_standing(call, now)
        report.outcome, report.status, report.walls = "refused", standing.status, walls(call.legs)
        report.state, report.resets_at = standing.state, standing.resets_at
        report.reason = route_standing(call, now, quoting=False).reason
        error = Rejected(
            standing.status, CODES[standing.state], f"No target can take this call. {standing.reason}"
        )
        headers = _own_headers(call, standing.headers(caller, now))
        return await _fail(request, caller, mouth, error, headers, standing.resets_at)


def new_report(request: Request, caller: Caller) -> CallReport:
    client = caller.client.name if caller.client else None
    return CallReport(
        id=caller.id,
        api=request.api,
        job=caller.job_name,
        run=caller.run,
        client=client,
        stream=request.stream,
    )


def rejection_headers(error: Rejected, call_id: str) -> CIMultiDict[str]:
    passing = error.status == 503
    headers = CIMultiDict(
        {"x-tidegate-request-id": call_id, "x-should-retry": "true" if passing else "false"}
    )
    if passing:
        headers["retry-after"] = "1"
    return headers


def _own_headers(call: Call, headers: CIMultiDict[str]) -> CIMultiDict[str]:
    headers["x-tidegate-attempts"] = str(len(call.report.verdicts))
    headers["x-tidegate-waited-ms"] = str(round(call.report.waited * 1000))
    headers["x-tidegate-request-id"] = call.report.id
    return headers


async def _fail(
    request: Request,
    caller: Caller,
    mouth: Mouth,
    error: Rejected,
    headers: CIMultiDict[str] | None,
    resets_at: float | None = None,
) -> Reply | None:
    if headers is None or mouth.started:
        await mouth.end_with(error_event(request.api, caller.dialect, error.status, error.code, str(error)))
        return None
    headers["content-type"] = "application/json"
    return Reply(
        error.status, headers, error_body(caller.dialect, error.status, error.code, str(error), resets_at)
    )


async def _break_off(call: Call, mouth: Mouth, verdict: Verdict) -> Reply | None:
    """Part of an answer has gone, so no other may follow it."""
    report, limited = call.report, verdict.kind in ("throttled", "exhausted")
    report.outcome, report.status = "broken", 200
    report.reason = verdict.kind if verdict.scope == "call" else verdict.reason
    message = f"{report.target} failed in the middle of its answer: {verdict.reason}"
    event = error_event(
        call.request.api, call.caller.dialect, 429 if limited else 502, "stream_interrupted", message
    )
    await mouth.end_with(event if call.request.stream else None)
    return None
