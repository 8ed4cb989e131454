"""One attempt at one target: sends the call, passes the reply on, and always settles the permit."""

import asyncio
import random
from collections.abc import Callable
from contextlib import suppress
from io import BytesIO

from msgspec import Struct
from msgspec.structs import replace
from multidict import CIMultiDict

from proxy.config.model import Timeouts
from proxy.core.admit import Permit
from proxy.core.breaker import PROBE
from proxy.core.circuit import circuit_kind
from proxy.core.deferred import Work
from proxy.core.observe import Finished, Observe
from proxy.core.retry import EARNED_PER_ANSWER, EARNED_PER_CALL, AttemptResult, Stage
from proxy.core.scopes import FOUND
from proxy.core.settle import Settle
from proxy.core.tiers import FLEX
from proxy.core.usage import Usage
from proxy.core.verdict import OK, Finding, Organisation, PlanReading, Reading, Verdict
from proxy.dialects.errors import recast_error
from proxy.dialects.exchange import Exchange
from proxy.dialects.outgoing import Outgoing
from proxy.dialects.replies import usage_in_error
from proxy.gateway.balance import member_name
from proxy.gateway.billing import Bill, bill_reported, bill_unreported
from proxy.gateway.call import Call, Candidate, owner_name, size_name
from proxy.gateway.classify import classify
from proxy.gateway.clock import monotonic
from proxy.gateway.context import Reply
from proxy.gateway.downstream import DownstreamWriter
from proxy.gateway.flex import LONGEST_QUEUE
from proxy.gateway.headers import add_own_credentials, call_headers, reply_headers, stamped
from proxy.gateway.quotes import without_quotes
from proxy.gateway.redaction import blank, secrets_among
from proxy.gateway.registry import LONGEST_MODEL_NAME
from proxy.gateway.relay import Relay
from proxy.gateway.sending import NoKey, Sender
from proxy.gateway.upstream import Response, TransportError, Upstream, read_up_to
from proxy.gateway.watchdog import AttemptTimeout, Watchdog
from proxy.providers.organisations import read_organisation
from proxy.providers.readings import are_ample, read_limits
from proxy.providers.times import provider_time
from proxy.providers.verdicts import verdict_of
from proxy.store.base import Store

MAX_ERROR_BYTES = 1 << 16  # how much of an error's body the verdict rules get
ERROR_TIMEOUT = 2.0
SKIP_HEADERS_FOR = 0.02  # a limit that is hardly touched cannot be spent in this many seconds
LONG_SILENCE = 3.0  # a connection that dies after this long is no passing fault, and may have been billed
MOST_RESENDS = 4  # within one attempt, after a refusal of its key or of a header's value
CONFLICT = 409
NO_KEY = "no-key"  # the rule of the verdict on an attempt that had no key to send
GATEWAY_TIMEOUTS = (408, 504, 522, 524)
# These providers finish and bill a stream that its caller has closed.
BILLS_CLOSED_STREAMS = ("gemini", "vertex", "bedrock", "groq", "mistral", "openrouter")


class Attempt(Struct):
    """`run` returns how it ended, and adds the same result to the call's report, even if it is cancelled."""

    call: Call
    candidate: Candidate
    permit: Permit
    downstream: DownstreamWriter
    _store: Store
    _can_move: Callable[[Call, Candidate], bool]
    relay: Relay | None = None  # set once a 2xx reply has begun
    reply: Reply | None = None  # the answer unless it was streamed, or an error that the caller may be given
    failure: Observe | None = None  # what was recorded of its failure, for probes to check
    caller_left: bool = False  # before it had the answer
    _sent: bool = False
    _status: int = 0
    _readings: list[Reading | PlanReading] | None = None
    _organisation: Organisation | None = None
    _error_usage: Usage | None = None

    async def run(self, upstream: Upstream) -> AttemptResult:
        call, target, began = self.call, self.candidate.target, monotonic()
        request, report = call.request, call.report
        report.target = target.label
        if not self.candidate.tries.attempts:
            target.memory.retry_budget.earn(EARNED_PER_CALL)
        verdict, finding, silent, out_of_time, local = None, Finding.CONCLUSIVE, False, False, False
        spent, message = began - call.began - report.waited, ""
        try:
            try:
                timeouts, sdk_timeout = self._timeouts(began), call.caller.sdk_timeout
                with Watchdog(timeouts, request.stream, spent, self._can_give_up, sdk_timeout) as watchdog:
                    verdict = await self._exchange(upstream, watchdog)
            except NoKey as error:
                # The keyring announces this. It may be one replica's trouble alone, so no circuit opens here.
                verdict, finding = Verdict("unauthorized", None, "key", str(error), NO_KEY), Finding.NOTED
            except TransportError as error:
                self._sent, local = error.sent, error.local
                verdict = Verdict("overloaded", None, "model", str(error), "network")
            except AttemptTimeout as error:
                self._sent |= not request.body  # the upstream client only reports when a body has left
                silent, out_of_time = True, error.total
                verdict = Verdict("overloaded", None, "model", str(error), "timeout")
            if self.relay and self.relay.reply:
                self.reply = self.relay.reply
            message = "" if verdict is OK else self._safe_reason(verdict)
            if verdict is OK:
                target.memory.retry_budget.earn(EARNED_PER_ANSWER)
            elif not local and verdict.rule != NO_KEY:
                self.failure = self._observe_failure(replace(verdict, reason=message), silent)
                got_no_answer = verdict.rule == "network" or self._status in GATEWAY_TIMEOUTS
                silent |= got_no_answer and monotonic() - began >= LONG_SILENCE
                finding = await self._store.apply(self.failure)
        finally:
            if verdict is None and self.relay and self.relay.finished:
                verdict = OK  # the caller hung up on hearing the finish
            timing = began - call.began, monotonic() - began
            result = AttemptResult(
                target.label,
                self.permit.key.id,
                verdict,
                self._stage(),
                self._status,
                finding,
                *timing,
                silent,
                out_of_time,
                local,
                message=message,
            )
            result = self._settle(result)
            report.attempts += (result.without_quotes(),)
        return result

    def _timeouts(self, now: float) -> Timeouts:
        timeouts, candidate = self.call.route.timeouts, self.candidate
        if candidate.key_set.tier != FLEX:
            return timeouts
        # A flex call may queue at the provider for minutes before its first token.
        if candidate.standard:
            left = max(1.0, candidate.flex_until - now)
            return replace(timeouts, first_token=left, reply=left)
        first_token, reply = max(timeouts.first_token, LONGEST_QUEUE), max(timeouts.reply, LONGEST_QUEUE)
        return replace(timeouts, first_token=first_token, reply=reply)

    @property
    def delivered(self) -> bool:
        """Whether the caller got the whole answer. Ask only after `run` has ended."""
        attempts = self.call.report.attempts
        return bool(attempts) and attempts[-1].verdict is OK and not self.caller_left

    def _stage(self) -> Stage:
        if self.downstream.answering:
            return "answering"
        if not self._sent:
            return "unsent"
        return "declined" if 300 <= self._status < 500 and self._status != 408 else "sent"

    async def _exchange(self, upstream: Upstream, watchdog: Watchdog) -> Verdict:
        call = self.call
        exchange = await call.exchange(self.candidate, self.permit)
        if assignment := self.candidate.assignment:
            await assignment.remember(self._store, self.candidate.target.label)
        sender = Sender(call.registry.keyring, self.candidate.key_set, self.permit.key.id)
        connect, may_replace_key, resends = call.route.timeouts.connect, True, 0
        while True:
            outgoing = self._outgoing(exchange)
            response = await sender.send(upstream, outgoing, connect, self._note_sent)
            try:
                self._sent, self._status = True, response.status
                self._read_limits(response)
                if 200 <= response.status < 300:
                    self.relay = Relay(call, self.downstream)
                    return await self.relay.run(self, response, exchange, watchdog)
                body = await _error_body(response)
                self._error_usage = usage_in_error(body)
                verdict = self.classify_error(response, body, exchange)
            finally:
                response.close()
            # An outdated key or an unknown beta says nothing about the target, so the call goes again.
            if verdict.kind == "unauthorized" or response.status == 401:
                is_mended, may_replace_key = may_replace_key and await sender.replace_key(), False
            else:
                error = body[:MAX_ERROR_BYTES]
                is_mended = response.status == 400 and sender.note_refused_values(outgoing, error)
            if not is_mended or resends == MOST_RESENDS:
                return verdict
            self.reply, self._sent, self._status, resends = None, False, 0, resends + 1

    def _outgoing(self, exchange: Exchange) -> Outgoing:
        request, caller, key_set = self.call.request, self.call.caller, self.candidate.key_set
        translated = exchange.translated
        headers = call_headers(key_set.headers[self.permit.key.id], caller, translated)
        if key_set.uses_callers_key:
            add_own_credentials(headers, caller, key_set.target.provider, translated)
        if request.api.opaque and not request.fields and request.content_type:
            headers["content-type"] = request.content_type
        query, model = "" if translated else caller.query, exchange.to.model
        return Outgoing(
            request.method, exchange.path, headers, exchange.pieces, query, model, request.stream, translated
        )

    def _note_sent(self) -> None:
        self._sent = True

    def _can_give_up(self) -> bool:
        """Whether the attempt may be given up: nobody waits for it, or the call can go elsewhere."""
        call, candidate = self.call, self.candidate
        return self.caller_left or candidate.standard is not None or self._can_move(call, candidate)

    def falls_back_if_empty(self) -> bool:
        """Whether to try another target after a reply with no output."""
        request = self.call.request
        return not self.call.is_probe and request.api.expects_output(request) and self._can_give_up()

    @property
    def needs_usage(self) -> bool:
        """Whether its usage matters enough to keep reading after the caller has left."""
        return self.permit.counts_usage or self.call.request.background

    def reads_to_end(self) -> bool:
        """Whether to read the rest of the reply for its usage, if the caller leaves now."""
        if not (self.needs_usage and self._sent):
            return False
        stream = self.relay.stream if self.relay else None
        request, preset = self.call.request, self.candidate.target.provider.preset.name
        is_billed = request.background or preset in BILLS_CLOSED_STREAMS
        return not request.stream or is_billed or (stream is not None and stream.finished)

    def leave(self) -> None:
        """The caller has gone, and the attempt goes on without it."""
        self.caller_left = not (self.relay and self.relay.finished)
        self.downstream.abandon()

    def _read_limits(self, response: Response) -> None:
        key_set, key_id, now = self.candidate.key_set, self.permit.key.id, monotonic()
        if (sharing := self.permit.key.sharing) and sharing.finds_organisation:
            self._organisation = read_organisation(response.headers)
        if response.status != 200 or now >= key_set.ample_until.get(key_id, 0.0):
            sent_at = provider_time(response.headers, self._store.now())
            self._readings = read_limits(response.headers, sent_at, key_set.target.provider.preset)
            key_set.ample_until[key_id] = now + SKIP_HEADERS_FOR if are_ample(self._readings) else 0.0

    def classify_error(self, response: Response, body: bytes, exchange: Exchange) -> Verdict:
        """Returns the verdict on an error. If the error may be this call's own, keeps it for the caller."""
        call, provider, status = self.call, self.candidate.target.provider, response.status
        body, now = blank(body, self._secrets()), provider_time(response.headers, self._store.now())
        start = body[:MAX_ERROR_BYTES]
        verdict = verdict_of(status, response.headers, start, now, provider.preset, provider.rules)
        verdict = classify(call, self.candidate, exchange.path, status, verdict)
        may_be_reseller = not (provider.preset.name or self._organisation)
        # A reseller may name the organisation behind it, but its own errors are about its own keys.
        if may_be_reseller and self.permit.key.account_scope.id.key_id.startswith(FOUND):
            verdict = replace(verdict, of_project=True)
        unconfirmed = circuit_kind(verdict) is not None and not verdict.certain
        bare_429 = verdict.kind == "throttled" and not verdict.wait
        if unconfirmed or bare_429 or verdict.kind in ("bad_request", "too_large"):
            headers = self.headers(response)
            if status < 400 or exchange.translated:
                status = max(status, 400)
                body = recast_error(call.caller.dialect, status, body)
                headers["content-type"] = "application/json"
            if status != CONFLICT:  # the SDKs retry a 409, which may only mean that the object is busy
                headers["x-should-retry"] = "false"
            self.reply = Reply(status, headers, body)
        return verdict

    def _safe_reason(self, verdict: Verdict) -> str:
        """`classify` leaves a complaint about the call whole, for its caller. Nobody else may see it so."""
        if verdict.kind not in ("bad_request", "too_large"):
            return verdict.reason
        request = self.call.probed_for or self.call.request
        return without_quotes(verdict.reason, request, self.candidate.target.model)

    def _secrets(self) -> tuple[str, ...]:
        key_set = self.candidate.key_set
        if key_set.uses_callers_key:
            return key_set.target.secrets + secrets_among(self.call.caller.credential)
        if key_set.sources:
            keyring = self.call.registry.keyring
            read = (secret for source in key_set.sources.values() for secret in keyring[source].secrets)
            return key_set.target.secrets + secrets_among(*read)
        return key_set.target.secrets

    def headers(self, response: Response, *, streamed: bool = False) -> CIMultiDict[str]:
        report = self.call.report
        headers = stamped(reply_headers(response.headers, self._secrets()), report, len(report.attempts) + 1)
        headers["x-tidegate-target"] = self.candidate.target.header_label
        if self.permit.output_cap:
            headers["x-tidegate-output-cap"] = str(self.permit.output_cap // self.call.request.choices)
        if streamed:
            headers["content-type"] = "text/event-stream; charset=utf-8"
            headers["x-accel-buffering"] = "no"
        elif self.call.request.api.opaque:
            # A stored file may be anybody's HTML, and it shares an origin with the dashboard.
            headers["content-security-policy"] = "sandbox"
        return headers

    def note_answer(self, *, whole: bool) -> None:
        if (cache := self.candidate.cache) and (relay := self.relay):
            cache.note_answer(relay.stream.usage_so_far if relay.stream else relay.usage)
        self._store.post(self._observe(OK, whole=whole))

    def _observe(self, verdict: Verdict, *, whole: bool = True) -> Observe:
        call, readings, self._readings = self.call, self._readings, None
        chance = 0.0 if verdict is OK else random.random()
        hold, retry, job = call.registry.config.hold, call.route.retry, call.caller.job_name
        proves_key, name = bool(self.candidate.target.model), PROBE if call.is_probe else call.caller.id
        seen = Observe(self.permit, verdict, readings, hold, retry, chance, job, proves_key, name, whole)
        seen.organisation = self._organisation
        return seen

    def _observe_failure(self, verdict: Verdict, silent: bool) -> Observe:
        call, key_set, seen = self.call, self.candidate.key_set, self._observe(verdict)
        target, seen.repeats = key_set.target, self.candidate.tries.attempts
        if call.caller.headers.get("x-stainless-retry-count", "0") != "0":
            # The caller's SDK has sent this call before, which counts as a full round of failed attempts.
            seen.repeats += call.route.retry.attempts
        seen.has_other_tier = self.candidate.standard is not None and not self.downstream.answering
        seen.age = monotonic() - call.began
        seen.stalled = silent or bool(self.relay and self.relay.stream and self.relay.stream.outputs)
        if not key_set.uses_callers_key:
            has_probe = target.provider.probe != "off" and call.request.api.can_probe
            # A probe goes at the standard tier. It can show that the key works, but not that a tier has room.
            is_about_key = circuit_kind(verdict) == "broken" and not seen.has_other_tier
            seen.can_probe = has_probe and (not key_set.tier or is_about_key)
            keys = (target.key_set.at_tier(key_set.tier) if key_set.tier else target.key_set).keys
            seen.other_keys = tuple(key for key in keys if key.id != self.permit.key.id)
            seen.failed_elsewhere = bool(self.candidate.tries.failed_keys - {self.permit.key.id})
        return seen

    async def pin(self, names: list[str] | tuple[str, ...]) -> None:
        await self._store.pin(names, owner_name(self.candidate.target.provider.name, self.permit.key.id))
        if self.candidate.assignment and self.call.request.api.stores_replies:
            await self._store.pin([member_name(name) for name in names], self.candidate.target.label)

    async def remember_reply_size(self) -> None:
        """Remembers how many tokens a stored response holds, for the caps of a call that continues it."""
        if self.relay and self.call.request.api.stores_replies:
            read = self.relay.stream or self.relay
            if read.usage and read.issued:
                size = read.usage.input + read.usage.output
                await self._store.pin([size_name(name) for name in read.issued], str(size))

    @property
    def deferred_id(self) -> str | None:
        """The id of the background response that it started, if that has not ended."""
        progress = self.relay.progress if self.call.request.background and self.relay else None
        return progress.id if progress and not progress.has_ended else None

    def _settle(self, result: AttemptResult) -> AttemptResult:
        """Returns the permit to the store. Returns the result with its bill filled in."""
        store, permit = self._store, self.permit
        if cache := self.candidate.cache:
            cache.end((self.relay.stream or self.relay).usage if self.relay else None)
        if name := self.deferred_id:
            store.post(Settle(permit, None, deferred=(name, self._deferred_work())))
        elif bill := self._bill(result):
            store.post(Settle(permit, bill.usage, bill.usd, is_estimated=bill.estimated))
            bill.add_to(self.call.report)
            result = bill.applied_to(result)
        else:
            store.post(Settle(permit, None, sent=self._sent))
        if result.verdict is OK and self.reply is None:
            store.post(Finished(permit, self.call.registry.config.hold, bool(self.candidate.target.model)))
        return result

    def _deferred_work(self) -> Work:
        permit, report, target = self.permit, self.call.report, self.candidate.target
        prompt = permit.demand.most_input or permit.demand.input
        output = permit.output_cap or permit.demand.longest
        owner = target.provider.name, permit.key.id, target.model
        return Work(*owner, prompt, output, report.route, report.job, report.client)

    def _bill(self, result: AttemptResult) -> Bill | None:
        """Prices the attempt, and corrects the target's estimates by what the provider reported."""
        call, target, now = self.call, self.candidate.target, self._store.now()
        read = self.relay and (self.relay.stream or self.relay)
        usage, served = (read.usage, read.model) if read else (self._error_usage, None)
        if not (usage and target.model):
            return bill_unreported(target, self.permit, result, self.relay, now)
        if read and not call.is_probe and not call.request.state_ids:
            target.memory.learn(self.candidate.as_sent(call.request), self.permit.key.id, usage)
        if isinstance(served, str):
            target.memory.note_served(served[:LONGEST_MODEL_NAME])
        return bill_reported(call, target, usage, served, now)


async def _error_body(response: Response) -> bytes:
    """If the body is endless or cut off, the status and what has come of it must do."""
    body = BytesIO()
    with suppress(TimeoutError, TransportError):
        async with asyncio.timeout(ERROR_TIMEOUT):
            await read_up_to(response, 16 * MAX_ERROR_BYTES, body)
    return body.getvalue()
