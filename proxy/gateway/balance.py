"""Assigns each new conversation to a member of a balanced group, and keeps its later turns there.

The store remembers a conversation's member, so that every replica knows it. A first turn can only be told
by what it asks, which other conversations may ask too. So its entry serves one second turn, and from then on
the conversation is told by its first answer. Calls that begin with the same made-up examples have one first
answer too, so a call continues a conversation only if it has more answers than it had at its assignment.
"""

import asyncio
import random
from collections.abc import Sequence
from hashlib import blake2b

from msgspec import Struct

from proxy.config.model import Route, TargetName
from proxy.core.balance import order_members
from proxy.dialects.base import BULKY, Request
from proxy.dialects.opening import Opening, read_opening
from proxy.gateway.context import Caller
from proxy.store.base import BRIEF_PIN, Store

TAKEN = "-"  # replaces a first turn's entry once a second turn has used it


class Assignment(Struct, eq=False):
    """One call's place in one balanced group."""

    members: list[TargetName]  # in the order to try them
    # If nothing ties the call to the first member: the labels of the members that will do as well.
    equals: frozenset[str] = frozenset()
    entries: tuple[str, ...] = ()  # the names under which the store keeps the conversation's member
    stored: str = ""  # the member that it has there
    answers: int = 0  # how many the conversation had when it was assigned

    async def remember(self, store: Store, label: str) -> None:
        """Notes that the conversation goes to this member now."""
        if self.entries and label != self.stored:
            self.stored = label
            await store.pin(self.entries, f"{self.answers} {label}")


def member_name(issued: str) -> str:
    """The name of the pin that holds the member which made a stored response."""
    return f"member {issued}"


class Balancer:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._taking: set[str] = set()  # the first turns' entries that are being read

    async def assign(self, route: Route, request: Request, caller: Caller) -> dict[TargetName, Assignment]:
        """Returns the assignment of each member of the route's groups."""
        names = [member_name(name) for name in request.state_ids]
        makers = list((await self._store.owners(names)).values()) if names else []
        is_bulky = len(request.body) > BULKY
        opening = await asyncio.to_thread(read_opening, request) if is_bulky else read_opening(request)
        assignments: dict[TargetName, Assignment] = {}
        for index, weights in enumerate(route.balanced):
            if _is_about_account(request):
                found = Assignment(list(weights))
            elif request.api.counts_tokens:  # an agent compares one count with the next
                found = Assignment(order_members(weights, b""))
            elif maker := _find_member(weights, makers):
                found = Assignment(_led_by(maker, order_members(weights, b"")))
            elif opening and not request.state_ids:
                found = await self._assign_conversation(weights, opening, f"{index} {route.name}", caller)
            else:
                found = _assign_at_random(weights)
            assignments |= dict.fromkeys(weights, found)
        return assignments

    async def _assign_conversation(
        self, weights: dict[TargetName, float], opening: Opening, group: str, caller: Caller
    ) -> Assignment:
        # Each run of a job tends to open with the same words. Most first turns never get a second.
        first = BRIEF_PIN + _entry(opening.asked, group, caller.job_name or "", caller.run or "")
        if opening.answered is None:
            return _assign_at_random(weights, (first,))
        # Runs that open alike must not move each other, but a conversation may go on in a later run.
        shared = _entry(opening.answered, group)
        own = _entry(opening.answered, group, caller.run) if caller.run else shared
        later = tuple(dict.fromkeys((own, shared)))
        stored = await self._take_over(first, later) if opening.answers == 1 else None
        found = {own: stored} if stored else await self._store.owners(later, latest=True)
        answers, label = _parse_entry(found.get(own) or found.get(shared))
        member = _find_member(weights, [label])
        if member is None or opening.answers <= answers:  # it is new, or only begins like an earlier one
            return _assign_at_random(weights, later, opening.answers)
        members = _led_by(member, order_members(weights, opening.answered))
        return Assignment(members, entries=later, stored=label if own in found else "", answers=answers)

    async def _take_over(self, first: str, later: tuple[str, ...]) -> str | None:
        """Moves a first turn's entry to the name that later turns have. Returns it, unless it was taken."""
        if first in self._taking:
            return None
        self._taking.add(first)
        try:
            stored = (await self._store.owners([first], latest=True)).get(first, TAKEN)
            if stored == TAKEN:
                return None
            await asyncio.gather(self._store.pin(later, stored), self._store.pin([first], TAKEN))
            return stored
        finally:
            self._taking.remove(first)


def _is_about_account(request: Request) -> bool:
    """A call that makes or reads a stored object, such as a batch, belongs to the route's first provider."""
    return request.api.opaque and bool(request.creates or request.state_ids or request.method != "POST")


def _assign_at_random(
    weights: dict[TargetName, float], entries: tuple[str, ...] = (), answers: int = 0
) -> Assignment:
    equals = frozenset(str(member) for member, weight in weights.items() if weight)
    return Assignment(order_members(weights, random.randbytes(8)), equals, entries, answers=answers)


def _entry(digest: bytes, *context: str) -> str:
    return "conversation " + blake2b(digest + repr(context).encode(), digest_size=12).hexdigest()


def _parse_entry(stored: str | None) -> tuple[int, str]:
    """Reads what `Assignment.remember` stored: the number of answers, and the member's label."""
    answers, _, label = (stored or "0").partition(" ")
    return int(answers), label


def _find_member(weights: dict[TargetName, float], labels: Sequence[str]) -> TargetName | None:
    return next((member for member in weights if str(member) in labels), None)


def _led_by(first: TargetName, members: list[TargetName]) -> list[TargetName]:
    return sorted(members, key=lambda member: member != first)


def in_assigned_order(
    targets: Sequence[TargetName], assignments: dict[TargetName, Assignment]
) -> list[TargetName]:
    """Returns the targets with each group's members in their assigned order."""
    groups = (assignments[target].members if target in assignments else [target] for target in targets)
    return list(dict.fromkeys(member for group in groups for member in group))
