"""From a call's tensors to a launch. After the first call of its kind, that is one dictionary lookup."""

import threading
from collections.abc import Hashable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from fp4tune.codegen.families import get_family
from fp4tune.codegen.family import Family
from fp4tune.codegen.operands import Arguments, Binding
from fp4tune.codegen.problem import Problem
from fp4tune.runtime import choice
from fp4tune.runtime.devices import local_target
from fp4tune.runtime.plan import Plan, load_plan

_MOST_CALLS = 1 << 14  # kinds of call to remember; each token count of a layer is one
_calls: dict[tuple[Any, ...], tuple[Plan, tuple[int, ...], Any]] = {}
_plans: dict[tuple[Problem, int], Plan] = {}
_lock = threading.RLock()


def dispatch(
    family: str, inputs: tuple[Any, ...], out: Tensor | None, factors: tuple[float, ...] = (), layout: Hashable = None
) -> Tensor:
    """Run a family's operation. An input that is absent is None."""
    described = [family, layout]
    for t in (*inputs, out):
        described += (None,) if t is None else (t.shape, t.stride(), t.dtype, t.device)
    key = tuple(described)
    plan, integers, allocate = _calls.get(key) or _prepare(key, family, Arguments(inputs, factors, layout), out)
    if out is None:
        out = allocate()
    plan(inputs, out, integers, factors)
    return out


def allocator(binding: Binding, device: torch.device) -> partial[Tensor]:
    return partial(torch.empty_strided, binding.out_shape, binding.out_strides, dtype=binding.out_dtype, device=device)


def _prepare(
    key: tuple[Any, ...], name: str, arguments: Arguments, out: Tensor | None
) -> tuple[Plan, tuple[int, ...], Any]:
    family = get_family(name)
    binding = family.bind(arguments, out)
    with _lock:
        device = arguments.inputs[0].device
        if binding.problem is None:
            plan: Plan = _do_nothing
        else:
            names = [operand.name.removesuffix("_device") for operand in family.signature(binding.problem).inputs]
            _require_one_device(dict(zip((*names, "out"), (*arguments.inputs, out), strict=True)))
            if device.type == "cuda":
                plan = _plan_for(binding.problem, device.index)
            else:
                plan = partial(_run_reference, family, arguments.layout)
        if len(_calls) >= _MOST_CALLS:
            _calls.clear()
        call = _calls[key] = (plan, binding.integers, allocator(binding, device))
        return call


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
        _plans.clear()


choice.on_change(_forget)
