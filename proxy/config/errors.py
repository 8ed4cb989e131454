"""Mistakes in the configuration: where they are and what to do, with no secret shown."""

import re
from collections.abc import Iterable

Place = tuple[str | int, ...]  # keys and list positions, from the top of the file

_SECRET_LOOKING = re.compile(r"\bsk-|[A-Za-z0-9]{20}|://|.{65}")
_SHORTEST_SECRET = 6
_MOST_LISTED = 24


class ConfigError(Exception):
    """Its message is fit to print and to log."""


class MissingVariable(ConfigError):
    """The mistake is in the environment, not in the file."""


class Source:
    """Remembers where each value was written, so that a mistake found later can point at it."""

    def __init__(self, path: str | None) -> None:
        self.path = path
        self.lines: dict[Place, int] = {}
        self.variables: dict[str, str] = {}  # those that the file used, by name

    def mistake(self, place: Place, cause: str, kind: type[ConfigError] = ConfigError) -> ConfigError:
        for name, value in self.variables.items():
            if len(value) >= _SHORTEST_SECRET:
                cause = cause.replace(value, f"${{{name}}}")
        return kind(": ".join(filter(None, (self._position(place), dotted(place), cause))))

    def _position(self, place: Place) -> str | None:
        while place and place not in self.lines:
            place = place[:-1]
        return f"{self.path}:{self.lines[place]}" if place in self.lines else self.path


def dotted(place: Place) -> str:
    steps = (f"[{step}]" if isinstance(step, int) else f".{_shown(step)}" for step in place)
    return "".join(steps).removeprefix(".")


def quoted(text: str) -> str:
    return f"`{_shown(text)}`"


def unknown(what: str, name: str, valid: Iterable[str]) -> str:
    return f"unknown {what} {quoted(name)}; {suggestion(name, valid)}"


def suggestion(name: str, valid: Iterable[str], cutoff: float = 0.6) -> str:
    """The nearest valid name, else all of them."""
    from difflib import get_close_matches

    names = {choice.lower(): choice for choice in valid}
    if nearest := get_close_matches(name.lower()[:100], names, n=1, cutoff=cutoff):
        return f"did you mean `{names[nearest[0]]}`?"
    if not names:
        return "none is declared"
    listed = ", ".join(list(names.values())[:_MOST_LISTED])
    return f"expected one of {listed}{', ...' if len(names) > _MOST_LISTED else ''}"


def _shown(text: str) -> str:
    """A key can be pasted in the wrong place, so anything like one is withheld."""
    if _SECRET_LOOKING.search(text):
        return "<withheld>"
    return text if text.isprintable() else repr(text)[1:-1]
