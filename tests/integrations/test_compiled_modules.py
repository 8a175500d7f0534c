"""What torch.compile reads of the packed modules, and that it still sees every change to a weight."""

import copy
import pickle

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd

import fp4tune


def weight(*shape):
    return fp4tune.quantize(torch.randn(shape), "nvfp4")


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first = fp4tune.nn.Linear(weight(32, 32))
        self.gated = fp4tune.nn.SwiGLU(*(fp4tune.nn.Linear(weight(32, 32)) for _ in range(2)))
        self.experts = fp4tune.nn.Experts(None, weight(2, 32, 32), weight(2, 32, 32))

    def forward(self, x):
        ids = torch.ones(len(x), 1, dtype=torch.long)
        return self.experts(self.gated(self.first(x)), ids, ids.to(x.dtype))


@pytest.fixture
def x():
    torch.manual_seed(0)
    torch._dynamo.reset()
    with torch.no_grad():
        yield torch.randn(3, 32).bfloat16() / 8


def test_weights_are_static_inputs_so_that_cuda_graphs_do_not_copy_them(x):
    copied = []

    def compiler(graph, inputs):
        static = torch._guards.TracingContext.get().fw_metadata.static_input_indices
        copied.extend(each.dtype for index, each in enumerate(inputs) if index not in static)
        return graph.forward

    torch.compile(Block(), backend=aot_autograd(fw_compiler=compiler), fullgraph=True)(x)
    assert copied == [torch.bfloat16]


@pytest.mark.parametrize("quick_guards", [False, True])
def test_a_compiled_module_follows_its_weights(x, quick_guards):
    block = pickle.loads(pickle.dumps(copy.deepcopy(Block())))
    other = fp4tune.nn.Linear(block.first.weight)
    changes = [
        lambda: None,
        lambda: other.load_state_dict(Block().first.state_dict()),  # this moves the weight that they share
        lambda: block.load_state_dict(Block().state_dict()),
        lambda: setattr(block.experts, "up", weight(2, 32, 32)),
        lambda: setattr(block.gated.up_proj, "weight", fp4tune.quantize(torch.randn(32, 32), "int4")),
    ]
    with torch._dynamo.config.patch(use_recursive_dict_tags_for_guards=quick_guards):
        compiled = torch.compile(block, backend="eager", fullgraph=True)
        for change in changes:
            change()
            assert torch.equal(compiled(x), block(x)) and torch.equal(compiled(x), block(x))
