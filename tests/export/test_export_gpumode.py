"""A GPU MODE submission without a GPU: NVRTC is real, and the driver records what it is asked."""

import ast
import ctypes
import struct
import sys
from types import SimpleNamespace

import pytest
import torch
from cuda.bindings import driver
from exports import CONTESTS, contest_data, default_of, elaborate_configs, load_submission, problem_of, schedule_of

from fp4tune.codegen.operands import Arguments
from fp4tune.codegen.render import render
from fp4tune.codegen.target import Target
from fp4tune.export.single_file import export
from fp4tune.families import get_family

HOPPER = Target.for_arch("sm_90a")
SIZES = {"m": 24, "n": 40, "k": 8192, "l": 2}
SMALL = {"m": 5, "n": 7, "k": 48, "l": 3}
pytestmark = pytest.mark.parametrize("family", CONTESTS)


class Driver:
    """The real module's types, with calls that succeed."""

    def __init__(self):
        self.launches, self.contexts, self.shared = [], 0, {}

    def __getattr__(self, name):
        real = getattr(driver, name)
        return real if name.startswith("CU") else lambda *_: (0, name)

    def cuCtxPushCurrent(self, context):
        self.contexts += 1
        return (0,)

    def cuCtxPopCurrent(self):
        self.contexts -= 1

    def cuModuleLoadData(self, cubin):
        assert self.contexts == 1 and cubin.startswith(b"\x7fELF")
        return 0, cubin

    def cuModuleGetFunction(self, module, name):
        assert b"\0" + name + b"\0" in module
        return 0, name.decode()

    def cuFuncSetAttribute(self, function, attribute, value):
        self.shared[function] = value
        return (0,)

    def cuLaunchKernel(self, function, *numbers):
        *sizes, shared, stream, parameters, extra = numbers
        assert self.contexts == 1 and (stream, extra) == (0, 0) and shared <= self.shared[function]
        self.launches.append((function, tuple(sizes[:3]), tuple(sizes[3:]), shared))
        self.on_launch(lambda i, form: struct.unpack(form, _parameter(parameters, i, struct.calcsize(form))))
        return (0,)


def _parameter(parameters, index, size):
    return ctypes.string_at(ctypes.c_void_p.from_address(parameters + 8 * index), size)


def with_driver(submission, problem, arch="sm_90a"):
    """Have a submission take the CPU for a GPU, where a launch runs the reference on the fields it is given."""
    family = get_family(problem.family)
    signature = family.signature(problem)
    submission["driver"], submission["architecture"] = Driver(), lambda device: arch
    like, l = family.example(problem, torch.Generator()), problem["l"]

    def at(address, dtype, shape, strides):
        span = dtype.itemsize * (1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)))
        memory = (ctypes.c_char * span).from_address(address)
        return torch.frombuffer(memory, dtype=torch.uint8).view(dtype).as_strided(shape, strides)

    def on_launch(parameter):
        values = parameter(0, signature.struct_format)
        names = [*(operand.name for operand in signature.inputs), "out", "workspace"]
        fields = dict(zip((*names, *signature.integers, *signature.factors), values, strict=True))
        inputs = []
        for operand, tensor in zip(signature.inputs, like.inputs, strict=True):
            address = fields[operand.name]
            assert address % operand.alignment == 0 and bool(address) != operand.optional
            strides = address and (tensor.shape[1], 1, fields[f"{operand.name}_stride_l"])
            inputs.append(at(address, tensor.dtype, tensor.shape, strides) if address else None)
        result = family.reference(Arguments(tuple(inputs), tuple(fields[name] for name in signature.factors)))
        strides = [fields.get(f"out_stride_{axis}", 0) for axis in "mnl"]
        at(fields["out"], torch.float16, (*result.shape[:2], l), strides).copy_(result)
        submission["driver"].workspace = fields["workspace"]

    submission["driver"].on_launch = on_launch
    return submission["driver"]


def shifted(tensor):
    """The same values, one byte on from an aligned address."""
    memory = torch.empty(tensor.numel() + 1, dtype=torch.uint8)[1:]
    return memory.as_strided(tensor.shape, tensor.stride()).copy_(tensor.view(torch.uint8)).view(tensor.dtype)


def l_fastest(tensor):
    return tensor.view(torch.uint8).contiguous().view(tensor.dtype)


@pytest.mark.filterwarnings("error")
def test_it_launches_the_schedule_on_the_tensors_of_a_harness(family, tmp_path):
    problem = problem_of(family, **SIZES)
    config = elaborate_configs(problem, HOPPER)[0]
    submission = load_submission(tmp_path / "submission.py", problem, HOPPER, config)
    assert [kernel.source for kernel in submission["KERNELS"].values()] == [render(problem, HOPPER, config).text]
    fake, schedule = with_driver(submission, problem), schedule_of(problem, HOPPER, config)
    for rearrange in (lambda tensor: tensor, shifted, l_fastest):
        (*inputs, out), expected = contest_data(problem)
        out = out.contiguous() if rearrange is l_fastest else out
        assert submission["custom_kernel"]((*(t if t is None else rearrange(t) for t in inputs), out)) is out
        assert expected.mismatch(out) is None
    assert fake.launches == 3 * [(x.function, x.grid, (x.threads, 1, 1), x.shared_bytes) for x in schedule.launches]
    assert fake.workspace and fake.contexts == 0


@pytest.mark.filterwarnings("error")
def test_it_can_hold_several_shapes(family, tmp_path):
    first, second = problem_of(family, **SIZES), problem_of(family, **SMALL)
    others = [(second, default_of(second, HOPPER), "the second's origin")]
    submission = load_submission(tmp_path / "submission.py", first, HOPPER, default_of(first, HOPPER), others)
    assert "# Config: the second's origin" in (tmp_path / "submission.py").read_text()
    for problem in (second, first):
        fake, (data, expected) = with_driver(submission, problem), contest_data(problem)
        assert expected.mismatch(submission["custom_kernel"](data)) is None
        assert fake.launches[0][1] == schedule_of(problem, HOPPER, default_of(problem, HOPPER)).launches[0].grid


@pytest.mark.parametrize(("sizes", "arch"), [(SMALL, "sm_90a"), (SIZES, "sm_80")], ids=["shape", "gpu"])
def test_another_shape_or_gpu_is_still_right_and_warns(family, sizes, arch, tmp_path):
    exported, called = problem_of(family, **SIZES), problem_of(family, **sizes)
    submission = load_submission(tmp_path / "submission.py", exported, HOPPER, elaborate_configs(exported, HOPPER)[0])
    fake, (data, expected) = with_driver(submission, exported, arch), contest_data(called)
    with pytest.warns(UserWarning, match=f"plain torch.*export {sizes['m']}x.* for {arch}"):
        assert expected.mismatch(submission["custom_kernel"](data)) is None
    assert not fake.launches


def test_operands_that_disagree_are_refused_by_name(family, tmp_path):
    problem = problem_of(family, **SMALL)
    kernel = load_submission(tmp_path / "submission.py", problem, HOPPER, default_of(problem, HOPPER))["custom_kernel"]
    data, _ = contest_data(problem)
    names = [operand.name for operand in get_family(family).signature(problem).inputs if not operand.optional]
    for i, name in [*enumerate(names), (len(data) - 1, "c")]:
        with pytest.raises(TypeError, match=f"^{name} must be torch"):
            kernel((*data[:i], data[i].view(torch.int8 if name != "c" else torch.bfloat16), *data[i + 1 :]))
        with pytest.raises(ValueError, match=r"^\w+ must have shape"):
            kernel((*data[:i], data[i][:, :, 1:], *data[i + 1 :]))


def test_it_needs_only_torch_and_what_torch_brings(family, tmp_path):
    problem = problem_of(family, **SMALL)
    load_submission(tmp_path / "submission.py", problem, HOPPER, default_of(problem, HOPPER))
    nodes = list(ast.walk(ast.parse((tmp_path / "submission.py").read_text())))
    imported = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    imported |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    assert imported - sys.stdlib_module_names == {"torch", "cuda.bindings"}


def test_a_card_that_is_newer_than_nvrtc_gets_plain_torch(family, tmp_path):
    problem, target = problem_of(family, **SMALL), Target.for_arch("sm_121a")
    submission = load_submission(tmp_path / "submission.py", problem, target, default_of(problem, target))
    recorded = with_driver(submission, problem, arch=target.arch)
    submission["nvrtc"] = SimpleNamespace(nvrtcGetSupportedArchs=lambda: (0, [80, 90, 100, 101, 120]))
    data, expected = contest_data(problem)
    with pytest.warns(UserWarning, match="install an NVRTC that knows sm_121a"):
        assert expected.mismatch(submission["custom_kernel"](data)) is None
    assert not recorded.launches


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a", "sm_100a", "sm_120a"])
def test_no_kernel_of_ours_has_the_word_that_the_contest_rejects(family, arch):
    problem, target = problem_of(family, **SIZES), Target.for_arch(arch)
    for config in elaborate_configs(problem, target):
        assert "stream" not in export(problem, target, config, format="gpumode", provenance="a test").lower()
