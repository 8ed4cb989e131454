"""Builds the bytes that a simulated provider sends, with the pause before each chunk."""

import asyncio
import json
from collections import deque
from collections.abc import Callable, Mapping
from typing import get_args

from multidict import CIMultiDict

from bench.provider import Error, chat, faults, messages
from bench.provider.prompt import Api, Json
from bench.simulate.world import Fault, Odd
from proxy.gateway.upstream import TransportError

ODD = get_args(Odd)
PIECES = ("the ", "tide ", "comes ", "in")
TEXT = "".join(PIECES)
LONG_SILENCE = 40.0
ERRORS: dict[Fault, Error] = {
    "429": Error(429, "Too many requests."),
    "429-wait": Error(429, "Too many requests.", headers={"retry-after": "1"}),
    "500": Error(500),
    "503": Error(503, "Service unavailable."),
    "529": Error(529, "Overloaded", type="overloaded_error"),
    "403": Error(403, "Forbidden"),
    "no-credit": faults.NO_CREDIT,
    "bad-key": faults.BAD_KEY,
    "model-not-supported": Error(401, "Model m is not supported", type="ModelError"),
    "retired": Error(410, "This one has gone for good."),
    "overflow": Error(400, "That is more text than fits in one go."),
    "no-tools": Error(404, "No endpoints found that support tool use."),
    "filter-500": Error(500, "input new_sensitive (1026)", type="api_error"),
}
JUNK_HEADERS = {"x-ratelimit-limit-requests": "-1", "x-ratelimit-remaining-requests": "0"}
_ODD_VALUES: dict[Fault | None, bytes] = {
    "half-emoji": rb'"\ud83d"',
    "infinity": b"-Infinity",
    "bad-utf8": b'"\xff"',
}
_MESSAGE = {"id": "msg_1", "type": "message", "role": "assistant"}
Chunk = tuple[float, bytes | None]  # a pause, then bytes, or None for a reset


class Reply:
    """A response for the proxy or the SDK to read. `on_end` is told once whether it was read in full."""

    def __init__(
        self,
        status: int,
        headers: Mapping[str, str],
        chunks: list[Chunk],
        on_end: Callable[[bool], None] | None = None,
    ) -> None:
        self.status = status
        self.headers: Mapping[str, str] = CIMultiDict({"content-type": "application/json", **headers})
        self._chunks = deque(chunks)
        self._on_end = on_end

    async def read(self) -> bytes:
        if not self._chunks:
            return b""
        if pause := self._chunks[0][0]:
            await asyncio.sleep(pause)
        if (data := self._chunks[0][1]) is None:
            raise TransportError("the reply was cut off")
        self._chunks.popleft()
        if not self._chunks:
            self.close()
        return data

    def close(self) -> None:
        on_end, self._on_end = self._on_end, None
        if on_end:
            on_end(not self._chunks)


def error_reply(error: Error, api: Api) -> Reply:
    error = (api == "messages" and error.anthropic) or error
    body = messages.error_body(error) if api == "messages" else chat.error_body(error)
    return Reply(error.status, error.headers, [(0.0, json.dumps(body).encode())])


def whole(usage: Json, fault: Fault | None) -> list[Chunk]:
    content = {"type": "text", "text": TEXT} if fault == "object-content" else TEXT
    message = {"role": "assistant", "content": None if fault == "empty" else content}
    choices = [{"message": message, "finish_reason": "stop"}]
    return _unstreamed({"choices": choices, "usage": usage} | _tier(usage), fault)


def whole_message(usage: Json, fault: Fault | None) -> list[Chunk]:
    content = [] if fault == "empty" else [{"type": "text", "text": TEXT}]
    return _unstreamed(_MESSAGE | {"content": content, "stop_reason": "end_turn", "usage": usage}, fault)


def _tier(usage: Json) -> Json:
    return {"service_tier": usage["service_tier"]} if usage.get("service_tier") == "flex" else {}


def _unstreamed(reply: Json, fault: Fault | None) -> list[Chunk]:
    body = _encode(reply, fault)
    return [(0.0, body[:20]), (0.0, None)] if fault == "cut" else [(0.0, body)]


def response(name: str, usage: Json | None, searches: int = 0) -> list[Chunk]:
    """Builds a reply of the Responses API. With no usage, it is still queued."""
    message = {"type": "message", "content": [{"type": "output_text", "text": TEXT}]}
    output = [{"type": "web_search_call"}] * searches + [message] if usage else []
    body = {"id": name, "status": "completed" if usage else "queued", "output": output, "usage": usage}
    return [(0.0, _encode(body | _tier(usage or {}), None))]


def stream(usage: Json | None, fault: Fault | None, seconds: float) -> list[Chunk]:
    def event(delta: Json, finish: str | None = None) -> bytes:
        return b"data: %b\n\n" % _encode({"choices": [{"delta": delta, "finish_reason": finish}]}, fault)

    early = fault == "early-stop"
    gap = (8.0 if early else seconds) / len(PIECES)
    chunks: list[Chunk] = [(0.0, event({"role": "assistant"}, "stop" if early else None))]
    chunks += [(gap, event({"content": piece})) for piece in PIECES if fault != "empty"]
    if fault == "cut":
        return [*chunks[:2], (gap, None)]
    if fault != "no-finish":
        chunks.append((0.0, event({}, "stop")))
    if usage:
        chunks.append((0.0, b"data: %b\n\n" % _encode({"choices": [], "usage": usage} | _tier(usage), None)))
    return [*chunks, (0.0, b"data: [DONE]\n\n")]


def message_stream(usage: Json, fault: Fault | None, seconds: float) -> list[Chunk]:
    """Builds a Messages stream. It opens with its first piece of output, when the prompt has been read."""

    def event(kind: str, **fields: object) -> bytes:
        return b"event: %b\ndata: %b\n\n" % (kind.encode(), _encode({"type": kind, **fields}, fault))

    gap = seconds / len(PIECES)
    opening = _MESSAGE | {"content": [], "usage": usage | {"output_tokens": min(1, usage["output_tokens"])}}
    chunks: list[Chunk] = [(gap, event("message_start", message=opening))]
    if fault != "empty":
        chunks.append(
            (0.0, event("content_block_start", index=0, content_block={"type": "text", "text": ""}))
        )
        for index, piece in enumerate(PIECES):
            delta = event("content_block_delta", index=0, delta={"type": "text_delta", "text": piece})
            chunks.append((gap if index else 0.0, delta))
        chunks.append((0.0, event("content_block_stop", index=0)))
    if fault == "cut":
        return [*chunks[:3], (gap, None)]
    ending = event("message_delta", delta={"stop_reason": "end_turn"}, usage=usage)
    return [*chunks, (0.0, ending), (0.0, event("message_stop"))]


def _encode(body: Json, fault: Fault | None) -> bytes:
    text = json.dumps(body).encode()
    return b'{"model": %b, %b' % (_ODD_VALUES[fault], text[1:]) if fault in _ODD_VALUES else text
