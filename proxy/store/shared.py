"""The store of a replica: a mirror of the shared records, changed by compare-and-swap.

Operations that arrive during one exchange go together in the next. A batch that changes nothing costs
no exchange, so a call that must wait puts no load on the server. While the server is out of reach, the
same operations run on the mirror with this replica's share, and what they did is merged on return.
"""

import asyncio
import logging
import secrets
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any

from proxy.core.fleet import FLEET, Fleet, Renew, gates_to_renew
from proxy.core.formats import decode, encode
from proxy.core.records import Operation, R, Record, Records, Seat, step
from proxy.store.base import Store, StoreError, T
from proxy.store.link import Link, LinkDown, Swap

log = logging.getLogger("tidegate")

LEASE = 12.0
RENEW_EVERY = 3.0
POLL_WAITING = 0.04  # while a queue here waits for what another replica may free
POLL_IDLE = 0.25
RECONNECT_EVERY = 0.5
LOSSES_BEFORE_TURN = 2
LARGEST_BATCH = 256
MOST_CACHED_PINS = 50_000


class Draft(Records):
    """Changes copies, and notes what it read."""

    __slots__ = ("_stored", "reads")

    def __init__(self, mirror: Records, stored: dict[str, bytes]) -> None:
        super().__init__(dict(mirror.current), mirror.seat)
        self._stored = stored
        self.reads: set[str] = set()

    def read(self, name: str, kind: type[R]) -> R | None:
        self.reads.add(name)
        return super().read(name, kind)

    def edit(self, name: str, kind: type[R]) -> R:
        if name not in self.changed and name in self._stored:
            self.current[name] = decode(self._stored[name])
        return super().edit(name, kind)


class _Look:
    """Changes nothing, but makes its batch ask the server."""

    def apply(self, records: Records, now: float) -> None: ...


_LOOK = _Look()


class SharedStore(Store):
    def __init__(self, link: Link) -> None:
        super().__init__()
        self._link = link
        self._loop = asyncio.get_running_loop()
        self._seat = Seat(secrets.token_hex(6), LEASE)
        self.view = Records({}, self._seat)
        self._stored: dict[str, bytes] = {}  # as the server had them at version `_since`
        self._since = 0
        self._mark = 0
        self._doubt: dict[str, bytes] = {}  # what `_stored` would gain if an unanswered swap was made
        self._offset = 0.0
        self._asked_at = 0.0
        self._pending: list[tuple[Operation[Any], asyncio.Future[Any] | None]] = []
        self._work = asyncio.Event()
        self._fault: str | None = None
        self._alone = False  # operations run on the mirror at once
        self._pins: dict[str, str] = {}
        self._unshared_pins: dict[str, str] = {}
        self._swaps = self._lost_swaps = 0
        self._tasks: list[asyncio.Task[None]] = []

    async def open(self) -> None:
        try:
            await self._link.greet()
            self._absorb(await self._ask(0))
        except LinkDown as error:
            await self._link.close()
            raise StoreError(f"cannot use Redis at {self._link.address}: {error}") from error
        self._tasks = [asyncio.create_task(self._run()), asyncio.create_task(self._keep_up())]
        await self.apply(Renew([]))

    def now(self) -> float:
        return self._loop.time() + self._offset

    async def apply(self, operation: Operation[T], abandoned: Callable[[T], None] | None = None) -> T:
        if self._alone:
            return self._step_alone(operation)
        done: asyncio.Future[T] = self._loop.create_future()
        self._pending.append((operation, done))
        self._work.set()
        try:
            return await asyncio.shield(done)
        except asyncio.CancelledError:
            if abandoned:
                done.add_done_callback(lambda _: abandoned(done.result()))
            raise

    def post(self, operation: Operation[Any]) -> None:
        if self._alone:
            self._step_alone(operation)
        else:
            self._pending.append((operation, None))
            self._work.set()

    async def sync(self) -> None:
        await self.apply(_LOOK)

    def _step_alone(self, operation: Operation[T]) -> T:
        result = operation.apply(self.view, self.now())
        self._tell(self.view.changed)
        self.view.changed.clear()
        return result

    async def _keep_up(self) -> None:
        renewed = self._loop.time()
        while True:
            pause = POLL_WAITING if len(self._watchers) > 1 else POLL_IDLE
            await asyncio.sleep(pause)
            if self._loop.time() - renewed >= RENEW_EVERY:
                renewed = self._loop.time()
                self.post(Renew(gates_to_renew(self.view.current, self._seat.replica, self.now())))
            elif self._loop.time() - self._asked_at >= pause:
                self.post(_LOOK)

    async def _run(self) -> None:
        while True:
            try:
                if self._fault:
                    await asyncio.sleep(RECONNECT_EVERY)
                    await self._rejoin()
                if not self._pending:
                    self._work.clear()
                    await self._work.wait()
                await self._exchange()
            except LinkDown as error:
                self._go_alone(str(error))
            except Exception as error:
                log.exception("a change to the shared records failed")
                self._go_alone(type(error).__name__)

    async def _exchange(self) -> None:
        losses = 0
        while True:
            batch = self._pending[:LARGEST_BATCH]
            operations = [operation for operation, _ in batch]
            draft = Draft(self.view, self._stored)
            results = step(draft, operations, self.now())
            if draft.changed or _LOOK in operations:
                writes = {name: _bytes_of(draft.current.get(name)) for name in draft.changed}
                try:
                    swap = await self._ask(self._since, draft.reads | draft.changed, writes, losses)
                except LinkDown:
                    # Whether or not the server made this swap, it has now happened here.
                    self._doubt = writes
                    self._commit(draft, results)
                    raise
                if swap.outcome == "strayed":
                    await self._rejoin()
                    continue
                self._absorb(swap)
                if swap.outcome != "swapped" and (writes or not draft.reads.isdisjoint(swap.changed)):
                    losses += 1
                    if writes or losses == 1:
                        continue
                self._remember(writes)
            self._commit(draft, results)
            return

    async def _ask(
        self, since: int, reads: Collection[str] = (), writes: dict[str, bytes] | None = None, losses: int = 0
    ) -> Swap:
        self._asked_at = self._loop.time()
        insist = losses >= LOSSES_BEFORE_TURN
        swap = await self._link.swap(self._seat.replica, since, self._mark, reads, writes or {}, insist)
        # The answer took time to come, so our clock can only seem behind. Take the least such lag.
        offset = swap.now - self._loop.time()
        if offset > self._offset or self._offset - offset > self._loop.time() - self._asked_at:
            self._offset = offset
        self._swaps += bool(writes)
        self._lost_swaps += swap.outcome in ("lost", "busy")
        if swap.outcome == "busy":
            await asyncio.sleep(0.001)
        return swap

    def _absorb(self, swap: Swap) -> None:
        self._since, self._mark = swap.head, swap.mark
        self._remember(swap.changed)
        for name, data in swap.changed.items():
            self._show(name, decode(data) if data else None)
        self._tell(swap.changed)

    def _remember(self, records: dict[str, bytes]) -> None:
        for name, data in records.items():
            if data:
                self._stored[name] = data
            else:
                self._stored.pop(name, None)

    def _show(self, name: str, record: Record | None) -> None:
        if record is None:
            self.view.current.pop(name, None)
        else:
            self.view.current[name] = record

    def _commit(self, draft: Draft, results: list[Any]) -> None:
        for name in draft.changed:
            self._show(name, draft.current.get(name))
        self._tell(draft.changed)
        batch, self._pending = self._pending[: len(results)], self._pending[len(results) :]
        for (_, done), result in zip(batch, results, strict=True):
            if done:
                done.set_result(result)

    def _go_alone(self, fault: str) -> None:
        if self._fault is None:
            replicas = sorted({*self._replicas(), self._seat.replica})
            self.view.seat = Seat(
                self._seat.replica, LEASE, len(replicas), replicas.index(self._seat.replica)
            )
            log.error(
                "degraded: Redis at %s is out of reach (%s); this replica takes 1/%d of each limit",
                self._link.address,
                fault,
                len(replicas),
            )
        self._fault, self._alone = fault, True
        pending, self._pending = self._pending, []
        for operation, done in pending:
            try:
                result = self._step_alone(operation)
            except Exception as error:
                if done:
                    done.set_exception(error)
            else:
                if done:
                    done.set_result(result)

    async def _rejoin(self) -> None:
        await self._link.greet()
        self._alone = False  # operations now wait, so that the mirror stands still
        swap = await self._ask(0)
        if swap.mark == self._mark + 1:
            self._remember(self._doubt)
        lost = swap.mark < self._mark or swap.head < self._since
        if lost:  # until the merge is made, a later try must find the loss too
            self._since = max(self._since, swap.head + 1)
        self._doubt, self._mark = {}, swap.mark
        local = {name: encode(record) for name, record in self.view.current.items()}
        names = [name for name, data in local.items() if lost or data != self._stored.get(name)]
        shared, losses = swap.changed, 0
        while True:
            writes = {name: self._merged(name, local[name], shared.get(name), lost) for name in names}
            self._doubt = {name: local[name] for name in names}
            swap = await self._ask(swap.head, names, writes, losses)
            self._doubt = {}
            shared |= swap.changed
            if swap.outcome in ("swapped", "read"):
                break
            if swap.outcome == "strayed":
                raise LinkDown("it lost its data again")
            losses += 1
        swap.changed = dict.fromkeys(local.keys() | self._stored.keys(), b"") | shared | writes
        self.view.seat, self._fault = self._seat, None
        self._absorb(swap)
        log.warning(
            "Redis at %s is back%s", self._link.address, ", and has what it lost again" if lost else ""
        )
        if pins := (self._pins if lost else self._unshared_pins):
            self._unshared_pins = {}
            self._tasks = [task for task in self._tasks if not task.done()]
            self._tasks.append(asyncio.create_task(self._share_pins(dict(pins))))

    def _merged(self, name: str, local: bytes, shared: bytes | None, lost: bool) -> bytes:
        mine = decode(local)
        merged = decode(shared) if shared else type(mine)()
        base = decode(self._stored[name]) if name in self._stored else type(mine)()
        merged.rejoin(mine, base, self._seat.replica, lost or not shared, self.now())
        return encode(merged)

    async def pin(self, names: Sequence[str], owner: str) -> None:
        owners = dict.fromkeys(names, owner)
        self._pins |= owners
        if len(self._pins) > MOST_CACHED_PINS:
            self._pins = dict(list(self._pins.items())[MOST_CACHED_PINS // 2 :])
        await self._share_pins(owners)

    async def _share_pins(self, owners: dict[str, str]) -> None:
        pairs = list(owners.items())
        with suppress(LinkDown):
            while pairs and not self._fault:
                await self._link.pin(dict(pairs[-LARGEST_BATCH:]))
                del pairs[-LARGEST_BATCH:]
        if len(self._unshared_pins) < MOST_CACHED_PINS:
            self._unshared_pins.update(pairs)

    async def owners(self, names: Sequence[str]) -> dict[str, str]:
        found = {name: self._pins[name] for name in names if name in self._pins}
        if len(found) < len(names) and not self._fault:
            with suppress(LinkDown):
                found |= await self._link.owners([name for name in names if name not in found])
        return found

    def _replicas(self) -> list[str]:
        fleet = self.view.read(FLEET, Fleet)
        return fleet.alive(self.now()) if fleet else []

    def health(self) -> dict[str, Any]:
        return {
            "kind": "redis",
            "degraded": self._fault is not None,
            "reason": self._fault,
            "replicas": self.view.seat.share if self._fault else len(self._replicas()),
            "swaps": self._swaps,
            "lost_swaps": self._lost_swaps,
        }

    async def close(self) -> None:
        await self.apply(
            Renew(gates_to_renew(self.view.current, self._seat.replica, self.now()), leaving=True)
        )
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._link.close()


def _bytes_of(record: Record | None) -> bytes:
    return b"" if record is None else encode(record)
