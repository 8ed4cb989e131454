"""Reads a Chat request into the intermediate form."""

import re
from typing import Any

from msgspec import Raw, Struct, json

from proxy.dialects import ir, reasoning
from proxy.dialects.base import Fields
from proxy.dialects.chat.conversation import call_signature
from proxy.dialects.ir import Call, Media, Part, cannot_translate, tool_alias
from proxy.dialects.jsontext import ABSENT, NULL, TEXT, field, is_a, is_blank, require
from proxy.dialects.media import file_in, image_at
from proxy.dialects.openai import Schema, read_hints


class _Attachment(Struct, gc=False):
    url: Raw = ABSENT
    detail: str | None = None
    file_data: Raw = ABSENT
    filename: str | None = None


class _Part(Struct, gc=False):
    type: str
    text: str | None = None
    refusal: str | None = None
    document_url: Raw = ABSENT
    image_url: _Attachment | str | None = None
    file: _Attachment | None = None


class _Function(Struct, gc=False):
    name: str
    arguments: str | None = None
    description: str | None = None
    parameters: Raw = ABSENT
    strict: bool | None = None


class _Tool(Struct, gc=False):
    """A tool, a call of one or a choice of one."""

    type: str = "function"
    id: str = ""
    function: _Function | None = None
    allowed_tools: _Allowed | None = None
    extra_content: Any = None

    def as_function(self) -> _Function:
        if self.function is None:
            raise cannot_translate("a tool", self.type)
        return self.function


class _Allowed(Struct, gc=False):
    mode: str
    tools: list[_Tool]


class _Message(Struct, gc=False):
    role: str
    content: Raw = NULL
    refusal: str | None = None
    tool_calls: list[_Tool] | None = None
    tool_call_id: str | None = None
    function_call: Any = None
    audio: Any = None


_MESSAGES = json.Decoder(list[_Message])
_CONTENT: json.Decoder[str | list[_Part] | None] = json.Decoder(str | list[_Part] | None)
_LONG_TEXT = 500
_PLAINLY_TEXT = re.compile(rb'"(?: |\\[nrt])*+[!#-\[\]-~]')  # a string that is not blank
_TOOLS = json.Decoder(list[_Tool])
_CHOICE: json.Decoder[str | _Tool] = json.Decoder(str | _Tool)
_FORMAT = json.Decoder(Schema)
_STOP: json.Decoder[str | list[str]] = json.Decoder(str | list[str])


def read(fields: Fields) -> Call:
    ir.refuse_fields(fields, "n", "audio", "modalities", "logprobs", "top_logprobs", "logit_bias")
    ir.refuse_fields(fields, "functions", "function_call", "web_search_options", "moderation")
    call = read_hints(fields)
    call.effort = field(fields, "reasoning_effort", TEXT)
    stop = field(fields, "stop", _STOP) or []
    call.stop = [stop] if isinstance(stop, str) else stop
    if wanted := field(fields, "response_format", _FORMAT):
        call.format = wanted.as_format()
    for index, message in enumerate(field(fields, "messages", _MESSAGES) or ()):
        _add_message(call, message, _content(message, index))
    for tool in field(fields, "tools", _TOOLS) or ():
        function = tool.as_function()
        call.offer(ir.Tool(function.name, function.description, function.parameters, bool(function.strict)))
    choice = field(fields, "tool_choice", _CHOICE)
    if not isinstance(choice, _Tool):
        call.choose(choice)
    elif allowed := choice.allowed_tools:
        call.allow_only({tool_alias(tool.as_function().name) for tool in allowed.tools}, allowed.mode)
    else:
        call.force(choice.as_function().name)
    return call


def _add_message(call: Call, message: _Message, content: list[str | Media]) -> None:
    if not is_blank([message.function_call, message.audio]):
        raise cannot_translate("a message with `function_call` or `audio`")
    if message.role == "tool":
        call.add("user", [ir.ToolResult(message.tool_call_id or "", content)])
        return
    parts: list[Part] = [*content]
    for made in message.tool_calls or ():
        function = made.as_function()
        if made.extra_content:
            parts += (ir.Thought("", reasoning.CALL + each) for each in call_signature(made.extra_content))
        parts.append(ir.ToolCall(made.id, tool_alias(function.name), function.arguments or "{}"))
    call.add(ir.role_of(message.role), parts)


def _content(message: _Message, index: int) -> list[str | Media]:
    if len(message.content) > _LONG_TEXT and _PLAINLY_TEXT.match(view := memoryview(message.content)):
        return [Media("text", data=view)]
    given = require(_CONTENT, message.content, f"`messages[{index}].content`") or message.refusal or []
    return [given] if isinstance(given, str) else [_part(part) for part in given if part.type != "thinking"]


def _part(part: _Part) -> str | Media:
    if part.type in ("text", "refusal"):
        return part.text or part.refusal or ""
    if part.type == "document_url" and is_a(part.document_url, b'"data:'):  # Mistral's form of a file
        return file_in(part.document_url, None)
    if isinstance(part.image_url, str):
        return image_at(Raw(json.encode(part.image_url)), None)
    if part.image_url:
        return image_at(part.image_url.url, part.image_url.detail)
    if part.file:
        return file_in(part.file.file_data, part.file.filename)
    raise cannot_translate("content", part.type)
