"""AWQ's `gemm` version, as AutoAWQ, GPTQModel, AutoRound and Quark write it: 4-bit integers packed along n."""

from typing import Any

import torch
from torch import Tensor

from fp4tune.checkpoints.checkpoint import FLOATS
from fp4tune.checkpoints.integers import Integers, column_groups, group_count, parse_integers, unpack
from fp4tune.checkpoints.parsed import CheckpointReader, Parsed
from fp4tune.checkpoints.readers.gptq import SETTINGS, STORAGE, bits_and_group_size, layer_settings, packing_of
from fp4tune.checkpoints.settings import Keys, known, one_of
from fp4tune.checkpoints.tensors import LayerTensors
from fp4tune.formats.nibbles import pack_nibbles

# The nibbles that hold a word's eight columns, by Quark's names. AWQ's own order is the first.
_NIBBLES = {"reorder": [0, 4, 1, 5, 2, 6, 3, 7], "order": [0, 1, 2, 3, 4, 5, 6, 7]}
QUARK_EXPORT: Keys = {
    **known("kv_cache_group min_kv_scale pack_method weight_merge_groups"),
    "weight_format": one_of("real_quantized"),
}


def parse_awq(
    stored: LayerTensors,
    config: dict[str, Any],
    *,
    signed: bool = False,
    parts: tuple[str, str, str] = ("qweight", "scales", "qzeros"),
) -> Parsed:
    """With `signed`, codes and zero points are in two's complement, and the zero points may be absent."""
    (codes, scales, zeros), (bits, size) = parts, bits_and_group_size(stored, config)
    if bits != 4:
        stored.refuse(f"it has {bits}-bit weights, and AWQ is read only with 4 bits")
    if (order := _NIBBLES.get(config.get("pack_method", "reorder"))) is None:
        stored.refuse(f"its pack_method is {config['pack_method']}, not {' or '.join(_NIBBLES)}")
    k, words = stored.require(codes, ["I32"], None, None)
    groups = group_count(stored, k, size)
    stored.require(scales, FLOATS, groups, 8 * words)
    if has_zeros := zeros in stored.parts or not signed:
        stored.require(zeros, ["I32"], groups, words)
    if k % 8:
        stored.refuse(f"k is {k}, and INT4 needs a multiple of 8")

    def transposed(packed: Tensor) -> Tensor:
        nibbles = unpack(packed, 4).unflatten(1, (-1, 8))[..., order].flatten(1).T
        return nibbles ^ 8 if signed else nibbles

    def zero_points() -> Tensor | None:
        values = transposed(stored.tensor(zeros)) if has_zeros else None
        if signed and not config.get("zero_point", True) and values is not None and bool((values != 8).any()):
            stored.refuse("its config has pack_method and no zero_point, as for signed codes, but its qzeros are not 0")
        if not signed and values is not None and config.get("quant_method") == "awq" and "pack_method" in config:
            # Zero points lie near the middle of the range: 8 if unsigned, and 0 or 15 in two's complement.
            central = ((values >= 4) & (values < 12)).count_nonzero()
            if 10 * int(central) < values.numel():
                stored.refuse("its qzeros look signed, and Quark's AWQ export does not say whether they are")
        return values

    def read_codes(rows: slice, device: torch.device) -> Tensor:
        return pack_nibbles(transposed(stored.tensor(codes)[:, rows.start // 8 : rows.stop // 8].to(device)))

    found = Integers(
        shape=(8 * words, k),
        bits=4,
        group_size=size,
        codes=read_codes,
        scale_dtype=stored.header(scales).dtype,
        scales=lambda: stored.finite(scales).T,
        zero_points=zero_points,
        symmetric=not has_zeros,
        g_idx=column_groups(stored, "g_idx", k, required=False),
    )
    return parse_integers(stored, found)


def _parse(stored: LayerTensors) -> Parsed:
    config = layer_settings(stored)
    packings = {str(config.get("version", "gemm")).lower()} | ({str(config.get("backend"))} & {"llm-awq"})
    packing_of(stored, config, ("gemm",), *packings)
    # Only Quark writes pack_method. The others' symmetric files are unsigned, with zero points of 8.
    return parse_awq(stored, config, signed="pack_method" in config and not config.get("zero_point", True))


_STORAGE = STORAGE._replace(codes=STORAGE.codes._replace(rows=8, columns=1), g_idx="")
READER = CheckpointReader(
    ("awq",), ("qweight",), {**SETTINGS, "export": QUARK_EXPORT}, _parse, storage={"int4": _STORAGE}
)
