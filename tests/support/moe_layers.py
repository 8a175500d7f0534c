"""Expert layers for tests: a call of the public op, and the plain formula that it must agree with."""

from dataclasses import dataclass, replace

import torch
from torch.nn import functional

import fp4tune
from fp4tune.codegen.operands import Arguments
from fp4tune.families import get_family
from fp4tune.families.moe.activations import LIMITS
from fp4tune.families.moe.shapes import Description
from fp4tune.formats.weight import QuantizedWeight
from fp4tune.runtime.moe import arguments_of

MOE = get_family("moe")
BIASES = ("gate_bias", "up_bias", "down_bias")


@dataclass
class Layer:
    """The arguments of `fp4tune.moe`, by their names."""

    x: torch.Tensor
    gate: QuantizedWeight | None
    up: QuantizedWeight
    down: QuantizedWeight
    topk_ids: torch.Tensor
    topk_weights: torch.Tensor
    activation: str = "silu"
    limit: float | None = None
    gate_bias: torch.Tensor | None = None
    up_bias: torch.Tensor | None = None
    down_bias: torch.Tensor | None = None

    @classmethod
    def of(cls, shape, device="cpu", seed=0, **options):
        """The family's example, with as many tokens as the shape says, whatever their bucket."""
        example = MOE.example(MOE.problem(shape, **options), torch.Generator(device).manual_seed(seed))
        (x, up, gate, down, ids, weights, *biases), layer = example.inputs, Description.parse(example.layout)
        stacks = [
            layout and QuantizedWeight(data, layout) for data, layout in zip((gate, up, down), layer[:3], strict=True)
        ]
        limit = example.factors[0] if layer.activation in LIMITS else None
        return cls(x, *stacks, ids, weights, layer.activation, limit, *biases).tokens(shape[0])

    def but(self, **changes):
        return replace(self, **changes)

    def tokens(self, count):
        return self.but(**{name: getattr(self, name)[:count].clone() for name in ("x", "topk_ids", "topk_weights")})

    def with_biases(self, dtype, names=BIASES):
        generator = torch.Generator().manual_seed(1)
        stacks = {name: getattr(self, name.removesuffix("_bias")) for name in names}
        biases = {name: torch.randn(w.shape[:2], generator=generator) for name, w in stacks.items() if w is not None}
        return self.but(**{name: bias.to(self.x.device, dtype) for name, bias in biases.items()})

    @property
    def arguments(self):
        given = list(vars(self).values())
        return Arguments(*arguments_of(*given[:8], given[8:]))

    def __call__(self, **changes):
        return fp4tune.moe(**vars(self) | changes)

    def check(self, result):
        assert result.dtype == self.x.dtype and result.device == self.x.device
        assert MOE.expected(self.arguments).mismatch(result) is None

    def plain(self, dtype=torch.float64, values=QuantizedWeight.dequantize, rounded=lambda tensor: tensor):
        """The result by torch's own functions, on every expert. `rounded` is applied where a kernel may round."""

        def product(x, name):
            y, bias = x @ values(getattr(self, name)).to(dtype).mT, getattr(self, f"{name}_bias")
            return y if bias is None else y + bias.to(dtype)[:, None]

        x = self.x.to(dtype)
        up = product(x, "up")
        gate, up = (up, 1) if self.gate is None else (product(x, "gate"), up)
        if self.activation in ("clamped_silu", "gpt_oss"):
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        inner = {
            "silu": lambda: functional.silu(gate) * up,
            "clamped_silu": lambda: functional.silu(gate) * up,
            "gelu_tanh": lambda: functional.gelu(gate, approximate="tanh") * up,
            "relu2": lambda: functional.relu(gate) ** 2 * up,
            "gpt_oss": lambda: gate * torch.sigmoid(1.702 * gate) * (up + 1),
            "situ": lambda: self.limit * torch.tanh(gate / self.limit) * torch.sigmoid(gate) * 25 * torch.tanh(up / 25),
            "swiglustep": lambda: functional.silu(gate).clamp(max=self.limit) * up.clamp(-self.limit, self.limit),
        }[self.activation]()
        results, out = rounded(product(rounded(inner), "down")), torch.zeros_like(x)
        for token, ids in enumerate(self.topk_ids.tolist()):
            for choice, expert in enumerate(ids):
                if 0 <= expert < len(results):
                    out[token] += self.topk_weights[token, choice].to(dtype) * results[expert, token]
        return out


def odd_routings(layer):
    """The layer under each routing that a router does not give, by name."""
    ids, weights, experts = layer.topk_ids, layer.topk_weights, layer.up.shape[0]
    some = (torch.arange(ids.numel(), device=ids.device) % 3 == 0).view(ids.shape)
    # Cut to 32 or to 16 bits, some of these would name an expert.
    outside = torch.tensor([experts, -2, 2**31 - 1, -(2**31), 1 << 16, 1 << 32, 1 - (1 << 40)], device=ids.device)
    outside = outside.repeat(ids.numel())[: ids.numel()].view(ids.shape)
    spoilt = weights.masked_fill(some, float("nan"))
    return {
        "all on the last expert": layer.but(topk_ids=torch.full_like(ids, experts - 1)),
        "named twice": layer.but(topk_ids=torch.cat((ids[:, :-1], ids[:, :1]), 1)),
        "some -1": layer.but(topk_ids=ids.masked_fill(some, -1), topk_weights=spoilt),
        "only -1": layer.but(topk_ids=torch.full_like(ids, -1)),
        "out of range": layer.but(topk_ids=outside.where(some, ids.long()), topk_weights=spoilt),
    }
