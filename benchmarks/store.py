"""The store under strain: eight writers at once, SIGKILL at random moments, and a first dispatch from a huge file.

python benchmarks/store.py      (needs no GPU; the times that it stores are placeholders, in a temporary folder)
"""

import contextlib
import multiprocessing
import random
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.synchronize import Barrier
from pathlib import Path

from fp4tune.codegen.problem import Problem, Shape
from fp4tune.codegen.target import Target
from fp4tune.db.reader import Reader
from fp4tune.db.records import Key, Search, Trial, Winner, config_id
from fp4tune.db.store import Store
from fp4tune.families import DEFAULT_FAMILY, get_family
from fp4tune.runtime import choice
from fp4tune.tuner.measure.measurer import Floor
from fp4tune.tuner.measure.recording import Recording, Sweep

FAMILY, TARGET = get_family(DEFAULT_FAMILY), Target("Placeholder", "sm_90a", 132)
PROBLEM = FAMILY.problem("7168x16384")
SPAWN = multiprocessing.get_context("spawn")


def add(store: Store, problem: Problem, trials: int) -> None:
    key, config = Key(problem, TARGET), FAMILY.default(problem, TARGET)
    search = Search(str(problem), key, "random", 0, 100, 1.0, True, "", "")
    for _ in range(trials):
        store.add_trials(search, [Trial(config, "timed", 1.0, 0.0, "", "0" * 16, "0" * 16)])
    store.put_winner(Winner(key, config, 1.0, 0.0, 1.0, 1.0, True, "", "", ""))


def write(path: Path, rank: int, barrier: Barrier) -> None:
    barrier.wait()
    with Store(path) as store:
        add(store, FAMILY.problem((1 + rank, 256)), 200)


def eight_writers(path: Path) -> bool:
    barrier = SPAWN.Barrier(8)
    writers = [SPAWN.Process(target=write, args=(path, rank, barrier)) for rank in range(8)]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    with Reader(path) as store:
        errors, rows = sum(writer.exitcode != 0 for writer in writers), store.counts()["trials"]
    print(f"Eight writers of one new store: {errors} errors, {rows} of 1600 trials stored")
    return (errors, rows) == (0, 1600)


def kills(path: Path) -> bool:
    space, chance = FAMILY.space(PROBLEM, TARGET), random.Random(0)
    sweep = Sweep(Floor(1.0), tuple(Trial(c, "timed", 1 + chance.random()) for c in space))
    Recording(TARGET, "", "", {PROBLEM: sweep}).save(recording := path.with_suffix(".json"))
    options = ["--shape", PROBLEM.shape_text, "--replay", recording, "--db", path, "--trials", str(len(space))]
    command, quiet = [sys.executable, "-m", "fp4tune", "search", *options], subprocess.DEVNULL
    killed = mid_write = 0
    for _ in range(20):
        with subprocess.Popen(command, stdout=quiet, stderr=subprocess.PIPE, text=True) as search:
            next(line for line in search.stderr if "trying" in line)
            time.sleep(chance.uniform(0, 0.1))
            search.kill()
        killed += search.returncode == -9
        mid_write += Path(f"{path}-journal").exists()
        with Reader(path) as store:
            assert store.damage() is None
    subprocess.run(command, stdout=quiet, stderr=quiet, check=True)
    with Reader(path) as store:
        tried = [config_id(trial.config) for trial in store.history(Key(PROBLEM, TARGET, "replayed")).trials]
    twice = len(tried) - len(set(tried))
    print(f"{killed} SIGKILLs, {mid_write} during a write: {len(set(tried))} of {len(space)} configs, {twice} twice")
    return (killed, len(tried), twice) == (20, len(space), 0)


def first_choice(path: Path, shape: Shape) -> tuple[float, str]:
    problem = FAMILY.problem(shape)
    choice.use_store(path)
    started = time.perf_counter()
    source = choice.choose(problem, TARGET).source
    return 1000 * (time.perf_counter() - started), source


def first_dispatch(path: Path) -> bool:
    """The worst case for finding a neighbour: all winners are of one family and GPU, and all are within reach."""
    with Store(path) as store, store.writing():
        for i in range(10_000):
            add(store, FAMILY.problem((4096 + 64 * (i // 100), 4096 + 64 * (i % 100))), 1)
    with contextlib.closing(sqlite3.connect(path)) as connection, connection:
        connection.execute(
            """WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < 99)
            INSERT INTO trials SELECT search_id, n, config, outcome, us, spread_us, detail, source_hash, binary_hash, at
            FROM trials, numbers"""
        )
    with Reader(path) as store:
        print(f"A store of {path.stat().st_size / 1e6:.0f} MB, {store.counts()}; a new process's first choice:")
    medians = []
    for shape in ("7168x8192", "7000x8192", "64x256"):
        with ProcessPoolExecutor(1, SPAWN, max_tasks_per_child=1) as pool:
            times, sources = zip(*pool.map(first_choice, [path] * 5, [shape] * 5), strict=True)
        medians.append(statistics.median(times))
        print(f"  {sources[0]}: {medians[-1]:.1f} ms (the median of 5; the longest took {max(times):.1f})")
    return max(medians) < 20


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        checks = (eight_writers, kills, first_dispatch)
        missed = [check.__name__ for check in checks if not check(Path(folder) / f"{check.__name__}.db")]
    sys.exit(f"Missed: {', '.join(missed)}" if missed else 0)
