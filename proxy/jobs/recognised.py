"""Runs that are known only from their calls, because a runtime starts them and not `tidegate run`.

Such a run takes no lease. It begins with its first call, and ends when it has been idle for a while.
"""

import math

from msgspec import Struct

from proxy.core.records import Records
from proxy.core.runs import (
    IDLE,
    LIVE,
    PREFIX,
    JobLog,
    LastCall,
    RunEntry,
    UpdateRun,
    edit_log,
    read_log,
    slot_id,
)
from proxy.core.scopes import ScopeId
from proxy.core.state import ScopeState

MAX_GOING = 64  # runs of one job; a further one ends the run that has been idle longest
INDEX_LIFE = 1.0  # a run that another replica has begun is found this much later at most


def is_renewed(run: RunEntry | None, now: float) -> bool:
    """Whether a call of this run would change nothing in its entry."""
    if run is None:
        return False
    return not run.recognised or (run.outcome in LIVE and run.expires - now > IDLE * 3 / 4)


class RunIndex:
    """Finds a recognised run's job, for a call that names only the run."""

    def __init__(self) -> None:
        self._jobs: dict[str, str] = {}
        self._built_at = -math.inf

    def job_of(self, run: str, records: Records, now: float) -> str | None:
        if not 0 <= now - self._built_at < INDEX_LIFE:
            jobs = (name.removeprefix(PREFIX) for name in records.names(JobLog))
            self._jobs = {e.id: job for job in jobs for e in read_log(records, job).entries if e.recognised}
            self._built_at = now
        return self._jobs.get(run)

    def expect(self, run: str) -> None:
        """Makes the next look-up find a run that has just been stored."""
        if run not in self._jobs:
            self._built_at = -math.inf


class KeepRunGoing(Struct):
    """Begins a recognised run, or puts off its end. A run that has ended goes on if it calls again."""

    job: str
    run: str
    slot: float | None = None
    route: str | None = None

    def apply(self, records: Records, now: float) -> None:
        if is_renewed(read_log(records, self.job).find(self.run), now):
            return
        others = [
            run for run in read_log(records, self.job).unfinished() if run.recognised and run.id != self.run
        ]
        if len(others) >= MAX_GOING:
            _end(records, self.job, min(others, key=lambda run: run.expires), now)
        log = edit_log(records, self.job)
        run = log.find(self.run)
        if run is None:
            log.entries = [e for e in log.entries if e.slot != self.slot or e.outcome != "asked"]
            run = log.add(RunEntry(self.run, "running", now, self.slot, route=self.route, recognised=True))
        run.outcome, run.ended, run.expires, run.changed = "running", None, now + IDLE, now


class EndIdleRuns(Struct):
    """Ends the job's recognised runs that have been idle, each with the outcome of its last call."""

    job: str

    def apply(self, records: Records, now: float) -> None:
        for run in read_log(records, self.job).unfinished():
            if run.recognised and run.expires <= now:
                _end(records, self.job, run, now)


def _end(records: Records, job: str, run: RunEntry, now: float) -> None:
    last = run.last_call or LastCall(run.changed, "lost", "none of its calls ended")
    changes = {"outcome": last.outcome, "reason": last.reason, "ended": last.at, "refusal": None}
    UpdateRun(job, run.id, changes).apply(records, now)


class DropRunCounts(Struct):
    """Deletes what `per_run` has counted for these runs' scopes, if the runs are still over."""

    scopes: list[str]

    def apply(self, records: Records, now: float) -> None:
        for name in self.scopes:
            if _is_over(records, name, now):
                records.drop(name)


class KeepRunCounts(Struct):
    """Marks the counts of runs whose calls are still waiting as in use, for every replica to see."""

    runs: list[tuple[str, str]]  # each with its job first

    def apply(self, records: Records, now: float) -> None:
        for job, run in self.runs:
            name = str(ScopeId("run", job, run=run))
            state = records.read(name, ScopeState)
            if state and now - state.learning.heard_at > IDLE / 4:
                records.edit(name, ScopeState).learning.heard_at = now


def ended_run_scopes(records: Records, now: float) -> list[str]:
    """Returns the scopes of the runs that have been idle, and are no longer in their job's record."""
    return [name for name in records.current if name.startswith("run:") and _is_over(records, name, now)]


def _is_over(records: Records, name: str, now: float) -> bool:
    state = records.read(name, ScopeState)
    if state is None or state.counters.calls(now):
        return False
    if now - max(state.counters.changed_at, state.learning.heard_at) < IDLE:
        return False
    scope = ScopeId.parse(name)
    assert scope is not None
    entries = read_log(records, scope.owner).entries
    return not any(scope.run in (entry.id, entry.slot and slot_id(entry.slot)) for entry in entries)
