"""INT4: unsigned codes, less a zero point that is otherwise 8, times a float scale for each group."""

from __future__ import annotations

from fp4tune.formats.format import PackedScales, State, WeightFormat
from fp4tune.formats.layout import Layout
from fp4tune.formats.nibbles import pack_nibbles, random_bytes, random_uniform, unpack_nibbles
from fp4tune.formats.rounding import by_chunks, largest_magnitude
from fp4tune.lazy_torch import Tensor, torch


class Int4(WeightFormat):
    name = "int4"
    decoder = "formats/int4.cu.j2"
    group_sizes = (128, 64, 32, 0)
    scale_dtypes = ("float16", "bfloat16", "float32")
    has_zero_points = True
    k_multiple = 8
    required = ("group_size",)
    optional = ("zero_points", "permutation")
    code_order = "mma"
    rounds_scaled_weights = True

    def recognizes(self, state: State) -> bool:
        return state["scales"].element_size() > 1

    def scale_dtype_for(self, tensor: Tensor) -> str:
        """float16 scales are the more precise, so they serve wherever they have the range for every matrix."""
        if tensor.dtype == torch.bfloat16:
            return "bfloat16"
        sizes = [size for size in map(largest_magnitude, tensor if tensor.dim() == 3 else [tensor]) if size]
        return "float16" if sizes and min(sizes) > 2**-6 and max(sizes) < 2**16 else "bfloat16"

    def quantize(self, matrix: Tensor, layout: Layout) -> State:
        k, group = layout.k, layout.group_size or layout.k

        def round_rows(rows: Tensor) -> State:
            groups = torch.nn.functional.pad(rows, (0, -k % group)).unflatten(1, (-1, group))
            low, high = groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)
            exact = high / 15 - low / 15 if layout.zero_points else torch.maximum(high, -low) / 7.5
            scales = exact.to(getattr(torch, layout.scale_dtype))
            step = scales.float().masked_fill(scales == 0, 1)
            zeros = (-low / step).round().clamp(0, 15) if layout.zero_points else torch.full_like(step, 8)
            codes = ((groups / step).round() + zeros).clamp(0, 15).to(torch.uint8)
            state = {"codes": pack_nibbles(codes.flatten(1)[:, :k]), "scales": scales[..., 0]}
            return state | ({"zero_points": zeros[..., 0].to(torch.uint8)} if layout.zero_points else {})

        return by_chunks(round_rows, matrix) | _group_size(layout, matrix)

    def values(self, state: State, layout: Layout, dtype: torch.dtype) -> Tensor:
        def spread(per_group: Tensor) -> Tensor:
            return per_group.repeat_interleave(layout.group_size, 1)[:, : layout.k] if layout.group_size else per_group

        levels = unpack_nibbles(state["codes"]).to(dtype)
        levels -= spread(state["zero_points"].to(dtype)) if layout.zero_points else 8
        return levels.mul_(spread(state["scales"].to(dtype)))

    def pack_scales(self, state: State) -> PackedScales:
        """The factor is the power of two that brings the largest scale near the top of float16's range."""
        _, exponents = torch.frexp(state["scales"].abs().nan_to_num(0, 0).amax((1, 2)).float())
        return PackedScales(state["scales"], ((127 + (15 - exponents).clamp(-100, 100)) << 23).view(torch.float32))

    def unpack_scales(self, scales: Tensor, factor: Tensor, layout: Layout) -> State:
        return {"scales": scales} | _group_size(layout, scales)

    def random_state(self, layout: Layout, generator: torch.Generator) -> State:
        scales = (random_uniform(generator, layout.n, layout.groups) / layout.k**0.5).to(
            getattr(torch, layout.scale_dtype)
        )
        state = {"codes": random_bytes(generator, layout.n, layout.k // 2), "scales": scales}
        if layout.zero_points:
            state["zero_points"] = random_bytes(generator, *scales.shape) & 15
        return state | _group_size(layout, scales)


def _group_size(layout: Layout, beside: Tensor) -> State:
    return {"group_size": torch.full((), layout.group_size or -1, dtype=torch.int64, device=beside.device)}
