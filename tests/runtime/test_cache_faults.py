"""The cubin cache, as searches and serving processes share it."""

import shutil
import subprocess
import sys
from pathlib import Path

import fakes
import pytest

import fp4tune
from fp4tune.runtime.cubin_cache import cubin_for

SOURCE = 'extern "C" __global__ void one(int* out) { *out = 1; }'
BUILD = """
from fp4tune.families import get_family
from fp4tune.codegen.render import render
from fp4tune.codegen.target import Target
from fp4tune.runtime.cubin_cache import cubin_for
family, target = get_family("nvfp4-gemv"), Target.for_arch("sm_90a")
problem = family.problem("128x256")
cubin_for(render(problem, target, family.default(problem, target)).text, target.arch)
"""


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FP4TUNE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-100], lambda b: b[:500] + b"?" + b[501:]])
def test_a_damaged_cubin_is_rebuilt(cache, damage):
    cubin = cubin_for(SOURCE, "sm_80")
    (path,) = cache.iterdir()
    whole = path.read_bytes()
    path.write_bytes(damage(whole))
    assert cubin_for(SOURCE, "sm_80") == cubin and path.read_bytes() == whole


def test_a_moved_install_hits_and_a_template_edit_misses(cache, tmp_path):
    def build(folder):
        subprocess.run([sys.executable, "-c", BUILD], cwd=folder, check=True)
        return {path.name: path.stat().st_ino for path in cache.iterdir()}

    package = Path(fp4tune.__file__).parent
    shutil.copytree(package, moved := tmp_path / "moved" / "fp4tune")
    assert build(package.parent) == build(moved.parent)
    with (moved / "templates" / "operands.cu.j2").open("a") as template:
        template.write("// edited\n")
    assert len(build(moved.parent)) == 2


def test_eight_processes_fill_one_new_cache(cache):
    code = f"from fp4tune.runtime.cubin_cache import *; print(hash(tuple(cubin_for({SOURCE!r}, 'sm_80'))))"
    command = [sys.executable, "-c", code]
    processes = [subprocess.Popen(command, env=fakes.environment(), stdout=subprocess.PIPE) for _ in range(8)]
    assert {int(process.communicate()[0]) for process in processes} == {hash(tuple(cubin_for(SOURCE, "sm_80")))}
    assert len(list(cache.iterdir())) == 1
