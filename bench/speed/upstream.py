"""A provider that answers at once, from bytes made in advance: `python -m bench.speed.upstream PORT`."""

import asyncio
import json
import random
import sys
from functools import cache

import msgspec
import uvloop
from aiohttp import web

from bench.provider.answer import Answer, stock_text
from bench.provider.loopback import LoopbackServer
from bench.provider.prompt import Api, Prompt
from bench.provider.server import PATHS, SHAPES

PACED_MODEL = "sim-paced"  # its events come one at a time, as a real model's do
EVENT_GAP = 0.002
EVENTS = 250
REPLY_TOKENS = 60
EMBEDDINGS_BYTES = 20_000_000
HEAVY_BODY = 1_000_000
DIMENSIONS = 1536
LIMIT_HEADERS = {
    "x-ratelimit-limit-requests": "1000000000",
    "x-ratelimit-remaining-requests": "999999999",
    "x-ratelimit-reset-requests": "1ms",
    "x-ratelimit-limit-tokens": "1000000000000",
    "x-ratelimit-remaining-tokens": "999999999000",
    "x-ratelimit-reset-tokens": "1ms",
}


class StreamOptions(msgspec.Struct):
    include_usage: bool = False


class Asked(msgspec.Struct):
    model: str
    stream: bool = False
    stream_options: StreamOptions | None = None


ASKED = msgspec.json.Decoder(Asked)


def _prompt(model: str, with_usage: bool = True) -> Prompt:
    return Prompt({"stream_options": {"include_usage": with_usage}}, model, False, 500, None)


@cache
def whole_reply(api: Api, model: str) -> bytes:
    if api in SHAPES:
        return json.dumps(SHAPES[api].whole(_prompt(model), Answer(stock_text(REPLY_TOKENS)))).encode()
    chance = random.Random(0)
    vector = msgspec.json.encode([round(chance.uniform(-0.1, 0.1), 9) for _ in range(DIMENSIONS)])
    data = [
        {"object": "embedding", "index": index, "embedding": msgspec.Raw(vector)}
        for index in range(EMBEDDINGS_BYTES // len(vector))
    ]
    usage = {"prompt_tokens": 500, "total_tokens": 500}
    return msgspec.json.encode({"object": "list", "data": data, "model": model, "usage": usage})


@cache
def events(api: Api, model: str, with_usage: bool) -> list[bytes]:
    return [
        event.data for event in SHAPES[api].stream(_prompt(model, with_usage), Answer(stock_text(EVENTS)))
    ]


async def _read(request: web.Request) -> Asked:
    if (request.content_length or 0) < HEAVY_BODY:
        return ASKED.decode(await request.read())
    async for _ in request.content.iter_any():  # to decode it would stall the calls that watch for stalls
        pass
    return Asked("sim")


class InstantProvider(LoopbackServer):
    async def handle(self, request: web.Request) -> web.StreamResponse:
        api = PATHS[request.path.removeprefix("/v1")]
        if api == "models":
            return web.json_response({"object": "list", "data": [{"id": "sim", "object": "model"}]})
        asked = await _read(request)
        if not asked.stream:
            body = whole_reply(api, asked.model)
            return web.Response(body=body, content_type="application/json", headers=LIMIT_HEADERS)
        response = web.StreamResponse(headers={"content-type": "text/event-stream", **LIMIT_HEADERS})
        await response.prepare(request)
        for event in events(
            api, asked.model, bool(asked.stream_options and asked.stream_options.include_usage)
        ):
            await response.write(event)
            if asked.model == PACED_MODEL:
                await asyncio.sleep(EVENT_GAP)
        return response


async def serve(port: int) -> None:
    async with InstantProvider(port):
        await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(serve(int(sys.argv[1])))
