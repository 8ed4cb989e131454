"""The part of a scope's state that holds what replies have shown of the provider's limits.

`limit_headers.py` updates it from rate-limit headers, and `throttling.py` from 429s.
"""

from typing import Self

from msgspec import Struct, field

from proxy.core.counters import Bucket
from proxy.core.limits import DAY, HOUR, Meter
from proxy.core.pacing import AdaptiveConcurrency, AdaptiveRate, SlowStart, ThrottleLog

STEADY_GAP = 2.0  # traffic with longer gaps, in seconds, says nothing about a provider's rate


class LearnedLimit(Struct, omit_defaults=True):
    """A limit that the provider's headers have stated."""

    meter: Meter
    seconds: float
    bucket: Bucket
    heard: int = 0  # the number of the newest attempt whose headers were read
    most_stated: float = 0.0  # the highest use that the headers of overlapping calls have stated
    reset_by: int = 0  # the number of the newest attempt whose headers overruled our own count
    spare: float = 0.0  # left unused, for other programs that spend the same key

    def title(self, name: str) -> str:
        """The name to show. A limit with no stated period is stored as a short one, but may be long."""
        if self.seconds < HOUR or not name.endswith(("/min", "/s")):
            return name
        period = "h" if self.seconds < 1.5 * HOUR else "day" if self.seconds < 1.5 * DAY else "week"
        return f"{self.meter}/{period}"

    def describe(self, name: str) -> str:
        return f"the provider's limit of {self.bucket.size:,.10g} {self.title(name)}"


class PlanWindow(Struct):
    """One window of a subscription, such as five hours or a week."""

    seconds: float
    used: float  # 1.0 is all of it
    resets_at: float | None


class Learning(Struct, omit_defaults=True):
    limits: dict[str, LearnedLimit] = {}
    plans: dict[str, PlanWindow] = {}
    slow_start: SlowStart = field(default_factory=SlowStart)
    pace: AdaptiveRate | None = None
    concurrency: AdaptiveConcurrency | None = None
    throttles: ThrottleLog = field(default_factory=ThrottleLog)
    reads_count: bool | None = None  # whether cache reads count against its limits, once headers show it
    known: bool = False  # a reply has shown the limits, or what a call costs
    heard_at: float = 0.0  # when the last reply came
    without_headers: int = 0  # answers in a row that had no rate-limit headers
    # Running totals. `sent` also numbers the attempts, from 1.
    sent: int = 0
    sent_input: float = 0.0  # as charged, so without cache reads where they do not count
    sent_output: float = 0.0
    # One overload causes several 429s, which count as one episode and cut the pace once.
    cut: int = 0  # the 429s of attempts up to this number belong to the last episode
    strikes: int = 0  # episodes in a row with no call accepted between them
    accepted: int = 0  # calls accepted since `measured_from`
    measured_from: float = 0.0  # 0 while no rate is being measured
    last_wait: float = 0.0  # the total of the pauses since then
    # For a key: whose it is, and when that last changed. For an account: the project of its first key.
    organisation: str = ""
    project: str = ""
    moved_at: float = 0.0
    shares: bool | None = None  # for a model on a key: whether replies have shown that it shares its limit
    doubts: int = 0  # its replies in a row that contradicted the shared count
    stated_by: str = ""  # for a shared limit: the scope of the model and key whose headers were read last

    def plan_resets_at(self, plan: PlanWindow) -> float:
        return plan.resets_at or self.heard_at + plan.seconds

    @property
    def has_long_limit(self) -> bool:
        return any(learned.seconds >= HOUR for learned in self.limits.values())

    def note_sending(self, share: int, waited: bool, others: int, now: float) -> None:
        """Counts an attempt that leaves while `others` are under way."""
        if not waited and now - self.slow_start.at > STEADY_GAP:
            self.measured_from = 0.0
        if self.pace and self.pace.test and self.pace.test.has_ended(now):
            self.end_rate_test(now)
        if self.pace:
            self.pace.take(share, waited, now)
            if self.pace.outgrown:
                self.pace, self.measured_from = None, 0.0
        if self.concurrency:
            self.concurrency.take(others, now)
            if self.concurrency.outgrown:
                self.concurrency = None
        self.slow_start.take(now)
        self.accepted += 1

    def count_sent(self, prompt: float, output: float) -> int:
        """Adds an attempt to the running totals, and returns its number."""
        self.sent += 1
        self.sent_input += prompt
        self.sent_output += output
        return self.sent

    def note_answer(self, others: int) -> None:
        """Counts the answer to an attempt that left while `others` were under way."""
        self.slow_start.answer()
        if others > self.throttles.most_concurrent:
            self.throttles.most_concurrent = others
        if self.concurrency:
            self.concurrency.passed_above += others >= self.concurrency.found

    def start_with_one_call(self) -> None:
        self.slow_start, self.known = SlowStart(width=1.0), False

    def become_known(self) -> None:
        if not self.known and not self.cut:
            self.slow_start.speed_up(wary=self.throttles.last > 0)
        self.known = True

    def uncount(self, number: int) -> None:
        """Every attempt counts as accepted when it leaves. This takes one back."""
        if number > self.cut:
            self.accepted -= 1

    def end_rate_test(self, now: float) -> None:
        """Drops the pace if calls passed where a real limit had no room, since the 429s were then random."""
        pace = self.pace
        assert pace is not None and pace.test is not None
        test, pace.test = pace.test, None
        if test.refused or not test.was_filled:
            return
        self.pace, self.measured_from = None, 0.0
        self.throttles.mark_as_random(now)

    def forget(self) -> None:
        self.limits, self.plans, self.pace, self.concurrency = {}, {}, None, None
        self.throttles, self.slow_start, self.reads_count = ThrottleLog(), SlowStart(), None
        self.cut, self.strikes, self.accepted, self.measured_from, self.known = 0, 0, 0, 0.0, False

    def take_over(self, own: Self, now: float) -> None:
        """Adopts what one key or model had learned alone. Of two counts of one limit, it keeps the higher."""
        for name, learned in own.limits.items():
            learned.heard = 0  # the other record numbered its attempts in its own way
            shared = self.limits.setdefault(name, learned)
            if learned.bucket.used_at(now) > shared.bucket.used_at(now):
                shared.bucket = learned.bucket
        if own.pace:
            own.pace.test = None
        if self.reads_count is None:
            self.reads_count = own.reads_count
        if not self.known:
            self.known, self.slow_start = own.known, own.slow_start
        self.plans = own.plans | self.plans
        self.pace, self.concurrency = self.pace or own.pace, self.concurrency or own.concurrency
        self.heard_at = max(self.heard_at, own.heard_at)
        own.forget()

    @property
    def is_worth_keeping(self) -> bool:
        knows_account = self.organisation or self.project or self.moved_at or self.shares is not None
        return bool(self.limits or self.pace or self.plans or knows_account)

    @property
    def changed_at(self) -> float:
        return max(self.heard_at, self.slow_start.at)

    def rewind(self, now: float, step: float) -> None:
        for learned in self.limits.values():
            learned.bucket.rewind(now)
        if self.pace:
            self.pace.due -= step
        if self.concurrency:
            self.concurrency.grows_at -= step
        throttles = self.throttles
        throttles.cut_at, throttles.noise_since = min(throttles.cut_at, now), min(throttles.noise_since, now)
        self.heard_at, self.slow_start.at = min(self.heard_at, now), min(self.slow_start.at, now)
        self.measured_from, self.moved_at = min(self.measured_from, now), min(self.moved_at, now)

    def merge(self, local: Self, local_is_newer: bool) -> None:
        """Keeps what was learned last."""
        if local_is_newer:
            self.limits, self.plans, self.pace = local.limits, local.plans, local.pace
            self.concurrency, self.throttles = local.concurrency, local.throttles
            self.reads_count = local.reads_count
            self.known, self.heard_at, self.slow_start = local.known, local.heard_at, local.slow_start
            self.organisation, self.project, self.moved_at = local.organisation, local.project, local.moved_at
            self.shares, self.stated_by = local.shares, local.stated_by
        self.sent = max(self.sent, local.sent)
