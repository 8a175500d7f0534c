"""Which config to try next. A sampler proposes only configs of its space, and none of them twice."""

import math
import random
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import optuna

from fp4tune.codegen.kernel import Config
from fp4tune.db.records import config_id


class InOrder:
    """The exhaustive sampler, and the bookkeeping of the others."""

    def __init__(self, space: Sequence[Config], seed: int) -> None:
        self._space = space
        self._index = {config_id(config): i for i, config in enumerate(space)}
        self._untried = np.ones(len(space), dtype=bool)
        self._random = random.Random(seed)

    def _pick(self, untried: np.ndarray) -> int:
        return int(untried[0])

    def ask(self) -> Config | None:
        untried = np.flatnonzero(self._untried)
        if not len(untried):
            return None
        config = self._space[self._pick(untried)]
        self.withhold(config)
        return config

    def withhold(self, config: Config) -> None:
        """Never propose this config: it is being tried already."""
        if (i := self._index.get(config_id(config))) is not None:
            self._untried[i] = False

    def tell(self, config: Config, us: float | None) -> None:
        """A config's time, or None if it failed."""
        self.withhold(config)


class AtRandom(InOrder):
    def _pick(self, untried: np.ndarray) -> int:
        return int(self._random.choice(untried))


class Guided(AtRandom):
    """Optuna's TPE names a point among all settings of the knobs, and the nearest untried config is taken.

    Few of those points are legal and TPE repeats itself, so asking again until one fits would take most of the time.
    """

    _RANDOM_TRIALS = 12

    def __init__(self, space: Sequence[Config], seed: int) -> None:
        super().__init__(space, seed)
        values: dict[str, set[Any]] = {}
        for config in space:
            for name, value in self._named(config).items():
                values.setdefault(name, set()).add(value)
        self._values = {name: sorted(each) for name, each in values.items() if len(each) > 1}
        self._distributions: dict[str, optuna.distributions.BaseDistribution] = {
            name: optuna.distributions.IntDistribution(0, len(each) - 1)
            if isinstance(each[0], int)
            else optuna.distributions.CategoricalDistribution(range(len(each)))
            for name, each in self._values.items()
        }
        self._points = [self._point(config) for config in space]
        self._places = {name: np.array([point.get(name, -1) for point in self._points]) for name in self._values}
        self._kernels = np.array([config["kernel"] for config in space])
        self._told = 0
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        with warnings.catch_warnings(action="ignore"):
            sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=1, multivariate=True, group=True)
            self._study = optuna.create_study(sampler=sampler)
        optuna.logging.set_verbosity(verbosity)

    @staticmethod
    def _named(config: Config) -> dict[str, Any]:
        """Two kernels' knobs of one name are different parameters."""
        return {name if name == "kernel" else f"{config['kernel']}.{name}": value for name, value in config.items()}

    def _point(self, config: Config) -> dict[str, int]:
        named = self._named(config)
        return {name: values.index(named[name]) for name, values in self._values.items() if name in named}

    def _pick(self, untried: np.ndarray) -> int:
        if self._told < self._RANDOM_TRIALS:
            return super()._pick(untried)
        trial = self._study.ask()

        def suggest(name: str) -> int:
            count = len(self._values[name])
            if isinstance(self._values[name][0], int):
                return trial.suggest_int(name, 0, count - 1)
            return trial.suggest_categorical(name, range(count))

        kernel = self._values["kernel"][suggest("kernel")] if "kernel" in self._values else self._kernels[0]
        distance = np.zeros(len(untried))
        for name, values in self._values.items():
            if name.startswith(f"{kernel}."):
                steps = np.abs(self._places[name][untried] - suggest(name))
                distance += steps if isinstance(values[0], int) else steps > 0
        distance[self._kernels[untried] != kernel] = math.inf
        self._study.tell(trial, state=optuna.trial.TrialState.FAIL)  # it is the config taken that TPE learns from
        return super()._pick(untried[distance == distance.min()])

    def tell(self, config: Config, us: float | None) -> None:
        super().tell(config, us)
        if (i := self._index.get(config_id(config))) is not None:
            point = self._points[i]
            distributions = {name: self._distributions[name] for name in point}
            value = math.inf if us is None else us  # TPE learns nothing from a trial that is marked as failed
            self._study.add_trial(optuna.trial.create_trial(params=point, distributions=distributions, value=value))
            self._told += 1


def make_sampler(name: str, space: Sequence[Config], seed: int) -> InOrder:
    return {"optuna": Guided, "random": AtRandom, "exhaustive": InOrder}[name](space, seed)
