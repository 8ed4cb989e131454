"""`serve --workers N`, as real processes."""

import asyncio
import json
import signal
from contextlib import suppress

import aiohttp
import psutil

from bench.rig.process import accepts, free_port, python_module, spawn
from tests.harness import client_of, command, settings_for, until

FRESH = {"connection": "close"}  # so that the kernel picks a worker anew


def written(folder, settings):
    (folder / "tidegate.yaml").write_text(json.dumps(settings))
    return folder / "tidegate.yaml"


def workers_of(child):
    return [each for each in psutil.Process(child.pid).children() if "spawn_main" in " ".join(each.cmdline())]


async def until_both_answer(client):
    seen = set()
    async with asyncio.timeout(60):
        while seen != {"0", "1"}:
            with suppress(aiohttp.ClientError):
                seen.add((await client.get("/status", headers=FRESH)).json["worker"])
            await asyncio.sleep(0.01)


async def test_workers_share_a_quota_and_a_dead_one_draws_no_calls_until_it_is_replaced(
    provider, own_redis, tmp_path
):
    sim, server, port, log = await provider(), await own_redis(), free_port(), tmp_path / "log"
    limits = {"a": {"limits": {"rpd": 5}}}
    written(tmp_path, settings_for(sim, listen=port, state=server.url, providers=limits))
    serve = spawn(python_module("proxy", "serve", "--workers", 2), log)
    async with serve as child, client_of(f"http://127.0.0.1:{port}") as client:

        async def statuses():
            return [(await client.ask(headers=FRESH)).status for _ in range(12)]

        await until_both_answer(client)
        assert await statuses() == [200] * 5 + [429] * 7
        await server.child.kill()
        workers_of(child)[0].kill()
        await until(lambda: "cannot use Redis" in log.read_text(), 60)
        assert "was ended by signal 9" in log.read_text()
        assert await statuses() == [429] * 12
        await own_redis(port=server.port)
        await until_both_answer(client)
        workers = workers_of(child)
        child.send(signal.SIGTERM)
        assert await child.process.wait() == 0
        assert [worker.is_running() for worker in workers] == [False, False]


async def test_workers_do_not_outlive_a_killed_supervisor(shared_state, tmp_path):
    port, log = free_port(), tmp_path / "log"
    written(tmp_path, {"listen": port, "state": shared_state})
    async with spawn(python_module("proxy", "serve", "--workers", 2), log) as child:
        await until(lambda: log.read_text().count("listening on") == 2, 60)
        await child.kill()
        async with asyncio.timeout(30):
            while await accepts(port):
                await asyncio.sleep(0.02)
    assert "Traceback" not in log.read_text()


async def test_workers_need_a_redis_that_answers(tmp_path):
    for state, words in (
        ("state.db", "--workers needs Redis"),
        (f"redis://127.0.0.1:{free_port()}", "cannot use"),
    ):
        config = written(tmp_path, {"listen": free_port(), "state": state})
        status, output = await command("serve", "--config", config, "--workers", 2)
        assert (status, words in output, "Traceback" in output) == (78, True, False)
