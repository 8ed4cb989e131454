"""Each incident is announced once, and nothing else is."""

import math
from collections import Counter
from collections.abc import Iterator

from bench.simulate.play import HELD_FAULTS, Run
from bench.simulate.promises.facts import (
    is_incident,
    opening_notices,
)
from bench.simulate.provider import (
    PROBE,
    Seen,
    SimulatedProvider,
)
from bench.simulate.world import DAY, MODELS, Trouble
from proxy.gateway.flex import LONGEST_QUEUE

NOTICE_LAG = 3700.0  # a hung call is known to have failed only at its timeout
FLAPPING = 7200.0  # a target that fails again within this time is still in the same incident


def _longest_failing_run(attempts: list[Seen]) -> int:
    longest, runs = 0, Counter[tuple[str, int]]()
    for seen in attempts:
        if seen.call == PROBE and seen.answered:
            continue
        runs[seen.model, seen.key] = 0 if seen.answered else runs[seen.model, seen.key] + 1
        longest = max(longest, runs[seen.model, seen.key])
    return longest


def _unlucky_run(attempts: list[Seen]) -> int:
    """Returns how many random failures in a row justify a notice."""
    faults = {seen.trouble.fault for seen in attempts if seen.trouble}
    return 2 if faults & set(HELD_FAULTS) else 3 if faults & {"hang", "slow-reset"} else 4


def _had_run_of_bad_luck(attempts: list[Seen]) -> bool:
    random = [seen for seen in attempts if not (seen.trouble and seen.trouble.by_prompt)]
    return _longest_failing_run(random) >= _unlucky_run(random)


def no_false_or_repeated_notice(run: Run) -> Iterator[str]:
    for provider in run.providers:
        told = Counter[tuple[str, int]]()
        names_long_waits = provider.spec.retry_after and DAY in (q.period for q in provider.spec.quotas)
        for notice in opening_notices(run, provider):
            if provider.spec.flex_queue > LONGEST_QUEUE and "at the flex tier" in notice["text"]:
                continue  # those calls do time out
            recent = [seen for seen in provider.seen if 0 <= notice["at"] - seen.time <= NOTICE_LAG]
            causes = [seen.trouble for seen in recent if seen.trouble and is_incident(seen.trouble)]
            if causes:
                since = [seen for seen in recent if seen.time >= (causes[-1].end or 0) and not seen.limited]
                if _had_run_of_bad_luck(since):
                    continue  # random failures after the incident made this one a new notice
                subject = notice["text"].partition(":")[0].partition(" until ")[0]
                # It is news when an outage that was seen at one tier turns out to cover the model.
                subject += " at the flex tier" if "at the flex tier" in notice["text"] else ""
                told[subject, id(causes[-1])] += 1
            elif not (_had_run_of_bad_luck(recent) or (names_long_waits and any(s.limited for s in recent))):
                yield f"a notice at {notice['at']:.0f} s had no cause: {notice['text']}"
        releases = sum(action.kind == "release" for action in run.world.actions)
        for (subject, _), times in told.items():
            if times > 1 + releases:
                yield f"one incident was told {times} times: {subject}"


def every_incident_told(run: Run) -> Iterator[str]:
    stayed = {outcome.call for outcome in run.proxied if not outcome.callers.leave_after}
    for provider in run.providers:
        times = [notice["at"] for notice in opening_notices(run, provider)]
        for trouble in filter(is_incident, provider.spec.troubles):
            met = max(
                sum(
                    seen.trouble is trouble and seen.model == model and seen.call in stayed
                    for seen in provider.seen
                )
                for model in MODELS
            )
            start, end = trouble.start, trouble.end or 0
            # A hung call that its caller gives up on is not known to have failed.
            lasting = (
                end - start >= 20 and trouble.fault != "hang" and not _ends_soon_after_met(provider, trouble)
            )
            if met >= 20 and lasting and not any(start - FLAPPING <= at <= end + NOTICE_LAG for at in times):
                yield f"nobody was told of {trouble.fault} at {provider.name}, which {met} attempts met"


def _ends_soon_after_met(provider: SimulatedProvider, trouble: Trouble) -> bool:
    first = next((seen.time for seen in provider.seen if seen.trouble is trouble), math.inf)
    return (trouble.end or 0) - first < 10 + 2 * provider.spec.latency
