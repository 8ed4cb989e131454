"""The loop that every call goes through: get a permit, make an attempt, then deliver or try again."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from proxy.config.model import Config
from proxy.core.events import CallReport
from proxy.core.retry import AttemptResult
from proxy.core.verdict import OK
from proxy.credentials.keyring import Keyring
from proxy.dialects.base import Request
from proxy.gateway.admission import Dispatcher
from proxy.gateway.attempt import Attempt
from proxy.gateway.background import BackgroundBilling
from proxy.gateway.balance import Balancer
from proxy.gateway.call import Call, new_report, size_name
from proxy.gateway.clock import monotonic
from proxy.gateway.context import Caller, Outlet, Rejected, Reply
from proxy.gateway.downstream import DownstreamWriter
from proxy.gateway.finish import break_off, note_delivery, refuse, reject
from proxy.gateway.plan import add_candidates, find_route
from proxy.gateway.probes import Prober, await_probes
from proxy.gateway.prompt_cache import PromptCaches
from proxy.gateway.registry import LONGEST_MODEL_NAME, TargetRegistry
from proxy.gateway.reserving import begins_run, reserve_for_call
from proxy.gateway.retries import prepare_retry
from proxy.gateway.tasks import cancel_all
from proxy.gateway.upstream import Upstream
from proxy.gateway.waiter import Grant
from proxy.gateway.warm_first import acquire_when_warm
from proxy.store.base import Store


class Gateway:
    def __init__(
        self, config: Config, store: Store, upstream: Upstream, sink: Callable[[CallReport], None]
    ) -> None:
        self.registry = TargetRegistry(config, Keyring(store))
        self.store = store
        self.upstream = upstream
        self.dispatcher = Dispatcher(store, self.registry)
        self.caches = PromptCaches()
        self._balancer = Balancer(store)
        self.prober = Prober(store, upstream, self.dispatcher, sink)
        self.background = BackgroundBilling(store, upstream, lambda: self.registry, sink)
        self.sink = sink
        store.post(self.registry.carry_counts(store.view))
        self.registry.keyring.follow(config)
        self.stopping = False
        self.calls_by_job: dict[str, int] = {}  # those under way
        self._unattended: set[asyncio.Task[AttemptResult]] = set()  # attempts that read on with no caller

    def reload(self, config: Config) -> None:
        self.registry = TargetRegistry(config, self.registry.keyring, self.registry)
        self.store.post(self.registry.carry_counts(self.store.view))
        self.registry.keyring.follow(config)
        if not self.stopping:
            self.dispatcher.switch_registry(self.registry)

    def stop(self) -> None:
        self.stopping = True
        self.dispatcher.switch_registry(None)

    async def close(self) -> None:
        """Ends the work that no caller is waiting for, so that it settles before the store closes."""
        await cancel_all(*self._unattended)
        await self.prober.close()
        await self.registry.keyring.close()

    async def serve(self, request: Request, caller: Caller, outlet: Outlet) -> Reply | None:
        """Returns the whole reply, or None if it was streamed through the outlet."""
        began, downstream = monotonic(), DownstreamWriter(outlet)
        report = new_report(request, caller)
        if job := caller.job_name:
            self.calls_by_job[job] = self.calls_by_job.get(job, 0) + 1
        if request.stream:
            downstream.keep_alive(caller)
        try:
            return await self._deliver(await self.plan(request, caller, report, began), downstream)
        except Rejected as error:
            return await reject(request, caller, report, downstream, error)
        except Exception:
            report.outcome, report.status = "broken" if downstream.answering else "rejected", 500
            raise
        finally:
            downstream.hush()
            if job and (others := self.calls_by_job.pop(job) - 1):
                self.calls_by_job[job] = others
            report.took = monotonic() - began
            self.sink(report)

    async def plan(self, request: Request, caller: Caller, report: CallReport, began: float) -> Call:
        named = request.state_ids + request.reasoning_ids
        if request.state_ids and request.generates:
            named += tuple(map(size_name, request.state_ids))
        issuers = await self.store.owners(named) if named else {}
        registry = self.registry
        issuers = issuers and {name: registry.owner_now(owner) for name, owner in issuers.items()}
        if request.model and len(request.model) <= LONGEST_MODEL_NAME:
            report.model = request.model  # so that a name which is not found can be looked up too
        route = find_route(registry, request, caller, issuers)
        call = Call(request, caller, report, began, registry, route, issuers=issuers)
        report.model, report.route = request.model, route.name
        assignments = await self._balancer.assign(route, request, caller) if route.balanced else {}
        await add_candidates(call, assignments, self.caches, self.store.view, self.store.now())
        return call

    async def _deliver(self, call: Call, downstream: DownstreamWriter) -> Reply | None:
        dispatcher, store = self.dispatcher, self.store
        if call.caller.run and begins_run(call, store.view) and not await reserve_for_call(store, call):
            return await refuse(call, downstream, dispatcher, store)
        while grant := await self._acquire(call) or await self._replan_and_acquire(call):
            attempt = Attempt(call, *grant, downstream, store, dispatcher.can_move)
            try:
                running = self._outlive_caller(attempt) if attempt.needs_usage else attempt.run(self.upstream)
                result = await running
            finally:
                if attempt.delivered:  # also if the caller hangs up on hearing the finish
                    note_delivery(attempt, store)
                if attempt.deferred_id:
                    self.background.note_deferral()
            assert result.verdict is not None
            if result.verdict is OK:
                if attempt.permit.reservations or attempt.candidate.largest_cap or call.is_free:
                    await self._record_for_caps(attempt)
                return attempt.reply
            if result.stage == "answering":
                return await break_off(call, downstream, result.verdict)
            goes_on = prepare_retry(attempt, result, store.now())
            self.prober.follow_up(attempt, result)
            if not goes_on or call.is_abandoned():
                break
        await await_probes(call)
        return await refuse(call, downstream, dispatcher, store)

    def _acquire(self, call: Call) -> Awaitable[Grant | None]:
        for candidate in call.candidates:
            if candidate.cache:
                return acquire_when_warm(call, self.dispatcher, self.store)
        return self.dispatcher.acquire(call)

    async def _outlive_caller(self, attempt: Attempt) -> AttemptResult:
        """Runs the attempt so that it can read on for its usage if the caller leaves."""
        running = asyncio.create_task(attempt.run(self.upstream))
        try:
            return await asyncio.shield(running)
        except asyncio.CancelledError:
            if attempt.reads_to_end() and not self.stopping:
                attempt.leave()
                self._unattended.add(running)
                running.add_done_callback(self._unattended.discard)
            else:
                asyncio.get_running_loop().call_soon(running.cancel)  # let it start, so that it settles
            await running
            raise

    async def _record_for_caps(self, attempt: Attempt) -> None:
        """Keeps what an answer has shown that the caps of later calls need."""
        candidate, progress = attempt.candidate, attempt.relay.progress if attempt.relay else None
        if candidate.largest_cap and candidate.cap_is_models:  # the target has accepted the lower cap
            candidate.target.memory.largest_cap = candidate.largest_cap
        if attempt.call.is_free and progress and progress.has_ended:
            await self.background.charge(progress.id, progress)
        elif candidate.is_capped:
            await attempt.remember_reply_size()

    async def _replan_and_acquire(self, call: Call) -> Grant | None:
        """Plans a call again if it got no permit because of a reload."""
        while not self.stopping:
            if call.registry is self.registry:
                return None
            call.registry = self.registry
            with suppress(Rejected):  # a call whose route has gone keeps to the old one
                call.adopt(await self.plan(call.request, call.caller, call.report, call.began))
            if grant := await self._acquire(call):
                return grant
        raise Rejected(503, "shutting_down", "the proxy is shutting down; try again")
