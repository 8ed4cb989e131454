"""Says whether work can start now. It asks what admission would ask, and probes if the evidence is old."""

import asyncio
import math
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from proxy.config.model import Needs
from proxy.core.availability import Availability, availability
from proxy.core.breaker import LONGEST_NEEDED
from proxy.core.denials import RESERVED_RECHECK, trial_is_due
from proxy.core.events import BlockedScope
from proxy.core.observe import Heard
from proxy.core.reservations import in_force
from proxy.core.scopes import KeyScopes
from proxy.core.state import state_of
from proxy.core.verdict import Finding
from proxy.core.wire import Wire
from proxy.dialects.exchange import probe_request
from proxy.gateway.call import Call, Candidate, new_report
from proxy.gateway.clock import monotonic
from proxy.gateway.context import Caller
from proxy.gateway.loop import Gateway
from proxy.gateway.refusal import blocked_scopes, route_availability
from proxy.gateway.registry import KeySet
from proxy.gateway.reserving import needs_query, reserve
from proxy.gateway.sending import Sender
from proxy.gateway.tasks import cancel_all
from proxy.gateway.upstream import TransportError

FRESH_FOR = 60.0
PROBE_TIMEOUT = 2.0
TRIAL_TIMEOUT = 30.0  # a trial outlives the check that began it, or a slow model's hold would never end


class PreflightResult(Struct):
    availability: Availability
    target: str | None
    wait: float | None  # until it is worth asking again, if that is known
    lasting: bool = False  # no wait is likely to help: every target is evicted, or has a bad key or model
    blocked: tuple[BlockedScope, ...] = ()


class Preflight:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._store = gateway.store
        self._probes: dict[KeySet, asyncio.Task[None]] = {}

    async def check(
        self,
        model: str,
        caller: Caller,
        needs: Needs,
        *,
        starts_run: bool = False,
        usual: Needs | None = None,
    ) -> PreflightResult:
        """With `starts_run`, the needs are reserved for the caller's run at the target that is ready.

        A target then counts as ready if calls would only have to take their turn there. `usual` stands in for
        a job with no needs: it can delay the run while other runs are going, but nothing more.
        """
        request = probe_request(None, Wire(), model)
        # The job's calls may bring a key of their own, which preflight need not have.
        caller = replace(caller, credential=caller.credential or "none")
        await self._store.sync()
        call = await self._gateway.plan(request, caller, new_report(request, caller), monotonic())
        candidates = [candidate for candidate in call.candidates if not candidate.closed]
        for candidate in candidates:
            candidate.leave_flex()
            key = self._check_target(call, candidate, needs, starts_run)
            must_learn = starts_run and bool(needs) and self._may_have_unknown_limit(key)
            needs_probe = candidate.denial is None and self._needs_probe(candidate, key, must_learn)
            if needs_probe or candidate.key_set in self._probes:
                probe = self._probe_once(call, candidate.key_set, key, must_learn)
                await asyncio.wait([probe], timeout=PROBE_TIMEOUT)
                self._check_target(call, candidate, needs, starts_run)
            if candidate.denial is None and starts_run and needs:
                candidate.denial = await reserve(self._store, call, candidate, needs)
            if candidate.denial is None:
                delay = await self._delay_for(call, candidate, usual) if usual else None
                return delay or PreflightResult(Availability(), candidate.target.label, 0.0)

        now = self._store.now()
        found = route_availability(call.candidates, now)
        denials = [(candidate.denial, candidate.target.label) for candidate in candidates if candidate.denial]
        if all(denial.cause == "never" for denial, _ in denials) and denials:
            found.state = "evicted"
        waits = [
            min(denial.wait, PROBE_TIMEOUT) if denial.cause in ("busy", "trial") else denial.wait
            for denial, _ in denials
            if not denial.final
        ]
        if found.state == "evicted" and any(denial.cause == "trial" for denial, _ in denials):
            found.state, found.resets_at = "paused", now + PROBE_TIMEOUT
        wait = min(waits) if waits else found.resets_at and found.resets_at - now
        best = min(denials, key=lambda pair: (pair[0].final, pair[0].resets_at or math.inf), default=None)
        return PreflightResult(found, best[1] if best else None, wait, not waits, blocked_scopes(candidates))

    async def _delay_for(self, call: Call, candidate: Candidate, usual: Needs) -> PreflightResult | None:
        denial, view = await reserve(self._store, call, candidate, usual, is_guess=True), self._store.view
        if denial is None:
            return None
        runs = in_force(view, state_of(view, denial.scope.name).counters, self._store.now())
        if all(run == call.caller.run_key for run, _ in runs):
            return None
        label = denial.scope.label
        reason = f"runs like it take more than {label} has left, so it waits for other runs to end"
        return PreflightResult(Availability("paused", reason), candidate.target.label, RESERVED_RECHECK)

    def _check_target(self, call: Call, candidate: Candidate, needs: Needs, can_queue: bool) -> KeyScopes:
        """Notes the candidate's denial, if it has one, and returns the key that a call would use."""
        store, now = self._store, self._store.now()
        query = needs_query(call, candidate, needs, now)
        keys = candidate.keys_in_order(store, query)
        found = availability(store.view, keys, call.caller_scopes, query.demand, query.policy, now)
        candidate.denial = None if can_queue and found.is_queueing else found.denial
        assert found.key is not None
        return found.key

    def _needs_probe(self, candidate: Candidate, key: KeyScopes, must_learn: bool) -> bool:
        if candidate.key_set.uses_callers_key or candidate.target.provider.probe == "off":
            return False
        heard_at = state_of(self._store.view, key.model_scope.name).learning.heard_at
        return must_learn or self._trial_is_due(key) or self._store.now() - heard_at > FRESH_FOR

    def _may_have_unknown_limit(self, key: KeyScopes) -> bool:
        """Only a real reply shows a long limit. If one is declared, no call is spent on finding out."""
        is_known = state_of(self._store.view, key.model_scope.name).learning.known
        return not is_known and all(limit.meter == "usd" for scope in key.scopes for _, limit in scope.caps)

    def _trial_is_due(self, key: KeyScopes) -> bool:
        return trial_is_due(self._store.view, key.scopes, self._store.now())

    def _probe_once(
        self, call: Call, key_set: KeySet, key: KeyScopes, must_learn: bool
    ) -> asyncio.Task[None]:
        if key_set not in self._probes:
            self._probes[key_set] = asyncio.create_task(self._probe(call, key_set, key, must_learn))
            self._probes[key_set].add_done_callback(lambda _: self._probes.pop(key_set))
        return self._probes[key_set]

    async def _probe(self, asking: Call, key_set: KeySet, key: KeyScopes, must_learn: bool) -> None:
        trial = self._trial_is_due(key)
        with suppress(TimeoutError):
            async with asyncio.timeout(TRIAL_TIMEOUT if trial else PROBE_TIMEOUT):
                may_list = not (trial or must_learn) and key_set.target.provider.probe == "models"
                if may_list and await self._lists_models(asking, key_set, key):
                    await self._store.apply(Heard(key))
                    return
                # A failed listing proves nothing, and one failed probe opens no circuit.
                for _ in range(1 if trial else LONGEST_NEEDED):
                    result = await self._gateway.prober.send(asking, key_set, None, 0.0)
                    if result is None or result.finding is Finding.CONCLUSIVE:
                        return

    async def _lists_models(self, asking: Call, key_set: KeySet, key: KeyScopes) -> bool:
        sender = Sender(asking.registry.keyring, key_set, key.id)
        path = key_set.target.provider.preset.probe_path
        try:
            response = await sender.get(self._gateway.upstream, path, asking.route.timeouts.connect)
        except TransportError:
            return False
        response.close()
        return response.status < 500 and response.status not in (400, 401, 402, 403)

    async def close(self) -> None:
        await cancel_all(*self._probes.values())
