"""The stacks of an expert layer, as a problem or a call describes them."""

from dataclasses import replace
from functools import cache, lru_cache
from typing import NamedTuple

from fp4tune.codegen.problem import Problem
from fp4tune.families.moe.activations import require_activation
from fp4tune.families.packed import layout_of, shared_variant
from fp4tune.formats.layout import Layout

MOST_EXPERTS = 2048
MOST_TOP = 64
MOST_CHOICES = (1 << 30) - 1  # tokens x top, which the kernels count in an int
IN_FLOAT32 = "float32|"  # in front of a Description, this lets x be float32 on the CPU, which modules need


@lru_cache(1024)
def layouts_of(problem: Problem) -> tuple[Layout, Layout]:
    """The layout of the up stack, which the gate shares, and that of the down stack."""
    up = layout_of(problem)
    return up, replace(up, n=up.k, k=up.n)


def is_gated(problem: Problem) -> bool:
    return problem.option("gated") == "yes"


class Description(NamedTuple):
    """What a call's tensors do not tell. As text, it is the `layout` of its `Arguments`.

    The `compute` of up is that of the layer.
    """

    gate: Layout | None
    up: Layout
    down: Layout
    activation: str

    @staticmethod
    def of(problem: Problem) -> "Description":
        up, down = layouts_of(problem)
        return Description(up if is_gated(problem) else None, up, down, problem.option("activation"))

    @staticmethod
    @cache
    def parse(text: str) -> "Description":
        gate, up, down, activation = text.removeprefix(IN_FLOAT32).split("|", 3)
        return Description(Layout.parse(gate) if gate else None, Layout.parse(up), Layout.parse(down), activation)

    def __str__(self) -> str:
        return f"{self.gate or ''}|{self.up}|{self.down}|{self.activation}"

    def checked_variant(self) -> dict[str, str]:
        """The family's options for this layer, but for the dtype. Raises ValueError if its parts do not fit."""
        stacks = {"up": self.up, **({"gate": self.gate} if self.gate else {}), "down": self.down}
        for name, layout in stacks.items():
            if not layout.experts:
                raise ValueError(f"{name} must be a stack with an axis of experts, not of shape {list(layout.shape)}")
        experts, n, k = self.up.shape
        for name, layout in stacks.items():
            if list(layout.shape) != (wanted := [experts, k, n] if name == "down" else [experts, n, k]):
                raise ValueError(f"{name} must have shape {wanted} to match up, not {list(layout.shape)}")
        if experts > MOST_EXPERTS:
            raise ValueError(f"experts must be at most {MOST_EXPERTS}, not {experts}")
        require_activation(self.activation, gated=self.gate is not None)
        own = {"compute": self.up.compute, "activation": self.activation, "gated": "yes" if self.gate else "no"}
        return shared_variant(stacks) | own
