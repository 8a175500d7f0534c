"""Which of a model's layers a 4-bit `Linear` can replace, and how, judged from the model's code."""

import copy
import dis
import inspect
from collections.abc import Callable
from functools import cache
from types import CodeType, FunctionType
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn.utils.parametrize import is_parametrized

from fp4tune.formats.weight import QuantizedWeight
from fp4tune.integrations.torch.modules import Linear, is_intercepted, product

# Methods that build or edit a model and never run in a forward pass, by words in their names.
_NOT_FORWARD = {"init", "reset", "tie", "resize", "prune", "load"}
_SHARED_WITH_TENSORS = ("device", "shape")  # attributes that a QuantizedWeight has too
_WRITING = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__", "__ipow__"}


def is_conv1d(module: nn.Module) -> bool:
    """Whether it is GPT-2's `Conv1D`: a linear layer whose weight is `[k, n]`."""
    return type(module).__name__ == "Conv1D" and type(module).__module__.startswith("transformers.")


def is_float_linear(module: nn.Module) -> TypeGuard[nn.Linear]:
    return isinstance(module, nn.Linear) and not isinstance(module, Linear)


def is_linear(module: nn.Module) -> bool:
    """Whether calling it is a product with its weight, plus its bias, and no more. Some subclasses route or clamp."""
    if type(module) is nn.Linear or is_conv1d(module):
        return True
    if not is_float_linear(module) or not set(module.state_dict()) <= {"weight", "bias"}:
        return False
    # Small whole numbers, whose products bfloat16 holds exactly, are tried on a copy. So are huge ones in training
    # mode, which show a clamp or a dropout.
    weight = torch.arange(-6, 6, dtype=torch.bfloat16, device="cpu").view(3, 4)
    bias, probe = None if module.bias is None else weight[:, 0], copy.copy(module)

    def is_plain(x: Tensor, training: bool) -> bool:
        vars(probe).update(weight=weight, bias=bias, training=training)
        y = type(module).forward(probe, x)
        return y.dtype == x.dtype and torch.equal(y, nn.functional.linear(x, weight, bias))

    try:
        return is_plain(weight[None, :2].flip(-1), False) and is_plain(weight.repeat(1, 99, 1) * 2**20, True)
    except Exception:  # a plain product would have taken these
        return False


def is_altered(module: nn.Module) -> bool:
    """Whether something was done to this one module that a module in its place would not have."""
    saving = module._state_dict_hooks or module._state_dict_pre_hooks
    loading = module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks
    return bool(saving or loading) or is_intercepted(module) or is_parametrized(module)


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


class _ReadOnly(Tensor):
    """The float copy of a packed weight, or a view of it. A write would not reach the packed one, so it is refused."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        options, name = options or {}, function.__name__
        is_in_place = name.endswith("_") and not name.endswith("__") and name != "requires_grad_"
        written = [options.get("out")]
        sets_data = name == "__set__" and function.__self__.__name__ == "data"
        if is_in_place or sets_data or name in _WRITING or options.get("inplace"):
            first = arguments[0] if arguments else options.get("tensor")  # torch.nn.init passes it by name
            written += first if isinstance(first, list | tuple) else [first]
        if any(isinstance(each, cls) for each in written):
            raise ValueError("a 4-bit weight is packed, and cannot be edited: assign a new one from fp4tune.quantize")
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*arguments, **options)
            memory = {each.untyped_storage().data_ptr() for each in arguments if isinstance(each, cls)}

            def guarded(each: Any) -> Any:
                is_view = type(each) is Tensor and not each.is_sparse and each.untyped_storage().data_ptr() in memory
                return each.as_subclass(cls) if is_view else each

            return tuple(map(guarded, result)) if type(result) is tuple else guarded(result)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()


class ReadableLinear(Linear):
    """A `Linear` in a model whose code may read `.weight`. That is a read-only float copy, made on first use."""

    packed_weight: QuantizedWeight
    _dense: Tensor | None

    def __init__(self, weight: QuantizedWeight, bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__(weight, bias)
        self._dtype = dtype

    @property
    def weight(self) -> Tensor:
        if self._dense is None:
            self._dense = self.packed_weight.dequantize().to(self._dtype)
        return self._dense if is_compiling() else self._dense.as_subclass(_ReadOnly)

    @weight.setter  # type: ignore[override]
    def weight(self, weight: QuantizedWeight) -> None:
        self.packed_weight, self._dense = weight, None

    def forward(self, x: Tensor) -> Tensor:
        return product(x, self.packed_weight, self.bias, self.compute)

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
