"""A cubin loaded on a device, and its launches. This is the hot path: every microsecond of Python shows."""

import contextlib
import ctypes
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache
from typing import Any

import torch

from fp4tune.codegen.kernel import Launch, Schedule
from fp4tune.codegen.operands import Signature
from fp4tune.runtime import devices
from fp4tune.runtime.devices import checked
from fp4tune.user_kernels.declarations import MOST_ARGUMENTS

# The CUlaunchAttribute for programmatic dependent launch (PDL): PROGRAMMATIC_STREAM_SERIALIZATION, set to 1.
_pdl_attribute = ctypes.create_string_buffer(struct.pack("<i4xi60x", 6, 1))
_CONFIG_BYTES = 56  # of a CUlaunchConfig: the geometry (32), the stream (8) and the attributes (16)
_TMA_AT = 1024  # where a launch's buffer holds the TMA descriptor
_pack_tma_descriptor = struct.Struct("128s").pack_into


def _public_stream(index: int) -> int:
    return torch.cuda.current_stream(index).cuda_stream


current_stream: Callable[[int], int] = getattr(torch._C, "_cuda_getCurrentRawStream", _public_stream)


class _LaunchBuffer(threading.local):
    """Where a thread writes a CUlaunchConfig and, behind it, the kernel's parameters, for the driver to copy."""

    def __init__(self) -> None:
        memory = ctypes.create_string_buffer(_TMA_AT + 128)
        parameters = (ctypes.c_void_p * 2)(*(ctypes.addressof(memory) + at for at in (_CONFIG_BYTES, _TMA_AT)))
        context, start = ctypes.c_void_p(), ctypes.addressof(memory) + _CONFIG_BYTES
        self.parts = (memory, ctypes.byref(memory), ctypes.byref(parameters), context, ctypes.byref(context))
        # A user's kernel has eight bytes for each argument. The driver reads as many of those as the parameter has,
        # which are the low ones of an integer.
        self.arguments = (ctypes.c_void_p * MOST_ARGUMENTS)(*range(start, start + 8 * MOST_ARGUMENTS, 8))


launch_buffer = _LaunchBuffer()


@cache
def _entry_point(name: bytes, prototype: Any = ctypes.CFUNCTYPE) -> Any:
    """A driver function, to be called without the conversions that cuda-bindings makes on each call."""
    address = checked(devices.driver().cuGetProcAddress(name, 12000, 0))
    return prototype(ctypes.c_int)(int(address))


@lru_cache(4096)
def _tma_descriptor(address: int, rows: int, columns: int, box_rows: int) -> bytes:
    """An encoded CUtensorMap. torch's allocator repeats its addresses, so most calls find theirs here."""
    memory = ctypes.create_string_buffer(256)
    start = -ctypes.addressof(memory) % 128
    wide, narrow = ctypes.c_uint64 * 2, ctypes.c_uint32 * 2
    matrix = (1, 2, ctypes.c_void_p(address), wide(columns, rows), wide(2 * columns))  # UINT16, of rank 2
    box = (narrow(64, box_rows), narrow(1, 1), 0, 3, 2, 0)  # not interleaved; SWIZZLE_128B; L2_128B; filled with zeros
    status = _entry_point(b"cuTensorMapEncodeTiled")(ctypes.byref(memory, start), *matrix, *box)
    checked((devices.driver().CUresult(status),))
    return memory.raw[start : start + 128]


@contextlib.contextmanager
def outside_capture() -> Iterator[None]:
    """What this thread does meanwhile, such as loading a module, does not spoil the capture of a CUDA graph."""
    exchange = devices.driver().cuThreadExchangeStreamCaptureMode
    previous = checked(exchange(devices.driver().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
    try:
        yield
    finally:
        exchange(previous)


class Program:
    """The launches of a schedule, all given the same `Operands` struct."""

    def __init__(self, cubin: bytes, schedule: Schedule, signature: Signature, device: int) -> None:
        devices.require_matching_compiler()
        self.device, self.workspace_bytes = device, schedule.workspace_bytes
        self._driver = devices.driver()
        self._context = checked(self._driver.cuDevicePrimaryCtxRetain(devices.device_handle(device)))
        self._context_address = int(self._context)
        self._launch = _entry_point(b"cuLaunchKernelEx")
        self._get_context = _entry_point(b"cuCtxGetCurrent", ctypes.PYFUNCTYPE)  # too quick to release the GIL for
        self._pack = struct.Struct(f"<32sQ16s{signature.struct_format}").pack_into
        self._tma = next((each.boxes for each in schedule.launches if each.boxes), None)
        if self._tma:  # the places of its operand and of its row count among a call's values
            self._tma_operand = [each.name for each in signature.inputs].index(self._tma.operand)
            self._tma_rows = list(signature.integers).index(self._tma.rows)
        with self._made_current(), outside_capture():
            # Never unloaded: a CUDA graph may refer to it for as long as the process lives.
            module = checked(self._driver.cuModuleLoadData(cubin))
            self._launches = [self._prepare(module, launch) for launch in schedule.launches]

    def _prepare(self, module: Any, launch: Launch) -> tuple[ctypes.c_void_p, bytes, bytes]:
        function = checked(self._driver.cuModuleGetFunction(module, launch.function.encode()))
        limit = self._driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(self._driver.cuFuncSetAttribute(function, limit, launch.shared_bytes))
        geometry = struct.pack("<7I4x", *launch.grid, launch.threads, 1, 1, launch.shared_bytes)
        attributes = struct.pack("<QI4x", ctypes.addressof(_pdl_attribute), launch.overlap)
        return ctypes.c_void_p(int(function)), geometry, attributes

    @contextlib.contextmanager
    def _made_current(self) -> Iterator[None]:
        checked(self._driver.cuCtxPushCurrent(self._context))
        try:
            yield
        finally:
            self._driver.cuCtxPopCurrent()

    def launch(self, pointers: Sequence[int], integers: tuple[int, ...], factors: tuple[float, ...]) -> None:
        """Run on torch's current stream. `pointers` are the inputs and the output."""
        memory, config, parameters, context, context_reference = launch_buffer.parts
        self._get_context(context_reference)
        if context.value != self._context_address:  # a new thread, or another device is current
            with self._made_current():
                return self.launch(pointers, integers, factors)
        scratch = 0
        if self.workspace_bytes:
            # The allocator hands a freed block only to later work on the same stream, or in the same graph.
            workspace = torch.empty(self.workspace_bytes, dtype=torch.uint8, device=self.device)
            scratch = workspace.data_ptr()
        if tma := self._tma:
            encoded = _tma_descriptor(pointers[self._tma_operand], integers[self._tma_rows], tma.columns, tma.box_rows)
            _pack_tma_descriptor(memory, _TMA_AT, encoded)
        stream = current_stream(self.device)
        for function, geometry, attributes in self._launches:
            self._pack(memory, 0, geometry, stream, attributes, *pointers, scratch, *integers, *factors)
            if status := self._launch(config, function, parameters, None):
                checked((self._driver.CUresult(status),))
        return None
