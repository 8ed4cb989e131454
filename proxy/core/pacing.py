"""Pacing for providers whose limits are unknown: slow start, an adaptive rate and adaptive concurrency."""

import math
from bisect import insort
from itertools import pairwise

from msgspec import Struct

# The calls that slow start lets go at once, before and after the target's first answer.
INITIAL_BURST = 4.0
BURST = 8.0
# Lengths of a slow-start step, in seconds. With them, a burst's rate doubles in 0.7, 0.2 and 0.06 s.
INITIAL_STEP = 2.4  # nothing is known of the target
WARY_STEP = 0.7  # a limit is declared, or it has just refused a call
QUICK_STEP = 0.2
GROWTH = 0.7  # added to the width for each call, while over half of it is in use
IDLE_HALF_LIFE = 5.0  # the width shrinks again while no calls come
RECENT_HALF_LIFE = 2.0  # about the longest that a call takes to arrive, with a new connection to open

# How long a pace stays near the measured rate before it climbs. It stays longer as the rate proves steady.
SHORTEST_LINGER, LONGEST_LINGER = 6.0, 14.0
SLOW_PACE = 1.2  # below it, so few calls go between cuts that random 429s look like a limit
TESTS_TO_TRUST = 2  # rate tests that must show a limit before a doubtful pace is believed
TESTS_TO_PROVE = 3  # after this many, even a refusal below the measured rate is seldom tested
LONGEST_CONCURRENCY_RETEST = 12.0
REFUSALS_KEPT = 12
# Noise is the share of calls that get a 429 at random.
LEAST_NOISE, MOST_NOISE = 0.05, 0.35
NOISE_HALF_LIFE = 600.0
# The log-likelihood ratio at which a cluster of 429s counts as a limit: without and with known noise.
SURPRISE, SURPRISE_IN_NOISE = math.log(200), math.log(5000)


class SlowStart(Struct, omit_defaults=True):
    """Starts a burst with a few calls and ramps up, so that only those few fail if the quota is spent.

    `width` unanswered calls may go in each `step`, which is long enough for a 429 to come back. The width
    grows while it is in use, and an answer makes room at once, so steady traffic never waits here.
    """

    width: float = INITIAL_BURST
    step: float = INITIAL_STEP
    used: float = 0.0
    at: float = 0.0
    lately: float = 0.0  # a count of recent calls, which halves every RECENT_HALF_LIFE seconds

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
            self.lately *= 0.5 ** (idle / RECENT_HALF_LIFE)
        self.lately += 1

    def answer(self) -> None:
        if self.used > 0:
            self.used -= 1

    def make_room(self, calls: int) -> None:
        self.width, self.used = max(self.width, calls + 1), 0.0

    def speed_up(self, *, wary: bool) -> None:
        """Speeds up, now that the target has shown its limits or what a call costs."""
        self.step = WARY_STEP if wary else QUICK_STEP
        self.width = max(self.width, INITIAL_BURST if wary else BURST)

    def reopen(self, round_trip: float) -> None:
        """After a 429, start again from one call."""
        self.width, self.used = 1.0, 0.0
        self.step = min(max(WARY_STEP, 8 * round_trip), INITIAL_STEP)


class RateTest(Struct):
    """Tests whether 429s are random, by sending a few calls together just after one.

    A real limit has no room for them, so if they all pass, there is no limit.
    """

    first: int  # the sequence numbers of the first and the last of those calls
    last: int
    round_trip: float  # of the 429
    by: float  # calls that leave later than this prove nothing, since the limit has refilled
    sent: int = 0
    ended: float = 0.0  # when the last of them left
    refused: int = 0
    refusals_to_fail: int = 1  # a test with fewer is inconclusive, unless it has none
    failed: bool = False

    @property
    def is_sending(self) -> bool:
        return not self.failed and self.sent <= self.last - self.first

    @property
    def was_filled(self) -> bool:
        """Whether enough callers were waiting for all of its calls to leave together."""
        return not self.is_sending and self.ended <= self.by

    def take(self, now: float) -> None:
        self.sent, self.ended = self.sent + 1, now

    def has_ended(self, now: float) -> bool:
        return not self.failed and not self.is_sending and now - self.ended > 3 * self.round_trip


class AdaptiveRate(Struct, omit_defaults=True):
    """The pace for a provider whose 429s state no limit.

    It starts a little under the rate last measured, lingers near it, then climbs ever faster, and
    only while callers are waiting for it. A refusal that it does not explain sets off a test.
    """

    base: float  # the measured rate, in calls a second
    burst: float = 1.0  # calls that may go together
    paced: int = 0  # calls that it has spaced out since the last cut
    due: float = 0.0  # when the next call could go, if there were no burst
    linger: float = SHORTEST_LINGER
    steady_since: float = 0.0  # since when measurements have agreed
    doubtful: bool = False  # the refusals that set it may have been random
    confirmed: int = 0  # tests that have shown a real limit
    untested: int = 0  # cuts since the last test
    lone_refusals: int = 0  # since the last cut, in tests that were not filled
    test: RateTest | None = None

    @classmethod
    def first(cls, base: float, burst: float, in_noise: bool, now: float) -> AdaptiveRate:
        pace = cls(base, burst, due=now, steady_since=now)
        if base >= SLOW_PACE:  # the first measurement includes a pause, so it is likely to be low
            pace.linger *= 2 / 3
        pace.doubtful = burst <= 1 and (in_noise or base < SLOW_PACE)
        return pace

    def move_to(self, base: float, burst: float, now: float) -> None:
        if not 0.5 < base / self.base < 2:
            self.steady_since = now
        self.linger = min(max((now - self.steady_since) / 3, SHORTEST_LINGER), LONGEST_LINGER)
        if base >= 2 * self.base:  # the limit has risen, and may be higher still
            self.linger /= 2
        self.untested = 0 if self.test else self.untested + 1
        self.base, self.burst, self.paced, self.due, self.test = base, burst, 0, now, None
        self.doubtful, self.lone_refusals = burst <= 1 and (self.doubtful or base < SLOW_PACE), 0

    @property
    def rate(self) -> float:
        calls = min(max(16.0, 2.5 * self.base), self.linger * self.base + self.burst - 1)
        progress = self.paced / calls
        return self.base * (0.92 + 0.08 * min(progress**5, 2 * progress**3))

    @property
    def explains_refusal(self) -> bool:
        """Whether a refusal can be put down to a real limit without a test."""
        test_is_due = self.confirmed < TESTS_TO_TRUST or self.untested >= 3 * (self.confirmed - 1)
        if self.rate > self.base:  # it has climbed past the measured rate
            return not (self.doubtful and test_is_due)
        return self.confirmed >= TESTS_TO_PROVE and not test_is_due

    def note_refusal(self, number: int) -> bool:
        """Whether the call was part of a test, which has then shown a real limit."""
        test = self.test
        if not test or test.failed or not test.first <= number <= test.last:
            return False
        test.refused += 1
        # With few callers, no test is ever filled, so refusals are added up across tests.
        self.lone_refusals += not test.was_filled
        test.failed = max(test.refused, self.lone_refusals) >= test.refusals_to_fail
        # A single refusal after others have passed may as well have been a random one.
        self.confirmed += test.failed and (test.refused > 1 or number == test.first)
        return test.failed

    def begin_test(self, sent: int, pause: float, round_trip: float, now: float) -> int:
        """Returns how many calls the test takes: more than a real limit would refill meanwhile."""
        calls = 2 + int(max(self.rate, self.base) * (pause + 2 * round_trip))
        self.test = RateTest(sent + 1, sent + calls, round_trip, now + 1.1 * pause + round_trip)
        if self.doubtful and not pause:  # one random refusal must not slow it further
            self.test.refusals_to_fail = 2
        self.due = now
        return calls

    @property
    def outgrown(self) -> bool:
        """Whether it has climbed so far with no 429 that the limit must be gone."""
        return self.rate > 30 * self.base

    def wait(self, calls: float, now: float) -> float:
        wait = self.due + (calls - self.burst) / self.rate - now
        return wait if wait > 1e-6 else 0.0

    def take(self, calls: float, call_waited: bool, now: float) -> None:
        if self.test and self.test.is_sending:
            self.test.take(now)
            if self.test.is_sending:
                return
        self.paced += call_waited
        self.due = max(self.due, now) + calls / self.rate

    def next_base_rate(self, measured: float) -> float:
        """Returns the next base. The measured rate is exact for a token bucket, and too low for a window."""
        # After a long climb, the mean is far below what the last calls got.
        return max(measured, min(0.95 * self.rate, 1.1 * measured), min(self.rate / 8, 4 * measured))


class AdaptiveConcurrency(Struct, omit_defaults=True):
    """A limit on concurrency that only 429s have shown. While all slots are in use, one more is tried."""

    size: int
    found: int  # how many calls were under way when one was last refused
    linger: float = 1.0
    gap: float = 0.0  # until the next slot is added
    grows_at: float = 0.0
    passed_above: int = 0  # calls answered since then that left with that many others under way

    @property
    def outgrown(self) -> bool:
        return self.size > 2 * self.found + 4

    def wait(self, calls: int, now: float) -> float:
        if calls < self.size:
            return 0.0
        return max(0.0, min(self.grows_at - now, self.gap)) if calls == self.size else math.inf

    def take(self, calls: int, now: float) -> None:
        if calls >= self.size:
            self.size, self.gap = self.size + 1, max(self.gap / 4, QUICK_STEP)
            self.grows_at = now + self.gap

    def explains(self, concurrent: int, most_accepted: int) -> bool:
        """Whether this limit accounts for the refusal of a call that was sent beside so many others."""
        margin = self.found // 8  # answers that are on their way to us no longer count at the provider
        is_near = 0 <= concurrent - self.found <= margin
        return self.found > 0 and is_near and most_accepted < concurrent + margin

    def still_explains(self, concurrent: int) -> bool:
        """One round of calls may pass above a real limit, as others have just ended at the provider."""
        return self.explains(concurrent, 0) and self.passed_above <= 2 + self.found

    def confirm(self, concurrent: int, now: float) -> None:
        self.size = self.found = concurrent
        self.passed_above = 0
        self.gap = self.linger = min(2 * self.linger, LONGEST_CONCURRENCY_RETEST)
        self.grows_at = now + self.gap


class ThrottleLog(Struct, omit_defaults=True):
    """The latest 429s, and how many of them are known to be random."""

    numbers: list[int] = []  # of the refused attempts, numbered as if `retries` had not been sent
    retries: int = 0  # refused attempts that are left out, so that one call counts once
    last: int = 0  # the number of the newest refused attempt, among all
    calls: list[str] = []  # the ids of the last few calls that were refused in a row
    cut_at: float = 0.0
    noise: float = 0.0
    noise_since: float = 0.0
    concurrent: int = 0  # calls that were under way at the last cut
    matches: int = 0  # cuts in a row that came at that same number
    most_concurrent: int = 0  # the most that were under way beside a call that has passed since

    def note(self, number: int, *, counts: bool) -> None:
        self.last = max(self.last, number)
        self.retries += not counts
        if counts and (number := number - self.retries) not in self.numbers:
            insort(self.numbers, number)
            del self.numbers[:-REFUSALS_KEPT]

    def noise_at(self, now: float) -> float:
        noise: float = self.noise * 0.5 ** (max(0.0, now - self.noise_since) / NOISE_HALF_LIFE)
        return noise if noise > LEAST_NOISE else 0.0

    def look_random(self, now: float) -> bool:
        """Whether some 429s are known to be random, or several were isolated."""
        return self.noise_at(now) > 0 or sum(b - a > 2 for a, b in pairwise(self.numbers)) >= 2

    def mark_as_random(self, now: float) -> None:
        share = len(self.numbers) / (self.numbers[-1] - self.numbers[0] + 2)
        self.noise = min(max(share, self.noise_at(now), 2 * LEAST_NOISE), MOST_NOISE)
        self.noise_since, self.cut_at = now, 0.0

    def are_clustered(self, now: float) -> bool:
        """Whether the latest 429s are too close together to be random, by a likelihood-ratio test."""
        noise = self.noise_at(now)
        usual, needed = (noise, SURPRISE_IN_NOISE) if noise else (LEAST_NOISE, SURPRISE)
        for refused, first in enumerate(reversed(self.numbers), 1):
            calls = self.numbers[-1] - first + 1
            share, accepted = refused / calls, calls - refused
            surprise = refused * math.log(share / usual)
            if accepted:
                surprise += accepted * math.log((1 - share) / (1 - usual))
            if share > usual and surprise >= needed:
                return True
        return False
