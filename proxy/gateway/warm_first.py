"""When several calls share a long prompt that is not cached yet, one goes first and the others wait for it.

Sent together, each would pay to write the same cache entry, and each would use its quota in full.
"""

import asyncio

from proxy.core.admit import Permit
from proxy.core.events import Wait
from proxy.core.settle import Settle
from proxy.gateway.admission import Dispatcher
from proxy.gateway.call import Call, Candidate
from proxy.gateway.clock import monotonic
from proxy.gateway.prompt_cache import Write
from proxy.gateway.waiter import Grant
from proxy.store.base import Store

SIBLING_WAIT = 0.05  # seconds; calls that were started together arrive within this time
TAKE_OVER_WITHIN = 0.25  # seconds that others wait for a failed writer's successor to get its permit


async def acquire_when_warm(call: Call, dispatcher: Dispatcher, store: Store) -> Grant | None:
    """Gets a permit, but first waits for any other call that is caching the same prompt at that target."""
    candidate, permit, awaited = call.candidates[0], None, None
    while True:
        if not candidate.closed and (write := _write_to_await(call, candidate, permit, store.now())):
            if permit:  # the other call left while this one was queued
                store.post(Settle(permit, None, sent=False))
            permit, awaited = None, write
            await _wait_for(write, call, candidate, store.now())
        elif permit:
            if candidate.cache:
                candidate.cache.begin(permit.key.id, leads=not permit.trials)
            return candidate, permit
        elif grant := await _acquire(call, candidate, awaited, dispatcher):
            candidate, permit = grant
            try:
                await _look_for_siblings(call, candidate)
            except asyncio.CancelledError:
                store.post(Settle(permit, None, sent=False))
                raise
        else:
            return None


async def _acquire(
    call: Call, candidate: Candidate, awaited: Write | None, dispatcher: Dispatcher
) -> Grant | None:
    """Gets a permit. If the awaited write has failed, this call first becomes the one that others wait for.

    Otherwise all who waited would get permits, and all but one would have to give theirs back.
    """
    if not (awaited and awaited.failed and (cache := candidate.cache)):
        return await dispatcher.acquire(call)
    cache.start_write(awaited.owner)
    # Its own job's limit may hold it up, and that must not hold up the others.
    giving_up = asyncio.get_running_loop().call_later(TAKE_OVER_WITHIN, cache.end_write)
    try:
        return await dispatcher.acquire(call)
    finally:
        giving_up.cancel()
        cache.end_write()


def _write_to_await(call: Call, candidate: Candidate, permit: Permit | None, now: float) -> Write | None:
    """Returns the write that the call should wait for, before it asks for a permit or uses this one."""
    cache, longest = candidate.cache, call.warm_wait
    if cache is None or (permit and permit.trials) or _time_left(call, now) <= 0:
        return None
    write = cache.write_to_await(list(candidate.key_set.headers), longest)
    if write is None and permit and len(candidate.key_set.keys) > 1:  # its warm key may have had no room
        write = cache.write_to_await([permit.key.id], longest)
    return write


def _time_left(call: Call, now: float) -> float:
    return min(call.warm_wait - call.warm_waited, call.time_to_wait(now) / 2) - 0.001


async def _wait_for(write: Write, call: Call, candidate: Candidate, now: float) -> None:
    began = monotonic()
    try:
        longest = min(_time_left(call, now), write.began + call.warm_wait - began)
        await asyncio.wait([write.ended], timeout=longest + 0.001)
    finally:
        _count_wait(call, began, f"another call was caching its prompt at {candidate.target.label}")


async def _look_for_siblings(call: Call, candidate: Candidate) -> None:
    """Has a translation mark the prompt if other calls bring it too. For a lone call, a mark costs more."""
    cache = candidate.cache
    if cache is None or cache.kind != "translated":
        return
    is_first = cache.note_arrival()
    if is_first and not cache.is_shared and call.warm_wait and "tools" not in call.request.fields:
        began = monotonic()
        await asyncio.sleep(SIBLING_WAIT)
        _count_wait(call, began, "looking for other calls with the same prompt")
        cache.note_arrival()
    if cache.is_shared and candidate.exchange and not candidate.exchange.to.marks_cache:
        candidate.exchange = None


def _count_wait(call: Call, began: float, cause: str) -> None:
    took = monotonic() - began
    call.warm_waited += took
    call.own_wait += took  # it is no reason to fall back
    call.report.waited += took
    call.report.waits += (Wait(began - call.began, took, cause),)
