"""Pauses scopes, opens their circuits, announces them, and schedules their trials."""

from msgspec import Struct

from proxy.core.admit import Permit
from proxy.core.health import CircuitKind, Health, OpenCircuit
from proxy.core.notices import Notice, open_incident
from proxy.core.records import Records
from proxy.core.scopes import LimitScope
from proxy.core.settings import HoldPolicy, RetryPolicy
from proxy.core.state import ScopeState
from proxy.core.verdict import Verdict

SHORTEST_HOLD = 300.0  # a shorter wait is only a pause
FIRST_RECHECK = 60.0


def circuit_kind(verdict: Verdict) -> CircuitKind | None:
    """The circuit that this verdict opens on a key or a model, once it is confirmed."""
    if verdict.kind == "exhausted" and not verdict.wait:
        return "limited"
    if verdict.kind in ("exhausted", "throttled") and (verdict.wait or 0.0) >= SHORTEST_HOLD:
        return "limited"
    return "broken" if verdict.kind in ("unauthorized", "model_missing") else None


class CircuitControl(Struct):
    """The changes that a failed attempt can make to its scopes' health. `Observe` chooses among them."""

    records: Records
    permit: Permit
    verdict: Verdict
    hold: HoldPolicy
    retry: RetryPolicy
    chance: float  # from 0 to 1, for jitter
    job: str | None
    now: float
    has_other_tier: bool = False

    @property
    def model_scope(self) -> LimitScope:
        """The scope that the verdict names, if it is about the model."""
        key, verdict = self.permit.key, self.verdict
        # With no reset named, the account may have no quota at all for this one model of a pool.
        about_one = key.quota_scope.id.kind == "pool" and circuit_kind(verdict) and not verdict.wait
        return key.model_scope if self.blames_key or about_one else key.quota_scope

    @property
    def key_scope(self) -> LimitScope:
        """The scope that the verdict names, if it is about all models."""
        return self.permit.key.key_scope if self.blames_key else self.permit.key.account_scope

    @property
    def blames_key(self) -> bool:
        """Whether the verdict says nothing about the other keys of the account."""
        return self.verdict.of_project or circuit_kind(self.verdict) == "broken"

    def edit(self, scope: str) -> Health:
        return self.records.edit(scope, ScopeState).health

    def pause(self, scope: LimitScope, wait: float, *, for_input: bool = False) -> None:
        """Unlike an open circuit, a pause ends by itself and is not announced."""
        health, until = self.edit(scope.name), self.now + wait + min(wait, 1.0) * self.chance / 10
        was_paused = health.paused_until > self.now
        health.pause_is_for_input = for_input and (health.pause_is_for_input or not was_paused)
        if until > health.paused_until:
            health.paused_until, health.pause_reason = until, self.verdict.reason

    def mark_down(self, scope: LimitScope, *, quietly: bool = False) -> None:
        """Opens the circuit for an outage."""
        health, now, wait = self.edit(scope.name), self.now, self.verdict.wait or 0.0
        if not health.is_open(now):
            fresh = not health.is_in_incident(now)
            health.circuit = OpenCircuit("outage", self.verdict.reason, now, now + self.retry.base)
            if not quietly:
                self.announce(scope, health.circuit, fresh=fresh)
        if health.circuit and health.circuit.kind == "outage" and wait >= SHORTEST_HOLD:
            health.circuit.resets_at = now + wait
            health.circuit.until = now + min(wait, self.hold.recheck or wait, self.hold.max)

    def open(self, scope: LimitScope, kind: CircuitKind) -> None:
        """Opens the circuit for a spent quota, or a bad key or model. It never shortens an existing hold."""
        health, verdict, now = self.edit(scope.name), self.verdict, self.now
        resets_at = now + verdict.wait + self.hold.slack if verdict.wait and kind == "limited" else None
        circuit, fresh = health.circuit, not health.is_in_incident(now)
        for_credit = (kind, verdict.scope, verdict.wait) == ("limited", "key", None)
        for_credit = for_credit and not self.permit.demand.free
        if circuit is None or circuit.kind == "outage":
            circuit = OpenCircuit(kind, verdict.reason, now, now, resets_at, for_credit=for_credit)
            health.circuit, circuit.until = circuit, self._next_trial(circuit)
        elif resets_at and resets_at > (circuit.resets_at or 0.0):
            circuit.kind, circuit.reason, circuit.resets_at = kind, verdict.reason, resets_at
            circuit.until = max(circuit.until, self._next_trial(circuit))
        elif scope in self.permit.trials and (circuit.resets_at or 0.0) <= now:
            circuit.kind, circuit.reason, circuit.resets_at = kind, verdict.reason, None
        circuit.for_credit &= for_credit
        self.records.urgent = True
        self.announce(scope, circuit, fresh=fresh)

    def postpone_trial(self, scope: LimitScope) -> None:
        """The trial failed, so the circuit stays open until the next one."""
        circuit, now = self.edit(scope.name).circuit, self.now
        if circuit is None or circuit.until > now or circuit.kind == "manual":
            return
        if self.blames_key and (scope.id.is_accounts or scope.id.kind == "pool"):
            return  # another key or model must make the trial
        is_other_fault = circuit_kind(self.verdict) != circuit.kind
        if circuit.kind != "outage" and circuit.resets_at is None and is_other_fault:
            # A stray error, such as a 503, says nothing about the hold's cause, so the next trial comes soon.
            gap = self.retry.base * 2.0 ** min(circuit.inconclusive, 30)
            circuit.until = now + min(gap, self.hold.recheck or self.hold.max, self.hold.max)
            circuit.inconclusive += 1
            return
        circuit.trials, circuit.inconclusive = circuit.trials + 1, 0
        if circuit.kind == "outage":
            gap = min(self.retry.cap, max(self.retry.base, (now - circuit.since) / 2))
            circuit.until = now + gap * (1 + self.chance / 10)
        elif circuit.resets_at is None or circuit.resets_at > now:
            circuit.until = self._next_trial(circuit)
            self.records.urgent = True

    def _next_trial(self, circuit: OpenCircuit) -> float:
        policy, now = self.hold, self.now
        recheck = policy.recheck or policy.max
        if circuit.resets_at is None:
            first = FIRST_RECHECK if policy.recheck or circuit.kind == "broken" else policy.max
            return now + min(first * 2.0 ** min(circuit.trials, 30), recheck, policy.max)
        if circuit.state(policy, now) == "paused":
            return min(circuit.resets_at, now + policy.max)
        return min(circuit.resets_at, now + recheck, now + policy.max)

    def announce(self, scope: LimitScope, circuit: OpenCircuit, *, fresh: bool = False) -> None:
        if scope.id.tier and (self.has_other_tier or circuit.kind == "limited"):
            return  # a cheap tier is often full, and the standard one still works
        key = self.permit.key
        tier = f" ({key.target_scope.id.tier})"
        notice = Notice(
            "held" if circuit.kind == "limited" else "down",
            f"at the {scope.id.tier} tier, {circuit.reason}" if scope.id.tier else circuit.reason,
            (scope if scope.id.kind == "pool" else key.target_scope).label.removesuffix(tier),
            circuit.resets_at,
            (self.job,) if self.job else (),
            key_id=scope.id.key_id or None,
            whole_key=scope.id.kind == "key",
        )
        open_incident(self.records, scope.name, notice, self.now, fresh=fresh)
