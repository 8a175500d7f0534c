"""An attention's q, k and v as one weight and one launch, behind three modules that keep their names."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling

from fp4tune.formats.state import cut_rows
from fp4tune.formats.weight import QuantizedWeight
from fp4tune.integrations.torch.modules import Linear, autocast_dtype, is_intercepted, product
from fp4tune.integrations.torch.packed import moved, overwritten
from fp4tune.layers.fuse import concatenated


class Projections:
    """The weights of q, k and v as one. While their attention module runs, the first to be called computes all three.

    The others take their columns of that product only if it is what they would compute: in the same thread, from the
    same unchanged tensor, and in the same grad and autocast modes. Each takes them once, as its caller may write them.
    """

    def __init__(self, whole: QuantizedWeight, sizes: Sequence[int], compute: str) -> None:
        self.__setstate__({"weights": [whole], "bounds": (0, *accumulate(sizes)), "compute": compute})

    def __getstate__(self) -> dict[str, Any]:
        return {"weights": self.weights, "bounds": self.bounds, "compute": self.compute}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.weights: list[QuantizedWeight] = state["weights"]  # one, or three if they cannot be concatenated
        self.bounds: tuple[int, ...] = state["bounds"]
        self.compute: str = state.get("compute", "exact")
        self._sizes = [end - start for start, end in pairwise(self.bounds)]
        # What each thread that is inside the attention module keeps: nothing yet, or the tuple that `apply` makes.
        self._kept: dict[int, tuple[Any, ...]] = {}
        self._kept_in_graph: tuple[Any, ...] | None = None  # the same under torch.compile, which cannot tell threads
        self._writes_input: bool | None = None  # whether the attention module does, once it has been seen to run
        self._home: QuantizedWeight | None = None  # the memory of the whole weight, while a load is half done
        self._unloaded: set[int] = set()

    def open(self, *_: object) -> None:
        self._kept_in_graph = ()
        if not is_dynamo_compiling():
            self._kept[get_ident()] = ()

    def close(self, *_: object) -> None:
        self._kept_in_graph = None
        if is_dynamo_compiling():
            return
        kept = self._kept.pop(get_ident(), None)
        if self._writes_input is None and kept and len(kept[-1]) > 1:
            self._writes_input = False

    def apply(self, index: int, x: Tensor, is_hooked: bool) -> Tensor:
        if len(self.weights) > 1:
            return product(x, self.weights[index], None, self.compute)
        if is_dynamo_compiling():
            return self._product_in_graph(index, x)[..., self.bounds[index] : self.bounds[index + 1]]
        kept = self._kept.get(get_ident())
        if kept is not None and is_hooked:  # a hook may write x in ways that the checks below do not see
            self._kept[get_ident()] = ()
        if kept is None or is_hooked:
            return self._parts(x)[index]
        version, modes = None if x.is_inference() else x._version, (torch.is_grad_enabled(), autocast_dtype(x))
        if kept and kept[0] is x:
            _, old_version, old_modes, old_bytes, parts, takers = kept
            if version != old_version or (old_bytes is not None and not torch.equal(_bytes(x), old_bytes)):
                self._writes_input = True
            elif modes == old_modes and index not in takers:
                takers.append(index)
                return parts[index]
        parts, old_bytes = self._parts(x), None
        # An inference tensor has no version, so only its contents can show a write. On a GPU, comparing them waits for
        # the device, so that stops once the attention module has run without writing its input.
        if version is None and (x.is_cpu or self._writes_input is not False) and not is_compiling():
            if x.is_cuda and torch.cuda.is_current_stream_capturing():
                return parts[index]
            old_bytes = _bytes(x).clone()
        self._kept[get_ident()] = (x, version, modes, old_bytes, parts, [index])
        return parts[index]

    def _parts(self, x: Tensor) -> Sequence[Tensor]:
        """q, k and v. This split is quicker than one slice, and is safe because nothing writes the whole product."""
        return product(x, self.weights[0], None, self.compute).unsafe_split_with_sizes(self._sizes, -1)

    def _product_in_graph(self, index: int, x: Tensor) -> Tensor:
        kept = self._kept_in_graph
        if kept is None:
            return product(x, self.weights[0], None, self.compute)
        state = (torch.ops.fp4_tracing.version_as_size(x).shape[1], torch.is_grad_enabled(), autocast_dtype(x))
        if kept and kept[0] is x and kept[1] == state and index not in kept[3]:
            y, takers = kept[2:]
        else:
            y, takers = product(x, self.weights[0], None, self.compute), ()
        self._kept_in_graph = (x, state, y, (*takers, index))
        return y

    def plain(self, index: int) -> dict[str, Tensor]:
        if len(self.weights) > 1:
            return self.weights[index].state_dict()
        rows = cut_rows(self.weights[0].state_dict(), slice(*self.bounds[index : index + 2]))
        return {name: each.clone() for name, each in rows.items()}

    def part(self, index: int) -> QuantizedWeight:
        if len(self.weights) > 1:
            return self.weights[index]
        whole, rows = self.weights[0], slice(*self.bounds[index : index + 2])
        if whole.device.type == "meta":
            return QuantizedWeight._placeholder(replace(whole._layout, n=rows.stop - rows.start))
        return whole._rows(rows)

    def move(self, convert: Callable[[Tensor], Tensor]) -> None:
        self.weights = [moved(weight, convert) for weight in self.weights]
        self._home = self._home and moved(self._home, convert)

    def replace(self, index: int, weight: QuantizedWeight, in_place: bool) -> None:
        """Change the weight of one projection, in the memory that the weights have now if `in_place` and it fits.

        `load_state_dict` brings the three in turn. Until the last has come they may disagree, say in their global
        scale, so they are kept apart, and return to the whole weight's memory once they agree again.
        """
        self._kept = dict.fromkeys(self._kept, ())
        if not in_place:
            self._home = None
        elif len(self.weights) == 1:
            self._home, self._unloaded = self.weights[0], set(range(len(self.bounds) - 1))
        elif self._home is None and (stored := overwritten(self.weights[index], weight, self.compute)) is not weight:
            self.weights[index] = stored
            return
        parts = [weight if each == index else self.part(each) for each in range(len(self.bounds) - 1)]
        whole = concatenated(parts)
        if whole and self._home and self._home._assign(whole, self.compute):
            whole = self._home
        self.weights = [whole] if whole else parts
        self._unloaded.discard(index)
        if whole or not self._unloaded:
            self._home = None


def _bytes(x: Tensor) -> Tensor:
    """Bytes compare equal where NaNs would not."""
    return x.contiguous().view(-1).view(torch.uint8)


class Projection(Linear):
    """A `Linear` whose weight is some rows of `Projections`."""

    def __init__(self, shared: Projections, index: int, layer: Linear) -> None:
        nn.Module.__init__(self)
        self._shared, self._index, self.training = shared, index, layer.training
        self.out_features, self.in_features = layer.out_features, layer.in_features
        self.register_parameter("bias", layer._parameters["bias"])

    @property  # type: ignore[override]
    def weight(self) -> QuantizedWeight:
        """These rows as a weight of their own, which takes a copy."""
        return self._shared.part(self._index)

    @weight.setter
    def weight(self, weight: QuantizedWeight) -> None:
        if weight.shape != (self.out_features, self.in_features):
            raise ValueError(f"the weight must be {self.out_features}x{self.in_features}, not {weight!r}")
        self._store("weight", weight, in_place=False)

    @property
    def compute(self) -> str:
        """The three have one, as they have one launch."""
        return self._shared.compute

    @compute.setter
    def compute(self, compute: str) -> None:
        self._shared.compute = compute

    def forward(self, x: Tensor) -> Tensor:
        y, bias = self._shared.apply(self._index, x, is_intercepted(self)), self.bias
        return (y if bias is None else y + bias.to(y.dtype)).contiguous()

    def extra_repr(self) -> str:
        return f"{self.out_features}x{self.in_features}, {self._shared.weights[0].format}, bias={self.bias is not None}"

    def _present(self) -> list[str]:
        return ["weight"]

    def _move(self, convert: Callable[[Tensor], Tensor]) -> None:
        self._shared.move(convert)

    def _plain(self, name: str = "weight") -> dict[str, Tensor]:
        return self._shared.plain(self._index)

    def _store(self, name: str, weight: QuantizedWeight, in_place: bool) -> None:
        self._shared.replace(self._index, weight, in_place)
