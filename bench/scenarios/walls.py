"""A quota that is gone for days, with the reset named only in the error's body."""

import asyncio
from dataclasses import dataclass

from bench.provider import Behaviour, Wall
from bench.rig.plan import Api, Plan, Route, Upstream, dialect_of
from bench.rig.sdk import Ask
from bench.scenarios.model import Result, at_most, exactly
from bench.scenarios.trial import OURS, ROUTE, Scenario, Trial

DAY = 86400
TICK = 0.25
NOTICE_TIME = 3.0  # left for a late or a second notice to arrive
RESET_TOLERANCE = 180  # a proxy adds slack, and some providers round to the minute
PATIENCE = 45.0


@dataclass(frozen=True)
class WallWithFallback:
    days: int
    replicas: int = 1
    crash: bool = False

    async def play(self, trial: Trial) -> Result:
        behaviour = Behaviour(latency=trial.chance.uniform(0.05, 0.15))
        walled, spare = await trial.provider(behaviour), await trial.provider(behaviour)
        sink = await trial.sink()
        route = Route((Upstream("walled", walled.url), Upstream("spare", spare.url)))
        plan = Plan({ROUTE: route}, notify=sink.url)
        fleet = await trial.fleet(plan, self.replicas)
        ticks = max(4, trial.scaled(18))
        crash_at = trial.chance.randrange(ticks // 3, 2 * ticks // 3) if self.crash else None

        await trial.begin(Ask())
        walled.fail(Wall(self.days * DAY))
        outcomes = []
        for tick in range(ticks):
            if tick == crash_at and (child := fleet[0].child):
                trial.mark("kill -9")
                await child.kill()
                fleet[0] = await trial.gateway(plan)
            endpoint = fleet[tick % self.replicas].endpoints[ROUTE]
            outcomes.append(await trial.call(endpoint, Ask(), behaviour, patience=PATIENCE))
            await asyncio.sleep(TICK)
        await asyncio.sleep(NOTICE_TIME)

        result = trial.result(outcomes, walled, spare)
        result.checks = [
            result.all_delivered(),
            exactly("calls at the wall", result.wasted, 1),
            exactly("notices", len(sink.notices), 1),
        ]
        return result


@dataclass(frozen=True)
class WallAlone:
    api: Api

    async def play(self, trial: Trial) -> Result:
        sim = await trial.provider(Behaviour())
        gateway = await trial.gateway(Plan({ROUTE: Route((Upstream("sim", sim.url, dialect_of(self.api)),))}))
        ask, wall = Ask(api=self.api), Wall(3 * DAY + trial.chance.uniform(0, 3600))
        await trial.begin(ask)
        sim.fail(wall)
        outcomes = []
        for _ in range(1 + trial.scaled(5)):
            outcomes.append(await trial.call(gateway.endpoints[ROUTE], ask, sim.behaviour, patience=PATIENCE))
            if outcomes[-1].ending == "hung":
                break
            await asyncio.sleep(TICK)

        result = trial.result(outcomes, sim)
        told = sum(
            abs((outcome.comes_back_in or 0) - wall.seconds) <= RESET_TOLERANCE for outcome in outcomes
        )
        result.checks = [
            at_most("free after", max(outcome.end - outcome.start for outcome in outcomes), 0.5, " s"),
            exactly("told the reset", told, len(outcomes)),
            exactly("calls at the wall", len(result.seen), 1),
        ]
        return result


SCENARIOS = {
    "wall-fallback": Scenario(
        "a three-day wall, a fallback and one kill -9", WallWithFallback(3, crash=True).play, OURS
    ),
    "wall-alone": Scenario("a three-day wall and no fallback; OpenAI's SDK", WallAlone("chat").play),
    "wall-alone-anthropic": Scenario(
        "a three-day wall and no fallback; Anthropic's SDK", WallAlone("messages").play, api="messages"
    ),
}
