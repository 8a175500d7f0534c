"""Which of a model's layers a 4-bit `Linear` can replace, and how, judged from the model's code."""

import copy
import dis
import inspect
from collections.abc import Callable
from functools import cache
from types import CodeType, FunctionType

import torch
from torch import Tensor, nn

from fp4tune.formats.weight import QuantizedWeight
from fp4tune.integrations.torch.modules import Linear, product

# Methods that build or edit a model and never run in a forward pass, by words in their names.
_NOT_FORWARD = {"init", "reset", "tie", "resize", "prune", "load"}
_SHARED_WITH_TENSORS = ("device", "shape")  # attributes that a QuantizedWeight has too


def is_conv1d(module: nn.Module) -> bool:
    """Whether it is GPT-2's `Conv1D`: a linear layer whose weight is `[k, n]`."""
    return type(module).__name__ == "Conv1D" and type(module).__module__.startswith("transformers.")


def is_linear(module: nn.Module) -> bool:
    """Whether calling it is a product with its weight, plus its bias, and no more. Some subclasses route or clamp."""
    if type(module) is nn.Linear or is_conv1d(module):
        return True
    if not isinstance(module, nn.Linear) or not set(module.state_dict()) <= {"weight", "bias"}:
        return False
    # Small whole numbers, whose products bfloat16 holds exactly, are tried on a copy.
    weight = torch.arange(-6, 6, dtype=torch.bfloat16, device="cpu").view(3, 4)
    x, bias = weight[None, :2].flip(-1), None if module.bias is None else weight[:, 0]
    probe = copy.copy(module)
    vars(probe).update(weight=weight, bias=bias)
    try:
        y = type(module).forward(probe, x)
        return y.dtype == x.dtype and torch.equal(y, nn.functional.linear(x, weight, bias))
    except Exception:  # a plain product would have taken these
        return False


def matrix_of(module: nn.Module) -> Tensor:
    """The `[n, k]` weight of a module for which `is_linear` holds."""
    weight: Tensor = module.weight  # type: ignore[assignment]
    return weight.T if is_conv1d(module) else weight


def packed_linear(model: nn.Module, name: str, weight: QuantizedWeight) -> Linear:
    """The module to put in the place of one of a model's linear layers."""
    old = model.get_submodule(name)
    bias: Tensor | None = old.bias  # type: ignore[assignment]
    if is_weight_read(model, name) and not is_conv1d(old):
        return ReadableLinear(weight, bias, matrix_of(old).dtype)
    layer = Linear(weight, bias)
    if is_conv1d(old):
        vars(layer)["_was_conv1d"] = True  # compressed-tensors has no layout for such a layer
    return layer


class ReadableLinear(Linear):
    """A `Linear` in a model whose code may read `.weight`. That is a float tensor, made when it is first read."""

    packed_weight: QuantizedWeight
    _dense: Tensor | None

    def __init__(self, weight: QuantizedWeight, bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__(weight, bias)
        self._dtype = dtype

    @property  # type: ignore[override]
    def weight(self) -> Tensor:
        if self._dense is None:
            self._dense = self.packed_weight.dequantize().to(self._dtype)
        return self._dense

    @weight.setter
    def weight(self, weight: QuantizedWeight) -> None:
        self.packed_weight, self._dense = weight, None

    def forward(self, x: Tensor) -> Tensor:
        return product(x, self.packed_weight, self.bias)

    def extra_repr(self) -> str:
        return f"{self.packed_weight!r}, bias={self.bias is not None}"

    def _weight(self, name: str) -> QuantizedWeight:
        return self.packed_weight

    def _move(self, convert: Callable[[Tensor], Tensor]) -> None:
        self._dtype = convert(torch.empty(0, dtype=self._dtype, device=self.packed_weight.device)).dtype
        super()._move(convert)


def is_weight_read(model: nn.Module, name: str) -> bool:
    """Whether the code of any module above a layer may use the layer's `.weight` as a tensor, as Mamba's does."""
    parts = name.split(".")
    child = next((part for part in reversed(parts) if not part.isdigit()), "")  # for a list, the list's name
    owners = (model.get_submodule(".".join(parts[:depth])) for depth in range(len(parts)))
    return any(child in _weights_read_by(kind) for owner in owners for kind in type(owner).__mro__)


@cache
def _weights_read_by(kind: type) -> frozenset[str]:
    """The attributes whose `.weight` a class's methods may read. Bytecode is used because source may be absent."""
    if kind is nn.Module or not issubclass(kind, nn.Module) or kind.__module__ == "transformers.modeling_utils":
        return frozenset()
    read: set[str] = set()
    for name, member in vars(kind).items():
        method = inspect.unwrap(member) if isinstance(member, FunctionType) else None
        if isinstance(method, FunctionType) and not _NOT_FORWARD & set(name.split("_")):
            read |= _weights_read_in(method)
    return frozenset(read)


def _weights_read_in(method: FunctionType) -> set[str]:
    helpers = (method.__globals__.get(name) for name in method.__code__.co_names)
    functions = [method, *(each for each in helpers if getattr(each, "__module__", None) == method.__module__)]
    codes = [code for each in functions if isinstance(each, FunctionType) for code in _nested(inspect.unwrap(each))]
    read = set()
    for code in codes:
        if {"isinstance", "Tensor"} <= set(code.co_names):
            continue  # it asks whether the weight is a tensor, as T5 does
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for before, step, after in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname != "LOAD_ATTR" or step.argval != "weight" or after.argval in _SHARED_WITH_TENSORS:
                continue
            if before.opname == "LOAD_ATTR":
                read.add(before.argval)
            elif before.argval != "self":  # through a variable or an index, so it may be any layer that is named
                read |= {name for each in _nested(method) for name in each.co_names}
    return read


def _nested(function: FunctionType | CodeType) -> list[CodeType]:
    """The code of a function, and of the comprehensions and functions inside it."""
    code = function if isinstance(function, CodeType) else function.__code__
    return [code, *(inner for each in code.co_consts if isinstance(each, CodeType) for inner in _nested(each))]
