"""Gets a call a permit for one of its targets, or finds that none can come in time.

The dispatcher owns every waiter: it puts it in queues, takes it out, and gives it its result, once.
Each queue has one task here, which admits its calls in turn.
"""

import asyncio
import math
from collections import Counter
from functools import partial

from proxy.core.admit import Admit, Permit
from proxy.core.denials import Backlog, Denial, best_key, worst_denial
from proxy.core.selection import Affinity, Prospect, choose
from proxy.core.settle import Settle
from proxy.gateway.call import Call, Candidate
from proxy.gateway.clock import monotonic
from proxy.gateway.flex import is_full
from proxy.gateway.queue import AdmissionQueue, cost_of
from proxy.gateway.registry import KeySet, TargetRegistry
from proxy.gateway.run_order import run_age
from proxy.gateway.waiter import Grant, Waiter
from proxy.store.base import Store

RECONSIDER_EVERY = 5.0  # seconds, while a call has targets that it is not queued for
OVERTIME = 1.0  # the seconds that a call past its deadline gets to reach a target that is ready
STEPS_BETWEEN_YIELDS = 64


class Dispatcher:
    def __init__(self, store: Store, registry: TargetRegistry) -> None:
        self._store = store
        self._registry: TargetRegistry | None = registry
        self._queues: dict[KeySet, AdmissionQueue] = {}
        self._tasks: dict[KeySet, asyncio.Task[None]] = {}
        self._waiters: dict[Waiter, None] = {}  # in order of arrival
        self._waiting_in_run: Counter[str] = Counter()

    async def acquire(self, call: Call) -> Grant | None:
        """Returns None if no permit can come in time, or if a reload has outdated the call's plan."""
        if call.registry is not self._registry:
            return None
        candidate = call.candidates[0]
        if not candidate.tries.attempts and candidate.key_set not in self._queues:  # nobody is ahead of it
            if checking := call.check_support(candidate):
                await checking
                return await self.acquire(call)  # others may have begun to queue meanwhile
            if not candidate.closed:
                query = call.query(candidate)
                admit = Admit(candidate.keys_in_order(self._store, query), call.caller_scopes, query)
                if isinstance(permit := await self._store.apply(admit, self._give_back), Permit):
                    candidate.stay_on_key(permit)
                    return candidate, permit
        return await self._wait(call) if call.registry is self._registry else None

    def _give_back(self, result: Permit | Denial) -> None:
        if isinstance(result, Permit):
            self._store.post(Settle(result, None, sent=False))

    async def _wait(self, call: Call) -> Grant | None:
        waiter = Waiter(call, self._store.now())
        self._waiters[waiter] = None
        if run := call.caller.run_key:
            waiter.run_age = run_age(call, self._store.view, self._waiting_in_run[run])
            self._waiting_in_run[run] += 1
        try:
            self._place(waiter)
            if grant := await waiter.result:
                grant[0].stay_on_key(grant[1])
            return grant
        except asyncio.CancelledError:
            result = waiter.result
            has_result = result.done() and not result.cancelled() and not result.exception()
            if has_result and (grant := result.result()):
                self._give_back(grant[1])
            raise
        finally:
            self._resolve(waiter, None)
            del self._waiters[waiter]
            if run:
                self._waiting_in_run[run] -= 1
                if not self._waiting_in_run[run]:
                    del self._waiting_in_run[run]
            waiter.waits.end()
            call.report.waited += monotonic() - waiter.began

    def _resolve(self, waiter: Waiter, result: Grant | BaseException | None) -> None:
        """Ends the wait. If it has ended already, as when the caller has left, a permit is given back."""
        for key_set in list(waiter.queued):
            self._dequeue(waiter, key_set)
        for pending in (waiter.timer, waiter.checking):
            if pending:
                pending.cancel()
        if waiter.result.done():
            if isinstance(result, tuple):
                self._give_back(result[1])
        elif isinstance(result, BaseException):
            waiter.result.set_exception(result)
        else:
            waiter.result.set_result(result)

    def _place(self, waiter: Waiter) -> None:
        """Puts the waiter in the queues that are now worth waiting in, keeping its place where it stays."""
        if waiter.result.done():
            return self._resolve(waiter, None)
        if waiter.checking:
            return None
        call, now = waiter.call, monotonic()
        time_left = waiter.deadline - now
        while True:
            candidates = [candidate for candidate in call.candidates if not candidate.closed]
            prospects = [self._choose_tier(waiter, candidate, now) for candidate in candidates]
            for candidate, prospect in zip(candidates, prospects, strict=True):
                candidate.denial = prospect.worst
            waiter.note_own_limit(any(prospect.own for prospect in prospects), now)
            patience = waiter.impatient_at - now
            chosen = [candidates[index] for index in choose(prospects, patience, time_left)]
            for candidate in chosen:
                if checking := call.check_support(candidate):
                    waiter.checking = checking
                    return checking.add_done_callback(partial(self._on_checked, waiter))
            if not any(candidate.closed for candidate in chosen):
                break
        if not chosen:
            return self._resolve(waiter, None)

        waiter.waits.note(chosen[0], chosen[0].denial)
        self._requeue(waiter, {each.key_set: each for each in chosen if each.not_before <= now})
        if all(candidate.denial for candidate in chosen):
            for candidate in candidates:
                candidate.exchange = None  # a second copy of the body is not worth keeping through a wait
        delays = [time_left if time_left > 0 else OVERTIME]
        for candidate in chosen:
            delays += [candidate.not_before - now, candidate.flex_until - now]
        if len(chosen) < len(candidates):
            delays += [patience, RECONSIDER_EVERY]
        if waiter.timer:
            waiter.timer.cancel()
        if (delay := min(delay for delay in delays if delay > 0)) < math.inf:
            waiter.timer = asyncio.get_running_loop().call_later(delay + 0.001, self._place, waiter)
        return None

    def _choose_tier(self, waiter: Waiter, candidate: Candidate, now: float) -> Prospect:
        """Moves the candidate to the standard tier if flex is full or out of time. Returns its prospect."""
        prospect = self.prospect(waiter.call, candidate, waiter)
        if now >= candidate.flex_until or (prospect.denial and is_full(candidate, prospect.denial)):
            if candidate.key_set in waiter.queued:
                self._dequeue(waiter, candidate.key_set)
            candidate.leave_flex()
            return self.prospect(waiter.call, candidate, waiter)
        return prospect

    def _on_checked(self, waiter: Waiter, checking: asyncio.Future[None]) -> None:
        waiter.checking = None
        if not waiter.result.done() and (error := checking.exception()):
            self._resolve(waiter, error)
        self._place(waiter)

    def _requeue(self, waiter: Waiter, wanted: dict[KeySet, Candidate]) -> None:
        for key_set in waiter.queued.keys() - wanted.keys():
            self._dequeue(waiter, key_set)
        for key_set, candidate in wanted.items():
            if key_set in waiter.queued:
                continue
            if key_set not in self._queues:
                queue = self._queues[key_set] = AdmissionQueue(key_set, self._store)
                self._tasks[key_set] = asyncio.create_task(self._serve(queue))
            waiter.queued[key_set] = candidate
            self._queues[key_set].add(waiter, candidate)

    def _dequeue(self, waiter: Waiter, key_set: KeySet, served: float = 0.0) -> None:
        del waiter.queued[key_set]
        self._queues[key_set].remove(waiter, served)

    async def _serve(self, queue: AdmissionQueue) -> None:
        """Admits the queue's calls until none is left."""
        try:
            while queue.waiters:
                await queue.sleep(await self._admit_while_possible(queue))
        except Exception as error:
            for waiter in queue.waiters:
                self._resolve(waiter, error)
        finally:
            queue.close()
            del self._queues[queue.key_set], self._tasks[queue.key_set]

    async def _admit_while_possible(self, queue: AdmissionQueue) -> float:
        """Returns how long it is until the queue is worth another look."""
        key_set, soonest, steps = queue.key_set, math.inf, 0
        while head := queue.next_head():
            steps += 1
            if steps % STEPS_BETWEEN_YIELDS == 0:
                await asyncio.sleep(0)
                continue
            outcome = await queue.admit(head)
            if not isinstance(outcome, Denial):
                for waiter, candidate, permit in outcome:
                    self._grant(waiter, key_set, candidate, permit)
                continue
            if key_set in head.queued and head.should_reconsider(outcome, monotonic()):
                self._place(head)
            if key_set not in head.queued:
                continue
            if key_set is next(iter(head.queued)):
                head.waits.note(head.queued[key_set], outcome)
            soonest = min(soonest, outcome.wait)
            if not outcome.scope.id.belongs_to_caller and outcome.cause != "reserved":
                if outcome.cause in ("rate", "shut"):
                    soonest = min(soonest, await self._admit_cached(queue, head))
                if queue.has_new_delay(outcome):
                    await self._reconsider_all(queue, outcome)
                break
            queue.park(head, outcome)
        return soonest

    async def _admit_cached(self, queue: AdmissionQueue, head: Waiter) -> float:
        """Admits cached calls while the head waits, and returns when to try the others again.

        They may use as many tokens as the head needs, so they at most double its wait.
        """
        soonest = math.inf
        for waiter in queue.overtakers(head):
            if head.overtaken_by >= head.call.request.input_tokens:
                break
            if (candidate := waiter.queued.get(queue.key_set)) is None:
                continue
            outcome = await queue.admit_out_of_turn(waiter)
            if isinstance(outcome, Denial):
                soonest = min(soonest, outcome.wait)
                continue
            head.overtaken_by += outcome.demand.input - (0 if outcome.reads_count else outcome.demand.cached)
            self._grant(waiter, queue.key_set, candidate, outcome)
        return soonest

    def _grant(self, waiter: Waiter, key_set: KeySet, candidate: Candidate, permit: Permit) -> None:
        if key_set in waiter.queued:
            self._dequeue(waiter, key_set, cost_of(permit.demand))
            self._resolve(waiter, (candidate, permit))
        else:  # while the store was asked, the call left or got a permit elsewhere
            self._give_back(permit)

    async def _reconsider_all(self, queue: AdmissionQueue, denial: Denial) -> None:
        """The target has a new delay. Calls behind the head may have less time, or another target."""
        now = monotonic()
        for index, waiter in enumerate(queue.waiters, 1):
            if queue.key_set in waiter.queued and waiter.should_reconsider(denial, now):
                self._place(waiter)
            if index % (8 * STEPS_BETWEEN_YIELDS) == 0:
                await asyncio.sleep(0)

    def prospect(self, call: Call, candidate: Candidate, waiter: Waiter | None = None) -> Prospect:
        """What the call would meet at this candidate now."""
        view, now, queue = self._store.view, self._store.now(), self._queues.get(candidate.key_set)
        query = call.query(candidate, waiter.since if waiter else math.inf)
        if queue:
            query.claimant = queue.claimant
            if not (waiter and candidate.key_set in waiter.queued):
                query.ahead = queue.waiters.ahead_of(call.flow)
        if own := worst_denial(view, call.caller_scopes, query, now):
            query.ahead = Backlog()  # that limit made the queue, so it says nothing about the target
        _, denial = best_key(view, candidate.keys_in_order(self._store, query), (), query, now)
        is_issuer = candidate.affinity is Affinity.ISSUER
        group = None if is_issuer else candidate.group
        return Prospect(denial, candidate.backoff, candidate.demoted, is_issuer, own, group)

    def can_move(self, call: Call, current: Candidate) -> bool:
        """Whether another target would take the call now, if its attempt at this one were abandoned."""
        if call.request.creates:
            return False
        for candidate in call.candidates:
            if candidate.target is current.target or candidate.closed:
                continue
            prospect = self.prospect(call, candidate)
            # The attempt under way holds a share of the job's own limits, which it would give back.
            has_room = prospect.ready and not (prospect.own and prospect.own.final)
            if has_room and call.check_support(candidate) is None and not candidate.closed:
                return True
        return False

    def switch_registry(self, registry: TargetRegistry | None) -> None:
        """From now on admits only the calls that this registry planned. Every waiter is sent back."""
        self._registry = registry
        for waiter in self._waiters:
            self._resolve(waiter, None)

    def depths(self) -> Counter[str]:
        """How many calls are queued for each target."""
        depths: Counter[str] = Counter()
        for key_set, queue in self._queues.items():
            depths[key_set.target.label] += len(queue.waiters)
        return depths

    def waiters(self) -> list[Waiter]:
        return list(self._waiters)
