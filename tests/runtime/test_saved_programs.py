"""torch.export, AOTInductor and the other tracers see fp4tune's calls, and a saved program runs in a new process."""

import json
import subprocess
import sys
from unittest import mock

import fakes
import pytest
import torch
from blocks import block
from calls import Call
from golden import DATA
from tensors import normal
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.cpp_extension import CUDA_HOME

LOAD = """
x, wanted = torch.load("case.pt")
assert torch.equal(torch.export.load("model.pt2").module()(x), wanted)
"""


def exported(model, x, **options):
    return torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},), **options)


def python(code, folder=None):
    subprocess.run([sys.executable, "-c", code], cwd=folder, env=fakes.environment(), check=True)


def test_a_saved_program_keeps_its_launches_and_gradients(device, tmp_path):
    model, x = block().to(device, torch.bfloat16), normal(4, 64).to(device, torch.bfloat16).requires_grad_()
    torch.export.save(exported(model, x[:3].detach()), tmp_path / "model.pt2")
    program = torch.export.load(tmp_path / "model.pt2")
    assert sum(node.target is torch.ops.fp4tune.run.default for node in program.graph.nodes) == 3
    found, wanted = program.module()(x), model(x)
    assert torch.equal(found, wanted)
    assert torch.equal(*(torch.autograd.grad(y.sum(), x)[0] for y in (found, wanted)))


def stored(name):
    """A program that an earlier release saved, with every format, and the result that it gave there."""
    extra = {"result": ""}
    return torch.export.load(DATA / f"{name}.pt2", extra_files=extra), torch.tensor(json.loads(extra["result"]))


def run(program):
    return program.module()(*program.example_inputs[0])


def packed_calls(program):
    return [node for node in program.graph.nodes if str(node.target).startswith("fp4tune.")]


@pytest.mark.parametrize("name", ["program_v1", "lowered_v1", "program_float32_v1"])
def test_programs_of_earlier_releases_give_the_same_results(name):
    program, wanted = stored(name)
    torch.testing.assert_close(run(program), wanted, rtol=1e-5, atol=1e-5)  # float32 sums vary with the processor


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_program_holds_the_version_of_its_bytes_and_refuses_another(dtype):
    program = torch.export.export(block().to(dtype), (normal(4, 64).to(dtype),))
    for node in packed_calls(program):
        assert node.args[-1].endswith(" v1")
    node.update_arg(len(node.args) - 1, node.args[-1].replace(" v1", " v2"))
    with pytest.raises(ValueError, match="packed in version 2"):
        run(program)


@pytest.mark.parametrize("name", ["program_v1", "lowered_v1"])
def test_a_program_refuses_bytes_that_its_descriptions_do_not_fit(name):
    program, _ = stored(name)
    module, inputs = program.module(), program.example_inputs[0]
    packed = [key for key, data in program.constants.items() if data.dtype == torch.uint8]
    module(*inputs)
    for key in packed:
        path, _, attribute = key.rpartition(".")
        shortened = mock.patch.object(module.get_submodule(path), attribute, program.constants[key][:-4])
        with shortened, pytest.raises(ValueError, match="bytes, but is described as"):
            module(*inputs)
    assert len(packed) >= 9


@pytest.mark.filterwarnings("ignore:While compiling, we found certain side effects")
def test_a_saved_program_loads_if_fp4tune_was_imported_before_torch(tmp_path):
    model, x = block().bfloat16(), normal(4, 64).bfloat16()
    torch.export.save(exported(model, x, strict=True), tmp_path / "model.pt2")
    torch.save((x, model(x)), tmp_path / "case.pt")
    start = (
        "import importlib.util, sys, fp4tune\nassert importlib.util.find_spec('torch') and 'torch' not in sys.modules"
    )
    python(
        f"{start}\nimport torch\nassert type(torch.__spec__.loader) is type(fp4tune.__spec__.loader){LOAD}", tmp_path
    )


@pytest.mark.parametrize("imports", ["torch, fp4tune", "fp4tune.formats.weight, torch"])
def test_the_operators_are_registered_in_any_other_order(imports):
    python(f"import {imports}; torch.ops.fp4tune.run.default")


@pytest.mark.gpu
@pytest.mark.skipif(CUDA_HOME is None, reason="AOTInductor needs the CUDA toolkit's headers")
def test_aot_inductor(tmp_path):
    model, x = block().to("cuda", torch.bfloat16), normal(4, 64).to("cuda", torch.bfloat16)
    path = torch._inductor.aoti_compile_and_package(exported(model, x[:3]), package_path=str(tmp_path / "model.pt2"))
    torch.testing.assert_close(torch._inductor.aoti_load_package(path)(x), model(x), rtol=0.02, atol=0.002)


def test_a_tracer_records_the_call_even_when_it_is_warm(device):
    call = Call.of("linear", "4x16x64", device)
    x = call.arguments.inputs[0]
    call()
    graph = make_fx(lambda x: call.replacing(0, lambda _: x)())(x)
    assert "fp4tune.launch" in graph.code and torch.equal(graph(-x), call.replacing(0, torch.neg)())


def test_fake_tensors_give_a_fake_result():
    call = Call.of("int4-gemv", "16x256", "cpu")
    mode = torch._subclasses.FakeTensorMode()
    fake = Call(call.family, call.arguments._replace(inputs=tuple(map(mode.from_tensor, call.arguments.inputs))))
    result = fake()
    assert isinstance(result, torch._subclasses.FakeTensor) and result.shape == (16,)
