"""Several replicas that share one quota through Redis."""

import asyncio
import signal
from dataclasses import dataclass, replace

from bench.provider import Behaviour, Limit, Limiter, SimProvider
from bench.rig.plan import Gateway, Plan, Route, Upstream
from bench.rig.sdk import Ask
from bench.rig.tidegate import store_status
from bench.scenarios import herds
from bench.scenarios.ideal import ideal_ends
from bench.scenarios.model import Outcome, Result, at_most, exactly
from bench.scenarios.trial import OURS, ROUTE, Scenario, Trial, all_at_once
from bench.scenarios.walls import WallWithFallback

REPLICAS = 3
FREEZE_AT, THAW_AT, KILL_AT, LOAD_ENDS = 5, 35, 42, 50


@dataclass(frozen=True)
class Scarce:
    """Less quota than there are replicas to split it, beside a single proxy that gets the same work."""

    calls: int
    rpm: int | None = None
    concurrency: int | None = None

    async def play(self, trial: Trial) -> Result:
        limits = [Limit("requests", self.rpm)] if self.rpm else []
        latency = trial.chance.uniform(1.5, 2.5)
        behaviour = Behaviour(limits=limits, concurrency=self.concurrency, headers="none", latency=latency)
        shared, control = await trial.provider(behaviour), await trial.provider(behaviour)
        fleet = await trial.fleet(self._plan(shared), REPLICAS)
        single = await trial.gateway(self._plan(control), "-single")
        asks = [Ask()] * self.calls

        def herd(gateways: list[Gateway]) -> asyncio.Task[list[Outcome]]:
            endpoints = [gateways[index % len(gateways)].endpoints[ROUTE] for index in range(self.calls)]
            return asyncio.create_task(all_at_once(trial.call(each, Ask(), behaviour) for each in endpoints))

        await trial.begin(Ask())
        outcomes, alone = await asyncio.gather(herd(fleet), herd([single]))

        result = trial.result(outcomes, shared)
        result.ideal_ends = ideal_ends(
            herds.demands(outcomes, asks, behaviour), Limiter(limits, self.concurrency)
        )
        ends = (sorted(outcome.end for outcome in group) for group in (outcomes, alone))
        apart = max(abs(ours - theirs) for ours, theirs in zip(*ends, strict=True))
        result.checks = [
            result.all_delivered(),
            exactly("refused", result.refused, 0),
            at_most("furthest from one replica", apart, 1, " s"),
        ]
        return result

    def _plan(self, sim: SimProvider) -> Plan:
        declared = {"rpm": self.rpm, "concurrency": self.concurrency}
        limits = {name: amount for name, amount in declared.items() if amount}
        return Plan({ROUTE: Route((Upstream("sim", sim.url, limits=limits),))})


async def freeze(trial: Trial) -> Result:
    """One route is kept past its limit, to count refusals; another always has room, to time its calls."""
    rpm = trial.scaled(120)
    behaviour = Behaviour(headers="none", latency=trial.chance.uniform(0.3, 0.6))
    tight = await trial.provider(replace(behaviour, limits=[Limit("requests", rpm)]))
    roomy = await trial.provider(behaviour)
    routes = {
        "tight": Route((Upstream("tight", tight.url, limits={"rpm": rpm}),)),
        "roomy": Route((Upstream("roomy", roomy.url, limits={"rpm": 100 * rpm}),)),
    }
    fleet = await trial.fleet(Plan(routes), REPLICAS)
    alive, victim = list(fleet), trial.chance.choice(fleet)
    victims_calls: list[Outcome] = []

    async def caller(index: int, route: str, due: float) -> Outcome:
        await trial.sleep_until(due)
        gateway = alive[index % len(alive)]
        outcome = await trial.call(gateway.endpoints[route], Ask(), behaviour, label=route)
        if gateway is victim and outcome.end >= KILL_AT:
            victims_calls.append(outcome)
        return outcome

    async def mischief() -> int:
        assert trial.redis
        await trial.sleep_until(FREEZE_AT)
        trial.mark("Redis frozen")
        trial.redis.child.send(signal.SIGSTOP)
        await trial.sleep_until(THAW_AT - 1)
        degraded = sum(bool(store["degraded"]) for store in await asyncio.gather(*map(store_status, fleet)))
        await trial.sleep_until(THAW_AT)
        trial.mark("thawed")
        trial.redis.child.send(signal.SIGCONT)
        await trial.sleep_until(KILL_AT)
        trial.mark("replica killed")
        alive.remove(victim)
        await victim.process.kill()
        return degraded

    arrivals = [("tight", 0.0)] * rpm
    arrivals += [(route, trial.chance.uniform(0, LOAD_ENDS)) for route in routes for _ in range(rpm)]
    arrivals.sort(key=lambda arrival: arrival[1])
    await trial.begin(Ask())
    calls = (caller(index, route, due) for index, (route, due) in enumerate(arrivals))
    outcomes, degraded = await asyncio.gather(all_at_once(calls), mischief())

    result = trial.result(outcomes, tight, roomy)
    others = [outcome for outcome in outcomes if outcome not in victims_calls]
    added = max(outcome.wait for outcome in others if outcome.label == "roomy")
    result.checks = [
        exactly("others' calls lost", sum(outcome.ending != "whole" for outcome in others), 0),
        at_most("added to a call with room", added, 1, " s"),
        at_most("refused", 100 * result.refused / (2 * rpm), 3, "%"),
        exactly("replicas that said degraded", degraded, REPLICAS),
    ]
    return result


SPREAD = herds.Herd(refused=1, ratio=1.1, headers="none")
ONLY_PROXY = ("tidegate",)
SCENARIOS = {
    **{
        f"replicas-{count}": herds.scenario(
            f"a herd over {count} replicas; rpm declared; no headers", replace(SPREAD, replicas=count)
        )
        for count in (3, 10)
    },
    "replicas-3rpm": Scenario(
        "3 calls a minute over 3 replicas", Scarce(6, rpm=3).play, ONLY_PROXY, needs_redis=True
    ),
    "replicas-2slots": Scenario(
        "2 slots over 3 replicas", Scarce(12, concurrency=2).play, ONLY_PROXY, needs_redis=True
    ),
    "replicas-freeze": Scenario(
        "Redis frozen for 30 s, then a replica killed", freeze, ONLY_PROXY, needs_redis=True
    ),
    "replicas-wall": Scenario(
        "a weekly wall and a fallback, over 3 replicas",
        WallWithFallback(7, REPLICAS).play,
        OURS,
        needs_redis=True,
    ),
}
