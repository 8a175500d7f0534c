"""A quantized layer whose headers have been checked, and the loading of it."""

import copy
import re
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any, Generic, NamedTuple, NoReturn, Self, TypeVar, cast

import torch
from torch import Tensor

from fp4tune.checkpoints.checkpoint import FLOATS, cpu_by_default
from fp4tune.checkpoints.parsed import Contents, Parsed, ParsedExpanded, ParsedLayer
from fp4tune.checkpoints.readers import READERS
from fp4tune.checkpoints.tensors import LayerTensors
from fp4tune.formats import get_format
from fp4tune.formats.layout import Layout
from fp4tune.formats.variants import common_variant, in_variant
from fp4tune.formats.weight import QuantizedWeight

# These tensors serve only to quantize activations and the KV cache, which stay in 16 bits here.
CALIBRATION = re.compile(
    r"(input|output|[qkv]|kv|prob)_(scale|global_scale|zero_point)|[kv]_bias|_weight_act_per_tensor_scale"
    r"|(\w+_quantizer\.)?_amax|activation_global_scale_bits"
)
_CHUNK_ELEMENTS = 1 << 24  # converted at a time, which bounds the memory that it takes
Device = torch.device | str | int
Parse = Callable[[LayerTensors], Parsed]
P = TypeVar("P", ParsedLayer, ParsedExpanded)


@contextmanager
def refusing_malformed(stored: LayerTensors) -> Iterator[None]:
    """Turn the error from a setting of the wrong type into a refusal. JSON may hold any type anywhere."""
    try:
        yield
    except (AttributeError, TypeError) as error:
        stored.refuse(f"its quantization_config is malformed ({error})")


def open_layer(stored: LayerTensors, parse: Parse) -> "Layer | Expanded":
    """Check a layer's headers, without reading a tensor."""
    with refusing_malformed(stored):
        parsed = parse(stored)
    layer = Layer(stored, parse, parsed) if isinstance(parsed, ParsedLayer) else Expanded(stored, parse, parsed)
    if "bias" in stored.parts:
        # An expanded stack may be stored transposed, so its bias may be as long as either side.
        stored.require("bias", FLOATS, None if stored.experts and isinstance(layer, Expanded) else layer.shape[-2])
    if extra := sorted(part for part in stored.parts - stored.used if not CALIBRATION.fullmatch(part)):
        stored.refuse(f"it also has {', '.join(extra)}, which would change its result and is not supported")
    return layer


def _chunks(n: int, k: int) -> Iterator[slice]:
    step = 8 * max(1, _CHUNK_ELEMENTS // (8 * k))
    return (slice(first, first + step) for first in range(0, n, step))


class _Stored(Generic[P]):
    """A quantized matrix, or a stack of `experts` of them in one tensor."""

    def __init__(self, stored: LayerTensors, parse: Parse, parsed: P) -> None:
        self._stored, self._parse = stored, parse
        self._parsed: P = parsed
        self.name, self.experts = stored.name, stored.experts
        self.keys = {stored.keys[part] for part in stored.used - {"bias"}}  # the tensors of its weight
        self.bias_key = stored.keys.get("bias")
        self._rows = slice(None)
        self._whole = (parsed.layout.n, parsed.layout.k) if isinstance(parsed, ParsedLayer) else parsed.shape

    @property
    def shape(self) -> tuple[int, ...]:
        """`(n, k)`, or `(experts, n, k)`."""
        n, k = self._whole
        return (*([self.experts] if self.experts else []), len(range(n)[self._rows]), k)

    def refuse(self, reason: str) -> NoReturn:
        self._stored.refuse(reason)

    def _changed(self, **attributes: Any) -> Self:
        other = copy.copy(self)
        vars(other).pop("_summary", None)
        vars(other).update(attributes)
        return other

    def matrices(self) -> list[Self]:
        """Each expert of a stack, or else the layer itself."""
        old = self._stored
        each = (
            LayerTensors(old.checkpoint, old.name, old.keys, old.experts, expert) for expert in range(self.experts or 0)
        )
        return [self._changed(_stored=stored, _parsed=self._parse(stored), experts=None) for stored in each] or [self]

    def rows(self, rows: slice) -> Self:
        """Some rows of each matrix, such as the gate's half of a fused gate and up."""
        chosen = range(self._whole[0])[self._rows][rows]
        if not chosen or chosen.step < 0:
            raise ValueError(f"{rows} must choose at least one row of {self.name}, in rising order")
        return self._changed(_rows=slice(chosen.start, chosen.stop, chosen.step))

    @cpu_by_default()
    def bias(self) -> Tensor | None:
        """`[n]`, or `[experts, n]`."""
        if self.bias_key is None:
            return None
        stored = self._stored
        if self.experts:
            return stored.finite("bias", stored.checkpoint.tensor(self.bias_key)).expand(self.experts, -1)[
                :, self._rows
            ]
        return stored.finite("bias")[self._rows]

    def _values(self) -> Callable[[slice, torch.device], Tensor]:
        raise NotImplementedError

    @cpu_by_default()
    def expand(self, dtype: torch.dtype, device: Device = "cpu") -> Tensor:
        """The values, as a float tensor of `shape`. Little more memory is taken than the result's."""
        floats = torch.empty(self.shape, dtype=dtype, device=device)
        chosen = range(self._whole[0])[self._rows]
        for matrix, out in zip(self.matrices(), floats.view(-1, *self.shape[-2:]), strict=True):
            values = matrix._values()
            for chunk in _chunks(*self._whole):
                first, end = bisect_left(chosen, chunk.start), bisect_left(chosen, chunk.stop)
                if first == end:
                    continue
                rows = values(chunk, floats.device)[chosen[first] - chunk.start :: chosen.step]
                out[first:end] = rows[: end - first]
                if not out[first:end].isfinite().all():
                    self.refuse(f"{min(self.keys)} holds NaN, or values too large for {dtype}")
        return floats


class Expanded(_Stored[ParsedExpanded]):
    """A layer that no kernel takes, such as the FP8 attention of a mixed checkpoint. `expand` gives its values."""

    @property
    def format(self) -> str:
        return self._parsed.format

    @property
    def reason(self) -> str:
        """Why it cannot stay packed."""
        return self._parsed.reason

    def _values(self) -> Callable[[slice, torch.device], Tensor]:
        return self._parsed.read()


class Summary(NamedTuple):
    """What decides whether a matrix can share a launch with another."""

    layout: Layout
    order: bytes | str | None
    global_scale: float


class Layer(_Stored[ParsedLayer]):
    """A 4-bit layer. `layout`, `order` and `global_scale` read its small tensors, and the rest only its headers."""

    @property
    def format(self) -> str:
        return self._parsed.layout.format

    @property
    def compute(self) -> str:
        """The arithmetic that is as precise as its calibration asks. Only a server's default follows it."""
        with refusing_malformed(self._stored):
            return next(each for each in READERS if each.parse is self._parse).compute(self._stored)

    @property
    def doubtful_scales(self) -> Callable[[], Tensor] | None:
        """Reads the stored scales, if only their values can tell that they are not swizzled."""
        return self._parsed.doubtful_scales

    @property
    def planned_layout(self) -> Layout:
        """The layout of one matrix, by the headers alone. It may have zero points that `layout` finds to be all 8."""
        return replace(self._parsed.layout, n=self.shape[-2])

    @cached_property
    @cpu_by_default()
    def _summary(self) -> Summary:
        if self.experts:
            each = [matrix._summary for matrix in self.matrices()]
            return each[0]._replace(layout=common_variant(summary.layout for summary in each)[0])
        found = self._parsed.read()
        order = None if found.permutation is None else found.permutation.numpy().tobytes()
        factor = 1.0 if found.global_scale is None else float(found.global_scale)
        return Summary(replace(found.layout, n=self.shape[-2]), order, factor)

    @property
    def layout(self) -> Layout:
        """The layout of one matrix, as it will be loaded, but for its `scale_range`, which is always narrow here."""
        return self._summary.layout

    @property
    def order(self) -> bytes | None:
        """The bytes of its permutation of the columns, in int64, or None if it has none."""
        return cast("bytes | None", self._summary.order)

    @property
    def global_scale(self) -> float:
        """The factor of the matrix, or of a stack's first expert."""
        return self._summary.global_scale

    @cpu_by_default()
    def load(self, device: Device = "cpu") -> QuantizedWeight:
        """The packed weight or stack."""
        return load_stack(self.matrices(), device) if self.experts else self._pack(self.state(device))

    @cpu_by_default()
    def state(self, device: Device = "cpu") -> dict[str, Any]:
        """One matrix's plain tensors, for `from_state_dict`."""
        found, (n, k) = self._parsed.read(), self._whole
        codes = torch.empty(n, k // 2, dtype=torch.uint8, device=device)
        for chunk in _chunks(n, k):
            codes[chunk] = found.codes(chunk, codes.device)
        return _state(found, codes[self._rows], found.scales(), self._rows)

    def _pack(self, state: dict[str, Any]) -> QuantizedWeight:
        try:
            return QuantizedWeight.from_state_dict(state)
        except ValueError as error:
            self.refuse(str(error))

    def _values(self) -> Callable[[slice, torch.device], Tensor]:
        found = self._parsed.read()
        scales = found.scales()
        return lambda rows, device: self._pack(_state(found, found.codes(rows, device), scales, rows)).dequantize()


def _state(found: Contents, codes: Tensor, scales: Tensor, rows: slice) -> dict[str, Any]:
    required = get_format(found.layout.format).required
    state = {
        "codes": codes,
        "scales": scales[rows],
        "zero_points": None if found.zero_points is None else found.zero_points[rows],
        "global_scale": found.global_scale,
        "permutation": found.permutation,
        "group_size": (found.layout.group_size or -1) if "group_size" in required else None,
    }
    return {name: value for name, value in state.items() if value is not None}


def stack_layouts(roles: Mapping[str, Sequence[Layer]]) -> dict[str, Layout]:
    """The layouts of a layer's gate, up and down, all of which one kernel decodes."""
    return dict(zip(roles, common_variant(map(stack_layout, roles.values())), strict=True))


def stack_layout(experts: Sequence[Layer]) -> Layout:
    """The layout of the stack of these matrices. It has zero points if any of them has."""
    first = replace(experts[0].layout, zero_points=False)
    for layer in experts:
        if (own := replace(layer.layout, zero_points=False)) != first:
            layer.refuse(f"it is {own}, but {experts[0].name} is {first}, so they cannot be one stack of experts")
        if layer.order is not None:
            layer.refuse("it has act-order groups (g_idx), which a stack of experts cannot have")
    return replace(common_variant(layer.layout for layer in experts)[0], experts=len(experts))


@cpu_by_default()
def load_stack(experts: Sequence[Layer], device: Device = "cpu", layout: Layout | None = None) -> QuantizedWeight:
    """Pack matrices into a stack, one at a time, each with its own global scale. `layout` may be a finer variant."""
    layout = layout or stack_layout(experts)
    try:
        return QuantizedWeight._from_experts(
            (in_variant(layer.state(device), layout) for layer in experts), len(experts)
        )
    except ValueError as error:
        if not (named := re.fullmatch(r"expert (\d+): (.*)", str(error))):
            raise
        experts[int(named[1])].refuse(str(error))
