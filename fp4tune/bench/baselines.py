"""The kernels that `fp4tune bench` compares with. Each says which matrix products it takes."""

import importlib.util
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fp4tune.bench import peers
from fp4tune.bench.matmuls import Matmul
from fp4tune.bench.peers import Call
from fp4tune.checks import dtype_name
from fp4tune.codegen.target import Target
from fp4tune.families import get_family
from fp4tune.formats.nibbles import unpack_nibbles
from fp4tune.formats.swizzle import swizzle_scales
from fp4tune.formats.weight import QuantizedWeight


class Baseline(ABC):
    name: str
    module = ""  # that it needs, beyond torch
    package = ""  # that brings the module

    def refusal(self, matmul: Matmul, target: Target) -> str | None:
        """Why it cannot run this product here, or None if it can."""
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

    def prepare(self, batch: Sequence[Matmul], copies: int) -> Callable[[int], Sequence[Tensor]]:
        """A function that runs a batch on one of some copies of its weights, and returns each result."""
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

    def prepare(self, batch: Sequence[Matmul], copies: int) -> Callable[[int], Sequence[Tensor]]:
        if len(batch) == 1:
            return super().prepare(batch, copies)
        x, weights = (torch.stack([getattr(each, name).to(each.dtype) for each in batch]) for name in ("x", "values"))
        call = peers.cublas_call(x, weights, copies)
        return lambda i: call(i).unbind()

    def _call(self, matmul: Matmul, x: Tensor, state: dict[str, Tensor], copies: int) -> Call:
        return peers.cublas_call(x, matmul.values.to(x.dtype), copies)


class TorchInt4(Baseline):
    name = "torch INT4"

    def _unsuited(self, matmul: Matmul, state: dict[str, Tensor], target: Target) -> str | None:
        n, k = matmul.values.shape
        if matmul.format != "int4":
            return "it takes only INT4 weights"
        if matmul.group_size < 0 or k % matmul.group_size or n % 8:
            return "it needs whole groups of 32, 64 or 128 weights, and a multiple of 8 rows"
        return None

    def dtype(self, matmul: Matmul) -> torch.dtype:
        return torch.bfloat16

    def _call(self, matmul: Matmul, x: Tensor, state: dict[str, Tensor], copies: int) -> Call:
        # It wants the high nibble first, and a weight is (code - 8) * scale + offset.
        codes, scales, group = state["codes"], state["scales"].float(), matmul.group_size
        tiles = next(count for count in (8, 4, 2) if x.shape[1] % (16 * count) == 0)
        packed = torch._convert_weight_to_int4pack((codes << 4 | codes >> 4).contiguous(), tiles)
        offsets = (8 - state["zero_points"].float()) * scales if "zero_points" in state else torch.zeros_like(scales)
        pairs = torch.stack((scales, offsets), -1).transpose(0, 1).to(x.dtype).contiguous()
        weights = [(packed.clone(), pairs.clone()) for _ in range(copies)]
        return lambda i: torch._weight_int4pack_mm(x, weights[i][0], group, weights[i][1])


class Humming(Baseline):
    name, module, package = "Humming", "humming", "humming-kernels"

    def _unsuited(self, matmul: Matmul, state: dict[str, Tensor], target: Target) -> str | None:
        if "zero_points" in state or matmul.group_size != peers.HUMMING_FORMATS[matmul.format]["group_size"]:
            return "of INT4, fp4tune gives it only groups of 128 without zero points"
        return None

    def _call(self, matmul: Matmul, x: Tensor, state: dict[str, Tensor], copies: int) -> Call:
        if matmul.format == "int4":
            state = state | {"scales": state["scales"].to(x.dtype)}
        layer = get_family("linear").problem((len(x), *matmul.values.shape), weights=matmul.format, dtype=x.dtype)
        return peers.Humming(layer, QuantizedWeight.from_state_dict(state), copies).call(x)


class GemLite(Baseline):
    """Written for gemlite 0.6.0."""

    name, module, package = "GemLite", "gemlite", "gemlite"

    def _unsuited(self, matmul: Matmul, state: dict[str, Tensor], target: Target) -> str | None:
        if (k := matmul.x.shape[1]) % 32 or k % abs(matmul.group_size):
            return "it needs k to be a multiple of 32 and of the group size"
        return None

    def _call(self, matmul: Matmul, x: Tensor, state: dict[str, Tensor], copies: int) -> Call:
        from gemlite import DType, GemLiteLinear
        from gemlite.helper import A16W4_NVFP

        def layer() -> Callable[[Tensor], Tensor]:
            codes, scales, (n, k) = state["codes"].clone(), state["scales"].clone(), matmul.values.shape
            if matmul.format == "nvfp4":
                maker = A16W4_NVFP(device=x.device, dtype=x.dtype)
                return maker.from_packed_weights(codes, scales=scales, meta_scale=1 / state["global_scale"])
            dtype = DType.BF16 if x.dtype == torch.bfloat16 else DType.FP16
            empty = GemLiteLinear(4, k if matmul.group_size < 0 else matmul.group_size, k, n, dtype, dtype)
            zeros = state["zero_points"].to(x.dtype) if "zero_points" in state else 8
            return empty.pack(unpack_nibbles(codes), scales.to(x.dtype), zeros)

        layers = [layer() for _ in range(copies)]
        return lambda i: layers[i](x)


class ScaledMm(Baseline):
    name = "torch._scaled_mm"

    def _unsuited(self, matmul: Matmul, state: dict[str, Tensor], target: Target) -> str | None:
        n, k = matmul.values.shape
        if matmul.x_nvfp4 is None:
            return "it needs both operands in NVFP4"
        if not target.has("fp4_mma"):
            return f"{target.arch} has no FP4 tensor cores"
        return "it needs k to be a multiple of 32, and a multiple of 16 rows" if k % 32 or n % 16 else None

    def _call(self, matmul: Matmul, x: Tensor, state: dict[str, Tensor], copies: int) -> Call:
        assert matmul.x_nvfp4
        a, sfa = matmul.x_nvfp4[0].view(torch.float4_e2m1fn_x2), swizzle_scales(matmul.x_nvfp4[1])
        sfb = swizzle_scales(state["scales"])
        weights = [(state["codes"].clone().view(a.dtype).T, sfb.clone()) for _ in range(copies)]
        return lambda i: torch._scaled_mm(a, weights[i][0], sfa, weights[i][1], out_dtype=x.dtype)


BASELINES: tuple[Baseline, ...] = (Cublas(), TorchInt4(), Humming(), GemLite(), ScaledMm())
