"""What the formats share in rounding float tensors to 4 bits."""

from collections.abc import Callable

from fp4tune.formats.format import State
from fp4tune.formats.nibbles import E2M1, pack_nibbles
from fp4tune.lazy_torch import Tensor, torch

E4M3_LARGEST = 448
_CHUNK_ELEMENTS = 1 << 23  # rounded at a time, which bounds the memory that it takes


def largest_magnitude(tensor: Tensor) -> float:
    low, high = (abs(float(each.float())) for each in tensor.aminmax())
    if not low + high < float("inf"):
        raise ValueError("the tensor holds NaN or infinity, which 4 bits cannot")
    return max(low, high)


def by_chunks(round_rows: Callable[[Tensor], State], tensor: Tensor) -> State:
    """Join what `round_rows` makes of a `[..., k]` tensor, which it is given a few float32 rows at a time."""
    rows = tensor.reshape(-1, tensor.shape[-1])
    step = max(1, _CHUNK_ELEMENTS // rows.shape[1])
    state: State = {}
    for first in range(0, len(rows), step):
        for name, part in round_rows(rows[first : first + step].float()).items():
            if not first:
                state[name] = part.new_empty(len(rows), part.shape[1])
            state[name][first : first + step] = part
    return {name: whole.view(*tensor.shape[:-1], -1) for name, whole in state.items()}


def round_to_e2m1(blocks: Tensor, scales: Tensor) -> Tensor:
    """Codes `[rows, k / 2]` of `[rows, groups, block]` over float32 scales `[rows, groups]`. Values over 6 saturate."""
    magnitudes = blocks.abs() / scales.unsqueeze(-1)
    codes = (blocks < 0).to(torch.uint8) << 3
    for code in range(1, 8):
        midpoint = (E2M1[code - 1] + E2M1[code]) / 2
        codes += magnitudes > midpoint if code % 2 else magnitudes >= midpoint  # ties go to the even code
    return pack_nibbles(codes.flatten(1))


def round_to_e4m3(values: Tensor) -> Tensor:
    """The nearest E4M3 numbers, in float64. As in the hardware's conversion, those beyond its range saturate."""
    return values.clamp(-E4M3_LARGEST, E4M3_LARGEST).to(torch.float8_e4m3fn).double()
