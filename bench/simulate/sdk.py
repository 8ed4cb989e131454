"""A caller that retries as the official SDKs do by default, at a small part of their cost in CPU."""

import asyncio
import json
import random
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field

from bench.provider.prompt import Api, Json
from bench.simulate.provider import elapsed
from bench.simulate.replies import TEXT
from bench.simulate.world import Callers
from proxy.gateway.upstream import Response, TransportError

ATTEMPTS = 3
POLL_EVERY = 7.0
LONGEST_RETRY_AFTER = 120.0
MARK = {"cache_control": {"type": "ephemeral"}}
Send = Callable[[Json, Callers, int], Awaitable[Response]]  # the last argument counts the SDK's retries


@dataclass
class Outcome:
    """How one call ended, as its caller saw it."""

    call: str
    callers: Callers
    start: float
    end: float = 0.0
    delivered: bool = False
    truncated: bool = False  # part of an answer came, with no error
    error: str = ""
    target: str | None = None
    ids: tuple[str, ...] = field(default=(), compare=False)  # under which the proxy reported its attempts

    @property
    def took(self) -> float:
        return self.end - self.start


async def call(send: Send, name: str, callers: Callers, earlier: Sequence[str] = ()) -> Outcome:
    """Makes one call. `earlier` names the calls that came before it in its conversation."""
    outcome = Outcome(name, callers, elapsed())
    body = _request(name, callers, earlier)
    try:
        async with asyncio.timeout(callers.leave_after):
            for retries in range(ATTEMPTS):
                wait = await _attempt(send, body, outcome, retries)
                if wait is None or retries == ATTEMPTS - 1:
                    break
                await asyncio.sleep(wait or 0.5 * 2**retries * random.uniform(0.75, 1))
    except TimeoutError:
        outcome.error = "the caller left"
    outcome.end = elapsed()
    return outcome


def api_of(callers: Callers) -> Api:
    if callers.work in ("chat", "priority", "flex"):
        return "chat"
    return "messages" if callers.work == "messages" else "responses"


def _request(name: str, callers: Callers, earlier: Sequence[str]) -> Json:
    text, work = name + " the" * callers.words, callers.work
    system = "sea " * callers.context
    turns: list[Json] = []
    if callers.trace is not None:
        label = f"[cron:{callers.job} job{callers.job}] Begin."
        turns += [{"role": "user", "content": label}, {"role": "assistant", "content": TEXT}]
    for each in earlier if callers.grows else ():
        turns += [
            {"role": "user", "content": each + " the" * callers.words},
            {"role": "assistant", "content": TEXT},
        ]
    turns.append({"role": "user", "content": text})
    if work == "messages":
        body: Json = {"messages": turns, "stream": callers.stream, "max_tokens": callers.max_tokens or 4096}
        body |= {"system": [{"type": "text", "text": system} | MARK]} if system else {}
        body |= MARK if callers.grows else {}
    elif api_of(callers) == "chat":
        body = {"messages": [{"role": "system", "content": system}, *turns] if system else turns}
        body |= {"stream": callers.stream, "max_tokens": callers.max_tokens}
        body |= {"service_tier": None if work == "chat" else work}
    else:
        body = {"input": text, "max_output_tokens": callers.max_tokens}
        body |= {"tools": [{"type": "web_search"}]} if work == "search" else {"background": True}
    return {"model": callers.model} | {key: value for key, value in body.items() if value is not None}


async def _attempt(send: Send, body: Json, outcome: Outcome, retries: int) -> float | None:
    """Returns the wait before a retry (0 for the SDK's own backoff), or None if there will be none."""
    callers, data, streaming = outcome.callers, b"", False
    try:
        reply = await asyncio.wait_for(send(body, callers, retries), callers.timeout)
        outcome.ids += (reply.headers.get("x-tidegate-request-id", ""),)
        streaming = callers.stream and reply.status == 200
        with closing(reply):
            while chunk := await asyncio.wait_for(reply.read(), callers.timeout):
                data += chunk
    except (TimeoutError, TransportError) as error:
        outcome.error = repr(error)
        return None if streaming else 0.0
    if reply.status != 200:
        outcome.error = f"{reply.status} {reply.headers.get('x-tidegate-reason', '')} {data.decode()}"
        return _retry_wait(reply.status, reply.headers)
    if "messages" not in body:
        response = json.loads(data)
        outcome.delivered = response["status"] == "completed" or callers.work == "forgotten"
        if not outcome.delivered:
            await asyncio.sleep(POLL_EVERY)
            await _attempt(send, {"poll": response["id"]}, outcome, 0)
        return None
    read = _read_message if callers.work == "messages" else _read_chat
    text, outcome.error = read(data.decode(errors="replace"), streaming)
    outcome.delivered, outcome.target = (
        text == TEXT and not outcome.error,
        reply.headers.get("x-tidegate-target"),
    )
    outcome.truncated = text not in ("", TEXT) and not outcome.error
    return None


def _retry_wait(status: int, headers: Mapping[str, str]) -> float | None:
    told = headers.get("x-should-retry")
    if told == "false" or not (told == "true" or status in (408, 409, 429) or status >= 500):
        return None
    wait = float(headers.get("retry-after", 0))
    return wait if wait <= LONGEST_RETRY_AFTER else None


def _events(data: str) -> tuple[list[Json], str]:
    """Returns a stream's events, and the error that the SDK would raise."""
    events = [json.loads(line[6:]) for line in data.split("\n") if line.startswith("data: {")]
    return events, next((str(event["error"]) for event in events if "error" in event), "")


def _read_message(data: str, streaming: bool) -> tuple[str, str]:
    """Returns the text of a Messages reply, and the error that the SDK would raise."""
    if not streaming:
        return "".join(block.get("text", "") for block in json.loads(data)["content"]), ""
    events, error = _events(data)
    return "".join(event.get("delta", {}).get("text", "") for event in events), error


def _read_chat(data: str, streaming: bool) -> tuple[str, str]:
    """Returns the text of a Chat Completions reply, and the error that the SDK would raise."""
    if not streaming:
        content = json.loads(data)["choices"][0]["message"]["content"] or ""
        return content["text"] if isinstance(content, dict) else content, ""
    events, error = _events(data)
    deltas = [choice["delta"] for event in events for choice in event.get("choices", ())]
    return "".join(delta.get("content", "") for delta in deltas), error
