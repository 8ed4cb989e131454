"""`/status`, laid out for a terminal."""

from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from proxy.cli.remote import printable
from proxy.report.wording import span

Json = dict[str, Any]
Row = Sequence[Text | str | None]

COLOURS = {
    "down": "red",
    "evicted": "red",
    "paused": "yellow",
    "trial due": "yellow",
    "queueing": "blue",
    "ready": "green",
}  # the most urgent first
HEALTH = {"good": ("✓", "green"), "bad": ("✗", "red"), "neutral": ("·", "dim")}
SPARKS = " ▁▂▃▄▅▆▇█"
BAR_WIDTH = 10
MARKS = 12
PIPE_WIDTH = 1000  # a row stays one line, for grep


def open_console() -> Console:
    console = Console(highlight=False)
    return console if console.is_terminal else Console(highlight=False, width=PIPE_WIDTH)


def cell(text: str, style: str = "") -> Text:
    """Names and a provider's words are neither markup nor escape codes."""
    return Text(printable(text), style)


def screen_of(picture: Json, most_rows: int | None = None) -> Group:
    return Group(*_Screen(picture, most_rows).parts())


class _Screen:
    def __init__(self, picture: Json, most_rows: int | None) -> None:
        self._picture = picture
        self._most_rows = most_rows and max(most_rows, 3)
        self._now = datetime.fromisoformat(picture["now"])

    def parts(self) -> Iterator[RenderableType]:
        picture, store = self._picture, self._picture["store"]
        replicas = f", {store['replicas']} replicas" if store["replicas"] > 1 else ""
        worker = f" · counts are worker {picture['worker']}'s" if picture["worker"] else ""
        up = span(-self._ahead(picture["started"]))
        yield cell(f"Tidegate {picture['version']} · up {up} · {store['kind']}{replicas}{worker}", "bold")
        if picture["reload_error"]:
            yield cell(
                f"The changed configuration was refused: {' '.join(picture['reload_error'].split())}", "red"
            )
        if store["degraded"]:
            yield cell(f"The store is failing, so state is kept in memory: {store['reason']}", "red")
        if picture["unsent_notices"]:
            yield cell(f"Notices that could not be sent yet: {picture['unsent_notices']}", "red")
        yield self._activity(picture["history"])
        if not picture["holds"]:
            yield cell("No holds.", "green")

        listed = {job["name"] for job in picture["jobs"]}
        strangers = [usage for usage in picture["usage"] if usage["name"] not in listed]
        limits = sorted(picture["limits"], key=lambda gauge: (not gauge["runs_out_at"], gauge["left"]))
        yield from self._table("HELD|STATE|UNTIL|WHY", _by_urgency(picture["holds"]), self._hold)
        yield from self._table(
            "ROUTE|STATE|GOES TO|>DELIVERED|>REFUSED", _by_urgency(picture["routes"]), _route
        )
        headings = "TARGET|STATE|>QUEUED|>RUNNING|>DELIVERED|>SPEND|"
        yield from self._table(headings, _by_urgency(picture["targets"]), self._target)
        yield from self._table("WAITING|>CALLS|>LONGEST|FOR", picture["waiting"], _crowd)
        yield from self._table("QUOTA|LIMIT|LEFT|", limits, self._gauge)
        headings = "JOB|LAST|RECENT|NEXT|>CALLS TODAY|>SPEND"
        yield from self._table(headings, picture["jobs"], self._job)
        yield from self._table("OTHER JOB|>DELIVERED|>REFUSED|>SPEND", strangers, _stranger)
        yield from self._table("FALLBACK|TO|>CALLS|>SPEND", picture["fallbacks"], _fallback)

    def _table(
        self, headings: str, items: list[Json], row: Callable[[Json], Row]
    ) -> Iterator[RenderableType]:
        """A heading that starts with `>` is of a number."""
        if not items:
            return
        table = Table(box=None, pad_edge=False, header_style="dim")
        for heading in headings.split("|"):
            table.add_column(
                heading.lstrip(">"), justify="right" if ">" in heading else "left", overflow="fold"
            )
        for item in items[: self._most_rows]:
            table.add_row(*(text if isinstance(text, Text) else cell(text or "") for text in row(item)))
        yield ""
        yield table
        if len(items) > table.row_count:
            yield cell(f"and {len(items) - table.row_count} more", "dim")

    def _ahead(self, stamp: str) -> float:
        return (datetime.fromisoformat(stamp) - self._now).total_seconds()

    def _in(self, stamp: str) -> str:
        return f"in {span(self._ahead(stamp))}"

    def _activity(self, history: Json) -> Text:
        series = {name: history[name] for name in ("delivered", "fell_back", "refused", "failed")}
        calls = [sum(point) for point in zip(*series.values(), strict=True)]
        pairs = [first + second for first, second in zip(calls[::2], calls[1::2], strict=True)]
        spark = "".join(
            SPARKS[-(-count * (len(SPARKS) - 1) // (max(pairs) or 1))] for count in pairs
        ).lstrip()
        counts = [
            f"{sum(counts):,} {name.replace('_', ' ')}" for name, counts in series.items() if any(counts)
        ]
        summary = f"Last {span(len(calls) * history['step_s'])}: {', '.join(counts) or 'no calls'}  "
        return Text.assemble(summary, (spark, "cyan"))

    def _hold(self, hold: Json) -> Row:
        if hold["resets_at"] and self._ahead(hold["resets_at"]) > 0:
            local = datetime.fromisoformat(hold["resets_at"]).astimezone()
            until = f"{local:%a %H:%M} ({self._in(hold['resets_at'])})"
        elif hold["next_trial_at"] and self._ahead(hold["next_trial_at"]) > 0:
            until = f"a trial {self._in(hold['next_trial_at'])}"
        else:
            until = "the next call"
        return _place(hold), _state(hold), until, hold["reason"]

    def _target(self, target: Json) -> Row:
        totals = target["totals"] or {"calls": {}, "usd": 0}
        notes: list[Any] = [
            target["resets_at"] and not target["queueing"] and f"back {self._in(target['resets_at'])}",
            target["cause"] != "block" and not target["queueing"] and target["reason"],
        ]
        counts = map(_count, (target["queued"], target["in_flight"], totals["calls"].get("delivered")))
        return target["name"], _state(target), *counts, _money(totals["usd"]), ": ".join(filter(None, notes))

    def _gauge(self, gauge: Json) -> Row:
        left, filled = gauge["left"], round(gauge["left"] * BAR_WIDTH)
        colour = "red" if left < 0.1 else "yellow" if gauge["runs_out_at"] else "green"
        bar = Text.assemble(("█" * filled, colour), ("░" * (BAR_WIDTH - filled), "dim"), f" {left:4.0%}")
        limit = gauge["name"] if gauge["source"] == "plan" else f"{gauge['amount']:,.10g} {gauge['name']}"
        outlook = cell("learned" if gauge["source"] == "learned" else "", "dim")
        if gauge["runs_out_at"]:
            outlook = cell(f"runs out {self._in(gauge['runs_out_at'])}", "yellow")
        return _place(gauge), limit, bar, outlook

    def _job(self, job: Json) -> Row:
        recent, today = job["recent"][:MARKS], job["spend"]["today"]
        last = cell(recent[0]["outcome"], HEALTH[recent[0]["health"]][1]) if recent else None
        marks = Text.assemble(*(HEALTH[entry["health"]] for entry in reversed(recent)))
        upcoming = job["next_slot"] and self._in(job["next_slot"])
        return job["name"], last, marks, upcoming, _count(today["calls"]), _money(today["usd"])


def _route(route: Json) -> Row:
    calls = route["totals"]["calls"] if route["totals"] else {}
    diverted = route["target"] not in (None, route["targets"][0])
    goes_to = cell(f"{route['target']} (fallback)", "magenta") if diverted else route["target"] or "nowhere"
    return route["name"], _state(route), goes_to, _count(calls.get("delivered")), _count(calls.get("refused"))


def _crowd(crowd: Json) -> Row:
    name = crowd["job"] or crowd["client"] or "(none)"
    return name, _count(crowd["calls"]), span(crowd["longest_s"]), " or ".join(crowd["targets"])


def _stranger(usage: Json) -> Row:
    calls = usage["calls"]
    return usage["name"], _count(calls.get("delivered")), _count(calls.get("refused")), _money(usage["usd"])


def _fallback(entry: Json) -> Row:
    return entry["route"], entry["target"], _count(entry["calls"].get("delivered")), _money(entry["usd"])


def _state_name(item: Json) -> str:
    return (
        "queueing" if item.get("queueing") else "trial due" if item.get("trial_due") else str(item["state"])
    )


def _state(item: Json) -> Text:
    return cell(_state_name(item), COLOURS[_state_name(item)])


def _by_urgency(items: list[Json]) -> list[Json]:
    return sorted(items, key=lambda item: list(COLOURS).index(_state_name(item)))


def _place(place: Json) -> str:
    if place["scope"] in ("job", "client"):
        return f"{place['scope']} {place['owner']}"
    key = f"caller {place['key_id'][:6]}" if place["key"] == "caller" else f"key {place['key']}"
    return f"{place['owner']} ({key})" if place["key"] else str(place["owner"])


def _count(number: int | None) -> str:
    return f"{number:,}" if number else "-"


def _money(usd: float) -> str:
    return f"${usd:,.{4 if usd < 0.01 else 2}f}" if usd else "-"
