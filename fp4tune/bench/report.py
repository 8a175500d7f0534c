"""One self-contained HTML page about the searches in a store."""

import base64
import io
import itertools
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from fp4tune.codegen.kernel import config_text
from fp4tune.db.reader import Reader
from fp4tune.db.records import Key, Search, Trial, Winner, config_id
from fp4tune.errors import Fp4tuneError
from fp4tune.runtime.building import resources_of
from fp4tune.tuner.search.ranking import fastest_first
from fp4tune.user_kernels.kernel import user_kernel

_INK, _ACCENT, _MUTED = "#33475b", "#c8442c", "#9db2c6"
_MOST_FAILURES = 20


@dataclass(frozen=True)
class KnobEffect:
    """The best time with each value of a knob, as a multiple of the best time of its kernel."""

    name: str
    ratios: dict[Any, float]
    counts: dict[Any, int]

    @property
    def slowdown(self) -> float:
        """The slowdown that this knob's worst value causes, with the other knobs at their best."""
        return max(self.ratios.values())


def knob_effects(trials: Iterable[Trial]) -> list[KnobEffect]:
    """The knobs that were tried with several values, ordered by how much they change the time."""
    timed = [(trial.config, trial.us) for trial in trials if trial.us]
    several = len({config["kernel"] for config, _ in timed}) > 1
    times: dict[str, dict[Any, list[float]]] = defaultdict(lambda: defaultdict(list))
    for config, us in timed:
        for name, value in config.items():
            times[f"{config['kernel']}: {name}" if several and name != "kernel" else name][value].append(us)
    effects = []
    for name, by_value in times.items():
        if len(by_value) > 1:
            best = min(map(min, by_value.values()))
            values = sorted(by_value, key=lambda value: (isinstance(value, str), value))
            ratios = {value: min(by_value[value]) / best for value in values}
            effects.append(KnobEffect(name, ratios, {value: len(by_value[value]) for value in values}))
    return sorted(effects, key=lambda effect: -effect.slowdown)


def _chart(draw: Callable[[Any], None]) -> str:
    """A chart as an SVG image in a data: URL, so that the page needs no other file."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise Fp4tuneError("a report needs matplotlib: pip install 'fp4tune[report]'") from None
    figure = Figure(figsize=(5.2, 3.1))
    figure.subplots_adjust(left=0.12, right=0.97, bottom=0.15, top=0.89)
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    draw(axes)
    axes.legend(frameon=False, ncols=4, loc="lower center", bbox_to_anchor=(0.5, 1), fontsize=9, columnspacing=1)
    figure.savefig(image := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"


def _plain_log_ticks(axis: Any, low: float, high: float) -> None:
    steps = (1, 2, 5) if high > 20 * low else (1, 1.5, 2, 3, 5, 7) if high > 2.5 * low else None
    if steps:
        powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
        ticks = [step * 10.0**power for power in powers for step in steps]
    else:
        from matplotlib.ticker import MaxNLocator

        ticks = list(MaxNLocator(6, steps=[1, 2, 5, 10]).tick_values(low, high))
    ticks = [tick for tick in ticks if 0.95 * low <= tick <= 1.05 * high]
    axis.set_ticks(ticks, [f"{tick:g}" for tick in ticks])
    axis.set_ticks([], minor=True)


def _progress_chart(runs: Sequence[Sequence[Trial]], floor_us: float) -> str:
    numbered = [(number, trial.us) for number, trial in enumerate(itertools.chain(*runs), 1) if trial.us]
    numbers, times = zip(*numbered, strict=True)

    def draw(axes: Any) -> None:
        axes.plot(numbers, times, ".", color=_MUTED, markersize=5, label="trial")
        axes.step(numbers, list(itertools.accumulate(times, min)), where="post", color=_ACCENT, label="best so far")
        axes.axhline(floor_us, color=_INK, linestyle="--", linewidth=1, label="read floor")
        for i, end in enumerate(itertools.accumulate(map(len, runs[:-1]))):
            axes.axvline(end + 0.5, color=_INK, linestyle=":", linewidth=1, label=None if i else "resumed")
        axes.set(xlabel="trial", ylabel="microseconds", yscale="log")
        axes.xaxis.get_major_locator().set_params(integer=True)
        _plain_log_ticks(axes.yaxis, min(floor_us, *times), max(floor_us, *times))

    return _chart(draw)


def _spread_chart(times: Sequence[float], floor_us: float, winner: Winner | None) -> str:
    ratios = [us / floor_us for us in times]
    low, high = min(1.0, *ratios) / 1.02, max(1.0, *ratios) * 1.02

    def draw(axes: Any) -> None:
        axes.hist(ratios, [low * (high / low) ** (i / 40) for i in range(41)], color=_MUTED)
        axes.axvline(1, color=_INK, linestyle="--", linewidth=1, label="read floor")
        if winner:
            axes.axvline(winner.us / floor_us, color=_ACCENT, label="winner")
        if winner and winner.default_us:
            axes.axvline(winner.default_us / floor_us, color=_INK, linestyle=":", label="default")
        axes.set(xlabel="time / read floor", ylabel="configs", xscale="log")
        axes.yaxis.get_major_locator().set_params(integer=True)
        _plain_log_ticks(axes.xaxis, low, high)

    return _chart(draw)


def _fastest_of_each_user_kernel(trials: Iterable[Trial]) -> list[Trial]:
    fastest: dict[str, Trial] = {}
    for trial in fastest_first(trial for trial in trials if user_kernel(trial.config)):
        fastest.setdefault(trial.config["kernel"], trial)
    return list(fastest.values())


def _section(store: Reader, key: Key, searches: list[Search]) -> dict[str, Any]:
    winner, runs = store.winner(key), [store.trials(search) for search in searches]
    latest = list({config_id(trial.config): trial for trial in itertools.chain(*runs)}.values())
    times = [trial.us for trial in latest if trial.us]
    floor_us = winner.floor_us if winner else searches[-1].floor_us
    return {
        "key": key,
        "winner": winner,
        "searches": searches,
        "outcomes": Counter(trial.outcome.replace("_", " ") for trial in latest),
        "median_ratio": statistics.median(times) / floor_us if times else None,
        "progress": _progress_chart(runs, floor_us) if times else None,
        "spread": _spread_chart(times, floor_us, winner) if times else None,
        "own_kernels": _fastest_of_each_user_kernel(latest),
        "effects": knob_effects(latest),
        "failures": [trial for trial in latest if trial.us is None][:_MOST_FAILURES],
    }


def report(store: Reader, wanted: Callable[[Key], bool]) -> str:
    searches: dict[Key, list[Search]] = defaultdict(list)
    for search in store.searches():
        if wanted(search.key):
            searches[search.key].append(search)
    if not searches:
        raise Fp4tuneError(f"{store.path} holds no search to report on: run `fp4tune search --shape ...` first")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    template = environment.from_string(Path(__file__).with_name("report.html.j2").read_text(encoding="utf-8"))
    sections = [_section(store, *each) for each in searches.items()]
    with ThreadPoolExecutor() as pool:  # a winner that was tuned on another machine must be compiled
        winners = [each["winner"] for each in sections]
        used = pool.map(lambda each: each and resources_of(each.key.problem, each.key.target, each.config), winners)
        sections = [section | {"resources": each} for section, each in zip(sections, used, strict=True)]
    return template.render(sections=sections, config_text=config_text)
