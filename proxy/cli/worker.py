"""One serving process: its socket, its log and its signals."""

import asyncio
import gc
import logging
import resource
import signal
import socket
import sys
from contextlib import suppress

import uvloop

from proxy.cli.exits import BAD_CONFIG, Failure
from proxy.config.addresses import Address
from proxy.config.errors import ConfigError
from proxy.config.load import load_config
from proxy.config.model import Config
from proxy.report.logs import Log
from proxy.store.base import StoreError
from proxy.web.reloader import Reloader
from proxy.web.server import bind, serving

log = logging.getLogger("tidegate")

MOST_FILES = 1 << 20
# Calls make few cycles, so the collector's default pace would mostly walk calls that are still alive.
GC_THRESHOLDS = (10_000, 10, 100)
THREADS_TURN = 0.001  # while a thread translates, the loop waits this long after each system call


def configure(path: str | None) -> Config:
    try:
        return load_config(path)
    except ConfigError as error:
        raise Failure(str(error), BAD_CONFIG) from None


def listen(config: Config, *, port: int | None = None, shared: bool = False) -> socket.socket:
    try:
        return bind(config.host, config.port if port is None else port, shared=shared)
    except OSError as error:
        cause = (error.strerror or "").partition(" (while")[0]
        message = f"cannot listen on {Address(config.host, config.port)}: {cause}. Is a proxy running there?"
        raise Failure(f"{message} `listen` or $TIDEGATE_LISTEN sets another address.", BAD_CONFIG) from None


def work(config: Config, listener: socket.socket, supervisor: int | None = None) -> None:
    """`supervisor` is a descriptor that becomes readable when it dies."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(ValueError, OSError):  # each stream takes two
        resource.setrlimit(resource.RLIMIT_NOFILE, (MOST_FILES if hard < 0 else hard, hard))
    try:
        uvloop.run(_run(config, listener, supervisor))
    except StoreError as error:
        raise Failure(str(error), BAD_CONFIG) from None


async def _run(config: Config, listener: socket.socket, supervisor: int | None) -> None:
    loop, stop, handler = asyncio.get_running_loop(), asyncio.Event(), Log(sys.stderr)
    logging.getLogger().addHandler(handler)
    logging.getLogger("apprise").disabled = True  # its messages quote the URL, which is a secret
    log.setLevel(logging.INFO)
    loop.add_signal_handler(signal.SIGTERM, stop.set)
    loop.add_signal_handler(signal.SIGINT, stop.set)
    if supervisor is not None:
        loop.add_reader(supervisor, stop.set)
    try:
        async with serving(config, listener, handler.call) as service:
            reloader = Reloader(service)
            loop.add_signal_handler(signal.SIGHUP, reloader.ask)
            watching = asyncio.create_task(reloader.run())
            _greet(config, listener)
            gc.freeze()
            gc.set_threshold(*GC_THRESHOLDS)
            sys.setswitchinterval(THREADS_TURN)
            await stop.wait()
            watching.cancel()
            if supervisor is None:
                loop.add_signal_handler(signal.SIGINT, sys.exit, 130)  # a second Ctrl-C does not wait
            else:
                loop.remove_reader(supervisor)
            log.info("stopping: running calls have %g s to finish", service.config.bounds.drain)
    finally:
        await handler.drain()


def _greet(config: Config, listener: socket.socket) -> None:
    port = listener.getsockname()[1]
    url = f"http://{Address(config.host, port)}"
    source = config.path or "no configuration file"
    log.info("listening on %s (%s)", url, source, extra={"fields": {"url": url}})
    log.info("providers: %s", ", ".join(config.providers) or "none")
    if config.host in ("0.0.0.0", "::"):  # no address to call
        url = f"http://127.0.0.1:{port}"
    log.info("set OPENAI_BASE_URL=%s/v1 or ANTHROPIC_BASE_URL=%s; watch %s/dashboard", url, url, url)
