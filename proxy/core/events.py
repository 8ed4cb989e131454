"""The report that the gateway makes of each call when it ends, for logs, metrics, notices and jobs."""

from typing import Literal

from msgspec import Struct, field

from proxy.core.health import State
from proxy.core.retry import AttemptResult
from proxy.core.verdict import Kind

# rejected: the call itself was at fault; refused: no target could take it in time;
# broken: it failed after output had been sent; cancelled: the caller left.
Outcome = Literal["delivered", "rejected", "refused", "broken", "cancelled"]


class BlockedScope(Struct):
    """A scope that kept a call from a target for longer than queueing would."""

    scope: str = field(name="gate")
    label: str
    reason: str
    resets_at: float | None
    is_cap: bool  # it is a cap, which has no incident to explain it
    call_exceeds_cap: bool = False  # the call is larger than the whole cap


class Wait(Struct, frozen=True):
    """A stretch of time that a call spent in a queue or backing off."""

    began: float  # seconds after the call arrived
    took: float
    on: str  # what it waited for, with no key and no prompt


def is_over_budget(blocked: tuple[BlockedScope, ...]) -> bool:
    """Whether one of the scopes is that of a run, which has used its `per_run`."""
    return any(entry.scope.startswith("run:") for entry in blocked)


class CallReport(Struct, kw_only=True):
    id: str
    api: str
    # A probe, or the late charge for a background response, adds to the spend but is nobody's call.
    kind: Literal["call", "probe", "deferred"] = "call"
    trace: tuple[tuple[str, str], ...] = ()  # the caller's W3C trace headers
    counts_tokens: bool = False  # it only asked how many tokens a prompt has
    is_lookup: bool = False  # it only asked for something, and named no stored object
    model: str | None = None
    route: str | None = None
    job: str | None = None
    run: str | None = None
    client: str | None = None
    stream: bool = False
    outcome: Outcome = "cancelled"
    status: int = 499
    target: str | None = None  # the last that was tried
    fell_back: bool = False  # it was delivered, by a target other than the route's first
    attempts: tuple[AttemptResult, ...] = ()
    waits: tuple[Wait, ...] = ()
    waited: float = 0.0
    took: float = 0.0
    input_tokens: int = 0
    output_tokens: int = 0
    usd: float = 0.0
    estimated: bool = False  # some of that was not reported by the provider
    # Why it was refused or fell back. The reason holds no key and no prompt.
    state: State | None = None
    reason: str | None = None
    resets_at: float | None = None
    blocked: tuple[BlockedScope, ...] = ()

    @property
    def is_incidental(self) -> bool:
        """Whether it says nothing of how its job is doing. Hermes tries paths that most servers lack."""
        return self.counts_tokens or (self.is_lookup and self.outcome != "delivered")

    @property
    def verdicts(self) -> tuple[tuple[str, Kind], ...]:
        """The target and the verdict of each attempt that says something about its target."""
        return tuple(
            [(each.target, each.verdict.kind) for each in self.attempts if each.verdict and not each.local]
        )
