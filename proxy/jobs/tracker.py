"""Records what each job does, and watches for missed slots and for runs that have died or hung."""

import asyncio
import math
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import islice, takewhile

from proxy.config.jobs import find_job
from proxy.config.model import Config, Job
from proxy.core import runs
from proxy.core.events import BlockedScope, CallReport, is_over_budget
from proxy.core.limits import calendar_end
from proxy.core.notices import AddSkippedSlot
from proxy.core.records import CLOCK_STEP
from proxy.core.runs import JobLog, LastCall, RecordCalls, Refusal, Spend, read_log
from proxy.core.schedule import Slot, slots_after
from proxy.jobs.failures import reason_of
from proxy.jobs.forecast import Forecaster
from proxy.jobs.looping import LoopSampler
from proxy.jobs.missed import AnnounceHung, CheckSlots, ExpireLease, WatchSchedule, is_hung
from proxy.jobs.recognised import (
    DropRunCounts,
    EndIdleRuns,
    KeepRunCounts,
    KeepRunGoing,
    RunIndex,
    ended_run_scopes,
    is_renewed,
)
from proxy.jobs.slots import Timetable
from proxy.jobs.status import JobStatus, job_status
from proxy.store.base import Store

CHECK_INTERVAL = 20.0
SLEEP_TOLERANCE = 3.0  # a check that is later than this means that the machine has slept
FLUSH_INTERVAL = 1.0
MIN_TIMEOUT = 300.0  # the least time before a slot counts as missed, or a run as hung
MAX_SLOTS_PER_CHECK = 2000
RECONNECT_GRACE = runs.LEASE / 3  # the time that a live run needs to reach a proxy that has come back


class JobTracker:
    """Keeps every job's stored record up to date.

    Each finished call goes to `record_call`. The background task `run` checks slots, leases and forecasts.
    """

    def __init__(self, store: Store, config: Callable[[], Config]) -> None:
        self.store = store
        self.config = config
        self.timetable = Timetable()
        self._awake_since = self._connected_since = self._last_seen_time = store.now()
        self.forecaster = Forecaster()
        self.loops = LoopSampler()
        self.run_index = RunIndex()
        self._attended: dict[str, float] = {}
        self._days: dict[str, tuple[float, float]] = {}
        self._batches: dict[tuple[str, str | None, float | None, float], RecordCalls] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._calling: Counter[tuple[str, str]] = Counter()  # calls under way, by job and recognised run

    def record_attendance(self, job: Job, slot: Slot) -> None:
        """Records that the job showed up in this slot, so that the slot is not reported as missed.

        This runs when a call or a preflight arrives, so it does not matter how long the call then takes.
        """
        if self._attended.get(job.name) != slot.start:
            self._attended[job.name] = slot.start
            self.store.post(runs.RecordAttendance(job.name, slot.start))

    def record_skip(self, job: str, slot: float | None, blocked: tuple[BlockedScope, ...]) -> None:
        """Notes in each scope's incident that it has cost the job this slot."""
        for entry in blocked:
            if slot is not None and (skip := AddSkippedSlot(entry.scope, job, slot)).is_news(self.store.view):
                self.store.post(skip)

    async def begin_call(self, job: Job, run: str, slot: float | None) -> None:
        """Begins or continues a recognised run. It cannot end until `record_call` gets the call's report."""
        if not is_renewed(read_log(self.store.view, job.name).find(run), self.store.now()):
            await self.store.apply(KeepRunGoing(job.name, run, slot, job.route))
        self._calling[job.name, run] += 1

    def last_target(self, job: str, run: str) -> str | None:
        """Returns the target that delivered the run's last call, which its next call should prefer."""
        entry = read_log(self.store.view, job).find(run)
        return entry.target if entry else None

    def record_call(self, report: CallReport) -> None:
        """Counts a finished call towards its job, and towards its run or slot."""
        if report.job is None:
            return
        if report.run and (calling := (report.job, report.run)) in self._calling:
            self._calling[calling] -= 1
            if not self._calling[calling]:
                del self._calling[calling]
        if report.is_incidental:
            return
        job, now = find_job(self.config(), report.job), self.store.now()
        run = read_log(self.store.view, report.job).find(report.run) if report.run else None
        if job is None and run is None:
            return  # store nothing for a job name that only a caller has used
        slot = self.timetable.intended_slot(job, now - report.took) if job else None
        day_ends = self._day_ends(job.timezone if job else "UTC", now)
        key = report.job, run.id if run else None, slot.start if slot else None, day_ends
        batch = self._batches.get(key) or self._batches.setdefault(key, RecordCalls(*key))
        delivered, refused, spend = report.outcome == "delivered", report.outcome == "refused", batch.spend
        tokens = spend.tokens + report.input_tokens + report.output_tokens
        batch.spend = Spend(spend.calls + delivered, spend.refused + refused, tokens, spend.usd + report.usd)
        if delivered:
            batch.delivered_at, batch.target, batch.refusal = now, report.target, None
        elif refused:
            state, reason = report.state or "down", report.reason or ""
            batch.refusal = Refusal(
                now, state, reason, report.model, report.target, report.resets_at, report.blocked
            )
            if state != "paused" and slot and (run is None or run.recognised):
                self.record_skip(report.job, slot.start, report.blocked)
        if run and run.recognised:
            batch.last_call = _last_call(report, now)
        elif report.outcome in ("rejected", "broken") and run is None:
            batch.last_call = LastCall(now, report.outcome, reason_of(report))
        elif delivered or refused:
            batch.last_call = None
        # A refusal, a change of target or the end of an eviction affects what the run does next, so store it
        # at once. Other calls only add to the totals, and are stored in batches.
        if run and (refused or (delivered and (run.target != report.target or run.evicted_at))):
            self.store.post(self._batches.pop(key))
        elif self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(FLUSH_INTERVAL, self.flush)

    def flush(self) -> None:
        """Sends the batched calls to the store."""
        if self._timer:
            self._timer.cancel()
        batches, self._batches, self._timer = self._batches, {}, None
        for batch in batches.values():
            self.store.post(batch)

    def _day_ends(self, timezone: str, now: float) -> float:
        """Returns the end of the current day in the time zone, from a cache."""
        computed_at, ends = self._days.get(timezone, (0.0, 0.0))
        if not computed_at <= now < ends:
            computed_at, ends = self._days[timezone] = now, calendar_end("day", timezone, now)
        return ends

    def jobs(self) -> dict[str, Job]:
        """Returns the file's jobs, those that have matched a pattern, and those of `tidegate run --route`."""
        config = self.config()
        jobs = dict(config.jobs)
        for record in self.store.view.names(JobLog):
            name = record.removeprefix(runs.PREFIX)
            log = read_log(self.store.view, name)
            route = log.entries[-1].route if log.entries else None
            jobs[name] = find_job(config, name) or Job(name=name, route=route)
        return jobs

    def can_expire_leases(self) -> bool:
        """Whether the proxy has been reachable for long enough that a live run would have polled."""
        store = self.store
        return store.view.replica.share == 1 and store.now() - self._connected_since >= RECONNECT_GRACE

    def detect_sleep(self) -> None:
        """Gives runs time to reconnect if the machine has slept or the clock has jumped.

        Runs sleep with their machine, so a lease that lapsed meanwhile does not mean that its run is dead.
        """
        now = self.store.now()
        if not -CLOCK_STEP <= now - self._last_seen_time <= CHECK_INTERVAL + SLEEP_TOLERANCE:
            self._awake_since = self._connected_since = now
        self._last_seen_time = now

    async def run(self) -> None:
        """Checks the jobs periodically, until it is cancelled."""
        try:
            while True:
                self.detect_sleep()
                now = self.store.now()
                # A share above one means that this replica has lost Redis, and cannot see the others' runs.
                if self.store.view.replica.share > 1:
                    self._connected_since, due = now + CHECK_INTERVAL, math.inf
                else:
                    due = self._check_jobs(now)
                await asyncio.sleep(min(CHECK_INTERVAL, max(due - now, 0.0) + 0.01))
        finally:
            self.flush()

    def _check_jobs(self, now: float) -> float:
        """Checks every job's lease, slots and forecasts. Returns when a slot next needs checking."""
        store, config, due = self.store, self.config(), math.inf
        timeout = max(config.hold.evict_after, MIN_TIMEOUT)
        for name, run_id in self._calling:
            entry = read_log(store.view, name).find(run_id)
            if entry and not is_renewed(entry, now):
                store.post(KeepRunGoing(name, run_id))
        for job in self.jobs().values():
            log = read_log(store.view, job.name)
            if any(run.recognised and run.expires <= now for run in log.unfinished()):
                store.post(EndIdleRuns(job.name))
            if (run := log.lease_holder()) and run.expires <= now and self.can_expire_leases():
                store.post(ExpireLease(job))
            elif run and run.expires > now and is_hung(run, timeout, now):
                store.post(AnnounceHung(job, run))
            schedule = f"{job.schedule} {job.timezone}" if job.schedule else ""
            if log.schedule != schedule:
                store.post(WatchSchedule(job.name, schedule))
            elif schedule and now >= self._connected_since:
                due = min(due, self._check_slots(job, log.checked_through, job.stagger + timeout, now))
        if self._calling:
            store.post(KeepRunCounts(list(self._calling)))
        if scopes := ended_run_scopes(store.view, now):
            store.post(DropRunCounts(scopes))
        for warning in self.forecaster.warnings(config, store.view, now):
            store.post(warning)
        return due

    def _check_slots(self, job: Job, checked_through: float, timeout: float, now: float) -> float:
        """Checks the slots that have ended or began `timeout` ago. Returns when to check again."""
        slot = self.timetable.at(job, now)
        assert job.schedule and slot
        is_overdue = now >= slot.start + timeout
        through = slot.start if is_overdue else slot.start - 1
        if through > checked_through:
            coming = islice(slots_after(job.schedule, job.timezone, checked_through), MAX_SLOTS_PER_CHECK)
            if slots := list(takewhile(lambda start: start <= through, coming)):
                through = through if len(slots) == MAX_SLOTS_PER_CHECK else slots[-1]
                self.store.post(CheckSlots(job, slots, through, self._awake_since))
        return slot.end if is_overdue else min(slot.end, slot.start + timeout)

    def statuses(self, only: str | None = None) -> Iterator[JobStatus]:
        """Yields each job's status, or one job's. Call `flush` first to include the latest calls."""
        now = self.store.now()
        for name, job in self.jobs().items():
            if only not in (None, name):
                continue
            log, slot = read_log(self.store.view, name), self.timetable.at(job, now)
            day_ends = self._day_ends(job.timezone, now)
            configured = find_job(self.config(), name) is not None
            yield job_status(job, log, slot, day_ends, now, configured=configured)


def _last_call(report: CallReport, now: float) -> LastCall:
    """Says how a recognised run ends if it makes no further call."""
    if report.outcome == "delivered":
        return LastCall(now, "done")
    if report.outcome == "cancelled":
        return LastCall(now, "interrupted", "the runtime left its last call")
    if report.state and report.state != "ready":
        is_capped = is_over_budget(report.blocked)
        return LastCall(now, "capped" if is_capped else report.state, report.reason or "")
    return LastCall(now, "failed", f"its last call was {report.outcome}: {reason_of(report)}")
