"""Why a call must wait. Admission, routing, preflight and status all ask here, so they agree.

Nothing in this module changes a record.
"""

import math
from collections.abc import Iterator
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from proxy.core.accounts import as_known
from proxy.core.caps import ample, least, most_spent
from proxy.core.counters import ROUNDING, Bucket, Counters, Ledger
from proxy.core.demand import Amounts, Demand, count, expected
from proxy.core.health import OpenCircuit, State
from proxy.core.learning import LearnedLimit
from proxy.core.limits import HOUR, PRIORITY_RANK, Limit, Meter
from proxy.core.records import Records
from proxy.core.reservations import kept_from, kept_from_first_call
from proxy.core.scopes import DECLARED, KeyScopes, LimitScope
from proxy.core.settings import HoldPolicy
from proxy.core.state import ScopeState, state_of

LOW = PRIORITY_RANK["low"]
# `/status` shows these values.
Cause = Literal[
    "surge",  # slow start
    "pace",  # the adaptive rate
    "rate",  # a short limit, declared or learned
    "busy",  # concurrency, or calls under way that have reserved the rest of a cap
    "shut",  # a pause after a 429
    "cap",  # a long limit, or one on money
    "headroom",  # the share of a cap, or of a plan's window, that low priority may not use
    "reserved",  # the rest of a long limit, which other runs have reserved
    "trial",  # an open circuit whose trial is under way
    "block",  # an open circuit
    "never",  # the call is larger than a whole limit
    "needs",  # the call would begin a run whose `needs` are larger than a whole limit
]
QUEUEING: tuple[Cause, ...] = ("surge", "pace", "rate", "busy")  # these pass as the queue moves
# A trial that has not been answered holds the next one back for this long, doubling for each such trial.
TRIAL_GAP, LONGEST_TRIAL_GAP = 2.0, 30.0
RESERVED_RECHECK = 2.0  # a reservation ends with its run, which changes no scope's record
WORTH_STAYING = 1024  # a call waits for a key that has at least this many more of its tokens cached
# With this many calls behind it, it waits only this long while another key idles.
CROWD, STAY_IN_CROWD = 8, 3.0
TRIALS_IN_A_WAIT = 4  # a call with no other target sees at least this many, however short its wait


class Denial(Struct):
    cause: Cause
    scope: LimitScope
    reason: str
    wait: float  # until it is worth asking again; infinite if only the end of another call can tell
    min_wait: float = 0.0  # the call cannot go sooner than this
    state: State = "paused"
    final: bool = False  # nobody should wait for it
    resets_at: float | None = None

    @property
    def severity(self) -> tuple[bool, bool, float, float]:
        return self.final, self.cause not in QUEUEING, self.min_wait, self.wait

    def outlasts(self, patience: float) -> bool:
        """Whether a call with this much patience should turn to another target."""
        return self.state in ("down", "evicted") or self.cause == "reserved" or self.min_wait > patience


class Backlog(Struct, frozen=True):
    """The queued calls that would go before this one."""

    calls: float = 0.0
    no_fallback: int = 0  # those of them that surely will, since they have no other target


class AdmissionQuery(Struct):
    """What a call asks of admission, and its place among the other calls that wait."""

    demand: Demand
    policy: HoldPolicy
    since: float = math.inf  # when it began to wait
    claimant: str = ""  # the id of the queue that it heads
    ignores_holds: bool = False  # with `hold: off`, until the target has refused this very call
    ahead: Backlog = Backlog()
    behind: int = 0  # other calls that wait for the same target, and share what is left of a cap
    patience: float = math.inf  # how long it may wait in all, if it has no other target
    cached: dict[str, int] | None = None  # by key, the tokens of its prompt that the cache should have
    stays_until: float = 0.0  # until when it would rather wait for a key that has its prompt cached
    is_guess: bool = False  # it is for a run whose needs are only guessed, and yields to other such runs

    def on_key(self, key: KeyScopes) -> AdmissionQuery:
        if self.cached and (tokens := self.cached.get(key.id)):
            return replace(self, demand=replace(self.demand, cached=min(tokens, self.demand.input)))
        return self

    def stays(self, key: KeyScopes, denial: Denial, other: KeyScopes, now: float) -> bool:
        """Whether waiting for the key that denied it is better than paying for its prompt on another."""
        if not self.cached or denial.final or now + denial.wait > self.stays_until:
            return False
        if self.behind >= CROWD and now + denial.wait > self.since + STAY_IN_CROWD:
            return False
        return self.cached.get(key.id, 0) >= self.cached.get(other.id, 0) + WORTH_STAYING


def best_key(
    records: Records,
    keys: tuple[KeyScopes, ...],
    caller_scopes: tuple[LimitScope, ...],
    query: AdmissionQuery,
    now: float,
) -> tuple[KeyScopes, Denial | None]:
    """Returns the first key that has room or is only in slow start, else the one that is free soonest."""
    best: tuple[KeyScopes, Denial] | None = None
    for key in keys:
        if best and query.stays(*best, key, now):
            break
        if key.sharing:
            key = as_known(records, key)
        denial = worst_denial(records, key.scopes + caller_scopes, query.on_key(key), now)
        if denial is None or denial.cause == "surge":
            return key, denial
        if best is None or _lateness(denial) < _lateness(best[1]):
            best = key, denial
    assert best is not None
    return best


def _lateness(denial: Denial) -> tuple[bool, bool, float, float]:
    back = denial.resets_at if denial.final and denial.resets_at else denial.min_wait
    return denial.final, denial.final and not denial.resets_at, back, denial.wait


def worst_denial(
    records: Records, scopes: tuple[LimitScope, ...], query: AdmissionQuery, now: float
) -> Denial | None:
    found = None
    for scope in scopes:
        state = records.read(scope.name, ScopeState)
        if state or scope.counts:
            for denial in _Check(scope, state or ScopeState(), records, query, now).denials():
                if found is None or denial.severity > found.severity:
                    found = denial
    return found


def trial_is_due(records: Records, scopes: tuple[LimitScope, ...], now: float) -> bool:
    circuits = (state_of(records, scope.name).health.circuit for scope in scopes)
    return any(circuit and circuit.until <= now for circuit in circuits)


def allowance(scope: LimitScope, limit: Limit, demand: Demand) -> float:
    """How much of a cap a call of this priority may use."""
    return limit.amount * (1 - scope.headroom) if demand.rank == LOW else limit.amount


class _Check(Struct, gc=False):
    """Checks one call against one scope."""

    scope: LimitScope
    state: ScopeState
    records: Records
    query: AdmissionQuery
    now: float
    rivals: tuple[Demand, ...] = ()  # the heads of other queues that have claimed the scope, and go first

    def denials(self) -> Iterator[Denial]:
        scope, health, counters, now = self.scope, self.state.health, self.state.counters, self.now
        if health.circuit and (denial := self._by_circuit(health.circuit)):
            yield denial
        # The learned limit on tokens still applies to a cached call, at the size that the provider counts.
        if health.paused_until > now and not (health.pause_is_for_input and self.query.demand.cached):
            yield self._timed("shut", health.pause_reason, health.paused_until - now)
        if not scope.counts:
            return
        if counters.claims:
            self.rivals = self._rivals(counters)
        if scope.concurrency is not None and self._free_slots(scope.concurrency) <= len(self.rivals):
            reason = f"all {scope.concurrency} slots of {scope.label} are in use"
            yield Denial("busy", scope, reason, math.inf)
        needs = expected(scope, self.query.demand)
        # Most calls are alone and fit even without a refill, so their buckets need no closer look.
        is_alone = not (self.rivals or self.query.ahead.calls) and self.records.replica.share == 1
        if self.query.demand.requests:
            for name, limit in scope.buckets:
                bucket = counters.buckets.get(name)
                if is_alone and bucket and bucket.used + needs[limit.meter] <= limit.amount:
                    continue
                if denial := self._by_declared_rate(name, limit, needs[limit.meter]):
                    yield denial
            for name, limit in scope.caps:
                if denial := self._by_cap(name, limit):
                    yield denial
        if scope.learns:
            yield from self._by_learning(needs, is_alone)

    def _by_learning(self, needs: Amounts, is_alone: bool) -> Iterator[Denial]:
        scope, learning, now = self.scope, self.state.learning, self.now
        kept = scope.headroom if self.query.demand.rank == LOW else 0.0
        if self.query.demand.cached:
            needs = expected(scope, self.query.demand, learning.reads_count)
        for name, learned in learning.limits.items():
            bucket, long = learned.bucket, learned.seconds >= HOUR
            if is_alone and not long and bucket.used + needs[learned.meter] + learned.spare <= bucket.size:
                continue
            spare = learned.spare + (kept * bucket.size if long else 0.0)
            if denial := self._by_bucket(learned.meter, bucket, needs[learned.meter], spare):
                reason = f"{scope.label} is at {learned.describe(name)}"
                if long and denial.min_wait and self._may_be_miscounted(learned, spare):
                    denial = Denial("busy", scope, reason, math.inf)
                elif long and denial.min_wait:
                    denial = self._timed("headroom" if kept else "cap", reason, denial.min_wait)
                denial.reason = reason + (f", less {kept:.0%} headroom" if kept and long else "")
                yield denial
            elif long:
                for_runs = self._kept_for_runs(learned.meter)
                if for_runs and bucket.wait(needs[learned.meter] + spare + for_runs, now):
                    yield self._reserved(for_runs, learned.describe(name))
        for name, plan in learning.plans.items() if kept else ():
            if plan.used >= 1 - kept and (resets_at := learning.plan_resets_at(plan)) > now:
                reason = f"the last {kept:.0%} of the plan's {name} window is kept from low priority"
                yield self._timed("headroom", reason, resets_at - now)
        slots, pace, rivals = learning.concurrency, learning.pace, len(self.rivals)
        if slots and (wait := slots.wait(self.state.counters.calls(now) + rivals, now)):
            yield Denial("busy", scope, f"{scope.label} takes about {slots.size} calls at a time", wait)
        if pace and (wait := pace.wait(1 + rivals + self.query.ahead.calls, now)):
            yield Denial("pace", scope, f"{scope.label} takes about {pace.rate:.2g} calls a second", wait)
        if wait := learning.slow_start.wait(now):
            yield Denial("surge", scope, "a burst of calls is in slow start", wait, state="ready")

    def _may_be_miscounted(self, learned: LearnedLimit, spare: float) -> bool:
        """Calls under way may have been counted twice. If so, their replies' headers will show room."""
        under_way = self.state.counters.calls(self.now)
        is_guess = learned.meter == "requests" and under_way > 0
        return is_guess and learned.most_stated + under_way + 1 + spare <= learned.bucket.size

    def _timed(self, cause: Cause, reason: str, wait: float) -> Denial:
        """A denial whose end is known. If that is far off, the scope counts as evicted."""
        evicted = wait > self.query.policy.evict_after
        state: State = "evicted" if evicted else "paused"
        return Denial(cause, self.scope, reason, wait, wait, state, evicted, self.now + wait)

    def _kept_for_runs(self, meter: Meter) -> float:
        counters, query = self.state.counters, self.query
        if not counters.runs:
            return 0.0
        return kept_from(self.records, counters, meter, query.demand, query.is_guess, self.now)

    def _reserved(self, amount: float, limit: str) -> Denial:
        reason = f"other runs have reserved {amount:,.6g} of what {self.scope.label} has left of {limit}"
        return Denial("reserved", self.scope, reason, RESERVED_RECHECK)

    def _never(self, limit: Limit, need: float) -> Denial:
        reason = f"it may need {need:,.6g} {limit.meter}, and {self.scope.label} is limited to {limit}"
        return Denial("never", self.scope, reason, math.inf, math.inf, "evicted", True)

    def _by_circuit(self, circuit: OpenCircuit) -> Denial | None:
        query, now, wait = self.query, self.now, circuit.until - self.now
        has_run_out = circuit.kind == "manual" and wait <= 0
        is_ignored = circuit.kind == "limited" and query.ignores_holds
        if has_run_out or is_ignored or not circuit.covers(query.demand):
            return None
        if circuit.kind == "outage" and circuit.resets_at is None:
            gap = max(TRIAL_GAP, query.patience / TRIALS_IN_A_WAIT)
            wait = min(wait, max(circuit.since, circuit.tried_at) + gap - now)
        state = circuit.state(query.policy, now)
        if wait > 0:
            final = state == "evicted" or circuit.kind == "broken" or wait > query.policy.evict_after
            return Denial("block", self.scope, circuit.reason, wait, wait, state, final, circuit.resets_at)
        if unanswered := self.state.counters.trials(now):
            wait = circuit.tried_at + min(TRIAL_GAP * 2 ** min(unanswered - 1, 10), LONGEST_TRIAL_GAP) - now
            if wait > 0:
                return Denial("trial", self.scope, circuit.reason, wait, 0.0, state, False, circuit.resets_at)
        return None

    def _rivals(self, counters: Counters) -> tuple[Demand, ...]:
        query = self.query
        mine = (query.demand.rank, query.since, query.claimant)
        return tuple(
            claim.demand
            for name, claim in counters.claims.items()
            if name != query.claimant
            and claim.expires > self.now
            and (claim.demand.rank, claim.since, name) < mine
        )

    def _free_slots(self, slots: int) -> int:
        counters, replica = self.state.counters, self.records.replica
        free = slots - counters.calls(self.now)
        if replica.share == 1:
            return free
        # A replica that is cut off from the others keeps to its own share of the slots.
        mine = slots // replica.share + (replica.index < slots % replica.share)
        own = counters.in_flight.get(replica.id)
        return min(free, mine - (own.calls if own else 0))

    def _by_declared_rate(self, name: str, limit: Limit, need: float) -> Denial | None:
        scope, demand = self.scope, self.query.demand
        # The expected output is only a guess, so it is not enough to refuse a call for good.
        if need > limit.amount and not demand.batch and (scope.cache_reads_count or not demand.may_be_cached):
            certain = count(scope.charging, 0, demand.input, 0, demand.cap)[limit.meter]
            if certain > limit.amount:
                return self._never(limit, need)
        bucket = self.state.counters.buckets.get(name)
        denial = self._by_bucket(limit.meter, bucket.sized_for(limit), need, 0.0) if bucket else None
        if denial:
            denial.reason = f"{scope.label} is at its limit of {limit}"
        return denial

    def _by_bucket(self, meter: Meter, bucket: Bucket, need: float, spare: float) -> Denial | None:
        """The caller fills in the reason, since most checks pass and need none."""
        query, share, now = self.query, self.records.replica.share, self.now
        if query.demand.batch and need > bucket.size and bucket.size < bucket.rate * HOUR:
            need /= max(1, query.demand.requests)
        own = min(need * share + spare, bucket.size)
        queued = need * query.ahead.calls
        for rival in self.rivals:
            queued += min(expected(self.scope, rival)[meter], bucket.size)
        wait = bucket.wait(own + queued * share, now)
        if not wait:
            return None
        if meter == "requests":
            certain = bucket.wait(own + query.ahead.no_fallback, now)
        else:  # calls under way may yet hand tokens back
            certain = 0.0 if self.state.counters.calls(now) else bucket.wait(own, now)
        return Denial("rate", self.scope, "", wait, certain, resets_at=now + wait)

    def _by_cap(self, name: str, limit: Limit) -> Denial | None:
        scope, counters, demand, now = self.scope, self.state.counters, self.query.demand, self.now
        allowed, used = allowance(scope, limit, demand), counters.spent(name, now)
        share, for_runs = self.records.replica.share, self._kept_for_runs(limit.meter)
        ample_need = most_spent(limit.meter, scope, demand, ample(demand))
        if counters.runs:
            first = kept_from_first_call(self.records, counters, scope, limit.meter, demand, now)
            for_runs = max(for_runs, first)
        if used + for_runs + ample_need * share <= allowed + ROUNDING:
            return None
        need = most_spent(limit.meter, scope, demand, least(demand))
        unsettled = counters.reserved(name, now)
        over = used + (need - unsettled) * share - allowed
        if over > ROUNDING and scope.id.kind == "run":  # it never resets
            reason = f"too little is left of its `per_run` limit of {limit}"
            return Denial("cap", scope, reason, math.inf, math.inf, "evicted", True)
        if need > allowed:
            return self._never(limit, need)
        if over > ROUNDING:
            kept = over <= limit.amount - allowed
            account = scope.id.key_id.partition(DECLARED)[2] if scope.id.is_accounts else ""
            whose = f"{scope.label} (account {account})" if account else scope.label
            reason = f"{whose} has too little left of its limit of {limit}"
            reason += f": the last {scope.headroom:.0%} is kept from low priority" if kept else ""
            # A replica that is cut off may be short only of its own share, so it asks again soon.
            wait = max((counters.ledgers.get(name) or Ledger()).frees(over, now) - now, 1.0)
            return self._timed("headroom" if kept else "cap", reason, wait)
        if over + for_runs > ROUNDING:
            return self._reserved(for_runs, f"its limit of {limit}")
        if unsettled > ROUNDING:  # when those calls settle, there may be room for a longer answer
            return Denial("busy", scope, f"calls under way have reserved the rest of {limit}", math.inf)
        return None  # the call goes alone, and `Admit` lowers its output cap
