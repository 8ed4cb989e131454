"""The bill keeps to its caps, is counted rightly, and is no higher than it need be."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from bench.simulate.play import Run
from bench.simulate.promises.facts import (
    WARM_WAIT,
    is_healthy,
    is_unrestricted,
    job_of,
)
from bench.simulate.provider import (
    PRIORITY_FACTOR,
    PROBE,
    SEARCH_USD,
    USD_PER_MILLION,
    Seen,
)
from bench.simulate.sdk import Outcome
from bench.simulate.world import DAY, Action


def bill_within_caps(run: Run) -> Iterator[str]:
    for provider in run.providers:
        # After a clock step the proxy's days differ from the provider's. The cap may hold by either.
        most = min(_dearest_day(provider.seen, []), _dearest_day(provider.seen, run.world.actions))
        if most > (provider.spec.usd_cap or math.inf) + 1e-9:
            yield f"{provider.name} billed ${most:.4f} in a day, under a cap of ${provider.spec.usd_cap}"
    attempts = [seen for provider in run.providers for seen in provider.seen]
    counted, billed = sum(report.usd for report in run.reports), sum(seen.usd for seen in attempts)
    all_known = not any(report.estimated for report in run.reports)
    # With no cap, nothing waits for the usage of a call whose caller has left.
    capped = all(provider.spec.usd_cap for provider in run.providers)
    cut_short = not capped or any(action.kind == "restart" for action in run.world.actions)
    left_early = cut_short and any(report.outcome == "cancelled" for report in run.reports)
    if (counted < billed - 1e-9 and not left_early) or (all_known and counted > billed + 1e-9):
        yield f"${counted:.6f} was counted, and ${billed:.6f} billed"


def _dearest_day(attempts: list[Seen], actions: Sequence[Action]) -> float:
    days: defaultdict[float, float] = defaultdict(float)
    for seen in attempts:
        steps = [each.amount for each in actions if each.kind == "clock-step" and each.at <= seen.time]
        days[(seen.time + sum(steps)) // DAY] += seen.usd
    return max(days.values(), default=0.0)


def refused_only_when_spent(run: Run) -> Iterator[str]:
    """A cap turns a call away only if what was counted leaves too little for its shortest answer."""
    counted = sum(report.usd for report in run.reports)
    for outcome in run.proxied:
        callers = outcome.callers
        words = callers.context + (callers.words + 30) * (callers.turns if callers.grows else 1)
        prompt = (5 if run.world.providers[0].vendor else 4) * words + (
            22_000 if callers.work == "search" else 0
        )
        least = (
            prompt * USD_PER_MILLION["input"]
            + min(callers.max_tokens or 1024, 1024) * USD_PER_MILLION["output"]
        )
        is_priority = callers.work == "priority" or _may_default_to_priority(run, outcome)
        least = least / 1e6 * (PRIORITY_FACTOR if is_priority else 1) + SEARCH_USD
        cap = run.world.providers[0].usd_cap
        is_budgets = re.search(r"\ba has too little left of its limit of \S+ usd", outcome.error)
        if cap and is_budgets and counted + least < cap:
            yield f"{outcome.call} was refused with ${counted:.4f} counted, under a cap of ${cap}"


def _may_default_to_priority(run: Run, outcome: Outcome) -> bool:
    """An OpenAI project can default to it, so calls reserve its price until each key has answered."""
    first = run.providers[0]
    shown = {
        seen.key
        for seen in first.seen
        if seen.answered and not seen.flex and seen.model == outcome.callers.model and seen.time < outcome.end
    }
    return first.spec.vendor == "openai" and len(shown) < first.spec.keys


def cache_and_flex_save(run: Run) -> Iterator[str]:
    """With room to spare, the proxy gets the cache hits that the SDK alone gets, and uses flex."""
    world, first = run.world, run.world.providers[0]
    if not (first.vendor and is_healthy(world) and is_unrestricted(world)):
        return
    if any(job.concurrency or job.rpm for job in world.jobs) or any(c.leave_after for c in world.callers):
        return
    bill, reliable = run.providers[0].bill - sum(seen.usd for seen in _later(run)), first.cache_life >= 300
    same_api = all((c.work == "messages") == (first.vendor == "anthropic") for c in world.callers)
    if (
        reliable
        and same_api
        and not (first.flex_queue or world.balance)
        and bill > 1.1 * run.alone_bill + 1e-4
    ):
        yield f"the bill was ${bill:.4f}, and ${run.alone_bill:.4f} with the SDK alone"
    at_standard = {seen.call for seen in run.providers[0].seen if seen.answered and not seen.flex}
    for outcome in run.proxied if first.vendor == "openai" and not first.flex_full_until else ():
        callers = outcome.callers
        in_time = first.flex_queue + 2 * first.latency + WARM_WAIT < callers.timeout / 2
        wanted = job_of(world, callers).flex and not job_of(world, callers).scheduled
        if wanted and in_time and callers.work in ("chat", "messages") and outcome.call in at_standard:
            yield f"{outcome.call} paid the standard price, though flex had room"


def _later(run: Run) -> Iterator[Seen]:
    """Yields the first provider's attempts that have no counterpart in the run with the SDK alone."""
    return (seen for seen in run.providers[0].seen if seen.call.startswith(("call-after", PROBE)))
