"""A group that imports a command's module only when it runs, so that each starts fast."""

from importlib import import_module
from typing import ClassVar

import click


class LazyGroup(click.Group):
    modules: ClassVar[dict[str, str]]  # by command; each holds a click command of that name

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.modules)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.modules:
            return None
        command: click.Command = getattr(import_module(self.modules[cmd_name]), cmd_name)
        return command
