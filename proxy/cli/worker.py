"""Runs one proxy process: opens its socket, sets up logging, and handles signals."""

import asyncio
import gc
import logging
import resource
import signal
import socket
import sys
from contextlib import suppress

import uvloop

from proxy.cli.exits import BAD_CONFIG, CommandError
from proxy.config.addresses import Address
from proxy.config.model import Config
from proxy.report.logs import Log
from proxy.store.base import StoreError
from proxy.web.reloader import Reloader
from proxy.web.server import bind, serving

log = logging.getLogger("tidegate")

MAX_OPEN_FILES = 1 << 20
# Calls create few reference cycles, so frequent collections would mostly scan objects that are still in use.
# A failed call does leave some, and they can reach the oldest generation, so that one must not wait too long.
GC_THRESHOLDS = (10_000, 10, 5)
# While a thread translates a large body, the event loop waits this long for the GIL after each system call.
GIL_SWITCH_INTERVAL = 0.001


def listen(config: Config, *, port: int | None = None, shared: bool = False) -> socket.socket:
    """Opens the listening socket. With `shared`, other workers can listen on the same port."""
    try:
        return bind(config.host, config.port if port is None else port, shared=shared)
    except OSError as error:
        cause = (error.strerror or "").partition(" (while")[0]
        message = f"cannot listen on {Address(config.host, config.port)}: {cause}. Is a proxy running there?"
        message += " `listen` or $TIDEGATE_LISTEN sets another address."
        raise CommandError(message, BAD_CONFIG) from None


def run_worker(config: Config, listener: socket.socket, supervisor_fd: int | None = None) -> None:
    """Serves until a signal stops it, or until the supervisor dies and its descriptor becomes readable."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(ValueError, OSError):  # Each call in flight needs two file descriptors.
        resource.setrlimit(resource.RLIMIT_NOFILE, (MAX_OPEN_FILES if hard < 0 else hard, hard))
    try:
        uvloop.run(_serve(config, listener, supervisor_fd))
    except StoreError as error:
        raise CommandError(str(error), BAD_CONFIG) from None


async def _serve(config: Config, listener: socket.socket, supervisor_fd: int | None) -> None:
    loop, stop, handler = asyncio.get_running_loop(), asyncio.Event(), Log(sys.stderr)
    logging.getLogger().addHandler(handler)
    logging.getLogger("apprise").disabled = True  # Its messages quote URLs, which contain secrets.
    log.setLevel(logging.INFO)
    loop.add_signal_handler(signal.SIGTERM, stop.set)
    loop.add_signal_handler(signal.SIGINT, stop.set)
    if supervisor_fd is not None:
        loop.add_reader(supervisor_fd, stop.set)
    try:
        async with serving(config, listener, handler.call) as service:
            reloader = Reloader(service)
            loop.add_signal_handler(signal.SIGHUP, reloader.ask)
            watching = asyncio.create_task(reloader.run())
            _log_startup(config, listener)
            gc.freeze()
            gc.set_threshold(*GC_THRESHOLDS)
            sys.setswitchinterval(GIL_SWITCH_INTERVAL)
            await stop.wait()
            watching.cancel()
            if supervisor_fd is None:
                loop.add_signal_handler(signal.SIGINT, sys.exit, 130)  # A second Ctrl-C exits at once.
            else:
                loop.remove_reader(supervisor_fd)
            log.info("stopping: running calls have %g s to finish", service.config.bounds.drain)
    finally:
        await handler.drain()


def _log_startup(config: Config, listener: socket.socket) -> None:
    port = listener.getsockname()[1]
    url = f"http://{Address(config.host, port)}"
    source = config.path or "no configuration file"
    log.info("listening on %s (%s)", url, source, extra={"fields": {"url": url}})
    log.info("providers: %s", ", ".join(config.providers) or "none")
    if config.host in ("0.0.0.0", "::"):  # A caller cannot connect to a wildcard address.
        url = f"http://127.0.0.1:{port}"
    log.info("set OPENAI_BASE_URL=%s/v1 or ANTHROPIC_BASE_URL=%s; watch %s/dashboard", url, url, url)
