"""What a gateway is to do, in terms that any gateway's configuration can be written from."""

import ipaddress
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

from bench.rig.process import Child

Api = Literal["chat", "responses", "messages", "embeddings"]
Dialect = Literal["openai", "anthropic"]

KEY = "simulated-key"
PATHS: dict[Api, str] = {
    "chat": "/chat/completions",
    "responses": "/responses",
    "messages": "/messages",
    "embeddings": "/embeddings",
}


def is_loopback(url: str) -> bool:
    try:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or "@" in parts.netloc:
            return False
        return parts.hostname == "localhost" or ipaddress.ip_address(parts.hostname or "").is_loopback
    except ValueError:
        return False


def dialect_of(api: Api) -> Dialect:
    return "anthropic" if api == "messages" else "openai"


@dataclass(frozen=True)
class Upstream:
    name: str
    url: str  # ends in /v1
    preset: Dialect | None = None  # None is an unknown server that speaks Chat Completions
    limits: Mapping[str, int] = field(default_factory=dict)  # as declared: rpm, tpm, concurrency
    model: str = "sim"

    def __post_init__(self) -> None:
        if not is_loopback(self.url):
            raise ValueError(f"{self.url} is not on loopback")

    @property
    def dialect(self) -> Dialect:
        return self.preset or "openai"


@dataclass(frozen=True)
class Route:
    targets: tuple[Upstream, ...]
    buffer: bool = False
    embeddings: bool = False


@dataclass(frozen=True)
class Plan:
    routes: Mapping[str, Route]
    timeout: float | None = None  # for a first token, and between tokens
    notify: str | None = None
    redis: str | None = None
    tuned_for: Literal["delivery", "speed"] = "delivery"  # peers retry and limit only for delivery

    @property
    def upstreams(self) -> list[Upstream]:
        named = {(each.name, each.model): each for route in self.routes.values() for each in route.targets}
        return list(named.values())


@dataclass(frozen=True)
class Site:
    """Where a gateway runs. One that starts again at the same site finds its old state."""

    folder: Path
    name: str
    core: int | None = None
    peers: Path | None = None

    def file(self, suffix: str) -> Path:
        return self.folder / f"{self.name}{suffix}"


@dataclass(frozen=True)
class Endpoint:
    url: str  # ends in /v1
    model: str
    key: str = KEY


@dataclass(frozen=True)
class Gateway:
    endpoints: Mapping[str, Endpoint]  # by route
    child: Child | None = None  # None when calls go straight to the provider
    root: str = ""
    ready_after: float = 0.0

    @property
    def process(self) -> Child:
        assert self.child, "a direct call goes through no process"
        return self.child
