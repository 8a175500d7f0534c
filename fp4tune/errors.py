"""Failures that are not bad arguments. Those raise ValueError or TypeError."""

import logging
from functools import cache


class Fp4tuneError(RuntimeError):
    """Something that the user can mend. The message names the cause."""


class NoGpuError(Fp4tuneError):
    """There is no GPU that fp4tune can use."""


class CompileError(Fp4tuneError):
    """NVRTC rejected a source."""


class CudaError(Fp4tuneError):
    """The CUDA driver reported a failure."""


class WrongResult(Fp4tuneError):
    """A kernel does not match the reference."""


@cache
def warn_once(message: str) -> None:
    logging.getLogger("fp4tune").warning("fp4tune: %s", message)
