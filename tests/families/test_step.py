"""The operations between a decoder's products: what they mean, odd tokens, and early starts."""

import inspect
import re
from dataclasses import replace

import pytest
import torch
from backends import target_for
from cases import CASES, example
from sass import disassemble

import fp4tune
from fp4tune.codegen.compile import compile_source
from fp4tune.codegen.render import render
from fp4tune.families import STEP, get_family
from fp4tune.families.step.linear16 import is_constant
from fp4tune.families.step.routing import unpacked

HOPPER, ROUTE = target_for("sm_90a"), get_family("route")
ON_HOPPER = [case for case in CASES if get_family(case.problem.family) in STEP and case.arch == "sm_90a"]
ONE_EACH = list(
    {(case.problem.family, case.config["kernel"], is_constant(case.problem)): case for case in ON_HOPPER}.values()
)
CLUSTER = {"kernel": "cluster", "blocks": 2, "tokens": 8}
APART = {"kernel": "apart", "strips": 1, "k_warps": 4, "unroll": 2, "warm": 1}


def normal(*shape, size=1.0, device="cpu"):
    return (size * torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))).bfloat16().to(device)


@pytest.mark.parametrize("kind", ["plain", "gemma", "float32"])
def test_the_norm_rounds_as_vllms_does(vllm, device, kind):
    from vllm.ir.ops import fused_add_rms_norm, rms_norm

    (x, residual), weight = normal(2, 5, 520, device=device), normal(520, device=device)
    theirs = weight if kind == "plain" else weight.float() + 1
    ours, gemma = theirs if kind == "float32" else weight, kind == "gemma"
    y, total = fp4tune.add_rms_norm(x, residual, ours, 0.01, gemma=gemma)
    wanted, wanted_total = fused_add_rms_norm.impls["native"].impl_fn(x, residual, theirs, 0.01)
    alone = rms_norm.impls["native"].impl_fn(x, theirs, 0.01)
    assert torch.equal(total, wanted_total)
    for found, right in (y, wanted), (fp4tune.rms_norm(x, ours, 0.01, gemma=gemma), alone):
        torch.testing.assert_close(found, right)
        assert (found == right).float().mean() > 0.995  # rounding elsewhere would change a quarter of them


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize(("corrected", "groups", "renormalize"), [(0, 1, 1), (0, 8, 0), (1, 1, 0), (1, 8, 1)])
def test_the_routing_is_vllms(vllm, device, monkeypatch, scoring, corrected, groups, renormalize):
    from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import grouped_topk

    monkeypatch.setenv("VLLM_USE_FUSED_MOE_GROUPED_TOPK", "0")
    x, router, bias = normal(37, 64), normal(160, 64, size=0.2), normal(160, size=0.3)
    correction, top_groups = normal(1, 160, size=0.02)[0].float() if corrected else None, min(groups, 3)
    logits = x.float() @ router.float().T + bias
    weights, ids = inspect.unwrap(grouped_topk)(x, logits, 6, renormalize, groups, top_groups, scoring, 2.5, correction)
    settings = {"scoring": scoring, "groups": groups, "top_groups": top_groups, "renormalize": renormalize}
    tensors = {"bias": bias.to(device), "correction": correction.to(device) if corrected else None}
    ours = fp4tune.route(x.to(device), router.to(device), 6, scale=2.5, float32_logits=True, **settings, **tensors)
    assert (ours.ids.dtype, ours.weights.dtype) == (torch.int32, torch.float32)
    found = torch.zeros(37, 160).scatter(1, ours.ids.cpu().long(), ours.weights.cpu())
    torch.testing.assert_close(found, torch.zeros(37, 160).scatter(1, ids.long(), weights), rtol=1e-4, atol=0)


@pytest.mark.parametrize("tokens", [0, 3, 300])
def test_a_layer_of_the_public_operations_is_torchs(device, tokens):
    (x, residual, shared), gain = normal(3, 1, tokens, 72, device=device), normal(72, device=device)
    router, bias = normal(20, 72, size=0.1, device=device), normal(20, device=device)
    routing = fp4tune.route(x, router, 4, bias=bias, residual=residual, norm_weight=gain)
    y, total = routing.x, routing.residual
    torch.testing.assert_close(torch.stack((y, total)), fp4tune.add_rms_norm(x, residual, gain))
    logits = fp4tune.linear16(y, router, bias)
    torch.testing.assert_close(logits, (y.float() @ router.float().T + bias).bfloat16())
    torch.testing.assert_close(logits.gather(-1, routing.ids.long()), logits.topk(4).values)
    torch.testing.assert_close(routing.weights, logits.topk(4).values.float().softmax(-1), rtol=0.02, atol=0)
    gated = 2 * x.float() + (y.float() @ router[:1].float().T).sigmoid() * shared
    torch.testing.assert_close(fp4tune.add_shared_expert(x, shared, y, router[:1], scale=2), gated.bfloat16())
    torch.testing.assert_close(fp4tune.add_shared_expert(x, shared), x + shared)


@pytest.mark.parametrize("by_row", [False, True])
def test_linear8_is_the_product_of_the_scaled_operands(device, by_row):
    x, weight = (normal(rows, 272, size=60).to(torch.float8_e4m3fn) for rows in (5, 48))
    x_scale, weight_scale = (normal(rows if by_row else 1, 1).float().exp() / 300 for rows in (5, 48))
    bias = normal(48).half()
    expected = torch.nn.functional.linear(x.float() * x_scale, weight.float() * weight_scale, bias.float()).half()
    operands = (each.to(device) for each in (x, weight, x_scale, weight_scale, bias))
    torch.testing.assert_close(fp4tune.linear8(*operands, dtype=torch.float16).cpu(), expected, atol=0.01, rtol=0.002)


def test_linear8_takes_one_scale_for_all_rows_and_keeps_nan_to_its_token(backend):
    call = example(get_family("linear8").problem("16x20x80"))
    x, weight, x_scale, weight_scale, _ = call.inputs
    x[3, -1], config = torch.nan, APART | {"kernel": "mma", "strips": 4}
    inputs = (x[:11], weight, x_scale[:1].clone(), weight_scale[:1].clone(), None)
    result = backend.check("sm_90a", config, call._replace(inputs=inputs), "linear8")
    assert result.isnan().any(1).nonzero().tolist() == [[3]]


def test_one_compiled_graph_serves_any_number_of_tokens():
    router = normal(16, 64, size=0.1)

    def layer(x):
        y, residual = fp4tune.add_rms_norm(x, x, router[0])
        ids, weights, y, residual = fp4tune.route(y, router, 2, residual=residual, norm_weight=router[1])
        return ids, weights, fp4tune.linear16(y, router), fp4tune.add_shared_expert(x, residual, y, router[2])

    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager", dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for x in normal(3, 64), normal(41, 64):
            assert all(map(torch.equal, compiled(x), layer(x)))


@pytest.mark.parametrize("config", [CLUSTER, APART], ids=lambda config: config["kernel"])
@pytest.mark.parametrize("options", [{}, {"scoring": "sigmoid", "norm": "gemma"}], ids=str)
def test_nan_infinity_padding_and_ties_stay_within_their_token(backend, config, options):
    call = example(ROUTE.problem("8x40x72x5x4x2", **options))
    x, router, bias, correction, _, residual, weight = (t if t is None else t.clone() for t in call.inputs)
    x[1, 3], x[2, 7], x[3], x[4] = torch.nan, torch.inf, 0, torch.nan
    if residual is not None:
        residual[3], residual[2, 7] = 0, -torch.inf
    biases = [t if t is None else t.zero_() for t in (bias, correction)]
    inputs = (x[:7], router, *biases, torch.arange(7) == 4, residual if residual is None else residual[:7], weight)
    call = call._replace(inputs=inputs)
    for result in backend.check("sm_90a", config, call, "route"), ROUTE.reference(call):
        ids, weights, *_ = unpacked(result, x[:7], 5, weight is not None)
        assert weights[[0, 3, 5, 6]].isfinite().all() and ids[3].tolist() == [0, 1, 2, 3, 4]
        assert all(len(set(row) & set(range(72))) == 5 for row in ids[1:3].tolist())
        assert ids[4].tolist() == [-1] * 5 and not weights[4].any()


@pytest.mark.parametrize(
    "wrong",
    [
        {"layout": "5 4 4 sigmoid True False False"},  # no groups
        {"layout": "5 4 2 softmax True False False"},
        {"layout": "5 4 2 sigmoid False False False"},  # not renormalized
        {"layout": "5 4 2 sigmoid True True False"},  # not rounded
        {"layout": "5 4 2 sigmoid True False True"},  # Gemma's norm
        {"factors": (2.501, 0.125)},
        {"correction": None},
    ],
    ids=str,
)
def test_the_check_of_a_routing_refuses_another_rule(wrong):
    call = example(ROUTE.problem("32x40x72x5x4x2", scoring="sigmoid", norm="plain"))
    changes = {"inputs": (*call.inputs[:3], None, *call.inputs[4:])} if "correction" in wrong else wrong
    assert ROUTE.expected(call).mismatch(ROUTE.reference(call)) is None
    assert "wrong" in ROUTE.expected(call).mismatch(ROUTE.reference(call._replace(**changes)))


X, W = normal(2, 16), normal(6, 16)
X8, W8, ONE = X.to(torch.float8_e4m3fn), W.to(torch.float8_e4m3fn), torch.ones(1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fp4tune.rms_norm(X[:, :12], W[0, :12]), "k must be a multiple of 8"),
        (lambda: fp4tune.rms_norm(X, None), "weight must be a tensor"),
        (lambda: fp4tune.rms_norm(X, W[0].float(), gemma=True), "weight must be bfloat16"),
        (lambda: fp4tune.add_rms_norm(X, None, W[0]), "residual must be a tensor"),
        (lambda: fp4tune.add_rms_norm(X, X[:1], W[0]), r"residual must have shape \[2, 16\]"),
        (lambda: fp4tune.route(X, W, 7), "only 6 experts"),
        (lambda: fp4tune.route(X, W, 0), "top must be positive"),
        (lambda: fp4tune.route(X, W, 2, groups=4), "6 experts cannot form 4 equal groups"),
        (lambda: fp4tune.route(X, W, 2, scoring="tanh"), "softmax or sigmoid"),
        (lambda: fp4tune.route(X, W.float(), 2), "router must be bfloat16"),
        (lambda: fp4tune.route(X, W, 2, residual=X), "pass both or neither"),
        (lambda: fp4tune.route(X, normal(513, 16), 2), "at most 512"),
        (lambda: fp4tune.linear16(X, W.T.contiguous().T), "weight must be contiguous"),
        (lambda: fp4tune.linear16(X, W, out=normal(6, 2).T), "out must be contiguous"),
        (lambda: fp4tune.linear8(X, W, ONE, ONE), "x must be float8_e4m3fn"),
        (
            lambda: fp4tune.linear8(X8, W8, ONE, ONE.repeat(2)),
            "weight_scale must hold one number, or one for each of 6",
        ),
        (lambda: fp4tune.linear8(X8, W8, 1.0, ONE), "x_scale must be a tensor"),
        (lambda: fp4tune.linear8(X8[:, :8], W8[:, :8].contiguous(), ONE, ONE), "k must be a multiple of 16"),
        (lambda: fp4tune.linear8(X8, W8, ONE, ONE, dtype=torch.float32), "dtype must be bfloat16 or float16"),
        (lambda: fp4tune.add_shared_expert(X, X, gate=W[0]), "pass both or neither"),
    ],
)
def test_a_bad_call_names_its_cause(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize("case", ONE_EACH, ids=str)
def test_no_operand_but_a_constant_weight_is_read_before_the_wait(emulator, case):
    family, source = get_family(case.problem.family), render(case.problem, HOPPER, case.config)
    constant = is_constant(case.problem)
    code = disassemble(compile_source(source.text, "sm_90a"))
    assert any("LDG" in function.partition("ACQBULK")[0] for function in code.split(".text.")[1:]) == constant
    assert not re.search(r"LDG\S*CONSTANT", code)
    call, signature = example(case.problem), family.signature(case.problem)
    inputs = (replace(each, cold=each.cold and constant) for each in signature.inputs)  # the others are poisoned
    signature = replace(signature, inputs=tuple(inputs))
    binding, schedule = family.bind(call, None), family.kernel(case.config).schedule(case.problem, HOPPER, case.config)
    out, program = torch.empty(binding.out_shape, dtype=binding.out_dtype), emulator.build(source, schedule, 90)
    emulator.execute(program, schedule, signature, call.inputs, out, (*binding.integers, *call.factors))
    assert all(launch.overlap for launch in schedule.launches) and family.expected(call).mismatch(out) is None


@pytest.mark.gpu
@pytest.mark.parametrize(
    "read",
    [
        lambda x, weights: fp4tune.rms_norm(x, weights[-1]),
        lambda x, weights: fp4tune.route(x, weights[-128:], 8).weights,
        lambda x, weights: fp4tune.route(x, weights[-512:], 8, residual=x, norm_weight=weights[-1]).weights,
        fp4tune.linear16,
        lambda x, weights: fp4tune.route(x, weights[-128:], 8, residual=x, norm_weight=weights[-1]).weights,
        lambda x, weights: fp4tune.add_shared_expert(x, x, x, weights[-1]),
        lambda x, weights: fp4tune.rope(x.view(1, 16, 128), *weights[-2:, None, :64], 2, q_weight=weights[-3, :128]),
    ],
)
def test_weights_that_the_kernel_ahead_is_writing_are_seen_whole(read):
    """The norm that writes them lets the next kernel start at once."""
    sources, x = normal(2, 1024, 2048, device="cuda"), normal(1, 2048, device="cuda")
    gain, weights = normal(2048, size=0.02, device="cuda"), torch.empty_like(sources[0])

    def chain(pause):
        return [read(x, pause(fp4tune.rms_norm(sources[i % 2], gain, out=weights))) for i in range(8)]

    expected, graph = chain(lambda written: torch.cuda.synchronize() or written), torch.cuda.CUDAGraph()
    assert not torch.equal(*expected[:2])
    with torch.cuda.graph(graph):
        found = chain(lambda written: written)
    for _ in range(20):
        graph.replay()
        assert all(map(torch.equal, found, expected))


@pytest.mark.gpu
def test_a_misaligned_out_is_refused():
    x = normal(16, device="cuda")
    with pytest.raises(ValueError, match="out must start at a multiple of 16 bytes"):
        fp4tune.rms_norm(x, x.clone(), out=x.new_empty(17)[1:])
