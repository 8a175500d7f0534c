"""The cubin of a config, be it a template's or that of a user's kernel, and what its launches take of an SM."""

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


def _input(problem: Problem, target: Target, config: Config, shaken: bool = False) -> tuple[str, Extras | None]:
    source = render(problem, target, config).text
    if not (kernel := user_kernel(config)):
        return source, None
    source = kernel.whole_source(problem, target, config, shaken) if shaken else source
    return source, compiling.extras(source, kernel.schedule(problem, target, config), shaken)


def build(problem: Problem, target: Target, config: Config, *, shaken: bool = False) -> bytes:
    """Compile a legal config, unless it is in the cache. A `shaken` user's kernel has delays that make races show."""
    source, extras = _input(problem, target, config, shaken)
    try:
        return cubin_for(source, target.arch, extras)
    except CompileError as error:
        if extras and (kernel := user_kernel(config)):
            raise compiling.explained(error, kernel, source, target.arch, extras) from None
        raise


def resources_of(problem: Problem, target: Target, config: Config, *, compile: bool = True) -> list[Resources] | None:
    """None if the config is illegal, is a library call or cannot be compiled here, or if it is not to be compiled."""
    if not is_current(problem) or (family := get_family(problem.family)).illegal(problem, target, config):
        return None
    if not isinstance(kernel := family.kernel(config), TemplateKernel):
        return None
    try:
        source, extras = _input(problem, target, config)
        cubin = (cubin_for if compile else cached_cubin)(source, target.arch, extras)
    except Fp4tuneError:
        return None
    return resources(cubin, kernel.schedule(problem, target, config), target) if cubin else None
