"""What a provider's headers and refusals teach about its limits."""

import math
from functools import lru_cache

from proxy.core.admit import Ticket
from proxy.core.demand import count, expected
from proxy.core.gauges import Bucket
from proxy.core.limits import DAY, HOUR, Meter, period_name
from proxy.core.pacing import Pace
from proxy.core.quota import Learned, Plan, Quota
from proxy.core.settings import RetryPolicy
from proxy.core.verdict import PlanReading, Reading

SHORTEST_SHUT = 0.05
SLOWEST_PACE = 1 / 60
# The share of a window's quota that may go on finding out when it opens.
PROBING = 0.05


@lru_cache(maxsize=256)
def _name(meter: Meter, seconds: float) -> str:
    return f"{meter}/{'day' if seconds == DAY else period_name(seconds)}"


def learn(quota: Quota, ticket: Ticket, readings: list[Reading | PlanReading], now: float) -> None:
    if not quota.known:
        quota.known = True
        quota.surge.warm()
    for reading in readings:
        if isinstance(reading, PlanReading):
            resets_at = None if reading.reset is None else now + reading.reset
            quota.plans[period_name(reading.seconds)] = Plan(reading.seconds, reading.used, resets_at)
        else:
            _read(quota, ticket, reading, now)


def _read(quota: Quota, ticket: Ticket, reading: Reading, now: float) -> None:
    meter, gate = reading.meter, ticket.path.model
    name = _name(meter, reading.seconds)
    learned = quota.learned.get(name)
    need = expected(meter, gate, ticket.demand)
    size = reading.limit or max(reading.remaining + need, learned.bucket.size if learned else 0.0)
    if size <= 0 or reading.limit == 0 or (learned and ticket.number < learned.heard):
        return
    used = max(0.0, size - reading.remaining)
    rate = _refill_rate(reading, size, used)

    # The headers describe the moment when this call arrived. Calls sent since then are missing from them.
    calls = max(0, quota.sent - ticket.number)
    later: float = calls
    if meter != "requests" and calls:
        prompt, output = quota.sent_input - ticket.sent_input, quota.sent_output - ticket.sent_output
        later = count(meter, gate.charging, prompt, output, ticket.demand.cap * calls)
    left = used - rate * max(0.0, now - ticket.at - SHORTEST_SHUT)
    at_least, at_most = left + later, max(0.0, left) + later + ticket.crowd * need

    if learned is None:
        learned = quota.learned[name] = Learned(meter, reading.seconds, Bucket(size, rate))
    bucket = learned.bucket
    bucket.used = min(max(bucket.used_at(now), at_least, 0.0), at_most)
    bucket.size, bucket.rate, bucket.at = size, rate, now
    learned.heard = ticket.number
    learned.seconds = max(reading.seconds, size / rate)
    if learned.spare and used * 4 < size:
        learned.spare = learned.spare * 0.9 if learned.spare > 1 else 0.0


def _refill_rate(reading: Reading, size: float, used: float) -> float:
    nominal = size / reading.seconds
    if not reading.reset or not used:
        return nominal
    shown = used / reading.reset
    if reading.reset > reading.seconds * 1.1 + 1:  # the period is longer than was supposed
        return max(shown, size / (31 * DAY))
    # Resets are rounded, so a nearly full bucket shows little.
    return max(nominal, shown) if used * 10 >= size and shown > nominal * 1.05 else nominal


def refused(
    quota: Quota, ticket: Ticket, wait: float | None, retry: RetryPolicy, chance: float, now: float
) -> float:
    """Learn from a throttle, and return how long the gate should stay shut."""
    quota.accepted -= 1
    if ticket.number <= quota.cut:
        return wait or 0.0
    quota.cut = quota.sent
    progress = quota.accepted > 0
    quota.strikes = 1 if progress else quota.strikes + 1
    quota.surge.reopen(now - ticket.at)

    window = _full_window(quota, now)
    shown = _shown_by_headers(quota, ticket, wait, now)
    if progress and quota.measured_from and not shown and (quota.pace or not window):
        _measure(quota, now)
    if progress or not quota.measured_from:
        quota.measured_from, quota.accepted, quota.last_wait = now, 0, 0.0

    shut = max(wait, SHORTEST_SHUT) if wait else _backoff(quota, window, retry, chance, now)
    quota.last_wait += shut
    if window:
        _refill(window, ticket, wait, quota.strikes, now)
    return shut


def _full_window(quota: Quota, now: float) -> Bucket | None:
    """A declared limit that we have reached, if the provider counts it by window."""
    for bucket in quota.buckets.values():
        recent = now - bucket.window_at < 2 * bucket.size / bucket.rate
        if recent and bucket.window + bucket.window_before >= 0.85 * bucket.size:
            return bucket
    return None


def _shown_by_headers(quota: Quota, ticket: Ticket, wait: float | None, now: float) -> bool:
    """Whether a learned limit explains the refusal. If so, somebody else spends the key: leave them room."""
    for learned in quota.learned.values():
        bucket, need = learned.bucket, expected(learned.meter, ticket.path.model, ticket.demand)
        if bucket.used_at(now) + need >= 0.9 * bucket.size:
            if learned.seconds < HOUR and (wait is None or wait <= 1 + 3 * need / bucket.rate):
                learned.spare = min(learned.spare + max(need, bucket.size / 50), bucket.size / 4)
            return True
    return False


def _measure(quota: Quota, now: float) -> None:
    """Between two refusals, under steady demand, what got through is the provider's rate."""
    measured = max(SLOWEST_PACE, quota.accepted / max(now - quota.measured_from, SHORTEST_SHUT))
    base = quota.pace.cut(measured) if quota.pace else measured
    # A provider that made us wait long counts by window, and takes a window's calls at once.
    quota.pace = Pace(base, burst=max(1.0, base * quota.last_wait if quota.last_wait > 5 else 1.0), due=now)


def _backoff(quota: Quota, window: Bucket | None, retry: RetryPolicy, chance: float, now: float) -> float:
    first = min(retry.base, 1 / quota.pace.rate) if quota.pace else retry.base
    doublings = min(quota.strikes - 1, 30)
    if window is None:
        return max(SHORTEST_SHUT, min(retry.cap, first * 2.0**doublings) * (1 + chance / 10))
    # A window opens a period after its first call, or on the clock. In between, ask now and then.
    period = window.size / window.rate
    openings = (window.window_at + period - now, period - math.fmod(now, period))
    spacing = max(first, min(retry.cap, period / (PROBING * max(1, min(quota.sent, window.size)))))
    return min(first * 4.0**doublings, spacing, *(opening + 0.1 for opening in openings if opening > 0))


def _refill(bucket: Bucket, ticket: Ticket, wait: float | None, strikes: int, now: float) -> None:
    """A wait far longer than a bucket would need shows a window, which is empty again when it opens."""
    period = bucket.size / bucket.rate
    one_call = bucket.window / max(1, ticket.number) / bucket.rate
    is_window = wait > 1 + 3 * one_call if wait else strikes > 1
    if is_window and now - bucket.refilled_at >= period / 2:
        bucket.used, bucket.refilled_at = 0.0, now
