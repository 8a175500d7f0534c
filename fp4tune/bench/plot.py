"""A bar chart of the results of `fp4tune bench`, drawn from their JSON form."""

import importlib.util
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fp4tune.errors import Fp4tuneError
from fp4tune.families import get_family
from fp4tune.files import require_output, write_atomically

_FORMATS = (".png", ".svg", ".pdf")
_COLOURS = {"fp4tune": "#c8442c", "yours": "#2c8c5a", "floor": "#33475b", "baseline": "#9db2c6"}


def require_plottable(path: Path) -> None:
    if path.suffix.lower() not in _FORMATS:
        raise ValueError(f"cannot tell what kind of picture {path} is: end its name in {' or '.join(_FORMATS)}")
    require_output(path)
    if not importlib.util.find_spec("matplotlib"):
        raise Fp4tuneError("a plot needs matplotlib: pip install 'fp4tune[report]'")


def plot(results: Sequence[Mapping[str, Any]], path: Path) -> None:
    """A panel for each shape, with a bar for each kernel that was timed."""
    from matplotlib.figure import Figure

    timed = [[kernel for kernel in each["kernels"] if kernel["us"]] for each in results]
    columns = min(len(results), 3 if len(results) in (3, 6) or len(results) > 8 else 2)
    rows, bars = -(-len(results) // columns), max(1, *map(len, timed))
    figure = Figure(figsize=(4.8 * columns, 0.6 + rows * (0.75 + 0.3 * bars)), layout="constrained")
    gpus = ", ".join(dict.fromkeys(each["gpu"] for each in results))
    figure.suptitle(f"Microseconds a call on {gpus}\n(shorter is faster)", fontsize=11, parse_math=False)
    for index, (result, kernels) in enumerate(zip(results, timed, strict=True), 1):
        axes = figure.add_subplot(rows, columns, index)
        times, colours = [each["us"] for each in kernels], [_COLOURS[each["kind"]] for each in kernels]
        axes.bar_label(axes.barh(range(len(times)), times, 0.72, color=colours), fmt="%.1f", padding=3, fontsize=9)
        axes.set_yticks(range(len(times)), [each["name"] for each in kernels], fontsize=9)
        axes.set(xticks=[], xlim=(0, 1.15 * max(times, default=1)), ylim=(bars - 0.4, -0.6))
        axes.tick_params(left=False)
        axes.spines[["top", "right", "bottom", "left"]].set_visible(False)
        axes.set_title(_title(result), fontsize=9.5, loc="left", parse_math=False)
    figure.savefig(image := io.BytesIO(), format=path.suffix[1:].lower(), dpi=150)
    write_atomically(path, image.getvalue())


def _title(result: Mapping[str, Any]) -> str:
    """An option is left out if it is off, or has the value that problems had before the option existed."""
    older = {option.name: option.older for option in get_family(result["family"]).options}
    shape = "x".join(map(str, result["shape"].values()))
    words = (
        name if value == "yes" else f"{name} {value}" if value.isdigit() else value
        for name, value in result["variant"].items()
        if value not in ("no", older[name])
    )
    return f"{result['family']} {shape}\n{', '.join(dict.fromkeys(words))}".strip()
