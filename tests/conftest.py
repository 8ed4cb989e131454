"""Fixtures for tests through real sockets. Tests on a fake clock use `bench.rig.clockwork`.

sim = await provider(latency=0.1)                # a SimProvider
proxy = await tidegate(sim, other)               # route "main": a/model-a, then b/model-b
proxy = await tidegate(sim, retry={...})         # any top-level key of the file, merged in
await proxy.ask(); proxy.openai(); proxy.anthropic(); await proxy.get("/status")
"""

import os
import subprocess
import time
import uuid
from contextlib import AsyncExitStack

import pytest
import redis
from hypothesis import HealthCheck, settings

from bench.provider import SimProvider, WebhookSink
from bench.rig.process import free_port
from bench.rig.redis_server import find_redis
from tests.harness import running, settings_for

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def no_outside_settings(monkeypatch):
    """No test may reach a real provider, or anybody's running proxy, through the environment."""
    for name in list(os.environ):
        if name.upper().endswith(("_API_KEY", "_BASE_URL", "_PROXY")) or name.startswith("TIDEGATE_"):
            monkeypatch.delenv(name)


@pytest.fixture
async def stack():
    async with AsyncExitStack() as exits:
        yield exits


@pytest.fixture
def provider(stack):
    return lambda **behaviour: stack.enter_async_context(SimProvider(**behaviour))


@pytest.fixture
async def sink(stack):
    return await stack.enter_async_context(WebhookSink())


@pytest.fixture
def tidegate(stack, tmp_path):
    """Starts a proxy in this process."""

    def start(*sims, **given):
        return stack.enter_async_context(running(settings_for(*sims, **given), tmp_path))

    return start


@pytest.fixture(scope="session")
def redis_program():
    if not find_redis():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("redis-server is not installed")
    return find_redis()


@pytest.fixture(scope="session")
def redis_url(redis_program, tmp_path_factory):
    port = free_port()
    command = [redis_program, "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with subprocess.Popen(command, cwd=tmp_path_factory.mktemp("redis"), stdout=subprocess.DEVNULL) as server:
        try:
            with redis.Redis("127.0.0.1", port) as client:
                for _ in range(200):
                    try:
                        client.ping()
                        break
                    except redis.ConnectionError:
                        time.sleep(0.05)
            yield f"redis://127.0.0.1:{port}"
        finally:
            server.terminate()


@pytest.fixture
def shared_state(redis_url):
    """A value for `state` that no other test shares."""
    return {"url": redis_url, "prefix": f"t{uuid.uuid4().hex[:12]}"}


@pytest.fixture(params=["sqlite", "redis"])
def state(request, tmp_path):
    """Runs the test once on each store."""
    return request.getfixturevalue("shared_state") if request.param == "redis" else str(tmp_path / "state.db")
