"""What a provider's headers and refusals teach about its limits."""

import math
from functools import lru_cache
from typing import NamedTuple

from proxy.core.admit import Ticket
from proxy.core.demand import count, expected
from proxy.core.gauges import Bucket
from proxy.core.limits import DAY, HOUR, Meter, period_name
from proxy.core.pacing import Pace
from proxy.core.quota import Learned, Plan, Quota
from proxy.core.records import Records
from proxy.core.settings import RetryPolicy
from proxy.core.verdict import PlanReading, Reading

SHORTEST_SHUT = 0.05
ESTIMATE_MARGIN = 0.01  # of a token limit, left unused
LARGE_CALL = 4.0  # times the mean
SLOWEST_PACE = 1 / 60
# The share of a window's quota that may go on finding out when it opens.
PROBING = 0.1


@lru_cache(maxsize=256)
def _name(meter: Meter, seconds: float) -> str:
    return f"{meter}/{'day' if seconds == DAY else period_name(seconds)}"


def learn(quota: Quota, ticket: Ticket, readings: list[Reading | PlanReading], ok: bool, now: float) -> None:
    quota.become_known()
    for reading in readings:
        if isinstance(reading, PlanReading):
            resets_at = None if reading.reset is None else now + reading.reset
            quota.plans[period_name(reading.seconds)] = Plan(reading.seconds, reading.used, resets_at)
        else:
            _read(quota, ticket, reading, ok, now)


def _read(quota: Quota, ticket: Ticket, reading: Reading, ok: bool, now: float) -> None:
    meter, gate = reading.meter, ticket.path.model
    name = _name(meter, reading.seconds)
    learned = quota.learned.get(name)
    need = expected(gate, ticket.demand)[meter]
    size = reading.limit or max(reading.remaining + need, learned.bucket.size if learned else 0.0)
    if size <= 0 or reading.limit == 0 or (learned and ticket.number < learned.heard):
        return
    used = max(0.0, size - reading.remaining)
    rate = _refill_rate(reading, size, used)
    if reading.reset and 0 < used - reading.reset * rate < 1:
        used = reading.reset * rate  # what remains is rounded down, and the reset is finer

    # The headers describe the moment when this call arrived. Calls sent since then are missing from them.
    calls = max(0, quota.sent - ticket.number)
    prompt, output = quota.sent_input - ticket.sent_input, quota.sent_output - ticket.sent_output
    later = count(gate.charging, calls, prompt, output, ticket.demand.cap * calls)[meter] if calls else 0.0
    left = used - rate * max(0.0, now - ticket.at - SHORTEST_SHUT)
    # So is output that is charged as it is produced: this call's, and that of others still under way.
    unmade = ticket.demand.output if gate.charging == "actual" and meter in ("tokens", "output") else 0
    at_least = left + later + unmade * ok
    # It may have overtaken calls sent just before it, and they may be far larger.
    usual = 1.0 if meter == "requests" else max(need, LARGE_CALL * quota.sent_input / max(1, quota.sent))
    at_most = (
        max(0.0, left) + later + ticket.crowd * usual + unmade * max(ok, quota.calls(now) - calls - 1 + ok)
    )

    if learned is None:
        learned = quota.learned[name] = Learned(meter, reading.seconds, Bucket(size, rate))
        if meter != "requests" and size / rate < HOUR:
            learned.spare = size * ESTIMATE_MARGIN
    bucket = learned.bucket
    if size / rate >= HOUR:
        # Calls overtake each other, and here a miscount would last for hours. So our own count stands until
        # the headers pass it, and then every other call under way is taken to be missing from them.
        at_least = left + unmade * ok
        if at_least > bucket.used_at(now):
            at_least += max(later, (quota.calls(now) - 1) * (later / calls if calls else need))
    bucket.used = min(max(bucket.used_at(now), at_least, 0.0), at_most)
    bucket.size, bucket.rate, bucket.at = size, rate, now
    learned.heard = ticket.number
    learned.seconds = max(reading.seconds, size / rate)
    if learned.spare and used * 4 < size:
        least = size * ESTIMATE_MARGIN if meter != "requests" else 0.0
        learned.spare = max(least, learned.spare * 0.9 if learned.spare > 1 else 0.0)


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
    records: Records, ticket: Ticket, wait: float | None, retry: RetryPolicy, chance: float, now: float
) -> float:
    """Learn from a throttle, and return how long the gate should stay shut."""
    quota = records.edit(ticket.path.model.name, Quota)
    if ticket.number <= quota.cut:
        return wait or 0.0
    quota.accepted -= 1 + quota.sent - ticket.number  # those sent after it will have fared no better
    quota.cut = quota.sent
    progress = quota.accepted > 0
    quota.strikes = 1 if progress else quota.strikes + 1
    quota.surge.reopen(now - ticket.at)

    window = _full_window(records, ticket, now)
    shown = _shown_by_headers(quota, ticket, wait, now)
    if progress and quota.measured_from and not shown and (quota.pace or not window):
        _measure(quota, now)
    if progress or not quota.measured_from:
        quota.measured_from, quota.last_wait = now, 0.0
    quota.accepted = 0

    shut = max(wait, SHORTEST_SHUT) if wait else _backoff(quota, window, retry, chance, now)
    quota.last_wait += shut
    if window:
        _refill(window, wait, quota.strikes, now)
    return shut


class _Window(NamedTuple):
    bucket: Bucket
    need: float  # of the call that was refused


def _full_window(records: Records, ticket: Ticket, now: float) -> _Window | None:
    """A declared limit that we have reached, if the provider counts it by window."""
    for gate in (ticket.path.model, ticket.path.key):
        for name, limit in gate.buckets:
            bucket = records.edit(gate.name, Quota).buckets.get(name)
            recent = bucket and now - bucket.window_at < 2 * limit.seconds
            if bucket and recent and bucket.window + bucket.window_before >= 0.85 * bucket.size:
                return _Window(bucket, expected(gate, ticket.demand)[limit.meter])
    return None


def _shown_by_headers(quota: Quota, ticket: Ticket, wait: float | None, now: float) -> bool:
    """Whether a learned limit explains the refusal. If so, somebody else spends the key: leave them room."""
    for learned in quota.learned.values():
        bucket, need = learned.bucket, expected(ticket.path.model, ticket.demand)[learned.meter]
        if bucket.used_at(now) + need >= 0.9 * bucket.size:
            if learned.seconds < HOUR and (wait is None or wait <= 1 + 3 * need / bucket.rate):
                learned.spare = min(learned.spare + max(1.0, bucket.size / 50), bucket.size / 4)
            return True
    return False


def _measure(quota: Quota, now: float) -> None:
    """Between two refusals, under steady demand, what got through is the provider's rate."""
    measured = max(SLOWEST_PACE, quota.accepted / max(now - quota.measured_from, SHORTEST_SHUT))
    base = quota.pace.cut(measured) if quota.pace else measured
    # A provider that made us wait long counts by window, and takes a window's calls at once.
    quota.pace = Pace(base, burst=max(1.0, base * quota.last_wait if quota.last_wait > 5 else 1.0), due=now)


def _backoff(quota: Quota, window: _Window | None, retry: RetryPolicy, chance: float, now: float) -> float:
    first = min(retry.base, 1 / quota.pace.rate) if quota.pace else retry.base
    doublings = min(quota.strikes - 1, 30)
    if window is None:
        return max(SHORTEST_SHUT, min(retry.cap, first * 2.0**doublings) * (1 + chance / 10))
    # A window opens a period after its first call, or on the clock. In between, ask now and then.
    bucket = window.bucket
    period = bucket.size / bucket.rate
    openings = (bucket.window_at + period - now, period - math.fmod(now, period))
    # Gaps widen in step with the time waited, so that being late costs the same share whenever it opens.
    probes = max(1.0, PROBING * min(quota.sent, bucket.size) - 4)
    waited = (now - bucket.window_at) % period
    spacing = max(first, waited * (4 ** (1 / probes) - 1), period / 4 - waited)
    spacing = min(spacing, first * 4.0**doublings)
    return min(spacing, retry.cap, *(opening + 0.1 for opening in openings if opening > 0))


def _refill(window: _Window, wait: float | None, strikes: int, now: float) -> None:
    """A wait longer than a bucket would need shows a window, which is empty again when it opens."""
    bucket = window.bucket
    is_window = wait > 1 + 1.5 * window.need / bucket.rate if wait else strikes > 1
    if is_window and now - bucket.refilled_at >= bucket.size / bucket.rate / 2:
        bucket.used, bucket.refilled_at = 0.0, now
