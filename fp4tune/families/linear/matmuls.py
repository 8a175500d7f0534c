"""The plain matrix product of `linear` and `swiglu`, for `fp4tune bench`."""

from collections.abc import Sequence

from torch import Tensor

from fp4tune.codegen.rivals import Matmul, joined_rows
from fp4tune.formats.layout import Layout
from fp4tune.formats.state import BY_ROW
from fp4tune.formats.weight import QuantizedWeight


def matmul(x: Tensor, matrices: Sequence[Tensor], layout: Layout) -> Matmul:
    """Packed matrices as one. It has the first one's global scale, if the format has that."""
    states = [QuantizedWeight(data, layout).state_dict() for data in matrices]
    state = states[0] | {name: joined_rows([each[name] for each in states]) for name in BY_ROW if name in states[0]}
    values = QuantizedWeight._from_state(state, layout.format).dequantize()
    return Matmul(x, values, layout.format, layout.group_size, state)
