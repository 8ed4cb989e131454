"""Reads a provider's Chat replies, whole and streamed. The types are loose wherever providers differ."""

import re
from typing import Any

from msgspec import Struct, json

from proxy.dialects import reasoning, sse
from proxy.dialects.chat.conversation import call_signature, detail_signatures
from proxy.dialects.jsontext import dig, is_blank
from proxy.dialects.replies import Envelope, bad_reply, error_in, explains_no_output, restated
from proxy.dialects.streams import JSON_TEXT, EventParser
from proxy.dialects.translation import ReplyDecoder

_FAILED_FINISHES = ("error", "abort", "network_error", "insufficient_system_resource")


class ChatFunction(Struct, gc=False):
    name: str | None = None
    arguments: Any = None


class ChatCall(Struct, gc=False):
    index: int | None = None
    id: str | None = None
    function: ChatFunction | None = None
    extra_content: Any = None


class ChatMessage(Struct, gc=False):
    content: Any = None  # text or a list of parts; some servers send one part, or a bare number
    refusal: str | None = None
    reasoning_content: Any = None
    reasoning: Any = None
    reasoning_details: Any = None
    tool_calls: list[ChatCall] | None = None
    function_call: Any = None
    audio: Any = None
    images: Any = None

    def output(self) -> object:
        """Returns any output other than tool calls, or a falsy value if there is none."""
        text = self.content or self.reasoning_content or self.reasoning or self.refusal or self.content == 0
        others = (self.function_call, self.audio, self.images, self.reasoning_details)
        return text or next((other for other in others if not is_blank(other)), None)

    def issued(self) -> list[str]:
        signatures = detail_signatures(self.reasoning_details) if self.reasoning_details else []
        for call in self.tool_calls or ():
            signatures += call_signature(call.extra_content)
        return list(map(reasoning.fingerprint, signatures))


class ChatChoice(Struct, gc=False):
    index: int | None = None
    message: ChatMessage | None = None
    delta: ChatMessage | None = None
    finish_reason: str | None = None
    error: Any = None
    usage: Any = None


class ChatReply(Envelope, gc=False):
    """A completion, or one chunk of it."""

    choices: list[ChatChoice] | None = None
    x_groq: Any = None
    prompt_filter_results: Any = None

    def failure(self) -> bytes | None:
        if (self.error or self.base_resp) and (error := Envelope.failure(self)):
            return error
        if self.x_groq and (stopped := dig(self.x_groq, "error")):
            return restated(stopped)
        for choice in self.choices or ():
            if choice.error:
                return restated(choice.error)
            if choice.finish_reason in _FAILED_FINISHES:
                return bad_reply(f"the provider ended its answer with `{choice.finish_reason}`")
        return None

    def is_answer(self) -> bool:
        """A filtered reply counts too. It has a finish reason and no message, or no choice at all."""
        if not self.choices:
            return self.choices is not None and bool(self.usage or self.prompt_filter_results)
        return all(choice.message or choice.finish_reason for choice in self.choices)

    def is_empty(self) -> bool:
        if not self.choices:
            return not self.prompt_filter_results
        for choice in self.choices:
            has_output = choice.message and (choice.message.tool_calls or choice.message.output())
            if has_output or explains_no_output(choice.finish_reason):
                return False
        return True

    def issued(self) -> list[str]:
        return [name for choice in self.choices or () if choice.message for name in choice.message.issued()]


class ChatParser(EventParser[ChatReply]):
    plain = re.compile(
        rb'"(?:(?:content|reasoning_content|reasoning|arguments)": ?'
        + JSON_TEXT
        + rb"|(?:finish_reason|usage|error"
        rb'|base_resp|extra_content|signature|data)"\s*+:\s*+(?!null))'
    )
    decoder = json.Decoder(ChatReply)
    last_event = b"data: [DONE]\n\n"

    def __init__(self, translator: ReplyDecoder | None = None, choices: int = 1, hide_usage: bool = False):
        super().__init__(translator)
        self._fast_path = self._fast_path and choices == 1
        self._choices = choices
        self._hide_usage = hide_usage
        self._begun: set[int] = set()
        self._ended: set[int] = set()

    def _read(self, event: ChatReply, data: bytes, block: bytes) -> bytes:
        usage = event.usage or (event.x_groq and dig(event.x_groq, "usage"))
        if event.choices is None and not usage and (error := error_in(data)):
            self._fail(error)
            return b""
        for choice in event.choices or ():
            self._begun.add(choice.index or 0)
            outputs = self.outputs
            if choice.delta:
                self._read_delta(choice.delta)
            if choice.finish_reason:
                self._note_finish(choice.finish_reason, outputs)
                self._ended.add(choice.index or 0)
                self.finished = len(self._ended) >= self._choices
            usage = usage or choice.usage
        self._tier, self.model = event.service_tier or self._tier, event.model or self.model
        if usage or (self._reported and self.finished):
            self._reported = usage or self._reported
            if self.finished:
                self.usage = self.usage_so_far
            if usage and self._hide_usage and not event.choices:
                return b""
        return self._pass(event, block)

    def _read_delta(self, delta: ChatMessage) -> None:
        if output := delta.output():
            self._output(output)
        if delta.tool_calls or delta.reasoning_details:
            self.issued += delta.issued()
            for call in delta.tool_calls or ():
                self._output(call.function and call.function.arguments)

    def _take(self, block: bytes) -> bytes:
        if self._choices > 1 and 0 < len(self._ended) == len(self._begun):
            # Some servers ignore `n`. Only their own `[DONE]` shows that no other choice was coming.
            self.finished = self.finished or sse.parse(block)[1] == b"[DONE]"
        return super()._take(block)
