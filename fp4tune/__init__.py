"""An autotuner and code generator for 4-bit GPU kernels.

Names load on first use, so that importing the package loads neither torch nor optuna.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fp4tune.importing import import_after

__version__ = "0.2.0"

_HOMES = {
    "Fp4tuneError": "errors",
    "add_rms_norm": "runtime.step",
    "add_shared_expert": "runtime.step",
    "explain": "runtime.explain",
    "int4_gemv": "runtime.ops",
    "linear": "runtime.ops",
    "linear8": "runtime.step",
    "linear16": "runtime.step",
    "load_model": "integrations.transformers.loading",
    "moe": "runtime.moe",
    "nn": "nn",
    "nvfp4_dual_gemm": "runtime.ops",
    "nvfp4_gemv": "runtime.ops",
    "precompile": "integrations.torch.precompiling",
    "quantize": "formats.quantize",
    "quantize_model": "integrations.torch.converting",
    "quantize_nvfp4": "formats.quantize",
    "QuantizedWeight": "formats.weight",
    "read_experts": "checkpoints.reading",
    "read_weights": "checkpoints.reading",
    "rms_norm": "runtime.step",
    "rope": "runtime.step",
    "route": "runtime.step",
    "swiglu": "runtime.ops",
    "swizzle_scales": "formats.swizzle",
    "unswizzle_scales": "formats.swizzle",
    "search": "tuner.api",
    "use_store": "runtime.choice",
}
__all__ = sorted(_HOMES)

if TYPE_CHECKING:
    from fp4tune import nn as nn
    from fp4tune.checkpoints.reading import read_experts as read_experts
    from fp4tune.checkpoints.reading import read_weights as read_weights
    from fp4tune.errors import Fp4tuneError as Fp4tuneError
    from fp4tune.formats.quantize import quantize as quantize
    from fp4tune.formats.quantize import quantize_nvfp4 as quantize_nvfp4
    from fp4tune.formats.swizzle import swizzle_scales as swizzle_scales
    from fp4tune.formats.swizzle import unswizzle_scales as unswizzle_scales
    from fp4tune.formats.weight import QuantizedWeight as QuantizedWeight
    from fp4tune.integrations.torch.converting import quantize_model as quantize_model
    from fp4tune.integrations.torch.precompiling import precompile as precompile
    from fp4tune.integrations.transformers.loading import load_model as load_model
    from fp4tune.runtime.choice import use_store as use_store
    from fp4tune.runtime.explain import explain as explain
    from fp4tune.runtime.moe import moe as moe
    from fp4tune.runtime.ops import int4_gemv as int4_gemv
    from fp4tune.runtime.ops import linear as linear
    from fp4tune.runtime.ops import nvfp4_dual_gemm as nvfp4_dual_gemm
    from fp4tune.runtime.ops import nvfp4_gemv as nvfp4_gemv
    from fp4tune.runtime.ops import swiglu as swiglu
    from fp4tune.runtime.step import add_rms_norm as add_rms_norm
    from fp4tune.runtime.step import add_shared_expert as add_shared_expert
    from fp4tune.runtime.step import linear8 as linear8
    from fp4tune.runtime.step import linear16 as linear16
    from fp4tune.runtime.step import rms_norm as rms_norm
    from fp4tune.runtime.step import rope as rope
    from fp4tune.runtime.step import route as route
    from fp4tune.tuner.api import search as search

# A saved program needs the operators before it calls anything in fp4tune, and the command line starts without torch.
import_after("torch", "fp4tune.runtime.operators")
import_after("transformers.modeling_utils", "fp4tune.integrations.transformers.save_hook")


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fp4tune' has no attribute {name!r}")
    home = import_module(f"fp4tune.{_HOMES[name]}")
    value = globals()[name] = home if name == "nn" else getattr(home, name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
