"""Settling: returns a permit, and replaces what was estimated or reserved with what was used."""

from msgspec import Struct
from msgspec.structs import replace

from proxy.core.admit import Permit
from proxy.core.counters import InFlight
from proxy.core.deferred import Work, correct, defer
from proxy.core.demand import Amounts, actual, count, expected
from proxy.core.learning import Learning
from proxy.core.limits import HOUR
from proxy.core.records import Records
from proxy.core.reservations import expected_use, use_reservation
from proxy.core.scopes import LimitScope
from proxy.core.state import ScopeState
from proxy.core.usage import Usage


class Settle(Struct):
    permit: Permit
    usage: Usage | None  # None if the provider did no work
    usd: float = 0.0
    sent: bool = True
    is_estimated: bool = False  # the provider did not report the usage
    # Work that goes on at the provider, with its id there. It keeps the reservation.
    deferred: tuple[str, Work] | None = None

    def apply(self, records: Records, now: float) -> None:
        permit = self.permit
        for scope in permit.scopes:
            if scope.counts or scope in permit.trials:
                self._settle(records, scope, now)
        if self.deferred:
            name, work = self.deferred
            defer(records, name, replace(work, reservations=list(permit.reservations)), now)

    def _settle(self, records: Records, scope: LimitScope, now: float) -> None:
        permit, demand, usage = self.permit, self.permit.demand, self.usage
        state, replica = records.edit(scope.name, ScopeState), records.replica.id
        counters = state.counters
        flight = counters.in_flight.get(replica) or InFlight(0.0)
        flight.calls -= 1
        flight.trials -= bool(permit.trials) and scope in permit.trials
        if flight.calls <= 0:
            counters.in_flight.pop(replica, None)
        taken = expected(scope, demand)
        final = actual(scope, demand, usage) if usage else taken if self.deferred else self._unused(scope)
        for name, limit in scope.buckets:
            change = final[limit.meter] - taken[limit.meter]
            if change and (bucket := counters.buckets.get(name)):
                bucket.adjust(change * permit.share, now)
        for held in permit.reservations:
            if held.scope != scope.name:
                continue
            if held.cap in flight.reserved and held.meter != "requests":
                flight.reserved[held.cap] -= held.amount
            if not self.deferred:  # an attempt that the provider did no work for spends no cap
                spent = self.usd if held.meter == "usd" else final[held.meter] if usage else 0.0
                correct(records, held, spent, permit.share)
        if counters.runs and not self.deferred:
            use_reservation(counters, demand.run, expected_use(demand), -1)
            use_reservation(counters, demand.run, final | {"usd": self.usd} if usage else {})
        if scope.id.kind == "run":  # its idle time counts from the end of a call
            state.learning.heard_at = now
        if scope.learns:
            if demand.cached:
                taken = expected(scope, demand, permit.reads_count)
            self._correct_learned(state.learning, scope, taken, now)

    def _correct_learned(self, learning: Learning, scope: LimitScope, taken: Amounts, now: float) -> None:
        if self.usage:
            learning.become_known()
        if not self.sent:
            learning.uncount(self.permit.number)
            learning.sent_input -= taken["input"]
            learning.sent_output -= self.permit.demand.output
        permit, usage = self.permit, self.usage
        refunds_output = scope.charging in ("actual", "reserved")
        did_no_work = not (usage or self.deferred)
        for name, learned in list(learning.limits.items()):
            # Some providers count failed requests against their short limits.
            may_count = learned.meter == "requests" and learned.seconds < HOUR
            is_unreported = permit.number > learned.heard  # no headers have shown what it used
            is_oversized = taken[learned.meter] > learned.bucket.size
            if not self.sent or (did_no_work and is_unreported and not may_count):
                learned.bucket.adjust(-taken[learned.meter], now)
            elif is_oversized and is_unreported and usage and not self.is_estimated:
                del learning.limits[name]  # a call larger than the limit has passed, so the limit is wrong
            elif usage and learned.meter != "requests":
                change = (usage.output - taken["output"]) * (refunds_output and learned.meter != "input")
                if permit.number > learned.reset_by:  # else the headers have already corrected its input
                    real = replace(permit.demand, input=usage.input, cached=usage.cache_read)
                    charged = expected(scope, real, learning.reads_count)
                    change += charged[learned.meter] - taken[learned.meter]
                learned.bucket.adjust(change, now)

    def _unused(self, scope: LimitScope) -> Amounts:
        """What a call costs that the provider did no work for."""
        # Some providers count refused requests against their short limits. A job's own limit does not.
        counted = self.sent and not scope.id.belongs_to_caller and not self.permit.trials
        return count("actual", self.permit.demand.requests if counted else 0, 0, 0, 0)
