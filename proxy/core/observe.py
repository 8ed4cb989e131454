"""What the verdict on a reply does to the health of its scopes.

When a provider names a wait or a known error, the scope that it names is paused or held at once. Any
other failure may be the fault of that one call, and opens no circuit until other calls, or a probe, fail
in the same way.
"""

import math

from msgspec import Struct
from msgspec.structs import replace

from proxy.core.accounts import as_known
from proxy.core.admit import Permit
from proxy.core.breaker import PROBE
from proxy.core.circuit import SHORTEST_HOLD, CircuitControl, circuit_kind
from proxy.core.health import CircuitKind, Health, OpenCircuit
from proxy.core.learning import Learning
from proxy.core.limit_headers import learn_from_headers, note_missing_headers
from proxy.core.membership import Evidence, share_learning
from proxy.core.notices import close_incident, drop_incident
from proxy.core.records import Records
from proxy.core.scopes import KeyScopes
from proxy.core.settings import HoldPolicy, RetryPolicy
from proxy.core.state import ScopeState, state_of
from proxy.core.throttling import Throttle, learn_from_throttle
from proxy.core.verdict import Finding, Organisation, PlanReading, Reading, Verdict

# The shortest streaks of failures that open a circuit, on a target that is not known to fail at random.
STREAK_FOR_OUTAGE = 5
STREAK_FOR_STALLS = 3  # fewer, since each has cost a caller a long wait or a broken stream
STREAK_FOR_HOLD = 2  # fewer still, since the reply names the cause
WORKING_FOR = 60.0  # a hold needs one more failure if a call has passed within this many seconds
CALLS_WITHOUT_PROBE = 3  # different calls that a streak must hold, where no probe can confirm it
CALLS_TO_ANNOUNCE = 10  # the operator is told when this many calls fail in a row although probes pass
MOST_PROBES = 2  # probing begins when a streak lacks no more failures than this


class Observe(Struct):
    """Records what a provider said to one attempt, and returns what that showed."""

    permit: Permit
    verdict: Verdict
    readings: list[Reading | PlanReading] | None  # None if the headers were not read
    hold: HoldPolicy
    retry: RetryPolicy
    chance: float = 0.0  # from 0 to 1, for jitter
    job: str | None = None
    proves_key: bool = True  # false for a listing or a token count, which pass on a spent account
    call: str = "-"  # its id, or PROBE. A probe can close a circuit, but only a real call ends the incident
    whole: bool = True  # false at a stream's first output; `Finished` then records its end
    repeats: int = 0  # how often the same call has failed before
    age: float = 0.0  # of the call, in seconds
    stalled: bool = False  # the provider went silent, or broke off in the middle of an answer
    can_probe: bool = False
    other_keys: tuple[KeyScopes, ...] = ()
    failed_elsewhere: bool = False  # the call has failed on one of those keys too
    has_other_tier: bool = False  # if this tier fails, the call goes at the standard one
    organisation: Organisation | None = None  # that the reply names

    def apply(self, records: Records, now: float) -> Finding:
        if (sharing := self.permit.key.sharing) is None:
            return self._record(records, now)
        evidence = Evidence(records, sharing, self.permit, self.verdict, self.readings or [], now)
        permit = evidence.place(self.organisation)
        finding = (self if permit is self.permit else replace(self, permit=permit))._record(records, now)
        share_learning(records, permit.key, now)
        return finding

    def _record(self, records: Records, now: float) -> Finding:
        permit, verdict = self.permit, self.verdict
        state = quota = records.edit(permit.key.model_scope.name, ScopeState)
        if permit.key.learning_scope is not permit.key.model_scope:
            quota = records.edit(permit.key.learning_scope.name, ScopeState)
        learning = quota.learning
        state.learning.heard_at = learning.heard_at = now
        if self.readings:
            learn_from_headers(quota, permit, self.readings, verdict.kind == "ok", now)
        if verdict.kind == "ok":
            self._on_answer(records, state.health, learning, now)
            return Finding.CONCLUSIVE

        control = self.control(records, now)
        if verdict.kind in ("bad_request", "too_large", "empty"):
            learning.slow_start.answer()
            # The call may be at fault, so a trial that ends this way does not postpone the next.
            return Finding.CONCLUSIVE if verdict.certain else self._count_failure(control, state.health)
        if verdict.kind == "overloaded":
            learning.uncount(permit.number)
            finding = self._on_overload(control, state.health)
        elif kind := circuit_kind(verdict):
            finding = self._on_account_error(control, state.health, kind)
        else:
            finding = self._on_throttle(control, state.health, learning)
        for scope in permit.trials:
            control.postpone_trial(scope)
        return finding

    def control(self, records: Records, now: float) -> CircuitControl:
        permit, verdict = self.permit, self.verdict
        return CircuitControl(
            records, permit, verdict, self.hold, self.retry, self.chance, self.job, now, self.has_other_tier
        )

    def _on_answer(self, records: Records, model: Health, learning: Learning, now: float) -> None:
        permit = self.permit
        if learning.limits and self.readings == [] and self.proves_key:
            note_missing_headers(learning)
        learning.note_answer(permit.concurrent)
        for scope in permit.trials:
            health = records.edit(scope.name, ScopeState).health
            proven = self.proves_key or scope.id.kind != "key"
            if proven and health.circuit and permit.at >= min(health.circuit.since, now):
                health.close_circuit(now)
                health.unproven = records.urgent = True
        if self.call == PROBE:
            model.breaker.succeed(permit.serial, permit.at, is_probe=True)
        elif self.whole:
            Finished(permit, self.hold, self.proves_key).apply(records, now)

    def _on_throttle(self, control: CircuitControl, model: Health, learning: Learning) -> Finding:
        verdict = self.verdict
        own = self.repeats > 1 and control.now - model.breaker.passed_at <= self.age
        of_concurrency = verdict.rule == "concurrency"
        throttle = Throttle(self.permit, verdict.wait, self.repeats, self.call, own, of_concurrency)
        wait = learn_from_throttle(control.records, throttle, self.retry, self.chance, control.now)
        if wait is None:
            return Finding.OWN if own else Finding.NOTED
        scope = control.key_scope if verdict.scope == "key" else control.model_scope
        control.pause(scope, wait, for_input=self._lacked_only_input())
        # If only retries are being refused, a probe should be the first to try when the pause ends.
        only_retries = self.repeats > 0 and learning.strikes > 1 and not verdict.wait
        return Finding.SUSPECT if only_retries and self.can_probe else Finding.CONCLUSIVE

    def _lacked_only_input(self) -> bool:
        """Whether the headers show that the call was refused only for the length of its prompt."""
        demand = self.permit.demand
        left = {each.meter: each.remaining for each in self.readings or () if isinstance(each, Reading)}
        is_short = min(left.get("input", math.inf), left.get("tokens", math.inf)) < demand.input
        return is_short and not demand.cached and left.get("requests", 1) > 0 and left.get("output", 1) > 0

    def _on_overload(self, control: CircuitControl, model: Health) -> Finding:
        key, wait, now = self.permit.key, self.verdict.wait or 0.0, control.now
        if wait >= SHORTEST_HOLD:
            control.mark_down(key.target_scope)
        elif wait:
            control.pause(key.target_scope, wait)
        target = state_of(control.records, key.target_scope.name).health
        if self.permit.at < max(target.closed_at, model.closed_at):
            return Finding.CONCLUSIVE  # it left during an outage that has since ended
        if not target.is_open(now) and not model.is_open(now):
            return self._count_failure(control, model)
        model.breaker.failed_at = now
        circuit = model.circuit
        if circuit and circuit.kind == "outage" and self._another_key_works(control, circuit.since):
            control.announce(key.model_scope, circuit)
        return Finding.CONCLUSIVE

    def _on_account_error(self, control: CircuitControl, model: Health, kind: CircuitKind) -> Finding:
        """The reply says that the quota is spent, or that the key or the model is of no use."""
        records, key_scope, model_scope = control.records, control.key_scope, control.model_scope
        about_key = self.verdict.scope == "key"
        suspect = state_of(records, key_scope.name).health.suspect
        if self.verdict.certain or (about_key and _is_open_as(records, key_scope.name, kind)):
            control.open(key_scope if about_key else model_scope, kind)
        elif about_key and suspect != model_scope.name and _is_open_as(records, suspect, kind):
            # A second model has failed alike, so the key's circuit and incident replace the models' own.
            for name in (suspect, model_scope.name):
                _close_quietly(control, name, kind)
            control.open(key_scope, kind)
        elif _is_open_as(records, model_scope.name, kind):
            control.open(model_scope, kind)
        else:
            return self._count_failure(control, model)
        return Finding.CONCLUSIVE

    def _count_failure(self, control: CircuitControl, model: Health) -> Finding:
        if self.failed_elsewhere and not self.can_probe and self._has_healthy_key(control):
            return Finding.NOTED  # a spare key gets only calls that failed elsewhere, so these do not count
        model.breaker.fail(self.permit.serial, self.call, self.verdict.kind, control.now)
        # No probe can get through an open circuit.
        on_trial = any(
            state_of(control.records, each.name).health.is_open(control.now) for each in self.permit.trials
        )
        return self.conclude(control, model, self.can_probe and not on_trial)

    def conclude(self, control: CircuitControl, model: Health, can_probe: bool) -> Finding:
        """Opens a circuit if the failures on record are enough, or says what evidence is lacking."""
        kind, breaker = circuit_kind(self.verdict), model.breaker
        if kind:
            least = STREAK_FOR_HOLD + (control.now - breaker.passed_at < WORKING_FOR)
        else:
            least = STREAK_FOR_STALLS if self.stalled else STREAK_FOR_OUTAGE
        streak = breaker.streak(self.verdict.kind)
        needed = max(least, streak.by_chance // 2 if self.stalled else streak.by_chance)
        if breaker.overruled >= max(needed, CALLS_WITHOUT_PROBE) - 1 and kind == "limited":
            self._open_model(control, kind)  # probes pass, but the last of a credit may still buy one token
            return Finding.CONCLUSIVE
        if breaker.overruled >= CALLS_TO_ANNOUNCE and not self.repeats and self.call != PROBE:
            self._announce_rejections(control)
        lacking = needed - streak.length
        # A one-token call can pass where long answers stall, so it is no evidence about them.
        can_probe = can_probe and not self.stalled
        enough_calls = len(streak.calls) >= min(least, CALLS_WITHOUT_PROBE)
        agreed = PROBE in streak.calls or (not can_probe and enough_calls)
        if lacking > 0 or not agreed:
            return Finding.SUSPECT if can_probe and lacking <= MOST_PROBES else Finding.NOTED
        breaker.failures = []
        if kind:
            self._open_model(control, kind)
        elif self.verdict.kind == "overloaded":
            self._declare_outage(control, can_probe)
        else:
            self._announce_rejections(control)
        return Finding.CONCLUSIVE

    def _open_model(self, control: CircuitControl, kind: CircuitKind) -> None:
        control.open(control.model_scope, kind)
        if self.verdict.scope == "key":
            control.edit(control.key_scope.name).suspect = control.model_scope.name

    def _declare_outage(self, control: CircuitControl, can_probe: bool) -> None:
        """Marks this key down. The whole target is marked down only when no other key is left to try."""
        records, key = control.records, self.permit.key
        if any(not has_open_circuit(records, other, control.now) for other in self.other_keys):
            # The notice waits for the other keys' probes, if there will be any. One is enough for all keys.
            told = any(_is_open_as(records, other.model_scope.name, "outage") for other in self.other_keys)
            told |= state_of(records, key.target_scope.name).health.unproven
            control.mark_down(key.model_scope, quietly=can_probe or told)
            return
        control.mark_down(key.target_scope)
        for other in self.other_keys:  # the target's trials take turns among the keys
            _close_quietly(control, other.model_scope.name, "outage")

    def _another_key_works(self, control: CircuitControl, since: float) -> bool:
        breakers = (state_of(control.records, key.model_scope.name).health.breaker for key in self.other_keys)
        return any(breaker.works_since(since) for breaker in breakers)

    def _has_healthy_key(self, control: CircuitControl) -> bool:
        records, now = control.records, control.now
        usable = (key for key in self.other_keys if not has_open_circuit(records, key, now))
        breakers = (state_of(records, key.model_scope.name).health.breaker for key in usable)
        return any(now - breaker.passed_at < WORKING_FOR for breaker in breakers)

    def _announce_rejections(self, control: CircuitControl) -> None:
        """Tells the operator, and opens no circuit: the next call may be of a kind that passes."""
        key, now = self.permit.key, control.now
        scope = key.model_scope if self._has_healthy_key(control) else key.target_scope
        state = control.records.edit(scope.name, ScopeState)
        fresh = not state.health.is_in_incident(now)
        state.health.unproven, state.learning.heard_at = True, now
        if fresh:
            state.health.rejecting_since = now
        # Only a probe's error is quoted, since a real call's may repeat its prompt.
        reason = "it rejects every call" + (f" ({self.verdict.reason})" if self.call == PROBE else "")
        control.announce(scope, OpenCircuit("outage", reason, now, now), fresh=fresh)


class Unprobed(Struct):
    """A probe could not confirm a failure or rule it out, so the failures on record must decide."""

    failure: Observe

    def apply(self, records: Records, now: float) -> None:
        failure = self.failure
        permit = replace(failure.permit, key=as_known(records, failure.permit.key))
        control = replace(failure, permit=permit).control(records, now)
        model = control.edit(failure.permit.key.model_scope.name)
        # An earlier probe that passed has already shown that the account works.
        if not (model.breaker.overruled and circuit_kind(failure.verdict)):
            failure.conclude(control, model, can_probe=False)


class AnnounceKeyOutage(Struct):
    """Another key has answered a probe, so this key's outage is announced as affecting it alone."""

    failure: Observe

    def apply(self, records: Records, now: float) -> None:
        scope = self.failure.permit.key.model_scope
        if (circuit := state_of(records, scope.name).health.circuit) and circuit.kind == "outage":
            self.failure.control(records, now).announce(scope, circuit)


class Finished(Struct):
    """Records that a real call was answered in full, which ends the incidents of its scopes.

    A stream counts only when it completes, so that repeated failures in mid-stream mark the target down.
    """

    permit: Permit
    hold: HoldPolicy
    proves_key: bool = True

    def apply(self, records: Records, now: float) -> None:
        permit, key = self.permit, self.permit.key
        records.edit(key.model_scope.name, ScopeState).health.breaker.succeed(permit.serial, permit.at)
        for scope in permit.scopes:
            health = state_of(records, scope.name).health
            is_recovering = health.unproven and not health.circuit and permit.at >= health.rejecting_since
            if is_recovering and (self.proves_key or scope.id.kind != "key"):
                records.edit(scope.name, ScopeState).health.unproven = False
                close_incident(records, scope.name, self.hold.settle, now)


class Heard(Struct):
    """Records that the provider answered a request for its list of models. That closes no circuit."""

    key: KeyScopes

    def apply(self, records: Records, now: float) -> None:
        records.edit(self.key.model_scope.name, ScopeState).learning.heard_at = now


def _is_open_as(records: Records, scope: str, kind: CircuitKind) -> bool:
    circuit = state_of(records, scope).health.circuit
    return circuit is not None and circuit.kind == kind


def _close_quietly(control: CircuitControl, scope: str, kind: CircuitKind) -> None:
    """Ends a circuit with no notice, because a wider one takes its place."""
    if _is_open_as(control.records, scope, kind):
        control.edit(scope).close_circuit(control.now)
        drop_incident(control.records, scope)


def has_open_circuit(records: Records, key: KeyScopes, now: float) -> bool:
    scopes = (key.target_scope, *as_known(records, key).keyed_scopes)
    return any(state_of(records, scope.name).health.is_open(now) for scope in scopes)
