"""One load run, and its report."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

import msgspec
import psutil
from rich.table import Table

from bench.results import MIB, added, figure, new_table, percentile
from bench.rig.bodies import conversation
from bench.rig.generator import Request, Tally, call_headers, drive, new_session
from bench.rig.plan import PATHS, Api, Endpoint
from bench.rig.process import cpu_seconds, resident_bytes

QUIET_CALLS, QUIET_SECONDS = 50, 2.0
GRACE = 2.0
SAMPLE_GAP = 0.2


@dataclass(frozen=True)
class Load:
    api: Api
    size: int
    stream: bool
    seconds: float
    connections: int
    rate: float
    job: str | None = None

    def request(self, endpoint: Endpoint) -> Request:
        body = conversation(self.api, self.size, stream=self.stream) | {"model": endpoint.model}
        headers = call_headers(endpoint.key) | ({"x-tidegate-job": self.job} if self.job else {})
        return Request(endpoint.url.rstrip("/") + PATHS[self.api], msgspec.json.encode(body), headers)


class Figures(msgspec.Struct):
    """Times are seconds, and memory is bytes."""

    delivered: int
    per_second: float
    failures: dict[str, int]
    unfinished: int
    latency_p50: float | None
    latency_p99: float | None
    queued_p50: float | None
    queued_p99: float | None
    added_p50: float | None = None
    added_p99: float | None = None
    cpu_per_call: float | None = None
    cpu_share: float | None = None
    memory_before: int | None = None
    memory_peak: int | None = None
    provider_refusals: int | None = None


async def measure(load: Load, request: Request, baseline: Request | None, pid: int | None) -> Figures:
    memory = [resident_bytes(pid)] if pid else []
    async with new_session() as session:

        async def quietly(target: Request) -> list[float]:
            await drive(session, target, seconds=QUIET_SECONDS, calls=1, grace=GRACE)
            tally = await drive(session, target, seconds=QUIET_SECONDS, calls=QUIET_CALLS, grace=GRACE)
            return [whole - queued for whole, queued in zip(tally.latencies, tally.queued, strict=True)]

        floor, through = (await quietly(baseline), await quietly(request)) if baseline else ([], [])
        cpu = cpu_seconds(pid) if pid else 0.0
        async with asyncio.TaskGroup() as group:
            watcher = group.create_task(_watch_memory(pid, memory))
            tally = await drive(
                session,
                request,
                seconds=load.seconds,
                connections=load.connections,
                rate=load.rate,
                grace=GRACE,
            )
            watcher.cancel()
        cpu = cpu_seconds(pid) - cpu if pid else 0.0

    figures = _figures(tally)
    figures.added_p50, figures.added_p99 = added(through, floor, 0.5), added(through, floor, 0.99)
    if pid:
        figures.cpu_per_call = cpu / tally.calls if tally.calls else None
        figures.cpu_share = cpu / tally.seconds
        figures.memory_before, figures.memory_peak = memory[0], max(memory)
    return figures


def _figures(tally: Tally) -> Figures:
    spreads = (
        percentile(values, share) for values in (tally.latencies, tally.queued) for share in (0.5, 0.99)
    )
    latency_p50, latency_p99, queued_p50, queued_p99 = spreads
    return Figures(
        tally.calls,
        tally.rate,
        dict(tally.failures),
        tally.unfinished,
        latency_p50,
        latency_p99,
        queued_p50,
        queued_p99,
    )


async def _watch_memory(pid: int | None, samples: list[int]) -> None:
    while pid:
        await asyncio.sleep(SAMPLE_GAP)
        samples.append(resident_bytes(pid))


def listener(url: str) -> int | None:
    """The process that listens at this URL, if this user may see it."""
    parts = urlsplit(url)
    port = parts.port or (443 if parts.scheme == "https" else 80)
    with suppress(psutil.Error):
        for connection in psutil.net_connections("tcp"):
            if connection.status == psutil.CONN_LISTEN and connection.laddr and connection.laddr.port == port:
                return connection.pid
    return None


def table(figures: Figures) -> Table:
    def spread(median: float | None, tail: float | None) -> str:
        return "" if median is None or tail is None else f"{median * 1e3:,.2f} ms, {tail * 1e3:,.2f} ms"

    rows = {
        "delivered": f"{figures.delivered:,}",
        "throughput": f"{figures.per_second:,.1f} calls/s",
        "failed": ", ".join(f"{count:,} with {cause}" for cause, count in figures.failures.items()) or "0",
        "still waiting at the end": f"{figures.unfinished:,}",
        "refused by providers": figure(figures.provider_refusals, ","),
        "latency under load, p50 and p99": spread(figures.latency_p50, figures.latency_p99),
        "of which queued": spread(figures.queued_p50, figures.queued_p99),
        "added to a lone call, p50 and p99": spread(figures.added_p50, figures.added_p99),
        "CPU a call": figure(figures.cpu_per_call, ",.0f", " µs", scale=1e6),
        "CPU, of one core": figure(figures.cpu_share, ".0%"),
        "memory before": figure(figures.memory_before, ".0f", " MiB", scale=1 / MIB),
        "memory at its peak": figure(figures.memory_peak, ".0f", " MiB", scale=1 / MIB),
    }
    report = new_table("Load", ("",), ("",))
    report.show_header = False
    for name, value in rows.items():
        if value:
            report.add_row(name, value)
    return report
