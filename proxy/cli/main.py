"""The `tidegate` command. A subcommand's module is imported only when it runs, so that each starts fast."""

from importlib import import_module
from typing import Any

import click

MODULES = {
    "serve": "serve",
    "check": "check",
    "init": "init",
    "status": "status",
    "preflight": "preflight",
    "run": "run",
    "hold": "holds",
    "release": "holds",
    "explain": "explain",
}


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in MODULES:
            return None
        command: click.Command = getattr(import_module(f"proxy.cli.{MODULES[cmd_name]}"), cmd_name)
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            from proxy.cli.slips import usage_hint

            if hint := usage_hint(error, ctx.invoked_subcommand, MODULES):
                raise click.UsageError(f"{error.format_message()}\n{hint}", error.ctx) from None
            raise


@click.group(cls=Commands, name="tidegate", context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="tidegate")
def main() -> None:
    """An outbound LLM rate-limit proxy for scheduled agents."""
