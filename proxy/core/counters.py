"""The counting part of a scope's state: buckets for short limits, ledgers for caps, and calls under way."""

import math
from typing import Self

from msgspec import Struct
from msgspec.structs import replace

from proxy.core.demand import Demand
from proxy.core.limits import Limit, Meter, calendar_end
from proxy.core.records import CLOCK_STEP

# The provider's bucket starts to refill when our first call arrives, not when it leaves.
TRANSIT = 0.5
SLICES = 60  # into which a ledger divides a rolling period
SMALL_STEP = 600.0  # a clock that goes back by less is too close to call, and moves no spend
ROUNDING = 1e-9


class Bucket(Struct, omit_defaults=True):
    """A token bucket. It stores what is used, not what is left, so that resizing it keeps the count."""

    size: float
    rate: float
    used: float = 0.0
    at: float = 0.0
    # What was taken in this period and the one before: it shows whether a provider counts by window.
    window_at: float = 0.0
    window: float = 0.0
    window_before: float = 0.0
    refilled_at: float = 0.0

    def used_at(self, now: float) -> float:
        if now <= self.at:
            return self.used
        used = self.used - (now - self.at) * self.rate
        return used if used > 0 else 0.0

    def wait(self, amount: float, now: float) -> float:
        over = self.used_at(now) + amount - self.size
        if over <= ROUNDING:
            return 0.0
        return over / self.rate + max(0.0, self.at - now)

    def sized_for(self, limit: Limit) -> Bucket:
        """The bucket under this limit, which a reload may have changed."""
        rate = limit.amount / limit.seconds
        if self.size == limit.amount and self.rate == rate:
            return self
        return replace(self, size=limit.amount, rate=rate)

    def take(self, amount: float, now: float) -> None:
        period = self.size / self.rate
        used = self.used_at(now)
        if not used:
            self.at = now + min(TRANSIT, period / 100)
        elif now > self.at:
            self.at = now
        self.used = used + amount
        if now - self.window_at >= period:
            self.window_before = self.window if now - self.window_at < 2 * period else 0.0
            self.window_at, self.window = now, 0.0
        self.window += amount

    def adjust(self, amount: float, now: float) -> None:
        used = self.used_at(now) + amount
        self.used = used if used > 0 else 0.0
        self.window += amount
        if now > self.at:
            self.at = now

    def rewind(self, now: float) -> None:
        self.at, self.window_at = min(self.at, now), min(self.window_at, now)
        self.refilled_at = min(self.refilled_at, now)


class Successor(Struct, omit_defaults=True):
    """The ledger that took over another's count when the configuration changed."""

    scope: str
    cap: str
    end: float = 0.0  # of the slice that got it, if the period changed

    def end_of(self, end: float) -> float:
        return self.end or end


class Ledger(Struct, omit_defaults=True):
    """The exact count for one cap. Spend is kept in slices, each keyed by the time when it stops counting."""

    slices: dict[float, float] = {}
    assumed: dict[float, float] = {}  # what unreachable replicas, or a former account, may have spent
    deferred: dict[str, float] = {}  # what is reserved for each piece of work that outlives its call
    successor: Successor | None = None
    limit: Limit | None = None  # that it was last opened under, and when
    at: float = 0.0

    def used_at(self, now: float) -> float:
        return sum(amount for end, amount in (*self.slices.items(), *self.assumed.items()) if end > now)

    def frees(self, amount: float, now: float) -> float:
        """When `amount` of the spend will have stopped counting, or all of it."""
        end = now
        for end in sorted(end for end in self.slices if end > now):
            amount -= self.slices[end] + self.assumed.get(end, 0.0)
            if amount <= ROUNDING:
                break
        return end

    def open_slice(self, limit: Limit, now: float) -> float:
        """Returns the key of the slice that spend at this time belongs to."""
        if limit.calendar:
            end = max(self.slices, default=0.0)
            if end <= now or now < self.at - CLOCK_STEP:
                end = calendar_end(limit.calendar, limit.timezone, now)
        else:
            width = limit.seconds / SLICES
            end = math.ceil(now / width) * width + limit.seconds
        if end not in self.slices:
            # Slices that have ended since the last call are kept for now, in case the clock has only jumped.
            ended = min(now, self.at or now)
            self.slices = {old: amount for old, amount in self.slices.items() if old > ended}
            self.slices[end] = 0.0
        self.limit, self.at = limit, now
        return end

    def rewind(self, now: float) -> None:
        """Moves what was spent while the clock was ahead into the present slice."""
        if (limit := self.limit) and self.at > now + SMALL_STEP:
            end = self.open_slice(limit, now)
            # The clock may be wrong now, and not then. So what was spent in the next period stays there.
            kept = calendar_end(limit.calendar, limit.timezone, end) if limit.calendar else end
            for later in [later for later in self.slices if later > kept]:
                self.slices[end] += self.slices.pop(later)
        self.at = min(self.at, now)

    def add(self, end: float, amount: float, share: int) -> None:
        if end not in self.slices and self.slices:
            end = min(end, max(self.slices))  # `rewind` has moved a later slice into the last one
        if end in self.slices:
            self.slices[end] = max(0.0, self.slices[end] + amount)
            if share > 1:
                self.assumed[end] = max(0.0, self.assumed.get(end, 0.0) + amount * (share - 1))

    def merge(self, local: Ledger, base: Ledger, lost: bool) -> None:
        """Adds what one replica spent alone. See `Record.rejoin`."""
        for end, amount in local.slices.items():
            seen = base.slices.get(end, 0.0)
            shared = self.slices.get(end, 0.0)
            self.slices[end] = max(0.0, (max(shared, seen) if lost else shared) + amount - seen)
        for name in base.deferred.keys() - local.deferred.keys():
            self.deferred.pop(name, None)
        self.deferred |= {k: held for k, held in local.deferred.items() if lost or k not in base.deferred}
        if local.at > self.at:
            self.limit, self.at = local.limit, local.at


class InFlight(Struct, omit_defaults=True):
    """One replica's calls under way. They stop counting if the replica stops renewing its lease."""

    expires: float
    calls: int = 0
    trials: int = 0
    reserved: dict[str, float] = {}  # by cap


class QueueClaim(Struct):
    """The head of a queue that waits for this scope. Calls in other queues must leave it room."""

    replica: str
    expires: float
    since: float
    demand: Demand


class RunReservation(Struct, omit_defaults=True):
    """What a run has set aside from a scope's long limits, and has not used yet. See `reservations.py`."""

    job: str
    rank: int
    left: dict[Meter, float]  # below zero once the run has used more than it reserved
    is_guess: bool = False  # the job declares no `needs`, so this is what its recent runs took
    largest_call: dict[Meter, float] = {}  # the most that a cap has had to have free for one of its calls


class Counters(Struct, omit_defaults=True):
    buckets: dict[str, Bucket] = {}  # by the limit's name
    ledgers: dict[str, Ledger] = {}  # likewise
    in_flight: dict[str, InFlight] = {}  # by replica
    claims: dict[str, QueueClaim] = {}  # by queue
    runs: dict[str, RunReservation] = {}  # by `run_key`

    def calls(self, now: float) -> int:
        calls = 0
        for flight in self.in_flight.values():  # a generator costs twice as much, on every call
            if flight.expires > now:
                calls += flight.calls
        return calls

    def trials(self, now: float) -> int:
        return sum(flight.trials for flight in self.in_flight.values() if flight.expires > now)

    def spent(self, cap: str, now: float) -> float:
        """What counts against a cap, reservations included."""
        return self.ledgers[cap].used_at(now) if cap in self.ledgers else 0.0

    def reserved(self, cap: str, now: float) -> float:
        """What calls under way, and deferred work, may yet give back."""
        flights = (each.reserved.get(cap, 0.0) for each in self.in_flight.values() if each.expires > now)
        return sum(flights) + (sum(self.ledgers[cap].deferred.values()) if cap in self.ledgers else 0.0)

    def _counts(self) -> list[Bucket | Ledger]:
        return [*self.buckets.values(), *self.ledgers.values()]

    def is_empty(self, now: float) -> bool:
        return not self.calls(now) and not self.runs and not any(each.used_at(now) for each in self._counts())

    @property
    def changed_at(self) -> float:
        return max((each.at for each in self._counts()), default=0.0)

    def rewind(self, now: float) -> None:
        for each in self._counts():
            each.rewind(now)

    def merge(self, local: Self, base: Self, replica: str, lost: bool, now: float) -> None:
        """Adds what one replica counted alone. See `Record.rejoin`."""
        # Alone, a replica charges its buckets for all replicas, so the one with more use is nearer the truth.
        for name, bucket in local.buckets.items():
            if name not in self.buckets or bucket.used_at(now) > self.buckets[name].used_at(now):
                self.buckets[name] = bucket
        for name, ledger in local.ledgers.items():
            self.ledgers.setdefault(name, Ledger()).merge(ledger, base.ledgers.get(name, Ledger()), lost)
        self.runs |= {run: kept for run, kept in local.runs.items() if lost or kept != base.runs.get(run)}
        self.in_flight.pop(replica, None)
        for name, flight in local.in_flight.items():
            if name == replica or (lost and name not in self.in_flight):
                self.in_flight[name] = flight
        self.claims = {name: claim for name, claim in self.claims.items() if claim.replica != replica}
