"""The emulation notices a kernel that reads or writes too early under programmatic dependent launch (PDL)."""

import re

import pytest
import torch
from backends import target_for
from cases import example
from emulation import EmulationError, edited

from fp4tune.codegen.kernel import Launch, Schedule
from fp4tune.codegen.operands import Operand, Signature
from fp4tune.codegen.render import render, with_headers
from fp4tune.families import get_family

HOPPER = target_for("sm_90a")


KERNELS = {
    "mma": ("linear", "1x16x256", {"kernel": "mma", "overlap": 1}),
    "ring": ("linear", "8x16x512", {"kernel": "ring", "overlap": 1}),
    "wgmma": ("linear", "16x64x256", {"kernel": "wgmma", "overlap": 1}),
    "split-k": ("nvfp4-gemv", "4x4096", {"kernel": "dot", "split": 16}),  # a second kernel adds the partial sums
    "dual-gemm": ("nvfp4-dual-gemm", "16x32x128", {"kernel": "wgmma"}),  # the first kernel expands a for the second
}


def mismatch_after(emulator, kernel, *edits):
    """How the result is wrong once patterns in the source are replaced. test_kernels.py runs the sound sources."""
    name, shape, knobs = KERNELS[kernel]
    family = get_family(name)
    problem = family.problem(shape)
    config = {knob.name: knob.values[0] for knob in family.kernel(knobs).knobs} | knobs
    source, arguments = render(problem, HOPPER, config), example(problem)
    for pattern, replacement in edits:
        source = edited(source, pattern, replacement)
    binding = family.bind(arguments, None)
    out = torch.empty_strided(binding.out_shape, binding.out_strides, dtype=binding.out_dtype)
    emulator.run(HOPPER, config, problem, arguments, out, source=source)
    return family.expected(arguments).mismatch(out)


NO_WAIT = (r"\bpdl_wait\(\)", "void()")
WAIT_AT_THE_STORE = (r"= (round_to<.*);", r"= (pdl_wait(), \1);")


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_kernel_without_its_wait_writes_too_early(emulator, kernel):
    with pytest.raises(EmulationError, match="a write to global memory before pdl_wait"):
        mismatch_after(emulator, kernel, NO_WAIT)


@pytest.mark.parametrize("kernel", ["mma", "split-k"])
def test_a_kernel_that_waits_only_to_store_has_read_poison(emulator, kernel):
    assert "elements are wrong" in mismatch_after(emulator, kernel, NO_WAIT, WAIT_AT_THE_STORE)


# Three launches with PDL. The first writes workspace[0], the second workspace[1], and the third reports what it read.
CHAIN = """
struct Operands { const u32 *weight, *x; u32* out; u32* workspace; i64 fault; };
enum Fault { NONE, FIRST_READS_X_EARLY, FIRST_WRITES_EARLY, SECOND_RELEASES_EARLY, NO_BARRIER, READ_ONLY_LOAD };

extern "C" __global__ void first(const Operands op) {
  const u32 weight = load<4>(op.weight).word[0], early_x = *op.x;
  if (op.fault == FIRST_WRITES_EARLY) op.workspace[0] = 1;
  pdl_wait();
  pdl_launch_dependents();
  op.workspace[0] = weight + (op.fault == FIRST_READS_X_EARLY ? early_x : *op.x);
}

extern "C" __global__ void second(const Operands op) {
  if (blockIdx.x == 1) return;  // which releases the next launch early, but for this block alone
  if (op.fault == SECOND_RELEASES_EARLY && threadIdx.x == 5) pdl_launch_dependents();
  if (threadIdx.x == 40) pdl_wait();
  if (op.fault != NO_BARRIER) __syncthreads();
  const u32 value = op.fault == READ_ONLY_LOAD ? load<4>(op.workspace).word[0] : op.workspace[0];
  __syncthreads();
  pdl_launch_dependents();
  if (threadIdx.x == 0) op.workspace[1] = value + 100;
}

extern "C" __global__ void third(const Operands op) {
  const u32 early_x = *op.x, early_first = op.workspace[0], early_second = op.workspace[1];
  pdl_wait();
  op.out[0] = early_x, op.out[1] = early_first, op.out[2] = early_second, op.out[3] = op.workspace[1];
}
"""
FAULTS = re.search(r"enum Fault \{ (.*) \}", CHAIN)[1].split(", ")
POISON = -1


def chain(emulator, fault):
    launches = (Launch(name, (1 + (name == "second"), 1, 1), 64, overlap=True) for name in ("first", "second", "third"))
    schedule = Schedule(tuple(launches), 8)
    inputs = (Operand("weight", "u32", "", 4, 4, cold=True), Operand("x", "u32", "", 4, 4))
    signature = Signature(inputs, Operand("out", "u32", "", 16, 4), {"fault": 0})
    weight, x, out = torch.tensor([20]).int(), torch.tensor([3]).int(), torch.zeros(4).int()
    emulator.execute(
        emulator.build(with_headers(CHAIN), schedule, 90), schedule, signature, (weight, x), out, (FAULTS.index(fault),)
    )
    return out.tolist()


@pytest.mark.parametrize(
    ("fault", "seen"),
    [
        ("NONE", [3, 23, POISON, 123]),
        ("FIRST_READS_X_EARLY", [3, 20 + POISON, POISON, 120 + POISON]),
        ("SECOND_RELEASES_EARLY", [3, POISON, POISON, 123]),
        ("NO_BARRIER", [3, 23, POISON, 100 + POISON]),
    ],
)
def test_only_what_may_still_change_is_poisoned(emulator, fault, seen):
    assert chain(emulator, fault) == seen


@pytest.mark.parametrize(
    ("fault", "message"), [("FIRST_WRITES_EARLY", "before pdl_wait"), ("READ_ONLY_LOAD", "use load_coherent")]
)
def test_an_access_that_no_wait_orders_is_a_fault(emulator, fault, message):
    with pytest.raises(EmulationError, match=message):
        chain(emulator, fault)
