"""Turns a `limits` section, with its short forms, into limits."""

import math

from proxy.config.errors import Place, Source
from proxy.config.shape import LimitsSection
from proxy.config.units import Rate
from proxy.core.limits import Limit, Limits, Meter

METERS: dict[str, Meter] = {
    "rpm": "requests",
    "rpd": "requests",
    "requests": "requests",
    "tpm": "tokens",
    "tpd": "tokens",
    "tokens": "tokens",
    "itpm": "input",
    "input": "input",
    "otpm": "output",
    "output": "output",
    "usd": "usd",
}


def build_limits(section: LimitsSection, timezone: str, place: Place, source: Source) -> Limits:
    """`place` is that of the section's owner."""
    limits: dict[str, Limit] = {}
    for key, meter in METERS.items():
        value = getattr(section, key) or ()
        for rate in (value,) if isinstance(value, Rate) else value:
            zone = timezone if rate.calendar else "UTC"
            limit = Limit(meter, rate.amount, rate.seconds, rate.calendar, zone)
            if limit.name in limits:
                raise source.mistake((*place, "limits", key), f"{limit.name} is limited twice")
            limits[limit.name] = limit
    slots = section.concurrency
    return Limits(tuple(limits.values()), None if slots is None or math.isinf(slots) else int(slots))


def caps_money(limits: Limits) -> bool:
    return any(limit.meter == "usd" for limit in limits.rates)
