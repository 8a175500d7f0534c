"""What is read from a cubin, against what ptxas says of it."""

import re

import pytest
from cuda.bindings import nvrtc

from fp4tune.codegen.kernel import Launch, Schedule
from fp4tune.codegen.target import Target
from fp4tune.runtime.resources import resources

SOURCE = """
extern "C" __global__ void other(int* p) { *p = 1; }
extern "C" __global__ void __launch_bounds__(512, 3) busy(float* p) {
  __shared__ float staged[500];
  float held[60];
#pragma unroll
  for (int i = 0; i < 60; ++i) held[i] = p[i * i + threadIdx.x];
  staged[threadIdx.x] = held[0];
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 60; ++i) p[i] = held[i] * staged[i];
}
"""


def compiled(arch):
    """A cubin, and ptxas's report on `busy`."""
    _, program = nvrtc.nvrtcCreateProgram(SOURCE.encode(), b"kernel.cu", 0, [], [])
    nvrtc.nvrtcCompileProgram(program, 2, [f"-arch={arch}".encode(), b"-Xptxas=-v"])
    cubin, log = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1]), bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetCUBIN(program, cubin)
    nvrtc.nvrtcGetProgramLog(program, log)
    return bytes(cubin), log.decode().partition("properties for busy")[2]


@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "sm_90a", "sm_100a", "sm_120a"])
def test_registers_spills_and_shared_memory(arch):
    cubin, report = compiled(arch)
    if not report:
        pytest.skip("NVRTC took the cubin from the driver's cache, without a report")
    said = [int(re.search(rf"(\d+) {what}", report)[1]) for what in ("registers", "bytes stack frame", "bytes smem")]
    schedule = Schedule((Launch("busy", (1, 1, 1), 512, 100), Launch("other", (1, 1, 1), 32)))
    busy, other = resources(cubin, schedule, Target.for_arch(arch))
    assert [busy.registers, busy.spill_bytes, busy.shared_bytes - 100] == said and busy.spill_bytes > 0
    assert (other.spill_bytes, other.shared_bytes) == (0, 0)


@pytest.mark.parametrize(
    ("function", "threads", "shared", "blocks"),
    [
        ("other", 32, 0, 32),
        ("other", 1024, 0, 2),
        ("other", 32, 76800, 3),
        ("other", 32, 76801, 2),
        ("busy", 96, 0, 16),
    ],
)
def test_occupancy_is_bound_by_blocks_warps_shared_memory_or_registers(function, threads, shared, blocks):
    schedule = Schedule((Launch(function, (1, 1, 1), threads, shared),))
    (used,) = resources(compiled("sm_90a")[0], schedule, Target.for_arch("sm_90a"))
    assert (used.blocks_per_sm, used.occupancy) == (blocks, blocks * threads / 2048)
