"""Replayed searches on a Ray cluster that the test starts on this machine's loopback address."""

import importlib.util
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import fakes
import pytest
import toy

from fp4tune.db.reader import Reader
from fp4tune.errors import Fp4tuneError, NoGpuError
from fp4tune.runtime.choice import store_path
from fp4tune.tuner.cluster import run_on_ray
from fp4tune.tuner.measure.recording import find_recording
from fp4tune.tuner.search.settings import Settings

LOOPBACK_ONLY = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
# Even with usage statistics off, Ray's API server asks cloud metadata services where it runs. So none is started.
HEAD = """
import sys, ray, ray._private.node
assert ray._private.node.Node.start_api_server
ray._private.node.Node.start_api_server = lambda *_, **__: None
context = ray.init("local", num_cpus=2, num_gpus=0, include_dashboard=False, object_store_memory=80 << 20,
                   _node_ip_address="127.0.0.1")
print(context.address_info["gcs_address"], flush=True)
sys.stdin.read()
ray.shutdown()
"""


@pytest.fixture(scope="module")
def address():
    if not importlib.util.find_spec("ray"):
        pytest.skip("needs the extra ray")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in LOOPBACK_ONLY.items():
            patch.setenv(name, value)
        patch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)  # workers unpickle `Mortal`
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([sys.executable, "-c", HEAD], env=fakes.environment(), text=True, **pipes) as head:
            address = head.stdout.readline().strip()
            assert address.startswith("127.0.0.1:")
            yield address


class Mortal(toy.Toy):
    """Kills the Ray worker that searches n = 512, once, when four of its trials are stored."""

    def __init__(self, store, tombstone):
        self.store, self.tombstone, self.coordinator = store, tombstone, os.getpid()

    def signature(self, problem):
        if os.getpid() != self.coordinator and problem["n"] == 512 and not Path(self.tombstone).exists():
            time.sleep(0.1)
            with Reader(self.store) as store:
                if sum(len(store.trials(each)) for each in store.searches() if each.key.problem == problem) >= 4:
                    Path(self.tombstone).touch()
                    os.kill(os.getpid(), 9)
        return super().signature(problem)


def test_a_lost_worker_costs_only_its_unfinished_work(address, tmp_path):
    with toy.registered(Mortal(str(store_path()), str(tmp_path / "died"))) as family:
        problems = [family.problem([n]) for n in (256, 512, 1024)]
        recording = find_recording(fakes.write_recording(tmp_path / "toy.json", problems))
        runs = run_on_ray(address, problems, Settings(sampler="exhaustive"), recording)
    assert not [run.error for run in runs if run.error]
    assert [run.winner.config["threads"] for run in runs] == [128] * 3
    assert [len(run.notices) for run in runs] == [0, 1, 0] and len(runs[1].started.resumed) >= 4
    with Reader(store_path()) as store:
        assert store.counts() == {"winners": 3, "searches": 4, "trials": 27}


def test_a_cluster_without_gpus_is_refused(address):
    with toy.registered() as family, pytest.raises(NoGpuError, match="has none"):
        run_on_ray(address, [family.problem([64])], Settings())


def test_an_address_where_nothing_listens_fails_at_once():
    with socket.socket() as ours, pytest.raises(Fp4tuneError, match="no Ray cluster answers"):
        ours.bind(("127.0.0.1", 0))
        run_on_ray(f"127.0.0.1:{ours.getsockname()[1]}", [], Settings())
