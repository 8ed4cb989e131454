"""`serve --workers N`: replicas on one port, between which the kernel shares connections."""

import multiprocessing
import os
import signal
import socket
import sys
import time
from contextlib import suppress
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from types import FrameType

from proxy.cli.exits import Failure
from proxy.cli.worker import listen, work
from proxy.config.errors import ConfigError
from proxy.config.model import Config
from proxy.web.reloader import reread

# A worker that ends this soon could not start, and another would do no better.
STARTING = 5.0


def supervise(config: Config, count: int) -> None:
    with listen(config) as alone:  # a shared port would let a second proxy in unnoticed
        port = alone.getsockname()[1]
    listeners = [listen(config, port=port, shared=True) for _ in range(count)]
    workers: dict[int, BaseProcess] = {}
    began, stopping, status = time.monotonic(), False, 0

    def start(index: int) -> None:
        arguments = (config, listeners[index], index)
        workers[index] = multiprocessing.get_context("spawn").Process(target=_worker, args=arguments)
        workers[index].start()

    def pass_on(number: int, frame: FrameType | None = None) -> None:
        nonlocal stopping
        if number != signal.SIGHUP:
            stopping = True
            for listener in listeners:
                listener.close()
        for worker in list(workers.values()):
            if worker.pid and worker.is_alive():
                os.kill(worker.pid, number)

    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # inherited, so that it cannot end a starting worker
    for index in range(count):
        start(index)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, pass_on)
    while workers:
        wait([worker.sentinel for worker in workers.values()])
        for index in [index for index, worker in workers.items() if not worker.is_alive()]:
            ended = workers.pop(index).exitcode or 0
            if not stopping and ended > 0 and time.monotonic() - began < STARTING:
                status = ended
                pass_on(signal.SIGTERM)
            elif not stopping:
                time.sleep(1)
                with suppress(ConfigError):  # the others may have reloaded
                    config = reread(config)
                if not stopping:
                    start(index)
    sys.exit(status)


def _worker(config: Config, listener: socket.socket, index: int) -> None:
    os.environ["TIDEGATE_WORKER"] = str(index)
    parent = multiprocessing.parent_process()
    try:
        work(config, listener, parent.sentinel if parent else None)
    except Failure as failure:
        failure.show()
        sys.exit(failure.exit_code)
