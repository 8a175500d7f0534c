"""What the kernels on FP8 tensor cores share: their knobs, their pass over the activations, and their reference."""

from __future__ import annotations

from collections.abc import Callable

from fp4tune import accuracy
from fp4tune.accuracy import Expected
from fp4tune.codegen.kernel import Config, Knob, Launch
from fp4tune.families import wgmma
from fp4tune.formats.layout import K_TILE, Layout
from fp4tune.formats.rounding import E4M3_LARGEST, round_to_e4m3
from fp4tune.integers import ceil_div, round_up
from fp4tune.lazy_torch import Tensor, torch

TOKENS = Knob("tokens", (64, 128, 192, 256), "tokens in a tile")
PIPELINE = (
    Knob("stages", (3, 4, 5, 6), wgmma.STAGES.doc),
    Knob("weight_stages", (2, 3, 4), wgmma.WEIGHT_STAGES.doc),
    Knob("unroll", (2, 4), "k-tiles of 128 in a chunk of weights"),
)
# What the tensor cores may cut off, over a dot product's size plus the root of its terms' squares.
TRUNCATION = 2.0**-7


def illegal(config: Config) -> str | None:
    if config["groups"] == 3 and config["tokens"] > 128:
        return "the accumulators would not fit in registers"
    return None


def shared_bytes(config: Config, layout: Layout, *, gated: bool) -> int:
    chunk_bytes = 2 * wgmma.packed_chunk_bytes(config, layout.scale_tile_bytes)
    tables_and_scales = 2056 + 4 * config["tokens"] * config["groups"]
    return wgmma.shared_bytes(config, chunk_bytes, gated=gated, span=1, more=tables_and_scales)


def matrix_bytes(rows: int, k: int) -> int:
    """The size of `Fp8Matrix`."""
    return (round_up(k, K_TILE) + 4) * rows


def quantize_launch(function: str, tokens: int, k: int, *, overlap: bool = True) -> Launch:
    """A block of `TokenQuantizer` for each token."""
    return Launch(function, (tokens, 1, 1), min(1024, round_up(4 * ceil_div(k, K_TILE), 32)), overlap=overlap)


def round_tokens(x: Tensor) -> Tensor:
    """Each token's activations as the pass rounds them, in float64."""
    x = x.float()
    largest = x.abs().amax(-1, keepdim=True).clamp(min=2.0**-118)
    factor = torch.full_like(largest, E4M3_LARGEST) / largest
    return round_to_e4m3(x * factor) * (largest.double() / E4M3_LARGEST)


def product(x: Tensor, rows: int, weights: Callable[[slice], Tensor]) -> Expected:
    """As `accuracy.product`, for an x that is still to be rounded.

    The slack holds for terms whose truncations are independent, as those of random operands are.
    """
    expected = accuracy.product(round_tokens(x), rows, weights, TRUNCATION, power=2)
    return Expected(expected.exact, expected.slack + TRUNCATION * expected.exact.abs())
