"""One run, as its own side sees it: say how things stand, and do as the proxy answers.

It is a coroutine only so that it can also be played on a fake clock. The real host blocks.
"""

from typing import Any, Protocol

from proxy.cli.exits import Failure
from proxy.cli.remote import NoProxy

REACH_WITHIN = 30.0
RETRY_EVERY = 0.5
SIGNALLED = 128
# A terminal sends these straight to the command, so that its status is all that tells of them.
HANG_UP, INTERRUPT, QUIT = 1, 2, 3

Json = dict[str, Any]


class Host(Protocol):
    @property
    def signalled(self) -> int | None:
        """The signal that has asked this run to stop."""

    def clock(self) -> float: ...

    async def ask(self, word: Json) -> Json: ...

    async def sleep(self, seconds: float) -> None:
        """A signal ends it early."""

    async def start(self, order: Json) -> None: ...

    async def wait(self, seconds: float) -> int | None:
        """The command's exit status, once it and all that it started have ended."""

    async def stop(self) -> int: ...

    def say(self, message: str, quiet: bool) -> None: ...


class Runner:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._starts = 0
        self._status: int | None = None
        self._stopped = False

    async def run(self) -> int:
        host = self._host
        while True:
            try:
                order = await self._ask()
            except Failure as failure:
                if (status := self._own_status()) is None:
                    raise
                host.say(f"the proxy was not told how this run ended: {failure.message}", False)
                return status
            if order["message"]:
                host.say(order["message"], order["quiet"])
            if order["do"] == "exit":
                return int(order["status"])
            if host.signalled:
                continue  # once the proxy hears of that, it answers `exit`
            if order["do"] == "start":
                await self._supervise(order)
            else:
                await host.sleep(order["seconds"])

    def _own_status(self) -> int | None:
        signalled = self._host.signalled
        return SIGNALLED + signalled if self._status is None and signalled else self._status

    async def _ask(self) -> Json:
        host = self._host
        deadline = host.clock() + REACH_WITHIN
        while True:
            interrupted = bool(host.signalled) or (self._status or 0) - SIGNALLED in (
                HANG_UP,
                INTERRUPT,
                QUIT,
            )
            word = {"starts": self._starts, "status": self._own_status(), "stopped": self._stopped}
            try:
                return await host.ask(word | {"interrupted": interrupted})
            except NoProxy:
                if interrupted or host.clock() >= deadline:
                    raise
                await host.sleep(RETRY_EVERY)

    async def _supervise(self, order: Json) -> None:
        host, seconds = self._host, order["seconds"]
        self._starts += 1
        await host.start(order)
        while (status := await host.wait(seconds)) is None:
            try:
                order = await host.ask({"starts": self._starts, "running": True})
            except Failure:
                seconds = 2 * RETRY_EVERY  # the command's work goes on while the proxy restarts
                continue
            if order["do"] == "stop":
                status, self._stopped = await host.stop(), True
                break
            seconds = order["seconds"]
        self._status = status
