"""The cubin of a config, be it a template's or that of a user's kernel, and what its launches take of an SM."""

from collections.abc import Iterable, Iterator
from itertools import tee

from fp4tune.codegen.compile import Extras
from fp4tune.codegen.kernel import Config, TemplateKernel
from fp4tune.codegen.problem import Problem
from fp4tune.codegen.render import render
from fp4tune.codegen.target import Target
from fp4tune.db.records import is_current
from fp4tune.errors import CompileError, Fp4tuneError
from fp4tune.families import get_family
from fp4tune.runtime.cubin_cache import cached_cubin, cubin_for
from fp4tune.runtime.resources import Resources, resources
from fp4tune.user_kernels import compiling
from fp4tune.user_kernels.kernel import user_kernel

_Input = tuple[str, Extras | None]  # the source, and what else the compiler gets
_Built = tuple[bytes, str, Extras | None]  # a cubin, and its input


def _inputs(problem: Problem, target: Target, config: Config, shaken: bool = False) -> Iterator[_Input]:
    """What to compile. For a user's kernel there may be two ways, of which the first that works counts."""
    source = render(problem, target, config).text  # this refuses an illegal config
    if kernel := user_kernel(config):
        return compiling.compiler_inputs(kernel, problem, target, config, shaken)
    return iter([(source, None)])


def _cached(inputs: Iterable[_Input], target: Target) -> _Built | None:
    return next(((cubin, *each) for each in inputs if (cubin := cached_cubin(each[0], target.arch, each[1]))), None)


def _compiled(problem: Problem, target: Target, config: Config, shaken: bool = False) -> _Built:
    cached, uncached = tee(_inputs(problem, target, config, shaken))  # lazily, so that a cached cubin starts no nvcc
    if found := _cached(cached, target):
        return found
    inputs = list(uncached)
    while True:
        source, extras = inputs.pop(0)
        try:
            return cubin_for(source, target.arch, extras), source, extras
        except CompileError as error:
            if not extras or not (kernel := user_kernel(config)):
                raise
            if not inputs or not compiling.nvcc_may_mend(error):
                raise compiling.explained(error, kernel, source, target.arch, extras) from None


def build(problem: Problem, target: Target, config: Config, *, shaken: bool = False) -> bytes:
    """Compile a legal config, unless it is in the cache. A `shaken` user's kernel has delays that make races show."""
    return _compiled(problem, target, config, shaken)[0]


def compiler_input(problem: Problem, target: Target, config: Config) -> _Input:
    """What `build` compiles. Only compiling tells which compiler a user's kernel needs."""
    return _compiled(problem, target, config)[1:] if user_kernel(config) else next(_inputs(problem, target, config))


def resources_of(problem: Problem, target: Target, config: Config, *, compile: bool = True) -> list[Resources] | None:
    """None if the config is illegal, is a library call or cannot be compiled here, or if it is not to be compiled."""
    if not is_current(problem) or (family := get_family(problem.family)).illegal(problem, target, config):
        return None
    if not isinstance(kernel := family.kernel(config), TemplateKernel):
        return None
    try:
        found = _compiled(problem, target, config) if compile else _cached(_inputs(problem, target, config), target)
    except Fp4tuneError:
        return None
    return resources(found[0], kernel.schedule(problem, target, config), target) if found else None
