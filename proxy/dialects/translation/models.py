"""What some families of models refuse. A caller that speaks another API could not have known."""

import re

# The first match counts. A model that matches none gets every hint.
_FAMILIES = tuple(
    (re.compile(pattern), frozenset(refused.split()))
    for pattern, refused in (
        (r"claude-(?:3|[a-z]+-4(?:[-.][015])?(?![-.]\d\b))", ""),
        (r"claude-[a-z]+-4[-.]6", "thinking_budget"),
        (
            r"claude-(?:(?:fable|mythos)-5[-.][1-9]|(?:opus|sonnet)-5[-.][5-9])\b",
            "thinking_budget sampling forced_tool",
        ),
        (r"claude-", "thinking_budget sampling"),
        (r"gpt-(?:[34]|5[\d.]*-chat)", "effort"),
        (r"gpt-6[\d.]*-astra", "sampling effort_with_tools chat_tools"),
        (r"gpt-(?:5\.[6-9]|[6-9])", "sampling effort_with_tools default_effort_with_tools"),
        (r"gpt-5\.[45]", "sampling effort_with_tools"),
        (r"gpt-5|(?:^|/)o\d|kimi-k(?:2\.[5-9]|[3-9])", "sampling"),
        (r"grok-(?:4(?!\.[3-9])|code)", "effort"),
        (r"llama|gemma|mi[sx]tral|ministral|codestral|devstral|qwen-?2|phi-?\d", "effort"),
    )
)


def refusals(model: str) -> frozenset[str]:
    name = model[-128:].lower()
    return next((refused for pattern, refused in _FAMILIES if pattern.search(name)), frozenset())
