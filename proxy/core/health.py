"""The part of a scope's state that says whether calls may go: its pause, its circuit and its breaker."""

from typing import Literal, Self

from msgspec import Struct, field

from proxy.core.breaker import Breaker
from proxy.core.demand import Demand
from proxy.core.settings import HoldPolicy

State = Literal["ready", "paused", "evicted", "down"]
# limited: its quota is spent; outage: it keeps failing; broken: a bad key or model; manual: held by hand.
CircuitKind = Literal["limited", "outage", "broken", "manual"]


class OpenCircuit(Struct, omit_defaults=True):
    """Keeps calls from a scope until one trial call has passed."""

    kind: CircuitKind
    reason: str
    since: float
    until: float  # when the next trial may go
    resets_at: float | None = None  # the provider's own reset, plus `hold.slack`
    trials: int = 0  # that have failed
    inconclusive: int = 0  # the latest trials in a row that met an unrelated fault, such as a 503
    tried_at: float = 0.0  # when the last trial left
    for_credit: bool = False  # the account has no credit, so calls to free models still go

    def covers(self, demand: Demand) -> bool:
        return not (self.for_credit and demand.free)

    def state(self, policy: HoldPolicy, now: float) -> State:
        if self.kind in ("outage", "broken"):
            return "down"
        if self.resets_at is None:
            return "evicted"
        slack = policy.slack if self.kind == "limited" else 0.0
        return "paused" if self.resets_at - slack - now <= policy.evict_after else "evicted"


class Health(Struct, omit_defaults=True):
    circuit: OpenCircuit | None = None
    closed_at: float = 0.0  # when its last circuit closed
    unproven: bool = False  # its circuit has closed, and no real call has passed since
    rejecting_since: float = 0.0  # when it was found to reject every call; earlier calls show no recovery
    paused_until: float = 0.0
    pause_reason: str = ""
    # The provider lacked only input tokens, which a cached call hardly needs.
    pause_is_for_input: bool = False
    breaker: Breaker = field(default_factory=Breaker)
    # For a key: the scope of a model whose circuit is open for what may be the whole key's fault.
    suspect: str = ""

    def is_open(self, now: float) -> bool:
        """Whether its circuit keeps calls out. Only a manual hold runs out with no trial."""
        return self.circuit is not None and (self.circuit.kind != "manual" or self.circuit.until > now)

    def is_in_incident(self, now: float) -> bool:
        return self.unproven or self.is_open(now)

    @property
    def is_troubled(self) -> bool:
        return bool(self.circuit or self.unproven or self.breaker.overruled or self.breaker.failures)

    @property
    def changed_at(self) -> float:
        circuit = self.circuit
        return max(self.closed_at, circuit.since, circuit.tried_at) if circuit else self.closed_at

    def close_circuit(self, now: float) -> None:
        self.circuit, self.closed_at = None, now

    def rewind(self, now: float, step: float) -> None:
        if (circuit := self.circuit) and max(circuit.since, circuit.tried_at) > now:
            circuit.since, circuit.tried_at = min(circuit.since - step, now), min(circuit.tried_at, now)
            circuit.until -= step
            circuit.resets_at = circuit.resets_at and circuit.resets_at - step
        self.paused_until -= step
        self.closed_at, self.rejecting_since = min(self.closed_at, now), min(self.rejecting_since, now)
        breaker = self.breaker
        breaker.passed_at, breaker.failed_at = min(breaker.passed_at, now), min(breaker.failed_at, now)

    def merge(self, local: Self, local_is_newer: bool) -> None:
        """Keeps the longer pause, and the longer circuit of those that nobody has closed since."""
        if local_is_newer:
            self.breaker = local.breaker
        if local.paused_until > self.paused_until:
            self.paused_until, self.pause_reason = local.paused_until, local.pause_reason
            self.pause_is_for_input = local.pause_is_for_input
        self.closed_at = max(self.closed_at, local.closed_at)
        circuits = [each for each in (self.circuit, local.circuit) if each and each.since >= self.closed_at]
        self.circuit = max(circuits, key=lambda circuit: circuit.until, default=None)
