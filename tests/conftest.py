import gc
import logging
import os
from importlib.util import find_spec

import pytest

from fp4tune.runtime import choice, devices

if "PYTEST_XDIST_WORKER" in os.environ:  # each core has a worker already, and torch's idle threads would spin
    os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_collection_modifyitems(items):
    if not devices.device_count():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


def pytest_collection_finish():
    """What is imported by now stays to the end, so the garbage collector need not walk it again and again."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def private_cubin_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FP4TUNE_CACHE", os.fspath(tmp_path_factory.mktemp("cubins")))
        yield


@pytest.fixture(autouse=True)
def private_store(tmp_path, monkeypatch):
    """No test sees the user's store, or a choice made from another test's."""
    monkeypatch.setenv("FP4TUNE_DB", os.fspath(tmp_path / "default.db"))
    choice.look_again()


@pytest.fixture(scope="session")
def emulator(tmp_path_factory):
    from emulation import Emulator

    return Emulator(tmp_path_factory.mktemp("emulation"))


@pytest.fixture(scope="session", params=["host", pytest.param("card", marks=pytest.mark.gpu)])
def backend(request):
    from backends import Card, Host

    return Card() if request.param == "card" else Host(request.getfixturevalue("emulator"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="module")
def vllm(tmp_path_factory):
    from vllm_ranks import registered

    if not find_spec("vllm"):
        pytest.skip("needs vLLM")
    with registered(tmp_path_factory.mktemp("vllm")):
        yield


def lines_of(name):
    """vLLM replaces the handlers of its loggers as it starts, but not their filters."""
    logger, lines = logging.getLogger(name), []
    logger.addFilter(note := lambda record: lines.append(record.getMessage()))
    yield lines
    logger.removeFilter(note)


@pytest.fixture
def vllm_log():
    yield from lines_of("vllm.fp4tune")


@pytest.fixture
def step_log():
    yield from lines_of("vllm.fp4tune.step")
