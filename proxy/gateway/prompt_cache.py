"""One call's use of one target's prompt cache: what is warm, what is being written, and what it adds."""

import asyncio
import math
from collections.abc import Collection
from typing import Literal

from msgspec import Struct

from proxy.core.prompt_cache import SHORTEST_CACHED, USUAL_LIFE, CacheIndex, Entry, Prefixes
from proxy.core.usage import Usage
from proxy.dialects.base import Request
from proxy.dialects.prefixes import read_prefixes
from proxy.dialects.registry import TRANSLATED_INTO
from proxy.gateway.clock import monotonic
from proxy.gateway.memory import FRESH_FOR
from proxy.gateway.registry import Target

# What a target caches: the prefixes that a request marks, any long prefix, whole prompts, or the prefixes
# that Tidegate marks while translating, which it does only if it expects the prompt to come again.
type Kind = Literal["marked", "prefixes", "prompts", "translated"]
type Owner = tuple[str, str]  # a target's label, and the id of a key or of its declared account

MISSES_TO_DOUBT = 2
ANY_KEY = ""  # owns the prefixes that calls have brought, whether they were cached or not


class Write(Struct, eq=False):
    """A call under way that will leave some prefixes cached."""

    owner: Owner
    began: float
    ended: asyncio.Future[None]
    failed: bool = False  # its call was sent, and got no answer


class PromptCaches:
    """What this process knows of all targets' caches."""

    def __init__(self) -> None:
        self.index = CacheIndex()
        self.writes: dict[Owner, dict[int, Write]] = {}

    def use(self, request: Request, target: Target, now: float) -> CacheUse | None:
        """Returns None if the target will cache none of the call. Nothing is hashed until it is needed."""
        if request.input_tokens < SHORTEST_CACHED or not request.api.prompt_fields or request.state_ids:
            return None
        habits = target.memory.cache
        if habits.misses >= MISSES_TO_DOUBT and not habits.is_seen:
            return None  # no reply has shown a cache; the first that does will end this
        kind = _kind_of(request, target, now)
        return CacheUse(self, request, target, kind) if kind else None


def _kind_of(request: Request, target: Target, now: float) -> Kind | None:
    dialect, kind = target.provider.wire.dialect, target.provider.preset.caches
    if dialect == request.api.dialect.name:
        if request.api.caches_only_marked:
            return "marked"
    elif (api := TRANSLATED_INTO.get(dialect)) and api.caches_only_marked:
        return "translated"
    if kind == "marked":  # the preset does not say, so only replies can show that it caches
        return "prefixes" if target.memory.cache.is_seen else None
    if price := target.standard_price(now):
        if (price.cached_input or price.input) >= price.input and not target.memory.cache.is_seen:
            return None
        # A provider that charges for writes stores whole prompts.
        if (price.cache_write or 0.0) > price.input:
            return "prompts"
    return kind


class CacheUse:
    def __init__(self, caches: PromptCaches, request: Request, target: Target, kind: Kind) -> None:
        self._caches, self._request, self._target, self.kind = caches, request, target, kind
        self._habits = target.memory.cache
        self._prefixes: Prefixes | None = None
        self._readable: list[int] = []  # the digests of the prefixes that it can read, shortest first
        self._written: list[int] = []  # the indexes of those that it leaves cached
        self.is_shared = False  # a recent call had the same prefix
        self._seen: Entry | None = None
        self._assumes_cached = False  # it counts on its unindexed turns being cached
        # Of the attempt under way:
        self._unindexed = 0
        self._owner: Owner = ("", "")
        self._began = 0.0
        self._hit: tuple[int, Entry] | None = None
        self._write: Write | None = None

    @property
    def prefixes(self) -> Prefixes:
        if self._prefixes is None:
            found = self._prefixes = read_prefixes(
                self._request, self._mark, only_if_marked=self.kind == "marked"
            )
            if self.kind in ("prefixes", "translated"):
                found.life = 0.0  # the target is not sent the caller's marks
            last = len(found.ends) - 1
            self._written = {"marked": found.marked, "prompts": [*found.marked, last]}.get(
                self.kind, list(range(last + 1))
            )
            self._readable = found.digests[: max(self._written, default=-1) + 1]
        return self._prefixes

    @property
    def _mark(self) -> bytes:
        """The key of the cache marks that the caller may have written, if they are worth a search."""
        api = self._request.api
        if self.kind == "translated":  # some callers put the target's marks in another API's calls
            return TRANSLATED_INTO[self._target.provider.wire.dialect].cache_mark
        return api.cache_mark if api.caches_only_marked or self.kind == "prompts" else b""

    @property
    def is_cacheable(self) -> bool:
        return bool(self.prefixes and self._written)

    def _tokens(self, index: int) -> int:
        """The estimated tokens of a prefix. An index of -1 stands for none."""
        ends = self.prefixes.ends
        share = ends[index] / max(1, ends[-1]) if index >= 0 else 0.0
        return self._target.memory.estimator.input(round(self._request.input_tokens * share))

    def _owner_of(self, key_id: str) -> Owner:
        return self._target.label, self._target.accounts.get(key_id, key_id)

    def _longest(self, key_id: str) -> tuple[int, Entry] | None:
        if not self.is_cacheable:
            return None
        return self._caches.index.longest(self._owner_of(key_id), self._readable, monotonic())

    def _trusted(self, key_id: str) -> tuple[int, Entry] | None:
        hit, habits = self._longest(key_id), self._habits
        is_doubted = hit and (
            habits.misses >= MISSES_TO_DOUBT or monotonic() - hit[1].confirmed_at >= habits.gone_after
        )
        return None if is_doubted else hit

    def cached(self, key_ids: Collection[str]) -> dict[str, int]:
        """For each key, the tokens that admission may count on being read from the cache."""
        found = {}
        for key_id in key_ids:
            hit = self._trusted(key_id)
            if hit and (not hit[1].users or monotonic() - hit[1].confirmed_at < FRESH_FOR):
                found[key_id] = self._tokens(hit[0])
        if unindexed := self._unindexed_tokens(key_ids):
            turns = self._habits.unindexed_turns
            self._assumes_cached = self._assumes_cached or turns.may_assume_cached(monotonic())
            if self._assumes_cached and not turns.were_missed:
                return dict.fromkeys(key_ids, unindexed)
        return found

    def _unindexed_tokens(self, key_ids: Collection[str]) -> int:
        """The tokens of the earlier turns, if the index lacks them. See `UnindexedTurns`."""
        if self.kind not in ("marked", "translated") or not self.is_cacheable:
            return 0
        index = min(self.prefixes.answered, len(self._readable) - 1)
        owners = set(map(self._owner_of, key_ids))
        if index < 0 or len(owners) != 1:  # there is no telling which of several accounts has them
            return 0
        known = self._caches.index.longest(owners.pop(), self._readable, -math.inf)  # even if it has expired
        tokens = self._tokens(index)
        return 0 if tokens < SHORTEST_CACHED or (known and 2 * self._tokens(known[0]) > tokens) else tokens

    def is_mostly_cached(self, key_ids: Collection[str]) -> bool:
        return 2 * max(self.cached(key_ids).values(), default=0) > self._tokens(len(self.prefixes.ends) - 1)

    def write_to_await(self, key_ids: list[str], longest_wait: float) -> Write | None:
        """Returns another call's write, if it will cache most of what this call would otherwise pay for."""
        under_way = [
            writes for owner in map(self._owner_of, key_ids) if (writes := self._caches.writes.get(owner))
        ]
        if not under_way or self._habits.misses >= MISSES_TO_DOUBT or not self.is_cacheable:
            return None
        warm = max((hit[0] for key_id in key_ids if (hit := self._trusted(key_id))), default=-1)
        saved, since = self._tokens(warm), monotonic() - longest_wait
        enough = saved + max(SHORTEST_CACHED, (self._tokens(len(self.prefixes.ends) - 1) - saved) / 2)
        for index in reversed(range(warm + 1, len(self._readable))):
            if (tokens := self._tokens(index)) < enough or tokens <= self._habits.too_short:
                break
            for writes in under_way:
                if (write := writes.get(self._readable[index])) and write.began > since:
                    return write
        return None

    def note_arrival(self) -> bool:
        """Finds out whether other calls bring most of this prompt. True the first time that it is asked."""
        index, owner, now = self._caches.index, (self._target.label, ANY_KEY), monotonic()
        half = next(n for n, end in enumerate(self.prefixes.ends) if 2 * end >= self.prefixes.ends[-1])
        digest, is_first = self._readable[half : half + 1], self._seen is None
        seen = index.longest(owner, digest, now)
        self.is_shared |= seen is not None and seen[1] is not self._seen
        if is_first:
            self._seen = Entry(now + USUAL_LIFE, now)
            index.add(owner, digest, self._seen)
        return is_first

    def begin(self, key_id: str, *, leads: bool) -> None:
        """An attempt leaves. If it `leads`, other calls may wait for what it writes."""
        self._owner, self._began, self._hit = self._owner_of(key_id), monotonic(), self._longest(key_id)
        self._unindexed = self._unindexed_tokens([key_id])
        warm = self._hit[0] if self._hit and self._trusted(key_id) else -1
        if self._hit:
            self._hit[1].users += 1
        leads &= self.is_shared or self.kind != "translated"
        will_write = leads and self._written
        if will_write and self._tokens(max(self._written)) - self._tokens(warm) >= SHORTEST_CACHED:
            self.start_write(self._owner, warm)

    def start_write(self, owner: Owner, warm: int = -1) -> None:
        """Lets other calls wait for this one to cache its prefixes, beyond the one with the index `warm`."""
        self._write = Write(owner, monotonic(), asyncio.get_running_loop().create_future())
        writes = self._caches.writes.setdefault(owner, {})
        for index in self._written:
            if index > warm:
                writes.setdefault(self._readable[index], self._write)

    def note_answer(self, usage: Usage | None) -> None:
        """The reply has begun, so its prefixes can be read. `usage` is what it has reported so far."""
        if not self._written:
            return
        habits, must_report = self._habits, self.kind in ("marked", "translated")
        if usage and usage.input and must_report and not (usage.cache_read or usage.cache_write):
            if self.kind == "marked" or self.is_shared:
                habits.too_short = max(habits.too_short, self._tokens(max(self._written)))
        else:
            if usage and usage.input and self._tokens(max(self._written)) <= habits.too_short:
                habits.too_short = 0
            # The next turn has no mark where this one does, so the prefix just before each mark is kept too.
            kept = {*self._written, *(index - 1 for index in self._written if index), *(self._hit or ())[:1]}
            entry = Entry(self._began + max(USUAL_LIFE, self.prefixes.life - 10), monotonic())
            self._caches.index.add(self._owner, [self._readable[index] for index in kept], entry)
        self.end_write()

    def end(self, usage: Usage | None) -> None:
        """The attempt has ended. `usage` is what the provider reported, if it did."""
        if self._write:
            self._write.failed = True
        self.end_write()
        if self._unindexed and (usage or self._assumes_cached):
            were_found = usage is not None and 2 * usage.cache_read >= self._unindexed
            self._habits.unindexed_turns.note(were_found, monotonic())
            self._unindexed = 0
        if self._hit:
            self._hit[1].users -= 1
            if usage and (expected := self._tokens(self._hit[0])) >= SHORTEST_CACHED:
                self._learn(2 * usage.cache_read >= expected, self._began - self._hit[1].confirmed_at)
            self._hit = None

    def _learn(self, was_found: bool, age: float) -> None:
        habits = self._habits
        if was_found:
            habits.misses, habits.gone_after = 0, math.inf if age >= habits.gone_after else habits.gone_after
        elif age < FRESH_FOR:
            habits.misses += 1
        else:
            habits.gone_after = min(habits.gone_after, max(FRESH_FOR, 0.9 * age))

    def end_write(self) -> None:
        if write := self._write:
            writes, self._write = self._caches.writes.get(write.owner, {}), None
            for index in self._written:
                if writes.get(self._readable[index]) is write:
                    del writes[self._readable[index]]
            if not writes:
                self._caches.writes.pop(write.owner, None)
            write.ended.set_result(None)
