"""A new format is one module and one decoder template, and importing the registry stays quick."""

import os
import subprocess
import sys

import host_exports
import pytest
import torch
from backends import Host, target_for
from tensors import normal
from toy_format import Shifted

import fp4tune
from fp4tune.codegen.operands import Arguments
from fp4tune.families import get_family
from fp4tune.formats import FORMATS


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(FORMATS, Shifted.name, Shifted())


def test_it_is_quantized_saved_and_stacked():
    tensor = normal(2, 21, 160)
    for weight in (fp4tune.quantize(tensor, "shifted"), fp4tune.quantize(tensor[:1], "shifted")._expert(0)):
        again = fp4tune.QuantizedWeight.from_state_dict(weight.state_dict())
        values = again.dequantize().view(-1, 21, 160)[0]
        assert again.format == "shifted" and (values - tensor[0]).norm() < 0.13 * tensor[0].norm()


@pytest.mark.parametrize(("tokens", "dtype", "kernel"), [(2, torch.float16, "mma"), (128, torch.bfloat16, "wgmma")])
def test_linear_runs_it(emulator, tokens, dtype, kernel):
    weight, x = fp4tune.quantize(normal(210, 1056), "shifted"), normal(tokens, 1056, seed=1).to(dtype)
    arguments, family = Arguments((x, weight._data, None), (), weight._layout_text), get_family("linear")
    ranked = family.ranked(family.bind(arguments, None).problem, target_for("sm_90a"))
    config = next(config for _, config in ranked if config["kernel"] == kernel)
    result = Host(emulator).check("sm_90a", config, arguments, "linear")
    torch.testing.assert_close(result, (x.float() @ weight.dequantize().T).to(dtype), rtol=2**-7, atol=1e-3)


def test_its_export_packs_and_passes_its_self_check():
    family = get_family("linear")
    problem = family.problem("1x21x160", weights="shifted")
    program = host_exports.program((problem, "sm_80", family.default(problem, target_for("sm_80"))))
    environment = os.environ | {"ASAN_OPTIONS": "detect_leaks=0", "MOCK_FAULT": ""}
    done = subprocess.run([program], capture_output=True, text=True, timeout=300, env=environment)
    assert done.returncode == 0 and "PASSED: all 21 outputs" in done.stdout, done.stdout + done.stderr


def test_the_registry_and_the_options_drawn_from_it_load_no_torch():
    code = "import sys, fp4tune.families as f; f.get_family('linear').problem('1x8x32', weights='mxfp4')"
    subprocess.run([sys.executable, "-c", f"{code}; assert 'torch' not in sys.modules"], check=True)
