"""`fp4tune bench --vllm`: its options, and its tables."""

import re
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Annotated, Any

from typer import Option

from fp4tune.cli.printing import print_json, print_table, say
from fp4tune.errors import Fp4tuneError
from fp4tune.integrations.vllm.benchmark import Figures, Workload, compare, engine_arguments, merged
from fp4tune.integrations.vllm.options import read_options
from fp4tune.paths import user_path

_TABLES: dict[str, Any] = {"tokens_per_s": ("tokens a second", max), "busy_us": ("GPU busy, us a step", min)}
_ROW = "Repeat it for more engines."
Model = Annotated[
    str | None, Option("--vllm", metavar="MODEL", help="Time a whole model in vLLM's engine, with fp4tune and without.")
]
Engine = Annotated[
    list[str] | None,
    Option(metavar="ARGUMENTS", help="With --vllm: arguments of vllm.LLM for every engine, such as load_format=dummy."),
]
Stock = Annotated[
    list[str] | None,
    Option(metavar="ARGUMENTS", help=f"With --vllm: those of an engine without fp4tune, such as model=FP8. {_ROW}"),
]
Ours = Annotated[
    list[str] | None, Option(metavar="ARGUMENTS", help=f"With --vllm: those of an engine with fp4tune. {_ROW}")
]
Batches = Annotated[str | None, Option(metavar="LIST", help="With --vllm: the batch sizes. Default: 1,16,64.")]
Prefill = Annotated[
    int | None, Option(metavar="N", min=0, help="With --vllm: the tokens of a prompt, or 0 for none. Default: 2048.")
]
SideBySide = Annotated[
    bool, Option("--side-by-side", help="With --vllm: start all engines at once, and time them in turn.")
]
Serve = Annotated[
    bool, Option("--serve", help="With --vllm: start each engine with vllm serve, and time it over HTTP.")
]
Limit = Annotated[
    float | None,
    Option(metavar="SECONDS", min=1, help="With --vllm: the time that an engine has to start. Default: 1800."),
]
Profile = Annotated[bool, Option("--profile", help="With --vllm: also list each engine's busiest kernels.")]


def bench_vllm(
    model: str,
    *,
    engine: Sequence[str] = (),
    stock: Sequence[str] = ("",),
    ours: Sequence[str] = ("",),
    batches: str = "1,16,64",
    prefill: int = 2048,
    side_by_side: bool = False,
    serve: bool = False,
    limit: float = 1800,
    profile: bool = False,
    json: bool = False,
) -> int:
    """The exit status."""
    sizes = re.split(r"[,;\s]+", batches.strip(" ,;[]"))
    if not all(re.fullmatch(r"[1-9][0-9]{0,4}", size) for size in sizes):
        raise ValueError(f"bad batch sizes {batches!r}: write positive whole numbers, such as 1,16,64")
    workload = Workload(tuple(sorted(set(map(int, sizes)))), prefill, side_by_side, serve)
    results = [_engine(model, "stock", engine, each) for each in stock]
    results += [_engine(model, "fp4tune", engine, each) for each in ours]
    if not find_spec("vllm"):
        raise Fp4tuneError("--vllm needs vLLM, which is not installed")
    for place, figures in compare([each["arguments"] for each in results], workload, limit):
        results[place] |= figures
        say(_progress(results[place]["name"], figures))
    if json:
        print_json(results)
    else:
        _print_tables(results, profile)
    return int(any("error" in each for each in results))


def _engine(model: str, side: str, common: Sequence[str], own: str) -> Figures:
    arguments = merged({"model": model}, engine_arguments(*common, own))
    if side == "stock" and arguments.get("quantization") == "fp4tune":
        raise ValueError("a stock engine cannot have quantization=fp4tune: give that engine's arguments to --ours")
    if side == "fp4tune" and arguments.setdefault("quantization", "fp4tune") != "fp4tune":
        raise ValueError(
            f"quantization={arguments['quantization']} is for an engine without fp4tune: give it to --stock"
        )
    read_options(arguments.get("additional_config"))
    if (name := str(arguments["model"])).startswith(("/", ".", "~")):  # anything else may be on the Hub
        if not user_path(name).exists():
            raise ValueError(f"there is no model at {name}")
        name = str(user_path(name))
    return {"name": f"{side} {own}".strip(), "side": side, "arguments": arguments | {"model": name}}


def _progress(name: str, figures: Figures) -> str:
    if "error" in figures:
        return f"error: {name}: {figures['error']}"
    if "start_s" in figures:
        weights, peak = _gib(figures["weights_bytes"]), _gib(figures["loading_peak_bytes"])
        return f"{name}: started in {figures['start_s']:.0f} s, with {weights} GiB of weights and a peak of {peak}"
    key = next(key for key in _TABLES if key in figures)
    return f"{name}: {_TABLES[key][0]}: " + ", ".join(f"{each:,.0f} at {case}" for case, each in figures[key].items())


def _print_tables(results: list[Figures], profile: bool) -> None:
    for key, (title, best) in _TABLES.items():
        if not (measured := [each for each in results if key in each]):
            continue
        cases, rows = list(measured[0][key]), []
        rivals = [each[key] for each in measured if each["side"] == "stock"]
        for each in measured:
            rows.append([each["name"], *(f"{each[key][case]:,.0f}" for case in cases)])
            if each["side"] == "fp4tune" and rivals:
                ratios = (each[key][case] / (best(rival[case] for rival in rivals) or float("nan")) for case in cases)
                rows.append(["  over the best stock", *(f"{ratio:.2f}" for ratio in ratios)])
        print_table([title, *cases], rows)
        print()
    if floors := [_over_floor(each) for each in results if "floor_us" in each and "batch 1" in each["busy_us"]]:
        print_table(("batch 1", "floor, us", "step / floor", "GPU busy / floor"), floors)
        print()
    keys = ("weights_bytes", "loading_peak_bytes", "kv_cache_bytes")
    if costs := [[r["name"], *(_gib(r[k]) for k in keys), f"{r['start_s']:.0f}"] for r in results if "start_s" in r]:
        print_table(("engine", "weights, GiB", "peak of loading, GiB", "KV cache, GiB", "start, s"), costs)
    for each in results if profile else ():
        for case, kernels in each.get("kernels_us", {}).items():
            print()
            print_table(("us", f"{each['name']}, {case}"), [(f"{us:.1f}", name[:110]) for name, us in kernels.items()])


def _over_floor(figures: Figures) -> list[str]:
    floor, times = figures["floor_us"], (1e6 / figures["tokens_per_s"]["batch 1"], figures["busy_us"]["batch 1"])
    return [figures["name"], f"{floor:,.0f}", *(f"{us / floor:.2f}" for us in times)]


def _gib(size: Any) -> str:
    return "-" if size is None else f"{size / 2**30:.3f}"
