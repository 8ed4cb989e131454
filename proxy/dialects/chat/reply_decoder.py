"""Reads a Chat reply for translation."""

from typing import Any

from proxy.dialects import reasoning
from proxy.dialects.base import UntranslatableReply
from proxy.dialects.chat.conversation import call_signature
from proxy.dialects.chat.reply import ChatCall, ChatMessage, ChatReply
from proxy.dialects.ir import Piece
from proxy.dialects.jsontext import dig, encode, is_blank, is_object, strings
from proxy.dialects.translation import ReplyDecoder, ReplyEncoder, call_id_or_new, stop_of


def _is_another(latest: Piece, call_id: str | None, name: str, text: str) -> bool:
    """Says whether a chunk starts a new tool call.

    Some servers give every call the same index and no id, and some repeat the name in each chunk.
    """
    if call_id:
        return call_id != latest.id
    return name != latest.name or (text[:1] == "{" and len(latest.fragments) == 1 and is_object(latest.text))


class ChatDecoder(ReplyDecoder):
    """Chat may interleave its tool calls, so output that arrives during an unfinished call is held back."""

    def __init__(self, encoder: ReplyEncoder) -> None:
        super().__init__(encoder)
        self._calls: dict[int | None, Piece] = {}  # the latest tool call at each index
        self._waiting: dict[int, Piece] = {}  # the pieces that are held back, in order, by `id()`

    def event(self, event: ChatReply) -> bytes:
        for choice in event.choices or ():
            self.encoder.begin(event.model)
            if choice.delta:
                self._read(choice.delta)
            if choice.finish_reason:  # more output may follow, so nothing is closed before the end
                self._note_stop(stop_of(choice.finish_reason))
        return self.encoder.drain()

    def whole(self, reply: ChatReply) -> bytes:
        self.encoder.begin(reply.model)
        for choice in (reply.choices or [])[:1]:
            message = choice.message or ChatMessage()
            for index, call in enumerate(message.tool_calls or ()):
                call.index = index
            self._read(message)
            self._stopped(stop_of(choice.finish_reason or ""))
        return self.end(reply.usage)

    def _read(self, delta: ChatMessage) -> None:
        other = [delta.audio, delta.images, delta.function_call]
        if not is_blank(other):
            raise UntranslatableReply("it holds audio, an image or a `function_call`")
        if (thought := delta.reasoning_content or delta.reasoning) and isinstance(thought, str):
            self._add(Piece("thought", fragments=[thought]))
        elif isinstance(details := delta.reasoning_details, list) and (
            thoughts := strings(*(dig(each, "text") or dig(each, "summary") for each in details))
        ):
            self._add(Piece("thought", fragments=thoughts))
        content = delta.content
        if not isinstance(content, str | list | None):
            content = [content] if strings(dig(content, "text")) else encode(content).decode()
        if isinstance(content, list):
            self._read_parts(content)
        elif content and self._calls:
            self._add(Piece("text", fragments=[content]))
        elif content:
            self.encoder.append("text", content)
        if delta.refusal:
            self._add(Piece("refusal", fragments=[delta.refusal]))
        for call in delta.tool_calls or ():
            self._read_call(call)

    def _read_parts(self, parts: list[Any]) -> None:
        """Reads content that is a list of parts, as Mistral's reasoning models send it."""
        for part in parts:
            inner = dig(part, "thinking")
            if thoughts := strings(*[dig(each, "text") for each in inner] if isinstance(inner, list) else ()):
                self._add(Piece("thought", fragments=thoughts))
            if texts := strings(dig(part, "text")):
                self._add(Piece("text", fragments=texts))

    def _read_call(self, call: ChatCall) -> None:
        name = call.function.name if call.function else None
        given = call.function.arguments if call.function else None
        text = given if isinstance(given, str) else "" if given is None else encode(given).decode()
        if not name and not text:
            return  # a placeholder, or an id on its own
        piece = self._calls.get(call.index)
        if piece is None or (name and _is_another(piece, call.id, name, text)):
            if not name:
                raise UntranslatableReply("a tool call has no name")
            for signature in call_signature(call.extra_content):
                self._add(Piece("thought", signature=reasoning.CALL + signature))
            piece = Piece("call", call_id_or_new(call.id), name, fragments=strings(text))
            self._calls[call.index] = piece
            self._add(piece)
        elif text and piece is self.encoder.current:
            self.encoder.append("call", text)
        elif text and id(piece) in self._waiting:
            piece.fragments.append(text)
        elif text.strip():
            raise UntranslatableReply("a tool call went on after its end")

    def _add(self, piece: Piece) -> None:
        current = self.encoder.current
        if self._waiting or (current and current.kind == "call" and not is_object(current.text)):
            self._waiting[id(piece)] = piece
        else:
            self._pass_on(piece)

    def _pass_on(self, piece: Piece) -> None:
        fragments, piece.fragments = piece.fragments, []
        if piece.kind == "call" or piece.signature:
            self.encoder.open(piece)
        for text in fragments:
            self.encoder.append(piece.kind, text)
        if piece.signature:
            self.encoder.close()

    def _flush(self) -> None:
        waiting, self._waiting = self._waiting, {}
        for piece in waiting.values():
            self._pass_on(piece)
        super()._flush()
