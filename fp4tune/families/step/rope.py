"""What lies between the q/k/v product and attention: the norms of q and k, RoPE, and the write to the KV cache."""

from __future__ import annotations

from dataclasses import replace
from types import MappingProxyType

from fp4tune.accuracy import ACCUMULATION, Expected
from fp4tune.checks import dtype_name, require_dtype, require_shape
from fp4tune.codegen.family import Option
from fp4tune.codegen.kernel import Config, Knob, Launch, Schedule, TemplateKernel
from fp4tune.codegen.operands import Arguments, Binding, Operand, Signature
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target
from fp4tune.families.packed import DTYPE
from fp4tune.families.step.common import VECTOR, StepFamily, element_of, random_operand, require_like, require_rows
from fp4tune.integers import ceil_div
from fp4tune.lazy_torch import Tensor, torch

_BLOCK_SIZE = 16  # of the example's caches
_MOST_HEADS = 65535  # the limit of the grid's second axis
_MOST_SLOTS = 2**32 - 1  # the kernel divides a slot's number in 32 bits


class Heads(TemplateKernel):
    """Some lanes of a warp hold one head in their registers."""

    name = "heads"
    template = "step/rope.cu.j2"
    knobs = (Knob("threads", (64, 128, 256), "in a block, which takes some heads of one token"),)

    def schedule(self, problem: Problem, target: Target, config: Config) -> Schedule:
        blocks = ceil_div(_all_heads(problem) * _lanes(problem), config["threads"])
        return Schedule((Launch("rope", (problem["m"], blocks, 1), config["threads"], overlap=target.has("pdl")),))


class Rope(StepFamily):
    """k is the size of a head. A call's layout is the number of KV heads."""

    name = "rope"
    summary = "out = qkv with q and k normalized and rotated; k and v also go to the KV cache"
    dimensions = MappingProxyType({"m": None, "k": None, "heads": None, "kv_heads": None})
    options = (DTYPE, Option("angles", ("16-bit", "float32"), "the type of the cosines and sines"))
    kernels = (Heads(),)
    longest_row = 32 * 2 * VECTOR  # a warp's

    def validate(self, problem: Problem) -> Problem:
        if problem["k"] % (2 * VECTOR):
            raise ValueError(f"the size of a head must be a multiple of {2 * VECTOR}, not {problem['k']}")
        if _all_heads(problem) > _MOST_HEADS:
            raise ValueError(f"q, k and v must have at most {_MOST_HEADS} heads together, not {_all_heads(problem)}")
        return super().validate(problem)

    def signature(self, problem: Problem) -> Signature:
        m, k, kv_heads, element = problem["m"], problem["k"], problem["kv_heads"], element_of(problem)
        angle, size = _angle(problem)
        qkv = Operand("qkv", element, "[tokens][HEADS + 2 * KV_HEADS][K]", 2 * m * _all_heads(problem) * k, 16)
        slot, blocks = kv_heads * k, m // _BLOCK_SIZE + 1
        angles, cache = "[angle_rows][K / 2]", "[blocks][block_size][KV_HEADS][K]; or null"
        inputs = (
            replace(qkv, copied=True),
            *(Operand(name, angle, angles, size * (m + 1) * k // 2, 16) for name in ("cos", "sin")),
            Operand("positions", "i64", "[tokens]: rows of cos and sin; or null, for 0, 1, 2...", 8 * m, 8, True),
            *(Operand(f"{x}_weight", element, "[K]; or null, for no norm", 2 * k, 16, True, copied=True) for x in "qk"),
            Operand("slots", "i64", "[tokens]: block * block_size + place; or null, for no caches", 8 * m, 8, True),
            *(
                Operand(name, element, cache, 2 * blocks * _BLOCK_SIZE * slot, 16, True, written=True)
                for name in ("key_cache", "value_cache")
            ),
        )
        integers = {"tokens": m, "angle_rows": m + 1, "angle_stride": k // 2, "blocks": blocks}
        integers |= {"block_size": _BLOCK_SIZE, "block_stride": _BLOCK_SIZE * slot, "slot_stride": slot}
        return Signature(inputs, replace(qkv, name="out"), integers | {"head_stride": k}, ("eps",))

    def flops(self, problem: Problem) -> int:
        return 7 * problem["m"] * (problem["heads"] + problem["kv_heads"]) * problem["k"]

    def default(self, problem: Problem, target: Target) -> Config:
        return {"kernel": Heads.name, "threads": 128}

    def template_values(self, problem: Problem) -> dict[str, object]:
        return super().template_values(problem) | {"angle": _angle(problem)[0], "lanes": _lanes(problem)}

    def bind(self, arguments: Arguments, out: Tensor | None) -> Binding:
        qkv, cos, sin, positions, q_weight, k_weight, slots, key_cache, value_cache = arguments.inputs
        require_rows("qkv", qkv)
        kv_heads = int(str(arguments.layout))
        if qkv.dim() != 3 or not 0 < 2 * kv_heads < qkv.shape[1]:
            wanted = f"[tokens, heads + 2 * kv_heads, k] with kv_heads = {kv_heads}"
            raise ValueError(f"qkv must have shape {wanted}, and some heads of each kind, not {list(qkv.shape)}")
        tokens, all_heads, k = qkv.shape
        require_dtype("cos", cos, dtype_name(qkv.dtype), "float32")
        _require_alike({"cos": cos, "sin": sin}, (*cos.shape[:1], k // 2), cos.dtype)
        if cos.shape[0] < (tokens if positions is None else 1):
            raise ValueError(f"cos and sin have {cos.shape[0]} rows, which are too few for these tokens")
        for name, tensor in ("positions", positions), ("slots", slots):
            require_like(name, tensor, (tokens,), torch.int64)
        for name, tensor in ("q_weight", q_weight), ("k_weight", k_weight):
            require_like(name, tensor, (k,), qkv.dtype)
        sizes = {"heads": all_heads - 2 * kv_heads, "kv_heads": kv_heads}
        angles = "float32" if cos.dtype == torch.float32 else "16-bit"
        binding = self._binding(qkv[:, 0], out, qkv.shape, qkv.dtype, sizes, angles=angles)
        paging = _paging(slots, key_cache, value_cache, (kv_heads, k), qkv.dtype)
        return replace(binding, integers=(*binding.integers, cos.shape[0], cos.stride(0), *paging))

    def example(self, problem: Problem, generator: torch.Generator) -> Arguments:
        m, k, kv_heads, device = problem["m"], problem["k"], problem["kv_heads"], generator.device
        qkv, blocks = random_operand(problem, generator, m, _all_heads(problem), k), m // _BLOCK_SIZE + 1
        angles = 7 * torch.rand(m + 1, k // 2, generator=generator, device=device)
        dtype = torch.float32 if problem.option("angles") == "float32" else qkv.dtype
        positions, slots = (
            torch.randperm(count, generator=generator, device=device)[:m] for count in (m + 1, blocks * _BLOCK_SIZE)
        )
        weights = (random_operand(problem, generator, k) for _ in "qk")
        caches = (qkv.new_zeros(blocks, _BLOCK_SIZE, kv_heads, k) for _ in "kv")
        inputs = (qkv, angles.cos().to(dtype), angles.sin().to(dtype), positions, *weights, slots, *caches)
        return Arguments(inputs, (0.125,), str(kv_heads))

    def expected(self, arguments: Arguments) -> Expected:
        qkv, *tables, positions, q_weight, k_weight = arguments.inputs[:6]
        q, k, v = _parts(qkv.double(), arguments)
        rows = torch.arange(len(qkv), device=qkv.device) if positions is None else positions
        has_angles = (rows >= 0) & (rows < len(tables[0]))
        cos, sin = (each[rows * has_angles].double().where(has_angles[:, None], torch.nan)[:, None] for each in tables)
        q, k = (
            x if weight is None else x * (x.square().mean(-1, keepdim=True) + arguments.factors[0]).rsqrt() * weight
            for x, weight in ((q, q_weight), (k, k_weight))
        )
        low, high = torch.cat((q, k), 1).chunk(2, -1)
        terms = torch.cat((low * cos, high * cos), -1), torch.cat((-high * sin, low * sin), -1)
        slack = ACCUMULATION * (terms[0].abs() + terms[1].abs())
        return Expected(torch.cat((terms[0] + terms[1], v), 1), torch.cat((slack, torch.zeros_like(v)), 1))

    def reference(self, arguments: Arguments) -> Tensor:
        """This writes the caches too."""
        qkv, *_, slots, key_cache, value_cache = arguments.inputs
        result = self.expected(arguments).exact.to(qkv.dtype)
        if slots is not None:
            blocks, block_size = key_cache.shape[:2]
            kept = (slots >= 0) & (slots < blocks * block_size)
            for cache, part in zip((key_cache, value_cache), _parts(result[kept], arguments)[1:], strict=True):
                cache[slots[kept] // block_size, slots[kept] % block_size] = part
        return result


def _all_heads(problem: Problem) -> int:
    return problem["heads"] + 2 * problem["kv_heads"]


def _lanes(problem: Problem) -> int:
    """For one head. It is a power of two, so that they can add up its squares by shuffles."""
    return 1 << (problem["k"] // (2 * VECTOR) - 1).bit_length()


def _angle(problem: Problem) -> tuple[str, int]:
    return ("float", 4) if problem.option("angles") == "float32" else (element_of(problem), 2)


def _parts(qkv: Tensor, arguments: Arguments) -> tuple[Tensor, ...]:
    kv_heads = int(str(arguments.layout))
    return tuple(qkv.tensor_split([-2 * kv_heads, -kv_heads], 1))


def _paging(
    slots: Tensor | None, keys: Tensor | None, values: Tensor | None, slot: tuple[int, int], dtype: torch.dtype
) -> tuple[int, ...]:
    """The caches' number of blocks, the slots in a block, and the strides of a block, a slot and a head."""
    if slots is None and keys is None and values is None:
        return (0,) * 5
    if slots is None or keys is None or values is None:
        raise ValueError("slots, key_cache and value_cache go together: pass all or none")
    if keys.dim() != 4:
        raise ValueError(f"key_cache must have shape [blocks, block_size, kv_heads, k], not {list(keys.shape)}")
    blocks, block_size = keys.shape[:2]
    _require_alike({"key_cache": keys, "value_cache": values}, (blocks, block_size, *slot), dtype)
    if blocks * block_size > _MOST_SLOTS:
        raise ValueError(f"key_cache must have at most {_MOST_SLOTS} slots, not {blocks * block_size}")
    return blocks, block_size, *keys.stride()[:3]


def _require_alike(tensors: dict[str, Tensor], shape: tuple[int, ...], dtype: torch.dtype) -> None:
    """Two operands that the kernel reaches with one set of strides, 16 bytes at a time."""
    found = set()
    for name, tensor in tensors.items():
        require_dtype(name, tensor, dtype_name(dtype))
        require_shape(name, tensor, shape, "to match qkv")
        *outer, inner = (stride for size, stride in zip(shape, tensor.stride(), strict=True) if size != 1)
        if inner != 1 or any(stride * tensor.element_size() % 16 for stride in outer):
            raise ValueError(
                f"{name} must have dense rows, a multiple of 16 bytes apart, not strides {tensor.stride()}"
            )
        found.add(tuple(map(int, outer)))
    if len(found) > 1:
        raise ValueError(f"{' and '.join(tensors)} must have the same strides")
