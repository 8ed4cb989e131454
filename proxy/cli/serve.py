"""`tidegate serve`."""

import click

from proxy.cli.exits import BAD_CONFIG, Failure


@click.command()
@click.option(
    "--config", "-c", "path", metavar="FILE", help="Default: $TIDEGATE_CONFIG, else ./tidegate.yaml."
)
@click.option("--workers", type=click.IntRange(1, 256), default=1, help="Processes to run. Needs Redis.")
def serve(path: str | None, workers: int) -> None:
    """Run the proxy.

    SIGHUP, or a change to the file, reloads it. SIGTERM lets running calls finish.
    """
    from proxy.cli.worker import configure, listen, work

    config = configure(path)
    if workers == 1:
        return work(config, listen(config))
    if isinstance(config.state, str):
        message = "--workers needs Redis, through which they share one quota: set `state: redis://…`"
        raise Failure(message, BAD_CONFIG)
    from proxy.cli.supervisor import supervise

    return supervise(config, workers)
