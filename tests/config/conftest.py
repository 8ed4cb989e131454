"""Nothing here opens a socket: `check` and the loader call no provider."""

import os
import time
from pathlib import Path

import pytest
from click.testing import CliRunner

from proxy.cli.main import main
from proxy.config.load import parse_config
from proxy.providers.presets import PRESETS


@pytest.fixture(autouse=True)
def bare_surroundings(tmp_path, monkeypatch):
    """An empty folder, and none of the developer's own keys or settings."""
    monkeypatch.chdir(tmp_path)
    keys = {name for preset in PRESETS.values() for name in preset.key_variables}
    for name in list(os.environ):
        if name in keys or name.startswith("TIDEGATE_"):
            monkeypatch.delenv(name)


@pytest.fixture(autouse=True)
def set_machine_zone():
    """The machine is on UTC until a test says otherwise."""
    with pytest.MonkeyPatch.context() as patch:

        def set_zone(zone):
            patch.setenv("TZ", zone)
            time.tzset()

        set_zone("UTC0")
        yield set_zone
    time.tzset()


@pytest.fixture
def tidegate():
    return lambda *arguments, **environ: CliRunner().invoke(main, arguments, env=environ)


@pytest.fixture
def check(tidegate):
    def run(text, **environ):
        Path("tidegate.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return tidegate("check", **environ)

    return run


@pytest.fixture
def load():
    return lambda text, **environ: parse_config(text, environ)
