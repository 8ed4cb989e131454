"""Questions about a world or its run that several checks ask."""

from bench.provider.prompt import Json
from bench.simulate.play import HELD_FAULTS, Run
from bench.simulate.provider import (
    SimulatedProvider,
)
from bench.simulate.world import DAY, Action, Callers, Job, Trouble, World

WARM_WAIT = 15.0


def is_incident(trouble: Trouble) -> bool:
    return trouble.end is not None


def daily_limit(world: World) -> int | None:
    return next((quota.amount for quota in world.providers[0].quotas if quota.period == DAY), None)


def job_of(world: World, callers: Callers) -> Job:
    return Job() if callers.job is None else world.jobs[callers.job]


def job_holds(world: World, callers: Callers) -> list[Action]:
    return [action for action in world.actions if action.kind == "hold-job" and action.job == callers.job]


def is_unrestricted(world: World) -> bool:
    """Whether the first provider has no limit or incident, and the operator never stops traffic."""
    first = world.providers[0]
    stopped = any(action.kind in ("hold", "restart") for action in world.actions)
    return not (first.quotas or first.usd_cap or stopped or any(map(is_incident, first.troubles)))


def is_healthy(world: World) -> bool:
    return not world.providers[0].troubles and not world.actions


def opening_notices(run: Run, provider: SimulatedProvider) -> list[Json]:
    """Returns the notices that announced an incident at the provider."""
    return [
        notice
        for notice in run.notices
        if notice["event"] in ("held", "down")
        and notice["target"].partition("/")[0] == provider.name
        and not any(words in notice["text"] for words in ("by hand", "/day"))
    ]


def was_held_by_chance(run: Run) -> bool:
    """Whether a random account error hit both a call and its probe, which rightly starts a hold."""
    first = run.providers[0]
    relays = any(
        t.fault in HELD_FAULTS and not t.by_prompt and not is_incident(t) for t in first.spec.troubles
    )
    return relays and bool(opening_notices(run, first))
