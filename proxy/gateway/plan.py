"""Finds a call's route, and the targets and keys that it may use, in order."""

from collections.abc import Sequence
from difflib import get_close_matches
from operator import attrgetter

from msgspec.structs import replace

from proxy.config.limits import caps_money
from proxy.config.model import Params, Provider, Route, TargetName
from proxy.config.prices import FREE
from proxy.config.routing import reaches
from proxy.core.limits import Limit
from proxy.core.records import Records
from proxy.core.selection import Affinity
from proxy.dialects.base import Request
from proxy.gateway.balance import Assignment, in_assigned_order
from proxy.gateway.call import Call, Candidate, owner_name, size_name
from proxy.gateway.context import Caller, Rejected
from proxy.gateway.flex import choose_tiers
from proxy.gateway.prompt_cache import PromptCaches
from proxy.gateway.registry import NO_MODEL, Target, TargetRegistry
from proxy.gateway.reserving import has_reserved
from proxy.gateway.worst_case import Exposure

SUBSCRIPTION_TOKEN = "sk-ant-oat"
MOST_ROUTES_LISTED = 50
_CALL_ELSEWHERE = "call it where no such limit applies"


def find_route(registry: TargetRegistry, request: Request, caller: Caller, issuers: dict[str, str]) -> Route:
    if request.model is None:
        return _route_without_model(registry, request, caller, issuers)
    route = named_route(registry, request.model, caller)
    if request.api.opaque and (request.creates or request.state_ids or request.method != "POST"):
        _require_account(route.primary.provider, caller)  # naming a model does not open its files
    return route


def named_route(registry: TargetRegistry, model: str, caller: Caller) -> Route:
    route = registry.route(model, caller.dialect)
    if route is None:
        names = reachable_routes(registry, caller)
        unrestricted = not (caller.client and caller.client.routes is not None)
        # An agent that was written for a provider asks for the bare name of one of its models.
        same = [target.label for target in registry.targets() if unrestricted and target.model == model]
        close = same or get_close_matches(model, names, 1)
        hint = f"; did you mean {close[0]!r}?" if close else "."
        message = f"there is no route for the model {model!r}{hint}"
        message += f" Routes: {', '.join(names[:MOST_ROUTES_LISTED]) or 'none'}."
        if unrestricted:
            message += f" Or ask for provider/model, of: {', '.join(registry.config.providers) or 'none'}."
        raise Rejected(404, "model_not_found", message)
    if caller.client and not reaches(caller.client, route, model):
        raise Rejected(403, "route_not_allowed", f"client {caller.client.name} may not use {model!r}")
    return route


def reachable_routes(registry: TargetRegistry, caller: Caller) -> list[str]:
    client, routes = caller.client, registry.config.routes
    return [name for name, route in routes.items() if not client or reaches(client, route, name)]


def _route_without_model(
    registry: TargetRegistry, request: Request, caller: Caller, issuers: dict[str, str]
) -> Route:
    """A call about a stored object goes to its provider; others to the job's, or the first that fits."""
    config = registry.config
    served = {name: provider.serving(NO_MODEL, caller.dialect) for name, provider in config.providers.items()}
    fitting = [name for name, provider in served.items() if provider.wire.dialect == caller.dialect]
    made_by = [issuers[name].partition(" ")[2] for name in request.state_ids if name in issuers]
    asked = caller.headers.get("x-tidegate-provider")
    route = registry.route(caller.job.route, caller.dialect) if caller.job and caller.job.route else None
    # Another dialect's server could not answer a passthrough call.
    of_job = [each.provider for each in route.targets if each.provider in fitting] if route else []
    candidates = [asked] if asked else [*made_by, *of_job, caller.dialect, *fitting]
    name = next((name for name in candidates if name in config.providers), None)
    if name is None:
        wanted = f"named {asked[:64]!r}" if asked else f"of the {caller.dialect} dialect"
        message = f"the call names no model, and there is no provider {wanted}"
        raise Rejected(404, "provider_not_found", message)
    _require_account(name, caller)
    targets = (TargetName(name, NO_MODEL),)
    return Route(name=f"{name}/*", targets=targets, retry=config.retry, timeouts=config.timeouts)


def _require_account(provider: str, caller: Caller) -> None:
    client, whole = caller.client, f"{provider}/*"
    if client and not reaches(client, Route(name=whole, targets=(TargetName(provider, "*"),)), whole):
        message = f"this path concerns the whole account, so client {client.name} needs the route {whole!r}"
        raise Rejected(403, "route_not_allowed", message)


async def add_candidates(
    call: Call, assignments: dict[TargetName, Assignment], caches: PromptCaches, records: Records, now: float
) -> None:
    request, caller, registry = call.request, call.caller, call.registry
    call.caller_scopes, call.planned_at = registry.caller_scopes(caller), now
    route, primaries = call.route, call.route.primaries
    targets: Sequence[TargetName] = route.targets if caller.fallback else primaries
    if assignments:
        targets = in_assigned_order(targets, assignments)
    candidates: list[Candidate] = []
    counting, call.is_free = not request.api.uses_model_limits(request), request.api.is_free(request)
    for target_name in targets:
        target = registry.target(TargetName(target_name.provider, NO_MODEL) if counting else target_name, now)
        if target.provider.endpoints:
            target = registry.at_endpoint(target, target_name.model, caller.dialect)
        if not target.priced:
            await target.find_price()
        candidate = Candidate(target.key_set, len(candidates) < len(primaries))
        if assignments and not counting:
            candidate.assignment = assignments.get(target_name)
        if route.params and not counting:
            candidate.params = _params_for(call, target_name, target)
        if target.provider.caller_keys != "never":
            _use_callers_key(candidate, call, now)
        _skip_if_unfit(candidate, target, call)
        is_reserved = caller.run and not caller.prefers and has_reserved(records, candidate, caller.run_key)
        if target.label == caller.prefers or is_reserved:
            candidate.affinity = Affinity.RUN
        candidates.append(candidate)
    if assignments and caller.run:
        _keep_run_in_group(candidates, records, caller.run_key)
    if request.state_ids:
        _keep_with_state(candidates, call)
    elif request.reasoning_ids:
        _prefer_issuer(candidates, call)
    for candidate in candidates:
        candidate.cache = caches.use(request, candidate.target, now)
    choose_tiers(call, candidates, records, now)
    if len(candidates) > 1:
        candidates.sort(key=attrgetter("affinity"))
    call.candidates = candidates
    note_caps(call)


def _params_for(call: Call, name: TargetName, target: Target) -> Params | None:
    """Params are written in the provider's usual API, so a call that it serves in another gets none."""
    usual = call.registry.config.providers[name.provider].serving(name.model)
    return call.route.params.get(name) if usual.wire.dialect == target.provider.wire.dialect else None


def _keep_run_in_group(candidates: list[Candidate], records: Records, run: str) -> None:
    """A run's conversations stay within the group that it has been using, unless it has reserved."""
    used = next((each.assignment for each in candidates if each.affinity is Affinity.RUN), None)
    if used is None:
        return
    members = [candidate for candidate in candidates if candidate.assignment is used]
    reserved = [member for member in members if used.equals and has_reserved(records, member, run)]
    if reserved:
        used.equals = frozenset()
    for member in members:
        member.affinity = Affinity.RUN if member in (reserved or members) else Affinity.NONE


def note_caps(call: Call) -> None:
    """Marks the candidates that a cap on tokens or money applies to, and reads what the call may cost."""
    for candidate in call.candidates:
        if not (candidate.key_set.has_caps or (call.caller_scopes and candidate.key_set.keys)):
            continue
        meters = {limit.meter for limit in _caps(candidate, call)}
        candidate.is_capped = bool(meters - {"requests"})
        if candidate.is_capped and candidate.params:
            candidate.exposure = _exposure(call, candidate.as_sent(call.request))
        elif candidate.is_capped and call.exposure is None:
            call.exposure = _exposure(call, call.request)
        if "usd" in meters and (tool := _unbounded_tool(candidate, call)):
            _skip_as_unpriced(candidate, f"the uses of `{tool[:64]}` cannot be bounded; {_CALL_ELSEWHERE}")


def _unbounded_tool(candidate: Candidate, call: Call) -> str | None:
    api, target, exposure = call.request.api, candidate.target, candidate.exposure or call.exposure
    if candidate.closed or call.is_free or not (exposure and exposure.drivers.unbounded_tools):
        return None
    is_free = target.provider.preset.local or target.settings.price == FREE
    is_translated = target.provider.wire.dialect != api.dialect.name  # a translation refuses hosted tools
    return None if is_free or is_translated else api.unbounded_tool(exposure.drivers, target.model)


def _skip_as_unpriced(candidate: Candidate, cause: str) -> None:
    candidate.skip(400, "model_not_priced", f"a `usd` limit applies, and {cause}")


def _exposure(call: Call, request: Request) -> Exposure:
    sizes = [call.issuers.get(size_name(name)) for name in request.state_ids]
    stored = None if None in sizes else max((int(size or 0) for size in sizes), default=0)
    return Exposure(request.api.cost_drivers(request), stored)


def _use_callers_key(candidate: Candidate, call: Call, now: float) -> None:
    target, credential = candidate.target, call.caller.credential
    provider = target.provider
    is_primary = provider.name == _key_taker(call)
    if credential and is_primary and _takes(provider, credential):
        candidate.key_set = call.registry.callers_key_set(target, credential, now)
    elif not provider.keys and is_primary:
        names = " or ".join(provider.preset.key_variables)
        fix = f", or start the proxy with {names} set" if names and call.registry.config.path is None else ""
        reason = f"the proxy has no key for {provider.name}: send your own{fix}"
        candidate.skip(401, "missing_api_key", reason)
    elif not provider.keys:
        candidate.unsupported("a caller's key goes only to the provider that leads the route")


def _key_taker(call: Call) -> str:
    """The one provider that may get the caller's key: the route's first, or a member of its first group."""
    providers = [call.registry.config.providers[name.provider] for name in call.route.primaries]
    credential = call.caller.credential or ""
    takers = [each for each in providers if each.caller_keys != "never" and _takes(each, credential)]
    # A subscription's token goes to its issuer, and not to a member that would take any key.
    return min(takers, key=lambda each: each.caller_keys == "always", default=providers[0]).name


def _takes(provider: Provider, credential: str) -> bool:
    return provider.caller_keys == "always" or credential.startswith(SUBSCRIPTION_TOKEN)


def _skip_if_unfit(candidate: Candidate, target: Target, call: Call) -> None:
    request, context = call.request, target.settings.context
    if context and (tokens := target.memory.estimator.input(request.input_tokens)) > context:
        reason = f"prompt is too long: about {tokens} tokens > {context} maximum context length"
        candidate.skip(400, "context_length_exceeded", reason)
    elif not candidate.closed and (cause := _unpriceable(candidate, call)):
        _skip_as_unpriced(candidate, cause)
    elif request.api.same_model_only and not _same_model(target.model, call.route.primary.model):
        candidate.unsupported("another model's vectors would spoil an index")
    elif request.api.opaque and request.model and target.provider.wire.dialect != call.caller.dialect:
        candidate.unsupported("it speaks another dialect, and this path is not translated")


def _caps(candidate: Candidate, call: Call) -> list[Limit]:
    scopes = candidate.key_set.keys[0].scopes + call.caller_scopes
    return [limit for scope in scopes for _, limit in scope.caps]


def _unpriceable(candidate: Candidate, call: Call) -> str | None:
    """Why the cost of a paid call could not be bounded, if a `usd` limit needs that."""
    request, target = call.request, candidate.target
    if target.model and not (candidate.key_set.has_caps or call.caller_scopes):
        return None
    by_token = not request.api.opaque or request.generates
    if call.is_free or (by_token and target.price_list) or target.provider.preset.local:
        return None
    capped = any(limit.meter == "usd" for limit in _caps(candidate, call))
    # A call that names no model, such as a batch, may use any.
    models = target.provider.models
    if not capped and (target.model or not any(caps_money(each.limits) for each in models.values())):
        return None
    if by_token:
        return "this model has no known `price`"
    if target.settings.price == FREE:
        return None
    path = request.path.partition("/")[0][:32]
    return f"the cost of /{path} cannot be bounded; {_CALL_ELSEWHERE}"


def _same_model(model: str, other: str) -> bool:
    """A reseller puts the maker's name before a model's."""
    return model == other or model.endswith(f"/{other}") or other.endswith(f"/{model}")


def _issuing_key(candidate: Candidate, issuer: str) -> str | None:
    name = candidate.target.provider.name
    return next((key.id for key in candidate.key_set.keys if owner_name(name, key.id) == issuer), None)


def _keep_with_state(candidates: list[Candidate], call: Call) -> None:
    """A call that names a stored object can go only to the provider and key that stored it."""
    issuer = next((call.issuers[name] for name in call.request.state_ids if name in call.issuers), None)
    provider = issuer.partition(" ")[2] if issuer else call.route.primary.provider
    for candidate in candidates:
        if candidate.target.provider.name != provider:
            candidate.unsupported(f"the call names something that only {provider} has stored")
        elif issuer and not candidate.key_set.uses_callers_key and (key := _issuing_key(candidate, issuer)):
            candidate.key_set = candidate.target.pinned[key]


def _prefer_issuer(candidates: list[Candidate], call: Call) -> None:
    """Prefers the target and key that issued the latest reasoning, or the primary if that is unknown."""
    known = [call.issuers[name] for name in call.request.reasoning_ids if name in call.issuers]
    for candidate in sorted(candidates, key=attrgetter("affinity")):
        key_id = _issuing_key(candidate, known[-1]) if known else None
        leads = candidate.is_primary and candidate.target.provider.name == call.route.primary.provider
        if not candidate.closed and (key_id or (not known and leads)):
            if key_id and len(candidate.key_set.keys) > 1:  # the other keys remain, as a later candidate
                pinned = candidate.target.pinned[key_id]
                candidates.append(replace(candidate, key_set=pinned, affinity=Affinity.ISSUER))
            else:
                candidate.affinity = Affinity.ISSUER
            return
