"""Request bodies of a given size, in each API. Each lacks only a model."""

import base64
import json
import random
from dataclasses import dataclass
from typing import Any

from bench.rig import prose
from bench.rig.plan import Api

Json = dict[str, Any]

TURN_SIZE = 2000
TOOLS = 12
STEP_OUTLINE = 500  # about the bytes of a step that are not its tool's result


def conversation(api: Api, size: int, *, seed: int = 0, stream: bool = False) -> Json:
    """About `size` bytes of text, in turns of 2 kB."""
    chance = random.Random(seed)
    count = max(1, size // TURN_SIZE) | 1  # odd, so that the user speaks first and last
    texts = [prose.of_length(chance, max(1, int(size / count * 0.95))) for _ in range(count)]
    if api == "embeddings":
        return {"input": texts, "encoding_format": "float"}
    turns = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    return _call(api, turns) | ({"stream": True} if stream else {})


def with_image(size: int, *, seed: int = 0) -> Json:
    """A Chat call with `size` bytes of base64."""
    png = b"\x89PNG\r\n\x1a\n" + random.Random(seed).randbytes(size * 3 // 4)
    picture = {"url": f"data:image/png;base64,{base64.b64encode(png).decode()}"}
    content = [{"type": "text", "text": "What is this?"}, {"type": "image_url", "image_url": picture}]
    return _call("chat", [{"role": "user", "content": content}])


def empty_turns(count: int) -> Json:
    """The Chat call that is the most work for its size."""
    return _call("chat", [{"role": ("user", "assistant")[index % 2]} for index in range(count)])


@dataclass(frozen=True)
class _Step:
    id: str
    tool: str
    arguments: Json
    remark: str
    seal: str
    result: str


def tool_loop(api: Api, size: int, steps: int, *, seed: int = 0) -> Json:
    """An agent's context: tools, steps whose results vary in length, and sealed reasoning except in Chat."""
    chance = random.Random(seed)
    tools = {f"tool_{index}": prose.of_length(chance, 600) for index in range(TOOLS)}
    turns: list[Json] = [{"role": "user", "content": prose.of_length(chance, 400)}]
    outline = STEP_OUTLINE * (1 if api == "chat" else 2)
    weights = [chance.lognormvariate(0, 1) for _ in range(steps)]
    scale = max(0.0, 0.9 * size - steps * outline) / sum(weights)
    for weight in weights:
        step = _Step(
            f"call_{chance.randbytes(12).hex()}",
            chance.choice(list(tools)),
            {"query": prose.of_length(chance, 80)},
            prose.of_length(chance, 120),
            base64.b64encode(chance.randbytes(300)).decode(),
            prose.of_length(chance, 1 + int(weight * scale)),
        )
        turns += _STEPS[api](step)
    return _call(api, turns) | {"tools": [_tool(api, *tool) for tool in tools.items()]}


def _call(api: Api, turns: list[Json]) -> Json:
    history, cap = ("input", "max_output_tokens") if api == "responses" else ("messages", "max_tokens")
    return {history: turns, cap: 1024}


def _tool(api: Api, name: str, description: str) -> Json:
    schema = {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]}
    if api == "messages":
        return {"name": name, "description": description, "input_schema": schema}
    function = {"name": name, "description": description, "parameters": schema}
    return {"type": "function", **(function if api == "responses" else {"function": function})}


def _chat_step(step: _Step) -> list[Json]:
    function = {"name": step.tool, "arguments": json.dumps(step.arguments)}
    call = {"id": step.id, "type": "function", "function": function}
    return [
        {"role": "assistant", "content": step.remark, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": step.id, "content": step.result},
    ]


def _messages_step(step: _Step) -> list[Json]:
    said = [
        {"type": "thinking", "thinking": step.remark, "signature": step.seal},
        {"type": "tool_use", "id": step.id, "name": step.tool, "input": step.arguments},
    ]
    result = {"type": "tool_result", "tool_use_id": step.id, "content": step.result}
    return [{"role": "assistant", "content": said}, {"role": "user", "content": [result]}]


def _responses_step(step: _Step) -> list[Json]:
    summary, arguments = [{"type": "summary_text", "text": step.remark}], json.dumps(step.arguments)
    return [
        {"type": "reasoning", "summary": summary, "encrypted_content": step.seal},
        {"type": "function_call", "call_id": step.id, "name": step.tool, "arguments": arguments},
        {"type": "function_call_output", "call_id": step.id, "output": step.result},
    ]


_STEPS = {"chat": _chat_step, "messages": _messages_step, "responses": _responses_step}
