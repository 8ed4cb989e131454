"""Which key and which target a call should use."""

from collections.abc import Mapping, Sequence
from enum import IntEnum

from msgspec import Struct

from proxy.core.accounts import as_known
from proxy.core.denials import Denial, trial_is_due
from proxy.core.records import Records
from proxy.core.retry import Tries
from proxy.core.scopes import KeyScopes
from proxy.core.state import state_of

# The seconds that a new conversation waits for its assigned member while another has room.
WORTH_A_SHARE = 2.0


class Affinity(IntEnum):
    """Why a call prefers a target. Candidates are tried in this order, and then in the route's."""

    ISSUER = 0  # it issued the reasoning in the call's history, which any other target would lose
    RUN = 1  # the call's run has been using it
    NONE = 2


def order_keys(
    records: Records,
    keys: tuple[KeyScopes, ...],
    in_use: str,
    tries: Tries,
    now: float,
    cached: Mapping[str, int],
    run: str,
) -> tuple[KeyScopes, ...]:
    """Returns the keys that a call may use, in the order to try them.

    It prefers the key that has its run's reservation, then the one that has most of its prompt `cached`,
    then the one `in_use`.
    """
    target_is_down = state_of(records, keys[0].target_scope.name).health.is_open(now)

    def rank(key: KeyScopes) -> tuple[bool, float, bool, int, bool]:
        key = as_known(records, key)
        if target_is_down:  # its trials take turns among the keys, in case only some of them work
            turn = state_of(records, key.model_scope.name).health.breaker.failed_at
        else:  # a key whose trial is due goes first, or its circuit would never close
            turn = not trial_is_due(records, key.keyed_scopes, now)
        keyed = (scope for scope in key.scopes if scope.id.key_id)
        reserved = bool(run) and any(run in state_of(records, scope.name).counters.runs for scope in keyed)
        return key.id in tries.failed_keys, turn, not reserved, -cached.get(key.id, 0), key.id != in_use

    return tuple(sorted([key for key in keys if key.id not in tries.refused_keys] or keys, key=rank))


class Prospect(Struct):
    """What one call would meet at one target."""

    denial: Denial | None  # by the target
    backoff: float = 0.0  # what is left of the call's own pause before a retry there
    demoted: bool = False  # it has had its attempts, and is used again only if nothing else is ready
    is_issuer: bool = False  # see `Affinity.ISSUER`: it is worth any pause
    own: Denial | None = None  # by the call's job or client, which another target would not avoid
    group: object = None  # the same for the members of a balanced group, if any of them will do as well

    @property
    def worst(self) -> Denial | None:
        own, denial = self.own, self.denial
        return own if own and (not denial or own.severity >= denial.severity) else denial

    @property
    def ready(self) -> bool:
        """Whether the target could take the call now."""
        return not self.backoff and (self.denial is None or self.denial.state == "ready")

    def is_possible(self, time_left: float) -> bool:
        if self.ready and self.own is None:
            return True
        denials = [denial for denial in (self.denial, self.own) if denial]
        soonest = max([self.backoff, *(denial.min_wait for denial in denials)])
        return time_left > 0 and soonest <= time_left and not any(denial.final for denial in denials)

    def is_worth(self, patience: float) -> bool:
        """Whether to wait for it although a later target may be ready."""
        if self.ready:
            return True
        denial = self.denial
        if denial and denial.outlasts(patience):
            return False
        expected = 0.0 if denial is None or denial.cause in ("busy", "trial") else denial.wait
        return patience > 0 and max(self.backoff, expected) <= patience


def choose(prospects: Sequence[Prospect], patience: float, time_left: float) -> list[int]:
    """Returns the indexes of the targets to wait for.

    That is the first target that can take the call within `patience`. If there is none, it is every target
    that might do so within `time_left`, and the call takes whichever admits it first.
    """
    possible = [index for index, prospect in enumerate(prospects) if prospect.is_possible(time_left)]
    for index in possible:
        prospect = prospects[index]
        longest = time_left if prospect.is_issuer else min(patience, time_left)
        if not prospect.demoted and prospect.is_worth(longest):
            return [_least_delayed(prospects, possible, index) if prospect.group else index]
    ready = [index for index in possible if prospects[index].ready]
    return ready[:1] or possible


def _least_delayed(prospects: Sequence[Prospect], possible: list[int], assigned: int) -> int:
    """Returns the first member of the group that can take the call soon, or else the assigned one."""
    for index in possible:
        member = prospects[index]
        if (
            member.group is prospects[assigned].group
            and not member.demoted
            and member.is_worth(WORTH_A_SHARE)
        ):
            return index
    return assigned
