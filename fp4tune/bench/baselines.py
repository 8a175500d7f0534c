"""Other libraries' matrix products, which `fp4tune bench` compares with. Each says which ones it takes."""

import importlib.util
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fp4tune.accuracy import product
from fp4tune.bench.matmuls import Matmul
from fp4tune.checks import dtype_name
from fp4tune.codegen.target import Target
from fp4tune.families.nvfp4_operands import with_unsigned_scales
from fp4tune.formats import get_format
from fp4tune.formats.nibbles import unpack_nibbles
from fp4tune.formats.rounding import E4M3_LARGEST
from fp4tune.formats.swizzle import swizzle_scales

Call = Callable[[int], Tensor]  # runs on one of the copies of the weights, and returns the result
TOLERANCE = 1e-2  # of the result's norm: other libraries round weights, and some of them sums, to 16 bits
HUMMING_FORMATS: dict[str, dict[str, str]] = {  # what Humming calls our weight formats
    "nvfp4": {"dtype": "float4e2m1", "scale_dtype": "float8e4m3", "scale_2_type": "tensor"},
    "int4": {"dtype": "uint4"},
    "mxfp4": {"dtype": "float4e2m1", "scale_dtype": "float8e8m0"},
}


def require_close(name: str, result: Tensor, exact: Tensor) -> None:
    if not (error := float((result - exact).norm() / exact.norm())) < TOLERANCE:
        raise RuntimeError(f"{name}'s result is off by {error:.2g} of its norm")


def exact_product(x: Tensor, values: Tensor) -> Tensor:
    return product(x.double(), len(values), lambda rows: values[rows].double(), 0).exact


def cublas_call(x: Tensor, weight: Tensor, copies: int) -> Call:
    """x times the transpose of a matrix, or a batch of those."""
    weights, multiply = [weight.clone() for _ in range(copies)], torch.mm if x.dim() == 2 else torch.bmm
    out = x.new_empty(*x.shape[:-1], weight.shape[-2])
    return lambda i: multiply(x, weights[i].mT, out=out)


class Baseline(ABC):
    name: str
    formats: tuple[str, ...]  # the weight formats that it is given
    module = ""  # what it imports, besides torch
    package = ""  # what to install for that module

    def refusal(self, matmul: Matmul, target: Target) -> str | None:
        """Why it cannot run this product here, or None if it can."""
        if matmul.format not in self.formats:
            return f"fp4tune gives it only {' and '.join(get_format(name).label for name in self.formats)} weights"
        if matmul.state is None:
            return "it needs groups of weights that stay within a row"
        if reason := self._unsuited(matmul, matmul.state, target):
            return reason
        if self.module and not importlib.util.find_spec(self.module):
            return f"not installed: pip install {self.package}"
        return None

    def _unsuited(self, matmul: Matmul, state: dict[str, Tensor], target: Target) -> str | None:
        return None

    def dtype(self, matmul: Matmul) -> torch.dtype:
        return matmul.dtype

    def note(self, batch: Sequence[Matmul]) -> str:
        """How what is timed differs from the problem."""
        dtype = self.dtype(batch[0])
        notes = [f"in {dtype_name(dtype)}"] * (dtype != batch[0].x.dtype)
        return ", ".join(notes + [f"{len(batch)} calls"] * (len(batch) > 1))

    def weight_bytes(self, matmul: Matmul) -> int:
        assert matmul.state
        return matmul.state["codes"].nbytes + matmul.state["scales"].nbytes

    def checked_call(self, batch: Sequence[Matmul], copies: int) -> Callable[[int], Sequence[Tensor]]:
        """A function that runs a batch on one of some copies of its weights. Raises if a result is wrong."""
        call, exact = self._batch_call(batch, copies), list(map(self._exact, batch))
        for copy in (0, copies - 1):
            for result, wanted in zip(call(copy), exact, strict=True):
                require_close(self.name, result, wanted)
        return call

    def _exact(self, matmul: Matmul) -> Tensor:
        return exact_product(matmul.x, matmul.values)

    def _batch_call(self, batch: Sequence[Matmul], copies: int) -> Callable[[int], Sequence[Tensor]]:
        calls = [self._call(each, each.x.to(self.dtype(each)), each.state or {}, copies) for each in batch]
        return lambda i: [call(i) for call in calls]

    @abstractmethod
    def _call(self, matmul: Matmul, x: Tensor, state: dict[str, Tensor], copies: int) -> Call: ...


class Cublas(Baseline):
    name = "cuBLAS"

    def refusal(self, matmul: Matmul, target: Target) -> str | None:
        return None

    def note(self, batch: Sequence[Matmul]) -> str:
        return f"on {dtype_name(batch[0].dtype)} weights"

    def weight_bytes(self, matmul: Matmul) -> int:
        return 2 * matmul.values.numel()

    def _batch_call(self, batch: Sequence[Matmul], copies: int) -> Callable[[int], Sequence[Tensor]]:
        if len(batch) == 1:
            return super()._batch_call(batch, copies)
        x, weights = (torch.stack([getattr(each, name).to(each.dtype) for each in batch]) for name in ("x", "values"))
        call = cublas_call(x, weights, copies)
        return lambda i: call(i).unbind()

    def _call(self, matmul: Matmul, x: Tensor, state: dict[str, Tensor], copies: int) -> Call:
        return cublas_call(x, matmul.values.to(x.dtype), copies)


class CublasFp8(Baseline):
    """For problems that compute in FP8. With one scale for each operand, torch calls cuBLASLt."""

    name = "cuBLAS FP8"

    def refusal(self, matmul: Matmul, target: Target) -> str | None:
        return "it needs n and k to be multiples of 16" if any(size % 16 for size in matmul.values.shape) else None

    def note(self, batch: Sequence[Matmul]) -> str:
        return "on 8-bit weights, without the time to round x"

    def weight_bytes(self, matmul: Matmul) -> int:
        return matmul.values.numel()

    @staticmethod
    def _rounded(values: Tensor) -> tuple[Tensor, Tensor]:
        scale = values.abs().max().float() / E4M3_LARGEST
        return (values.float() / scale).to(torch.float8_e4m3fn), scale

    def _exact(self, matmul: Matmul) -> Tensor:
        """It is checked on the operands that it is given."""
        (x, x_scale), (weight, scale) = map(self._rounded, (matmul.x, matmul.values))
        return exact_product(x, weight) * x_scale * scale

    def _call(self, matmul: Matmul, x: Tensor, state: dict[str, Tensor], copies: int) -> Call:
        (rounded, x_scale), (weight, scale) = map(self._rounded, (x, matmul.values))
        weights = [weight.clone().T for _ in range(copies)]
        return lambda i: torch._scaled_mm(rounded, weights[i], x_scale, scale, out_dtype=x.dtype)


class TorchInt4(Baseline):
    name, formats = "torch INT4", ("int4",)

    def _unsuited(self, matmul: Matmul, state: dict[str, Tensor], target: Target) -> str | None:
        n, k = matmul.values.shape
        if not matmul.group_size or k % matmul.group_size or n % 8:
            return "it needs whole groups of 32, 64 or 128 weights, and a multiple of 8 rows"
        return None

    def dtype(self, matmul: Matmul) -> torch.dtype:
        return torch.bfloat16

    @staticmethod
    def scales_and_offsets(state: dict[str, Tensor]) -> Tensor:
        """Scales and offsets as [groups, n, 2]. The kernel computes each weight as (code - 8) * scale + offset."""
        scales = state["scales"].float()
        offsets = (8 - state["zero_points"].float()) * scales if "zero_points" in state else torch.zeros_like(scales)
        return torch.stack((scales, offsets), -1).transpose(0, 1).to(torch.bfloat16).contiguous()

    def _call(self, matmul: Matmul, x: Tensor, state: dict[str, Tensor], copies: int) -> Call:
        codes, pairs = state["codes"], self.scales_and_offsets(state)
        tiles = next(count for count in (8, 4, 2) if x.shape[1] % (16 * count) == 0)
        packed = torch._convert_weight_to_int4pack((codes << 4 | codes >> 4).contiguous(), tiles)  # high nibble first
        weights = [(packed.clone(), pairs.clone()) for _ in range(copies)]
        return lambda i: torch._weight_int4pack_mm(x, weights[i][0], matmul.group_size, weights[i][1])


class Humming(Baseline):
    """Written for humming-kernels 0.1.21.post1."""

    name, formats, module, package = "Humming", tuple(HUMMING_FORMATS), "humming", "humming-kernels"

    def _unsuited(self, matmul: Matmul, state: dict[str, Tensor], target: Target) -> str | None:
        format = get_format(matmul.format)
        if "zero_points" in state or matmul.group_size != format.group_sizes[0]:
            return f"of {format.label}, fp4tune gives it only groups of {format.group_sizes[0]} without zero points"
        return None

    def _call(self, matmul: Matmul, x: Tensor, state: dict[str, Tensor], copies: int) -> Call:
        """The kernel that Humming's own heuristics pick, on copies of the weight in its layout."""
        from humming.layer import HummingLayer
        from humming.tune import get_heuristics_config

        (n, k), layers = matmul.values.shape, []
        for _ in range(copies):
            config = {**HUMMING_FORMATS[matmul.format], "group_size": matmul.group_size}
            layer = HummingLayer(shape_n=n, shape_k=k, torch_dtype=x.dtype, weight_config=config).cuda()
            scales, dtype = state["scales"], layer.weight_scale.dtype
            tensors = {
                "weight": state["codes"].view(torch.int32),
                "weight_scale": scales.view(dtype) if scales.element_size() == 1 else scales.to(dtype),
            }
            if "global_scale" in state:
                tensors["weight_scale_2"] = state["global_scale"].reshape(1)
            layer.load_from_tensors({name: tensor.clone() for name, tensor in tensors.items()})
            layer.transform()
            layers.append(layer)
        ranges = get_heuristics_config(layers[0].humming_config)
        tuning = json.dumps(next(each for low, high, each in ranges if low < len(x) <= high))
        out = x.new_empty(len(x), n)

        def call(i: int) -> Tensor:
            layers[i](x, outputs=out, tuning_config=tuning)
            return out

        return call


class GemLite(Baseline):
    """Written for gemlite 0.6.0."""

    name, formats, module, package = "GemLite", ("nvfp4", "int4"), "gemlite", "gemlite"

    def _unsuited(self, matmul: Matmul, state: dict[str, Tensor], target: Target) -> str | None:
        if (k := matmul.x.shape[1]) % 32 or k % (matmul.group_size or k):
            return "it needs k to be a multiple of 32 and of the group size"
        return None

    def _call(self, matmul: Matmul, x: Tensor, state: dict[str, Tensor], copies: int) -> Call:
        from gemlite import DType, GemLiteLinear
        from gemlite.helper import A16W4_NVFP

        def new_layer() -> Callable[[Tensor], Tensor]:
            if matmul.format == "nvfp4":
                codes, scales, factor = state["codes"].clone(), state["scales"].clone(), 1 / state["global_scale"]
                maker = A16W4_NVFP(device=x.device, dtype=x.dtype)
                return maker.from_packed_weights(codes, scales=scales, meta_scale=factor)
            (n, k), dtype = matmul.values.shape, DType.BF16 if x.dtype == torch.bfloat16 else DType.FP16
            layer = GemLiteLinear(4, matmul.group_size or k, k, n, dtype, dtype)
            zeros = state["zero_points"].to(x.dtype) if "zero_points" in state else 8
            return layer.pack(unpack_nibbles(state["codes"]), state["scales"].to(x.dtype, copy=True), zeros)

        layers = [new_layer() for _ in range(copies)]
        return lambda i: layers[i](x)


class ScaledMm(Baseline):
    name, formats = "torch._scaled_mm", ("nvfp4",)

    def _unsuited(self, matmul: Matmul, state: dict[str, Tensor], target: Target) -> str | None:
        n, k = matmul.values.shape
        if matmul.x_quantized is None:
            return "it needs both operands in NVFP4"
        if not target.has("fp4_mma"):
            return f"{target.arch} has no FP4 tensor cores"
        return "it needs k to be a multiple of 32, and a multiple of 16 rows" if k % 32 or n % 16 else None

    def _call(self, matmul: Matmul, x: Tensor, state: dict[str, Tensor], copies: int) -> Call:
        assert matmul.x_quantized
        a, sfa = with_unsigned_scales(*matmul.x_quantized)
        b, sfb = with_unsigned_scales(state["codes"], state["scales"])
        a, sfa, sfb = a.view(torch.float4_e2m1fn_x2), swizzle_scales(sfa), swizzle_scales(sfb)
        weights = [(b.clone().view(a.dtype).T, sfb.clone()) for _ in range(copies)]
        return lambda i: torch._scaled_mm(a, weights[i][0], sfa, weights[i][1], out_dtype=x.dtype)


BASELINES: tuple[Baseline, ...] = (Cublas(), TorchInt4(), Humming(), GemLite(), ScaledMm())
