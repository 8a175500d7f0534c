"""A kernel that Python calls, for `bench --against`: finding it in its file, its operands, and its check."""

import inspect
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fp4tune.bench.baselines import TOLERANCE
from fp4tune.bench.entries import Located
from fp4tune.bench.queued import Queued, hold_gpu
from fp4tune.codegen.operands import Arguments
from fp4tune.codegen.problem import Problem
from fp4tune.families import STEP, get_family
from fp4tune.families.moe.shapes import layouts_of
from fp4tune.families.nvfp4_operands import Nvfp4Family
from fp4tune.families.packed import layout_of
from fp4tune.formats.swizzle import swizzle_scales
from fp4tune.formats.weight import QuantizedWeight
from fp4tune.runtime.dispatch import allocator
from fp4tune.tuner.measure import timing
from fp4tune.user_kernels.contract import contract_of, plain_signature, swizzled_scales
from fp4tune.user_kernels.fitting import accepted, operands

ENTRY = "custom_kernel"  # of a GPU MODE submission
# What submissions import from the contest's harness, where those files cannot be found.
_HARNESS: dict[str, dict[str, Any]] = {
    "task": {"input_t": tuple, "output_t": Tensor, "TestSpec": dict},
    "utils": {"make_match_reference": lambda *_, **__: None},
}


def load(located: Located, family: str) -> tuple[str, Callable[..., Any]]:
    """Run the file, as an import from its own folder would. Returns the function, with its name."""
    sys.path.insert(0, str(located.path.resolve().parent))
    for name, members in _HARNESS.items():
        if name not in sys.modules and not find_spec(name):
            vars(sys.modules.setdefault(name, ModuleType(name))).update(members)
    module = sys.modules["submission"] = ModuleType("submission")
    module.__file__ = str(located.path)
    exec(compile(located.path.read_bytes(), located.path, "exec"), vars(module))
    names = [located.function] if located.function else [ENTRY, family.replace("-", "_")]
    if not (name := next((each for each in names if callable(getattr(module, each, None))), "")):
        raise RuntimeError(f"it has no function {' or '.join(names)}: name one, as in {located.path.name}:my_kernel")
    return name, getattr(module, name)


class PythonKernel:
    """A function with test data of its own. NVFP4 operands are the contests': no alpha, and no negative scale."""

    def __init__(self, name: str, function: Callable[..., Any], problem: Problem, device: torch.device) -> None:
        self._function, self._problem, self._device = function, problem, device
        self._family, self._is_submission = get_family(problem.family), name == ENTRY
        if problem.family in ("route", "rope"):
            raise RuntimeError(f"{problem.family} has several results, and only a function with one can be checked")
        is_linear = problem.family == "linear" and problem.compute == "exact"
        takes_plain = is_linear or not (self._family.packed_weights or self._family in STEP)  # as a CUDA file does
        signature = plain_signature(problem) if takes_plain else self._family.signature(problem)
        swizzled = list(swizzled_scales(problem).values()) if takes_plain else []
        self._cold = {each.name for each in (*signature.inputs, *swizzled) if each.cold}
        is_nvfp4 = isinstance(self._family, Nvfp4Family)
        offered = [each.name for each in (*signature.inputs, *swizzled) if not (is_nvfp4 and each.optional)]
        offered += ["out", *(() if is_nvfp4 else signature.factors)]
        if self._is_submission and not swizzled:
            raise RuntimeError(f"{problem.family} has no contest, so {ENTRY} has no data: write a plain function")
        self._taken = offered if self._is_submission else _parameters(function, offered)
        self._contract = contract_of(problem, self._taken, (), (), is_nvfp4) if takes_plain else None

    def _calls(self, seed: int) -> list[Arguments]:
        family, problem, generator = self._family, self._problem, torch.Generator(self._device).manual_seed(seed)
        calls = list(family.timed_calls(problem, family.example(problem, generator), generator))
        if self._contract:
            return [accepted(problem, self._contract, call) for call in calls]
        kept = [each.cold or not each.optional or each.name in self._taken for each in family.signature(problem).inputs]
        return [
            call._replace(inputs=tuple(each if keep else None for each, keep in zip(call.inputs, kept, strict=True)))
            for call in calls
        ]

    def _operands(self, call: Arguments, wanted: Sequence[str]) -> dict[str, Any]:
        """By name. A packed weight, other than that of `linear`, is a dict of its plain tensors."""
        signature = self._family.signature(self._problem)
        named: dict[str, Any] = dict(zip(signature.factors, call.factors, strict=True))
        if self._contract:
            named |= operands(self._problem, self._contract, call)
        for operand, tensor in () if self._contract else zip(signature.inputs, call.inputs, strict=True):
            named[operand.name] = tensor
            if self._family.packed_weights and operand.cold and tensor is not None and operand.name in wanted:
                layout = layouts_of(self._problem)[1] if operand.name.endswith("down") else layout_of(self._problem)
                layout = replace(layout, experts=0) if operand.name.startswith("shared") else layout
                named[operand.name] = QuantizedWeight(tensor, layout).state_dict()
        named = _as_in_contests(named) if self._is_submission else named
        return {name: named[name] for name in wanted if name != "out"}

    def _call(self, given: Mapping[str, Any], out: Tensor) -> Any:
        if self._is_submission:
            return self._function((*given.values(), out))
        return self._function(**given, **{"out": out} if "out" in self._taken else {})

    def check(self) -> str:
        """Raises RuntimeError if a result is wrong. Returns a note, if it is less exact than fp4tune's kernels are.

        The second call gets new activations in the same memory, while the GPU is still busy. That catches a result
        that is remembered, and work that does not wait for the work ahead of it.
        """
        first, other = self._calls(0)[0], self._calls(1)[0]
        roles = zip(self._family.signature(self._problem).inputs, first.inputs, other.inputs, strict=True)
        second = first._replace(inputs=tuple(old if operand.cold else new for operand, old, new in roles))
        self._out = allocator(self._family.bind(first, None), self._device)()
        self._given, note = _cloned(self._operands(first, self._taken)), ""
        for call, when in ((first, ""), (second, "on new activations, ")):
            expected = self._family.expected(call)
            fresh = self._operands(call, [name for name in self._taken if name not in self._cold])
            hold_gpu(self._device, 0.05)
            for name, value in fresh.items():
                if isinstance(value, Tensor):
                    _bytes(self._given[name]).copy_(_bytes(value))
            self._out.fill_(float("nan"))
            result = self._call(self._given, self._out)
            result = self._out if result is None else result
            if not isinstance(result, Tensor):
                raise RuntimeError(f"it returned a {type(result).__name__}, and not a tensor")
            result = result.to(self._out.dtype, copy=True)
            if result.squeeze().shape != self._out.squeeze().shape:
                raise RuntimeError(f"its result has shape {list(result.shape)}, not {list(self._out.shape)}")
            if reason := expected.mismatch(result := result.reshape(self._out.shape).to(self._device)):
                if not (error := float((result - expected.exact).norm() / expected.exact.norm())) < TOLERANCE:
                    raise RuntimeError(when + reason)
                outside = reason.partition(" are wrong")[0]
                note = f"off by {error:.1g} of its norm, with {outside} outside fp4tune's bound"
        return note

    def replay(self) -> Queued:
        """After `check`. It cycles through copies of the weights, and through the calls that our kernels do."""
        calls, problem = self._calls(0), self._problem
        warm = [self._operands(call, [name for name in self._taken if name not in self._cold]) for call in calls]
        read, held = self._family.bytes_read(problem, calls), self._family.operand_bytes(problem)
        count = timing.quantized_copies_needed(read, len(calls) * self._family.flops(problem), 2 * held)
        cold = {name: value for name, value in self._given.items() if name in self._cold}
        copies = [cold, *(_cloned(cold) for _ in range(min(count, timing.MOST_COPIES // len(calls)) - 1))]
        given = [self._given | each | copy for each in warm for copy in copies]
        return Queued(lambda index: self._call(given[index], self._out), len(given))


def _parameters(function: Callable[..., Any], offered: list[str]) -> list[str]:
    """The operands that a plain function names."""
    parameters = inspect.signature(function).parameters.values()
    for each in parameters:
        if each.name not in offered and each.default is each.empty and each.kind != each.VAR_KEYWORD:
            raise RuntimeError(f"its parameter {each.name} is no operand: choose from {', '.join(offered)}")
    if any(each.kind == each.VAR_KEYWORD for each in parameters):
        return offered
    return [name for name in offered if name in [each.name for each in parameters]]


def _as_in_contests(named: dict[str, Any]) -> dict[str, Any]:
    """A vector is padded to 128 rows, and swizzled scales are [32, 4, rows / 128, 4, k / 64, l]."""
    found = {}
    for name in (each for each in named if f"sf{each}" in named):
        codes, scales = (_bytes(named[each]).movedim(2, 0) for each in (name, f"sf{name}"))
        if name == "b":
            codes, scales = (torch.nn.functional.pad(each, (0, 0, 0, 127)) for each in (codes, scales))
        tiles = swizzle_scales(scales).view(len(scales), -(-scales.shape[1] // 128), -1, 32, 4, 4)
        found[name] = codes.movedim(0, 2).view(torch.float4_e2m1fn_x2)
        found[f"sf{name}"] = scales.movedim(0, 2).view(torch.float8_e4m3fn)
        found[f"sf{name}_swizzled"] = tiles.permute(3, 4, 1, 5, 2, 0).view(torch.float8_e4m3fn)
    return found


def _bytes(tensor: Tensor) -> Tensor:
    """torch cannot copy every one-byte type."""
    return tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor


def _cloned(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _cloned(each) for name, each in value.items()}
    return _bytes(value).clone().view(value.dtype) if isinstance(value, Tensor) else value


def explained(error: BaseException, path: Path) -> str:
    """An error's first line, after the line of the file from which it came."""
    frames = [each for each in traceback.extract_tb(error.__traceback__) if each.filename == str(path)]
    text = next(iter(str(error).strip().splitlines()), "")
    if not frames:
        return text if type(error) is RuntimeError else f"{type(error).__name__}: {text}"
    return f"{path.name}:{frames[-1].lineno}: {type(error).__name__}: {text}"
