"""What the tests of exports share: problems for any family, building as the banner says, and calling the result."""

import ctypes
import re
import runpy
import shlex
import shutil
import subprocess
from functools import cache

import pytest
import torch
from cases import example
from cases import problem_of as problem_of

from fp4tune.codegen.jinja import TEMPLATES
from fp4tune.codegen.kernel import TemplateKernel
from fp4tune.codegen.operands import Arguments
from fp4tune.export.single_file import export, launcher_name
from fp4tune.families import STEP, all_families, get_family
from fp4tune.families.moe.activations import LIMITS

FAMILIES = [family.name for family in all_families()]
CONTESTS = [name for name in FAMILIES if (TEMPLATES / "export" / f"{name}.gpumode.py.j2").exists()]
VARIANTS = {"linear": {"weights": "int4", "group_size": 32, "zero_points": "yes", "dtype": "fp16"}}  # not the default
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")


def templates_of(family):
    return [kernel.name for kernel in get_family(family).kernels if isinstance(kernel, TemplateKernel)]


def schedule_of(problem, target, config):
    return get_family(problem.family).kernel(config).schedule(problem, target, config)


def default_of(problem, target):
    return get_family(problem.family).default(problem, target)


@cache
def elaborate_configs(problem, target):
    """For each template that can run, a config with the most launches, workspace, cluster and overlap."""
    family = get_family(problem.family)

    def elaborateness(config):
        schedule = schedule_of(problem, target, config)
        launches = schedule.launches
        return len(launches), schedule.workspace_bytes, launches[-1].cluster, sum(each.overlap for each in launches)

    space = family.space(problem, target)
    groups = ([config for config in space if config["kernel"] == name] for name in templates_of(family.name))
    return [max(configs, key=elaborateness) for configs in groups if configs]


def run(command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def build(folder, problem, target, config, *instead):
    """Run the banner's nvcc line, with `instead` in the place of -DFP4TUNE_MAIN if given. Returns what it built."""
    folder.mkdir()
    text = export(problem, target, config, provenance="a test", filename="my kernel.cu")
    (folder / "my kernel.cu").write_text(text)
    command = shlex.split(re.search(r"^//\s+(nvcc .*)", text, re.M)[1])
    at = command.index("-DFP4TUNE_MAIN")
    command[at : at + 1] = instead or command[at : at + 1]
    warnings = re.sub(r"ptxas info.*\n", "", run(command, cwd=folder).stderr)  # remarks on the config's speed
    assert not warnings, warnings
    return folder / command[-1]


def takes_factors(problem):
    return dict(problem.variant).get("activation") in LIMITS or get_family(problem.family) in STEP


def launcher_factors(problem, arguments):
    """They are 1, unless they are arguments, as an expert layer's limit is. The self-check passes the example's."""
    return arguments.factors if takes_factors(problem) else (1.0,) * len(arguments.factors)


class Launcher:
    """An export in a shared library, with random operands for it."""

    def __init__(self, library, problem, target, device):
        family, name = get_family(problem.family), launcher_name(problem, target)
        library, self.signature = ctypes.CDLL(library), family.signature(problem)
        self.function, size = getattr(library, name), getattr(library, f"{name}_workspace_bytes")
        size.restype = ctypes.c_size_t

        # The launcher's factors are 1, so those that keep the example finite go into device memory.
        given = example(problem, device=device)
        factors = {f"{name}_device": x for name, x in zip(self.signature.factors, given.factors, strict=True)}
        inputs = [
            torch.tensor(factors[operand.name], device=device) if operand.name in factors else tensor
            for operand, tensor in zip(self.signature.inputs, given.inputs, strict=True)
        ]
        self.arguments = Arguments(tuple(inputs), launcher_factors(problem, given), given.layout)
        self.factors = [ctypes.c_float(factor) for factor in given.factors if takes_factors(problem)]
        binding = family.bind(self.arguments, None)
        self.out = torch.empty_strided(binding.out_shape, binding.out_strides, dtype=binding.out_dtype, device=device)
        self.out.fill_(float("nan"))
        self.scratch = torch.full((size() + 256,), 0xFF, dtype=torch.uint8, device=device)
        workspace = self.scratch.data_ptr() + -self.scratch.data_ptr() % 256 if size() else 0
        self.pointers = [0 if t is None else t.data_ptr() for t in (*inputs, self.out)] + [workspace]
        self.family, self.most_tokens = family, self.signature.integers.get("tokens")

    def __call__(self, pointers=None, stream=0, tokens=None):
        *operands, workspace = map(ctypes.c_void_p, pointers or self.pointers)
        counts = [ctypes.c_int64(self.most_tokens if tokens is None else tokens)] if self.most_tokens else []
        if self.family.name in ("rope", "linear8"):
            counts += map(ctypes.c_int64, list(self.signature.integers.values())[1:])
        return self.function(*operands, *counts, *self.factors, workspace, ctypes.c_void_p(stream))

    def mismatch(self, tokens=None):
        arguments, out = self.arguments, self.out
        if not tokens:
            return self.family.expected(arguments).mismatch(out)
        if self.family in STEP:  # the result is dense, and may have several parts
            pairs = zip(self.signature.inputs, arguments.inputs, strict=True)
            inputs = (t[:tokens] if t is not None and each.doc.startswith("[tokens]") else t for each, t in pairs)
            expected = self.family.expected(arguments._replace(inputs=tuple(inputs)))
            out, rest = out.flatten().tensor_split([expected.exact.numel()])
            return expected.mismatch(out.view(expected.exact.shape)) if rest.isnan().all() else "too much was written"
        if not out[tokens:].isnan().all():
            return "rows beyond the token count were written"
        return self.family.expected(arguments).map(lambda tensor: tensor[:tokens]).mismatch(out[:tokens])


def load_submission(path, problem, target, config, others=()):
    """The globals of a submission."""
    path.write_text(export(problem, target, config, format="gpumode", provenance="a test", others=others))
    return runpy.run_path(path)["custom_kernel"].__globals__


def contest_data(problem, device="cpu"):
    """The tuple that a harness passes, with scales on the CPU and a vector padded to 128 rows; and the right result."""
    family, given = get_family(problem.family), example(problem)
    inputs, operands, unread = [], [], []
    for tensor in given.inputs:
        if tensor is not None and tensor.dtype == torch.float8_e4m3fn:
            tensor = (tensor.float() / 8).to(tensor.dtype)  # in the place of alpha, to keep the result finite
        inputs.append(tensor)
        if tensor is None:
            continue
        rows, width, l = tensor.shape
        padded = torch.full((l, 128 if rows == 1 else rows, width), 0x7F, dtype=torch.uint8).permute(1, 2, 0)
        padded[:rows] = tensor.view(torch.uint8)
        if tensor.dtype == torch.uint8:
            operands.append(padded.to(device).view(torch.float4_e2m1fn_x2))
        else:
            operands.append(padded.view(tensor.dtype))
            unread.append(None)  # the same scales, permuted
    expected = family.expected(Arguments(tuple(inputs), (1.0,) * len(given.factors)))
    m, n, l = expected.exact.shape
    out = torch.full((l, m, n), float("nan"), dtype=torch.float16, device=device).permute(1, 2, 0)
    return (*operands, *unread, out), expected
