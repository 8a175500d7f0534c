"""One layer's tensors, as a reader sees them."""

import re
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import NoReturn

import torch
from torch import Tensor

from fp4tune.checkpoints.checkpoint import FLOATS, Checkpoint, Header
from fp4tune.checkpoints.settings import Keys, audit

INDICES = ("I32", "I64")
E8M0 = ("U8", "F8_E8M0")
# Gives some rows, starting at a multiple of 8, as uint8 with the first code in the lowest bits.
Codes = Callable[[slice, torch.device], Tensor]
_compiled = cache(re.compile)  # a config may have more patterns than the cache of `re` holds


class LayerTensors:
    """The tensors of one matrix, by the last part of their names. It notes which of them a reader has asked for.

    Of a stack of `experts`, it shows the one numbered `expert`, so that every reader of matrices reads stacks too.
    One that `is_tall` is several matrices, one above the other, which are read at once and have a global scale each.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        name: str,
        keys: Mapping[str, str],
        experts: int | None = None,
        expert: int = 0,
        is_tall: bool = False,
    ) -> None:
        self.checkpoint, self.name, self.keys, self.config = checkpoint, name, keys, checkpoint.quantization
        self.experts, self.expert, self.is_tall = experts, expert, is_tall
        self.parts, self.used = keys.keys(), set[str]()

    def refuse(self, reason: str) -> NoReturn:
        raise ValueError(f"cannot read {self.name or 'the layer'} of {self.checkpoint.name}: {reason}")

    def audit(self, settings: object, keys: Keys, where: str) -> None:
        """Refuse the settings that change the result, and the unknown ones that the caller has not accepted."""
        unknown = []
        for found in audit(settings, keys):
            if found.refusal:
                self.refuse(f"{found.key} in its {where} {found.refusal}")
            if found.is_named_by(self.checkpoint.ignored_settings):
                self.checkpoint.ignored[found.key] = found.value
            elif found.key not in unknown:
                unknown.append(found.key)
        if unknown:
            self.refuse(
                f"fp4tune does not know {', '.join(unknown)} in its {where}, which may change the result. "
                f"If you know that it does not, pass ignore_settings={unknown}"
            )

    def matches(self, pattern: str, *, anywhere: bool = False) -> bool:
        """Whether a config's regular expression matches the start of the layer's name, or any part of it."""
        try:
            compiled = _compiled(pattern)
        except re.error as error:
            self.refuse(f"its config has the bad pattern {pattern!r}: {error}")
        return bool(compiled.search(self.name) if anywhere else compiled.match(self.name))

    def _is_stacked(self, part: str) -> bool:
        """False for a tensor that all experts share, such as a single global scale."""
        shape = self.checkpoint.headers[self.keys[part]].shape
        return shape[:1] == (self.experts,) and (part != "weight_shape" or len(shape) > 1)

    def header(self, part: str) -> Header:
        if part not in self.parts:
            self.refuse(f"its {part} is missing or empty")
        header = self.checkpoint.headers[self.keys[part]]
        if self._is_stacked(part):
            return Header(header.dtype, header.shape[1:])
        if self.experts and len(header.shape) > 1 and max(header.shape) > 1:
            self.refuse(f"the shapes disagree: {part} is {list(header.shape)}, but there are {self.experts} experts")
        return header

    def dtype(self, part: str) -> str | None:
        return self.header(part).dtype if part in self.parts else None

    def require(self, part: str, dtypes: Iterable[str], *sizes: int | None) -> tuple[int, ...]:
        """The shape of a tensor that must be there, with these sizes. None allows any."""
        dtype, shape = self.header(part)
        if dtype not in dtypes:
            self.refuse(f"{part} is {dtype}, not {' or '.join(dtypes)}")
        if len(shape) != len(sizes) or any(a not in (None, b) for a, b in zip(sizes, shape, strict=True)):
            wanted = ", ".join("any" if size is None else str(size) for size in sizes)
            each = f" for each of {self.experts} experts" if self.experts else ""
            self.refuse(f"the shapes disagree: {part} is {list(shape)}, not [{wanted}]{each}")
        self.used.add(part)
        return shape

    def tensor(self, part: str) -> Tensor:
        tensor = self.checkpoint.tensor(self.keys[part])
        return tensor[self.expert] if self._is_stacked(part) else tensor

    def finite(self, part: str, values: Tensor | None = None) -> Tensor:
        """A tensor of scales or biases, or the `values` made from it, with no NaN or infinity. uint8 is E8M0."""
        values = self.tensor(part) if values is None else values
        if values.dtype == torch.float8_e4m3fn:
            damaged = (values.view(torch.uint8) & 0x7F).max() == 0x7F
        elif values.element_size() == 1:
            damaged = values.view(torch.uint8).max() == 0xFF
        else:
            damaged = ~values.isfinite().all()
        if damaged:
            self.refuse(f"{self.keys[part]} holds NaN or infinity, so the file is damaged")
        return values

    def global_scale(self, part: str, *, divides: bool = False) -> Callable[[], Tensor]:
        """Require a tensor of one number. The result reads it, as a 0-d float32 factor."""
        self.require(part, FLOATS, *[None if self.is_tall else 1] * len(self.header(part).shape))

        def read() -> Tensor:
            values = self.tensor(part).to("cpu", torch.float32, copy=True)
            factors = 1 / values if divides else values
            if len(bad := values[~((factors > 0) & factors.isfinite())]):
                self.refuse(f"{self.keys[part]} is {float(bad[0])}, not a positive, finite number")
            return factors if self.is_tall else factors.reshape(())

        return read

    def rows_of(self, part: str) -> Codes:
        """A reader of rows, for a tensor whose bytes are in the plain order already."""
        return lambda rows, device: as_bytes(self.tensor(part)[rows].to(device))


def as_bytes(rows: Tensor) -> Tensor:
    """uint8 `[rows, bytes]`, whatever the strides."""
    return rows.flatten().contiguous().view(torch.uint8).view(len(rows), -1)
