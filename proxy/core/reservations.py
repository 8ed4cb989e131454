"""Run reservations: a run sets its `needs` aside from the long limits when it starts, so that it can finish.

A reservation counts only while its run is going and its lease is current. So however a run ends, what it
has not used is free again, and nothing has to give it back.
"""

from collections.abc import Iterator

from proxy.core.caps import least, most_spent
from proxy.core.counters import Counters, RunReservation
from proxy.core.demand import Amounts, Demand, count
from proxy.core.limits import Meter
from proxy.core.records import Records
from proxy.core.scopes import LimitScope
from proxy.core.usage import Usage
lazy from proxy.core.runs import LIVE, read_log  # it imports this module by way of the call's report


def run_key(run: str, job: str) -> str:
    """Names a run's reservation. Callers may give the runs of two jobs the same id."""
    return f"{run} {job}"


def run_id(key: str) -> str:
    return key.partition(" ")[0]


def lease_ends(records: Records, key: str, job: str) -> float | None:
    """Returns None if the run has ended."""
    entry = read_log(records, job).find(run_id(key))
    return entry.expires if entry and entry.outcome in LIVE else None


def in_force(records: Records, counters: Counters, now: float) -> Iterator[tuple[str, RunReservation]]:
    for run, reservation in counters.runs.items():
        if (lease_ends(records, run, reservation.job) or 0.0) > now:
            yield run, reservation


def kept_from(
    records: Records, counters: Counters, meter: Meter, demand: Demand, guesses: bool, now: float
) -> float:
    """How much of a long limit this demand must leave to other runs of the same or a higher priority.

    That is what they have reserved, and room for one call's worst case, which their last call will need.
    A call whose own run has some of its reservation left need leave nothing: a cap briefly takes the most
    that a call can cost, which may be more than the whole run reserved.
    """
    own = counters.runs.get(demand.run)
    if own and not demand.batch and own.left.get(meter, 0.0) > 0:
        return 0.0
    others = [each for each in _others(records, counters, meter, demand, now) if guesses or not each.is_guess]
    return sum(each.left[meter] for each in others) + _largest_call(others, meter)


def kept_from_first_call(
    records: Records, counters: Counters, scope: LimitScope, meter: Meter, demand: Demand, now: float
) -> float:
    """How much of a cap a run's first call must leave, beyond its own worst case.

    Until then nobody knew how large the run's calls are. If it went ahead with no room for them beyond the
    reservations, it and the runs that have begun would all be refused near their ends.
    """
    own = counters.runs.get(demand.run)
    if not own or own.is_guess or demand.batch or meter == "requests" or meter in own.largest_call:
        return 0.0
    others = _others(records, counters, meter, demand, now)
    begun = [each for each in others if meter in each.largest_call and not each.is_guess]
    if not begun:
        return 0.0
    reserved = sum(each.left.get(meter, 0.0) for each in (own, *begun))
    need = most_spent(meter, scope, demand, least(demand))
    return reserved + max(0.0, _largest_call(begun, meter) - need)


def _others(
    records: Records, counters: Counters, meter: Meter, demand: Demand, now: float
) -> Iterator[RunReservation]:
    for run, each in in_force(records, counters, now):
        if run != demand.run and each.rank <= demand.rank and each.left.get(meter, 0.0) > 0:
            yield each


def _largest_call(reservations: list[RunReservation], meter: Meter) -> float:
    return max((each.largest_call.get(meter, 0.0) for each in reservations), default=0.0)


def note_worst_case(counters: Counters, scope: LimitScope, meter: Meter, demand: Demand) -> None:
    if meter != "requests" and (own := counters.runs.get(demand.run)):
        need = most_spent(meter, scope, demand, least(demand))
        own.largest_call[meter] = max(need, own.largest_call.get(meter, 0.0))


def expected_use(demand: Demand) -> Amounts:
    """What a call takes from its run's reservation until its usage is known."""
    usd = demand.price.of(Usage(demand.input - demand.cached, demand.output)) if demand.price else 0.0
    return count("actual", demand.requests, demand.input, demand.output, 0) | {"usd": usd}


def use_reservation(counters: Counters, run: str, amounts: Amounts, times: int = 1) -> None:
    if reservation := counters.runs.get(run):
        for meter in reservation.left:
            reservation.left[meter] -= times * amounts.get(meter, 0.0)
