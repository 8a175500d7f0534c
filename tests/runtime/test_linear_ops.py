"""`linear` and `swiglu`, against plain torch on the dequantized weights."""

import pytest
import torch
from tensors import int4_state, normal
from torch.nn import functional

import fp4tune
from fp4tune import QuantizedWeight
from fp4tune.families.packed import bucket


def assert_close(result, exact):
    assert result.shape == exact.shape
    assert (result.float() - exact).norm() <= torch.finfo(result.dtype).eps * exact.norm()


@pytest.mark.parametrize("leading", [(), (0,), (3,), (2, 0), (2, 5), (37,), (3, 100)])
@pytest.mark.parametrize(("name", "dtype"), [("nvfp4", torch.bfloat16), ("int4", torch.float16)])
def test_any_leading_dimensions(device, leading, name, dtype):
    gate, up = (fp4tune.quantize(normal(130, 576, seed=seed) * seed / 24, name).to(device) for seed in (1, 2))
    x, bias = normal(*leading, 576).to(device, dtype), normal(130).to(device)
    for each in (None, bias, bias.to(dtype)):
        result = fp4tune.linear(x, gate, each)
        assert result.dtype == dtype and result.is_contiguous()
        assert_close(result, x.float() @ gate.dequantize().T + (0 if each is None else each))
    exact = functional.silu(x.float() @ gate.dequantize().T) * (x.float() @ up.dequantize().T)
    assert_close(fp4tune.swiglu(x, gate, up), exact)


def test_act_order_and_strided_activations(device):
    weight = QuantizedWeight.from_state_dict(int4_state(20, 200, 64)).to(device)
    x = normal(5, 400).to(device, torch.bfloat16)[:, ::2]
    exact = x.float() @ weight.dequantize().T
    assert_close(fp4tune.linear(x, weight), exact)
    assert_close(fp4tune.swiglu(x, weight, weight), functional.silu(exact) * exact)


def test_one_compiled_graph_serves_every_token_count(device):
    torch.compiler.reset()
    weight, graphs = fp4tune.quantize(normal(24, 64), "nvfp4").to(device), []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    compiled = torch.compile(lambda x: fp4tune.linear(x, weight), fullgraph=True, dynamic=True, backend=backend)
    for tokens in (3, 5, 70):
        x = normal(tokens, 64).to(device, torch.float16)
        assert torch.equal(compiled(x), fp4tune.linear(x, weight))
    assert len(graphs) == 1


def test_token_counts_share_few_buckets():
    assert all(tokens <= bucket(tokens) == bucket(bucket(tokens)) < 2 * tokens for tokens in range(1, 8193))
    assert len({bucket(tokens) for tokens in range(1, 8193)}) < 20


def test_bad_arguments_are_refused_by_name():
    weight, x = fp4tune.quantize(normal(8, 64), "int4"), normal(2, 3, 64).half()
    ordered = QuantizedWeight.from_state_dict(weight.state_dict() | {"permutation": torch.arange(64).flip(0)})
    for error, message, call in [
        (ValueError, "with k = 64, as the weight has", lambda: fp4tune.linear(x[..., :32], weight)),
        (ValueError, "with k = 64, as the weight has", lambda: fp4tune.linear(x.repeat(1, 1, 2), ordered)),
        (TypeError, "x must be bfloat16 or float16, not float32", lambda: fp4tune.linear(x.float(), weight)),
        (TypeError, "weight must be a QuantizedWeight", lambda: fp4tune.linear(x, normal(8, 64))),
        (TypeError, "x must be a tensor", lambda: fp4tune.linear([1.0], weight)),
        (TypeError, "bias must be float16 or float32", lambda: fp4tune.linear(x, weight, normal(8).bfloat16())),
        (ValueError, r"bias must have shape \[8\]", lambda: fp4tune.linear(x, weight, normal(9))),
        (ValueError, "cannot be viewed as one", lambda: fp4tune.linear(x, weight, out=x.new_empty(2, 4, 8)[:, :3])),
        (
            ValueError,
            "must agree in shape",
            lambda: fp4tune.swiglu(x, weight, fp4tune.quantize(normal(8, 64), "nvfp4")),
        ),
        (ValueError, "different permutations", lambda: fp4tune.swiglu(x, weight, ordered)),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 16, 64, 256])
def test_overlapped_launches_wait_for_their_activations(tokens):
    """Each layer of a chain reads what the one before wrote, and overwrites what that one read."""
    weights = [fp4tune.quantize(normal(2048, 2048, seed=seed).cuda() / 45, "nvfp4") for seed in range(2)]
    start = normal(tokens, 2048).cuda().bfloat16()

    def chain(pause):
        buffers = [start.clone(), torch.empty_like(start)]
        for i in range(12):
            fp4tune.linear(buffers[i % 2], weights[i % 2], out=buffers[1 - i % 2])
            pause()
        return buffers[0]

    expected, graph = chain(torch.cuda.synchronize), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = chain(lambda: None)
    for _ in range(20):
        graph.replay()
        assert torch.equal(result, expected)
