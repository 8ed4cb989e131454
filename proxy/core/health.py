"""What a verdict does to a target: shutting, holding, and ending a hold."""

from msgspec import Struct

from proxy.core.admit import Path, Ticket, gates_of
from proxy.core.demand import Gate
from proxy.core.learning import learn, refused
from proxy.core.notices import Notice, close_incident, open_incident
from proxy.core.quota import Block, BlockKind, Quota
from proxy.core.records import Records
from proxy.core.settings import HoldPolicy, RetryPolicy
from proxy.core.verdict import PlanReading, Reading, Verdict

SHORTEST_HOLD = 300.0
FIRST_RECHECK = 60.0
FAILURES_TO_DOWN = 3


def is_hold(verdict: Verdict) -> bool:
    if verdict.kind == "exhausted" and not verdict.wait:
        return True
    return verdict.kind in ("exhausted", "throttled") and (verdict.wait or 0.0) >= SHORTEST_HOLD


class Observe(Struct):
    """Records what a provider said to an admitted call."""

    ticket: Ticket
    verdict: Verdict
    readings: list[Reading | PlanReading]
    hold: HoldPolicy
    retry: RetryPolicy
    chance: float = 0.0  # from 0 to 1, for jitter
    job: str | None = None
    proves_key: bool = True  # false for a listing or a token count, which pass on a spent account
    is_probe: bool = False  # its success ends a hold, but only real work ends the incident
    whole: bool = True  # false at a stream's first output; `Finished` tells of its end

    def apply(self, records: Records, now: float) -> None:
        ticket, verdict = self.ticket, self.verdict
        path = ticket.path
        quota = records.edit(path.model.name, Quota)
        quota.heard_at = now
        if self.readings:
            learn(quota, ticket, self.readings, verdict.kind == "ok", now)
        if verdict.kind == "ok":
            quota.surge.answer()
            self._passed(records, now)
            return

        gate = path.key if verdict.scope == "key" else path.model
        if verdict.kind == "overloaded":
            quota.uncount(ticket.number)
            self._failed(records, now)
        elif is_hold(verdict):
            self._block(records, gate, "limited", now)
        elif verdict.kind in ("throttled", "exhausted"):
            wait = refused(records, ticket, verdict.wait, self.retry, self.chance, now)
            self._shut(records.edit(gate.name, Quota), wait, now)
        elif verdict.kind in ("unauthorized", "model_missing"):
            self._block(records, gate, "broken", now)
        else:
            quota.surge.answer()
            return  # the call was at fault, so a trial is offered again
        for tried in ticket.trials:
            self._postpone(records, tried, now)

    def _passed(self, records: Records, now: float) -> None:
        ticket, path = self.ticket, self.ticket.path
        for gate in gates_of(path, ()):
            quota = records.read(gate.name, Quota)
            if quota is None or not (quota.block or quota.failures or quota.unproven):
                continue
            if gate is path.key and not self.proves_key:
                continue
            quota = records.edit(gate.name, Quota)
            if quota.block and gate in ticket.trials and ticket.at >= quota.block.since:
                quota.block, quota.failures, quota.cleared_at, quota.unproven = None, 0, now, True
                records.urgent = True
            if self.is_probe:
                quota.failures = 0
            elif self.whole or gate is not path.target:  # else streams that all break would be no outage
                Finished(gate, self.hold).apply(records, now)

    def _shut(self, quota: Quota, wait: float, now: float) -> None:
        until = now + wait + min(wait, 1.0) * self.chance / 10
        if until > quota.shut_until:
            quota.shut_until, quota.shut_reason = until, self.verdict.reason

    def _failed(self, records: Records, now: float) -> None:
        gate, wait = self.ticket.path.target, self.verdict.wait or 0.0
        quota = records.edit(gate.name, Quota)
        if 0 < wait < SHORTEST_HOLD:
            self._shut(quota, wait, now)
        if self.ticket.at < quota.cleared_at:
            return
        quota.failures += 1
        unblocked = quota.block is None or (quota.block.kind == "manual" and quota.block.until <= now)
        if unblocked and (quota.failures >= FAILURES_TO_DOWN or wait >= SHORTEST_HOLD):
            quota.block = Block("outage", self.verdict.reason, now, now + self.retry.base)
            self._announce(records, gate, quota.block, now)
        if quota.block and quota.block.kind == "outage" and wait >= SHORTEST_HOLD:
            quota.block.resets_at = now + wait
            quota.block.until = now + min(wait, self.hold.recheck or wait, self.hold.max)

    def _block(self, records: Records, gate: Gate, kind: BlockKind, now: float) -> None:
        quota, wait = records.edit(gate.name, Quota), self.verdict.wait
        resets_at = now + wait + self.hold.slack if wait and kind == "limited" else None
        block = quota.block
        if block is None:
            block = quota.block = Block(kind, self.verdict.reason, now, now, resets_at)
            block.until = self._next_trial(block, now)
        elif resets_at and resets_at > (block.resets_at or 0.0):
            block.kind, block.reason, block.resets_at = kind, self.verdict.reason, resets_at
            block.until = max(block.until, self._next_trial(block, now))
        elif gate in self.ticket.trials and (block.resets_at or 0.0) <= now:
            block.kind, block.reason, block.resets_at = kind, self.verdict.reason, None
        records.urgent = True
        self._announce(records, gate, block, now)

    def _postpone(self, records: Records, gate: Gate, now: float) -> None:
        """The trial failed, so the block stands until the next."""
        block = records.edit(gate.name, Quota).block
        if block is None or block.until > now or block.kind == "manual":
            return
        block.trials += 1
        if block.kind == "outage":
            gap = min(self.retry.cap, max(self.retry.base, (now - block.since) / 2))
            block.until = now + gap * (1 + self.chance / 10)
        elif block.resets_at is None or block.resets_at > now:
            block.until = self._next_trial(block, now)
            records.urgent = True

    def _next_trial(self, block: Block, now: float) -> float:
        policy = self.hold
        recheck = policy.recheck or policy.max
        if block.resets_at is None:
            first = FIRST_RECHECK if policy.recheck or block.kind == "broken" else policy.max
            return now + min(first * 2.0 ** min(block.trials, 30), recheck, policy.max)
        if block.state(policy, now) == "paused":
            return min(block.resets_at, now + policy.max)
        return min(block.resets_at, now + recheck, now + policy.max)

    def _announce(self, records: Records, gate: Gate, block: Block, now: float) -> None:
        path = self.ticket.path
        notice = Notice(
            "held" if block.kind == "limited" else "down",
            block.reason,
            path.target.label,
            block.resets_at,
            (self.job,) if self.job else (),
            key_id=None if gate is path.target else path.key_id,
            whole_key=gate is path.key,
        )
        open_incident(records, gate.name, notice, now)


class Finished(Struct):
    """Real work has passed this gate."""

    gate: Gate
    hold: HoldPolicy

    def apply(self, records: Records, now: float) -> None:
        quota = records.edit(self.gate.name, Quota)
        quota.failures = 0
        if quota.unproven and not quota.block:
            quota.unproven = False
            close_incident(records, self.gate.name, self.hold.settle, now)


class Heard(Struct):
    """A free probe was answered. That is fresh evidence, and ends no hold."""

    path: Path

    def apply(self, records: Records, now: float) -> None:
        records.edit(self.path.model.name, Quota).heard_at = now


class Hold(Struct):
    """Holds a target or a provider by hand."""

    gate: Gate
    seconds: float
    reason: str

    def apply(self, records: Records, now: float) -> float:
        until = now + self.seconds
        records.edit(self.gate.name, Quota).block = Block("manual", self.reason, now, until, until)
        records.urgent = True
        open_incident(records, self.gate.name, Notice("held", self.reason, self.gate.label, until), now)
        return until


class Release(Struct):
    """Ends holds and outages by hand. Gives how many there were."""

    gates: list[str]

    def apply(self, records: Records, now: float) -> int:
        released = 0
        for name in self.gates:
            seen = records.read(name, Quota)
            if seen and (seen.block or seen.shut_until > now):
                quota = records.edit(name, Quota)
                quota.block, quota.shut_until, quota.failures, quota.cleared_at = None, 0.0, 0, now
                close_incident(records, name, 0.0, now, at_once=True)
                records.urgent = True
                released += 1
        return released
