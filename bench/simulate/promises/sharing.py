"""Runs, accounts and balanced groups each get their share of quota."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator

from bench.simulate.play import Run
from bench.simulate.promises.facts import (
    daily_limit,
    is_healthy,
    is_unrestricted,
    job_holds,
    job_of,
    opening_notices,
)
from bench.simulate.sdk import api_of
from bench.simulate.world import DAY, MODELS

SHORT_HOLD = 100.0  # every caller waits for a hold of this length
HOLD_LAG = 1.0  # the time that a hold may take to reach every replica


def runs_finish(run: Run) -> Iterator[str]:
    """A run that starts gets the calls that it reserved, and one is skipped only if it does not fit."""
    world, limit = run.world, daily_limit(run.world)
    first = world.providers[0]
    if limit is None or first.troubles or first.usd_cap or first.quotas[1:]:
        return
    if any(action.kind in ("hold", "hold-job", "clock-step") for action in world.actions):
        return
    restarts = [action.at for action in world.actions if action.kind == "restart"]
    # A run that a runtime starts has no preflight, so it is skipped by a refusal of its first calls.
    started = {id(o.callers) for o in run.proxied if o.delivered or o.callers.trace is None}
    for outcome in run.proxied:
        is_due = job_of(world, outcome.callers).needs and id(outcome.callers) in started
        # A restart cuts calls off, and their retries may take a run past its needs.
        if is_due and not outcome.delivered and not restarts:
            yield f"{outcome.call} failed within its run's needs: {outcome.error[:200]}"
    provider = run.providers[0]
    today = Counter(provider.account_of(seen.key) for seen in provider.seen if seen.time < DAY)
    left = max(limit - today[provider.account_of(key)] for key in range(first.keys))
    refused = [c for c in world.callers if c.trace is not None and id(c) not in started]
    for callers in run.not_started + refused:
        if 0 < (needs := job_of(world, callers).needs or 0) <= left and not restarts:
            yield f"job{callers.job} needed {needs} calls and was not started, though {left} were left"


def guard_rails_hold(run: Run) -> Iterator[str]:
    """Each run gets its `per_run` and no more, and a job gets nothing while it is held."""
    world, first = run.world, run.world.providers[0]
    is_calm = is_unrestricted(world) and not first.troubles
    for number, callers in enumerate(world.callers):
        prefix, per_run = f"call-{number}-", job_of(world, callers).per_run
        attempts = [
            seen for provider in run.providers for seen in provider.seen if seen.call.startswith(prefix)
        ]
        answered, holds = sum(seen.answered for seen in attempts), job_holds(world, callers)
        if per_run and answered > per_run:
            yield f"a run of job{callers.job} got {answered} answers, with a `per_run` of {per_run}"
        is_stopped = any(hold.amount > SHORT_HOLD for hold in holds)
        if per_run and is_calm and not is_stopped and answered < min(per_run, callers.calls):
            yield f"a run of job{callers.job} got only {answered} answers, with a `per_run` of {per_run}"
        # A clock step moves the end of a hold.
        for hold in () if any(action.kind == "clock-step" for action in world.actions) else holds:
            for seen in attempts:
                if hold.at + HOLD_LAG < seen.time < hold.at + hold.amount:
                    yield f"{seen.call} was sent at {seen.time:.0f} s, while its job was held"


def accounts_count_once(run: Run) -> Iterator[str]:
    """A declared daily limit holds over all keys and models, and a spent quota gets one notice."""
    first, limit, actions = run.providers[0], daily_limit(run.world), run.world.actions
    if limit and not any(action.kind == "clock-step" for action in actions):
        counted = (s for s in first.seen if not (s.trouble or s.limited))  # a failed attempt uses no quota
        sent = Counter((s.time // DAY, first.account_of(s.key)) for s in counted)
        if (most := max(sent.values(), default=0)) > limit:
            yield f"an account was sent {most} calls in a day, under a limit of {limit}"
    has_one_wall = [trouble.fault for trouble in first.spec.troubles] == ["wall"] and not actions
    told = len(opening_notices(run, first))
    if first.spec.account == "declared" and has_one_wall and told > (1 if first.spec.pool else len(MODELS)):
        yield f"one account's wall was told {told} times"


def balanced_by_weight(run: Run) -> Iterator[str]:
    """No member is a fallback. While all have room, each gets its share, and no conversation moves."""
    world = run.world
    if not world.balance:
        return
    if any(report.fell_back for report in run.reports):
        yield "a call to a member of the group was counted as a fallback"
    if not (is_healthy(world) and is_unrestricted(world)) or world.providers[0].flex_full_until:
        return
    members: defaultdict[str, set[str | None]] = defaultdict(set)
    for outcome in run.proxied:
        callers = outcome.callers
        if outcome.delivered and callers.grows and callers.fan_out == 1 and api_of(callers) != "responses":
            members[outcome.call.rsplit("-", 2)[0]].add(outcome.target)
    yield from (f"{agent} moved between members" for agent, used in members.items() if len(used) > 1)
    first = [(outcome.target or "").startswith("a/") for outcome in run.afterwards]
    share = world.balance[0] / sum(world.balance)
    if abs(sum(first) - share * len(first)) > 5 * math.sqrt(len(first) * share * (1 - share)):
        yield f"the first member got {sum(first)} of {len(first)} conversations, with a share of {share:.0%}"
