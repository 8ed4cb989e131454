"""Holds what this process has learned from a target's calls. It is kept across a reload."""

import math

from proxy.core.estimate import Estimator
from proxy.core.retry import RetryBudget
from proxy.core.usage import Usage
from proxy.dialects.base import Request

MOST_KEYS = 1000
MOST_SERVED = 16
# After this many seconds a cache entry may have been evicted, so one call at a time relies on it.
FRESH_FOR = 30.0


class UnindexedTurns:
    """Whether a conversation's earlier turns are cached, although this process has no record of them.

    They may have gone through another replica, or come before a restart. One call tests this by assuming
    so. If it was right, others may assume so too. If it was wrong, none may until a reply shows such a hit.
    """

    def __init__(self) -> None:
        self.were_missed = False
        self._found_at = self._tested_at = -math.inf

    def may_assume_cached(self, now: float) -> bool:
        if now - self._found_at < FRESH_FOR:
            return True
        if self.were_missed or now - self._tested_at < FRESH_FOR:
            return False
        self._tested_at = now
        return True

    def note(self, were_found: bool, now: float) -> None:
        self.were_missed, self._tested_at = not were_found, -math.inf
        self._found_at = now if were_found else -math.inf


class CacheHabits:
    """What the replies' usage has shown of the target's prompt cache."""

    def __init__(self) -> None:
        self.is_seen = False  # a reply has reported cached tokens
        self.misses = 0  # calls in a row that did not find a prefix that had only just been cached
        self.gone_after = math.inf  # an entry was found to be gone after this many seconds
        self.too_short = 0  # a marked prompt of this many tokens was not cached
        self.unindexed_turns = UnindexedTurns()


class TargetMemory:
    def __init__(self) -> None:
        self.estimator = Estimator()
        self.retry_budget = RetryBudget()
        self.cache = CacheHabits()
        self.lacks_flex = False  # it has rejected a request for the flex tier
        self.key_in_use = ""
        self.served: dict[str, None] = {}  # the models that its replies have lately named
        # For each key, the service tier of calls that name none.
        self.default_tiers: dict[str, str | None] = {}
        # Set once the target has refused an output cap that Tidegate added.
        self.largest_cap: int | None = None
        self.new_cap_name = False  # it takes `max_completion_tokens`, and refuses `max_tokens`

    def learn(self, request: Request, key_id: str, usage: Usage) -> None:
        self.estimator.correct(request.input_tokens, usage)
        if usage.cache_read or usage.cache_write:
            self.cache.is_seen = True
        names_tier = request.header_tier or (request.api.tier_field or "service_tier") in request.fields
        if not names_tier and not self.default_tiers.get(key_id):
            # A call may be served below its account's tier, so a more expensive tier is never forgotten.
            tier = usage.extras.terms.tier if usage.extras else None
            if key_id in self.default_tiers or len(self.default_tiers) < MOST_KEYS:
                self.default_tiers[key_id] = tier if tier != "flex" else None

    def note_served(self, model: str) -> None:
        if model not in self.served:
            self.served = dict.fromkeys([*self.served, model][-MOST_SERVED:])
