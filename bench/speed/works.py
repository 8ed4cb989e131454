"""The calls that are timed, and the routes that carry them."""

from dataclasses import dataclass, replace

import msgspec

from bench.rig import bodies
from bench.rig.gateways import PEERS, serves
from bench.rig.generator import Request, call_headers
from bench.rig.plan import PATHS, Api, Gateway, Plan, Route, Upstream
from bench.speed.upstream import EVENTS, PACED_MODEL

AMPLE = {"rpm": 10**9, "tpm": 10**12, "concurrency": 10_000}  # counted on every call, and never reached
OWN_ROUTES = ("buffered-paced", "capped")  # the peers would run them as plain ones


@dataclass(frozen=True)
class Work:
    about: str
    route: str = "openai"
    api: Api = "chat"
    size: int = 2000
    stream: bool = False
    steps: int = 0  # of a tool loop
    image: int = 0  # bytes of base64
    empty_turns: int = 0  # which a peer may refuse
    heavy: bool = False  # sent one at a time, while small calls watch for stalls

    @property
    def paced(self) -> bool:
        return self.route.endswith("-paced")

    @property
    def units(self) -> int:
        """What one call's CPU is divided by."""
        return EVENTS if self.stream else 1

    @property
    def translated(self) -> bool:
        return self.route.startswith("anthropic") and self.api != "messages"

    def suits(self, contender: str) -> bool:
        if contender == "relay" and self.translated:
            return False
        if contender in PEERS and (self.route in OWN_ROUTES or self.empty_turns):
            return False
        return serves(contender, self.api)

    def request(self, gateway: Gateway, seed: int) -> Request:
        endpoint = gateway.endpoints[self.route]
        api = "messages" if self.translated and gateway.child is None else self.api
        body = self._body(api, seed) | {"model": endpoint.model}
        return Request(endpoint.url + PATHS[api], msgspec.json.encode(body), call_headers(endpoint.key))

    def _body(self, api: Api, seed: int) -> bodies.Json:
        if self.image:
            return bodies.with_image(self.image, seed=seed)
        if self.empty_turns:
            return bodies.empty_turns(self.empty_turns)
        if self.steps:
            return bodies.tool_loop(api, self.size, self.steps, seed=seed)
        return bodies.conversation(api, self.size, seed=seed, stream=self.stream)


SMALL = Work("2 kB call")
WORKS = {
    "small": SMALL,
    "large": Work("250 kB call", size=250_000),
    "event": Work("streamed event", "openai-paced", stream=True),
    "burst": Work("streamed event, all sent at once", stream=True),
    "translated-small": Work("2 kB call, Chat to Messages", "anthropic"),
    "translated-large": Work("250 kB call, Chat to Messages", "anthropic", size=250_000),
    "translated-event": Work("streamed event, Messages to Chat", "anthropic-paced", stream=True),
    "capped": Work("2 kB call under a daily cap", "capped"),
    "responses": Work("2 kB call, Responses", api="responses"),
    "responses-event": Work("streamed event, Responses", "openai-paced", "responses", stream=True),
    "messages": Work("2 kB call, Messages", "anthropic", "messages"),
    "messages-event": Work("streamed event, Messages", "anthropic-paced", "messages", stream=True),
    "agent": Work("250 kB tool loop", size=250_000, steps=60),
    "agent-responses": Work("250 kB tool loop, Responses", api="responses", size=250_000, steps=60),
    "agent-messages": Work("250 kB tool loop, Messages", "anthropic", "messages", size=250_000, steps=60),
    "translated-agent": Work("250 kB tool loop, Chat to Messages", "anthropic", size=250_000, steps=60),
    "embeddings": Work("20 MB embeddings reply", "embeddings", "embeddings", heavy=True),
    "image": Work("10 MB image", image=10_000_000, heavy=True),
    "translated-image": Work("60 MB image, Chat to Messages", "anthropic", image=60_000_000, heavy=True),
    "translated-steps": Work("5,000 tool steps, Chat to Messages", "anthropic", steps=5000, heavy=True),
    "empty-turns": Work(
        "a million empty turns, Chat to Messages", "anthropic", empty_turns=10**6, heavy=True
    ),
    "buffer": Work("streamed event, buffer: true", "buffered-paced", stream=True),
}


def plan(url: str) -> Plan:
    routes: dict[str, Route] = {}
    for upstream in (Upstream("gpt", url, "openai", AMPLE), Upstream("claude", url, "anthropic", AMPLE)):
        routes[upstream.dialect] = Route((upstream,))
        routes[f"{upstream.dialect}-paced"] = Route((replace(upstream, model=PACED_MODEL),))
    routes["buffered-paced"] = replace(routes["openai-paced"], buffer=True)
    routes["capped"] = Route((Upstream("capped", url, "openai", AMPLE | {"rpd": 10**9}),))
    routes["embeddings"] = replace(routes["openai"], embeddings=True)
    return Plan(routes, tuned_for="speed")
