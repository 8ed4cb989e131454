"""What a replica needs of the server that holds the shared records."""

from collections.abc import Collection, Sequence
from typing import Literal, Protocol

from msgspec import Struct


class LinkDown(Exception):
    """The server did not answer. What was asked of it may or may not have been done."""


class Offer(Struct):
    """Store `writes` if none of `reads` is newer than `since`. Sent twice, it is still made once."""

    replica: str
    since: int
    mark: int  # the serial of this replica's last swap
    serial: int
    reads: Collection[str]
    writes: dict[str, bytes]  # empty bytes for a record that is to go
    insist: bool  # if it loses, the next turn is to be its own


class Swap(Struct):
    # busy: it is another's turn. strayed: the server's last swap from this replica is not `mark`.
    outcome: Literal["swapped", "lost", "busy", "read", "strayed"]
    now: float  # the server's clock
    head: int  # the version of its newest record
    mark: int
    changed: dict[str, bytes]  # all that is newer than `since`, but for what this exchange wrote


class Link(Protocol):
    address: str

    async def greet(self) -> None: ...

    async def swap(self, offer: Offer) -> Swap: ...

    async def pin(self, owners: dict[str, str]) -> None: ...

    async def owners(self, names: Sequence[str]) -> dict[str, str]: ...

    async def close(self) -> None: ...
