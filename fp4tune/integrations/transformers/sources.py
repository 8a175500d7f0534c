"""The matrices of a checkpoint that fp4tune reads itself, and gathering those of experts by the module they go to."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fp4tune.checkpoints.checkpoint import Checkpoint
from fp4tune.checkpoints.layer import Expanded, Layer
from fp4tune.integrations.torch import stacked_experts

# The matrices that a name of one expert's layer stands for. "gate", "up" and "down" are those of fp4tune's Experts.
ROLES: dict[str, tuple[str, ...]] = {role: (role,) for role in ("gate", "up", "down")}
ROLES |= {"gate_proj": ("gate",), "up_proj": ("up",), "down_proj": ("down",), "gate_up_proj": ("gate", "up")}
ROLES |= {"w1": ("gate",), "w3": ("up",), "w2": ("down",)}
ONE_EXPERT = re.compile(r"(?P<module>.+)\.(?P<expert>\d+)\.(?P<leaf>\w+)\.weight")
ALL_EXPERTS = re.compile(r"(?P<module>.+)\.(?P<leaf>\w+)")


class Plain:
    """An unquantized tensor that goes into one parameter with quantized ones. It reads as a quantized layer does."""

    format = "float"

    def __init__(self, checkpoint: Checkpoint, key: str, rows: slice = slice(None)) -> None:
        self._checkpoint, self._key, self._rows = checkpoint, key, rows
        self.name, self.keys = key.removesuffix(".weight"), {key}
        first, *others = checkpoint.headers[key].shape
        self.shape = (len(range(first)[rows]), *others)
        self.bias_key = bias if (bias := f"{self.name}.bias") in checkpoint.headers else None

    def rows(self, rows: slice) -> "Plain":
        return Plain(self._checkpoint, self._key, rows)

    def bias(self) -> Tensor | None:
        return None if self.bias_key is None else self._checkpoint.tensor(self.bias_key)[self._rows]

    def expand(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        return self._checkpoint.tensor(self._key)[self._rows].to(device, dtype, copy=True)


StoredMatrix = Layer | Expanded | Plain


class ExpertSources:
    """The checkpoint's matrix for each role and expert of one module of stacked experts."""

    def __init__(self, module: Any) -> None:
        self.module, self.parts = module, stacked_experts.parts_of(module)
        self.count = len(module.down_proj)
        self.matrices: dict[str, dict[int, StoredMatrix]] = defaultdict(dict)
        self.stored: list[StoredMatrix] = []  # as the checkpoint has them, before they are cut

    def shape(self, roles: tuple[str, ...]) -> tuple[int, int]:
        """The shape of one expert's matrices for some roles, together."""
        parameter, rows = self.parts[roles[0]]
        _, n, k = stacked_experts.stack_of(self.module, parameter).shape
        return len(roles) * len(range(n)[rows]), k

    def add(self, source: StoredMatrix, roles: tuple[str, ...], matrices: Mapping[int, StoredMatrix]) -> str | None:
        """Take the matrices of one stored layer, by expert. If they do not fit, return the reason."""
        self.stored.append(source)
        for expert, matrix in matrices.items():
            if matrix.shape != (implied := self.shape(roles)):
                return f"the shapes disagree: it is {list(matrix.shape)}, but config.json implies {list(implied)}"
            if expert >= self.count:
                return f"config.json implies only {self.count} experts"
            for role in roles:
                if expert in self.matrices[role]:
                    return f"{self.matrices[role][expert].name} holds the same matrix"
                self.matrices[role][expert] = matrix.rows(self.parts[role].rows) if len(roles) > 1 else matrix
        return None

    def roles_in(self, parameter: str) -> list[str]:
        return [role for role, part in self.parts.items() if part.parameter == parameter]

    def in_order(self, role: str) -> list[StoredMatrix]:
        return [self.matrices[role][expert] for expert in range(self.count)]

    def dense(self, parameter: str, dtype: torch.dtype, device: torch.device) -> Tensor:
        """A whole parameter in floats."""
        tensor = torch.empty(getattr(self.module, parameter).shape, dtype=dtype, device=device)
        stack = tensor.mT if stacked_experts.flag(self.module, "is_transposed") else tensor
        for role in self.roles_in(parameter):
            for matrix, source in zip(stack, self.in_order(role), strict=True):
                matrix[self.parts[role].rows] = source.expand(dtype, device)
        return tensor

    def bias(self, parameter: str, dtype: torch.dtype, device: torch.device) -> Tensor:
        tensor = torch.empty(getattr(self.module, f"{parameter}_bias").shape, dtype=dtype, device="cpu")
        for role in self.roles_in(parameter):
            for row, source in zip(tensor, self.in_order(role), strict=True):
                row[self.parts[role].rows] = source.bias()
        return tensor.to(device)
