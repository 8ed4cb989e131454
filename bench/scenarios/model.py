"""What a trial is, and what comes of it. Times are seconds since its first call."""

from typing import Literal

from msgspec import Struct

from bench.results import percentile

# whole: the full answer. raised: the SDK raised. flagged: a failure event on which the SDK does not raise.
# cut: anything less than the full answer, passed off as complete. hung: no end in the time allowed.
Ending = Literal["whole", "raised", "flagged", "cut", "hung"]


class Spec(Struct, frozen=True):
    scenario: str
    via: str
    seed: int = 1
    size: float = 1.0

    def __str__(self) -> str:
        return f"{self.scenario}.{self.via}.seed{self.seed}.x{self.size:g}"


class Outcome(Struct):
    start: float
    end: float
    ending: Ending
    service: float = 0.0  # how long the provider takes over it
    label: str = ""
    error: str = ""
    comes_back_in: float | None = None  # what a refusal told the caller

    @property
    def wait(self) -> float:
        return max(0.0, self.end - self.start - self.service)


class Check(Struct, frozen=True):
    name: str
    value: float
    low: float | None = None
    high: float | None = None
    unit: str = ""

    @property
    def met(self) -> bool:
        return (self.low is None or self.value >= self.low) and (self.high is None or self.value <= self.high)

    def __str__(self) -> str:
        bound = self.low if self.high is None else self.high
        relation = "=" if self.low == self.high else "≥" if self.high is None else "≤"
        return f"{self.name} {round(self.value, 3):g}{self.unit} (goal {relation} {bound:g}{self.unit})"


def at_most(name: str, value: float, bound: float, unit: str = "") -> Check:
    return Check(name, value, high=bound, unit=unit)


def exactly(name: str, value: float, bound: float) -> Check:
    return Check(name, value, bound, bound)


class Result(Struct):
    spec: Spec
    outcomes: list[Outcome] = []
    seen: list[tuple[float, int]] = []  # when the provider got each call, and the status that it gave
    ideal_ends: list[float] = []
    marks: list[tuple[float, str]] = []
    checks: list[Check] = []
    error: str = ""  # why the trial itself failed

    @property
    def delivered(self) -> int:
        return self.count("whole")

    @property
    def refused(self) -> int:
        return sum(status == 429 for _, status in self.seen)

    @property
    def wasted(self) -> int:
        return sum(status != 200 for _, status in self.seen)

    @property
    def seconds(self) -> float:
        return max((outcome.end for outcome in self.outcomes), default=0.0)

    @property
    def ideal(self) -> float | None:
        return max(self.ideal_ends, default=None)

    @property
    def ratio(self) -> float | None:
        """Time against the ideal, which says nothing unless every call was delivered."""
        return self.seconds / self.ideal if self.ideal and self.delivered == len(self.outcomes) else None

    @property
    def met(self) -> bool:
        return not self.error and all(check.met for check in self.checks)

    def count(self, ending: Ending) -> int:
        return sum(outcome.ending == ending for outcome in self.outcomes)

    def wait(self, share: float) -> float | None:
        return percentile((outcome.wait for outcome in self.outcomes if outcome.ending == "whole"), share)

    def all_delivered(self) -> Check:
        return exactly("delivered", self.delivered, len(self.outcomes))
