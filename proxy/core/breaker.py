"""The circuit breaker's evidence: a model's recent failures on one key.

Failures are ordered by when their attempts began. Errors come back sooner than answers, so the order of
replies would show a streak of failures where most calls succeed.
"""

import math
from bisect import insort
from typing import NamedTuple

from msgspec import Struct

from proxy.core.verdict import Kind

PROBE = ""  # stands for the id of a probe, whose prompt is known to be harmless
MOST_KEPT = 32
# A call that has not failed cancels this many that have, so a streak grows only if over two thirds fail.
GAP_WEIGHT = 2
FALSE_ALARMS = 1e-4  # the accepted chance that random failures line up into a streak
LONGEST_NEEDED = 12
PRIOR_CALLS = 4.0  # assumed to have passed, so that one stray failure does not set the rate
FADING = 0.99  # what older counts are multiplied by, for each call that passes


class Failure(Struct, array_like=True, order=True):
    number: int  # of the attempt, among all that were sent to this model on this key
    call: str
    kind: Kind


class Streak(NamedTuple):
    """The latest stretch of calls that mostly failed."""

    length: int  # its failures, less the weight of the calls among them that have not failed
    calls: frozenset[str]
    by_chance: int  # a shorter streak could be the target's usual random failures


class Breaker(Struct, omit_defaults=True):
    failures: list[Failure] = []  # of calls that began after the newest one that passed
    passed: int = 0  # the number of that call
    passed_at: float = 0.0  # when it began
    failed_at: float = 0.0
    overruled: int = 0  # how often a probe has passed where real calls failed, since a real call passed
    # `strays / calls` is the target's usual share of random failures: those with later calls that passed.
    strays: float = 0.0
    calls: float = 0.0

    def succeed(self, number: int, began: float, *, is_probe: bool = False) -> None:
        if number > self.passed:
            self.passed, self.passed_at = number, began
        strays = 0
        if self.failures:
            strays = len({failure.call for failure in self.failures if failure.number < number})
            self.failures = [failure for failure in self.failures if failure.number > number]
        if is_probe:
            self.overruled += bool(strays)
            return
        strays, self.overruled = strays + self.overruled, 0
        self.strays = self.strays * FADING + strays
        self.calls = self.calls * FADING + strays + 1

    def fail(self, number: int, call: str, kind: Kind, now: float) -> None:
        self.failed_at = now
        if number > self.passed:
            insort(self.failures, Failure(number, call, kind))
            if len(self.failures) <= MOST_KEPT:
                return
            del self.failures[0]
        self.strays += 1
        self.calls += 1

    def works_since(self, since: float) -> bool:
        """Whether a call that began after this time has passed, and none has failed since it began."""
        return self.passed_at > max(since, self.failed_at)

    def streak(self, kind: Kind) -> Streak:
        """A call that is still under way counts as one that has not failed."""
        failures = [failure for failure in self.failures if failure.kind == kind]
        length = best = 0
        start = len(failures)
        for index in reversed(range(len(failures))):
            length += 1 - GAP_WEIGHT * self._gap_after(failures, index)
            if length > best:
                best, start = length, index
        earlier = failures[start].number - failures[0].number if failures else 0
        share = (self.strays + start) / (self.calls + earlier + PRIOR_CALLS)
        by_chance = math.ceil(math.log(FALSE_ALARMS) / math.log(share)) if share > FALSE_ALARMS else 0
        calls = frozenset(failure.call for failure in failures[start:])
        return Streak(best, calls, min(by_chance, LONGEST_NEEDED))

    def _gap_after(self, failures: list[Failure], index: int) -> int:
        """How many calls between this failure and the next of its kind have not failed in any way."""
        if index + 1 == len(failures):
            return 0
        first, last = failures[index].number, failures[index + 1].number
        return last - first - 1 - sum(first < other.number < last for other in self.failures)
