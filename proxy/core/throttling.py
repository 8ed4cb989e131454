"""Learns from a 429 that does not state the limit.

The 429 may show a rate, a limit on concurrency or a fixed window. It may also be random, or the fault of
one prompt, and then nothing is slowed. A *cut* is the response to a real limit: the scope is paused, slow
start begins again, and the pace is set to the rate that the provider has been accepting.
"""

import math
from typing import NamedTuple

from msgspec import Struct

from proxy.core.admit import Permit
from proxy.core.breaker import PROBE
from proxy.core.counters import Bucket
from proxy.core.demand import expected
from proxy.core.learning import Learning
from proxy.core.limit_headers import SHORTEST_PAUSE
from proxy.core.limits import HOUR
from proxy.core.pacing import SLOW_PACE, AdaptiveConcurrency, AdaptiveRate
from proxy.core.records import Records
from proxy.core.settings import RetryPolicy
from proxy.core.state import ScopeState

SLOWEST_PACE = 1 / 20
# The share of a window's quota that may go on finding out when it opens. A small one still gets four tries.
PROBING = 0.1
LIMITED_FOR = 120.0  # for this long after a cut, a refused retry is blamed on the limit and not on its prompt
REFUSED_TOGETHER = 3  # more different calls than this, refused in a row, count even if all are retries
LONG_WAIT = 5.0  # random refusals and token buckets seldom name a wait as long as this


class Throttle(Struct):
    """One 429."""

    permit: Permit
    wait: float | None
    repeats: int = 0  # how often the same call has failed before
    call: str = "-"  # its id, or PROBE
    may_be_its_own: bool = False  # the call keeps being refused while others pass, so its prompt may be why
    of_concurrency: bool = False  # the reply says that too many calls are under way


def learn_from_throttle(
    records: Records, throttle: Throttle, retry: RetryPolicy, chance: float, now: float
) -> float | None:
    """Returns how long the scope should pause, or None if this refusal shows no limit."""
    permit, wait = throttle.permit, throttle.wait
    learning = records.edit(permit.key.learning_scope.name, ScopeState).learning
    throttles = learning.throttles
    follows_refusal = permit.number <= throttles.last + 1 and throttles.last > 0
    is_limited = now - throttles.cut_at < LIMITED_FOR or learning.pace is not None
    in_company = follows_refusal and len({throttle.call, *throttles.calls}) > REFUSED_TOGETHER
    if throttle.may_be_its_own and not wait and throttles.look_random(now):
        in_company = False  # retries of several bad prompts also come in a row
    stands_out = throttle.may_be_its_own and not in_company
    # A retry's 429 is new evidence only if other calls are refused too, or a limit is already known.
    is_news = not throttle.repeats or in_company or (is_limited and not stands_out)
    earlier = throttles.calls[1 - REFUSED_TOGETHER :] if follows_refusal else []
    throttles.calls = [*earlier, throttle.call]
    throttles.note(permit.number, counts=is_news)
    if stands_out and not wait and not throttle.of_concurrency:
        learning.uncount(permit.number)
        return None
    if learning.pace and learning.pace.base < SLOW_PACE and now - throttles.cut_at > LIMITED_FOR:
        learning.pace.confirmed = min(learning.pace.confirmed, 1)  # the limit may have gone since those tests
    fails_test = learning.pace is not None and learning.pace.note_refusal(permit.number)
    if permit.number <= learning.cut:  # it belongs to an episode that has had its cut
        return wait or 0.0

    window = _full_window(records, permit, now)
    shown = _shown_by_headers(learning, permit, wait, now)
    if not window and not shown:
        if learning.concurrency and learning.concurrency.still_explains(permit.concurrent):
            learning.concurrency.confirm(permit.concurrent, now)
            learning.uncount(permit.number)
            return wait or 0.0
        if not fails_test and not _shows_limit(learning, throttle, is_news, follows_refusal, now):
            learning.uncount(permit.number)
            return wait or None
        if _learn_concurrency(learning, throttle, now):
            return wait or 0.0
    return _cut(learning, throttle, window, shown, retry, chance, now)


def _shows_limit(
    learning: Learning, throttle: Throttle, is_news: bool, follows_refusal: bool, now: float
) -> bool:
    """Under a real limit, refusals come together, and only when we speed up. Random ones do neither."""
    permit, wait, throttles, pace = throttle.permit, throttle.wait, learning.throttles, learning.pace
    none_accepted = learning.cut > 0 and learning.accepted <= 1 + learning.sent - permit.number
    if none_accepted and is_news and (pace is None or learning.strikes > 1):
        return True
    if throttle.of_concurrency or (wait or 0.0) >= LONG_WAIT or (follows_refusal and throttle.call == PROBE):
        return True
    if pace is None:
        return is_news and throttles.are_clustered(now)
    if pace.test and not pace.test.failed:
        if pace.test.has_ended(now):
            learning.end_rate_test(now)
    elif pace.explains_refusal:
        return True
    else:
        _begin_test(learning, pace, throttle, now)
    return False


def _begin_test(learning: Learning, pace: AdaptiveRate, throttle: Throttle, now: float) -> None:
    calls = pace.begin_test(learning.sent, throttle.wait or 0.0, now - throttle.permit.at, now)
    learning.slow_start.make_room(calls)


def _learn_concurrency(learning: Learning, throttle: Throttle, now: float) -> bool:
    """A limit is on concurrency if refusals keep coming at one number of calls, and none passes above it."""
    concurrent, throttles = throttle.permit.concurrent, learning.throttles
    suspected = AdaptiveConcurrency(throttles.concurrent, throttles.concurrent)
    pace = learning.pace
    if pace and throttle.permit.number <= learning.cut + 2 and not throttle.of_concurrency:
        learning.concurrency = None
        return False  # the pace was set just now, so this is the same refusal again
    is_match = suspected.explains(concurrent, throttles.most_concurrent)
    throttles.matches = throttles.matches + 1 if is_match else 0
    # A pace that has climbed would explain it too, so that takes one more match.
    needed = 2 if pace and pace.rate > 1.15 * pace.base else 1
    found = concurrent > 0 and (throttle.of_concurrency or throttles.matches >= needed)
    throttles.concurrent, throttles.most_concurrent = concurrent, 0
    learning.concurrency = AdaptiveConcurrency(concurrent, concurrent) if found else None
    if learning.concurrency:
        learning.concurrency.confirm(concurrent, now)
        learning.accepted -= 1 + learning.sent - throttle.permit.number
        learning.cut = learning.sent
    return found


def _cut(
    learning: Learning,
    throttle: Throttle,
    window: _Window | None,
    shown: bool,
    retry: RetryPolicy,
    chance: float,
    now: float,
) -> float:
    """Slows the scope down, and returns its pause. `shown` says that headers already explain the 429."""
    permit, wait = throttle.permit, throttle.wait
    learning.accepted -= 1 + learning.sent - permit.number  # those sent after it will have fared no better
    learning.cut, learning.throttles.cut_at = learning.sent, now
    progress = learning.accepted > 0
    learning.strikes = 1 if progress else learning.strikes + 1
    learning.slow_start.reopen(now - permit.at)

    was_paced = learning.pace is not None
    # A call that slips through a test says nothing of the rate.
    too_soon = learning.pace is not None and (now - learning.measured_from) * learning.pace.base < 0.5
    # Nor do the first calls after a long wait, if a short one follows: a sliding window is still opening.
    too_soon |= bool(wait and learning.last_wait > max(LONG_WAIT, 4 * wait))
    if progress and learning.measured_from and not shown and not too_soon and (learning.pace or not window):
        _measure(learning, now)
    elif learning.pace:  # restart the pace's climb, or the refused calls would speed it up
        learning.pace.test, learning.pace.paced = None, 0
    if progress or not learning.measured_from:
        learning.measured_from, learning.last_wait = now, 0.0
    learning.accepted = 0

    if learning.pace and learning.pace.doubtful and not was_paced and not wait:
        _begin_test(learning, learning.pace, throttle, now)
        return 0.0
    pause = max(wait, SHORTEST_PAUSE) if wait else _backoff(learning, window, retry, chance, now)
    learning.last_wait += pause
    if window:
        _refill(window, wait, learning.strikes, now)
    return pause


class _Window(NamedTuple):
    bucket: Bucket
    need: float  # of the call that was refused


def _full_window(records: Records, permit: Permit, now: float) -> _Window | None:
    """Finds a declared limit that would be used up if the provider counts in fixed windows, not by bucket."""
    for scope in permit.key.scopes:
        for name, limit in scope.buckets:
            bucket = records.edit(scope.name, ScopeState).counters.buckets.get(name)
            recent = bucket and now - bucket.window_at < 2 * limit.seconds
            if bucket and recent and bucket.window + bucket.window_before >= 0.85 * bucket.size:
                return _Window(bucket, expected(scope, permit.demand)[limit.meter])
    return None


def _shown_by_headers(learning: Learning, permit: Permit, wait: float | None, now: float) -> bool:
    """Whether a learned limit explains the refusal. If so, somebody else spends the key: leave them room."""
    for learned in learning.limits.values():
        bucket, need = learned.bucket, expected(permit.key.model_scope, permit.demand)[learned.meter]
        if bucket.used_at(now) + need >= 0.9 * bucket.size:
            if learned.seconds < HOUR and (wait is None or wait <= 1 + 3 * need / bucket.rate):
                learned.spare = min(learned.spare + max(1.0, bucket.size / 50), bucket.size / 4)
            return True
    return False


def _measure(learning: Learning, now: float) -> None:
    """Between two throttles, under steady demand, what got through is the provider's rate."""
    measured = max(SLOWEST_PACE, learning.accepted / max(now - learning.measured_from, SHORTEST_PAUSE))
    base = learning.pace.next_base_rate(measured) if learning.pace else measured
    # A provider that made us wait long counts by window, and takes a window's calls at once.
    burst = max(1.0, base * learning.last_wait if learning.last_wait > LONG_WAIT else 1.0)
    if learning.pace:
        learning.pace.move_to(base, burst, now)
    else:
        learning.pace = AdaptiveRate.first(base, burst, learning.throttles.look_random(now), now)


def _backoff(
    learning: Learning, window: _Window | None, retry: RetryPolicy, chance: float, now: float
) -> float:
    """The pause after a 429 that names no wait."""
    first = min(retry.base, 1 / learning.pace.rate) if learning.pace else retry.base
    doublings = min(learning.strikes - 1, 30)
    if window is None:
        # Where 429s come at random, a few in a row are likely to be chance, so the pause grows more slowly.
        throttles = learning.throttles
        is_noisy = throttles.noise_at(now) if learning.pace else throttles.look_random(now)
        growth = 1.4 if is_noisy else 2.0
        return max(SHORTEST_PAUSE, min(retry.cap, first * growth**doublings) * (1 + chance / 10))
    # A window opens a period after its first call, or on the clock. In between, ask now and then.
    bucket = window.bucket
    period = bucket.size / bucket.rate
    openings = (bucket.window_at + period - now, period - math.fmod(now, period))
    # Gaps widen in step with the time waited, so that being late costs the same share whenever it opens.
    probes = max(4.0, PROBING * min(learning.sent, bucket.size) - 4)
    waited = (now - bucket.window_at) % period
    spacing = max(first, waited * (4 ** (1 / probes) - 1), period / 4 - waited)
    spacing = min(spacing, first * 4.0**doublings)
    return min(spacing, retry.cap, *(opening + 0.1 for opening in openings if opening > 0))


def _refill(window: _Window, wait: float | None, strikes: int, now: float) -> None:
    """Empties the bucket if the wait shows a fixed window, since a new window starts with nothing used."""
    bucket = window.bucket
    is_window = wait > 1 + 1.5 * window.need / bucket.rate if wait else strikes > 1
    if is_window and now - bucket.refilled_at >= bucket.size / bucket.rate / 2:
        bucket.used, bucket.refilled_at = 0.0, now
