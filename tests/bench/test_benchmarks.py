"""The scripts in benchmarks/ need a GPU to run, but a rename in the package breaks them without one."""

import importlib
import sys

import pytest
from pages import ROOT

FOLDER = ROOT / "benchmarks"


@pytest.mark.parametrize("name", sorted(path.stem for path in FOLDER.glob("*.py")))
def test_each_benchmark_imports(name, monkeypatch):
    if "transformers" in (FOLDER / f"{name}.py").read_text():
        pytest.importorskip("transformers")
    monkeypatch.syspath_prepend(FOLDER)
    try:
        assert importlib.import_module(name).__file__ == str(FOLDER / f"{name}.py")
    finally:
        for path in FOLDER.glob("*.py"):
            sys.modules.pop(path.stem, None)
