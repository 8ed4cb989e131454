"""Real connections to a real Redis: logging in, and losing it."""

import asyncio
import signal
import time
import traceback
from urllib.parse import quote

import pytest
import trustme

from bench.provider import Raw, Wall
from bench.rig.process import free_port
from proxy.app import open_store
from proxy.config.model import RedisState
from proxy.core.fleet import FLEET, Fleet
from proxy.core.formats import encode
from proxy.core.state import ScopeState
from proxy.store.backend import BackendUnavailable
from proxy.store.base import StoreError
from proxy.store.redis_backend import RedisBackend
from tests.harness import command, until
from tests.resets import resets_in
from tests.store.operations import Count

PASSWORD = "s3cret/p@ss"


async def refusal(url, prefix="tidegate"):
    """Returns the start-up error, after checking that it does not show the password."""
    with pytest.raises(StoreError) as raised:
        await open_store(RedisState(url=url, prefix=prefix))
    causes = [raised.value, *filter(None, [raised.value.__cause__])]
    assert "s3cret" not in "".join(
        line for cause in causes for line in traceback.format_exception_only(cause)
    )
    return str(raised.value)


async def works(url):
    store = await open_store(RedisState(url=url))
    await store.sync()
    degraded = store.health().degraded
    await store.close()
    return not degraded


async def until_degraded(proxies, degraded=True):
    await until(lambda: all(each.service.store.health().degraded == degraded for each in proxies), 30)


async def until_spent(proxies, calls):
    def spent(store):
        ledgers = (
            store.view.current[name].counters.ledgers.values() for name in store.view.names(ScopeState)
        )
        return sum(ledger.used_at(store.now()) for group in ledgers for ledger in group)

    await until(lambda: all(spent(each.service.store) == calls for each in proxies), 30)


@pytest.fixture
def pair(provider, tidegate):
    """Two replicas, on a route whose first target is held and whose second has had 2 of its 20 calls."""

    async def start(url):
        a, b = await provider(), await provider()
        a.fail(Wall(3 * 86400))
        proxies = [
            await tidegate(a, b, state=url, providers={"b": {"limits": {"rpd": 20}}}) for _ in range(2)
        ]
        for proxy in proxies:
            assert (await proxy.ask()).target == "b/model-b"
        await until_spent(proxies, 2)
        return a, proxies

    return start


async def test_a_password_or_a_user_logs_in_and_a_wrong_one_is_not_shown(own_redis):
    server = await own_redis(
        f"requirepass {PASSWORD}", f"user gate on >{PASSWORD} ~tidegate:* +@all -@dangerous"
    )
    address, password = f"127.0.0.1:{server.port}", quote(PASSWORD, safe="")
    assert await works(f"redis://:{password}@{address}/3")
    assert await works(f"redis://gate:{password}@{address}")
    assert "invalid username-password" in await refusal(f"redis://:{password}x@{address}")
    assert "uthenticat" in await refusal(f"redis://{address}")
    assert "permissions" in await refusal(f"redis://gate:{password}@{address}", "other")
    assert "percent-encoded" in await refusal(f"redis://:{PASSWORD}@{address}")
    assert "unknown option" in await refusal(f"redis://{address}?password={password}")


async def test_start_up_with_no_redis_exits_78_and_hides_the_password(tmp_path):
    address = f"127.0.0.1:{free_port()}"
    (config := tmp_path / "t.yaml").write_text(
        f"{{listen: '127.0.0.1:0', state: 'redis://:s3cret@{address}'}}"
    )
    status, output = await command("serve", "--config", config)
    assert (status, f"cannot use Redis at {address}" in output, "s3cret" in output) == (78, True, False)


async def test_start_up_does_not_hang_on_a_frozen_redis(own_redis, monkeypatch):
    monkeypatch.setattr("proxy.store.redis_backend.CONNECT_TIMEOUT", 0.1)
    server = await own_redis()
    server.child.send(signal.SIGSTOP)
    assert "no answer in 0.1 s" in await refusal(server.url)


@pytest.fixture
async def tls_redis(own_redis, tmp_path):
    """A server, its URL, and the query with which it lets a client in."""
    authority, ca, pem = trustme.CA(), tmp_path / "ca.pem", tmp_path / "own.pem"
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    files = (f"tls-cert-file {pem}", f"tls-key-file {pem}", f"tls-ca-cert-file {ca}")
    server = await own_redis("port 0", "tls-port {port}", *files)
    return (
        server,
        f"rediss://127.0.0.1:{server.port}",
        f"ssl_ca_certs={ca}&ssl_certfile={pem}&ssl_keyfile={pem}",
    )


async def test_tls_checks_the_server_and_can_show_a_certificate(tls_redis, tmp_path):
    _, url, query = tls_redis
    assert "certificate verify failed" in await refusal(url)
    assert await works(f"{url}?{query}")
    assert "cannot use Redis" in await refusal(f"{url}?ssl_ca_certs={tmp_path}/missing.pem")


@pytest.mark.parametrize("asks", [True, False], ids=["asking", "closing"])
async def test_a_frozen_server_is_not_waited_for_to_end_tls(tls_redis, asks):
    server, url, query = tls_redis
    backend = RedisBackend(f"{url}?{query}", "tidegate")
    await asyncio.gather(backend.connect(), backend.connect())  # Opens two connections, so one is left idle.
    server.child.send(signal.SIGSTOP)
    if asks:
        with pytest.raises(BackendUnavailable, match="no answer"):
            await backend.owners(["file-1"])
    await backend.close()


async def test_fleets_with_different_prefixes_share_nothing(own_redis, provider, tidegate):
    server, sim = await own_redis(), await provider()
    statuses = []
    for prefix in ("blue", "blue", "green"):
        state = {"url": server.url, "prefix": prefix}
        proxy = await tidegate(sim, state=state, providers={"a": {"limits": {"rpd": 1}}})
        statuses.append((await proxy.ask()).status)
    assert statuses == [200, 429, 200]
    assert {key.partition(b":")[0] for key in server.command("KEYS", "*")} == {b"blue", b"green"}


async def test_a_running_replica_of_an_older_format_keeps_a_new_one_from_starting(own_redis):
    server = await own_redis()
    old = await open_store(RedisState(url=server.url))
    server.command("SET", "tidegate:format", 1)
    assert "Stop them all" in await refusal(server.url)
    assert server.command("GET", "tidegate:format") == b"1"
    await old.close()
    new = await open_store(RedisState(url=server.url))
    await new.close()
    assert server.command("GET", "tidegate:format") == b"2"


async def test_new_replicas_that_wait_for_a_dead_old_one_all_start(own_redis):
    server = await own_redis()
    server.command("SET", "tidegate:format", 1)
    server.command("HSET", "tidegate:records", FLEET, encode(Fleet({"dead": time.time() + 1.5})))

    async def start(after):
        await asyncio.sleep(after)
        return await open_store(RedisState(url=server.url))

    stores = await asyncio.gather(*map(start, (0, 0.08, 0.16)))
    await asyncio.gather(*(store.close() for store in stores))
    assert server.command("GET", "tidegate:format") == b"2"


async def test_a_newer_format_is_refused_and_left_as_it_was(own_redis):
    server = await own_redis()
    server.command("SET", "tidegate:format", 3)
    assert "are in format 3" in await refusal(server.url)
    assert (server.command("DBSIZE"), server.command("GET", "tidegate:format")) == (1, b"3")


@pytest.mark.parametrize("fault", ["frozen", "restarted empty", "out of memory"])
async def test_calls_holds_and_counts_outlast_a_fault(own_redis, pair, tidegate, caplog, fault):
    server = await own_redis()
    walled, proxies = await pair(server.url)
    if fault == "frozen":
        server.child.send(signal.SIGSTOP)
    elif fault == "restarted empty":
        await server.child.kill()
    else:
        server.command("CONFIG", "SET", "maxmemory", 1)
    for proxy in proxies:
        assert (await proxy.ask()).target == "b/model-b"
        assert (await proxy.get("/status")).json["store"]["degraded"]
    assert "degraded: Redis at" in caplog.text
    if fault == "frozen":
        server.child.send(signal.SIGCONT)
    elif fault == "restarted empty":
        await own_redis(port=server.port)
    else:
        server.command("CONFIG", "SET", "maxmemory", 0)
    await until_degraded(proxies, False)
    newcomer = await tidegate(walled, state=server.url)
    await until_spent([*proxies, newcomer], 4)
    assert ((await newcomer.ask()).status, len(walled.calls)) == (429, 1)


async def test_a_flushed_redis_is_given_its_records_and_pins_again(own_redis, pair):
    server = await own_redis()
    _, proxies = await pair(server.url)
    await proxies[0].service.store.pin(["file-1"], "a/1")
    server.command("FLUSHALL")
    await until(lambda: server.command("EXISTS", "tidegate:pin:file-1", "tidegate:format") == 2)
    assert await proxies[1].service.store.owners(["file-1"]) == {"file-1": "a/1"}
    await proxies[1].ask()
    await until_spent(proxies, 3)


async def test_replicas_follow_a_failover_by_sentinel(own_redis, pair):
    login = ("requirepass s3cret", "masterauth s3cret", "repl-diskless-sync-delay 0")
    first = await own_redis(*login)
    second = await own_redis(*login, f"replicaof 127.0.0.1 {first.port}")
    await until(lambda: second.command("ROLE", password="s3cret")[3] == b"connected", 30)
    sentinel = await own_redis(
        "requirepass s3cret-too",
        f"sentinel monitor quota 127.0.0.1 {first.port} 1",
        "sentinel auth-pass quota s3cret",
        "sentinel down-after-milliseconds quota 1000",
        "sentinel failover-timeout quota 2000",
        f"sentinel known-replica quota 127.0.0.1 {second.port}",
        sentinel=True,
    )
    sentinels = f"redis+sentinel://:s3cret@127.0.0.1:{free_port()},127.0.0.1:{sentinel.port}"
    assert "No master found" in await refusal(f"{sentinels}/typo?sentinel_password=s3cret-too")
    assert "cannot use Redis" in await refusal(f"{sentinels}/quota?sentinel_password=s3cret-not")
    walled, proxies = await pair(f"{sentinels}/quota?sentinel_password=s3cret-too")
    await first.child.kill()
    assert [(await proxy.ask()).target for proxy in proxies] == ["b/model-b"] * 2
    await until(lambda: second.command("ROLE", password="s3cret")[0] == b"master", 60)
    await until_degraded(proxies, False)
    await until_spent(proxies, 4)
    assert len(walled.calls) == 1


@pytest.mark.parametrize("skew", [-600, 600])
async def test_a_hosts_own_clock_does_not_move_a_hold(provider, tidegate, shared_state, monkeypatch, skew):
    sim, true_time = await provider(), time.time
    sim.script(Raw(429, {"error": {"type": "usage_limit_reached", "resets_in_seconds": 7200}}))
    sound = await tidegate(sim, state=shared_state)
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: true_time() + skew)
        await (await tidegate(sim, state=shared_state)).ask()
    assert resets_in((await sound.ask()).headers) == pytest.approx(7260, abs=60)


async def test_replicas_that_race_lose_no_change(shared_state, stack):
    stores = [await open_store(RedisState(**shared_state)) for _ in range(4)]
    for store in stores:
        stack.push_async_callback(store.close)

    async def count(store):
        return [await store.apply(Count()) for _ in range(25)]

    counts = await asyncio.gather(*map(count, stores))
    assert sorted(number for each in counts for number in each) == list(range(1, 101))
    assert sum(store.health().lost_swaps for store in stores) > 0
