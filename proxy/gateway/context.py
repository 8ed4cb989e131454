"""The types that the gateway takes with each call, and those that it returns."""

import math
from collections.abc import Mapping
from typing import Protocol

from msgspec import Struct
from multidict import CIMultiDict

from proxy.config.model import Client, Job
from proxy.core.reservations import run_key
from proxy.dialects.errors import error_body
from proxy.dialects.registry import DEFAULT_DIALECT


class Caller(Struct, kw_only=True):
    id: str
    dialect: str = DEFAULT_DIALECT
    headers: Mapping[str, str] = {}
    query: str = ""  # still percent-encoded
    credential: str | None = None  # the caller's own key for a provider, never a client's key
    client: Client | None = None
    client_keys: tuple[str, ...] = ()  # all client keys that came with the request
    job_name: str | None = None
    job: Job | None = None  # set if that name is in the file, or matches a pattern there
    run: str | None = None
    implied_run: str | None = None  # stands for the run in `per_run`, if the call names none
    rank: int = 1
    max_wait: float | None = None  # None leaves it to the route
    sdk_timeout: float = math.inf
    slot: float | None = None  # when the job's present slot started
    slot_ends: float = math.inf  # when the job's next slot starts
    fallback: bool = True
    prefers: str | None = None  # the target that its run has been using

    @property
    def run_key(self) -> str:
        """Empty if the call belongs to no run."""
        return run_key(self.run, self.job_name or "") if self.run else ""


class Reply(Struct):
    status: int
    headers: CIMultiDict[str]
    body: bytes


class Outlet(Protocol):
    """Sends a streamed reply to the caller. Its methods raise CancelledError if the caller has left."""

    async def start(self, status: int, headers: CIMultiDict[str]) -> None: ...

    async def write(self, data: bytes) -> None:
        """Returns once the caller can take more."""

    def abort(self) -> None:
        """Cuts the connection, so that the caller cannot mistake a partial reply for a whole one."""


class Rejected(Exception):
    """Tidegate answers the request with this error."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.code = code

    @property
    def logged(self) -> str:
        """The reason for the log. Only a 503's message is sure to quote nothing from the call."""
        return str(self) if self.status == 503 else self.code

    def reply(self, dialect: str, call_id: str) -> Reply:
        headers = CIMultiDict({"content-type": "application/json", "x-tidegate-request-id": call_id})
        headers["x-should-retry"] = "false"
        if self.status == 503:
            headers.update({"x-should-retry": "true", "retry-after": "1"})
        return Reply(self.status, headers, error_body(dialect, self.status, self.code, str(self)))
