"""One key set's queue. It asks the store to admit its first calls, and returns what the store says."""

import asyncio
import math
import secrets
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice

from proxy.core.accounts import as_known
from proxy.core.admit import Admit, AdmitInTurn, Permit, Withdraw, leaves_claim
from proxy.core.demand import Demand
from proxy.core.denials import QUEUEING, Denial
from proxy.core.queue import FairQueue
from proxy.core.scopes import LimitScope
from proxy.core.state import state_of
from proxy.gateway.call import Candidate
from proxy.gateway.clock import monotonic
from proxy.gateway.registry import KeySet
from proxy.gateway.waiter import Waiter
from proxy.store.base import Store

SHORTEST_SLEEP = 0.001
MOST_OVERTAKERS = 16  # that are tried at a time, so that a long queue costs no more than a short one
TOKENS_PER_REQUEST = 1000  # jobs share by cost, and even a tiny request has one


def cost_of(demand: Demand) -> float:
    return TOKENS_PER_REQUEST + demand.input - demand.cached + demand.output


class AdmissionQueue:
    def __init__(self, key_set: KeySet, store: Store) -> None:
        self.key_set = key_set
        self.waiters: FairQueue[Waiter] = FairQueue()
        self.claimant = secrets.token_hex(6)
        self._store = store
        self._woken = asyncio.Event()
        self._watched = {scope.name for key in key_set.keys for scope in key.scopes}
        self._claims: set[str] = set()  # the scopes at which this queue has a claim
        self._renewed: set[str] = set()  # those of them that it has claimed again since it last slept
        self._opens_at = 0.0  # see `has_new_delay`
        self._batch = 1  # how many calls to ask for at once; it doubles while all are admitted
        self._asked_for: Waiter | None = None
        self._cached: dict[Waiter, None] = {}  # the waiters whose prompts are mostly cached, oldest first
        store.watch(self._watched, self._woken.set)

    def add(self, waiter: Waiter, candidate: Candidate) -> None:
        call, verdict = waiter.call, candidate.verdict
        # A call that was told to wait keeps its turn once. After a bare 429 the others go first, because
        # the fault may be its prompt's.
        told_to_wait = verdict is not None and verdict.kind == "throttled" and bool(verdict.wait)
        first = told_to_wait and candidate.tries.attempts == 1
        self.waiters.add(waiter, call.flow, bound=len(call.candidates) == 1, first=first)
        if waiter.run_age is not None:
            self.waiters.order_by_run(waiter, waiter.run_age, waiter.yields_until)
        self._watch(call.caller_scopes)
        if candidate.cache and candidate.cache.is_mostly_cached(self.key_set.headers):
            self._cached[waiter] = None
            self._woken.set()
        elif self.waiters.head(monotonic()) is not self._asked_for:
            self._woken.set()

    def _watch(self, scopes: Iterable[LimitScope]) -> None:
        if names := {scope.name for scope in scopes} - self._watched:
            self._watched |= names
            self._store.watch(names, self._woken.set)

    def remove(self, waiter: Waiter, served: float = 0.0) -> None:
        self.waiters.remove(waiter, served)
        self._cached.pop(waiter, None)
        if waiter is self._asked_for or self._asked_for is None:
            self._woken.set()

    def next_head(self) -> Waiter | None:
        self._asked_for = self.waiters.head(monotonic())
        return self._asked_for

    async def admit(self, head: Waiter) -> list[tuple[Waiter, Candidate, Permit]] | Denial:
        """Returns permits for the head and perhaps the calls after it, or else the head's denial."""
        store, key_set = self._store, self.key_set
        batch = [head]
        if self._batch > 1 and not self.waiters.has_runs:
            batch = list(islice(self.waiters.in_turn(self._cost), self._batch))
        asked = [(waiter, waiter.queued[key_set]) for waiter in batch]
        admits = []
        for index, (waiter, candidate) in enumerate(asked):
            query = waiter.call.query(candidate, waiter.since)
            query.behind = len(self.waiters) - 1 - index
            admits.append(Admit(candidate.keys_in_order(store, query), waiter.call.caller_scopes, query))
        admits[0].query.claimant, admits[0].claimed = self.claimant, frozenset(self._renewed)
        results = await store.apply(AdmitInTurn(admits))
        self._batch = 1 if isinstance(results[-1], Denial) else min(2 * len(batch), store.max_admit_batch)
        if isinstance(denial := results[0], Denial):
            if key_set.keys[0].sharing:  # replies may have shown since that its keys share other scopes
                self._watch(scope for key in key_set.keys for scope in as_known(store.view, key).scopes)
            if leaves_claim(denial):
                self._claims.add(denial.scope.name)
                self._renewed.add(denial.scope.name)
            return denial
        answered = zip(asked, results, strict=False)
        return [(*pair, result) for pair, result in answered if isinstance(result, Permit)]

    def park(self, waiter: Waiter, denial: Denial) -> None:
        """Lets other calls pass one that waits for its job's or client's limit, or for reserved quota."""
        if denial.cause == "reserved":
            # The runs that have reserved it may be of the same job, and must not be parked with it.
            caller, scope = waiter.call.caller, denial.scope.name
            own = state_of(self._store.view, scope).counters.runs.get(caller.run_key)
            run = caller.run_key if own and not own.is_guess else None
            self.waiters.move(waiter, (caller.rank, ("reserved", scope, run)))
        self.waiters.park(waiter)

    def overtakers(self, head: Waiter) -> list[Waiter]:
        """The cached calls that may go while the head waits for tokens, or for the key that has its cache."""
        if head in self._cached and len(self.key_set.keys) == 1:
            return []
        rank, oldest = head.call.caller.rank, islice(self._cached, MOST_OVERTAKERS)
        return [waiter for waiter in oldest if waiter is not head and waiter.call.caller.rank <= rank]

    async def admit_out_of_turn(self, waiter: Waiter) -> Permit | Denial:
        call, candidate = waiter.call, waiter.queued[self.key_set]
        query = call.query(candidate, waiter.since)
        query.claimant = self.claimant  # so that the head's claim does not hold it back
        keys, claimed = candidate.keys_in_order(self._store, query), frozenset(self._watched | self._claims)
        return await self._store.apply(Admit(keys, call.caller_scopes, query, claimed))

    def _cost(self, waiter: Waiter) -> float:
        return cost_of(waiter.call.demand(waiter.queued[self.key_set]))

    def has_new_delay(self, denial: Denial) -> bool:
        """Whether the denial closes the target for longer than any denial that was passed here before."""
        opens_at = monotonic() + denial.min_wait
        if denial.cause in QUEUEING or not denial.min_wait or opens_at < self._opens_at + SHORTEST_SLEEP:
            return False
        self._opens_at = opens_at
        return True

    async def sleep(self, wait: float) -> None:
        """Waits until the queue or one of its scopes changes, or for `wait` seconds at most."""
        self._withdraw(self._claims - self._renewed)
        if self.waiters and not self._woken.is_set():
            with suppress(TimeoutError):
                async with asyncio.timeout(max(wait, SHORTEST_SLEEP) if wait < math.inf else None):
                    await self._woken.wait()
        else:
            await asyncio.sleep(0)
        self._woken.clear()
        self._renewed = set()
        self.waiters.unpark()

    def close(self) -> None:
        self._store.unwatch(self._watched, self._woken.set)
        self._withdraw(set(self._claims))

    def _withdraw(self, scopes: set[str]) -> None:
        self._claims -= scopes
        for scope in scopes:
            self._store.post(Withdraw(scope, self.claimant))
