"""The only writer of a search's events: it commits each as it comes, and keeps what an interruption needs."""

from dataclasses import replace

from fp4tune.codegen.problem import Problem
from fp4tune.db.records import SERVING, Trial, Winner, config_id
from fp4tune.db.store import Store
from fp4tune.families import get_family
from fp4tune.runtime import choice
from fp4tune.tuner.measure.measurer import Time
from fp4tune.tuner.search.events import Disturbed, Event, Final, Notice, Observer, Run, Started
from fp4tune.tuner.search.ranking import beats, sound_trials, winner_of
from fp4tune.user_kernels.kernel import user_kernel


class TrialWriter:
    def __init__(self, store: Store, problems: list[Problem], observer: Observer | None = None) -> None:
        self.store, self._observer = store, observer
        self.runs = {problem: Run(problem) for problem in problems}

    def note(self, problem: Problem, event: Event | Exception) -> None:
        """Store an event of a problem's search. An exception ends that search, and no other."""
        run = self.runs[problem]
        if isinstance(event, Started):
            run.started, run.trials = event, {config_id(trial.config): trial for trial in event.resumed}
            run.disturbed = False
        elif isinstance(event, Trial):
            assert run.started
            event = run.trials[config_id(event.config)] = event.marked_disturbed() if run.disturbed else event
            self.store.add_trials(run.started.search, [event])
        elif isinstance(event, Notice):
            run.notices.append(event.text)
            if isinstance(event, Disturbed):
                assert run.started
                run.disturbed = True
                self.store.mark_disturbed(run.started.search)
        elif isinstance(event, Final):
            run.final = event
        elif isinstance(event, Winner):
            (self.store.settle if run.waiting else self.store.put_winner)(event)
            run.winner = None if event.state == "failed" else event
            choice.look_again()
        else:
            run.error = event
        if self._observer:
            self._observer(run, event)

    def keep_best_so_far(self) -> None:
        """For each search that has not ended, store its fastest trial unless the stored winner is as good."""
        for run in self.runs.values():
            ranked = sound_trials(run.trials.values())
            if run.winner or not run.started or run.started.narrowed or not ranked:
                continue
            if user_kernel(ranked[0].config):  # a stored winner, which only a final can confirm
                continue
            key = run.started.search.key
            default = run.trials.get(config_id(get_family(key.problem.family).default(key.problem, key.target)))
            best = winner_of(run.started.search, ranked[0], default.us if default else None)
            best = replace(best, state="disturbed" if run.disturbed else "interrupted")
            stored = self.store.winner(key)
            if stored and stored.status in SERVING:
                again = run.trials.get(config_id(stored.config))
                held = (
                    Time(again.us, again.spread_us or 0.0) if again and again.us else Time(stored.us, stored.spread_us)
                )
                if run.disturbed or not beats(Time(best.us, best.spread_us), held):
                    continue
            self.note(run.problem, best)
