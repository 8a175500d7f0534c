"""The search of a part of the configs. They are the trials, and their best meet the built-in winner in the final."""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace

from fp4tune.codegen.kernel import Config, config_text
from fp4tune.codegen.pins import Pins, checked_pins, has_pins, pinned_space
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.target import Target
from fp4tune.db.records import History, Winner, config_id
from fp4tune.families import get_family
from fp4tune.tuner.measure.measurer import Measurer, Time
from fp4tune.tuner.search.engine import Engine
from fp4tune.tuner.search.events import Event, Final
from fp4tune.tuner.search.ranking import fastest_first, sound_trials, valid_trials
from fp4tune.tuner.search.settings import Settings
from fp4tune.user_kernels.kernel import UserKernel, user_kernel

_BUILT_IN_RIVALS = 2  # of the fastest built-in trials, and as many of the shipped and nearby winners


def history_of(history: History, kernel: UserKernel | None) -> History:
    """With only the trials of one user's kernel or, for None, of the family's own kernels."""
    pairs = zip(history.trials, history.compilers, strict=True)
    kept = [(trial, used) for trial, used in pairs if _owner(trial.config) == (kernel and kernel.name)]
    return replace(history, trials=tuple(trial for trial, _ in kept), compilers=tuple(used for _, used in kept))


def own_space(kernel: UserKernel, problem: Problem, target: Target, pins: Pins) -> list[Config]:
    """The legal configs of a user's kernel that have the pins. First is the one that differs least from its file."""
    usual, pins = kernel.space(problem, target), checked_pins(pins, [kernel], kernel.path)
    configs = [each for each in usual if has_pins(each, pins)] or pinned_space(problem, target, [kernel], pins)
    first = min(configs, key=lambda each: sum(each[name] != value for name, value in usual[0].items()))
    return [first, *(each for each in configs if each is not first)]


def narrowed_space(measurer: Measurer, problem: Problem, settings: Settings) -> tuple[Pins, list[Config]]:
    """The checked pins, and the configs to search. Raises ValueError if there are none."""
    if own := settings.kernel:
        return checked_pins(settings.pins, [own], own.path), own_space(own, problem, measurer.target, settings.pins)
    family = get_family(problem.family)
    pins = checked_pins(settings.pins, family.kernels, family.name)
    if not (configs := [each for each in measurer.space(problem) if has_pins(each, pins)]):
        configs = pinned_space(problem, measurer.target, family.kernels, pins)
        if measurer.origin == "replayed":
            raise ValueError(f"the recording of {problem} has no config with {config_text(pins)}")
    return pins, configs


class PinnedEngine(Engine):
    _narrowed = True

    def __init__(self, measurer: Measurer, problem: Problem, history: History, settings: Settings) -> None:
        self._pins, self._configs = narrowed_space(measurer, problem, settings)
        super().__init__(measurer, problem, history_of(history, settings.kernel))
        self._settings = settings
        timed = fastest_first(valid_trials(history_of(history, None), self._key, measurer.compiler).values())
        nearby = self._nearby()
        rivals = [self._default, *(trial.config for trial in timed[:_BUILT_IN_RIVALS]), *nearby[:_BUILT_IN_RIVALS]]
        # The stored winner is the first rival, which keeps its place unless it is clearly beaten.
        rivals = [*([self._stored.config] if self._stored else []), *filter(self._runs, rivals)]
        self._rivals = {config_id(each): each for each in rivals}
        self._built = {name: measurer.build(config) for name, config in self._rivals.items()}

    def _is_searched(self, config: Config) -> bool:
        return has_pins(config, self._pins) and _owner(config) == _owner(self._configs[0])

    def _space(self) -> list[Config]:
        return self._configs

    def _openers(self) -> deque[Config]:
        return deque(config for config in self._configs[:1] if config_id(config) not in self._trials)

    def _explore(self, settings: Settings, started: float) -> Iterator[Event]:
        self._trials = {name: trial for name, trial in self._trials.items() if self._is_searched(trial.config)}
        yield from super()._explore(settings, started)

    def _finalists(self) -> list[Config]:
        """The rivals, the fastest few distinct binaries of the search, and its first config, which shows the gain."""
        failed = {name for name, trial in self._trials.items() if trial.us is None}
        first = [trial.config for trial in sound_trials(self._trials.values()) if trial.config == self._configs[0]]
        own = [*self._fastest(), *first]
        entrants = self._rivals | {config_id(config): config for config in own}
        # A stored winner whose trial is among the failed has been withdrawn.
        return [config for name, config in entrants.items() if name not in failed] if own else []

    def _judged(self, rivals: list[Config], times: list[Time], contest: bool) -> tuple[Final, int]:
        final, best = super()._judged(rivals, times, contest)
        searched = [place for place, config in enumerate(rivals) if self._is_searched(config)]
        own = best if best in searched else min(searched, key=lambda place: times[place].us)
        return replace(final, pinned=final.times[own] if self._pins else None), own if self._settings.promote else best

    def _conclude(self, winner: Winner, contest: bool) -> Iterator[Event]:
        if self._settings.promote:  # the user chose it, so it need not have been timed on an idle GPU
            yield winner
        else:
            yield from super()._conclude(winner, contest)


def _owner(config: Config) -> str | None:
    """The name of the user's kernel that a config is of, or None for a built-in one."""
    return own.name if (own := user_kernel(config)) else None
