"""A load generator: some connections, each sending one call after another for a bounded time."""

import asyncio
import io
import math
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

import aiohttp

from bench.rig.plan import KEY

LARGE_BODY = 2**20  # aiohttp wants a larger one as a file


def call_headers(key: str = KEY) -> dict[str, str]:
    return {
        "content-type": "application/json",
        "authorization": f"Bearer {key}",
        "anthropic-version": "2023-06-01",
    }


@dataclass(frozen=True)
class Request:
    url: str
    body: bytes | None = None  # None makes it a GET
    headers: Mapping[str, str] = field(default_factory=call_headers)


@dataclass
class Tally:
    seconds: float = 0.0
    latencies: list[float] = field(default_factory=list)  # of the calls that got a 200
    queued: list[float] = field(default_factory=list)  # how much of each Tidegate says it spent waiting
    failures: Counter[str] = field(default_factory=Counter)  # by status or kind of error
    unfinished: int = 0

    @property
    def calls(self) -> int:
        return len(self.latencies)

    @property
    def rate(self) -> float:
        return self.calls / self.seconds


def new_session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("accept-encoding",),
    )


async def send(session: aiohttp.ClientSession, request: Request) -> aiohttp.ClientResponse:
    body = request.body
    data = io.BytesIO(body) if body and len(body) > LARGE_BODY else body
    method = "GET" if body is None else "POST"
    return await session.request(
        method, request.url, data=data, headers=request.headers, allow_redirects=False
    )


async def drive(
    session: aiohttp.ClientSession,
    request: Request,
    *,
    seconds: float,
    connections: int = 1,
    rate: float = math.inf,
    calls: float = math.inf,
    grace: float = 60.0,
) -> Tally:
    """Start calls for `seconds`, then give those under way `grace` to end."""
    tally, began, started = Tally(), time.perf_counter(), 0

    async def connection() -> None:
        nonlocal started
        while started < calls and max(started / rate, time.perf_counter() - began) < seconds:
            wait = began + started / rate - time.perf_counter()
            started += 1
            if wait > 0:
                await asyncio.sleep(wait)
            await _call(session, request, tally)

    try:
        async with asyncio.timeout(seconds + grace), asyncio.TaskGroup() as group:
            for _ in range(connections):
                group.create_task(connection())
    except TimeoutError:
        tally.unfinished = started - tally.calls - tally.failures.total()
    tally.seconds = time.perf_counter() - began
    return tally


async def _call(session: aiohttp.ClientSession, request: Request, tally: Tally) -> None:
    began = time.perf_counter()
    try:
        async with await send(session, request) as reply:
            while await reply.content.readany():
                pass
    except aiohttp.ClientError as error:
        tally.failures[type(error).__name__] += 1
        return
    if reply.status == 200:
        tally.latencies.append(time.perf_counter() - began)
        tally.queued.append(float(reply.headers.get("x-tidegate-waited-ms", 0)) / 1000)
    else:
        tally.failures[str(reply.status)] += 1
