"""The connection to Redis: short timeouts, no hidden retries, and one script."""

import asyncio
from collections.abc import Collection, Sequence
from importlib.resources import files
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from redis.asyncio import Redis, Sentinel
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError

from proxy.core.formats import FORMAT
from proxy.store.base import PIN_LIFE, StoreError
from proxy.store.link import LinkDown, Swap

CALL_TIMEOUT = 0.5
CONNECT_TIMEOUT = 2.0
SENTINEL_PORT = 26379


class RedisLink:
    def __init__(self, url: str, prefix: str) -> None:
        self._prefix = prefix
        self._sentinels: list[Redis] = []
        parts = urlsplit(url)
        self.address = parts.netloc.rpartition("@")[2]
        try:
            self._redis = self._connect(url)
        except (ValueError, TypeError) as error:
            # The error's own text may quote a password that was not escaped.
            raise StoreError(
                "`state` is not a valid Redis URL: write redis://[[user]:password@]host[:port][/db], "
                "with any of / ? # @ in the password percent-encoded"
            ) from error
        self._script = self._redis.register_script(files("proxy.store").joinpath("swap.lua").read_text())

    def _connect(self, url: str) -> Redis:
        options: dict[str, Any] = {"retry": Retry(NoBackoff(), 0), "socket_timeout": None}
        parts = urlsplit(url)
        if not parts.scheme.endswith("+sentinel"):
            return Redis.from_url(url, **options)
        options |= dict(parse_qsl(parts.query))
        options["ssl"] = parts.scheme.startswith("rediss")
        sentinel_password = options.pop("sentinel_password", None)
        hosts = [urlsplit(f"//{host}") for host in self.address.split(",")]
        service, _, db = parts.path.strip("/").partition("/")
        sentinel = Sentinel(
            [(host.hostname or "", host.port or SENTINEL_PORT) for host in hosts],
            sentinel_kwargs=options | {"password": sentinel_password, "socket_timeout": CALL_TIMEOUT / 2},
        )
        self._sentinels = sentinel.sentinels
        username, password = (unquote(part) if part else None for part in (parts.username, parts.password))
        master: Redis = sentinel.master_for(
            unquote(service), db=int(db or 0), username=username, password=password, **options
        )
        return master

    async def _ask(self, command: Any, timeout: float = CALL_TIMEOUT) -> Any:
        try:
            async with asyncio.timeout(timeout):
                return await command
        except (RedisError, OSError) as error:
            # After a failover, the pool's other connections lead to the wrong server too.
            await self._redis.connection_pool.disconnect(inuse_connections=False)
            raise LinkDown(str(error) or f"no answer in {timeout:g} s") from error

    async def greet(self) -> None:
        key = f"{self._prefix}:format"
        found = await self._ask(self._redis.set(key, FORMAT, nx=True, get=True), CONNECT_TIMEOUT)
        if found is not None and found != b"%d" % FORMAT:
            raise LinkDown(
                f"the keys under `{self._prefix}:` are in format {found.decode(errors='replace')}, and this "
                f"Tidegate reads {FORMAT}. Upgrade it, or set another `prefix`"
            )

    async def swap(
        self,
        replica: str,
        since: int,
        mark: int,
        reads: Collection[str],
        writes: dict[str, bytes],
        insist: bool,
    ) -> Swap:
        keys = [
            f"{self._prefix}:{name}" for name in ("records", "versions", "graves", f"mark:{replica}", "turn")
        ]
        arguments: list[Any] = [since, replica, mark, int(insist), len(reads), *reads]
        for pair in writes.items():
            arguments += pair
        outcome, now, head, seen, changes = await self._ask(self._script(keys, arguments))
        changed = {name.decode(): data for name, data in zip(changes[::2], changes[1::2], strict=True)}
        return Swap(outcome.decode(), now / 1e6, head, int(seen), changed)

    async def pin(self, owners: dict[str, str]) -> None:
        pipeline = self._redis.pipeline(transaction=False)
        for name, owner in owners.items():
            pipeline.set(f"{self._prefix}:pin:{name}", owner, ex=PIN_LIFE)
        await self._ask(pipeline.execute())

    async def owners(self, names: Sequence[str]) -> dict[str, str]:
        found = await self._ask(self._redis.mget([f"{self._prefix}:pin:{name}" for name in names]))
        return {name: owner.decode() for name, owner in zip(names, found, strict=True) if owner}

    async def close(self) -> None:
        for client in (self._redis, *self._sentinels):
            await client.aclose(close_connection_pool=True)
