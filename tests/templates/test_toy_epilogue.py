"""A new epilogue is one functor, which every kernel of a dense family and its export then run."""

import os
import subprocess

import host_exports
import pytest
import toy_epilogue
from backends import target_for
from cases import example


@pytest.fixture
def family(tmp_path, monkeypatch):
    return toy_epilogue.registered(tmp_path, monkeypatch)


@pytest.mark.parametrize(
    ("tokens", "knobs"),
    [
        (3, {"kernel": "even"}),
        (13, {"kernel": "mma", "split": 16}),  # two blocks of tokens, whose results a second launch stores
        (21, {"kernel": "wgmma"}),
        (21, {"kernel": "gemm"}),
    ],
    ids=lambda value: value["kernel"] if isinstance(value, dict) else "",
)
def test_a_kernel_runs_it_with_each_results_own_token_and_column(backend, family, tokens, knobs):
    """The tiles reach past the last token and the last column, where the residual has nothing to read."""
    problem = family.problem((tokens, 70, 2048))
    x, weight, residual = (arguments := example(problem)).inputs
    config = {knob.name: knob.values[0] for knob in family.kernel(knobs).knobs} | knobs
    arguments = arguments._replace(inputs=(x[:tokens], weight, 100 * residual[:tokens]))
    backend.check("sm_90a", config, arguments, family.name)


def test_its_export_passes_its_self_check(family):
    problem = family.problem("4x21x160")
    program = host_exports.program((problem, "sm_80", family.default(problem, target_for("sm_80"))))
    environment = os.environ | {"ASAN_OPTIONS": "detect_leaks=0", "MOCK_FAULT": ""}
    done = subprocess.run([program], capture_output=True, text=True, timeout=300, env=environment)
    assert done.returncode == 0 and "PASSED: all 84 outputs" in done.stdout, done.stdout + done.stderr
