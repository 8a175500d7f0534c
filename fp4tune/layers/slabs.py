"""Moving a model's packed weights into a few large allocations, so that the KV cache gets all the rest.

torch takes GPU memory in steps of 2 MiB. A checkpoint's tensors mostly fill those exactly, but a packed weight has its
scales behind its codes, and would leave a megabyte or two unused.
"""

from collections.abc import Iterable
from itertools import accumulate

import torch
from torch import nn

from fp4tune.integers import round_up

SLAB_BYTES = 1 << 30  # about; loading needs this much more for a moment, before there is a KV cache
_ALIGNMENT = 512  # bytes, as torch's own allocations have
_STEP = 2 << 20
_MOST_TRIED = 14  # weights, of which any may be left out of a slab


class Slabs:
    def __init__(self) -> None:
        self.size = SLAB_BYTES
        self._layers_to_come = 0
        self._waiting: list[nn.Parameter] = []

    def expect_layer(self) -> None:
        self._layers_to_come += 1

    def add_layer(self, weights: Iterable[nn.Parameter]) -> None:
        """Take an expected layer's packed bytes. They move when a slab is full, or with the last layer."""
        self._waiting += weights
        self._layers_to_come -= 1
        sizes = list(map(_size, self._waiting))
        if self._layers_to_come == 0 or sum(sizes) >= self.size:
            staying = _left_out(sizes) if self._layers_to_come else ()
            _move_together([weight for i, weight in enumerate(self._waiting) if i not in staying])
            self._waiting = [self._waiting[i] for i in staying]


def _size(weight: nn.Parameter) -> int:
    return round_up(weight.nbytes, _ALIGNMENT)


def _left_out(sizes: list[int]) -> tuple[int, ...]:
    """The places of the weights that wait for the next slab, so that this one ends just short of a step."""
    total = sum(sizes)
    choices: dict[int, tuple[int, ...]] = {0: ()}  # by the bytes that they leave out
    for place, size in list(enumerate(sizes))[-_MOST_TRIED:]:
        more = {out + size: (*places, place) for out, places in choices.items() if 2 * (out + size) < total}
        choices = more | choices
    return choices[min(choices, key=lambda out: ((out - total) % _STEP, out))]


def _move_together(weights: list[nn.Parameter]) -> None:
    *starts, size = [0, *accumulate(map(_size, weights))]
    slab = torch.empty(size, dtype=torch.uint8, device=weights[0].device).untyped_storage()
    for start, weight in zip(starts, weights, strict=True):
        # With a slice of the storage, and not of a tensor, torch.compile sees no offset and no aliasing.
        moved = weight.new_empty(0).set_(slab[start : start + weight.nbytes])
        weight.data = moved.view(weight.shape).copy_(weight.data)
