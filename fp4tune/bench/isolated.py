"""A comparison in a worker process, for code that has not passed a check and so may crash or hang."""

import contextlib
from dataclasses import replace

from fp4tune.bench.entries import Comparison, Entry, Rivals
from fp4tune.codegen.family import Family
from fp4tune.codegen.kernel import config_text
from fp4tune.errors import Fp4tuneError
from fp4tune.families import get_family, register_family
from fp4tune.runtime.explain import Explanation
from fp4tune.tuner.measure.worker import Refusal, Worker, WorkerLost, WorkerStalled

DEADLINE = 600.0  # seconds for a shape, as a submission may first compile an extension


class _Side:
    def compare(self, family: Family, chosen: Explanation, device: int, rivals: Rivals) -> Comparison:
        from fp4tune.bench import comparison

        with contextlib.suppress(ValueError):  # it is built in
            register_family(family)
        try:
            comparison.use_device(device)
            return comparison.compare(chosen, device, rivals)
        except Fp4tuneError as error:
            raise Refusal(error) from None


def compare(chosen: Explanation, device: int, rivals: Rivals) -> Comparison:
    """If the worker is lost with a user's function in it, another times the rest."""
    worker = Worker(_Side)
    try:
        worker.send("compare", get_family(chosen.problem.family), chosen, device, rivals)
        found: Comparison = worker.receive(DEADLINE)
        return found
    except WorkerLost as error:
        cause = f"{'hung' if isinstance(error, WorkerStalled) else 'crashed'}: {error}"
    finally:
        worker.kill()
    if not rivals.function:
        raise Fp4tuneError(f"{config_text(chosen.config)} {cause}, on {chosen.problem}")
    found = compare(chosen, device, rivals._replace(function=None))
    return replace(found, entries=[*found.entries, Entry(rivals.function.name, "yours", note=cause)])
