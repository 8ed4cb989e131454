"""Reads a call's body, within the bounds on one body and on all of them."""

import asyncio
from types import TracebackType

from aiohttp import web
from aiohttp.http import HttpProcessingError

from proxy.gateway.context import Rejected
from proxy.web.service import Service

ENCODINGS = frozenset({"identity", "gzip", "deflate", "zstd"})  # aiohttp decodes them, a piece at a time
LONGEST_PAUSE = 60.0


class Body:
    """Counts against `bounds.queued` until the block ends."""

    __slots__ = ("_service", "_size")

    def __init__(self, service: Service) -> None:
        self._service = service
        self._size = 0

    def __enter__(self) -> "Body":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self._service.body_bytes -= self._size

    async def read(self, request: web.BaseRequest) -> bytes:
        headers, content = request.headers, request.content
        if "content-encoding" in headers and headers["content-encoding"].lower() not in ENCODINGS:
            raise Rejected(415, "unsupported_encoding", "`Content-Encoding` must be gzip, deflate or zstd")
        chunks = []
        try:
            if not content.is_eof():
                self._check(request.content_length or 0)
                if headers.get("expect", "").lower() == "100-continue":
                    await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            while not content.at_eof():
                chunk = content.read_nowait()
                if not chunk:
                    async with asyncio.timeout(LONGEST_PAUSE):
                        chunk = await content.readany()
                self._check(len(chunk))
                self._size += len(chunk)
                self._service.body_bytes += len(chunk)
                chunks.append(chunk)
        except TimeoutError:
            raise Rejected(408, "request_timeout", "the request body stopped arriving") from None
        except (web.RequestPayloadError, HttpProcessingError):
            message = "the request body is cut short, or is not in its `Content-Encoding`"
            raise Rejected(400, "invalid_body", message) from None
        except ConnectionError:
            raise asyncio.CancelledError from None
        return b"".join(chunks)

    def _check(self, more: int) -> None:
        bounds = self._service.config.bounds
        if self._size + more > bounds.body:
            message = f"the request body is longer than {bounds.body:,} bytes (`bounds.body`)"
            raise Rejected(413, "request_too_large", message)
        if self._service.body_bytes + more > bounds.queued:
            message = f"calls under way already hold {bounds.queued:,} bytes (`bounds.queued`); try again"
            raise Rejected(503, "queue_full", message)
