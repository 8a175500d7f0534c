"""What the store's tests run in other processes: `python -m store_writers NAME STORE ...`."""

import os
import signal
import sys

import fakes

from fp4tune.db.records import Trial
from fp4tune.db.store import Store
from fp4tune.families import get_family

FAMILY = get_family("int4-gemv")
PROBLEM = FAMILY.problem("4096x4096")
CONFIG = FAMILY.default(PROBLEM, fakes.GPU)


def die_in_a_transaction(path):
    store = Store(path)
    store._connection.execute("PRAGMA cache_size = 1")  # so that the unfinished writes reach the file
    with store.writing():
        store.add_trials(fakes.search_of(PROBLEM, "two"), [Trial(CONFIG, "wrong", detail="x" * 5000)] * 100)
        os.kill(os.getpid(), signal.SIGKILL)


def write_when_told(path, rank):
    print(flush=True)
    sys.stdin.read()
    with Store(path) as store:
        for _ in range(10):
            store.add_trials(fakes.search_of(PROBLEM, rank), [Trial(CONFIG, "timed", 1.0, 0.0)])
        store.put_winner(fakes.winner(FAMILY.problem([64 + int(rank), 128])))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
