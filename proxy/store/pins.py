"""Who issued which provider-side id, shared between replicas. Each remembers its own."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import islice

from proxy.store.link import Link, LinkDown

MOST_KEPT = 50_000
LARGEST_BATCH = 1000


class Pins:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._own: dict[str, str] = {}
        self._unshared: dict[str, str] = {}

    async def pin(self, owners: dict[str, str], connected: bool) -> None:
        self._own |= owners
        if len(self._own) > MOST_KEPT:
            self._own = dict(islice(self._own.items(), MOST_KEPT // 2, None))
        if connected:
            with suppress(LinkDown):
                return await self._link.pin(owners)
        if len(self._unshared) < MOST_KEPT:
            self._unshared |= owners
        return None

    def offer_again(self) -> None:
        """The server has lost them."""
        self._unshared |= self._own

    async def catch_up(self) -> None:
        with suppress(LinkDown):
            if batch := dict(islice(self._unshared.items(), LARGEST_BATCH)):
                await self._link.pin(batch)
                for name in batch:
                    self._unshared.pop(name, None)

    async def owners(self, names: Sequence[str], connected: bool) -> dict[str, str]:
        found = {name: self._own[name] for name in names if name in self._own}
        if connected and (missing := [name for name in names if name not in found]):
            with suppress(LinkDown):
                found |= await self._link.owners(missing)
        return found
