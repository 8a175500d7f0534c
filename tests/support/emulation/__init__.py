"""Runs a rendered kernel on the CPU: g++ builds it against host versions of the PTX wrappers, with sanitizers."""

import os
import re
import shutil
import struct
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

import torch

from fp4tune.codegen.render import render
from fp4tune.families import get_family

HERE = Path(__file__).parent
COMPILER = ["g++", "-std=c++17", "-fno-strict-aliasing", f"-I{HERE}"]
# gold links the sanitizers' libraries in a third of the time, and the tests link hundreds of programs.
COMPILER += ["-fuse-ld=gold"] if shutil.which("ld.gold") else []
SANITIZERS = ["-fsanitize=address,alignment,bounds,signed-integer-overflow", "-fno-sanitize-recover=all"]
# Each emulated thread allocates, so noting the stack of every allocation would slow a run.
ASAN_OPTIONS = "detect_leaks=0:malloc_context_size=0"


class EmulationError(AssertionError):
    pass


def _run(command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    if done.returncode:
        raise EmulationError(done.stderr[:4000])


def memory_of(tensor):
    """The bytes from a tensor's first element to its last, as a view."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((span,), (1,)).view(torch.uint8)


def host_text(source):
    """A source's text, with host versions in the place of the PTX wrappers."""
    types = {"types.cuh": source.headers["types.cuh"], "the emulation": "#include <ptx_hopper.h>"}
    others = {name: text for name, text in source.headers.items() if not name.startswith("ptx/")}
    return replace(source, headers=types | others).text


def edited(source, pattern, replacement):
    """A source in which a pattern is replaced, wherever it is not a PTX wrapper."""
    headers = {
        name: text if name.startswith("ptx/") else re.sub(pattern, replacement, text)
        for name, text in source.headers.items()
    }
    changed = replace(source, code=re.sub(pattern, replacement, source.code), headers=headers)
    assert changed != source, pattern
    return changed


def _tensor_map(launch):
    boxes = launch.boxes
    return f", {{(const u16*)op.{boxes.operand}, op.{boxes.rows}, {boxes.columns}, {boxes.box_rows}}}" if boxes else ""


class Emulator:
    def __init__(self, folder):
        self.folder, self.built = Path(folder), {}
        _run([*COMPILER, "-O3", "-c", HERE / "runtime.cpp", HERE / "arithmetic.cpp"], cwd=folder)

    def build(self, source, schedule, capability):
        if (source, schedule, capability) in self.built:
            return self.built[source, schedule, capability]
        launches = ",\n".join(
            f"{{[](const void* p) {{ const Operands& op = *(const Operands*)p; "
            f"{launch.function}(op{_tensor_map(launch)}); }}, {{{str(launch.grid)[1:-1]}}}, "
            f"{launch.threads}, {launch.shared_bytes}, {launch.cluster}, {launch.overlap:d}}}"
            for launch in schedule.launches
        )
        program = self.folder / f"case{len(self.built)}"
        program.with_suffix(".cpp").write_text(
            f'#include "device.h"\nnamespace {{\n{host_text(source)}\n}}\n'
            f"const emulation::Launch emulation::LAUNCHES[] = {{{launches}}};\n"
            f"const int emulation::LAUNCH_COUNT = {len(schedule.launches)};\n"
        )
        # The kernel's only static variables are its shared arrays. The unnamed namespace gives those of templates too
        # AddressSanitizer's guards and a place in .bss, whose bounds the runtime finds under another name.
        flags = [*SANITIZERS, "--param=asan-stack=0", "-g1", f"-D__CUDA_ARCH__={capability}0"]
        kernel = program.with_suffix(".o")
        _run([*COMPILER, *flags, "-c", program.with_suffix(".cpp"), "-o", kernel])
        _run(["objcopy", "--rename-section", ".bss=static_shared", kernel])
        _run([*COMPILER, *SANITIZERS, kernel, "runtime.o", "arithmetic.o", "-o", program], cwd=self.folder)
        self.built[source, schedule, capability] = program
        return program

    def run(self, target, config, problem, arguments, out, *, reverse=False, source=None):
        """Fill `out`. With `reverse`, the last thread goes first. `source` stands in for the rendered one."""
        family = get_family(problem.family)
        schedule = family.kernel(config).schedule(problem, target, config)
        program = self.build(source or render(problem, target, config), schedule, target.capability)
        numbers = (*family.bind(arguments, out).integers, *arguments.factors)
        self.execute(program, schedule, family.signature(problem), arguments.inputs, out, numbers, reverse=reverse)

    def execute(self, program, schedule, signature, inputs, out, numbers=(), *, reverse=False):
        """Fill `out` with a built program. `numbers` are the signature's integers and factors."""
        workspace = torch.full((schedule.workspace_bytes,), 0xFF, dtype=torch.uint8)
        buffers = [*inputs, out, workspace if len(workspace) else None]
        kinds = "".join("w" if each.cold else "r" if each.written else "o" for each in signature.inputs) + "ro"
        with tempfile.TemporaryDirectory(dir=self.folder) as name:
            folder = Path(name)
            parameters = struct.pack("<" + signature.struct_format, *[0] * len(buffers), *numbers)
            (folder / "parameters").write_bytes(parameters)
            for i, tensor in enumerate(buffers):
                if tensor is not None:
                    (folder / str(i)).write_bytes(memory_of(tensor).numpy().tobytes())
            _run([program, folder, kinds, *["reverse"] * reverse], env=os.environ | {"ASAN_OPTIONS": ASAN_OPTIONS})
            for i, tensor in enumerate(buffers):
                if kinds[i] == "r" and tensor is not None:
                    content = bytearray((folder / str(i)).read_bytes())
                    memory_of(tensor).copy_(torch.frombuffer(content, dtype=torch.uint8))
