"""The arrangement that every timing shares: contenders on one core, and everything else on another."""

import os
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import aiohttp

from bench.rig.gateways import STARTERS
from bench.rig.generator import new_session
from bench.rig.plan import Gateway, Plan, Site
from bench.rig.process import accepts, free_port, python_module, spawn
from bench.speed.works import plan


@dataclass(frozen=True)
class Settings:
    rounds: int
    seconds: float  # of each round
    connections: int
    seed: int
    peers: Path | None


@dataclass(frozen=True)
class Stage:
    settings: Settings
    folder: Path
    cores: list[int]  # for contenders; empty where processes cannot be pinned
    plan: Plan
    session: aiohttp.ClientSession

    def site(self, name: str, index: int = 0) -> Site:
        core = self.cores[index % len(self.cores)] if self.cores else None
        return Site(self.folder, name, core, self.settings.peers)

    def start(self, contender: str) -> AbstractAsyncContextManager[Gateway]:
        return STARTERS[contender](self.plan, self.site(contender))


@asynccontextmanager
async def set_stage(settings: Settings, folder: Path) -> AsyncIterator[Stage]:
    allowed = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    if len(allowed) > 1:
        os.sched_setaffinity(0, allowed[:1])  # the upstream and Redis inherit it
    port = free_port()
    command = python_module("bench.speed.upstream", port)
    try:
        async with spawn(command, folder / "upstream.log") as upstream, new_session() as session:
            await upstream.until(lambda: accepts(port))
            yield Stage(settings, folder, allowed[:0:-1], plan(f"http://127.0.0.1:{port}/v1"), session)
    finally:
        if allowed:
            os.sched_setaffinity(0, allowed)
