"""INT4: unsigned codes, less a zero point that is otherwise 8, times a float scale for each group."""

from __future__ import annotations

from fp4tune.formats.format import PackedScales, State, WeightFormat
from fp4tune.formats.layout import K_TILE, Layout
from fp4tune.formats.nibbles import pack_nibbles, random_bytes, random_uniform, unpack_nibbles
from fp4tune.formats.rounding import by_chunks, largest_magnitude, round_to_e4m3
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
    has_fp8 = True
    least_fp8_scale = 8  # times the factor. Below it, E4M3's smallest step is too coarse for a group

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

    def rounds_in_fp8(self, layout: Layout) -> bool:
        """A group of whole k-tiles is scaled after the tensor cores, and its weights are exact in E4M3."""
        return 0 < layout.group_size < K_TILE

    def fp8_values(self, state: State, factor: Tensor, layout: Layout) -> Tensor:
        if not self.rounds_in_fp8(layout):
            return self.values(state, layout, torch.float64)
        scales = (state["scales"].float() * (factor / 4)).half()
        scaled = (self.values(state | {"scales": scales}, layout, torch.float32) / 512).half()
        return round_to_e4m3(scaled) * (2048 / factor.double())

    def pack_scales(self, state: State) -> PackedScales:
        """The factor is the power of two that brings the largest scale near the top of float16's range."""
        _, exponents = torch.frexp(state["scales"].abs().nan_to_num(0, 0).amax((1, 2)).float())
        factor = ((127 + (15 - exponents).clamp(-100, 100)) << 23).view(torch.float32)
        return PackedScales(state["scales"], factor, fits_fp8=self._fits_fp8(state, factor))

    def _fits_fp8(self, state: State, factor: Tensor) -> bool:
        if not 0 < (group := int(state["group_size"])) < K_TILE:
            return True
        sizes = state["scales"].abs().float() * factor.view(-1, 1, 1)
        outside = (sizes >= 2**15) | ((sizes > 0) & (sizes < self.least_fp8_scale))
        if not outside.any():
            return True
        # Writers give a group of zeros any scale, and it needs no range.
        matrices, rows, groups = outside.nonzero().T[..., None]
        columns = (groups * (group // 2) + torch.arange(group // 2, device=sizes.device)).clamp(
            max=state["codes"].shape[2] - 1
        )
        zeros = state["zero_points"][matrices, rows, groups] if "zero_points" in state else 8
        return bool((state["codes"][matrices, rows, columns] == 17 * zeros).all())

    def unpack_scales(self, scales: Tensor, factor: Tensor, layout: Layout) -> State:
        return {"scales": scales} | _group_size(layout, scales)

    def random_state(self, layout: Layout, generator: torch.Generator) -> State:
        sizes = random_uniform(generator, layout.n, layout.groups)
        if layout.compute == "fp8":
            sizes = sizes.abs().clamp(min=2**-10).copysign(sizes)
        scales = (sizes / layout.k**0.5).to(getattr(torch, layout.scale_dtype))
        state = {"codes": random_bytes(generator, layout.n, layout.k // 2), "scales": scales}
        if layout.zero_points:
            state["zero_points"] = random_bytes(generator, *scales.shape) & 15
        return state | _group_size(layout, scales)


def _group_size(layout: Layout, beside: Tensor) -> State:
    return {"group_size": torch.full((), layout.group_size or -1, dtype=torch.int64, device=beside.device)}
