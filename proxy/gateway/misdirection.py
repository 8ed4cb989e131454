"""Tells a server that lacks the endpoint from one that finds the call at fault. Both answer 404."""

import re

from proxy.core.verdict import Verdict
from proxy.gateway.call import Call

# What web servers say of a path. An API names the thing that it could not find.
_NO_SUCH_PATH = re.compile(
    r"(?:HTTP )?(?:40[45]:? )?(?:(?:page |file |resource |route )?not found|method not allowed)\.?\Z"
    r"|(?:invalid|unknown request) url\b",
    re.IGNORECASE,
)
_HINTS = {
    "chat/completions": "`base_url` and `dialect`",
    "messages": "`base_url` and `dialect`",
    "responses": "`base_url`, or set `responses: off`",
}


def misdirected(call: Call, path: str, status: int, verdict: Verdict) -> Verdict | None:
    """A wrong `base_url`, or a front server whose backend has gone, is an outage of the target."""
    if status not in (404, 405) or verdict.rule != "status-4xx" or path not in _HINTS:
        return None
    # A probe's model may serve only embeddings, and a caller's ids or query can earn a 404 themselves.
    own_doing = call.request.state_ids or call.caller.query not in ("", "beta=true")
    if call.is_probe or call.request.api == "other" or own_doing or not _NO_SUCH_PATH.match(verdict.reason):
        return None
    reason = f"it serves no /{path} (HTTP {status}); check the provider's {_HINTS[path]}"
    return Verdict("overloaded", None, "model", reason, "no-such-path")
