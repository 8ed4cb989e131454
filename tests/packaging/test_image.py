"""What the Dockerfile and the compose file say, as far as it can be run with no container engine."""

import asyncio
import json
import re
import sys
from pathlib import Path

import yaml

from bench.rig.process import free_port
from proxy.config.load import parse_config
from tests.harness import command

ROOT = Path(__file__).parents[2]
DOCKERFILE = (ROOT / "Dockerfile").read_text().replace("\\\n", "")
VARIABLES = dict(re.findall(r"(TIDEGATE_\w+)=(\S+)", DOCKERFILE))


async def health(port):
    _, *arguments = json.loads(re.search(r"^HEALTHCHECK .* CMD (.*)", DOCKERFILE, re.MULTILINE)[1])
    variables = {"TIDEGATE_LISTEN": f"0.0.0.0:{port}"}
    check = await asyncio.create_subprocess_exec(sys.executable, *arguments, env=variables)
    return await check.wait()


async def test_the_health_check_needs_no_key_and_fails_with_no_proxy(tidegate):
    proxy = await tidegate(clients={"ops": "k" * 32})
    assert await health(proxy.url.rpartition(":")[2]) == 0
    assert await health(free_port()) == 1


async def test_with_no_client_the_image_says_how_to_set_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, output = await command("serve", **VARIABLES | {"TIDEGATE_STATE": ":memory:"})
    assert status == 78 and "set $TIDEGATE_KEY" in output


def test_compose_passes_all_that_its_configuration_needs():
    replica = yaml.safe_load((ROOT / "config/compose.yml").read_text())["services"]["replica-1"]
    variables = VARIABLES | {
        name: value if value and "$" not in value else f"a-long-enough-secret-for-{name}"
        for name, value in replica["environment"].items()
    }
    file = ROOT / "config" / Path(variables["TIDEGATE_CONFIG"]).name
    config = parse_config(file.read_text(), variables, str(file))
    assert replica["ports"][0].endswith(f":{config.port}")
    assert config.bounds.drain < int(replica["stop_grace_period"].removesuffix("s"))
