"""Where a run's results go, and the arithmetic that all reports share."""

import math
import os
import platform
import sys
import tempfile
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from pathlib import Path

import msgspec
from rich import box
from rich.console import Console
from rich.table import Table

MIB = 1024 * 1024
WIDE = 170  # for a file or a pipe, where no terminal gives a width


def percentile(values: Iterable[float], share: float) -> float | None:
    """By nearest rank."""
    ordered = sorted(values)
    return ordered[max(0, math.ceil(share * len(ordered)) - 1)] if ordered else None


def added(through: Iterable[float], direct: Iterable[float], share: float) -> float | None:
    """The latency that a gateway adds, at one percentile."""
    slow, fast = percentile(through, share), percentile(direct, share)
    return None if slow is None or fast is None else slow - fast


def figure(value: float | None, form: str, unit: str = "", *, scale: float = 1) -> str:
    return "" if value is None else f"{value * scale:{form}}{unit}"


def new_table(title: str, labels: Sequence[str], figures: Sequence[str] = ()) -> Table:
    table = Table(*labels, title=title, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)
    for name in figures:
        table.add_column(name, justify="right")
    return table


def terminal(*, stderr: bool = False) -> Console:
    stream = sys.stderr if stderr else sys.stdout
    return Console(stderr=stderr, markup=False, highlight=False, width=None if stream.isatty() else WIDE)


def new_folder(out: Path, command: str) -> Path:
    out.mkdir(parents=True, exist_ok=True)
    return Path(tempfile.mkdtemp(prefix=f"{command}-{datetime.now(UTC):%Y%m%d-%H%M%S}-", dir=out))


def publish(folder: Path, tables: Sequence[Table], results: object) -> None:
    """Print the tables, and save them beside the results as JSON."""
    with (folder / "table.txt").open("w", encoding="utf-8") as file:
        for console in (terminal(), Console(file=file, width=WIDE, markup=False)):
            for table in tables:
                console.print(table)
    machine = {"platform": platform.platform(), "cores": os.cpu_count(), "python": platform.python_version()}
    document = {"arguments": sys.argv[1:], "machine": machine, "results": results}
    (folder / "results.json").write_bytes(msgspec.json.encode(document))
    print(f"Results are in {folder}")
