"""Builds the parts of one running proxy and connects them to each other."""

import asyncio
import hashlib
import logging
import math
import os
from collections.abc import Awaitable, Callable
from contextlib import suppress

from proxy.config.jobs import find_job
from proxy.config.model import Client, Config, RedisState
from proxy.core.events import CallReport
from proxy.core.limits import PRIORITY_RANK
from proxy.core.names import BoundedNames, TooManyNames
from proxy.core.notices import DropOrphans
from proxy.core.records import Sweep
from proxy.dialects.operations import OPERATIONS
from proxy.gateway.context import Caller, Rejected
from proxy.gateway.loop import Gateway
from proxy.gateway.preflight import Preflight
from proxy.gateway.tasks import cancel_all
from proxy.gateway.upstream import Upstream
from proxy.history.archive import Archive
from proxy.history.service import History, open_archive
from proxy.jobs.failures import FailureRecorder
from proxy.jobs.names import make_room
from proxy.jobs.tracker import JobTracker
from proxy.report import destinations
from proxy.report.alerts import Alerts
from proxy.report.failing_jobs import FailingJobs
from proxy.report.heartbeat import Heartbeat
from proxy.report.sender import NoticeSender, Send
from proxy.report.stats import Stats
from proxy.report.tracing import Tracing, is_requested
from proxy.store.base import Store
from proxy.store.embedded import EmbeddedStore
lazy from proxy.status.collector import StatusCollector
lazy from proxy.status.snapshot import StatusSnapshot
lazy from proxy.store.redis_backend import RedisBackend  # redis-py is slow to import
lazy from proxy.store.shared import SharedStore

log = logging.getLogger("tidegate")

MAX_NAME_LENGTH = 128
SWEEP_INTERVAL = 300.0
RESTART_AFTER = 5.0


async def open_store(state: str | RedisState) -> Store:
    """Opens the SQLite file or the Redis server that the `state` setting names."""
    if isinstance(state, str):
        return EmbeddedStore(state)
    store = SharedStore(RedisBackend(state.url, state.prefix))
    await store.open()
    return store


class Service:
    """One running proxy without its HTTP server: the gateway, the jobs, the reports and their store.

    Creating it starts the background tasks, so it needs a running event loop. `close` stops them.
    """

    def __init__(
        self,
        config: Config,
        store: Store,
        upstream: Upstream,
        log_call: Callable[[CallReport], None],
        send: Send = destinations.send,
        archive: Archive | None = None,
    ) -> None:
        self.store = store
        self.started = store.now()
        self.reload_error: str | None = None
        self.calls = self.body_bytes = 0
        self._unconfigured_jobs: BoundedNames[str] = BoundedNames()
        self._set_config(config)
        self._log_call = log_call
        self.gateway = Gateway(config, store, upstream, self.report)
        self.preflight = Preflight(self.gateway)
        self.alerts = Alerts(store)
        self.sender = NoticeSender(store, lambda: self.config, send)
        self.tracker = JobTracker(store, lambda: self.config)
        self._failures = FailureRecorder(store, lambda: self.config)
        self.stats = Stats(store.now, lambda: self.config)
        self.history = History(archive or open_archive(config.state), config.history, store.now)
        self.failing_jobs = FailingJobs(store, self.gateway.calls_by_job.__contains__)
        self._heartbeat = Heartbeat(lambda: self.config, self._trouble)
        traces = is_requested(os.environ)
        self._tracing = Tracing(lambda: self.config, store.now, OPERATIONS) if traces else None
        loops = (self.sender.run, self.tracker.run, self.gateway.background.run, self._heartbeat.run)
        self._tasks = [asyncio.create_task(_restart_on_error(work)) for work in (*loops, self._sweep)]

    def _set_config(self, config: Config) -> None:
        self.config = config
        self._clients = {_digest(client.key.secret): client for client in config.clients.values()}

    def client_with(self, key: str) -> Client | None:
        """Returns the client with this key. It compares hashes, so timing reveals nothing about a key."""
        return self._clients.get(_digest(key)) if self._clients else None

    def as_job(self, caller: Caller, name: str) -> None:
        """Applies the job's settings to the caller, and records that the job has shown up in its slot."""
        job, now = find_job(self.config, name), self.store.now()
        check_job_name(name)
        check_job_name(caller.run or "")
        if name not in self.config.jobs:
            self._count_unconfigured(name, is_stored=job is not None)
        if job:
            caller.job, caller.rank, caller.fallback = job, PRIORITY_RANK[job.priority], job.fallback
            slot = self.tracker.timetable.intended_slot(job, now)
            caller.max_wait, caller.slot_ends = job.max_wait, slot.end if slot else math.inf
            if slot:
                caller.slot = slot.start
                self.tracker.record_attendance(job, slot)
        caller.job_name = name
        if caller.run:
            caller.prefers = self.tracker.last_target(name, caller.run)

    def _count_unconfigured(self, name: str, *, is_stored: bool) -> None:
        """Counts a job that has no entry of its own against `bounds.names`."""
        limit = self.config.bounds.names
        with suppress(TooManyNames):
            if not is_stored or make_room(self.store, self.config, name):
                self._unconfigured_jobs.note(name, limit, self.store.now())
                return
        message = f"over {limit} jobs that the configuration does not name are in use (`bounds.names`)"
        raise Rejected(400, "too_many_names", message)

    def reload(self, config: Config) -> None:
        self._set_config(config)
        self.reload_error = None
        self.gateway.reload(config)
        self.history.settings = config.history
        self._heartbeat.reload()

    def _trouble(self) -> str | None:
        """Says why the proxy is not well, if it is not."""
        if self.gateway.stopping:
            return "the proxy is stopping"
        return "the store is failing" if self.store.health().degraded else None

    def report(self, report: CallReport) -> None:
        """Passes a finished call to the log, the counters, the history, the alerts and the job tracker."""
        self._log_call(report)
        self.stats.call(report)
        self.history.record(report)
        if self._tracing:
            self._tracing.record(report)
        self.alerts.record_call(report)
        if report.job:
            self.tracker.record_call(report)
            self.failing_jobs.record_call(report.job, report)
            self._failures.record_call(report.job, report)

    async def status(self, job: str | None = None) -> StatusSnapshot:
        self.tracker.flush()  # so that the jobs' counts include the latest calls
        self._failures.flush()
        collector = StatusCollector(self.gateway, self.tracker, self.stats, self.sender, self.history)
        return await collector.collect(self.started, self.reload_error, job)

    async def _sweep(self) -> None:
        """Periodically deletes the stored records that no longer hold anything useful."""
        store, spent = self.store, set[str]()
        while True:
            await asyncio.sleep(SWEEP_INTERVAL)
            now = store.now()
            # Delete only what two sweeps in a row find spent, or a jump of the clock could empty the store.
            before = spent
            spent = {name for name, record in store.view.current.items() if record.is_spent(now)}
            store.post(Sweep(list(before & spent)))
            store.post(DropOrphans())
            await self.history.sweep()

    async def close(self) -> None:
        await cancel_all(*self._tasks)
        await self.preflight.close()
        await self.gateway.close()
        await self.gateway.upstream.close()
        self._failures.flush()
        self.failing_jobs.close()
        await self.store.close()
        await self.history.close()
        if self._tracing:
            await self._tracing.close()


def check_job_name(name: str) -> None:
    if len(name) > MAX_NAME_LENGTH or not name.isprintable():
        message = f"a job's name must be printable, and at most {MAX_NAME_LENGTH} characters long"
        raise Rejected(400, "invalid_job", message)


async def _restart_on_error(work: Callable[[], Awaitable[None]]) -> None:
    """Runs a background task, and restarts it if it fails. Otherwise notices would stop unnoticed."""
    while True:
        try:
            return await work()
        except Exception:
            log.exception("a background task failed, and starts again")
            await asyncio.sleep(RESTART_AFTER)


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()
