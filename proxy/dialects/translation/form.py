"""A call in no API's spelling. Base64 and schemas stay slices of the caller's body."""

import re
from hashlib import blake2b
from typing import Literal

from msgspec import Raw, Struct, field

from proxy.dialects import reasoning
from proxy.dialects.base import Uncarriable
from proxy.dialects.jsontext import Fields
from proxy.dialects.quirks import depends_on

_UNSAFE = re.compile(r"[^A-Za-z0-9_-]")
_LONGEST_TOOL_NAME = 64
_LONGEST_NAMESPACE = 1024
_LONGEST_QUOTE = 64


class Media(Struct, gc=False):
    """An image, a PDF or a text too long to be worth decoding: inline as `data`, or at `url`."""

    kind: Literal["image", "pdf", "text"]
    media_type: str = ""
    data: memoryview | None = None  # as it stands in the JSON: base64 without its quotes, text with them
    url: str | None = None
    name: str | None = None
    detail: str | None = None


class Thought(Struct, gc=False):
    text: str
    seal: str = ""  # as a translation wrote it, with its prefix


class ToolCall(Struct, gc=False):
    id: str
    name: str
    arguments: str  # JSON text, as far as the model kept to it


class ToolResult(Struct, gc=False):
    id: str
    parts: list[str | Media]
    failed: bool = False


Part = str | Media | Thought | ToolCall | ToolResult
Role = Literal["system", "user", "assistant"]


class Turn(Struct, gc=False):
    role: Role
    parts: list[Part]


class Tool(Struct, gc=False):
    name: str  # as the caller knows it
    description: str | None
    schema: Raw
    strict: bool = False
    kind: Literal["function", "custom", "tool_search"] = "function"
    namespace: str | None = None


class Format(Struct, gc=False):
    schema: Raw | None = None  # None asks for any JSON object
    name: str | None = None
    description: str | None = None
    strict: bool = False


class Call(Struct, kw_only=True):
    turns: list[Turn] = field(default_factory=list)
    tools: dict[str, Tool] = field(default_factory=dict)  # by the name that the provider sees
    tool_mode: Literal["auto", "none", "required"] = "auto"
    forced_tool: str | None = None
    parallel_tools: bool = True
    format: Format | None = None
    effort: str | None = None  # in OpenAI's words
    temperature: float | None = None
    top_p: float | None = None
    stop: list[str] = field(default_factory=list)
    wants_cache: bool = False

    def add(self, role: Role, parts: list[Part]) -> None:
        """Neighbours of one role make one turn."""
        if self.turns and self.turns[-1].role == role:
            self.turns[-1].parts += parts
        elif parts:
            self.turns.append(Turn(role, parts))

    def offer(self, tool: Tool) -> None:
        self.tools[tool_alias(tool.name, tool.namespace)] = tool

    def force(self, name: str | None, namespace: str | None = None) -> None:
        self.tool_mode, self.forced_tool = "required", tool_alias(name or "", namespace)

    def choose(self, mode: str | None) -> None:
        if mode == "none":
            self.tool_mode = "none"
        elif mode in ("required", "any"):
            self.tool_mode = "required"
        elif mode not in (None, "auto"):
            raise cannot_carry("a tool choice", mode)

    def allow_only(self, aliases: set[str], mode: str | None) -> None:
        self.tools = {alias: tool for alias, tool in self.tools.items() if alias in aliases}
        self.choose(mode)


def safe_name(name: str, longest: int) -> str:
    """A name that every provider takes. It depends on nothing else, so prompt caches still hit."""
    if 0 < len(name) <= longest and not _UNSAFE.search(name):
        return name
    return f"{_UNSAFE.sub('_', name[: longest - 13])}_{blake2b(name.encode(), digest_size=6).hexdigest()}"


def tool_alias(name: str, namespace: str | None = None) -> str:
    if namespace and len(namespace) > _LONGEST_NAMESPACE:  # it is hashed again for each of its tools
        raise cannot_carry(f"a namespace of over {_LONGEST_NAMESPACE} characters")
    return safe_name(f"{namespace}__{name}" if namespace else name, _LONGEST_TOOL_NAME)


def role_of(name: str | None) -> Role:
    if name == "user":
        return "user"
    if name == "assistant":
        return "assistant"
    if name in ("system", "developer"):
        return "system"
    raise cannot_carry("a message", name, "role")


def own_seal(thought: Thought, prefix: str, foreign: frozenset[str]) -> str | None:
    """The issuer's seal, if it is of this kind and this target issued it."""
    seal = thought.seal.removeprefix(prefix)
    return seal if thought.seal.startswith(prefix) and reasoning.fingerprint(seal) not in foreign else None


def cannot_carry(what: str, kind: str | None = None, of: str = "type") -> Uncarriable:
    named = f" of {of} `{kind[:_LONGEST_QUOTE]}`" if kind else ""
    return Uncarriable(f"{what}{named} cannot be translated into its API")


def refuse_fields(fields: Fields, *names: str) -> None:
    for name in names:
        if depends_on(fields, name):
            raise cannot_carry(f"`{name}`")
