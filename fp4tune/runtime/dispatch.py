"""From a call's tensors to a launch. After the first call of its kind, that is one dictionary lookup."""

import threading
from collections.abc import Callable, Hashable
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp4tune.codegen.family import Family
from fp4tune.codegen.operands import Arguments, Binding
from fp4tune.codegen.problem import Problem
from fp4tune.families import get_family
from fp4tune.runtime import choice
from fp4tune.runtime.devices import local_target
from fp4tune.runtime.plan import Plan, load_plan


class _Call(NamedTuple):
    """What is worked out once for tensors of certain shapes, strides, dtypes and devices."""

    fits: Callable[..., bool]  # whether some tensors are of that kind
    plan: Plan
    integers: tuple[int, ...]
    allocate: Callable[[], Tensor]


_MOST_CALLS = 1 << 14  # kinds of call to remember; each token count of a layer is one
_calls: dict[tuple[Any, ...], _Call] = {}
_latest: dict[tuple[Any, ...], _Call] = {}  # by a key that is quick to make, and so tells less
_plans: dict[tuple[Problem, int], Plan] = {}
_lock = threading.RLock()


def dispatch(
    family: str, inputs: tuple[Any, ...], out: Tensor | None, factors: tuple[float, ...] = (), layout: Hashable = None
) -> Tensor:
    """Run a family's operation. An input that is absent is None."""
    operands = (*inputs, out)
    key = (family, layout, inputs[0].numel(), inputs[len(inputs) > 1].numel(), *map(type, operands))
    call = _latest.get(key)
    if call is None or not call.fits(*[t for t in operands if t is not None]):
        with _lock:
            call = _latest[key] = _look_up(family, Arguments(inputs, factors, layout), out)
    _, plan, integers, allocate = call
    if out is None:
        out = allocate()
    plan(inputs, out, integers, factors)
    return out


def _look_up(family: str, arguments: Arguments, out: Tensor | None) -> _Call:
    described = (None if t is None else (t.shape, t.stride(), t.dtype, t.device) for t in (*arguments.inputs, out))
    key = (family, arguments.layout, *described)
    if len(_calls) >= _MOST_CALLS:
        _calls.clear()
        _latest.clear()
    if key not in _calls:
        _calls[key] = _prepare(get_family(family), arguments, out)
    return _calls[key]


def _guard(tensors: list[Tensor]) -> Callable[..., bool]:
    """torch.compile's check of sizes, strides, dtypes and devices, which is ten times as quick as ours in Python.

    It is private to torch. Where it is missing or says no, the full key decides.
    """
    try:
        sizes, strides = [list(t.shape) for t in tensors], [list(t.stride()) for t in tensors]
        guards: Any = torch._C._dynamo.guards.TensorGuards
        return guards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
    except (AttributeError, TypeError):
        return lambda *_: False


def allocator(binding: Binding, device: torch.device) -> partial[Tensor]:
    return partial(torch.empty_strided, binding.out_shape, binding.out_strides, dtype=binding.out_dtype, device=device)


def _prepare(family: Family, arguments: Arguments, out: Tensor | None) -> _Call:
    binding, device, operands = family.bind(arguments, out), arguments.inputs[0].device, (*arguments.inputs, out)
    plan: Plan = _do_nothing
    if binding.problem is not None:
        names = [operand.name.removesuffix("_device") for operand in family.signature(binding.problem).inputs]
        _require_one_device(dict(zip((*names, "out"), operands, strict=True)))
        if device.type == "cuda":
            plan = _plan_for(binding.problem, device.index)
        else:
            plan = partial(_run_reference, family, arguments.layout)
    return _Call(_guard([t for t in operands if t is not None]), plan, binding.integers, allocator(binding, device))


def _require_one_device(tensors: dict[str, Tensor | None]) -> None:
    (first, device), *others = ((name, tensor.device) for name, tensor in tensors.items() if tensor is not None)
    for name, other in others:
        if other != device:
            raise ValueError(f"{name} is on {other}, but {first} is on {device}: move them to one device")
    if device.type not in ("cuda", "cpu"):
        raise ValueError(f"{first} is on {device}, and fp4tune runs only on CUDA devices and the CPU")


def _plan_for(problem: Problem, device: int) -> Plan:
    if (problem, device) not in _plans:
        config = choice.choose(problem, local_target(device)).config
        _plans[problem, device] = _loaded(problem, tuple(config.items()), device)
    return _plans[problem, device]


@cache
def _loaded(problem: Problem, config: tuple[tuple[str, Any], ...], device: int) -> Plan:
    return load_plan(problem, dict(config), device)


def _run_reference(
    family: Family, layout: Hashable, inputs: tuple[Any, ...], out: Tensor, _: object, factors: tuple[float, ...]
) -> None:
    with torch.no_grad():
        out.copy_(family.reference(Arguments(inputs, factors, layout)))


def _do_nothing(*_: object) -> None:
    """The plan of a call whose result is empty."""


def _forget() -> None:
    with _lock:
        _calls.clear()
        _latest.clear()
        _plans.clear()


choice.on_change(_forget)
