"""Which headers cross the proxy."""

import secrets
from collections.abc import Mapping

from multidict import CIMultiDict

from proxy.config.model import Key, Provider
from proxy.core.events import CallReport
from proxy.gateway.context import Caller
from proxy.gateway.redaction import secrets_among

# Names this process in `Via`, so that a call that comes round again is known.
HOP = f"1.1 tidegate-{secrets.token_hex(4)}"
ANTHROPIC_VERSION = "2023-06-01"
CREDENTIALS = ("authorization", "x-api-key", "api-key")

# A list of what may pass, since any other header could hold a secret that is not for this provider.
_ALWAYS = frozenset(
    {
        *("user-agent", "idempotency-key", "http-referer", "x-title", "x-client-request-id", "range"),
        *("traceparent", "tracestate", "baggage", "b3", "x-b3-traceid", "x-b3-spanid", "x-b3-sampled"),
    }
)
_UNTRANSLATED = _ALWAYS | {"accept", "anthropic-version", "anthropic-beta", "openai-beta"}
_HOP_BY_HOP = (
    *("connection", "keep-alive", "transfer-encoding", "te", "trailer", "upgrade"),
    *("content-length", "content-encoding"),
)
_NOT_FOR_PROVIDER = frozenset({*_HOP_BY_HOP, "host", "accept-encoding", "cookie", "expect", "origin", "via"})
_NOT_FOR_CALLER = frozenset(
    {
        *_HOP_BY_HOP,
        *("set-cookie", "date", "server", "alt-svc", "strict-transport-security", "www-authenticate"),
        *("access-control-allow-origin", "access-control-allow-credentials", "location"),
    }
)


def provider_headers(provider: Provider, key: Key | None) -> CIMultiDict[str]:
    """What every call by this key carries. `None` stands for a caller's own."""
    headers = CIMultiDict({"content-type": "application/json", "via": HOP})
    if provider.wire.dialect == "anthropic":
        headers["anthropic-version"] = ANTHROPIC_VERSION
    if key and key.secret:
        _add_key(headers, provider, key.secret)
    headers.update(provider.headers)
    return headers


def _add_key(headers: CIMultiDict[str], provider: Provider, secret: str) -> None:
    headers[provider.key_header] = f"Bearer {secret}" if provider.key_header == "authorization" else secret


def provider_secrets(provider: Provider) -> tuple[str, ...]:
    """Its keys, and the value of each configured header that is not known to be harmless."""
    harmless = _UNTRANSLATED | {"content-type"}
    values = [value for name, value in provider.headers.items() if name.lower() not in harmless]
    tokens = [value.removeprefix("Bearer ").removeprefix("Basic ") for value in values]
    return secrets_among(*(key.secret for key in provider.keys), *tokens)


def call_headers(fixed: CIMultiDict[str], caller: Caller, translated: bool) -> CIMultiDict[str]:
    headers, given = fixed.copy(), caller.headers
    for name in filter(given.__contains__, _ALWAYS if translated else _UNTRANSLATED):
        if name == "anthropic-beta":
            values = [*fixed.getall(name, ()), *CIMultiDict(given).getall(name)]
            headers[name] = ",".join(filter(str.isascii, values))
        elif given[name].isascii():
            headers[name] = given[name]
    if via := caller.headers.get("via"):
        headers["via"] = f"{via}, {HOP}" if via.isascii() else HOP
    return headers


def add_own_credentials(
    headers: CIMultiDict[str], caller: Caller, provider: Provider, translated: bool
) -> None:
    """A caller that pays for itself is passed on as it came: subscriptions check their client's headers."""
    if not translated:
        for name, value in caller.headers.items():
            lower = name.lower()
            ours = lower.startswith(("x-tidegate-", "proxy-")) or any(
                key in value for key in caller.client_keys
            )
            if not ours and lower not in _NOT_FOR_PROVIDER and name not in headers and value.isascii():
                headers[name] = value
    if not any(name in headers for name in CREDENTIALS):
        _add_key(headers, provider, caller.credential or "")


def reply_headers(received: Mapping[str, str], secrets: tuple[str, ...]) -> CIMultiDict[str]:
    headers = CIMultiDict(received)
    for name in filter(headers.__contains__, _NOT_FOR_CALLER):
        del headers[name]
    values = " ".join(headers.values())
    for secret in secrets:
        if secret in values:
            headers = CIMultiDict([pair for pair in headers.items() if secret not in pair[1]])
    return headers


def stamped(headers: CIMultiDict[str], report: CallReport, attempts: int) -> CIMultiDict[str]:
    headers["x-tidegate-attempts"] = str(attempts)
    headers["x-tidegate-waited-ms"] = str(round(report.waited * 1000))
    headers["x-tidegate-request-id"] = report.id
    return headers
