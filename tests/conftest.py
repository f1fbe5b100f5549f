"""Fixtures that every test can use."""

import signal
import sys
from types import SimpleNamespace

import pytest
from footage import build_toy_network
from system_programs import provide_programs

from carq_cli.cli import main


def pytest_sessionstart(session):
    provide_programs(session.config.get_terminal_writer().line)


@pytest.fixture(scope="session")
def toy_model(tmp_path_factory):
    """The path of a checkpoint of `build_toy_network()`."""
    from carq_cli.checkpoints.store import save_checkpoint

    path = tmp_path_factory.mktemp("model") / "toy.safetensors"
    save_checkpoint(build_toy_network(), path)
    return path


@pytest.fixture
def carq(monkeypatch, capsys):
    """A function that runs the CLI in this process, and returns its status, stdout and stderr."""

    def run_command(*args):
        monkeypatch.setattr(sys, "argv", ["carq", *map(str, args)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        out, err = capsys.readouterr()
        return SimpleNamespace(status=exit_info.value.code, out=out, err=err)

    handler = signal.getsignal(signal.SIGTERM)
    yield run_command
    signal.signal(signal.SIGTERM, handler)
