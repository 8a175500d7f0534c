"""From a call's tensors to a launch. After the first call of its kind, that takes two lookups and no lock."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import (
    DisableTorchFunction,
    _increment_version,
    _is_torch_function_mode_enabled,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad

from fp4tune.checks import require_count
from fp4tune.codegen.family import Family
from fp4tune.codegen.operands import Arguments, Binding, Operand, Signature
from fp4tune.families import get_family
from fp4tune.runtime import choice, serving
from fp4tune.runtime.aliasing import Footprint
from fp4tune.runtime.gradients import differentiable
from fp4tune.runtime.plan import KernelPlan, Plan, require_aligned
from fp4tune.runtime.serving import Serving


@dataclass(eq=False, slots=True)
class _Call:
    """What is worked out once for tensors of certain shapes, strides, dtypes and devices."""

    plan: Plan
    integers: tuple[int, ...]
    allocate: Callable[[], Tensor]
    requires_grad: bool  # of any tensor
    operands: tuple[Operand, ...] = ()  # the signature's inputs; none if the result is empty
    output: tuple[Operand, ...] = ()  # the signature's, if the caller gives `out`
    footprints: tuple[Footprint | None, ...] = ()  # of the inputs and `out`; None for those that are absent
    serving: Serving | None = None  # None on the CPU
    launch: Callable[..., None] | None = None  # of a generated kernel, which takes addresses in the place of tensors


_Present = Callable[[tuple[Any, ...]], Sequence[Tensor]]  # picks the operands that are not None
_MOST_CALLS = 1 << 14  # kinds of call to remember; each token count of a layer is one
_MOST_GUARDS = 8  # to try for one quick key
_calls: dict[tuple[Any, ...], _Call] = {}
# The quick key leaves out most of what tells calls apart, so each call comes with a guard that checks the rest.
_guarded: dict[tuple[Any, ...], tuple[tuple[_Present, Callable[..., bool], _Call], ...]] = {}
_data_ptr = Tensor.data_ptr
_PYTHON = torch.DispatchKey.Python


def dispatch(
    family: str,
    inputs: tuple[Any, ...],
    out: Tensor | None,
    factors: tuple[float, ...] = (),
    layout: Any = None,
    in_operator: bool = False,
) -> Tensor:
    """Run a family's operation. An input that is absent is None. `in_operator` says that torch is the caller."""
    # Dispatch modes and forward-mode differentiation see only operators, and the guards below notice neither.
    if (_len_torch_dispatch_stack() or forward_ad._current_level >= 0) and not in_operator:
        return traced(family, inputs, out, factors, layout)
    if _is_torch_function_mode_enabled():  # as under `with torch.device(...)`: each tensor method would run Python
        with DisableTorchFunction():
            return dispatch(family, inputs, out, factors, layout, in_operator)
    operands = inputs + (out,)  # noqa: RUF005 (unpacking is slower)
    # A layout tells the size of the weights. Without one, the second input's size does.
    weights = inputs[len(inputs) > 1].numel() if layout is None else layout
    key = (family, weights, inputs[0].numel(), len(factors), *map(type, operands))
    for present, fits, call in _guarded.get(key, ()):  # noqa: B007
        if fits(*(tensors := present(operands))):
            break
    else:
        tensors = [t for t in operands if t is not None]
        if not in_operator and _is_recorded(tensors):
            return traced(family, inputs, out, factors, layout)
        if any(t.is_neg() for t in tensors):  # a kernel reads memory, and would miss a view's pending negation
            resolved = tuple(t if t is None else t.resolve_neg() for t in inputs)
            result = dispatch(
                family, resolved, None if out is None else out.resolve_neg(), factors, layout, in_operator
            )
            return result if out is None else out.copy_(result)
        call = _look_up(key, family, Arguments(inputs, factors, layout), out)
    pointers = _checked_addresses(call, *map(_data_ptr, tensors))
    if call.requires_grad and is_grad_enabled():
        return _with_gradient(family, inputs, out, factors, layout)
    if pointers is None:
        return dispatch(family, _aligned(call.operands, inputs), out, factors, layout, in_operator)
    if out is None:
        result = call.allocate()
        pointers += (_data_ptr(result),)
    else:
        result = out
        _increment_version((out,))  # autograd and the fused q/k/v layer must learn that it has been written
    try:
        if call.launch is None:
            call.plan(inputs, result, call.integers, factors)
        else:
            call.launch(pointers, call.integers, factors)
    except Exception as error:
        if call.serving is None or not serving.retire(call.serving, error):
            raise
        return dispatch(family, inputs, out, factors, layout, in_operator)
    return result


def traced(
    family: str,
    inputs: tuple[Tensor | None, ...],
    out: Tensor | None,
    factors: tuple[float, ...] = (),
    layout: str | None = None,
) -> Tensor:
    """`dispatch` as a torch operator, which torch.compile and torch.export can record. Eager calls skip that cost."""
    result: Tensor = torch.ops.fp4tune.run(family, list(inputs), list(factors), layout)
    if out is None:
        return result
    if (out.shape, out.dtype, out.device) != (result.shape, result.dtype, result.device):
        raise ValueError("out must have the shape, dtype and device of the result")
    return out.copy_(result)


def _is_recorded(tensors: Sequence[Tensor]) -> bool:
    """Whether a transform, a tracer or a tensor subclass is watching torch's operators, and would miss a launch."""
    if torch._C._are_functorch_transforms_active() or torch.jit.is_tracing():
        return True
    return any(isinstance(t, Tensor) and torch._C._dispatch_keys(t).has(_PYTHON) for t in tensors)


def _with_gradient(
    family: str, inputs: tuple[Any, ...], out: Tensor | None, factors: tuple[float, ...], layout: Any
) -> Tensor:
    result = differentiable(
        lambda given: dispatch(family, given, None, factors, layout, True), family, inputs, factors, layout
    )
    return result if out is None else out.copy_(result)


@lru_cache(1 << 14)
def _checked_addresses(call: _Call, *addresses: int) -> tuple[int, ...] | None:
    """The addresses of a call's tensors, with 0 for each absent input, or None if an input must be copied first.

    torch's allocator repeats its addresses, so most calls find theirs here and check nothing.
    """
    if not call.operands:
        return ()
    (*footprints, out), given = call.footprints, iter(addresses)
    pointers = [0 if footprint is None else next(given) for footprint in footprints]
    misaligned = False
    for operand, footprint, pointer in zip(call.operands, footprints, pointers, strict=True):
        if footprint and footprint.span and not pointer:
            raise ValueError(f"{_name(operand)} has no memory: its storage has been freed")
        if out and footprint and out.aliases(addresses[-1], footprint, pointer):
            raise ValueError(f"out shares memory with {_name(operand)}, which is read while out is written")
        if pointer % operand.alignment and call.launch:
            if not operand.copied:
                require_aligned([operand], [pointer])
            misaligned = True
    if call.launch and call.output:
        require_aligned(call.output, addresses[-1:])
    return None if misaligned else (*pointers, *given)


def _aligned(operands: tuple[Operand, ...], inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    pairs = zip(operands, inputs, strict=True)
    return tuple(t.clone() if t is not None and t.data_ptr() % operand.alignment else t for operand, t in pairs)


def _look_up(quick_key: tuple[Any, ...], family: str, arguments: Arguments, out: Tensor | None) -> _Call:
    if len(_calls) >= _MOST_CALLS:
        _forget()
    calls, guarded = _calls, _guarded  # if choices change meanwhile, the results go to the old tables
    operands: tuple[Any, ...] = (*arguments.inputs, out)
    described = (None if t is None else (t.shape, t.stride(), t.dtype, t.device, t.requires_grad) for t in operands)
    key = (family, arguments.layout, len(arguments.factors), *described)
    if key not in calls:
        call = _prepare(get_family(family), arguments, out)
        if call.serving and call.serving.awaits_check:
            return call
        calls[key] = call
    indices = [index for index, t in enumerate(operands) if t is not None]
    if fits := _guard([operands[index] for index in indices]):
        present: _Present = itemgetter(*indices) if len(indices) > 1 else itemgetter(slice(1))
        guarded[quick_key] = ((present, fits, calls[key]), *guarded.get(quick_key, ()))[:_MOST_GUARDS]
    return calls[key]


def _guard(tensors: list[Tensor]) -> Callable[..., bool] | None:
    """torch.compile's check of sizes, strides, dtypes, devices and requires_grad, ten times as quick as one in Python.

    It also checks the thread's dispatch keys, so inference mode and autocast each need a guard of their own. It is
    private to torch, and rejects a tensor that is passed twice. Without a guard, the full key decides.
    """
    if len(set(map(id, tensors))) < len(tensors):
        return None
    try:
        sizes, strides = [list(t.shape) for t in tensors], [list(t.stride()) for t in tensors]
        guards: Any = torch._C._dynamo.guards.TensorGuards
        return guards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
    except (AttributeError, TypeError):
        return None


def allocator(binding: Binding, device: torch.device) -> partial[Tensor]:
    return partial(torch.empty_strided, binding.out_shape, binding.out_strides, dtype=binding.out_dtype, device=device)


def _prepare(family: Family, arguments: Arguments, out: Tensor | None) -> _Call:
    binding, device, tensors = family.bind(arguments, out), arguments.inputs[0].device, (*arguments.inputs, out)
    requires_grad = any(t is not None and t.requires_grad for t in tensors)
    call = _Call(_do_nothing, binding.integers, allocator(binding, device), requires_grad)
    if binding.problem is None:
        return call
    signature = family.signature(binding.problem)
    _require_signature(family.name, signature, arguments)
    call.operands, call.output = signature.inputs, () if out is None else (signature.output,)
    _require_one_device(dict(zip((*map(_name, call.operands), "out"), tensors, strict=True)))
    call.footprints = tuple(None if t is None else Footprint.of(t) for t in tensors)
    written = {each.name: t for each, t in zip(call.operands, arguments.inputs, strict=True) if each.written}
    for name, tensor in (written | {"out": out}).items():
        if tensor is not None and Footprint.of(tensor).aliases_itself():
            raise ValueError(f"{name} has strides {tensor.stride()}, so its elements share memory")
    if _runs_kernels(device):
        call.serving = serving.plan_for(binding.problem, device.index)
        call.plan = call.serving.plan
        call.launch = call.plan.launch if isinstance(call.plan, KernelPlan) else None
    else:
        call.plan = partial(_run_reference, family, arguments.layout)
    return call


def _require_signature(family: str, signature: Signature, arguments: Arguments) -> None:
    """What no family's `bind` may let through: a launch would follow a null pointer, or misplace its parameters."""
    require_count(family, "inputs", arguments.inputs, [_name(operand) for operand in signature.inputs])
    require_count(family, "factors", arguments.factors, signature.factors)
    for operand, tensor in zip(signature.inputs, arguments.inputs, strict=True):
        if tensor is None and not operand.optional:
            raise TypeError(f"{_name(operand)} must be a tensor, not None")


def _runs_kernels(device: torch.device) -> bool:
    return device.type == "cuda"


def _name(operand: Operand) -> str:
    """What the public function calls it."""
    return operand.name.removesuffix("_device")


def _require_one_device(tensors: dict[str, Tensor | None]) -> None:
    (first, device), *others = ((name, tensor.device) for name, tensor in tensors.items() if tensor is not None)
    for name, other in others:
        if other != device:
            raise ValueError(f"{name} is on {other}, but {first} is on {device}: move them to one device")
    if device.type not in ("cuda", "cpu"):
        raise ValueError(f"{first} is on {device}, and fp4tune runs only on CUDA devices and the CPU")


def _run_reference(
    family: Family, layout: Hashable, inputs: tuple[Any, ...], out: Tensor, _: object, factors: tuple[float, ...]
) -> None:
    with torch.no_grad():
        out.copy_(family.reference(Arguments(inputs, factors, layout)))


def _do_nothing(*_: object) -> None:
    """The plan of a call whose result is empty."""


def _forget() -> None:
    global _calls, _guarded
    _calls = {}
    _guarded = {}
    _checked_addresses.cache_clear()


choice.on_change(_forget)  # after that of `serving`, so that no call is prepared again from an old plan
