"""Tracks which replicas are alive, and renews the leases on their calls and claims."""

from typing import Self

from msgspec import Struct

from proxy.core.counters import Counters, InFlight, QueueClaim
from proxy.core.records import CLOCK_STEP, Record, Records, Replica
from proxy.core.state import ScopeState

FLEET = "fleet"
LEASE = 10.0  # seconds


class Fleet(Record, tag="Fleet"):
    replicas: dict[str, float] = {}  # each with the end of its lease

    def alive(self, now: float) -> list[str]:
        return sorted(replica for replica, expires in self.replicas.items() if expires > now)

    def rejoin(self, local: Self, base: Self, replica: str, lost: bool, now: float) -> None:
        for name, expires in local.replicas.items():
            if name == replica or (lost and name not in self.replicas):
                self.replicas[name] = expires


class Renew(Struct):
    """Renews a replica's lease, and drops what dead replicas held. `scopes` come from `scopes_to_renew`."""

    scopes: list[str]
    leaving: bool = False

    def apply(self, records: Records, now: float) -> None:
        replica = records.replica
        latest = now + replica.lease
        expires = now if self.leaving else latest
        fleet = records.edit(FLEET, Fleet)
        fleet.replicas[replica.id] = expires
        fleet.replicas = {name: min(end, latest) for name, end in fleet.replicas.items() if end > now}
        for name in self.scopes:
            state = records.edit(name, ScopeState)
            counters = state.counters
            if _is_ahead(state, latest, now):
                state.rewind(now)
                for _, held in _leased(counters):
                    held.expires = min(held.expires, latest)
            for holder, held in _leased(counters):
                if holder == replica.id:
                    held.expires = expires
            counters.in_flight = {key: each for key, each in counters.in_flight.items() if each.expires > now}
            counters.claims = {owner: each for owner, each in counters.claims.items() if each.expires > now}


def scopes_to_renew(records: dict[str, Record], replica: Replica, now: float) -> list[str]:
    """The scopes where this replica or a dead one holds something, and those that are ahead in time."""

    def is_due(state: ScopeState) -> bool:
        holds = any(holder == replica.id or held.expires <= now for holder, held in _leased(state.counters))
        return holds or _is_ahead(state, now + replica.lease, now)

    return [name for name, state in records.items() if isinstance(state, ScopeState) and is_due(state)]


def _is_ahead(state: ScopeState, latest: float, now: float) -> bool:
    leases = _leased(state.counters)
    return state.is_ahead(now) or any(held.expires > latest + CLOCK_STEP for _, held in leases)


def _leased(counters: Counters) -> list[tuple[str, InFlight | QueueClaim]]:
    """What replicas hold on a scope, each with its holder."""
    return [*counters.in_flight.items(), *((claim.replica, claim) for claim in counters.claims.values())]
