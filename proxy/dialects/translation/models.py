"""Hints that some families of models refuse. A caller that speaks another API could not have known."""

import re

# The first match counts. A model that matches none gets every hint.
_FAMILIES = tuple(
    (re.compile(pattern), frozenset(refused.split()))
    for pattern, refused in (
        (r"claude-(?:3|[a-z]+-4(?:[-.][015])?(?![-.]\d\b))", ""),
        (r"claude-[a-z]+-4[-.]6", "thinking_budget"),
        (r"claude-", "thinking_budget sampling"),
        (r"gpt-(?:[34]|5[\d.]*-chat)", "effort"),
        (r"gpt-(?:5\.[4-9]|[6-9])", "sampling effort_with_tools"),
        (r"gpt-5|(?:^|/)o\d", "sampling"),
        (r"llama|gemma|mi[sx]tral|ministral|codestral|devstral|qwen-?2|phi-?\d|grok-(?:4|code)", "effort"),
    )
)


def refusals(model: str) -> frozenset[str]:
    name = model[-128:].lower()
    return next((refused for pattern, refused in _FAMILIES if pattern.search(name)), frozenset())
