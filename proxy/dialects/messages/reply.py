"""Reads a provider's Messages replies, whole and streamed. The types are loose wherever providers differ."""

import re
from typing import Any

from msgspec import Raw, Struct, json

from proxy.dialects import reasoning, sse
from proxy.dialects.jsontext import dig, strings
from proxy.dialects.replies import Envelope, explains_no_output
from proxy.dialects.streams import JSON_TEXT, EventParser


class Block(Struct, gc=False):
    """A Messages content block, or a delta to one or to the message."""

    type: str = ""
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    data: Any = None
    id: str | None = None
    name: str | None = None
    input: Raw = Raw(b"{}")
    partial_json: str | None = None
    stop_reason: str | None = None
    container: Any = None

    def issued(self) -> list[str]:
        signatures = strings(self.signature, self.data if self.type == "redacted_thinking" else None)
        return [*map(reasoning.fingerprint, signatures), *strings(dig(self.container, "id"))]


class MessagesReply(Envelope, gc=False):
    content: list[Block] | None = None
    stop_reason: str | None = None
    container: Any = None

    def is_answer(self) -> bool:
        return self.content is not None or self.stop_reason is not None

    def is_empty(self) -> bool:
        has_output = any(block.text or block.type != "text" for block in self.content or ())
        return not has_output and not explains_no_output(self.stop_reason)

    def issued(self) -> list[str]:
        in_blocks = [name for block in self.content or () for name in block.issued()]
        return in_blocks + strings(dig(self.container, "id"))


class MessagesEvent(Envelope, gc=False):
    type: str = ""
    index: int = 0
    message: MessagesReply | str | None = None
    content_block: Block | None = None
    delta: Block | None = None


class TokenCount(Envelope, gc=False):
    input_tokens: int | None = None

    def is_answer(self) -> bool:
        return self.input_tokens is not None


class MessagesParser(EventParser[MessagesEvent]):
    plain = re.compile(rb'_delta", ?"(?:text|thinking|partial_json)": ?' + JSON_TEXT)
    decoder = json.Decoder(MessagesEvent)
    last_event = sse.named_event("message_stop")
    _counted = False  # the final usage has come; `message_start` has only the initial one

    def _finish_at_last_event(self) -> None:
        if self._counted:
            super()._finish_at_last_event()

    def _read(self, event: MessagesEvent, data: bytes, block: bytes) -> bytes:
        kind = event.type
        if part := event.delta or event.content_block:
            text = part.text or part.thinking or part.partial_json
            if text or (event.content_block and part.type not in ("text", "thinking")):
                self._output(text)
            if not text:
                self.issued += part.issued()
            if part.stop_reason:
                self._note_finish(part.stop_reason, self.outputs)
                self.finished = True
        if kind == "message_start" and isinstance(event.message, MessagesReply):
            self.model = event.message.model
            self._count(event.message.usage)
            self.issued += event.message.issued()
        elif kind == "message_delta":
            self._count(event.usage)
            self._counted = bool(event.usage)
        elif kind == "message_stop":
            self._finish_at_last_event()
            return self._end(block + b"\n\n")
        elif kind == "ping":
            return self._ping(block)
        elif kind == "error":
            self._fail(data)
            return b""
        return self._pass(event, block)

    def _count(self, usage: object) -> None:
        """Merges in new usage. Later counts are totals, and may omit or zero what has not changed."""
        if isinstance(usage, dict):
            known = self._reported = self._reported or {}
            known |= {name: n for name, n in usage.items() if n or name not in known}
            if self.finished:
                self.usage = self.usage_so_far
