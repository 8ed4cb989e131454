"""Other gateways, each set up as well as its documentation allows, with telemetry and remote fetches off."""

import json
import re
import secrets
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import yaml

from bench.rig.plan import KEY, Endpoint, Gateway, Plan, Site, Upstream
from bench.rig.process import RigError, answers, free_port, spawn

Json = dict[str, Any]

# Neither peer queues a call, so only retries can carry it past a limit. These span about two minutes.
RETRIES = 16
RETRY_CAP = 15
# Its wheel embeds the gateway, which picks its own port.
TENSORZERO_MAIN = """
import signal, sys
from tensorzero.tensorzero import _start_http_gateway
gateway = _start_http_gateway(
    config_file=sys.argv[1], clickhouse_url=None, postgres_url=None, valkey_url=None, async_setup=False
)
print("listening at", gateway.base_url, flush=True)
signal.pause()
"""
LITELLM_LIMITS = {"rpm": "rpm", "tpm": "tpm", "concurrency": "max_parallel_requests"}
LITELLM_VARIABLES = {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_AUTOROUTER_PRESETS": "True",
    "LITELLM_LOCAL_BLOG_POSTS": "True",
    "LITELLM_LOCAL_POLICY_TEMPLATES": "True",
    "LITELLM_MODE": "PRODUCTION",
    "LITELLM_LOG": "ERROR",
    "HF_HUB_OFFLINE": "1",
}


def program(peers: Path | None, peer: str) -> Path | None:
    """The program that starts a peer, if it is installed."""
    path = peers and peers / peer / "bin" / ("litellm" if peer == "litellm" else "python")
    return path if path and path.exists() else None


def require(peers: Path | None, peer: str) -> str:
    if not (path := program(peers, peer)):
        raise RigError(f"{peer} is not installed. Give --peers a folder that holds a venv named {peer}.")
    return str(path)


@asynccontextmanager
async def tensorzero(plan: Plan, site: Site) -> AsyncIterator[Gateway]:
    config, file, log = _tensorzero_config(plan), site.file(".toml"), site.file(".log")
    file.write_text("".join(f"{name} = {_toml(value)}\n" for name, value in config.items()))

    async def address() -> str:
        found = re.search(r"listening at (\S+)\n", log.read_text(errors="replace"))
        return found[1] if found else ""

    command = [require(site.peers, "tensorzero"), "-c", TENSORZERO_MAIN, str(file)]
    async with spawn(command, log, variables={"KEY": KEY}, core=site.core) as child:
        ready_after = await child.until(address)
        url, endpoints = await address(), {}
        for name, route in plan.routes.items():
            kind = "function" if name in config["functions"] else "model"
            kind = "embedding_model" if route.embeddings else kind
            endpoints[name] = Endpoint(url, f"tensorzero::{kind}_name::{name}")
        yield Gateway(endpoints, child, ready_after=ready_after)


def _tensorzero_config(plan: Plan) -> Json:
    """Its own rate limits are left off: a call that they refuse is not retried, so it delivers fewer."""
    config: Json = {
        "gateway": {"disable_pseudonymous_usage_analytics": True, "observability": {"enabled": False}},
        "models": {},
        "object_storage": {"type": "disabled"},  # or it refuses images
        "embedding_models": {},
        "functions": {},
    }
    for name, route in plan.routes.items():
        config["embedding_models" if route.embeddings else "models"][name] = {
            "routing": [target.name for target in route.targets],
            "providers": {target.name: _tensorzero_provider(target, plan) for target in route.targets},
        }
        if plan.tuned_for == "delivery":  # only a function's variant can retry
            retries = {"num_retries": RETRIES, "max_delay_s": RETRY_CAP}
            variant = {"type": "chat_completion", "model": name, "retries": retries}
            config["functions"][name] = {"type": "chat", "variants": {"only": variant}}
    return config


def _tensorzero_provider(target: Upstream, plan: Plan) -> Json:
    provider: Json = {
        "type": target.dialect,
        "api_base": f"{target.url}/",
        "model_name": target.model,
        "api_key_location": "env::KEY",
    }
    if plan.timeout:
        millis = round(plan.timeout * 1000)
        # It has no timeout between tokens; one on the whole stream is the nearest thing.
        streaming = {"ttft_ms": millis, "total_ms": 3 * millis}
        provider["timeouts"] = {"non_streaming": {"total_ms": millis}, "streaming": streaming}
    return provider


def _toml(value: object) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{json.dumps(name)} = {_toml(item)}" for name, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_toml, value)) + "]"
    return json.dumps(value)


@asynccontextmanager
async def litellm(plan: Plan, site: Site) -> AsyncIterator[Gateway]:
    port, file = free_port(), site.file(".yaml")
    file.write_text(yaml.safe_dump(_litellm_config(plan)))
    root, key = f"http://127.0.0.1:{port}", f"sk-{secrets.token_hex(24)}"
    variables = LITELLM_VARIABLES | {"LITELLM_MASTER_KEY": key}  # it does not start without one
    command = [
        require(site.peers, "litellm"),
        "--config",
        str(file),
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        "--keepalive_timeout",  # at 5 s, it closes a connection just as the next round takes it up
        "120",
    ]
    async with spawn(command, site.file(".log"), variables=variables, core=site.core) as child:
        ready_after = await child.until(lambda: answers(f"{root}/health/liveliness"))
        yield Gateway(
            {name: Endpoint(f"{root}/v1", name, key) for name in plan.routes}, child, root, ready_after
        )


def _litellm_config(plan: Plan) -> Json:
    models, fallbacks = [], []
    for name, route in plan.routes.items():
        groups = [name, *(f"{name}-then-{target.name}" for target in route.targets[1:])]
        for group, target in zip(groups, route.targets, strict=True):
            parameters = _litellm_parameters(target, plan, last=group == groups[-1])
            models.append({"model_name": group, "litellm_params": parameters})
        if groups[1:]:
            fallbacks.append({name: groups[1:]})
    router: Json = {}
    if plan.tuned_for == "delivery":
        router = {"num_retries": RETRIES, "fallbacks": fallbacks, "context_window_fallbacks": fallbacks}
        if any(upstream.limits for upstream in plan.upstreams):
            router["optional_pre_call_checks"] = ["enforce_model_rate_limits"]
    return {"model_list": models, "router_settings": router}


def _litellm_parameters(target: Upstream, plan: Plan, *, last: bool) -> Json:
    base = target.url.removesuffix("/v1") if target.dialect == "anthropic" else target.url
    parameters: Json = {"model": f"{target.dialect}/{target.model}", "api_base": base, "api_key": KEY}
    if plan.tuned_for == "delivery":
        parameters |= {LITELLM_LIMITS[name]: amount for name, amount in target.limits.items()}
    if not last:
        parameters["num_retries"] = 0
    if plan.timeout:
        parameters |= {"timeout": plan.timeout, "stream_timeout": plan.timeout}
    return parameters
