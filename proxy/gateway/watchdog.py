"""Enforces an attempt's timeouts. To save CPU, one timer serves them all and output does not reset it."""

import asyncio
import math
from collections.abc import Callable

from proxy.config.model import Timeouts
from proxy.core.limits import period_name

RECHECK_AFTER = 1.0


class AttemptTimeout(Exception):
    def __init__(self, reason: str, *, total: bool) -> None:
        super().__init__(reason)
        self.total = total  # the whole call's time is up


class Watchdog:
    __slots__ = (
        *("_cancelling", "_ends", "_first", "_can_give_up", "_idle", "_loop", "_timeout", "_task", "_timer"),
        *("_began", "_retries_at", "_total", "suspended", "heard_at"),
    )

    def __init__(
        self,
        timeouts: Timeouts,
        stream: bool,
        spent: float,
        can_give_up: Callable[[], bool],
        sdk_timeout: float,
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._first = timeouts.first_token if stream else timeouts.reply
        self._idle, self._total = timeouts.idle, timeouts.total
        self._began = self._loop.time()
        self._ends = self._began + timeouts.total - spent
        self._can_give_up = can_give_up
        # Our keep-alive comments stop the SDK's own timeout, so we retry where it would have.
        self._retries_at = self._began + max(sdk_timeout, self._first) if stream else math.inf
        self._timeout: AttemptTimeout | None = None
        self._timer: asyncio.TimerHandle | None = None
        self.heard_at: float | None = None  # when the last output came
        self.suspended = False  # the caller is slow or the answer has finished, so silence is no fault

    def __enter__(self) -> Watchdog:
        task = asyncio.current_task(self._loop)
        assert task is not None
        self._task, self._cancelling = task, task.cancelling()
        self._check_at(self._began + self._first)
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        if self._timer:
            self._timer.cancel()
        if self._timeout and self._task.uncancel() <= self._cancelling and kind is asyncio.CancelledError:
            raise self._timeout from None

    def first_output(self) -> None:
        self.heard_at = self._loop.time()
        if self._idle < self._first:
            self._check_at(self.heard_at + self._idle)

    def _check_at(self, when: float) -> None:
        if self._timer:
            self._timer.cancel()
        when = min(when, self._ends)
        self._timer = self._loop.call_at(when + 0.001, self._check) if when < math.inf else None

    def _check(self) -> None:
        now = self._loop.time()
        if now >= self._ends:
            self._expire(f"the answer took longer than `total` ({_span(self._total)})", total=True)
        elif self.heard_at is None:
            if now >= self._retries_at or self._can_give_up():  # with no other target, keep waiting
                waited = now - self._began
                is_on_time = waited < self._first + RECHECK_AFTER
                self._expire(f"no output in {_span(self._first if is_on_time else round(waited))}")
            else:
                self._check_at(now + RECHECK_AFTER)
        elif self.suspended:
            self._check_at(now + self._idle)
        elif now - self.heard_at >= self._idle:
            self._expire(f"the stream was silent for {_span(self._idle)}")
        else:
            self._check_at(self.heard_at + self._idle)

    def _expire(self, reason: str, *, total: bool = False) -> None:
        self._timeout = AttemptTimeout(reason, total=total)
        self._task.cancel()


def _span(seconds: float) -> str:
    name = period_name(seconds)
    return name if name[0].isdigit() else f"1{name}"
