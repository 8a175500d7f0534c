"""Fixtures for running the command line in this process, on the scripted GPU."""

import shlex

import pytest
import toy
from fakes import GPU, Script, ScriptedMeasurer

from fp4tune import cli
from fp4tune.runtime import devices
from fp4tune.tuner import api


@pytest.fixture
def fp4(capsys, tmp_path, monkeypatch):
    """Runs a line in a folder of its own, and returns what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        code, printed = cli.run(shlex.split(line)), capsys.readouterr()
        assert code == status, printed.err
        return printed

    return run


@pytest.fixture
def script(tmp_path, monkeypatch):
    """The commands see the scripted GPU and the toy family."""
    made = Script(log=str(tmp_path / "log"))
    monkeypatch.setattr(api, "GpuMeasurer", lambda *_: ScriptedMeasurer(made))
    monkeypatch.setattr(api, "device_count", lambda: 1)
    monkeypatch.setattr(devices, "device_count", lambda: 1)
    monkeypatch.setattr(devices, "local_target", lambda *_: GPU)
    with toy.registered():
        yield made
