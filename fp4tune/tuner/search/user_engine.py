"""The search of a user's kernel, which may crash or have a race."""

import time
from collections.abc import Iterator
from dataclasses import replace

from fp4tune.codegen.kernel import Config, config_text
from fp4tune.db.records import Trial
from fp4tune.errors import Fp4tuneError
from fp4tune.tuner.measure.measurer import RACE, Time
from fp4tune.tuner.search.engine import Engine
from fp4tune.tuner.search.events import Event, Final, Notice
from fp4tune.tuner.search.pinned_engine import PinnedEngine
from fp4tune.tuner.search.ranking import fastest_first
from fp4tune.tuner.search.settings import Settings
from fp4tune.user_kernels.kernel import UserKernel

_MOST_CRASHES = 3  # before any config has passed. Each costs a new worker


class UserEngine(PinnedEngine):
    @property
    def _kernel(self) -> UserKernel:
        assert self._settings.kernel
        return self._settings.kernel

    def _judged(self, rivals: list[Config], times: list[Time], contest: bool) -> tuple[Final, int]:
        """A kernel that the dispatcher cannot launch is timed beside the others, and one of those wins."""
        final, best = super()._judged(rivals, times, contest)
        if not self._kernel.unserved(self._problem, self._key.target):
            return final, best
        if not (others := [place for place, each in enumerate(rivals) if each["kernel"] != self._kernel.name]):
            raise Fp4tuneError(f"every built-in config of {self._problem} in the final failed its check")
        _, best = Engine._judged(self, [rivals[i] for i in others], [times[i] for i in others], contest)
        return final, others[best]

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
        if settings.promote and (reason := self._kernel.unserved(self._problem, self._key.target)):
            raise ValueError(f"{self._kernel.path} cannot be the winner, since {reason}: export it with --kernel")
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
