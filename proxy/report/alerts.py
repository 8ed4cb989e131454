"""Raises the notices that only calls reveal: a spent cap, a refused job, or a route stuck on a fallback."""

import logging

from proxy.core.events import BlockedScope, CallReport, is_over_budget
from proxy.core.limits import DAY, HOUR
from proxy.core.notices import AddJobToIncident, Announce, Notice, read_notices
from proxy.core.runs import read_log
from proxy.store.base import Store

log = logging.getLogger("tidegate")

# Notify once only fallbacks have served a route for this many calls, or for this long.
FALLBACK_CALLS = 20
FALLBACK_SECONDS = 300.0
MAX_ROUTES = 10_000


class Alerts:
    """Looks at each finished call, and queues a notice if the operator should know about it."""

    def __init__(self, store: Store) -> None:
        self._store = store
        # By route: consecutive fallback calls, and since when.
        self._streaks: dict[str, tuple[int, float]] = {}

    def record_call(self, report: CallReport) -> None:
        if report.is_lookup:
            return
        if report.outcome == "refused":
            self._on_refusal(report)
        elif report.fell_back:
            self._on_fallback(report)
        elif report.outcome == "delivered":
            if report.blocked:  # another member of its balanced group has spent a cap
                self.record_blocked(report.blocked, None)
            if self._streaks:
                self._streaks.pop(report.route or "", None)
        elif report.blocked:
            self.record_blocked(report.blocked, report.job)

    def covers(self, blocked: tuple[BlockedScope, ...]) -> bool:
        """Whether one of these scopes has a notice of its own: it is a cap, or it has an open incident."""
        incidents = read_notices(self._store.view).incidents
        return any(entry.is_cap or entry.scope in incidents for entry in blocked)

    def record_blocked(self, blocked: tuple[BlockedScope, ...], job: str | None) -> None:
        """Adds the job to each scope's open incident, and announces each spent cap that has no incident."""
        store = self._store
        for entry in blocked:
            if incident := read_notices(store.view).incidents.get(entry.scope):
                if job and incident.can_add(job):
                    log.warning("job %s is held back by %s: %s", job, entry.label, entry.reason)
                    store.post(AddJobToIncident(entry.scope, job))
            elif job and is_over_budget((entry,)):
                text = f"A run of job {job} was stopped: {entry.reason}."
                notice = Notice("gave_up", text, jobs=(job,))
                store.post(Announce(f"capped {job}", store.now() + 20 * HOUR, notice))
            elif entry.call_exceeds_cap:
                # Smaller calls still pass, so this must neither say "held" nor mute a spent cap's notice.
                text = f"A call is too large for a limit: {entry.reason}."
                notice = Notice("gave_up", text, jobs=(job,) if job else ())
                store.post(Announce(f"too large {entry.scope}", store.now() + DAY, notice))
            elif entry.is_cap:
                notice = Notice("held", entry.reason, entry.label, entry.resets_at, (job,) if job else ())
                # A rolling cap frees a little at a time, so wait at least an hour before announcing it again.
                until = max(entry.resets_at or store.now() + DAY, store.now() + HOUR)
                store.post(Announce(f"cap {entry.scope}", until, notice))

    def _on_refusal(self, report: CallReport) -> None:
        self.record_blocked(report.blocked, report.job)
        # Under `tidegate run` the run may still succeed, and the controller sends a notice if it gives up.
        run = read_log(self._store.view, report.job).find(report.run) if report.job and report.run else None
        if not self.covers(report.blocked) and report.job and (run is None or run.recognised):
            text = f"A call of job {report.job} was refused. {report.reason}"
            notice = Notice("gave_up", text, report.target, report.resets_at, (report.job,))
            until = max(report.resets_at or 0.0, self._store.now() + HOUR)
            self._store.post(Announce(f"refused {report.job}", until, notice))

    def _on_fallback(self, report: CallReport) -> None:
        route, now = report.route or "", self._store.now()
        self.record_blocked(report.blocked, None)
        if self.covers(report.blocked) or not report.reason:
            return
        if len(self._streaks) >= MAX_ROUTES:
            self._streaks.clear()
        calls, since = self._streaks.get(route, (0, now))
        self._streaks[route] = calls + 1, since
        if calls + 1 >= FALLBACK_CALLS or now - since >= FALLBACK_SECONDS:
            text = f"Route {route} is being served by its fallback, {report.target}. {report.reason}"
            notice = Notice("fallback", text, report.target, None, (report.job,) if report.job else ())
            self._store.post(Announce(f"fallback {route}", now + DAY, notice))
