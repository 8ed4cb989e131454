"""Runs trials side by side, each in a process of its own so that one's callers cannot delay another's."""

import asyncio
import gc
import multiprocessing
import os
import signal
import traceback
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from multiprocessing.connection import Connection
from pathlib import Path

import click
import msgspec
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from bench.results import terminal
from bench.rig.process import RigError, run_to_end, scrubbed_environment
from bench.scenarios.catalogue import SCENARIOS
from bench.scenarios.model import Result, Spec
from bench.scenarios.report import headline
from bench.scenarios.trial import Trial

TRIAL_LIMIT = 900.0
BURST = 1.5  # how long a trial keeps the machine to itself after its first call
PROCESSES = multiprocessing.get_context("forkserver")


async def run_trials(specs: Sequence[Spec], folder: Path, peers: Path | None, jobs: int) -> list[Result]:
    PROCESSES.set_forkserver_preload([__name__])
    running = asyncio.Semaphore(jobs)
    # A trial mostly sleeps, but its start and its first burst need a core or two.
    starting = asyncio.Semaphore(max(1, (os.cpu_count() or 1) // 2))
    columns = ("{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())

    with Progress(*columns, console=terminal(stderr=True), transient=True) as progress:
        overall = progress.add_task("trials", total=len(specs))

        async def run_one(spec: Spec) -> Result:
            async with running:
                row = progress.add_task(f"  {spec}", total=None)
                result = await _in_process(spec, folder / "trials" / str(spec), peers, starting)
            progress.remove_task(row)
            progress.advance(overall)
            progress.console.print(headline(result), soft_wrap=True)
            return result

        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(run_one(spec)) for spec in specs]
    return [task.result() for task in tasks]


async def _in_process(spec: Spec, folder: Path, peers: Path | None, starting: asyncio.Semaphore) -> Result:
    folder.mkdir(parents=True)
    begun, tell_begun = PROCESSES.Pipe(duplex=False)
    process = PROCESSES.Process(target=_trial_main, args=(spec, folder.resolve(), peers, tell_begun))
    try:
        async with starting:
            process.start()
            tell_begun.close()
            await _readable(begun.fileno())
            with suppress(TimeoutError):
                await asyncio.wait_for(_readable(process.sentinel), BURST)
        await _readable(process.sentinel)
    finally:
        begun.close()
        if process.is_alive():
            process.terminate()
            await _readable(process.sentinel)
    try:
        return msgspec.json.decode((folder / "result.json").read_bytes(), type=Result)
    except FileNotFoundError:
        return Result(spec, error=f"The trial's process ended with status {process.exitcode}.")


async def _readable(descriptor: int) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(descriptor)


def _trial_main(spec: Spec, folder: Path, peers: Path | None, tell_begun: Connection) -> None:
    signal.signal(signal.SIGINT, lambda *_: None)  # the parent hears Ctrl-C, and sends one SIGTERM
    kept = scrubbed_environment()  # the SDKs read credentials from the environment
    os.environ.clear()
    os.environ.update(kept)
    gc.freeze()  # a full collection over the SDKs' types would stall the provider
    with suppress(click.Abort):
        result = run_to_end(_play(spec, folder, peers, tell_begun))
        (folder / "result.json").write_bytes(msgspec.json.encode(result))


async def _play(spec: Spec, folder: Path, peers: Path | None, tell_begun: Connection) -> Result:
    try:
        async with AsyncExitStack() as stack, asyncio.timeout(TRIAL_LIMIT):
            trial = Trial(spec, folder, peers, stack, on_begin=lambda: tell_begun.send(None))
            return await SCENARIOS[spec.scenario].play(trial)
    except RigError as error:
        return Result(spec, error=error.message)
    except Exception:
        return Result(spec, error=traceback.format_exc())
