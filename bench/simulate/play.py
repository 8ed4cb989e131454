"""Runs a world twice: through the proxy, and with the SDK alone."""

import asyncio
import tempfile
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from bench.provider.prompt import Json
from bench.rig.clockwork import on_fake_clock
from bench.rig.runs import CoroutineHost
from bench.simulate import sdk
from bench.simulate.deployment import Deployment, provider_names
from bench.simulate.provider import SimulatedProvider, elapsed
from bench.simulate.sdk import Outcome, Send
from bench.simulate.world import DAY, Callers, Job, Trouble, World
from proxy.cli.runner import Runner
from proxy.core.events import CallReport
from proxy.gateway.flex import LONGEST_QUEUE
from proxy.gateway.upstream import Response

RECOVERY = 30.0  # how long traffic may take to get back to full speed
CHECK = 8.0  # how long traffic is checked after that
HELD_FAULTS = ("wall", "no-credit", "bad-key", "model-not-supported", "403")
HOLD_SLACK = 60.0


@dataclass
class Run:
    """Everything that was recorded when one world was played."""

    world: World
    alone: list[Outcome]
    proxied: list[Outcome]
    afterwards: list[Outcome]  # steady traffic through the proxy, once all trouble has ended
    providers: list[SimulatedProvider]
    notices: list[Json]
    reports: list[CallReport]
    errors: list[str]
    still_held: int
    alone_bill: float
    not_started: list[Callers]  # the runs that the proxy did not start


def play(world: World, redis_url: str | None = None) -> Run:
    alone, bill = on_fake_clock(_alone(world), world.seed)
    with tempfile.TemporaryDirectory() as folder:
        return on_fake_clock(_proxied(world, alone, bill, Path(folder), redis_url), world.seed)


def held_until(trouble: Trouble) -> float:
    """Returns the latest time at which, by the manual, the proxy tries a held target again."""
    if trouble.end is None or trouble.fault not in HELD_FAULTS:
        return trouble.end or 0.0
    # The gaps between trials double, so the last can be as long as the fault lasted.
    return trouble.end + HOLD_SLACK + 2 + (0 if trouble.fault == "wall" else trouble.end - trouble.start)


async def _alone(world: World) -> tuple[list[Outcome], float]:
    provider = SimulatedProvider("a", world.providers[0], world.seed)

    async def send(body: Json, callers: Callers, retries: int) -> Response:
        return await provider.send(0, sdk.api_of(callers), body)

    async def group(number: int, callers: Callers) -> list[Outcome]:
        return await _agents(send, str(number), callers)

    return await _call_all(world, group), provider.bill


async def _proxied(
    world: World, alone: list[Outcome], bill: float, folder: Path, redis_url: str | None
) -> Run:
    named = zip(provider_names(world), world.providers, strict=True)
    providers = {name: SimulatedProvider(name, spec, world.seed) for name, spec in named}
    proxy = Deployment(world, providers, folder, redis_url)

    not_started: list[Callers] = []

    async def group(number: int, callers: Callers) -> list[Outcome]:
        job = Job() if callers.job is None else world.jobs[callers.job]
        if job.scheduled:
            await proxy.preflight(callers)
        if not (job.needs or job.per_run) or callers.trace is not None:
            return await _agents(proxy.send, str(number), callers)
        outcomes: list[Outcome] = []

        async def command() -> int:
            await _agents(proxy.send, str(number), callers, outcomes)
            return int(not all(outcome.delivered for outcome in outcomes))

        await Runner(CoroutineHost(partial(proxy.poll, callers), command)).run()
        if not outcomes:
            not_started.append(callers)
        return outcomes

    async def operate() -> None:
        for action in world.actions:
            await _sleep_until(action.at)
            await proxy.act(action)

    await proxy.start()
    try:
        proxied, _ = await asyncio.gather(_call_all(world, group), operate())
        await _sleep_until(_calm_from(world))
        afterwards = await _agents(proxy.send, "after", _steady_traffic(world))
        await asyncio.sleep(70)  # for probes to end, notices to go and background work to be charged
        if proxy.still_held():  # under a cap, a hung call outlives its caller until the timeout for a reply
            await asyncio.sleep(LONGEST_QUEUE * any(spec.usd_cap for spec in world.providers))
        held = proxy.still_held()
    finally:
        await proxy.close()
    records = (list(providers.values()), proxy.notices, proxy.reports, proxy.errors)
    return Run(world, alone, proxied, afterwards, *records, held, bill, not_started)


def _calm_from(world: World) -> float:
    """Returns the time from which nothing should hold traffic back."""
    ends = [action.at + action.amount for action in world.actions if action.kind == "hold"]
    for provider in world.providers:
        ends += [held_until(trouble) for trouble in provider.troubles]
        # A limit that stays needs a period to refill.
        short = [quota for quota in provider.quotas if quota.period < DAY]
        ends += [quota.end or elapsed() + quota.period for quota in short]
        # A wait that the provider has named is kept, even if the limit is lifted meanwhile.
        names_waits = provider.retry_after or provider.headers != "none"
        ends += [quota.end + quota.period for quota in short if quota.end and names_waits]
    # On Redis a hold counts again from when the clock was put back. A short step may only lengthen it.
    steps = [action.at if world.replicas else 20 for action in world.actions if action.kind == "clock-step"]
    return max(ends, default=0.0) + sum(steps)


def _steady_traffic(world: World) -> Callers:
    """Returns three calls a second, or under half of what the first provider's limits allow."""
    first, rate = world.providers[0], 3.0
    for quota in first.quotas:
        period = {"slots": 2 * first.latency + 8, "tokens": 100 * quota.period}.get(quota.unit, quota.period)
        rate = rate if quota.end else min(rate, 0.4 * quota.amount / period)
    return Callers(start=elapsed(), width=round(rate * (RECOVERY + CHECK)), gap=1 / rate, max_tokens=200)


async def _call_all(world: World, group: Callable[[int, Callers], Awaitable[list[Outcome]]]) -> list[Outcome]:
    async def on_time(number: int, callers: Callers) -> list[Outcome]:
        await _sleep_until(callers.start)
        return await group(number, callers)

    groups = await asyncio.gather(*(on_time(number, callers) for number, callers in enumerate(world.callers)))
    return [outcome for outcomes in groups for outcome in outcomes]


async def _agents(
    send: Send, group: str, callers: Callers, into: list[Outcome] | None = None
) -> list[Outcome]:
    """Runs one group of agents. Outcomes are added to `into` at once, so a stopped run keeps them."""
    outcomes = [] if into is None else into

    async def agent(number: int) -> None:
        await _sleep_until(callers.start + number * callers.gap)
        earlier: list[str] = []
        for turn in range(callers.turns):
            names = [f"call-{group}-{number}-{turn}-{branch}" for branch in range(callers.fan_out)]
            outcomes.extend(await asyncio.gather(*(sdk.call(send, name, callers, earlier) for name in names)))
            earlier.append(names[0])

    await asyncio.gather(*map(agent, range(callers.width)))
    return sorted(outcomes, key=lambda outcome: outcome.start)


async def _sleep_until(time: float) -> None:
    await asyncio.sleep(max(0.0, time - elapsed()))
