"""What every store offers. Nothing above this layer knows which one it has."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from proxy.core.records import Operation, Records

T = TypeVar("T")
Watcher = Callable[[], None]

PIN_LIFE = 30 * 86400  # as long as providers keep a stored response


class StoreError(Exception):
    """The store cannot be opened. The message names the cause, and shows no password."""


class Store(ABC):
    view: Records  # the records as last seen, for reading only
    now: Callable[[], float]  # the clock that the records go by, in seconds since the epoch
    longest_run = 1  # how many queued calls are worth admitting in one change

    def __init__(self) -> None:
        self._watchers: dict[str, set[Watcher]] = {}

    @abstractmethod
    async def apply(self, operation: Operation[T], abandoned: Callable[[T], None] | None = None) -> T:
        """Make the change, and wait until it is stored if it is urgent.

        The change is made even if the caller is cancelled meanwhile; `abandoned` then gets the result.
        """

    @abstractmethod
    def post(self, operation: Operation[Any]) -> None:
        """Make the change, in order with all others, and wait for nothing."""

    @abstractmethod
    async def sync(self) -> None:
        """Wait until urgent changes are stored, and `view` has what others have done."""

    @abstractmethod
    async def pin(self, names: Sequence[str], owner: str) -> None:
        """Remember who issued these provider-side ids."""

    @abstractmethod
    async def owners(self, names: Sequence[str]) -> dict[str, str]: ...

    @abstractmethod
    def health(self) -> dict[str, Any]: ...

    @abstractmethod
    async def close(self) -> None: ...

    def watch(self, names: Iterable[str], watcher: Watcher) -> None:
        for name in names:
            self._watchers.setdefault(name, set()).add(watcher)

    def unwatch(self, names: Iterable[str], watcher: Watcher) -> None:
        for name in names:
            watchers = self._watchers.get(name, set())
            watchers.discard(watcher)
            if not watchers:
                self._watchers.pop(name, None)

    def _tell(self, changed: Iterable[str]) -> None:
        for name in self._watchers.keys() & changed:
            for watcher in self._watchers[name]:
                watcher()
