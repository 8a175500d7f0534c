"""The expert kernels on what a router does not give, emulated under AddressSanitizer and on a card."""

import pytest
import torch
from backends import target_for
from cases import CASES
from moe_layers import MOE, Layer, odd_routings

from fp4tune.codegen.target import ARCHITECTURES, Target


def launches_of(case):
    return MOE.kernel(case.config).schedule(case.problem, target_for(case.arch), case.config).launches


def one_case_for_each_path():
    """Each kernel groups the choices by expert in its own way, and may have another for one token or for many."""
    paths = {}
    for case in CASES:
        if case.problem.family == "moe":
            functions = tuple(launch.function for launch in launches_of(case))
            paths.setdefault((case.config["kernel"], case.problem["m"] == 1, functions), case)
    return list(paths.values())


def layer_of(case):
    return Layer.of([size for _, size in case.problem.dims], **dict(case.problem.variant))


@pytest.mark.parametrize("case", one_case_for_each_path(), ids=str)
def test_any_routing(backend, case):
    for layer in odd_routings(layer_of(case).with_biases(torch.float32)).values():
        backend.check(case.arch, case.config, layer.arguments, "moe")


@pytest.mark.parametrize("case", one_case_for_each_path(), ids=str)
def test_fewer_tokens_in_other_types_into_a_strided_out(backend, case):
    layer = layer_of(case).tokens(case.problem["m"] * 3 // 4 + 1)
    layer = layer.but(topk_ids=layer.topk_ids.long(), topk_weights=-layer.topk_weights.to(layer.x.dtype))
    layer = layer.but(gate_bias=None, down_bias=None).with_biases(layer.x.dtype, ["up_bias"])
    frame = layer.x.new_zeros(2 * case.problem["k"], len(layer.x) + 1)
    backend.check(case.arch, case.config, layer.arguments, "moe", frame.T[:-1, 1::2])
    assert not frame[::2].any() and not frame[:, -1].any()


@pytest.mark.parametrize("case", [case for case in one_case_for_each_path() if case.problem["m"] > 1], ids=str)
def test_a_token_that_is_not_finite_spoils_no_other(backend, case):
    layer = layer_of(case)
    layer.x[1, -1] = float("nan")
    assert backend.check(case.arch, case.config, layer.arguments, "moe").isnan().any(1).nonzero().tolist() == [[1]]


@pytest.mark.parametrize("activation", ["situ", "swiglustep"])
def test_an_activation_from_far_below_its_limit_to_far_above(backend, activation):
    options = {"weights": "mxfp4", "activation": activation}
    config = MOE.default(MOE.problem(shape := (8, 32, 64, 2, 1), **options), target_for("sm_80"))
    layer = Layer.of(shape, **options)
    layer = layer.but(x=layer.x * 8.0 ** torch.arange(-4, 4).bfloat16()[:, None])
    for limit in (4.0, float("inf")):
        assert backend.check("sm_80", config, layer.but(limit=limit).arguments, "moe").isfinite().all()


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_the_workspace_grows_with_the_choices_and_not_with_the_experts(arch):
    target, n, k, top = Target.for_arch(arch), 768, 2048, 8
    for tokens in (1, 16, 256, 16384):
        for experts in (8, 2048):
            problem = MOE.problem((tokens, n, k, experts, top))
            config = MOE.default(problem, target)
            workspace = MOE.kernel(config).schedule(problem, target, config).workspace_bytes
            assert workspace <= tokens * top * (2 * n + 2 * k + 32) + 4 * experts + 1024
