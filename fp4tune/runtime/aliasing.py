"""Whether strided tensors share memory. The answers are exact, so interleaved views of one buffer are told apart."""

from types import SimpleNamespace
from typing import Any, NamedTuple, Self

import numpy as np
from torch import Tensor


class Footprint(NamedTuple):
    """The bytes that a tensor covers, counted from its first."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    element_bytes: int
    span: int  # from the first byte to just past the last; 0 for an empty tensor

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        size = tensor.element_size()
        shape, strides = tuple(tensor.shape), tuple(size * stride for stride in tensor.stride())
        span = size + sum((count - 1) * stride for count, stride in zip(shape, strides, strict=True))
        return cls(shape, strides, size, span if all(shape) else 0)

    def aliases(self, address: int, other: Self, other_address: int) -> bool:
        if not -other.span < other_address - address < self.span or not self.span or not other.span:
            return False
        return np.shares_memory(self._array(address), other._array(other_address))

    def aliases_itself(self) -> bool:
        """Whether two elements share a byte.

        Only the difference of their indices matters. So for each axis in turn, it is enough to compare the elements
        at index 0 with those at later indices, while all earlier axes are held at 0.
        """
        if not self.span:
            return False
        array = self._array(1 << 12)
        for _ in self.shape:
            if np.shares_memory(array[:1], array[1:]):
                return True
            array = array[0, ...]
        return False

    def _array(self, address: int) -> Any:
        """An array for numpy's `shares_memory`. Nothing may read it: the address is not one of the host's."""
        layout = {"shape": self.shape, "strides": self.strides, "typestr": f"|V{self.element_bytes}"}
        return np.asarray(SimpleNamespace(__array_interface__={"version": 3, "data": (address, True), **layout}))
