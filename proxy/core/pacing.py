"""Pacing that needs no known limit."""

from msgspec import Struct

COLD_BURST = 4.0
BURST = 8.0
# Seconds for a wave. At these, a herd's rate doubles in 0.7, 0.2 and 0.06 s.
BLIND_STEP = 2.4  # nothing is known of the target
WARY_STEP = 0.7  # a limit is declared, or it has just refused a call
QUICK_STEP = 0.2
GROWTH = 0.7
IDLE_HALF_LIFE = 5.0
LATELY = 2.0  # about the longest that a call takes to arrive, with a new connection to open


class Surge(Struct, omit_defaults=True):
    """Lets a herd through in a few widening waves, so that a wall is met by few calls and not by all.

    `width` unanswered calls may go in each `step`. It grows while it is in use, and an answer makes
    room at once, so steady traffic never waits here. Refusals come back within a step; answers need not.
    """

    width: float = COLD_BURST
    step: float = BLIND_STEP
    used: float = 0.0
    at: float = 0.0
    lately: float = 0.0  # calls let through, each fading as it grows old

    def used_at(self, now: float) -> float:
        used = self.used - (now - self.at) * self.width / self.step if now > self.at else self.used
        return used if used > 0 else 0.0

    def wait(self, now: float) -> float:
        over = self.used_at(now) + 1 - self.width
        return over * self.step / self.width if over > 1e-9 else 0.0

    def take(self, now: float) -> None:
        self.used = self.used_at(now) + 1
        idle = now - self.at
        if idle > 1 and self.width > BURST:
            self.width = max(BURST, self.width * 0.5 ** (idle / IDLE_HALF_LIFE))
        if self.used * 2 > self.width:
            self.width += GROWTH
        if idle > 0:
            self.at = now
            self.lately *= 0.5 ** (idle / LATELY)
        self.lately += 1

    def answer(self) -> None:
        if self.used > 0:
            self.used -= 1

    def warm(self) -> None:
        """The target has shown its limits, or what a call costs."""
        self.step = QUICK_STEP
        self.width = max(self.width, BURST)

    def reopen(self, round_trip: float) -> None:
        """After a refusal, start again from one call."""
        self.width, self.used = 1.0, 0.0
        self.step = min(max(WARY_STEP, 8 * round_trip), BLIND_STEP)


class Pace(Struct, omit_defaults=True):
    """The rate of a provider that says nothing but 429.

    It starts a little under the rate last measured, lingers near it, then climbs ever faster, and
    only while callers are waiting for it.
    """

    base: float
    burst: float = 1.0
    paced: int = 0  # calls that it has spaced out since the last cut
    due: float = 0.0  # when the calls so far will have been paid for

    @property
    def rate(self) -> float:
        return self.base * (0.92 + 0.08 * (self.paced / max(12.0, 2 * self.base)) ** 3)

    @property
    def outgrown(self) -> bool:
        return self.rate > 30 * self.base

    def wait(self, calls: float, now: float) -> float:
        wait = self.due + (calls - self.burst) / self.rate - now
        return wait if wait > 1e-6 else 0.0

    def take(self, calls: float, in_use: bool, now: float) -> None:
        self.paced += in_use
        self.due = max(self.due, now) + calls / self.rate

    def cut(self, measured: float) -> float:
        """The next base. What got through is exact for a bucket, and too low for a window."""
        return max(measured, min(0.95 * self.rate, 1.1 * measured))
