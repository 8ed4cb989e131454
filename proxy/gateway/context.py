"""What the gateway is handed with each call, and what it hands back."""

import math
from collections.abc import Mapping
from typing import Protocol

from msgspec import Struct
from multidict import CIMultiDict

from proxy.config.model import Client, Job
from proxy.core.wire import Dialect
from proxy.dialects.errors import error_body


class Caller(Struct, kw_only=True):
    id: str
    dialect: Dialect = "openai"
    headers: Mapping[str, str] = {}
    query: str = ""  # still percent-encoded
    credential: str | None = None  # its own key for a provider, never a client's key
    client: Client | None = None
    client_keys: tuple[str, ...] = ()  # every one that it brought
    job_name: str | None = None
    job: Job | None = None  # if that name is configured
    run: str | None = None
    rank: int = 1
    max_wait: float | None = None  # None leaves it to the route
    sdk_timeout: float = math.inf
    slot_ends: float = math.inf  # when the job's next slot starts
    fallback: bool = True
    prefers: str | None = None  # the target that its run has been using


class Reply(Struct):
    status: int
    headers: CIMultiDict[str]
    body: bytes


class Outlet(Protocol):
    """The way to a caller that gets its answer in pieces. A caller that has left raises CancelledError."""

    async def start(self, status: int, headers: CIMultiDict[str]) -> None: ...

    async def write(self, data: bytes) -> None:
        """Returns once the caller can take more."""

    def abort(self) -> None:
        """Cut the connection, so that a part cannot pass for the whole."""


class Rejected(Exception):
    """The call cannot be taken as it is."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.code = code

    @property
    def logged(self) -> str:
        """Only a message about the proxy itself is sure to quote nothing of the call."""
        return str(self) if self.status == 503 else self.code

    def reply(self, dialect: Dialect, call_id: str) -> Reply:
        headers = CIMultiDict({"content-type": "application/json", "x-tidegate-request-id": call_id})
        headers["x-should-retry"] = "false"
        if self.status == 503:
            headers.update({"x-should-retry": "true", "retry-after": "1"})
        return Reply(self.status, headers, error_body(dialect, self.status, self.code, str(self)))
