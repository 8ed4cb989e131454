"""Sending one notice to one place."""

import asyncio
import html
import re
from typing import Any

import aiohttp
from yarl import URL

TIMEOUT = 10.0
DISCORD_LONGEST = 2000
_DISCORD_MARKUP = re.compile(r"[\\*\[]")  # `[` opens a link that hides its address


class Undelivered(Exception):
    """The message never shows the URL, which is the webhook's secret."""


async def send(url: str, payload: dict[str, Any]) -> None:
    if not url.startswith(("http://", "https://")):
        if not await asyncio.to_thread(_apprise, url, payload):
            raise Undelivered(f"Apprise could not reach {url.partition(':')[0]}")
        return
    address = URL(url)
    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(TIMEOUT), trust_env=True) as session,
            session.post(address, json=_shaped(address, payload), allow_redirects=False) as response,
        ):
            if not 200 <= response.status < 300:
                raise Undelivered(f"{address.host} answered {response.status}")
    except (aiohttp.ClientError, OSError) as error:
        raise Undelivered(f"cannot reach {address.host} ({type(error).__name__})") from error


def _shaped(address: URL, payload: dict[str, Any]) -> dict[str, Any]:
    """A provider's words and a job's name must not turn into disguised links or mentions."""
    if address.path.startswith("/api/") and "/webhooks/" in address.path:
        content = _DISCORD_MARKUP.sub(r"\\\g<0>", payload["text"])[:DISCORD_LONGEST]
        return payload | {"content": content, "allowed_mentions": {"parse": []}}
    if address.path.startswith("/services/") or (address.host or "").endswith("slack.com"):
        return payload | {"text": html.escape(payload["text"], quote=False), "mrkdwn": False}
    return payload


def _apprise(url: str, payload: dict[str, Any]) -> bool:
    from apprise import Apprise, NotifyFormat, NotifyType

    kind = NotifyType.SUCCESS if payload["event"] == "recovered" else NotifyType.WARNING
    title = f"Tidegate: {payload['event'].replace('_', ' ')}"
    return bool(Apprise(url).notify(payload["text"], title, kind, body_format=NotifyFormat.TEXT))
