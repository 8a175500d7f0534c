"""The plain tensors in the `state_dict` of fp4tune's own modules. They need no config."""

from dataclasses import replace

from fp4tune.checkpoints.checkpoint import FLOATS
from fp4tune.checkpoints.integers import Integers, group_count, parse_integers
from fp4tune.checkpoints.parsed import CheckpointReader, Contents, Parsed, ParsedLayer, mxfp4, nvfp4
from fp4tune.checkpoints.tensors import E8M0, INDICES, LayerTensors
from fp4tune.integers import ceil_div


def _parse(stored: LayerTensors) -> Parsed:
    prefix = "weight." if "weight.codes" in stored.parts else ""  # a stack of experts has no `weight.` in its names
    codes, scales = f"{prefix}codes", f"{prefix}scales"
    if stored.dtype(scales) == "F8_E4M3":
        return nvfp4(stored, codes, scales, stored.global_scale(f"{prefix}global_scale"))
    return mxfp4(stored, codes, scales) if stored.dtype(scales) in E8M0 else _int4(stored, prefix)


def _int4(stored: LayerTensors, prefix: str) -> Parsed:
    codes, scales, zeros, order = (prefix + name for name in ("codes", "scales", "zero_points", "permutation"))
    n, width = stored.require(codes, ["U8"], None, None)
    k, (_, groups) = 2 * width, stored.require(scales, FLOATS, n, None)
    stored.require(f"{prefix}group_size", INDICES)
    if zeros in stored.parts:
        stored.require(zeros, ["U8"], n, groups)
    if order in stored.parts:
        stored.require(order, INDICES, k)

    def with_groups_of(size: int) -> ParsedLayer:
        stored.require(scales, FLOATS, n, group_count(stored, k, size))
        found = Integers(
            shape=(n, k),
            bits=4,
            group_size=size,
            codes=stored.rows_of(codes),
            scale_dtype=stored.header(scales).dtype,
            scales=lambda: stored.finite(scales),
            zero_points=lambda: stored.tensor(zeros) if zeros in stored.parts else None,
            symmetric=zeros not in stored.parts,
            g_idx=lambda: None,
        )
        parsed = parse_integers(stored, found)
        return parsed if isinstance(parsed, ParsedLayer) else stored.refuse(parsed.reason)

    def read() -> Contents:
        contents = with_groups_of(int(stored.tensor(f"{prefix}group_size"))).read()
        return replace(contents, permutation=stored.tensor(order).cpu().long()) if order in stored.parts else contents

    # The group size is a tensor, so the plan goes by the number of groups.
    likely = next((size for size in (128, 64, 32) if ceil_div(k, size) == groups), ceil_div(k, 32 * groups) * 32)
    return ParsedLayer(with_groups_of(-1 if groups == 1 else likely).layout, read)


READER = CheckpointReader((), ("weight.codes", "codes"), {}, _parse, without_config=("weight.codes", "codes"))
