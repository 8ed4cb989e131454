"""When a job is due."""

import math
from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple
from zoneinfo import ZoneInfo

from cronsim import CronSim

from proxy.config.model import Job

EARLY = 2.0  # how far the scheduler's clock may be ahead of ours


class Slot(NamedTuple):
    start: float
    end: float  # when the next one starts


def slots_after(job: Job, moment: float) -> Iterator[float]:
    if job.schedule is None:
        return
    # In the hour that is lived twice, cronsim may begin with a slot of the first time round.
    for slot in CronSim(job.schedule, datetime.fromtimestamp(moment, ZoneInfo(job.timezone))):
        if slot.timestamp() > moment:
            yield slot.timestamp()


def slot_at(job: Job, moment: float) -> Slot:
    assert job.schedule is not None
    backwards = CronSim(job.schedule, datetime.fromtimestamp(moment, ZoneInfo(job.timezone)), reverse=True)
    # Going back may skip a slot when the clocks change, so it only finds a place to go forward from.
    start = next((slot.timestamp() for slot in backwards if slot.timestamp() <= moment), moment)
    for following in slots_after(job, start):
        if following > moment:
            return Slot(start, following)
        start = following
    return Slot(start, math.inf)


class Timetable:
    """Remembers the last two slots looked up for each schedule."""

    def __init__(self) -> None:
        self._known: dict[tuple[str, str], tuple[Slot, ...]] = {}

    def at(self, job: Job, moment: float) -> Slot | None:
        if job.schedule is None:
            return None
        known = self._known.get((job.schedule, job.timezone), ())
        for slot in known:
            if slot.start <= moment < slot.end:
                return slot
        slot = slot_at(job, moment)
        self._known[job.schedule, job.timezone] = (slot, *known[:1])
        return slot

    def meant_by(self, job: Job, moment: float) -> Slot | None:
        """The slot that a tick or a call at this moment is for."""
        slot = self.at(job, moment)
        if slot and slot.end - moment <= min(EARLY, (slot.end - slot.start) / 10):
            return self.at(job, slot.end)
        return slot
