"""Fitting a family's test calls to a user's kernel: values that it accepts, in the layouts that it takes."""

import math

import torch
from torch import Tensor

from fp4tune.codegen.operands import Arguments
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.registry import get_family
from fp4tune.families.packed import layout_of
from fp4tune.formats import packing
from fp4tune.formats.swizzle import swizzle_scales
from fp4tune.formats.weight import QuantizedWeight
from fp4tune.user_kernels.contract import SWIZZLED, Contract, swizzled_scales

_LARGEST_SCALE = 448


def _named(problem: Problem, call: Arguments) -> dict[str, Tensor | None]:
    inputs = get_family(problem.family).signature(problem).inputs
    return {operand.name: tensor for operand, tensor in zip(inputs, call.inputs, strict=True)}


def accepted(problem: Problem, contract: Contract, call: Arguments) -> Arguments:
    """A call of the family that is like this one, and within the limits that the kernel declares."""
    tensors, device = _named(problem, call), call.inputs[0].device
    factors, lost = dict(zip(contract.signature.factors, call.factors, strict=True)), {}
    for name in factors:  # a factor goes whichever way the kernel takes it
        twin = f"{name}_device"
        if {name, twin}.isdisjoint(contract.absent):
            continue
        if (on_device := tensors.get(twin)) is not None:
            factors[name] *= float(on_device)
        if name in contract.absent and twin in tensors and twin not in contract.absent:
            tensors[twin], factors[name] = torch.tensor(factors[name], dtype=torch.float32, device=device), 1.0
        elif name in contract.absent:
            lost[name], factors[name] = factors[name], 1.0
    tensors |= {name: None for name in contract.absent if name in tensors}
    if lost and swizzled_scales(problem):  # the scales take the place of an NVFP4 alpha, and keep the result finite
        shared = math.prod(map(abs, lost.values())) ** (0.5 / len(lost))
        tensors["sfa"] = _times(tensors["sfa"], shared)
        for name in factors:
            scales = name.replace("alpha", "sfb")
            tensors[scales] = _times(tensors[scales], lost.get(name, 1) / shared)
    if contract.unsigned and "weight" in tensors:
        state = _plain_weight(problem, tensors["weight"])
        state["scales"] = _magnitudes(state["scales"])
        tensors["weight"] = QuantizedWeight._from_state(state, problem.option("weights"))._data
    else:
        tensors |= {name: _magnitudes(tensors[name]) for name in contract.unsigned}
    return call._replace(inputs=tuple(tensors.values()), factors=tuple(factors.values()))


def operands(problem: Problem, contract: Contract, call: Arguments) -> dict[str, Tensor | None]:
    """By name, all that the kernel may be passed on an accepted call, but for the inputs that it packs itself."""
    tensors = _named(problem, call)
    if get_family(problem.family).packed_weights:
        tensors |= _plain_weight(problem, tensors.pop("weight"))
    for name in (each.name for each in (*contract.signature.inputs, *contract.sources)):
        if name.endswith(SWIZZLED) and (plain := tensors.get(name.removesuffix(SWIZZLED))) is not None:
            tensors[name] = swizzle_scales(plain.movedim(2, 0))
    return tensors


def _plain_weight(problem: Problem, data: Tensor | None) -> dict[str, Tensor]:
    assert data is not None
    return packing.unpack(data, layout_of(problem), slice(0, problem["n"]))


def _times(scales: Tensor | None, factor: float) -> Tensor:
    assert scales is not None
    return (scales.float() * factor).clamp(-_LARGEST_SCALE, _LARGEST_SCALE).to(scales.dtype)


def _magnitudes(scales: Tensor | None) -> Tensor:
    assert scales is not None
    return scales.float().abs().to(scales.dtype)
