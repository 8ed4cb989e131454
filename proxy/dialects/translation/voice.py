"""An answer in no API's spelling: a run of pieces, one open at a time, and then why it stopped."""

from abc import ABC, abstractmethod
from secrets import token_hex
from typing import Any, Literal

from msgspec import Struct, field

from proxy.core.usage import Usage
from proxy.dialects.base import Request
from proxy.dialects.translation.form import Tool

Json = dict[str, Any]
Kind = Literal["text", "refusal", "thought", "call"]
Stop = Literal["end", "tools", "length", "filtered"]


class Piece(Struct, gc=False):
    kind: Kind
    id: str = ""  # of a call
    name: str = ""  # of a call, as the provider knows it
    seal: str = ""  # of a thought
    fragments: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.fragments)


class Ending(Struct, gc=False):
    stop: Stop
    usage: Usage
    reasoning_tokens: int


class Voice(ABC):
    """Says an answer in the caller's API. Events gather in `said` only if the caller wants a stream."""

    def __init__(self, request: Request, tools: dict[str, Tool], model: str) -> None:
        self.request = request
        self.tools = tools
        self.model = model
        self.token = token_hex(10)  # for the answer's ids
        self.pieces: list[Piece] = []
        self.current: Piece | None = None
        self.said: list[bytes] = []
        self.cut = False  # the answer stopped early, so the open piece may be unfinished
        self._streams = request.stream
        self._begun = False

    def begin(self, model: object) -> None:
        if not self._begun:
            self._begun = True
            if model and isinstance(model, str):
                self.model = model
            if self._streams:
                self._on_begin()

    def say(self, kind: Kind, text: str) -> None:
        """Add to the open piece if it is of this kind, else to a new one."""
        piece = self.current
        if piece is None or piece.kind != kind:
            piece = Piece(kind)
            self.open(piece)
        piece.fragments.append(text)
        if self._streams and self.current:
            self._on_text(piece, text)

    def open(self, piece: Piece) -> None:
        self.close()
        if self._wants(piece):
            self.current = piece
            self.pieces.append(piece)
            if self._streams:
                self._on_open(piece)

    def close(self) -> None:
        piece = self.current
        if piece is None:
            return
        if piece.kind == "call" and not piece.fragments and not self.cut:
            self.say("call", "{}")
        self.current = None
        self._on_close(piece)

    def finish(self, ending: Ending) -> bytes:
        """The rest of the stream, or the whole answer."""
        self.begin(None)
        self.close()
        if ending.stop in ("end", "tools"):  # providers differ on which of the two they give
            ending.stop = "tools" if any(piece.kind == "call" for piece in self.pieces) else "end"
        if not self._streams:
            return self._whole(ending)
        self._on_end(ending)
        return self.drain()

    def drain(self) -> bytes:
        events = b"".join(self.said)
        self.said.clear()
        return events

    def tool_name(self, piece: Piece) -> str:
        tool = self.tools.get(piece.name)
        return tool.name if tool else piece.name

    def _wants(self, piece: Piece) -> bool:
        return True

    @abstractmethod
    def _on_begin(self) -> None: ...

    @abstractmethod
    def _on_open(self, piece: Piece) -> None: ...

    @abstractmethod
    def _on_text(self, piece: Piece, text: str) -> None: ...

    @abstractmethod
    def _on_close(self, piece: Piece) -> None:
        """Called for a whole answer too."""

    @abstractmethod
    def _on_end(self, ending: Ending) -> None: ...

    @abstractmethod
    def _whole(self, ending: Ending) -> bytes: ...
