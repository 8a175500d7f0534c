"""The defaults of the dense problems that have a shipped winner on this GPU, beside those winners.

A winner is the best of a search, and none of these matrices is in the cost model's fit.
"""

import argparse
import statistics
import time

from harness import Served, checked_replays, heading, mean, name_of, row

from fp4tune.db import shipped
from fp4tune.families import get_family
from fp4tune.runtime.devices import local_target
from fp4tune.tuner.measure.timing import time_together


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    target, choices, milliseconds = local_target(), [], []
    for winner in shipped.winners(target):
        if (problem := winner.key.problem).family != "moe":
            started = time.perf_counter()
            default = get_family(problem.family).default(problem, target)
            milliseconds.append(1e3 * (time.perf_counter() - started))
            choices.append(Served(problem, target, "shipped", (default, winner.config)))
    if not choices:
        raise SystemExit(f"No winners are shipped for {target.name}.")
    different = [each for each in choices if each.configs[0] != each.configs[1]]
    ratios = [1.0] * (len(choices) - len(different))
    heading(f"Defaults that are not the shipped winner, on {target.name}", "Problem", "Default, us", "Winner", "Ratio")
    for each, (_, replays) in zip(different, checked_replays(different), strict=True):
        default_us, winner_us = (timing.us for timing in time_together(replays, 3))
        ratios.append(max(1, default_us / winner_us))  # a search today would have tried the default too
        row(name_of(each.problem), default_us, winner_us, default_us / winner_us)
    print(f"\nOver {len(ratios)} problems, the default takes {mean(ratios)} x the faster one's time.")
    print(f"The worst is {max(ratios):.2f}, and {sum(ratio > 1.12 for ratio in ratios)} are over 1.12.")
    print(f"Choosing took {statistics.median(milliseconds):.1f} ms at the median, and {max(milliseconds):.1f} at most.")


if __name__ == "__main__":
    main()
