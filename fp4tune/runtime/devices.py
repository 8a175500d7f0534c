"""The GPUs in this machine, asked of the driver. This imports no torch and creates no context."""

import os
from functools import cache
from typing import Any

from fp4tune.codegen.compile import nvrtc_version
from fp4tune.codegen.target import Target, arch_name
from fp4tune.errors import CudaError, Fp4tuneError, NoGpuError


def cpu_cores() -> int:
    """The cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def checked(reply: tuple[Any, ...]) -> Any:
    """The value of a driver call, which returns its status first."""
    if int(reply[0]):
        raise CudaError(f"the CUDA driver reported {reply[0].name}")
    return reply[1] if len(reply) > 1 else None


@cache
def driver() -> Any:
    from cuda.bindings import driver as module

    try:
        (status,) = module.cuInit(0)
    except (RuntimeError, OSError) as error:
        raise NoGpuError("no GPU: the NVIDIA driver is not installed") from error
    if int(status):
        raise NoGpuError(f"no GPU: the NVIDIA driver reported {status.name}")
    return module


def device_count() -> int:
    try:
        return int(checked(driver().cuDeviceGetCount()))
    except NoGpuError:
        return 0


def device_handle(index: int) -> Any:
    count = checked(driver().cuDeviceGetCount())
    if not 0 <= index < count:
        raise NoGpuError(f"no GPU {index}: this machine shows {count}")
    return checked(driver().cuDeviceGet(index))


def _attribute(index: int, name: str) -> int:
    attribute = getattr(driver().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(checked(driver().cuDeviceGetAttribute(attribute, device_handle(index))))


@cache
def local_target(index: int = 0) -> Target:
    name = checked(driver().cuDeviceGetName(256, device_handle(index))).split(b"\0")[0].decode().strip()
    major, minor = (_attribute(index, f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
    if major < 8:
        raise NoGpuError(f"{name} is sm_{major}{minor}, and fp4tune needs sm_80 (Ampere) or later")
    return Target(name, arch_name(major, minor), _attribute(index, "MULTIPROCESSOR_COUNT"))


def memory_bytes(index: int = 0) -> int:
    return int(checked(driver().cuDeviceTotalMem(device_handle(index))))


def l2_bytes(index: int = 0) -> int:
    return _attribute(index, "L2_CACHE_SIZE")


def driver_version() -> tuple[int, int]:
    """The newest CUDA that the driver supports."""
    version = checked(driver().cuDriverGetVersion())
    return version // 1000, version % 1000 // 10


def require_matching_compiler() -> None:
    compiler, supported = nvrtc_version()[0], driver_version()[0]
    if compiler > supported:
        raise Fp4tuneError(
            f"NVRTC is from CUDA {compiler}, but the driver supports only CUDA {supported}: "
            f"update the driver, or install torch and cuda-bindings for CUDA {supported}"
        )
