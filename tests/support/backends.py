"""The two places where a kernel test runs: the host emulation, and the real card."""

import pytest
import torch
from emulation import memory_of

from fp4tune.codegen.compile import compile_source
from fp4tune.codegen.render import render
from fp4tune.codegen.target import Target
from fp4tune.families import get_family
from fp4tune.runtime.devices import local_target
from fp4tune.runtime.program import Program

GUARD = 0x7F  # NaN as E4M3, and as f16 when doubled
BAND = 256


def target_for(arch):
    """With so few SMs, small shapes are enough to make persistent blocks loop."""
    return Target("test", arch, 4)


class Guarded:
    """A copy of a tensor, with its strides, in the middle of guard bytes."""

    def __init__(self, tensor, device):
        content = memory_of(tensor)
        self.memory = torch.full((2 * BAND + len(content),), GUARD, dtype=torch.uint8, device=device)
        self.inside = self.memory[BAND:-BAND]
        self.inside.copy_(content)
        self.tensor = self.inside.view(tensor.dtype).as_strided(tensor.shape, tensor.stride())

    def intact(self):
        return bool((self.memory[:BAND] == GUARD).all() and (self.memory[-BAND:] == GUARD).all())


class Backend:
    def result(self, arch, config, arguments, family, out=None):
        """A config's result for arguments on the CPU. It runs twice, and must give the same bits."""
        family = get_family(family)
        binding = family.bind(arguments, out)
        if out is None:
            out = torch.empty_strided(binding.out_shape, binding.out_strides, dtype=binding.out_dtype)
        results = []
        for second in (False, True):
            out.fill_(float("nan"))
            self.run(target_for(arch), config, binding.problem, arguments, out, second)
            results.append(out.clone())
        torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)
        return out

    def check(self, arch, config, arguments, family, out=None):
        result = self.result(arch, config, arguments, family, out)
        assert get_family(family).expected(arguments).mismatch(result) is None
        return result


class Host(Backend):
    def __init__(self, emulator):
        self.emulator = emulator

    def run(self, target, config, problem, arguments, out, second):
        self.emulator.run(target, config, problem, arguments, out, reverse=second)


class Card(Backend):
    """Code for an older architecture runs too, as PTX that the driver compiles."""

    def __init__(self):
        self.programs = {}

    def program(self, target, config, problem):
        family, local = get_family(problem.family), local_target()
        if target.arch != local.arch and (target.arch.endswith("a") or target.capability > local.capability):
            pytest.skip(f"{local.name} cannot run {target.arch} code")
        key = render(problem, target, config).text, target.arch
        if key not in self.programs:
            code = compile_source(key[0], local.arch if target.arch == local.arch else f"compute_{target.capability}")
            schedule = family.kernel(config).schedule(problem, target, config)
            self.programs[key] = Program(code, schedule, family.signature(problem), 0)
        return self.programs[key]

    def run(self, target, config, problem, arguments, out, second):
        operands = [None if t is None else Guarded(t, "cuda") for t in (*arguments.inputs, out)]
        pointers = [0 if operand is None else operand.tensor.data_ptr() for operand in operands]
        integers = get_family(problem.family).bind(arguments, out).integers
        self.program(target, config, problem).launch(pointers, integers, arguments.factors)
        assert all(operand.intact() for operand in operands if operand)
        written = [each.written for each in get_family(problem.family).signature(problem).inputs]
        for tensor, copy, is_written in zip((*arguments.inputs, out), operands, (*written, True), strict=True):
            if is_written and copy:
                memory_of(tensor).copy_(copy.inside)
