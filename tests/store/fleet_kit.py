"""Whole replicas on the fake clock. They swap by the real script on a real Redis, told what time it is."""

import asyncio
import functools
import random
from contextlib import asynccontextmanager

import redis

from bench.rig import clockwork
from bench.rig.clockwork import World, on_fake_clock
from proxy.core.quota import Quota
from proxy.store.redis_link import SCRIPT, RedisLink
from proxy.store.shared import SharedStore
from tests.harness import merged

# Stands in for the two uses that the script makes of the server's clock: TIME, and a key's PX.
FAKE_CLOCK = b"""
local real, micros, ARGV = redis, tonumber(ARGV[1]), {unpack(ARGV, 2)}
local turn_ends = KEYS[5] .. '-ends'
if math.abs(tonumber(real.call('GET', turn_ends) or 0) - micros - 25000) > 25000 then
  real.call('DEL', KEYS[5])
end
local redis = {call = function(command, ...)
  local key, value, unit, life = ...
  if command == 'TIME' then
    return {math.floor(micros / 1e6), micros % 1e6}
  elseif command == 'SET' and unit == 'PX' then
    return real.call('MSET', key, value, turn_ends, string.format('%d', micros + 1000 * life))
  end
  return real.call(command, ...)
end}
"""


def on_clock(test):
    @functools.wraps(test)
    def play(**named):
        on_fake_clock(test(**named), named.get("seed", 0))

    return play


class Server:
    def __init__(self, state):
        self.url, self.prefix = state["url"], state["prefix"]
        self.client = redis.Redis.from_url(self.url, protocol=2, single_connection_client=True)
        self._script = self.client.script_load(FAKE_CLOCK + SCRIPT)
        self.skew = 0.0  # of its clock
        self.refusing = False
        self.awake = asyncio.Event()  # while it is clear, what is sent waits, and then runs
        self.awake.set()
        self.exchanges = 0

    def run(self, arguments):
        self.exchanges += 1
        micros = int(1e6 * (clockwork.now() + self.skew))
        return self.client.execute_command("EVALSHA", self._script, *arguments[:6], micros, *arguments[6:])

    def snapshot(self):
        return {key: self.client.dump(key) for key in self.client.keys(f"{self.prefix}:*")}

    def restore(self, snapshot):
        """As a failover to a standby that lagged; given nothing, as a restart."""
        for key in self.snapshot():
            self.client.delete(key)
        for key, value in snapshot.items():
            self.client.restore(key, 0, value)


class Wire(RedisLink):
    """One replica's way to the server."""

    def __init__(self, server, transit):
        super().__init__(server.url, server.prefix)
        self.server, self.transit = server, transit
        self.cut = False
        self.loses = lambda offer_has_writes: None  # "request", "reply" or nothing

    async def _travel(self, work, loss=None):
        async def arrive():
            await asyncio.sleep(self.transit * random.uniform(0.5, 1.5))
            await self.server.awake.wait()
            return work()

        if self.cut or self.server.refusing:
            raise ConnectionRefusedError("refused")
        reply = None if loss == "request" else await asyncio.shield(arrive())
        await (asyncio.Event().wait() if loss else asyncio.sleep(self.transit))
        return reply

    async def greet(self):
        await self._ask(self._travel(lambda: None))

    async def _run_script(self, arguments):
        has_writes = len(arguments) > 7
        return await self._travel(lambda: self.server.run(arguments), self.loses(has_writes))


class HostClock:
    """The event loop, on a host whose clock is off and runs a little fast or slow."""

    def __init__(self):
        self._loop = asyncio.get_running_loop()
        self._skew, self._speed = random.uniform(-600, 600), random.uniform(0.9999, 1.0001)
        self.create_future = self._loop.create_future

    def time(self):
        return self._skew + self._speed * self._loop.time()


class Replica(World):
    def __init__(self, settings, wire, providers):
        self.wire, self.store, self._calls = wire, SharedStore(wire), set()
        self.store._loop = HostClock()
        super().__init__(settings, self.store, **providers)

    def start(self, model="main", **terms):
        self._calls.add(call := asyncio.create_task(self.call(model, **terms)))
        return call

    async def kill(self):
        """Redis hears no more from it."""
        self.wire.cut = True
        await self.stop()

    async def stop(self):
        for call in self._calls:
            call.cancel()
        await asyncio.gather(*self._calls, return_exceptions=True)
        await self.__aexit__()

    @property
    def degraded(self):
        return self.store.health()["degraded"]

    @property
    def spent(self):
        """Against the only long limit."""
        view, now = self.store.view, self.store.now()
        quotas = (view.read(name, Quota) for name in view.names(Quota))
        return sum(ledger.used_at(now) for quota in quotas for ledger in quota.ledgers.values())


class Replicas(list):
    def __init__(self, server, settings, providers):
        self.server, self._settings, self._providers = server, settings, providers
        self._ever = []

    async def add(self, transit=0.0005):
        replica = Replica(self._settings, Wire(self.server, transit), self._providers)
        await replica.store.open()
        self.append(await replica.__aenter__())
        self._ever.append(replica)
        return replica

    async def kill(self, replica):
        self.remove(replica)
        await replica.kill()

    async def each(self, times=1, **terms):
        """The statuses of that many calls at once to each replica."""
        calls = [replica.start(**terms) for _ in range(times) for replica in self]
        return [reply.status for reply in await asyncio.gather(*calls)]

    @property
    def events(self):
        notices = [notice for replica in self._ever for notice in replica.notices]
        return [notice["event"] for notice in sorted(notices, key=lambda notice: notice["at"])]


@asynccontextmanager
async def replicas(state, count, a, b=None, limits=None, **settings):
    """The route `main` is a/m, which has these limits, then b/m if there is a b."""
    providers = {"a": a} | ({"b": b} if b else {})
    base = {
        "providers": {"a": {"limits": limits or {}}},
        "routes": {"main": {"targets": [f"{name}/m" for name in providers]}},
    }
    fleet = Replicas(Server(state), merged(base, settings), providers)
    with fleet.server.client:
        try:
            for _ in range(count):
                await fleet.add()
            await asyncio.sleep(0.5)  # for each to hear of the later ones
            yield fleet
        finally:
            fleet.server.awake.set()
            for replica in fleet:
                await replica.stop()
