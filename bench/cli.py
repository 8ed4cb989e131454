"""`python -m bench`. A subcommand's module is imported only when it runs."""

from importlib import import_module

import click

# Each module holds a click command of the same name as its key.
MODULES = {
    "run": "bench.scenarios.command",
    "load": "bench.load.command",
    "speed": "bench.speed.command",
    "stress": "bench.stress.command",
    "fleet": "bench.fleet.command",
    "demo": "bench.demo.command",
}


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in MODULES:
            return None
        command: click.Command = getattr(import_module(MODULES[cmd_name]), cmd_name)
        return command


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
def main() -> None:
    """Load tests for Tidegate, against simulated providers on loopback."""
