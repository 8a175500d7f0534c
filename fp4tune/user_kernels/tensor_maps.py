"""The TMA descriptors that a user's launches are passed: how one is declared, and what the driver accepts."""

import math
import re
from dataclasses import dataclass
from itertools import accumulate
from operator import mul
from typing import NamedTuple

from fp4tune.codegen import cpp
from fp4tune.user_kernels.expressions import SIZE_OF, Lookup, Stated, stated

# A parameter may be a CUtensorMap, or a struct that starts with one, as CuTe's TMA atoms do. The rest is zeros.
PARAMETER_BYTES = 256
_SWIZZLES = (0, 32, 64, 128)  # in the order of CUtensorMapSwizzle
# CUtensorMapDataType. Any other type is moved as unsigned integers of its size.
_FLOATS = {"half": 6, "__half": 6, "float": 7, "double": 8, "__nv_bfloat16": 9, "nv_bfloat16": 9}
_UNSIGNED = {1: 0, 2: 1, 4: 2, 8: 4}
_AXES = r"(?:\[[^\[\]]+\]\s*)+"
_FORM = "write it as in `a_map = uint8_t a[m][k / 2], box [ROWS][128], swizzle 128`"


@dataclass(frozen=True)
class TensorMap:
    """The arguments of cuTensorMapEncodeTiled, so the innermost axis comes first."""

    operand: str
    data_type: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes, of all axes but the innermost
    box: tuple[int, ...]
    swizzle: int


class DeclaredMap(NamedTuple):
    """Its axes are in the order of TensorMap's."""

    element: Stated
    operand: str
    sizes: tuple[Stated, ...]
    strides: tuple[Stated, ...]  # none if the tensor is dense
    box: tuple[Stated, ...]
    swizzle: Stated

    @property
    def expressions(self) -> tuple[Stated, ...]:
        return self.element, *self.sizes, *self.strides, *self.box, self.swizzle

    def evaluated(self, lookup: Lookup, nbytes: int) -> TensorMap:
        """Raises ValueError for what the driver would refuse, and for a tensor of more than its operand's `nbytes`."""
        element, where = str(self.element.value(lookup)), self.element.where
        if (size := SIZE_OF.get(element, 0)) not in _UNSIGNED:
            raise ValueError(f"{where}: TMA cannot move elements of the type {element}")
        sizes, given, box = (tuple(each.number(lookup, 1) for each in axes) for axes in self[2:5])
        strides, swizzle = given or tuple(accumulate(sizes[:-1], mul, initial=size))[1:], self.swizzle.number(lookup)
        span = size * sizes[0] + sum((count - 1) * stride for count, stride in zip(sizes[1:], strides, strict=True))
        for is_broken, rule in (
            (span > nbytes, f"the tensor spans {span} bytes, and {self.operand} has {nbytes}"),
            (max(sizes) > 1 << 32, "an axis may have 2^32 elements at most"),
            (math.gcd(16, *strides) < 16, "TMA needs strides that are multiples of 16 bytes"),
            (max(box) > 256, "a box may have 256 elements along an axis at most"),
            (size * box[0] % 16, "a row of the box must be a multiple of 16 bytes"),
            (swizzle not in _SWIZZLES, "the swizzle must be 0, 32, 64 or 128"),
            (size * box[0] > swizzle > 0, "a row of the box may have only as many bytes as the swizzle"),
        ):
            if is_broken:
                raise ValueError(f"{where}: {rule}")
        data_type = _FLOATS.get(element, _UNSIGNED[size])
        return TensorMap(self.operand, data_type, sizes, strides, box, _SWIZZLES.index(swizzle))


def read_tensor_map(body: str, place: str) -> tuple[str, DeclaredMap]:
    """The name and the rest of a `tma` declaration."""

    def axes(text: str) -> tuple[Stated, ...]:
        return tuple(stated(each, place) for each in reversed(re.findall(r"\[(.*?)\]", text)))

    first, *rest = cpp.split_list(body.removesuffix(";"), "()[]")
    tensor = re.fullmatch(rf"([A-Za-z_]\w*)\s*=\s*(\w+)\s+(\w+)\s*({_AXES})", first)
    matches = [re.fullmatch(rf"(box|strides)\s*({_AXES})|(swizzle)\b(.+)", each) for each in rest]
    parts = {match[1] or match[3]: match[2] or match[4] for match in matches if match}
    if not tensor or len(parts) != len(rest) or "box" not in parts:
        raise ValueError(f"cannot read the TMA descriptor `{body[:200]}`: {_FORM}")
    sizes, strides, box = axes(tensor[4]), axes(parts.get("strides", "")), axes(parts["box"])
    if len(sizes) > 5 or len(box) != len(sizes) or len(strides) not in (0, len(sizes) - 1):
        raise ValueError("a tensor has up to five axes, its box as many, and all but the last have a stride")
    swizzle = stated(parts.get("swizzle", "0"), place)
    return tensor[1], DeclaredMap(stated(tensor[2], place), tensor[3], sizes, strides, box, swizzle)
