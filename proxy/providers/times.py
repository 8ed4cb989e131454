"""Parses the numbers, durations and reset times in headers and JSON fields. Invalid input gives None."""

import re
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import lru_cache
lazy from email.utils import parsedate_to_datetime

from proxy.core.limits import DAY, HOUR

MAX_WAIT = 366 * DAY  # A longer wait is taken to be the provider's mistake.
CLOCK_TOLERANCE = 5.0  # A Date header is rounded, and takes a while to arrive.

_UNITS = {
    name: seconds
    for names, seconds in (
        ("ns", 1e-9),
        ("us \N{MICRO SIGN}s \N{GREEK SMALL LETTER MU}s", 1e-6),
        ("ms msec millisecond milliseconds 毫秒", 1e-3),
        ("s sec secs second seconds 秒", 1.0),
        ("m min mins minute minutes 分钟 分", 60.0),
        ("h hr hrs hour hours 小时", HOUR),
        ("d day days 天", DAY),
        ("w week weeks", 7 * DAY),
    )
    for name in names.split()
}
_AMOUNT = r"\d{1,3}(?:,\d{3}){1,4}|\d{1,20}(?:\.\d{1,20})?"
_UNIT = "|".join(sorted(_UNITS, key=len, reverse=True))
_PART = re.compile(rf"({_AMOUNT}) ?({_UNIT})(?![a-z])")
# Matches lower-case text such as `1m30.5s` or `2 days, 3 hours and 5 minutes`.
DURATION = rf"(?:(?:{_AMOUNT}) ?(?:{_UNIT})(?![a-z])(?:,? (?:and )?(?=\d))?){{1,6}}"
_DURATION = re.compile(DURATION)


def parse_number(text: str) -> float | None:
    try:
        number = float(text)
    except ValueError:
        return None
    return number if 0 <= number < 1e15 else None


def parse_duration(text: str) -> float | None:
    text = text.strip().lower()
    if not _DURATION.fullmatch(text):
        return None
    return sum(float(amount.replace(",", "")) * _UNITS[unit] for amount, unit in _PART.findall(text))


def parse_date(text: str) -> float | None:
    """Returns an RFC 3339 or HTTP date as epoch seconds. A date without a time zone is in UTC."""
    try:
        moment = datetime.fromisoformat(text.upper()) if text[:4].isdigit() else parsedate_to_datetime(text)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except ValueError, OverflowError:
        return None


def provider_time(headers: Mapping[str, str], now: float) -> float:
    """Returns the time by the provider's clock, against which its resets must be read if ours is wrong."""
    sent = _parse_date_header(headers.get("date", "")[:80])
    return sent if sent and abs(sent - now) > CLOCK_TOLERANCE else now


_parse_date_header = lru_cache(maxsize=16)(parse_date)


def clamp_wait(wait: float) -> float | None:
    """Returns 0 for a negative wait, and None for one that is too long to believe."""
    return max(0.0, wait) if wait <= MAX_WAIT else None


def parse_reset(text: str, now: float) -> float | None:
    """Returns the seconds until a reset given as seconds, a duration, epoch (milli)seconds or a date."""
    parsed = _duration_or_timestamp(text) if len(text) <= 80 else None
    if parsed is None:
        return None
    seconds, is_timestamp = parsed
    return clamp_wait(seconds - now) if is_timestamp else seconds


@lru_cache(maxsize=4096)
def _duration_or_timestamp(text: str) -> tuple[float, bool] | None:
    """Returns a number of seconds, and whether it is a time since the epoch instead of a duration."""
    seconds = parse_duration(text)
    if seconds is None:
        seconds = parse_number(text)
        if seconds is not None and seconds >= 1e9:
            return (seconds / 1000 if seconds >= 1e12 else seconds), True
    if seconds is not None:
        return (seconds, False) if seconds <= MAX_WAIT else None
    moment = parse_date(text.strip())
    return None if moment is None else (moment, True)
