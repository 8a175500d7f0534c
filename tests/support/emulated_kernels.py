"""Users' kernels in the host emulation, behind a mock of the driver or in their exports."""

import ctypes
import re
from types import SimpleNamespace

import torch
from backends import target_for
from exports import run
from host_exports import _COMPILER, _common

from fp4tune.codegen.compile import _with_entries
from fp4tune.export import user_kernel as exporting
from fp4tune.export.single_file import export
from fp4tune.runtime import devices, program, user_program
from fp4tune.runtime.plan import KernelPlan
from fp4tune.runtime.user_program import UserProgram
from fp4tune.tuner.measure import stress, timing
from fp4tune.tuner.measure.problem_data import ProblemData
from fp4tune.user_kernels import headers

# CUDA's headers have host versions of all that the examples use, but for these.
_BEFORE = """
#include <cstdint>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#undef __shared__
#include "device.h"
extern Index blockDim;
__half2 __hfma2(__half2 a, __half2 b, __half2 c) {
  auto fused = [](__half x, __half y, __half z) { return __double2half(double(float(x)) * float(y) + float(z)); };
  return {fused(a.x, b.x, c.x), fused(a.y, b.y, c.y)};
}

// A kernel is passed around as a function that copies its arguments, as the driver does.
namespace mock { struct Thread { virtual void run() const = 0; }; }
template <class Call> struct Bound : mock::Thread {
  Call call;
  Bound(Call call) : call(call) {}
  void run() const override { call(); }
};
template <class Call> mock::Thread* bound(Call call) { return new Bound<Call>(call); }
template <class... Types, class... Taken> auto take(void (*kernel)(Types...), void (*)(), void**, Taken... taken) {
  return bound([=] { kernel(taken...); });
}
template <class Kernel, class Next, class... Rest, class... Taken>
auto take(Kernel kernel, void (*)(Next, Rest...), void** arguments, Taken... taken) {
  return take(kernel, (void (*)(Rest...))0, arguments + 1, taken..., *(Next*)*arguments);
}
"""
_DRIVER = """
#include <cmath>
#include "cuda_runtime.h"
Index blockDim;
const unsigned mock::CLUSTERS[] = {1, 0};
inline cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute, int bytes) {
  return mock::allow_shared((void*)kernel, bytes);
}
extern "C" cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel, void** arguments) {
  const void* inputs[] = {*(void**)arguments[0], *(void**)arguments[1]};
  blockDim = config->blockDim;
  return mock::launch(*config, (void*)kernel, inputs, ((mock::Thread * (*)(void**)) kernel)(arguments));
}
"""


class Emulated:
    """One config of a kernel, with one launch in a call."""

    def __init__(self, folder, kernel, problem, config, arch="sm_90a"):
        self.folder, self.kernel, self.problem, self.config = folder, kernel, problem, config
        self.target = target_for(arch)
        self.schedule = kernel.schedule(problem, self.target, config)
        text = kernel.configured(problem, self.target, config)
        text += "".join(
            f'extern "C" void* kernel{i}(void** a) {{ return take({each.function}, {each.function}, a); }}\n'
            for i, each in enumerate(self.schedule.launches)
        )
        (folder / "kernels.cpp").write_text(_BEFORE + text)
        run(
            [*_COMPILER[:-2], "-fPIC", *(f"-I{each}" for each in headers.toolkit_folders()), "-w", "-c", "kernels.cpp"],
            cwd=folder,
        )

    def _linked(self, text, *flags):
        (self.folder / "host.cpp").write_text(_DRIVER + text)
        run([*_COMPILER, *flags, "host.cpp", "kernels.o", *_common().glob("*.o"), "-o", flags[0][1:]], cwd=self.folder)
        return self.folder / flags[0][1:]

    def self_check(self, monkeypatch):
        """What the export's self-check prints."""
        monkeypatch.setattr(exporting, "find_nvcc", lambda: None)
        text = export(self.problem, self.target, self.config, provenance="a test").partition("// ===== Kernel")[0]
        places = range(len(self.schedule.launches))
        text += "".join(f'extern "C" void* kernel{i}(void**);\n' for i in places)
        text += re.search(r"static cudaError_t fp4tune_kernels_.*\)", text)[0] + "{"
        text += "".join(f"kernels[{i}] = (void*)kernel{i};" for i in places) + "return cudaSuccess; }"
        return run([self._linked(text, "-DFP4TUNE_MAIN")]).stdout

    def mismatch(self, monkeypatch):
        """The verdict of a search's checks. Here no kernel runs beside the one ahead of it."""
        library, contract = ctypes.CDLL(self._linked("", "-shared")), self.kernel.contract(self.problem, self.target)

        def copy_inputs(pointers, words, _):
            ctypes.memmove(pointers[1], pointers[0], 4 * words[0])

        def function(_, name):
            return 0, ctypes.cast(library[name.decode()], ctypes.c_void_p).value

        mock_driver(monkeypatch, library.cudaLaunchKernelExC, cuModuleGetFunction=function)
        monkeypatch.setattr(timing, "quantized_copies_needed", lambda *_: 2)
        monkeypatch.setattr(timing, "_l2_bytes", lambda: 1)
        monkeypatch.setattr(stress, "_RUNS", 1)
        monkeypatch.setattr(stress, "local_target", lambda _: self.target)
        monkeypatch.setattr(stress, "_scrubber", lambda _: SimpleNamespace(launch=lambda *_: None))
        monkeypatch.setattr(stress, "_late_writer", lambda _: SimpleNamespace(launch=copy_inputs))
        plan = KernelPlan(mock_program(self.schedule, contract), contract.signature.inputs)
        data = ProblemData(self.problem, device=torch.device("cpu"))
        return stress.StressTest(data.fitted(plan), contract).mismatch(plan.program, plan.program) or data.mismatch(
            plan
        )


def mock_program(schedule, contract):
    cubin = _with_entries(b"", [f"kernel{i}" for i in range(len(schedule.launches))], "sm_90a")
    return UserProgram(cubin, schedule, contract, 0)


def mock_driver(monkeypatch, launch, encode=None, **functions):
    """A driver that accepts all that precedes a launch."""

    def current_context(reference):
        reference._obj.value = 1

    accepted = "cuDevicePrimaryCtxRetain cuCtxPushCurrent cuCtxPopCurrent cuModuleLoadData cuModuleGetFunction "
    accepted += "cuFuncSetAttribute cuThreadExchangeStreamCaptureMode"
    driver = SimpleNamespace(
        **dict.fromkeys(accepted.split(), lambda *_: (0, 1)) | functions,
        CUresult=int,
        CUfunction_attribute=SimpleNamespace(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES=8),
        CUstreamCaptureMode=SimpleNamespace(CU_STREAM_CAPTURE_MODE_RELAXED=2),
    )
    entries = {b"cuLaunchKernelEx": launch, b"cuCtxGetCurrent": current_context, b"cuTensorMapEncodeTiled": encode}
    monkeypatch.setattr(devices, "driver", lambda: driver)
    monkeypatch.setattr(devices, "device_handle", int)
    monkeypatch.setattr(devices, "require_matching_compiler", lambda: None)
    monkeypatch.setattr(user_program, "current_stream", lambda _: 0)
    for module in (program, user_program):
        monkeypatch.setattr(module, "_entry_point", lambda name, *_: entries[name])
