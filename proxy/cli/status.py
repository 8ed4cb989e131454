"""`tidegate status`."""

import json
import time
from contextlib import suppress
from typing import Any

import click

from proxy.cli.remote import NoProxy, Remote, url_option

REFRESH = 2.0


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print /status; with --watch, a line each time.")
@click.option("--watch", is_flag=True, help=f"Refresh every {REFRESH:g} s, until Ctrl-C.")
@url_option
def status(as_json: bool, watch: bool, url: str) -> None:
    """Show holds, routes, targets, headroom, queues and jobs.

    Exits 0 whatever their state (`preflight` is the guard for scripts), and 68 if no proxy answers.
    """
    remote = Remote(url)
    picture = _read(remote)
    if watch:
        with suppress(KeyboardInterrupt):
            (_watch_json if as_json else _watch)(remote, picture)
    elif as_json:
        click.echo(json.dumps(picture, indent=2))
    else:
        from proxy.cli.screen import open_console, screen_of  # rich is slow to import

        open_console().print(screen_of(picture))


def _read(remote: Remote) -> dict[str, Any]:
    picture = remote.ask("GET", "/status")
    if not isinstance(picture, dict) or not {"holds", "targets", "store"} <= picture.keys():
        raise NoProxy(f"what answers at {remote.url} is not Tidegate")
    return picture


def _next(remote: Remote) -> dict[str, Any] | NoProxy:
    """A watch outlasts a restart of the proxy."""
    time.sleep(REFRESH)
    try:
        return _read(remote)
    except NoProxy as error:
        return error


def _watch_json(remote: Remote, picture: dict[str, Any] | NoProxy) -> None:
    while True:
        if isinstance(picture, NoProxy):
            picture.show()
        else:
            click.echo(json.dumps(picture))
        picture = _next(remote)


def _watch(remote: Remote, picture: dict[str, Any] | NoProxy) -> None:
    from rich.live import Live

    from proxy.cli.screen import cell, open_console, screen_of

    console = open_console()
    with Live(console=console, screen=console.is_terminal, auto_refresh=False) as live:
        while True:
            most_rows = console.height // 6 if console.is_terminal else None
            screen = (
                cell(picture.message, "red")
                if isinstance(picture, NoProxy)
                else screen_of(picture, most_rows)
            )
            if console.is_terminal:
                live.update(screen, refresh=True)
            else:
                console.print(screen, "")
            picture = _next(remote)
