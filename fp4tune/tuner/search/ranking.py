"""Which stored trials still count, and which of two times is better."""

from collections.abc import Collection, Iterable

from fp4tune.codegen.code_hash import source_hash
from fp4tune.db.records import History, Key, Search, Trial, Winner, config_id
from fp4tune.families import get_family
from fp4tune.tuner.measure.measurer import Time

NOISE = 0.01  # the least gain for which a stored winner is replaced


def valid_trials(history: History, key: Key, compiler: str) -> dict[str, Trial]:
    """The latest trial of each config that was made with today's code and compiler, on an otherwise idle GPU."""
    family = get_family(key.problem.family)
    return {
        config_id(trial.config): trial
        for trial, used in zip(history.trials, history.compilers, strict=True)
        if used == compiler
        and not trial.disturbed
        and not family.illegal(key.problem, key.target, trial.config)
        and trial.source_hash == source_hash(key.problem, key.target, trial.config)
    }


def fastest_first(trials: Iterable[Trial]) -> list[Trial]:
    return sorted((trial for trial in trials if trial.us is not None), key=lambda trial: trial.us or 0.0)


def sound_trials(trials: Collection[Trial]) -> list[Trial]:
    """The timed trials, fastest first, but for those whose machine code has failed under another config."""
    failed = {trial.binary_hash for trial in trials if trial.us is None} - {""}
    return fastest_first(trial for trial in trials if trial.binary_hash not in failed)


def beats(challenger: Time, holder: Time) -> bool:
    """Whether the gain is more than noise."""
    return holder.us - challenger.us > max(NOISE * holder.us, (holder.spread_us + challenger.spread_us) / 2)


def winner_of(search: Search, trial: Trial, default_us: float | None) -> Winner:
    assert trial.us is not None
    return Winner(
        key=search.key,
        config=trial.config,
        us=trial.us,
        spread_us=trial.spread_us or 0.0,
        floor_us=search.floor_us,
        default_us=default_us,
        cold_l2=search.cold_l2,
        source_hash=trial.source_hash,
        compiler=search.compiler,
        driver=search.driver,
    )
