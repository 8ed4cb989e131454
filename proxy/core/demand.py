"""What a call asks of the limits that it meets."""

from msgspec import Struct

from proxy.core.limits import Meter
from proxy.core.scopes import LimitScope
from proxy.core.usage import Charging, Price, Usage

type Amounts = dict[Meter, float]


class HostedTools(Struct):
    """Tools that the provider runs within a call."""

    uses: int  # the most that the call allows
    fee: float  # USD for one use, at most
    tokens: int  # that one use may add to the input
    rereads: bool = False  # each use is followed by another pass over the whole input
    fewest_uses: int = 1  # the lowest bound that the provider would keep to


class Demand(Struct, omit_defaults=True):
    """What a call is expected to use, and the most that it can. Input and output are in tokens."""

    input: int = 0
    output: int = 0  # what it is expected to produce
    cap: int = 0  # the output cap that it names, if any
    longest: int = 0  # the most that it can produce
    price: Price | None = None  # the dearest rates that it can meet
    requests: int = 1
    rank: int = 1  # of its priority
    batch: bool = False  # several calls, which a short limit can spread over time
    free: bool = False  # its model needs no credit
    cached: int = 0  # the part of the input that the prompt cache should have, on the key in question
    may_be_cached: bool = False  # the provider may have it cached, although this process does not know it
    run: str = ""  # the `run_key` of its run, whose reservation it uses first
    usd: float = 0.0  # for a whole run: what it is declared to cost
    burndown: float = 1.0  # what one output token counts as against a provider's `tokens` limits
    # The worst case, which caps reserve for.
    most_input: int = 0
    choices: int = 1
    passes: int = 1  # how often the model may run within the call
    tools: HostedTools | None = None
    must_send_cap: bool = False  # `longest` is only a guess, so the provider must be told it


def count(charging: Charging, requests: float, prompt: float, output: float, cap: float) -> Amounts:
    """Returns what each meter is charged, by a provider that counts in this way."""
    if cap and charging in ("sum", "reserved"):
        output = cap
    tokens = prompt if charging == "input" else prompt + output
    if charging == "larger":
        tokens = max(prompt, cap)
    return {"requests": requests, "tokens": tokens, "input": prompt, "output": output}


def expected(scope: LimitScope, demand: Demand, reads_count: bool | None = None) -> Amounts:
    """What buckets are charged when the call is sent. `reads_count` overrides the scope's own setting."""
    prompt = demand.input
    if demand.cached and not (scope.cache_reads_count if reads_count is None else reads_count):
        prompt -= demand.cached
    amounts = count(scope.charging, demand.requests, prompt, demand.output, demand.cap)
    # A provider that reserves the output cap applies its burndown only when the call ends.
    if demand.burndown != 1 and not (demand.cap and scope.charging == "reserved"):
        amounts["tokens"] += extra_burndown(scope, demand, demand.output)
    return amounts


def actual(scope: LimitScope, demand: Demand, usage: Usage) -> Amounts:
    """What the call turned out to cost."""
    prompt = usage.input if scope.cache_reads_count else max(0, usage.input - usage.cache_read)
    cap = 0 if scope.charging == "reserved" else demand.cap
    amounts = count(scope.charging, demand.requests, prompt, usage.output, cap)
    if demand.burndown != 1:
        amounts["tokens"] += extra_burndown(scope, demand, usage.output)
    return amounts


def extra_burndown(scope: LimitScope, demand: Demand, output: float) -> float:
    """The tokens that a provider counts for this output beyond the output itself."""
    return 0.0 if scope.id.belongs_to_caller else output * (demand.burndown - 1)
