"""The check that the built-in kernels get on a card that the tests have never run on. test_serving.py has the rest."""

import contextlib
from dataclasses import replace

import pytest
import torch
from backends import target_for
from tensors import normal

import fp4tune
from fp4tune.codegen import compile as compiler
from fp4tune.codegen.render import render
from fp4tune.errors import warn_once
from fp4tune.families import get_family
from fp4tune.runtime import checking, choice, plan, serving
from fp4tune.runtime.precompile import load_plans


@pytest.mark.parametrize(
    ("name", "shape", "arch"),
    [("linear", "128x67x64", "sm_80"), ("moe", "128x32x64x40x2", "sm_120a"), ("moe", "1x32x64x40x2", "sm_80")],
)
def test_every_token_is_checked_and_only_a_few_experts_are_made(emulator, monkeypatch, name, shape, arch):
    """The emulator faults if a kernel reads past the experts that it is given."""
    family, target, results = get_family(name), target_for(arch), []
    problem = family.problem(shape, weights="int4")
    config = family.default(problem, target)
    schedule, signature = family.kernel(config).schedule(problem, target, config), family.signature(problem)
    program = emulator.build(render(problem, target, config), schedule, target.capability)

    def right(inputs, out, integers, factors):
        assert len(inputs[0]) == len(out) == problem["m"]
        assert inputs[1].nbytes == signature.inputs[1].nbytes * (3 if name == "moe" else 40) // 40
        emulator.execute(program, schedule, signature, inputs, out, (*integers, *factors))
        results.append(out)

    def wrong_at_the_end(inputs, out, *_):
        out.copy_(results[0])[-1, -1] += 2

    monkeypatch.setattr(checking, "_on_gpu", lambda _: contextlib.nullcontext(torch.device("cpu")))
    assert checking._mismatch(problem, right, 0) is None
    assert checking._mismatch(problem, wrong_at_the_end, 0).startswith("1 of ")


@pytest.fixture(params=["sm_80", "own"])
def new_card(request, monkeypatch, tmp_path):
    """This card, as if no test had run on it. With sm_80 it gets Ampere's kernels, as PTX."""
    target, compile_source = serving.local_target(0), compiler.compile_source
    if request.param == "sm_80":
        target = replace(target, arch="sm_80")
        monkeypatch.setattr(compiler, "compile_source", lambda text, _, more: compile_source(text, "compute_80", more))
    for module in (plan, serving):
        monkeypatch.setattr(module, "local_target", lambda _: target)
    monkeypatch.setenv("FP4TUNE_CACHE", str(tmp_path / "cubins"))
    monkeypatch.setattr(checking, "TESTED_ARCHITECTURES", ())
    monkeypatch.setattr(serving, "_failed", {})
    monkeypatch.setattr(serving, "_loaded", {})
    warn_once.cache_clear()
    yield target
    choice.look_again()


@pytest.mark.gpu
def test_right_kernels_pass_in_little_memory(new_card, tmp_path, caplog):
    moe, linear = get_family("moe"), get_family("linear")
    problems = [moe.problem((m, 2048, 7168, 256, 8), weights="int4") for m in (1, 16, 2048)]  # 5.8 GB of experts
    problems += [linear.problem((m, 28672, 4096)) for m in (4, 2048)]
    problems += [get_family("swiglu").problem((128, 1024, 512), weights="mxfp4", dtype="float16")]
    problems += [get_family("nvfp4-gemv").problem("512x1024")]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    load_plans((problem, 0) for problem in problems)
    assert torch.cuda.max_memory_allocated() - before < 1.5 * 2**30
    assert len(list((tmp_path / "cubins").glob("*.checked"))) == len(problems) and not caplog.text


@pytest.mark.gpu
def test_a_kernel_that_is_wrong_in_all_its_configs_never_serves(new_card, monkeypatch, caplog):
    weight, x = fp4tune.quantize(normal(256, 512).cuda(), "nvfp4"), normal(16, 512).cuda().bfloat16()
    family = get_family("linear")
    problem, build = family.problem((16, 256, 512)), plan.build
    spoiled = family.default(problem, new_card)["kernel"]

    def for_another_type(problem, target, config):
        if config["kernel"] == spoiled:
            problem = family.problem(problem.sizes, dtype="float16")
        return build(problem, target, config)

    monkeypatch.setattr(plan, "build", for_another_type)
    torch.testing.assert_close(
        fp4tune.linear(x, weight).float(), x.float() @ weight.dequantize().T, rtol=0.01, atol=0.01
    )
    assert serving.plan_for(problem, 0).choice.config["kernel"] != spoiled and "elements are wrong" in caplog.text
