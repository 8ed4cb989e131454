"""The store for a replica, which shares its records with other replicas through a server.

Operations run in batches on a local copy of the records, and each batch is committed by compare-and-swap. If
another replica changed a record first, the batch runs again on the newer copy. A batch that changes nothing
needs no round trip, so however many calls wait, they cost the server one shared poll every 40 ms.

While the server is unreachable the replica is offline: operations change the local copy directly, within this
replica's share of each limit. Those changes are merged when the server returns.
"""

import asyncio
import logging
import secrets
from collections.abc import Callable, Collection, Sequence
from typing import Any

from proxy.core.fleet import FLEET, LEASE, Fleet, Renew, scopes_to_renew
from proxy.core.records import CLOCK_STEP, Operation, Records, Replica, Rewind
from proxy.store.backend import Backend, BackendUnavailable, SwapReply, SwapRequest
from proxy.store.base import Store, StoreError, StoreHealth
from proxy.store.cache import RecordCache, Transaction
from proxy.store.pending import REFRESH, PendingOperation
from proxy.store.pins import SharedPins

log = logging.getLogger("tidegate")

RENEW_INTERVAL = 3.0
POLL_WAITING = 0.04  # Used while a local queue waits for room that another replica may free.
POLL_IDLE = 0.25
RECONNECT_INTERVAL = 0.25
PEER_WAIT = 0.5  # After an outage, how long to wait for other replicas to merge their spending.
LOSSES_BEFORE_TURN = 2
MAX_BATCH = 256
MAX_UNCONFIRMED = 8


class SharedStore(Store):
    """Batches operations, commits them to a `Backend`, and keeps working while the backend is down."""

    max_admit_batch = 64  # With 1, all replicas together would admit one queued call per round trip.

    def __init__(self, backend: Backend) -> None:
        super().__init__()
        self._backend = backend
        self._loop = asyncio.get_running_loop()
        self._replica = Replica(secrets.token_hex(6), LEASE)
        self.view = Records({}, self._replica)
        self._cache = RecordCache(self.view)
        self._pins = SharedPins(backend)
        # `SwapRequest` explains these three.
        self._since = self._last_swap = self._serial = 0
        # Writes that got no reply and so may have been stored, by serial.
        self._unconfirmed: dict[int, dict[str, bytes]] = {}
        self._server_lost_data = False  # Stays True until this replica has restored its part.
        self._offset = 0.0  # The server's clock minus the event loop's.
        self._sent_at = 0.0
        self._pending: list[PendingOperation] = []
        self._has_pending = asyncio.Event()
        self._error: str | None = None
        self._offline = False  # While True, operations change the local copy directly.
        self._peers: dict[str, float] = {}  # The other replicas' leases when this one went offline.
        self._swaps = self._lost_swaps = 0
        self._tasks: list[asyncio.Task[None]] = []

    async def open(self) -> None:
        """Loads the records, starts the background tasks and registers this replica."""
        try:
            await self._backend.connect()
            self._apply_reply(await self._swap(0))
        except BackendUnavailable as error:
            await self._backend.close()
            raise StoreError(f"cannot use Redis at {self._backend.address}: {error}") from error
        loops = (self._commit_loop(), self._poll_loop(), self._pin_loop())
        self._tasks = [asyncio.create_task(loop) for loop in loops]
        await self.apply(self._renewal())

    def now(self) -> float:
        return self._loop.time() + self._offset

    async def apply[T](self, operation: Operation[T], abandoned: Callable[[T], None] | None = None) -> T:
        done: asyncio.Future[T] = self._loop.create_future()
        self._submit(PendingOperation(operation, done, abandoned))
        try:
            return await done
        except asyncio.CancelledError:
            if abandoned and not done.cancelled() and not done.exception():
                abandoned(done.result())
            raise

    def post(self, operation: Operation[Any]) -> None:
        self._submit(PendingOperation(operation))

    async def sync(self) -> None:
        await self.apply(REFRESH)

    def _submit(self, item: PendingOperation) -> None:
        if self._offline:
            self._apply_offline(item)
        else:
            self._pending.append(item)
            self._has_pending.set()

    def _apply_offline(self, item: PendingOperation) -> None:
        try:
            result = item.operation.apply(self.view, self.now())
        except Exception as error:
            return item.fail(error)
        self._notify_watchers(self.view.changed)
        self.view.changed.clear()
        return item.finish(result)

    def _renewal(self, *, leaving: bool = False) -> Renew:
        return Renew(scopes_to_renew(self.view.current, self._replica, self.now()), leaving)

    async def _poll_loop(self) -> None:
        """Renews this replica's lease, and fetches other replicas' changes when no swap has done so."""
        renewed, offset = self._loop.time(), self._offset
        while True:
            # One watched record is always the outbox of notices; any other belongs to a queue.
            interval = POLL_WAITING if len(self._watchers) > 1 else POLL_IDLE
            await asyncio.sleep(interval)
            if self._loop.time() - renewed >= RENEW_INTERVAL or abs(self._offset - offset) > CLOCK_STEP:
                renewed, offset = self._loop.time(), self._offset
                self.post(self._renewal())
            elif self._loop.time() - self._sent_at >= interval / 2:
                self.post(REFRESH)

    async def _pin_loop(self) -> None:
        while True:
            await asyncio.sleep(POLL_IDLE)
            if not self._error:
                await self._pins.send_unsent()

    async def _commit_loop(self) -> None:
        """Commits batches as operations arrive. After a failure, goes offline and tries to reconnect."""
        while True:
            try:
                if self._error:
                    await asyncio.sleep(RECONNECT_INTERVAL)
                    await self._backend.connect()
                    await self._rejoin()
                if not self._pending:
                    self._has_pending.clear()
                    await self._has_pending.wait()
                await self._commit_batch()
            except BackendUnavailable as error:
                self._go_offline(str(error))
            except Exception as error:
                log.exception("an exchange with Redis failed")
                self._go_offline(type(error).__name__)

    async def _commit_batch(self) -> None:
        """Runs the next batch until it commits without a conflict, and then delivers its results."""
        losses = 0
        while True:
            transaction, results = self._run_batch()
            writes, reply = transaction.writes(), None
            if writes or any(item.operation is REFRESH for item in self._pending[: len(results)]):
                reply = await self._swap(self._since, transaction.reads if writes else (), writes, losses)
                if reply.outcome == "diverged":
                    self._peers = self._peer_leases()
                    await self._backend.connect()
                    await self._rejoin()
                    continue
                stale = not losses and not transaction.reads.isdisjoint(reply.changed)
                if reply.outcome != "swapped" and (writes or stale):
                    self._apply_reply(reply)
                    losses += 1
                    continue
            self._cache.mark_stored(writes)
            self._cache.update_view(transaction.edits)
            self._notify_watchers(transaction.edits)
            batch, self._pending = self._pending[: len(results)], self._pending[len(results) :]
            for item, result in zip(batch, results, strict=True):
                item.finish(result)
            if reply:
                self._apply_reply(reply)
            return

    def _run_batch(self) -> tuple[Transaction, list[Any]]:
        """Runs the next batch in a transaction. If an operation raises, the rest run again without it."""
        while True:
            transaction, now = Transaction(self._cache), self.now()
            results: list[Any] = []
            try:
                for item in self._pending[:MAX_BATCH]:
                    results.append(item.operation.apply(transaction, now))
            except Exception as error:
                self._pending.pop(len(results)).fail(error)
            else:
                return transaction, results

    async def _swap(
        self,
        since: int,
        reads: Collection[str] = (),
        writes: dict[str, bytes] | None = None,
        losses: int = 0,
        merged_from: dict[str, bytes] | None = None,
    ) -> SwapReply:
        """Sends one swap, and sends it once more if it gets no reply.

        When `writes` are the result of a merge, `merged_from` holds the local records that went into it.
        """
        self._serial += 1
        me, reserve_turn = self._replica.id, losses >= LOSSES_BEFORE_TURN
        request = SwapRequest(me, since, self._last_swap, self._serial, reads, writes or {}, reserve_turn)
        try:
            reply = await self._send(request)
        except BackendUnavailable:
            if writes:
                self._unconfirmed = dict(list(self._unconfirmed.items())[-MAX_UNCONFIRMED:])
                self._unconfirmed[request.serial] = merged_from or writes
            reply = await self._send(request)  # One lost reply or dead connection is not yet an outage.
        if reply.outcome == "swapped":
            self._last_swap = reply.last_swap
            self._unconfirmed.clear()
        self._swaps += bool(writes)
        self._lost_swaps += reply.outcome in ("lost", "busy")
        if reply.outcome == "busy":
            await asyncio.sleep(0.001)
        return reply

    async def _send(self, request: SwapRequest) -> SwapReply:
        """Sends the request, and uses the reply to keep `now` in step with the server's clock."""
        self._sent_at = self._loop.time()
        reply = await self._backend.swap(request)
        # The reply's travel time makes the offset too small, so keep the largest seen. A drop of more than
        # the round trip means that the server's clock went back.
        answered = self._loop.time()
        offset = reply.now - answered
        if self._offset - offset > CLOCK_STEP + answered - self._sent_at and self._tasks:
            self._submit(PendingOperation(Rewind(self._offset - offset)))
        if offset > self._offset or self._offset - offset > answered - self._sent_at:
            self._offset = offset
        return reply

    def _apply_reply(self, reply: SwapReply) -> None:
        if reply.changed:
            self._cache.load(reply.changed)
            self._notify_watchers(reply.changed)
        self._since = reply.head

    def _go_offline(self, cause: str) -> None:
        """Switches to local operation, with an equal share of each limit for every live replica."""
        if self._error is None:
            self._peers = self._peer_leases()
            me = self._replica.id
            replicas = sorted([*self._peers, me])
            self.view.replica = Replica(me, LEASE, len(replicas), replicas.index(me))
            message = "degraded: Redis at %s is out of reach (%s); this replica takes 1/%d of each limit"
            log.error(message, self._backend.address, cause, len(replicas))
        self._error = cause
        self._drain_offline()

    def _drain_offline(self) -> None:
        self._offline = True
        pending, self._pending = self._pending, []
        for item in pending:
            self._apply_offline(item)

    async def _rejoin(self) -> None:
        """Merges this replica's changes into the server's records, and goes back to sharing them."""
        # Queue new operations, so that the local copy does not change during the merge.
        self._offline = False
        reply = await self._swap(0)
        self._server_lost_data |= reply.last_swap < self._last_swap or reply.head < self._since
        if reply.last_swap != self._last_swap:
            self._cache.mark_stored(self._unconfirmed.get(reply.last_swap, {}))
            self._last_swap, self._unconfirmed = reply.last_swap, {}
        self._apply_offline(PendingOperation(self._renewal()))
        await self._merge(reply)
        await self._await_peers()
        restored = ", and has been given what it lost" if self._server_lost_data else ""
        log.warning("Redis at %s is back%s", self._backend.address, restored)
        if self._server_lost_data:
            self._pins.resend_all()
        self.view.replica, self._error, self._server_lost_data = self._replica, None, False
        # Renew first, because the merged records may hold times from another server's clock.
        self._pending.insert(0, PendingOperation(self._renewal()))
        # Wake the queues, whose waits were based on this replica's share of each limit.
        self._notify_watchers(list(self._watchers))

    async def _merge(self, reply: SwapReply) -> None:
        lost = self._server_lost_data
        local, shared, losses = self._cache.snapshot(lost), reply.changed, 0
        while True:
            writes = {
                name: self._cache.merged(name, data, shared.get(name, b""), lost, self.now())
                for name, data in local.items()
            }
            reply = await self._swap(reply.head, local, writes, losses, merged_from=local)
            if reply.outcome == "diverged":
                raise BackendUnavailable("its records changed under a merge")
            if reply.outcome in ("swapped", "read"):
                break
            shared |= reply.changed
            losses += 1
        # If a later step fails, these changes must not be merged a second time.
        self._cache.mark_stored(local)
        reply.changed = dict.fromkeys(self.view.current, b"") | shared | writes | reply.changed
        self._apply_reply(reply)

    async def _await_peers(self) -> None:
        """Waits briefly for the other replicas, whose offline spending is missing until they merge."""
        deadline = self._loop.time() + PEER_WAIT
        while self._loop.time() < deadline:
            leases = self._peer_leases()
            if all(leases.get(peer, 0.0) > lease for peer, lease in self._peers.items()):
                return
            await asyncio.sleep(POLL_WAITING)
            reply = await self._swap(self._since)
            if reply.outcome == "diverged":
                raise BackendUnavailable("it lost its records again")
            self._apply_reply(reply)

    def _peer_leases(self) -> dict[str, float]:
        """Returns the lease of each other replica that is alive."""
        fleet = self.view.read(FLEET, Fleet) or Fleet()
        return {name: fleet.replicas[name] for name in fleet.alive(self.now()) if name != self._replica.id}

    async def pin(self, names: Sequence[str], owner: str) -> None:
        await self._pins.pin(dict.fromkeys(names, owner), not self._error)

    async def owners(self, names: Sequence[str], *, latest: bool = False) -> dict[str, str]:
        return await self._pins.owners(names, not self._error, latest)

    def health(self) -> StoreHealth:
        return StoreHealth(
            kind="redis",
            degraded=self._error is not None,
            reason=self._error,
            replicas=self.view.replica.share if self._error else 1 + len(self._peer_leases()),
            swaps=self._swaps,
            lost_swaps=self._lost_swaps,
        )

    async def close(self) -> None:
        await self.sync()
        await self.apply(self._renewal(leaving=True))
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._drain_offline()
        await self._backend.close()
