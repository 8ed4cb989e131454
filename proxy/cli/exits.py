"""Exit statuses, from sysexits.h."""

import click

NO_PROXY = 68
UNAVAILABLE = 69
TRY_LATER = 75
BAD_CONFIG = 78


class Failure(click.ClickException):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.exit_code = status  # type: ignore[misc]
