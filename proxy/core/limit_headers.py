"""Learns a provider's limits, and how much of them is used, from its rate-limit headers."""

import math
from functools import lru_cache

from proxy.core.admit import Permit
from proxy.core.caps import INPUT_MARGIN
from proxy.core.counters import Bucket
from proxy.core.demand import count, expected
from proxy.core.learning import LearnedLimit, Learning, PlanWindow
from proxy.core.limits import DAY, HOUR, Meter, period_name
from proxy.core.state import ScopeState
from proxy.core.verdict import PlanReading, Reading

SHORTEST_PAUSE = 0.05
ESTIMATE_MARGIN = 0.01  # of a token limit, left unused
ANSWERS_TO_FORGET, ANSWERS_TO_FORGET_LONG = 3, 20
TELLING_READ = 0.02  # of a limit: a smaller cache read is lost among the errors of our estimates
LARGE_CALL = 4.0  # times the mean size of a call


@lru_cache(maxsize=256)
def limit_name(meter: Meter, seconds: float) -> str:
    return f"{meter}/{'day' if seconds == DAY else period_name(seconds)}"


def learn_from_headers(
    state: ScopeState, permit: Permit, readings: list[Reading | PlanReading], ok: bool, now: float
) -> None:
    learning = state.learning
    learning.become_known()
    learning.without_headers = 0
    for reading in readings:
        if isinstance(reading, PlanReading):
            resets_at = None if reading.reset is None else now + reading.reset
            window = PlanWindow(reading.seconds, reading.used, resets_at)
            learning.plans[period_name(reading.seconds)] = window
        else:
            _read(state, permit, reading, ok, now)


def note_missing_headers(learning: Learning) -> None:
    """An answer has come with no rate-limit headers. If that goes on, the limits have been lifted."""
    learning.without_headers += 1
    if learning.without_headers >= ANSWERS_TO_FORGET_LONG:
        learning.limits = {}
    elif learning.without_headers >= ANSWERS_TO_FORGET:
        learning.limits = {name: each for name, each in learning.limits.items() if each.seconds >= HOUR}


def _read(state: ScopeState, permit: Permit, reading: Reading, ok: bool, now: float) -> None:
    learning, meter, scope = state.learning, reading.meter, permit.key.learning_scope
    name = limit_name(meter, reading.seconds)
    learned = learning.limits.get(name)
    need = expected(scope, permit.demand, permit.reads_count)[meter]
    if ok and _is_contradicted(reading, permit, learned):
        return
    size = reading.limit or max(reading.remaining + need, learned.bucket.size if learned else 0.0)
    if size <= 0 or reading.limit == 0:
        return
    used = max(0.0, size - reading.remaining)
    if learned and permit.number < learned.heard:
        _drop_guesses(state, learned, permit, used, now)
        return
    rate = _refill_rate(reading, size, used)
    if reading.reset and 0 < used - reading.reset * rate < 1:
        used = reading.reset * rate  # what remains is rounded down, and the reset is finer

    # The headers describe the moment when this call reached the provider, so they only bound the present use:
    # `at_least` and `at_most`. First, the calls that were sent since then are missing from them.
    calls = max(0, learning.sent - permit.number)
    prompt = max(0.0, learning.sent_input - permit.sent_input)
    output = max(0.0, learning.sent_output - permit.sent_output)
    later = count(scope.charging, calls, prompt, output, permit.demand.cap * calls)[meter] if calls else 0.0
    left = used - rate * max(0.0, now - permit.at - SHORTEST_PAUSE)
    # So is output that is charged as it is produced: this call's, and that of others still under way.
    to_come = permit.demand.output if scope.charging == "actual" and meter in ("tokens", "output") else 0
    # The provider refuses prompts that do not fit, so those later calls cannot have taken it below empty.
    at_least = (left + later if meter == "requests" else min(left + later, size)) + to_come * ok
    # So may be calls that were sent just before this one and arrived after it, which may be far larger.
    large = LARGE_CALL * learning.sent_input / max(1, learning.sent)
    usual = 1.0 if meter == "requests" else max(need, large)
    producing = max(ok, state.counters.calls(now) - calls - 1 + ok)
    admitted = max(0.0, left) + later + permit.overtaken * usual
    at_most = (admitted if meter == "requests" else min(admitted, size)) + to_come * producing

    if learned and meter in ("tokens", "input") and permit.demand.cached >= size * TELLING_READ:
        # A gap of about the cached tokens between our count and the provider's shows whether it counts them.
        ours, gap = learned.bucket.used_at(now), permit.demand.cached / 2
        if permit.reads_count and at_most < ours - gap:
            learning.reads_count = False
        elif not ok and not permit.reads_count and at_least > ours + gap:  # without a 429, it may be a miss
            learning.reads_count = True
    if learned is None:
        learned = learning.limits[name] = LearnedLimit(meter, reading.seconds, Bucket(size, rate))
        if meter != "requests" and size / rate < HOUR:
            learned.spare = size * ESTIMATE_MARGIN
    bucket = learned.bucket
    if size / rate >= HOUR:
        # On a long limit a miscount would last for hours. So our own count stands until the headers show
        # more, and then every other call under way is assumed to be missing from them.
        at_least = left + to_come * ok
        if at_least > bucket.used_at(now) + need / 2:  # less is only our bucket's refill, or rounding
            at_least += max(later, (state.counters.calls(now) - 1) * (later / calls if calls else need))
    ours = bucket.used_at(now)
    if not ok and meter != "requests" and permit.number > learned.reset_by:
        ours -= need  # a refused call has used no tokens
    bucket.used = min(max(ours, at_least, 0.0), at_most)
    if abs(bucket.used - ours) > size * ESTIMATE_MARGIN:
        learned.reset_by = permit.number
    bucket.size, bucket.rate, bucket.at = size, rate, now
    learned.heard = permit.number
    learned.seconds = max(reading.seconds, size / rate)
    _drop_guesses(state, learned, permit, used, now)
    if learned.spare and used * 4 < size:
        least = size * ESTIMATE_MARGIN if meter != "requests" else 0.0
        learned.spare = max(least, learned.spare * 0.9 if learned.spare > 1 else 0.0)


def _drop_guesses(state: ScopeState, learned: LearnedLimit, permit: Permit, used: float, now: float) -> None:
    """Once every call under way is answered, the headers have shown all use of a long request limit."""
    if learned.seconds >= HOUR and learned.meter == "requests":
        was_alone = not permit.concurrent and permit.number == state.learning.sent
        learned.most_stated = used if was_alone else max(used, learned.most_stated)
        if state.counters.calls(now) <= 1 and learned.heard == state.learning.sent:
            learned.bucket.adjust(min(0.0, learned.most_stated - learned.bucket.used_at(now)), now)


def _is_contradicted(reading: Reading, permit: Permit, learned: LearnedLimit | None) -> bool:
    """Whether the success of the call casts doubt on its own headers."""
    demand, limit = permit.demand, reading.limit or math.inf
    counts_input = reading.meter in ("tokens", "input") and not demand.may_be_cached
    if counts_input and demand.input > INPUT_MARGIN * limit:
        return True
    # Some servers say on every answer that nothing is left. If it is true, the next call's 429 will say so.
    return learned is None and reading.remaining == 0


def _refill_rate(reading: Reading, size: float, used: float) -> float:
    """The limit's size over its period, unless the time to its reset shows another rate."""
    nominal = size / reading.seconds
    if not reading.reset or not used or (reading.is_stated and reading.reset > reading.seconds):
        return nominal
    shown = used / reading.reset
    if reading.reset > reading.seconds * 1.1 + 1:  # the period is longer than was supposed
        return max(shown, size / max(DAY, reading.reset))
    # Resets are rounded, so a nearly full bucket shows little.
    return max(nominal, shown) if used * 10 >= size and shown > nominal * 1.05 else nominal
