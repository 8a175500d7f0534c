"""`fp4tune ship`, with which fp4tune's developers make the winners that come with it."""

import time
from functools import partial
from typing import Annotated

from typer import Exit, Option

from fp4tune.cli import options as o
from fp4tune.cli.printing import say
from fp4tune.cli.search import run_and_print
from fp4tune.cli.shape_file import read_shape_file
from fp4tune.db.reader import Reader
from fp4tune.errors import Fp4tuneError, NoGpuError
from fp4tune.families import DEFAULT_FAMILY, get_family
from fp4tune.runtime.choice import store_path
from fp4tune.tuner.search.settings import Settings, parse_budget


def ship(
    no_search: Annotated[
        bool, Option("--no-search", help="Only write the winners already stored. No GPU is needed.")
    ] = False,
    family: Annotated[list[str] | None, Option(metavar="NAME", help="Only this family. It may be repeated.")] = None,
    missing: Annotated[bool, Option("--missing", help="Skip the shapes that have an up-to-date winner.")] = False,
    trials: o.Trials = None,
    budget: o.Budget = None,
    device: o.Device = None,
    db: o.Db = None,
) -> None:
    """Tune the standard shapes, and write the winners into the package. For fp4tune's developers."""
    from fp4tune.tuner import api, campaign, shipping

    started, status = time.monotonic(), 0
    trials = shipping.TRIALS if trials is None and budget is None else trials
    settings = Settings(trials, None if budget is None else parse_budget(budget))
    names = {get_family(name).name for name in family or ()}
    if not no_search:
        listed = read_shape_file(shipping.SHAPES, DEFAULT_FAMILY, {}).problems
        problems = [problem for problem in listed if not names or problem.family in names]
        try:
            with api.open_measurers([device or 0]) as measurers:
                problems = [each for each in problems if each.compute == "exact" or measurers[0].target.has("wgmma")]
                if missing:
                    with Reader(store_path(db)) as store:
                        problems = shipping.missing(problems, measurers[0].target, store.winners())
                run_all = partial(campaign.run_campaign, problems, measurers, settings, db, started=started)
                status = run_and_print(run_all, json=False, db=db)
        except NoGpuError as error:
            raise NoGpuError(f"{error}. To write what the store already holds, add --no-search") from None
    with Reader(store_path(db)) as store:
        files = shipping.write_shipped(w for w in store.winners() if not names or w.key.problem.family in names)
    for file in files:
        for note in file.notes:
            say(f"note: {note}")
        if file.winners:
            print(f"{file.path} holds {len(file.winners)} winners.")
    if not status and not any(file.winners for file in files):
        raise Fp4tuneError(f"{store.path} has no measured winner to ship: name another store with --db")
    raise Exit(status)
