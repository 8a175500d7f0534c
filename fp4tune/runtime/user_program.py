"""Launching a user's kernel, whose functions have ordinary parameters, and only for calls like those it passed."""

import ctypes
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from operator import and_, itemgetter
from typing import NamedTuple

import torch

from fp4tune.codegen.compile import entry_names
from fp4tune.codegen.problem import Problem
from fp4tune.runtime import devices
from fp4tune.runtime.devices import checked
from fp4tune.runtime.program import Program, _entry_point, current_stream, launch_buffer
from fp4tune.user_kernels.contract import Contract
from fp4tune.user_kernels.declarations import UserSchedule
from fp4tune.user_kernels.kernel import alignment_of
from fp4tune.user_kernels.tensor_maps import PARAMETER_BYTES, TensorMap

Launcher = Callable[[Sequence[int], tuple[int, ...], tuple[float, ...]], None]
_Picker = Callable[[tuple[float, ...]], Sequence[float]]


class _Step(NamedTuple):
    function: ctypes.c_void_p
    geometry: bytes
    attributes: bytes
    write: Callable[..., None]  # a CUlaunchConfig and the arguments
    pick: _Picker  # the arguments, from the values of a call
    tensor_maps: tuple[tuple[int, TensorMap, int], ...]  # each between its argument's place and its operand's


class UserProgram(Program):
    """Its launches are given the strides of dense operands, whatever those of a call are."""

    def __init__(self, cubin: bytes, schedule: UserSchedule, contract: Contract, device: int) -> None:
        signature, launches = contract.signature, schedule.launches
        linked = (replace(launch, function=name) for launch, name in zip(launches, entry_names(cubin), strict=True))
        super().__init__(cubin, replace(schedule, launches=tuple(linked)), signature, device)
        self.contract, self.packed_bytes = contract, dict(zip(contract.packed, schedule.packed_bytes, strict=True))
        self.overlaps = any(launch.overlap for launch in launches)
        self._numbers = tuple({each for launch in launches for each in launch.arguments if isinstance(each, int)})
        self._packing_names = [*(each.name for each in contract.sources), *contract.packed]
        call = [*(each.name for each in signature.inputs), signature.output.name, "workspace", *signature.factors]
        self._call: list[_Step] = []
        self._packing: list[_Step] = []
        for launch, prepared in zip(launches, self._launches, strict=True):
            values = [*(self._packing_names if launch.packs else call), *self._numbers]
            places = [values.index(each.operand if isinstance(each, TensorMap) else each) for each in launch.arguments]
            forms = (
                "q" if isinstance(each, int) else "f4x" if each in signature.factors else "Q"
                for each in launch.arguments
            )
            step = _Step(
                prepared[0],
                struct.pack("<7I4x", *launch.grid, *launch.block, launch.shared_bytes),
                prepared[2],
                struct.Struct("<32sQ16s" + "".join(forms)).pack_into,
                _picker(places),
                tuple((i, each, places[i]) for i, each in enumerate(launch.arguments) if isinstance(each, TensorMap)),
            )
            (self._packing if launch.packs else self._call).append(step)

    def launch(
        self, pointers: Sequence[int], integers: tuple[int, ...], factors: tuple[float, ...], scratch: int = 0
    ) -> None:
        """`scratch` is the address of a workspace to use. Without one, it is allocated."""
        if self.workspace_bytes and not scratch:
            workspace = torch.empty(self.workspace_bytes, dtype=torch.uint8, device=self.device)
            scratch = workspace.data_ptr()
        self._run(self._call, (*pointers, scratch, *factors, *self._numbers))

    def pack(self, tensors: Mapping[str, torch.Tensor | None]) -> None:
        """Fill the inputs that the kernel packs. `tensors` has those, and the weights that they are made of."""
        pointers = (0 if (each := tensors[name]) is None else each.data_ptr() for name in self._packing_names)
        self._run(self._packing, (*pointers, *self._numbers))

    def _run(self, steps: list[_Step], values: tuple[float, ...]) -> None:
        memory, config, _, context, context_reference = launch_buffer.parts
        self._get_context(context_reference)
        if context.value != self._context_address:  # a new thread, or another device is current
            with self._made_current():
                return self._run(steps, values)
        stream = current_stream(self.device)
        for function, geometry, attributes, write, pick, tensor_maps in steps:
            write(memory, 0, geometry, stream, attributes, *pick(values))
            arguments = launch_buffer.arguments
            if tensor_maps:
                arguments = type(arguments).from_buffer_copy(arguments)
                encoded = {place: _encoded(each, values[operand]) for place, each, operand in tensor_maps}
                for place, descriptor in encoded.items():
                    arguments[place] = ctypes.addressof(descriptor)
            if status := self._launch(config, function, arguments, None):
                checked((self._driver.CUresult(status),))
        return None


@lru_cache(4096)
def _encoded(tensor: TensorMap, address: int) -> "ctypes.Array[ctypes.c_char]":
    """The bytes of a parameter that starts with a CUtensorMap."""
    memory, rank = ctypes.create_string_buffer(PARAMETER_BYTES + 128), len(tensor.sizes)
    descriptor = (ctypes.c_char * PARAMETER_BYTES).from_buffer(memory, -ctypes.addressof(memory) % 128)
    wide, narrow = ctypes.c_uint64 * rank, ctypes.c_uint32 * rank
    whole = (tensor.data_type, rank, ctypes.c_void_p(address), wide(*tensor.sizes), wide(*tensor.strides))
    box = (narrow(*tensor.box), narrow(*[1] * rank), 0, tensor.swizzle, 2, 0)  # not interleaved; L2_128B; zeros outside
    checked((devices.driver().CUresult(_entry_point(b"cuTensorMapEncodeTiled")(descriptor, *whole, *box)),))
    return descriptor


def _picker(indices: list[int]) -> _Picker:
    return itemgetter(*indices) if len(indices) > 1 else lambda values: [values[index] for index in indices]


def only_as_checked(own: Launcher, other: Callable[[], Launcher], problem: Problem, contract: Contract) -> Launcher:
    """Launch `own` if a call is like those of its check, and otherwise `other()`. Raises ValueError if none can be.

    Such a call is dense and aligned, has no input that the kernel does not take, and has 1 for each such factor.
    """
    if contract.unserved:
        raise ValueError(f"{contract.unserved}, so it can be exported but serves no call")
    signature = contract.signature
    masks = [
        -1 if each.name in contract.absent else alignment_of(each) - 1 for each in (*signature.inputs, signature.output)
    ]
    ones = [index for index, name in enumerate(signature.factors) if name in contract.absent]
    unused = tuple(f"_stride_{name}" for name, size in problem.dims if size == 1)  # any value of these is dense
    pick = _picker([index for index, name in enumerate(signature.integers) if not name.endswith(unused)])
    dense = pick(tuple(signature.integers.values()))

    def launch(pointers: Sequence[int], integers: tuple[int, ...], factors: tuple[float, ...]) -> None:
        usual = pick(integers) == dense and not any(map(and_, pointers, masks))
        if ones and any(factors[index] != 1 for index in ones):
            usual = False
        (own if usual else other())(pointers, integers, factors)

    return launch
