"""What a replica needs of the server that holds the shared records."""

from collections.abc import Collection, Sequence
from typing import Literal, Protocol

from msgspec import Struct


class LinkDown(Exception):
    """The server did not answer. What was asked of it may or may not have been done."""


class Swap(Struct):
    outcome: Literal["swapped", "lost", "busy", "read", "strayed"]
    now: float  # the server's clock
    head: int  # the version of its newest record
    mark: int  # how many of this replica's swaps it knows of
    changed: dict[str, bytes]  # by others; empty bytes for a record that is gone


class Link(Protocol):
    address: str

    async def greet(self) -> None: ...

    async def swap(
        self,
        replica: str,
        since: int,
        mark: int,
        reads: Collection[str],
        writes: dict[str, bytes],
        insist: bool,
    ) -> Swap:
        """Store `writes` if none of `reads` is newer than `since`."""

    async def pin(self, owners: dict[str, str]) -> None: ...

    async def owners(self, names: Sequence[str]) -> dict[str, str]: ...

    async def close(self) -> None: ...
