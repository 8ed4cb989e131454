"""What a failed reply shows beyond its codes and wording: its waits, and which limits are spent."""

import re

from proxy.core.limits import HOUR
from proxy.core.verdict import PlanReading, Reading
from proxy.providers.failure import RESET_FIELDS, Failure
from proxy.providers.prose import wait_in_prose
from proxy.providers.readings import MINUTE, read_limits
from proxy.providers.times import parse_date, parse_number, parse_reset, usable
from proxy.providers.types import Preset, Sign

_UNIFIED = "anthropic-ratelimit-unified-"
_MODEL_WINDOW = re.compile(rf"({_UNIFIED}\d+[hd]_\w+)-status")
_FIGURES = re.compile(r"\blimit:? ([\d,]{1,15}\d|\d)\b.{0,60}?\brequested:? ~?([\d,]{0,15}\d)", re.IGNORECASE)


class Evidence:
    def __init__(self, failure: Failure, now: float, preset: Preset) -> None:
        self.failure = failure
        self._now = now
        readings = read_limits(failure.headers, now, preset, keep_zero=True)
        self._empty = [r for r in readings if isinstance(r, Reading) and r.remaining == 0]
        self._plan_sign, self.plan_wait = self._plan([r for r in readings if isinstance(r, PlanReading)])
        self.signs = self._signs(self.named_wait(preset.timezone))

    def named_wait(self, zone: str) -> float | None:
        """The wait that the reply asks for outright."""
        header, body = self.retry_after(), self._body_wait(zone)
        if header is None or body is None:
            return body if header is None else header
        # The header is a floor. Within a second of it, the body says the same thing rounded.
        return body if body > header + 1 else header

    def refill_wait(self, *, caps_only: bool) -> float | None:
        """When the limits that the headers show as empty are full again: later than a call would fit."""
        resets = [(r.reset, r.seconds) for r in self._empty]
        if "x-ratelimit-remaining" not in self.failure.headers:  # alone, this one is the time to wait
            resets.append((self._header_reset("x-ratelimit-reset"), MINUTE))
        return _latest(
            [reset for reset, period in resets if not caps_only or period >= HOUR or (reset or 0) > MINUTE]
        )

    def _header_reset(self, name: str) -> float | None:
        return parse_reset(self.failure.headers.get(name, ""), self._now)

    def retry_after(self) -> float | None:
        headers = self.failure.headers
        millis = parse_number(headers.get("retry-after-ms") or headers.get("x-ms-retry-after-ms", ""))
        if millis and (wait := usable(millis / 1000)):
            return wait
        sent = parse_date(headers.get("date", "")[:80])  # a date is measured on the clock that wrote it
        wait = parse_reset(headers.get("retry-after", ""), sent or self._now)
        return 0.0 if wait is None and millis == 0 else wait

    def _body_wait(self, zone: str) -> float | None:
        fields = self.failure.fields
        waits = [parse_reset(fields.get(name, ""), self._now) for name in RESET_FIELDS]
        waits.append(wait_in_prose(self.failure.text, self._now, zone))
        waits.append(parse_reset(fields.get("retrydelay", ""), self._now))  # rounded down, so the last resort
        return next((wait for wait in waits if wait is not None), None)

    def _plan(self, windows: list[PlanReading]) -> tuple[Sign | None, float | None]:
        headers = self.failure.headers
        overall = headers.get(_UNIFIED + "status", "").lower()
        if overall.startswith("allowed"):  # paid overage goes on past a spent window
            windows = []
        if spent := [window.reset for window in windows if window.used >= 1]:
            return "plan_spent", _latest(spent) or self._header_reset(_UNIFIED + "reset")
        spent = [
            self._header_reset(f"{found[1]}-reset")
            for name, value in headers.items()
            if (found := _MODEL_WINDOW.fullmatch(name)) and value.lower() == "rejected"
        ]
        if not spent and overall != "rejected":
            return None, None
        claim = headers.get(_UNIFIED + "representative-claim", "").lower()
        sign: Sign = "model_plan_spent" if spent or claim.startswith("seven_day_") else "plan_spent"
        return sign, _latest(spent) or self._header_reset(_UNIFIED + "reset")

    def _signs(self, wait: float | None) -> set[Sign]:
        figures = _FIGURES.search(self.failure.text)
        limit, asked = (int(figure.replace(",", "")) for figure in figures.groups()) if figures else (0, 0)
        shown: dict[Sign, bool] = {
            "zero_limit": any(reading.limit == 0 for reading in self._empty),
            "cap_spent": any(reading.seconds >= HOUR for reading in self._empty),
            "over_limit": asked > limit > 0,
            "short_wait": wait is not None and wait <= MINUTE,
            "long_wait": (wait if wait is not None else self.refill_wait(caps_only=True) or 0) >= HOUR,
        }
        if self._plan_sign:
            shown[self._plan_sign] = True
        return {sign for sign, holds in shown.items() if holds}


def _latest(waits: list[float | None]) -> float | None:
    return max((wait for wait in waits if wait is not None), default=None)
