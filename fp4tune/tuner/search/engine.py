"""One problem's search, as a stream of events. It touches no store, so it can run in a thread or on another machine."""

import statistics
import time
import uuid
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import replace

from fp4tune.codegen.code_hash import source_hash
from fp4tune.codegen.kernel import Config, config_text
from fp4tune.codegen.problem import Problem
from fp4tune.db.records import UNSTEADY, History, Key, Search, Trial, Winner, config_id
from fp4tune.errors import Fp4tuneError
from fp4tune.families import get_family
from fp4tune.tuner.measure.measurer import Candidate, Measurer, Rejected, Time
from fp4tune.tuner.search.events import Disturbed, Event, Final, Notice, Started
from fp4tune.tuner.search.ranking import beats, fastest_first, sound_trials, valid_trials, winner_of
from fp4tune.tuner.search.settings import Settings

FINALISTS = 6  # besides the default and the stored winner
_NEIGHBOURS = 3
_EARLY_BUILDS = 32  # the most candidates to compile while the worker starts
_SPARE_SECONDS = 3.0  # kept from the budget, for starting Python and for ending the worker
_LAST_CHANCES = 8  # trials that may run over the budget while none has passed
_DRIFT = 1.4  # sharing the GPU with one other process about doubles every time


class Engine:
    _narrowed = False

    def __init__(self, measurer: Measurer, problem: Problem, history: History) -> None:
        measurer.begin(problem)
        self._measurer, self._problem, self._history = measurer, problem, history
        self._key, self._family = Key(problem, measurer.target, measurer.origin), get_family(problem.family)
        self._default = measurer.default(problem)
        stored = history.winner
        self._stored = stored if stored and stored.state != "failed" and self._runs(stored.config) else None
        self._trials: dict[str, Trial] = {}
        self._built: dict[str, Future[Candidate]] = {}  # so that the final need not wait for a free compiler
        self._seconds: deque[float] = deque(maxlen=32)  # how long the last measurements took
        self._disturbed = False

    def _runs(self, config: Config) -> bool:
        return not self._family.illegal(self._problem, self._key.target, config) and self._measurer.can_measure(config)

    def search(self, settings: Settings, started: float) -> Iterator[Event]:
        """`started` is when the budget began, by `time.monotonic`."""
        if not settings.fresh:
            self._trials = valid_trials(self._history, self._key, self._measurer.compiler)
        yield from self._explore(settings, started)
        yield from (Notice(text) for text in self._measurer.warnings())
        failure = None
        while rivals := self._finalists():
            if (failure := (yield from self._final(rivals))) is None:
                return
        first = failure or next(iter(self._trials.values()))
        raise Fp4tuneError(
            f"none of the {len(self._trials)} configs tried for {self._problem} passed. "
            f"{config_text(first.config)} was {first.outcome}: {first.detail}"
        )

    def verify(self) -> Iterator[Event]:
        """Check and time the stored winner again, beside the default, and put no other in its place."""
        if not self._stored:  # another process has withdrawn it
            return
        yield from self._start("verify", 0, 1, 1)
        yield from (Notice(text) for text in self._measurer.warnings())
        rivals = [self._stored.config, *([self._default] if self._default != self._stored.config else [])]
        while self._stored and (failure := (yield from self._final(rivals, contest=False))):
            rivals.remove(failure.config)

    def _start(self, sampler: str, seed: int, space: int, planned: int) -> Iterator[Event]:
        measurer, floor = self._measurer, self._measurer.floor()
        self._search = Search(
            uuid.uuid4().hex, self._key, sampler, seed, space, *floor, measurer.compiler, measurer.driver
        )
        yield Started(self._search, planned, tuple(self._trials.values()), self._narrowed)
        if percent := measurer.load_of_others():
            yield from self._disturbance(f"the GPU was {percent}% busy before the search began")

    def _disturbance(self, evidence: str) -> Iterator[Event]:
        if not self._disturbed:
            self._disturbed = True
            self._measurer.suspect_load()
            cure = "The next search measures these trials again"
            yield Disturbed(f"{evidence}, so something else seems to be using it. {cure}")

    def _space(self) -> list[Config]:
        return self._measurer.space(self._problem)

    def _nearby(self) -> list[Config]:
        """The shipped winner and those of other shapes that are worth a trial here."""
        runnable = filter(self._runs, self._history.neighbours)
        return [c for c in runnable if not self._family.kernel(c).wasteful(self._problem, self._key.target, c)]

    def _openers(self) -> deque[Config]:
        """The configs to try first, unless they were tried: the default, the stored winner and its neighbours'."""
        configs = [self._default, *([self._stored.config] if self._stored else []), *self._nearby()[:_NEIGHBOURS]]
        by_id = {config_id(config): config for config in configs if self._runs(config)}
        return deque(config for name, config in by_id.items() if name not in self._trials)

    def _explore(self, settings: Settings, started: float) -> Iterator[Event]:
        from fp4tune.tuner.search.samplers import make_sampler  # late, so that the worker starts while optuna loads

        measurer, space = self._measurer, self._space()
        planned, budget = settings.limits(len(space))
        if planned == len(space):  # trials from outside the space must not crowd out any inside it
            planned = len({*map(config_id, [*space, *self._openers()]), *self._trials})
        estimates = [self._family.estimate(self._problem, self._key.target, config) for config in space]
        sampler, openers = make_sampler(settings.sampler, space, settings.seed, estimates), self._openers()
        for trial in self._trials.values():
            sampler.tell(trial.config, trial.us)
        for config in openers:
            sampler.withhold(config)
        building: dict[Future[Candidate], Config] = {}
        # The most configs that the sampler may propose before it is told their times. A model knows much already.
        blind = max(4, planned // (3 if all(estimates) else 5))
        ahead = min(blind, measurer.lookahead)

        def build_more(wanted: int) -> None:
            while len(building) < wanted and len(self._trials) + len(building) < planned:
                if (config := openers.popleft() if openers else sampler.ask()) is None:
                    return
                building[measurer.build(config)] = config

        try:
            build_more(ahead)
            while not measurer.ready():
                build_more(min(_EARLY_BUILDS, blind, ahead + sum(future.done() for future in building)))
                time.sleep(0.02)
            yield from self._start(settings.sampler, settings.seed, len(space), planned)
            while building:
                left = budget - (time.monotonic() - started) - self._reserve()
                if left <= 0 and len(self._trials) < _LAST_CHANCES and not fastest_first(self._trials.values()):
                    left = 1.0  # run over the budget rather than end with no result
                if left <= 0:
                    return
                done = wait(building, min(left, 1.0), FIRST_COMPLETED).done
                if future := next((future for future in building if future in done), None):
                    trial = self._try(building.pop(future), future)
                    yield from self._noted(trial)
                    sampler.tell(trial.config, trial.us)
                    build_more(ahead)
        finally:
            for future in building:
                future.cancel()

    def _reserve(self) -> float:
        """The seconds to keep for the final, which times each of its entrants about three times as long as a trial."""
        if self._key.origin == "replayed":
            return 0.0
        return _SPARE_SECONDS + 3 * (FINALISTS + 3) * (statistics.median(self._seconds) if self._seconds else 0.0)

    def _trial(self, config: Config, result: Time | Rejected, binary_hash: str = "") -> Trial:
        hashes = source_hash(self._problem, self._key.target, config), binary_hash
        if isinstance(result, Rejected):
            return Trial(config, result.outcome, None, None, result.detail, *hashes)
        return Trial(config, "timed", result.us, result.spread_us, "", *hashes)

    def _try(self, config: Config, future: Future[Candidate]) -> Trial:
        binary_hash = ""
        try:
            candidate = future.result()
            self._built[config_id(config)] = future
            binary_hash = candidate.binary_hash
            if twin := next((t for t in self._trials.values() if binary_hash and t.binary_hash == binary_hash), None):
                own_hash = source_hash(self._problem, self._key.target, config)
                detail = twin.detail or f"the same binary as {config_text(twin.config)}"
                return replace(twin, config=config, source_hash=own_hash, detail=detail, at=time.time())
            best, before = fastest_first(self._trials.values())[:1], time.monotonic()
            measured = self._measurer.measure(candidate, best[0].us if best else None)
            self._seconds.append(time.monotonic() - before)
            return self._trial(config, measured, binary_hash)
        except Rejected as error:
            return self._trial(config, error, binary_hash)

    def _noted(self, trial: Trial) -> Iterator[Event]:
        self._trials[config_id(trial.config)] = trial
        yield trial
        if trial.us is None and self._stored and trial.config == self._stored.config:
            withdrawn, self._stored = replace(self._stored, state="failed", at=time.time()), None
            yield withdrawn
            yield Notice(f"the stored winner no longer serves. It was {trial.outcome}: {trial.detail}")

    def _fastest(self) -> list[Config]:
        """A config of each of the fastest few distinct binaries."""
        distinct: dict[str, Config] = {}
        for trial in sound_trials(self._trials.values()):
            distinct.setdefault(trial.binary_hash or config_id(trial.config), trial.config)
        return list(distinct.values())[:FINALISTS]

    def _finalists(self) -> list[Config]:
        """The stored winner if there is one, the default, and the fastest few distinct binaries."""
        failed = {trial.binary_hash or name for name, trial in self._trials.items() if trial.us is None}

        def binary(config: Config) -> str:
            trial = self._trials.get(config_id(config))
            return (trial and trial.binary_hash) or config_id(config)

        rivals: dict[str, Config] = {}
        stored = [self._stored.config] if self._stored else []
        for config in (*stored, self._default, *self._fastest()):
            if config in stored or (self._runs(config) and binary(config) not in failed):
                rivals.setdefault(config_id(config) if config == self._default else binary(config), config)
        return list(rivals.values())

    def _final(self, rivals: list[Config], contest: bool = True) -> Generator[Event, None, Trial | None]:
        """Check the rivals again and time them in turns. Yield the winner, or return the trial of one that failed.

        A stored winner is the first rival. Without `contest` it wins whatever the times are.
        """
        candidates: list[Candidate] = []
        try:
            futures = [self._built.get(config_id(config)) or self._measurer.build(config) for config in rivals]
            candidates += (future.result() for future in futures)
            times, floor_us = self._measurer.final(candidates)
        except Rejected as error:
            assert error.config
            binary_hash = next((each.binary_hash for each in candidates if each.config == error.config), "")
            trial = self._trial(error.config, error, binary_hash)
            yield from self._noted(trial)
            return trial
        final, best = self._judged(rivals, times, contest)
        yield final
        if times[best].spread_us > UNSTEADY * times[best].us:
            yield from self._disturbance("the GPU's times are unsteady")
        if not 1 / _DRIFT < floor_us / (before := self._search.floor_us) < _DRIFT:
            yield from self._disturbance(f"the GPU's read floor went from {before:.2f} to {floor_us:.2f} us")
        default_us = next((t.us for t, config in zip(times, rivals, strict=True) if config == self._default), None)
        winner = winner_of(self._search, self._trial(rivals[best], times[best]), default_us)
        yield from self._conclude(replace(winner, floor_us=floor_us), contest)
        return None

    def _judged(self, rivals: list[Config], times: list[Time], contest: bool) -> tuple[Final, int]:
        """The result of a final, and the place of its winner among the rivals."""
        best = min(range(len(times)), key=lambda i: times[i].us)
        if self._stored and not (contest and beats(times[best], times[0])):
            best = 0
        return Final(tuple((config, each.us) for config, each in zip(rivals, times, strict=True))), best

    def _conclude(self, winner: Winner, contest: bool) -> Iterator[Event]:
        stored = self._stored
        if self._disturbed and stored and (not contest or stored.status == "ok"):
            yield Notice("the stored winner stays, with its earlier time")
            yield replace(stored, held_back=False)  # it has just passed, whatever its time was
        elif self._disturbed:
            yield replace(winner, state="disturbed")
        else:
            yield replace(winner, state=stored.state) if stored and not contest else winner
