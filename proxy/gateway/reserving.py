"""Asks the core to reserve a run's needs at one target."""

import asyncio

from msgspec.structs import replace

from proxy.config.model import Needs
from proxy.core.caps import LEAST_OUTPUT
from proxy.core.demand import Demand
from proxy.core.denials import AdmissionQuery, Denial
from proxy.core.records import Records
from proxy.core.reserve import Reserve
from proxy.core.runs import read_log
from proxy.core.state import state_of
from proxy.gateway.call import Call, Candidate
from proxy.store.base import Store


def needs_query(call: Call, candidate: Candidate, needs: Needs, now: float) -> AdmissionQuery:
    """Asks for a whole run's needs at once, or for one small call if it has none."""
    demand = Demand(
        max(1, needs.tokens),
        longest=0 if needs.tokens else LEAST_OUTPUT,  # no call goes with less
        price=candidate.target.standard_price(now),
        requests=max(1, needs.requests),
        rank=call.caller.rank,
        batch=True,
        free=candidate.target.free,
        run=call.caller.run_key,
        usd=needs.usd,
    )
    policy = call.registry.config.hold
    return AdmissionQuery(demand, policy, ignores_holds=not policy.enabled)


async def reserve(
    store: Store, call: Call, candidate: Candidate, needs: Needs, *, is_guess: bool = False
) -> Denial | None:
    query = needs_query(call, candidate, needs, store.now())
    query.is_guess = is_guess
    # No other run shares a run's own scope.
    scopes = tuple(scope for scope in call.caller_scopes if scope.id.kind != "run")
    keys = candidate.keys_in_order(store, query)
    return await store.apply(Reserve(call.caller.job_name or "", keys, scopes, query))


def has_reserved(records: Records, candidate: Candidate, run: str) -> bool:
    scopes = (scope for key in candidate.key_set.keys for scope in key.scopes)
    found = (state_of(records, scope.name).counters.runs.get(run) for scope in scopes)
    return any(reservation and not reservation.is_guess for reservation in found)


def begins_run(call: Call, records: Records) -> bool:
    """Whether the call starts a recognised run that has needs. Such a run has had no preflight."""
    job, run = call.caller.job, call.caller.run
    if not (job and run and job.needs) or call.is_free:
        return False
    entry = read_log(records, job.name).find(run)
    is_new = entry is not None and entry.recognised and not entry.delivered_at
    return is_new and not any(
        has_reserved(records, candidate, call.caller.run_key) for candidate in call.candidates
    )


async def reserve_for_call(store: Store, call: Call) -> bool:
    """Reserves the needs of the run that the call begins, and waits for room if other runs may leave some.

    Returns false if a long limit keeps it from every target.
    """
    assert call.caller.job is not None
    while True:
        candidates = [candidate for candidate in call.candidates if not candidate.closed]
        for candidate in candidates:
            denial = await reserve(store, call, candidate, call.caller.job.needs)
            if denial is None or denial.cause not in ("reserved", "cap", "headroom", "never"):
                call.candidates.sort(key=lambda other: not (other is candidate and denial is None))
                return True
            # It is the run that is too large. A 413 would make the agent shorten its prompt.
            candidate.denial = replace(denial, cause="needs") if denial.cause == "never" else denial
        waits = [each.denial.wait for each in candidates if each.denial and each.denial.cause == "reserved"]
        if not waits or min(waits) > call.time_to_wait(store.now()):
            return not candidates
        await asyncio.sleep(min(waits))
        call.report.waited += min(waits)
