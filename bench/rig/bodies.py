"""Request bodies of a given size, in each API."""

import random
from typing import Any

from bench.rig import prose
from bench.rig.plan import Api

TURN_SIZE = 2000


def conversation(api: Api, size: int, *, seed: int = 0, stream: bool = False) -> dict[str, Any]:
    """About `size` bytes in turns of 2 kB, as an agent's context grows. It lacks only a model."""
    chance = random.Random(seed)
    count = max(1, size // TURN_SIZE) | 1  # odd, so that the user speaks first and last
    texts = [prose.of_length(chance, max(1, int(size / count * 0.95))) for _ in range(count)]
    if api == "embeddings":
        return {"input": texts, "encoding_format": "float"}
    turns = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    history, cap = ("input", "max_output_tokens") if api == "responses" else ("messages", "max_tokens")
    return {history: turns, cap: 1024} | ({"stream": True} if stream else {})
