"""Calls are delivered, whole and soon, at least as often as with the SDK alone."""

import math
from collections import Counter
from collections.abc import Iterator
from statistics import median
from typing import get_args

from bench.simulate.play import HELD_FAULTS, RECOVERY, Run, held_until
from bench.simulate.promises.facts import (
    WARM_WAIT,
    daily_limit,
    is_incident,
    is_unrestricted,
    job_holds,
    job_of,
    was_held_by_chance,
)
from bench.simulate.provider import (
    PROBE,
    SimulatedProvider,
)
from bench.simulate.replies import ODD
from bench.simulate.sdk import Outcome
from bench.simulate.world import Callers, Rejection, World

LONGEST_WAIT = 240.0
SLOW_START = 3.5  # the longest wait of a herd of 300 for a target that has not yet answered


def _overlaps(outcome: Outcome, start: float, end: float) -> bool:
    return outcome.start <= end and start <= outcome.end


def _reasons(outcome: Outcome, run: Run) -> str:
    """Returns why the call waited, fell back or was refused. An error in an open stream does not say."""
    reports = [report for report in run.reports if report.id in outcome.ids]
    causes = [wait.on for report in reports for wait in report.waits]
    causes += [scope.reason for report in reports for scope in report.blocked]
    return " ".join([outcome.error, *(report.reason or "" for report in reports), *causes])


def _is_forbidden(outcome: Outcome, run: Run) -> bool:
    """Whether a declared limit, a reservation, a hold or a restart explains the call's failure."""
    world, first, job = run.world, run.world.providers[0], outcome.callers.job
    if outcome.callers.work in ("background", "forgotten"):  # a retry could start a second one
        return True
    if outcome.callers.leave_after:  # slow start alone may take longer than such a caller waits
        return True
    if daily_limit(world) and "/day" in _reasons(outcome, run):  # `runs_finish` checks these
        return True
    # A call is refused at once if a limit leaves it no turn, even if the limit is then lifted.
    lifts = [quota.end for quota in first.quotas if quota.end]
    is_lifted = any(end - LONGEST_WAIT < outcome.end < end + 3 * first.latency for end in lifts)
    if is_lifted and "is at the provider's limit" in outcome.error:
        return True
    if outcome.callers.work == "flex" and outcome.start < first.flex_full_until:
        return True
    is_costly = (outcome.callers.max_tokens or math.inf) > 1000 or outcome.callers.work == "search"
    if first.usd_cap and (is_costly or "usd/day" in _reasons(outcome, run)):
        return True
    if job_of(world, outcome.callers).per_run or job_holds(world, outcome.callers):
        return True  # `guard_rails_hold` checks these
    if job is not None and (world.jobs[job].concurrency or f"job job{job}" in outcome.error):
        return True
    spans = [(t.start, held_until(t)) for t in first.troubles if t.end and t.fault in HELD_FAULTS]
    spans += [(a.at, a.at + a.amount + 1) for a in world.actions if a.kind in ("hold", "restart")]
    return any(_overlaps(outcome, *span) for span in spans)


def _was_only_unlucky(outcome: Outcome, run: Run) -> bool:
    """Whether the call had as many attempts as the SDK would make, and each fell within an incident.

    Any delay can move a call into an incident or out of one, so the two runs cannot be compared there.
    """
    attempts = [seen for seen in run.providers[0].seen if seen.call == outcome.call]
    met = [seen.trouble for seen in attempts if seen.trouble and is_incident(seen.trouble)]
    ends_the_call = ("cut", "hang", "retired")
    if any(outcome.start < t.start < outcome.end for t in run.world.providers[0].troubles):
        return True
    return any(t.fault in ends_the_call for t in met) or (bool(met) and len(attempts) >= 3)


def as_many_delivered(run: Run) -> Iterator[str]:
    if was_held_by_chance(run):
        return
    made = {outcome.call for outcome in run.proxied}  # a run that is not started makes no calls
    alone = {outcome.call for outcome in run.alone if outcome.delivered and outcome.call in made}
    delivered = sum(outcome.delivered for outcome in run.proxied)
    lost = [outcome for outcome in run.proxied if outcome.call in alone and not outcome.delivered]
    unexcused = [o for o in lost if not _is_forbidden(o, run) and not _was_only_unlucky(o, run)]
    if delivered + len(lost) - len(unexcused) < len(alone):
        example = f"{unexcused[0].call}, from {unexcused[0].start:.0f} s, got {unexcused[0].error[:300]}"
        yield f"{delivered} calls were delivered, and {len(alone)} by the SDK alone; {example}"


def _documented_wait(world: World, callers: Callers) -> float:
    """Returns how long the manual lets a call wait for a cache entry or for the flex tier."""
    first, wait = world.providers[0], 0.0
    if first.vendor and (callers.context or callers.grows):  # this covers the 50 ms of a translated call too
        may_hang = any(trouble.fault in ("hang", "slow-reset") for trouble in first.troubles)
        wait += WARM_WAIT if may_hang or first.flex_queue else min(WARM_WAIT, 3 * first.latency + 1)
    if job_of(world, callers).flex and first.vendor == "openai":
        wait += min(first.flex_queue + first.latency / 2, callers.timeout / 2) + first.latency
    if callers.work == "flex":  # its tier may be full, and a call can wait for that as for any limit
        wait += first.flex_full_until
    return wait


def about_as_soon(run: Run) -> Iterator[str]:
    world = run.world
    if not is_unrestricted(world) or was_held_by_chance(run):
        return
    alone = {outcome.call: outcome for outcome in run.alone if outcome.delivered}
    limited = [number for number, job in enumerate(world.jobs) if job.concurrency or job.rpm]
    limited += [action.job for action in world.actions if action.job is not None]
    waits = [
        outcome.took - alone[outcome.call].took - _documented_wait(world, outcome.callers)
        for outcome in run.proxied
        if outcome.delivered and outcome.call in alone and outcome.callers.job not in limited
        if not world.balance or (outcome.target or "a/").startswith("a/")  # another has its own latencies
    ]
    faults = {trouble.fault for trouble in world.providers[0].troubles}
    if faults <= set(ODD) and max(waits, default=0) > SLOW_START:
        yield f"a call waited {max(waits):.1f} s for a healthy target"
    # A provider that names a wait must be obeyed by every caller, which the SDK alone does not do.
    elif len(waits) >= 20 and "429-wait" not in faults and median(waits) > 2 * SLOW_START:
        yield f"the median call took {median(waits):.1f} s longer than with the SDK alone"


def fallback_only_when_needed(run: Run) -> Iterator[str]:
    if is_unrestricted(run.world) and not run.world.balance:
        troubled = {seen.call for seen in run.providers[0].seen if not seen.answered}
        if run.world.providers[0].flex_full_until:
            troubled |= {outcome.call for outcome in run.proxied if outcome.callers.work == "flex"}
        healthy = all(trouble.fault in ODD for trouble in run.world.providers[0].troubles)
        for provider in run.providers[1:] if healthy else ():
            for seen in provider.seen:
                if seen.call != PROBE and seen.call not in troubled:
                    yield f"{seen.call} went to the fallback, though the first target was healthy"


def fallback_rescues(run: Run) -> Iterator[str]:
    """A healthy fallback delivers a call that the first target rejects, unless the call is at fault."""
    spec = run.world.providers[-1]
    if len(run.providers) < 2 or spec.quotas or spec.usd_cap or spec.troubles:
        return
    movable = set(get_args(Rejection)) - {"filter-500"}
    last = {seen.call: seen.trouble for seen in run.providers[0].seen}
    for outcome in run.proxied:
        trouble = last.get(outcome.call)
        rejected = trouble is not None and trouble.fault in movable
        if rejected and not outcome.delivered and not _is_forbidden(outcome, run):
            yield f"{outcome.call} failed with a healthy fallback unused: {outcome.error[:200]}"


def answers_are_whole_and_bought_once(run: Run) -> Iterator[str]:
    for outcome in run.proxied + run.afterwards:
        if outcome.truncated:
            yield f"{outcome.call} got part of an answer, with no error"
    bought = Counter(seen.call for provider in run.providers for seen in provider.seen if seen.answered)
    restarted = any(action.kind == "restart" for action in run.world.actions)
    timed_out = {outcome.call for outcome in run.proxied if outcome.took > outcome.callers.timeout}
    for call, times in bought.items():
        if times > 1 and call != PROBE and not restarted and call not in timed_out:
            yield f"{call} was answered and billed {times} times"


def _primaries(run: Run) -> list[SimulatedProvider]:
    return run.providers[: len(run.world.balance) or 1]


def recovers(run: Run) -> Iterator[str]:
    first = run.world.providers[0]
    if first.usd_cap or not run.afterwards or was_held_by_chance(run):
        return
    if any(trouble.fault == "429-wait" and trouble.share > 0.1 for trouble in first.troubles):
        return  # the provider asks for a pause after every few calls
    late = [outcome for outcome in run.afterwards if outcome.start >= run.afterwards[0].start + RECOVERY]
    attempts = [seen for each in _primaries(run) for seen in each.seen if seen.call.startswith("call-after")]
    arrived = {seen.call: seen.time for seen in reversed(attempts)}
    waits = [arrived.get(outcome.call, math.inf) - outcome.start for outcome in late]
    # Random 429s that go on may still pause the target now and then.
    noisy = any(trouble.fault not in ODD and not is_incident(trouble) for trouble in first.troubles)
    wait = (min if noisy else max)(waits, default=0.0)
    if wait > (2 * SLOW_START if noisy else 2.0):
        yield f"{RECOVERY:.0f} s after the trouble, calls still waited {wait:.1f} s for the first target"


def nothing_held_or_spinning(run: Run) -> Iterator[str]:
    yield from run.errors
    if run.still_held:
        yield f"{run.still_held} slots, claims or places in a queue were still held"
