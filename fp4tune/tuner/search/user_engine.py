"""The search of a user's kernel. Its configs are the trials, and its best meet the built-in winner in the final."""

import time
from collections import deque
from collections.abc import Iterator
from dataclasses import replace

from fp4tune.codegen.kernel import Config, config_text
from fp4tune.codegen.problem import Problem
from fp4tune.db.records import History, Trial, config_id
from fp4tune.errors import Fp4tuneError
from fp4tune.tuner.measure.measurer import RACE, Measurer
from fp4tune.tuner.search.engine import Engine
from fp4tune.tuner.search.events import Event, Notice
from fp4tune.tuner.search.ranking import fastest_first, sound_trials, valid_trials
from fp4tune.tuner.search.settings import Settings
from fp4tune.user_kernels.kernel import UserKernel, user_kernel

_BUILT_IN_RIVALS = 2  # of the fastest built-in trials, and as many of the shipped and nearby winners
_MOST_CRASHES = 3  # before any config has passed. Each costs a new worker


def history_of(history: History, kernel: UserKernel | None) -> History:
    """With only the trials of one user's kernel or, for None, of the family's own kernels."""
    wanted = kernel and kernel.name
    pairs = zip(history.trials, history.compilers, strict=True)
    kept = [(trial, used) for trial, used in pairs if ((own := user_kernel(trial.config)) and own.name) == wanted]
    return replace(history, trials=tuple(trial for trial, _ in kept), compilers=tuple(used for _, used in kept))


class UserEngine(Engine):
    def __init__(self, measurer: Measurer, problem: Problem, history: History, kernel: UserKernel) -> None:
        super().__init__(measurer, problem, history_of(history, kernel))
        self._kernel, self._configs = kernel, kernel.space(problem, measurer.target)
        timed = fastest_first(valid_trials(history_of(history, None), self._key, measurer.compiler).values())
        nearby = self._nearby()
        rivals = [self._default, *(trial.config for trial in timed[:_BUILT_IN_RIVALS]), *nearby[:_BUILT_IN_RIVALS]]
        # The stored winner is the first rival, which keeps its place unless it is clearly beaten.
        self._rivals = {config_id(each): each for each in [*([self._stored.config] if self._stored else []), *rivals]}
        self._built = {name: measurer.build(config) for name, config in self._rivals.items()}

    def _space(self) -> list[Config]:
        return self._configs

    def _openers(self) -> deque[Config]:
        return deque(config for config in self._configs[:1] if config_id(config) not in self._trials)

    def _noted(self, trial: Trial) -> Iterator[Event]:
        yield from super()._noted(trial)
        yield from self._refuse_races()
        lost = [each for each in self._trials.values() if each.outcome in ("crashed", "timed_out")]
        if trial in lost and len(lost) >= _MOST_CRASHES and not fastest_first(self._trials.values()):
            raise Fp4tuneError(
                f"{len(lost)} configs of {self._kernel.path} crashed or hung on {self._problem}, and none has passed. "
                f"{config_text(lost[0].config)} {lost[0].outcome.replace('_', ' ')}: {lost[0].detail}"
            )

    def _explore(self, settings: Settings, started: float) -> Iterator[Event]:
        yield from self._refuse_races()  # among the stored trials
        yield from super()._explore(settings, started)

    def _refuse_races(self) -> Iterator[Event]:
        """One config's race ends the search, since the others of the same source may have passed by luck."""
        racy = [trial for trial in self._trials.values() if trial.detail.startswith(RACE)]
        if not (trial := next((each for each in racy if each.config["kernel"] == self._kernel.name), None)):
            return
        if self._stored and self._stored.config["kernel"] == self._kernel.name:
            yield replace(self._stored, state="failed", at=time.time())
            yield Notice("the stored winner no longer serves, as another config of its kernel has a race")
        knobs = config_text({name: value for name, value in trial.config.items() if name != "kernel"})
        raise Fp4tuneError(
            f"{self._kernel.path} is wrong on {self._problem}{knobs and f' with {knobs}'}: "
            + trial.detail.replace("; [", "\n  [")
            + "\nNo config of it can win. Mend the race or, if it lies in such configs alone, rule them out with "
            "`fp4tune require`."
        )

    def _finalists(self) -> list[Config]:
        """The rivals, the user's fastest few distinct binaries, and the first config, which shows the gain."""
        failed = {name for name, trial in self._trials.items() if trial.us is None}
        first = [trial.config for trial in sound_trials(self._trials.values()) if trial.config == self._configs[0]]
        own = [*self._fastest(), *first]
        entrants = self._rivals | {config_id(config): config for config in own}
        # A stored winner whose trial is among the failed has been withdrawn.
        return [config for name, config in entrants.items() if name not in failed] if own else []
