"""The Redis implementation of `Backend`."""

import asyncio
import hashlib
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from importlib.resources import files
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from redis.asyncio import Redis, Sentinel
from redis.asyncio.connection import AbstractConnection, parse_url
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import NoScriptError, RedisError

from proxy.core.fleet import FLEET, LEASE, Fleet
from proxy.core.formats import FORMAT, decode
from proxy.store.backend import BackendUnavailable, SwapReply, SwapRequest
from proxy.store.base import StoreError, pin_ttl

COMMAND_TIMEOUT = 0.4  # A swap may be sent twice, and both tries must add under a second to a call.
CONNECT_TIMEOUT = 2.0
LEASE_POLL = 0.25  # How often to look at an older version's leases while waiting for them to end.
CLOSE_TIMEOUT = 0.05
SENTINEL_TIMEOUT = 0.25
SENTINEL_PORT = 26379
SCRIPT = files("proxy.store").joinpath("swap.lua").read_bytes()
SCRIPT_HASH = hashlib.sha1(SCRIPT, usedforsecurity=False).hexdigest().encode()
TLS_OPTIONS = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile", "ssl_cert_reqs", "ssl_check_hostname")


class RedisBackend:
    """Talks to Redis, directly or through Sentinel. Swaps run `swap.lua`, and pins are plain keys.

    Timeouts are short and redis-py's own retries are off, so that `SharedStore` sees each failure at once.
    """

    def __init__(self, url: str, prefix: str) -> None:
        self._prefix = prefix
        self._sentinels: list[Redis] = []
        self._secrets: list[str] = []
        # Swaps are sent one at a time, so they reuse one connection.
        self._swap_connection: AbstractConnection | None = None
        try:
            self.address = urlsplit(url).netloc.rpartition("@")[2]
            self._redis = self._make_client(url)
        except ValueError, TypeError, RedisError:
            # Leave out the original error, which may quote a password that was not escaped.
            raise StoreError(
                "`state` is not a valid Redis URL: write redis://[[user]:password@]host[:port][/db], "
                "with any of / ? # @ in the password percent-encoded"
            ) from None

    def _make_client(self, url: str) -> Redis:
        parts = urlsplit(url)
        query = dict(parse_qsl(parts.query))
        tls, by_sentinel = parts.scheme.startswith("rediss"), parts.scheme.endswith("+sentinel")
        known = [*(TLS_OPTIONS if tls else ()), *(["sentinel_password"] if by_sentinel else ())]
        if query.keys() - known:
            raise StoreError(
                f"`state` has an unknown option after its `?`. {parts.scheme}:// takes "
                f"{', '.join(known) or 'none, and TLS needs rediss://'}"
            )
        username, password = (unquote(part) if part else None for part in (parts.username, parts.password))
        sentinel_password = query.get("sentinel_password")
        self._secrets = [secret for secret in (password, sentinel_password) if secret]
        typed = parse_url(f"redis://?{parts.query}")
        options: dict[str, Any] = {name: value for name, value in typed.items() if name in TLS_OPTIONS}
        # RESP3 would let the server redirect the client and lengthen its timeouts.
        options |= {"ssl": tls, "protocol": 2, "retry": Retry(NoBackoff(), 0), "socket_timeout": None}
        login: dict[str, Any] = options | {"username": username, "password": password}
        if not by_sentinel:
            host, db = parts.hostname or "localhost", int(parts.path.strip("/") or 0)
            return Redis(host=host, port=parts.port or 6379, db=db, **login)
        hosts = [urlsplit(f"//{host}") for host in self.address.split(",")]
        service, _, number = parts.path.strip("/").partition("/")
        timeouts = dict.fromkeys(("socket_timeout", "socket_connect_timeout"), SENTINEL_TIMEOUT)
        sentinel = Sentinel(
            [(host.hostname or "", host.port or SENTINEL_PORT) for host in hosts],
            sentinel_kwargs=options | timeouts | {"password": sentinel_password},
        )
        self._sentinels = sentinel.sentinels
        master: Redis = sentinel.master_for(unquote(service), db=int(number or 0), **login)
        return master

    async def _ask(self, command: Awaitable[Any], timeout: float = COMMAND_TIMEOUT) -> Any:
        """Awaits a command with a timeout. A failure becomes `BackendUnavailable`, with passwords hidden."""
        try:
            async with asyncio.timeout(timeout):
                return await command
        except (RedisError, OSError) as error:
            # After a failover, the pool's idle connections also lead to the old server.
            await _close_with_timeout(self._redis.connection_pool.disconnect(inuse_connections=False))
            cause = str(error) or f"no answer in {timeout:g} s"
            for secret in self._secrets:
                cause = cause.replace(secret, "***")
            raise BackendUnavailable(cause) from None

    async def command(self, *words: str | bytes | float, timeout: float) -> Any:
        """Sends any command. The call history uses this, on a backend of its own."""
        return await self._ask(self._redis.execute_command(*words), timeout)  # type: ignore[no-untyped-call]

    async def connect(self) -> None:
        await self._drop_swap_connection()
        key = f"{self._prefix}:format"
        found = await self._ask(self._redis.set(key, FORMAT, nx=True, get=True), CONNECT_TIMEOUT)
        if found is not None and found.isdigit() and 0 < int(found) < FORMAT:
            await self._await_older_replicas()
            # Raise the stored format, so that replicas of an older version cannot connect.
            await self._ask(self._redis.set(key, FORMAT), CONNECT_TIMEOUT)
        elif found is not None and found != b"%d" % FORMAT:
            raise BackendUnavailable(
                f"the keys under `{self._prefix}:` are in format {found.decode(errors='replace')}, and this "
                f"Tidegate reads {FORMAT}. Upgrade it, or set another `prefix`"
            )

    async def _await_older_replicas(self) -> None:
        """Waits out the leases of replicas that were killed. Raises if one is still running.

        It could not read the new format, so it would go on alone, and together they could pass a cap.
        """
        known: dict[str, float] | None = None
        for _ in range(round(LEASE / LEASE_POLL) + 1):
            data = await self._ask(self._redis.hget(f"{self._prefix}:records", FLEET))
            now, _ = await self._ask(self._redis.time())  # whole seconds, so it is rounded up below
            fleet = decode(data) if data else None
            # Another new replica may have ended its wait first, and the lease is then its own.
            is_upgraded = await self._ask(self._redis.get(f"{self._prefix}:format")) == b"%d" % FORMAT
            if is_upgraded or not (isinstance(fleet, Fleet) and fleet.alive(now + 1)):
                return
            if known is not None and any(end > known.get(name, 0.0) for name, end in fleet.replicas.items()):
                raise BackendUnavailable(
                    "replicas of an older Tidegate are using it, and cannot share counts with this one. "
                    "Stop them all, then start this one"
                )
            known = fleet.replicas
            await asyncio.sleep(LEASE_POLL)

    async def swap(self, request: SwapRequest) -> SwapReply:
        keys = ("records", "versions", "graves", f"mark:{request.replica}", "turn")
        header = f"{request.replica} {request.since} {request.last_swap} {request.serial}"
        header += f" {request.reserve_turn:d} {len(request.reads)}"
        arguments = [b"5", *[f"{self._prefix}:{key}".encode() for key in keys], header.encode()]
        arguments += map(str.encode, request.reads)
        for name, data in request.writes.items():
            arguments += name.encode(), data
        try:
            reply = await self._ask(self._run_script(arguments))
        except BackendUnavailable:
            await self._drop_swap_connection()
            raise
        outcome, now, head, last_swap = reply[0].decode().split()
        changed = {reply[at].decode(): reply[at + 1] for at in range(1, len(reply), 2)}
        return SwapReply(outcome, int(now) / 1e6, int(head), int(last_swap), changed)

    async def _run_script(self, arguments: list[bytes]) -> Any:
        if self._swap_connection is None:
            self._swap_connection = await self._redis.connection_pool.get_connection()  # type: ignore[no-untyped-call]
        try:
            return await _send(self._swap_connection, [b"EVALSHA", SCRIPT_HASH, *arguments])
        except NoScriptError:
            return await _send(self._swap_connection, [b"EVAL", SCRIPT, *arguments])

    async def _drop_swap_connection(self) -> None:
        connection, self._swap_connection = self._swap_connection, None
        if connection:
            await connection.disconnect(nowait=True)
            await self._redis.connection_pool.release(connection)

    async def pin(self, owners: dict[str, str]) -> None:
        pipeline = self._redis.pipeline(transaction=False)
        for name, owner in owners.items():
            pipeline.set(f"{self._prefix}:pin:{name}", owner, ex=pin_ttl(name))
        await self._ask(pipeline.execute())

    async def owners(self, names: Sequence[str]) -> dict[str, str]:
        found = await self._ask(self._redis.mget([f"{self._prefix}:pin:{name}" for name in names]))
        return {name: owner.decode() for name, owner in zip(names, found, strict=True) if owner}

    async def close(self) -> None:
        await self._drop_swap_connection()
        for client in (self._redis, *self._sentinels):
            await _close_with_timeout(client.aclose(close_connection_pool=True))


async def _send(connection: AbstractConnection, command: list[bytes]) -> Any:
    await connection.send_command(*command, check_health=False)
    return await connection.read_response()


async def _close_with_timeout(closing: Awaitable[None]) -> None:
    """Closes with a timeout, because TLS waits for a close_notify that a frozen server never sends."""
    with suppress(RedisError, OSError):
        await asyncio.wait_for(closing, CLOSE_TIMEOUT)
