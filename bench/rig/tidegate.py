"""Tidegate as a real process."""

from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any

import aiohttp
import yaml

from bench.rig.plan import KEY, Endpoint, Gateway, Plan, Site, Upstream
from bench.rig.process import answers, free_port, python_module, spawn

Json = dict[str, Any]


def start(plan: Plan, site: Site) -> AbstractAsyncContextManager[Gateway]:
    return serve(configuration(plan, site), site)


@asynccontextmanager
async def serve(
    config: Json, site: Site, variables: Mapping[str, str] | None = None
) -> AsyncIterator[Gateway]:
    port, file = free_port(), site.file(".yaml")
    file.write_text(yaml.safe_dump(config | {"listen": f"127.0.0.1:{port}"}, sort_keys=False))
    root = f"http://127.0.0.1:{port}"
    command = python_module("proxy", "serve", "--config", file)
    async with spawn(command, site.file(".log"), core=site.core, variables=variables) as child:
        ready_after = await child.until(lambda: answers(f"{root}/healthz"))
        endpoints = {name: Endpoint(f"{root}/v1", name) for name in config.get("routes") or ()}
        yield Gateway(endpoints, child, root, ready_after)


def configuration(plan: Plan, site: Site) -> Json:
    config: Json = {
        "state": plan.redis or str(site.file(".db")),
        "providers": _providers(plan.upstreams),
        "routes": {
            name: {
                "targets": [f"{target.name}/{target.model}" for target in route.targets],
                "buffer": route.buffer,
            }
            for name, route in plan.routes.items()
        },
    }
    if plan.timeout:
        config["timeouts"] = dict.fromkeys(("first_token", "idle", "reply"), f"{plan.timeout:g}s")
    if plan.notify:
        config["notify"] = [plan.notify]
    return config


def _providers(upstreams: list[Upstream]) -> Json:
    providers: Json = {}
    for upstream in upstreams:
        provider = providers.setdefault(upstream.name, {"base_url": upstream.url, "keys": [KEY]})
        if upstream.preset:
            provider["preset"] = upstream.preset
        if upstream.limits:
            provider.setdefault("models", {})[upstream.model] = {"limits": dict(upstream.limits)}
    return providers


async def store_status(gateway: Gateway) -> Json:
    async with aiohttp.request("GET", f"{gateway.root}/status", timeout=aiohttp.ClientTimeout(10)) as reply:
        store: Json = (await reply.json())["store"]
        return store


async def until_acquainted(replicas: list[Gateway]) -> None:
    """Wait until every replica counts all the others."""
    for replica in replicas:

        async def sees_all(replica: Gateway = replica) -> bool:
            return bool((await store_status(replica))["replicas"] >= len(replicas))

        await replica.process.until(sees_all)
