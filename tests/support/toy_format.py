"""A weight format that fp4tune does not have: E2M1 codes, each 32 of which are divided by a power of two up to 2^7."""

from pathlib import Path

import torch

from fp4tune.formats.format import PackedScales, WeightFormat
from fp4tune.formats.nibbles import e2m1_values, random_bytes
from fp4tune.formats.nvfp4 import E2M1_BIT_PLACES
from fp4tune.formats.rounding import round_to_e2m1


class Shifted(WeightFormat):
    name = "shifted"
    decoder = str(Path(__file__).absolute().with_name("toy_format.cu.j2"))
    group_sizes = (32,)
    scale_dtypes = ("int8",)
    k_multiple = 32
    code_order = "block"
    bit_places = E2M1_BIT_PLACES

    def recognizes(self, state):
        return state["scales"].dtype == torch.int8

    def quantize(self, matrix, layout):
        blocks = matrix.float().unflatten(1, (-1, 32))
        shifts = (6 / blocks.abs().amax(-1)).log2().floor().clamp(0, 7)
        return {"codes": round_to_e2m1(blocks, 0.5**shifts), "scales": shifts.to(torch.int8)}

    def values(self, state, layout, dtype):
        return e2m1_values(state["codes"], 0.5 ** state["scales"].to(dtype), 32, dtype)

    def pack_scales(self, state):
        return PackedScales(state["scales"], torch.ones((), dtype=torch.float32))

    def unpack_scales(self, scales, factor, layout):
        return {"scales": scales}

    def random_state(self, layout, generator):
        shifts = random_bytes(generator, layout.n, layout.groups) % 8
        return {"codes": random_bytes(generator, layout.n, layout.k // 2), "scales": shifts.to(torch.int8)}
