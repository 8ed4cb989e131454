"""What a provider expects on the wire. Presets hold these as data, and dialects obey them."""

from typing import Literal

from msgspec import Struct

Dialect = Literal["openai", "anthropic"]


class Wire(Struct, frozen=True):
    dialect: Dialect = "openai"
    responses: bool = False  # serves the Responses API itself
    # The name that Chat Completions' output cap must have. None keeps the caller's.
    output_cap: Literal["max_tokens", "max_completion_tokens"] | None = None
    developer_role: bool = True
    refused_fields: tuple[str, ...] = ()  # dropped, unless the answer depends on them
    stream_usage: bool = True  # takes `stream_options.include_usage`
    tool_call_ids: Literal["any", "nine_alphanumerics"] = "any"
    thought_signatures: bool = False  # past tool calls must carry one
    reasoning_content: bool = False  # with tools, past answers must carry the field, even empty
