"""Reads and writes JSON in parts, so that the parts that are not read are neither decoded nor changed."""

import re
from typing import Any, cast

from msgspec import DecodeError, Raw, ValidationError, json

from proxy.dialects import lenient
from proxy.dialects.base import Fields, Json, Malformed, Pieces

UNREADABLE = (DecodeError, UnicodeDecodeError, RecursionError)
ANY: json.Decoder[Any] = json.Decoder()
FIELDS: json.Decoder[Fields] = json.Decoder(dict[str, Raw])
OBJECTS = json.Decoder(list[Fields])
TEXT: json.Decoder[str | None] = json.Decoder(str | None)
FLAG: json.Decoder[bool | None] = json.Decoder(bool | None)
NUMBER: json.Decoder[float | None] = json.Decoder(float | None)
ABSENT = Raw()
NULL, TRUE = Raw(b"null"), Raw(b"true")
_GAP = b"\0"  # a placeholder that cannot occur in JSON
_WORTH_A_PIECE = 1 << 16
_STEP = re.compile(r"\.(\w+)|\[(\d+)\]")  # one step of the path in msgspec's error message
_MOST_DROPPED = 16

encode = json.Encoder().encode


def raw(value: object) -> Raw:
    return Raw(encode(value))


def in_pieces(fields: Fields) -> Pieces:
    """Encodes an object. If its longest value is long, that becomes a piece of its own and is not copied."""
    if max(map(len, fields.values()), default=0) < _WORTH_A_PIECE:
        return (encode(fields),)
    longest = max(fields, key=lambda name: len(fields[name]))
    before, _, after = encode({**fields, longest: Raw(_GAP)}).partition(_GAP)
    return before, memoryview(fields[longest]), after


def is_a(value: Raw, start: bytes) -> bool:
    """Checks a value's JSON type by its first bytes."""
    return bytes(memoryview(value)[: len(start)]) == start


def is_object(text: str) -> bool:
    return decoded(FIELDS, text) is not None


def decoded[T](decoder: json.Decoder[T], data: bytes | str | Raw | None) -> T | None:
    """Decodes a value. Returns None if it is absent or has another shape."""
    if data is None:
        return None
    try:
        return _decode(decoder, data)
    except UNREADABLE:
        return None


def _decode[T](decoder: json.Decoder[T], data: bytes | str | Raw) -> T:
    try:
        return decoder.decode(data)
    except (DecodeError, UnicodeDecodeError) as error:
        if isinstance(error, ValidationError) or (value := lenient.read(data, error)) is None:
            raise
    if decoder is FIELDS and isinstance(value, dict):  # these fields may be relayed, so they stay as sent
        return cast(T, {lenient.plain_text(name): Raw(lenient.as_sent(item)) for name, item in value.items()})
    return decoder.decode(lenient.as_strict(value))


def salvage[T](decoder: json.Decoder[T], data: bytes) -> tuple[T | None, list[str]]:
    """Decodes an object without its fields of the wrong type, and also returns their names."""
    value, dropped = decoded(ANY, data), list[str]()
    while isinstance(value, dict) and len(dropped) < _MOST_DROPPED:
        try:
            return decoder.decode(encode(value)), dropped
        except ValidationError as error:
            steps = _STEP.findall(str(error).rpartition("at `$")[2])
        except RecursionError:
            break
        while steps and not steps[-1][0]:  # a list with a wrong item is dropped whole
            steps.pop()
        if not steps:
            break
        holder: Any = value
        for name, index in steps[:-1]:
            holder = holder[name or int(index)]
        del holder[steps[-1][0]]
        dropped.append(steps[-1][0])
    return None, dropped


def require[T](decoder: json.Decoder[T], data: bytes | Raw, what: str) -> T:
    """Decodes something that the caller sent. Raises Malformed, naming `what`, if that fails."""
    try:
        return _decode(decoder, data)
    except RecursionError:
        raise Malformed(f"{what} is nested too deeply") from None
    except UnicodeDecodeError:
        raise Malformed(f"{what} is not UTF-8") from None
    except DecodeError as error:
        raise Malformed(f"{what} cannot be read: {error}") from None


def field[T](fields: Fields, name: str, decoder: json.Decoder[T]) -> T | None:
    """Decodes a field of the caller's request. Returns None if it is absent or null."""
    value = fields.get(name)
    return None if value is None or value == NULL else require(decoder, value, f"`{name}`")


def dig(value: object, *path: str) -> Any:
    """Returns the value at a path through decoded objects, or None."""
    for key in path:
        if not isinstance(value, dict):
            return None
        value = value.get(key)
    return value


def strings(*values: object) -> list[str]:
    """Returns those of the values that are non-empty strings."""
    return [value for value in values if value and isinstance(value, str)]


def is_blank(value: object, depth: int = 4) -> bool:
    """Says whether a value holds only zeros and empty strings, as some servers write for absent fields."""
    if not value:
        return True
    if isinstance(value, dict):
        value = list(value.values())
    if not isinstance(value, list) or depth == 0:
        return False
    return not any(value) or all(is_blank(inner, depth - 1) for inner in value)


def present(**values: object) -> Json:
    """Builds an object from those of the values that are not None."""
    return {name: value for name, value in values.items() if value is not None}
