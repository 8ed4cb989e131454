"""The operator's policy for retries and holds. Times are seconds."""

from typing import Literal

from msgspec import Struct

Jitter = Literal["full", "equal", "decorrelated"]


class RetryPolicy(Struct, frozen=True):
    attempts: int = 4
    base: float = 1.0
    cap: float = 30.0
    jitter: Jitter = "full"
    max_wait: float = 240.0


class HoldPolicy(Struct, frozen=True):
    enabled: bool = True
    evict_after: float = 1800.0
    slack: float = 60.0
    max: float = 86400.0
    recheck: float | None = 3600.0
    settle: float = 30.0  # how long a target must work before its incident closes
