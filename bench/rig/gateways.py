"""Everything that a call can go through, by name."""

import json
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import replace

from bench.rig import peers, tidegate
from bench.rig.plan import Api, Endpoint, Gateway, Plan, Site
from bench.rig.process import accepts, free_port, python_module, spawn
from bench.rig.redis_server import redis_server

PEERS = ("tensorzero", "litellm")


@asynccontextmanager
async def direct(plan: Plan, site: Site) -> AsyncIterator[Gateway]:
    leaders = {name: route.targets[0] for name, route in plan.routes.items()}
    yield Gateway({name: Endpoint(target.url, target.model) for name, target in leaders.items()})


@asynccontextmanager
async def relay(plan: Plan, site: Site) -> AsyncIterator[Gateway]:
    port = free_port()
    routes = {name: (route.targets[0].url, route.targets[0].model) for name, route in plan.routes.items()}
    command = python_module("bench.rig.relay", port, json.dumps(routes))
    async with spawn(command, site.file(".log"), core=site.core) as child:
        ready_after = await child.until(lambda: accepts(port))
        root = f"http://127.0.0.1:{port}"
        yield Gateway({name: Endpoint(f"{root}/v1", name) for name in routes}, child, root, ready_after)


@asynccontextmanager
async def tidegate_on_redis(plan: Plan, site: Site) -> AsyncIterator[Gateway]:
    async with (
        redis_server(site.folder) as store,
        tidegate.start(replace(plan, redis=store.url), site) as gateway,
    ):
        yield gateway


STARTERS: dict[str, Callable[[Plan, Site], AbstractAsyncContextManager[Gateway]]] = {
    "direct": direct,
    "relay": relay,
    "tidegate": tidegate.start,
    "tidegate-redis": tidegate_on_redis,
    "tensorzero": peers.tensorzero,
    "litellm": peers.litellm,
}


def serves(name: str, api: Api) -> bool:
    return name != "tensorzero" or api in ("chat", "embeddings")
