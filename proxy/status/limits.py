"""Describes each limit: how much of it is left, and when it will run out."""

from collections.abc import Iterator

from msgspec.structs import asdict

from proxy.core.limit_use import LimitUse, limit_uses
from proxy.core.limits import HOUR
from proxy.core.records import Records
from proxy.core.reservations import in_force, run_id
from proxy.core.scopes import LimitScope
from proxy.core.state import ScopeState
from proxy.status.snapshot import LimitStatus, RunReservation, ScopeRef, time_if

SHORTEST_SAMPLE = 0.05  # of a period, since its first few calls show no pace


def limit_statuses(
    records: Records, scope: LimitScope, state: ScopeState, ref: ScopeRef, now: float
) -> Iterator[LimitStatus]:
    runs = [(run_id(key), kept) for key, kept in in_force(records, state.counters, now) if not kept.is_guess]
    for use in limit_uses(scope, state, now):
        meter = use.name.partition("/")[0]
        is_long = meter == "usd" or (use.period or 0) >= HOUR
        yield LimitStatus(
            **asdict(ref),
            name=use.name,
            source=use.source,
            amount=use.amount,
            used=round(use.used, 6),
            left=round(max(0.0, 1 - use.used / use.amount), 4) if use.amount else 0.0,
            period_s=use.period,
            resets_at=time_if(use.resets_at),
            runs_out_at=time_if(_runs_out_at(use, now)),
            reservations=[
                RunReservation(kept.job, run, round(left, 6))
                for run, kept in runs
                for name, left in kept.left.items()
                if is_long and name == meter and left > 0
            ],
        )


def _runs_out_at(use: LimitUse, now: float) -> float | None:
    """When the limit runs out at the period's average pace, if that is before the period ends."""
    if use.window is None or not 0 < (spent := (use.used - use.reserved) / use.amount) < 1:
        return None
    start, end = use.window
    out = now + max(now - start, (end - start) * SHORTEST_SAMPLE) * (1 - spent) / spent
    return out if out < end else None
