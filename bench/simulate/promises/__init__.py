"""The promises that must hold in every world. Each check yields a sentence for each breach that it finds."""

from collections.abc import Callable, Iterator

from bench.simulate.play import Run
from bench.simulate.promises import delivery, notices, sharing, spending

PROMISES: dict[str, Callable[[Run], Iterator[str]]] = {
    "delivered": delivery.as_many_delivered,
    "soon": delivery.about_as_soon,
    "needless-fallback": delivery.fallback_only_when_needed,
    "unused-fallback": delivery.fallback_rescues,
    "answers": delivery.answers_are_whole_and_bought_once,
    "bill": spending.bill_within_caps,
    "needless-refusal": spending.refused_only_when_spent,
    "savings": spending.cache_and_flex_save,
    "runs": sharing.runs_finish,
    "guard-rails": sharing.guard_rails_hold,
    "accounts": sharing.accounts_count_once,
    "balance": sharing.balanced_by_weight,
    "recovery": delivery.recovers,
    "idle": delivery.nothing_held_or_spinning,
    "false-notice": notices.no_false_or_repeated_notice,
    "missing-notice": notices.every_incident_told,
}


def broken_promises(run: Run) -> dict[str, str]:
    return {name: found for name, check in PROMISES.items() if (found := next(check(run), None))}
