"""q, k and v share one launch only while that gives what three would."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from blocks import Attention, block
from golden import DATA
from tensors import normal

from fp4tune.nn import Linear
from fp4tune.runtime import ops

MODES = [contextlib.nullcontext, torch.inference_mode]


@pytest.fixture
def launches(monkeypatch):
    families, dispatch = [], ops.dispatch
    monkeypatch.setattr(ops, "dispatch", lambda family, *rest: families.append(family) or dispatch(family, *rest))
    return families


def fused_and_plain(device):
    fused, plain = block()[0].to(device), Attention()
    for name, layer in fused.named_children():
        layer.bias = None
        setattr(plain, name, Linear(layer.weight))
    return fused, plain


def assert_near(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=0.02, atol=0.002)


def negate_x(module, x, q):
    x.neg_()


def negate_a_view_of_x(module, x, q):
    x[..., :32].neg_()


def negate_q_and_ask_again(module, x, q):
    q.neg_()
    q.add_(2 * module.q_proj(x))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("between", [negate_x, negate_a_view_of_x, negate_q_and_ask_again])
def test_writes_between_the_projections_are_seen(between, mode, device):
    fused, plain = fused_and_plain(device)
    with mode():
        for seed in range(3):
            x = normal(1, 64, seed=seed).to(device, torch.bfloat16)
            assert_near(fused(x.clone(), between), plain(x.clone(), between))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("between", "count"), [(None, 1), (negate_a_view_of_x, 2), (negate_q_and_ask_again, 2)])
def test_a_compiled_graph_sees_those_writes_too(between, count, mode):
    (fused, plain), x, graphs = fused_and_plain("cpu"), normal(1, 64).bfloat16(), []
    torch.compiler.reset()
    with mode():
        compiled = torch.compile(fused, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
        assert_near(compiled(x.clone(), between), plain(x.clone(), between))
    assert graphs[0].code.count("ops.fp4tune.run(") == count


@pytest.mark.parametrize("mode", MODES)
def test_an_unchanged_input_takes_one_launch(mode, device, launches):
    fused = block()[0].to(device)
    with mode():
        x = torch.full((2, 64), torch.nan, dtype=torch.bfloat16, device=device)
        fused(x), fused(x)
    assert launches == ["linear"] * 2


@pytest.mark.gpu
@pytest.mark.parametrize("warm", [False, True])
def test_capture_in_inference_mode(warm, launches):
    (fused, plain), graph = fused_and_plain("cuda"), torch.cuda.CUDAGraph()
    with torch.inference_mode():
        x = normal(2, 64).to("cuda", torch.bfloat16)
        if warm:
            fused(x)
    launches.clear()
    with torch.cuda.graph(graph), torch.inference_mode():
        result = fused(x)
    assert len(launches) == (1 if warm else 3)
    with torch.inference_mode():
        x.neg_()
    graph.replay()
    assert_near(result, plain(x))


@pytest.mark.parametrize("mode", MODES)
def test_nothing_is_left_over_from_a_call_that_raised(mode, device):
    def fail(*_):
        raise MemoryError

    fused, plain = fused_and_plain(device)
    with mode():
        x = normal(2, 64).to(device, torch.bfloat16)
        fused(x)
        with pytest.raises(MemoryError):
            fused(x, fail)
        x.data.neg_()  # which leaves its version as it is
        assert_near(fused.k_proj(x), plain.k_proj(x))


def test_a_change_of_mode_or_weight_between_the_projections_is_seen():
    (fused, _), x, seen = fused_and_plain("cpu"), normal(2, 64).bfloat16().requires_grad_(), []

    def in_other_modes(module, x, q):
        with torch.no_grad():
            seen.append(module.k_proj(x).requires_grad)
            with torch.autocast("cpu", torch.float16):
                seen.append(module.v_proj(x).dtype)

    def load_zeros(module, x, q):
        state = module.k_proj.state_dict()
        module.k_proj.load_state_dict(state | {"weight.codes": 0 * state["weight.codes"]})

    assert fused(x, in_other_modes).dtype == torch.bfloat16 and seen == [False, torch.float16]
    assert not fused(x, load_zeros)[:, 32:48].any()


def test_threads_keep_their_own_products(launches):
    (fused, plain), barrier = fused_and_plain("cpu"), threading.Barrier(3, timeout=60)
    first, second = normal(2, 2, 64).bfloat16()
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda x: fused(x, lambda *_: barrier.wait()), [first, first, second]))
    assert len(launches) == 3 and len({result.data_ptr() for result in results}) == 3
    for result, x in zip(results, [first, first, second], strict=True):
        assert_near(result, plain(x))


def test_a_fused_model_pickled_by_the_first_release_opens(launches):
    saved = torch.load(DATA / "fused_model_v1.pt", weights_only=False)
    assert torch.equal(saved["model"](saved["x"]), saved["y"]) and launches == ["linear", "swiglu", "linear"]
