"""A shared expert in `fp4tune.moe`: within the launches of one token's experts, or else in launches of its own."""

import pytest
import torch
from cases import CASES, example
from moe_layers import Layer
from torch.nn.functional import silu

import fp4tune
from fp4tune.runtime import dispatch

ONE_EACH = list({case.problem: case for case in CASES if case.problem.family == "moe-shared"}.values())


def normal(*shape, device="cpu"):
    return (torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))) / shape[-1] ** 0.5).to(device)


def shared_of(n, k, format="nvfp4", device="cpu"):
    matrices = (normal(n, k), normal(n, k).flip(0), normal(k, n))
    return tuple(fp4tune.quantize(each.to(device), format) for each in matrices)


@pytest.fixture
def launched():
    dispatch._forget()
    return lambda: {family for family, *_ in dispatch._calls}


@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.parametrize(
    ("tokens", "width", "own", "joins"),
    [
        (1, 128, (128, "nvfp4"), True),
        (2, 128, (128, "nvfp4"), False),
        (1, 128, (256, "nvfp4"), False),
        (1, 128, (128, "mxfp4"), False),
        (1, 96, (96, "nvfp4"), False),
    ],
)
def test_it_is_added_with_the_sigmoid_of_its_router(device, launched, gated, tokens, width, own, joins):
    layer, shared = Layer.of((tokens, width, 256, 5, 2), device), shared_of(own[0], 256, own[1], device)
    router, x = normal(1, 256, device=device).bfloat16() if gated else None, layer.x.double()
    gate, up, down = (each.dequantize().double() for each in shared)
    its = (silu(x @ gate.T) * (x @ up.T)) @ down.T * ((x @ router.double().T).sigmoid() if gated else 1)
    quiet = layer.but(topk_weights=layer.topk_weights * (its.norm() / layer.plain().norm()).float())  # both then count
    expected, out = quiet.plain() + its, torch.empty_like(layer.x)
    assert quiet(shared=shared, shared_router=router, out=out) is out
    assert (out - expected).norm() < 0.01 * expected.norm()
    assert launched() == ({"moe-shared"} if joins else {"moe", "swiglu", "linear", "shared-expert"})


@pytest.mark.parametrize("tokens", [1, 3])
def test_a_compiled_call_gives_the_same(device, tokens):
    layer, shared = Layer.of((tokens, 128, 256, 5, 2), device), shared_of(128, 256, device=device)
    more = {"shared": shared, "shared_router": normal(256, device=device).bfloat16()}
    compiled = torch.compile(fp4tune.moe, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(**vars(layer), **more), layer(**more))


@pytest.mark.parametrize("case", ONE_EACH, ids=str)
def test_no_id_bias_or_type_of_the_routed_experts_reaches_it(backend, case):
    call, (_, n, k, experts, top) = example(case.problem), case.problem.sizes
    x, *stacks = call.inputs[:4]
    ids = torch.tensor([[experts, -1, 1 << 32, 0, experts + 1, 2, 1, 1][:top]])
    biases = [normal(experts, size) * size**0.5 for size in (n, n, k)]
    for router in (call.inputs[-1], None):
        inputs = (x, *stacks, ids, call.inputs[5].to(x.dtype), *biases, *call.inputs[9:12], router)
        backend.check(case.arch, case.config, call._replace(inputs=inputs), "moe-shared")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (lambda own: {"shared": own[:2]}, "shared must be the shared expert's gate, up and down"),
        (lambda own: {"shared_router": normal(256)}, "which shared_router needs too"),
        (lambda own: {"shared": (*own[:2], normal(256, 128))}, "the shared down must be a QuantizedWeight"),
        (lambda own: {"shared": own, "shared_router": normal(256)}, "shared_router must be bfloat16"),
        (lambda own: {"shared": own, "shared_router": normal(2, 128).bfloat16()}, r"must have shape \[1, 256\]"),
        (lambda own: {"shared": own, "shared_router": 1.0}, "shared_router must be a tensor"),
    ],
)
def test_a_bad_call_names_its_cause(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Layer.of((1, 128, 256, 5, 2))(**changes(shared_of(128, 256)))
