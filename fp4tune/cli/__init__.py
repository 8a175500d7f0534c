"""The `fp4tune` command: arguments and printing. Only the commands that need torch or the tuner import them."""

import gc
import itertools
import os
import re
import shlex
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperOption

import fp4tune
from fp4tune.cli import bench, doctor, export, families, launch, search, ship, show, store, trials, tune
from fp4tune.cli.printing import say
from fp4tune.cli.variant_flags import with_variant_flags
from fp4tune.codegen.family import Family
from fp4tune.errors import Fp4tuneError
from fp4tune.families import BUILT_IN, get_family

_COMMANDS: dict[str, Callable[..., None]] = {
    "search": search.search,
    "tune": tune.tune,
    "export": export.export,
    "list": store.list_winners,
    "show": show.show,
    "trials": trials.trials,
    "remove": store.remove,
    "families": families.families,
    "bench": bench.bench,
    "run": launch.run,
    "verify": store.verify,
    "report": store.report,
    "merge": store.merge,
    "record": search.record,
    "ship": ship.ship,
    "doctor": doctor.doctor,
}


class _Command(TyperCommand):
    """It refuses an option that is given twice, where the parser would keep only the last."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter(given).items():
            if count > 1 and isinstance(option, TyperOption) and _holds_one_value(option):
                names = " or ".join([*option.opts, *option.secondary_opts])
                raise ValueError(f"{names} is given {count} times, and takes one value: give it once")
        return super().parse_args(ctx, args)


def _holds_one_value(option: TyperOption) -> bool:
    """A plain flag loses nothing when it is repeated. One with an opposite, such as --no-gated, may."""
    return bool(option.secondary_opts) if option.is_flag else not option.multiple


def _root(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False
) -> None:
    """Tune 4-bit GPU kernels for this machine, and export them."""
    if version or context.invoked_subcommand is None:
        print(f"fp4tune {fp4tune.__version__}" if version else context.get_help())
        raise typer.Exit


def _make_app(with_options_of: Sequence[Family]) -> typer.Typer:
    settings = {"help_option_names": ["-h", "--help"]}
    made = typer.Typer(add_completion=False, rich_markup_mode=None, context_settings=settings)
    made.callback(invoke_without_command=True)(_root)
    for name, command in _COMMANDS.items():
        made.command(name, cls=_Command)(with_variant_flags(command, with_options_of))
    return made


app = _make_app(BUILT_IN)


def _app_for(arguments: Sequence[str]) -> typer.Typer:
    """Another package's family is imported, and its options get flags, only if --family names it."""
    words = [word for argument in arguments for word in argument.split("=", 1)]
    named = [get_family(name) for flag, name in itertools.pairwise(words) if flag == "--family" and name[:1] != "-"]
    added = [family for family in named if family not in BUILT_IN]
    return _make_app([*BUILT_IN, *added]) if added else app


def _with_flags(message: str) -> str:
    """The library's advice to pass `ignore_settings=[...]`, as it is followed on the command line."""

    def flags(match: re.Match[str]) -> str:
        return " ".join(f"--ignore-setting {shlex.quote(name)}" for name in re.findall("'(.*?)'", match[1]))

    return re.sub(r"ignore_settings=\[(.*)\]", flags, message)


def run(arguments: Sequence[str]) -> int:
    """The exit status of a command. A user's mistake is one line, with no traceback."""
    try:
        status = _app_for(arguments)(list(arguments), "fp4tune", standalone_mode=False) or 0
        sys.stdout.flush()
        return int(status)
    except BrokenPipeError:  # as in `fp4tune list | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (typer.Abort, KeyboardInterrupt):
        return 130
    except OSError as error:
        say(f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}")
        return 1
    except (ValueError, Fp4tuneError) as error:
        say(f"error: {_with_flags(str(error))}")
        return 2 if isinstance(error, ValueError) else 1
    except Exception as error:
        if not hasattr(error, "format_message"):  # typer's usage errors, whose class differs between its releases
            raise
        say(f"error: {error.format_message()} (see --help)")
        return 2


def main() -> None:
    # Imports make many objects and little garbage. Garbage collection over them would slow quick commands.
    gc.set_threshold(50_000)
    status = run(sys.argv[1:])
    gc.freeze()
    sys.exit(status)
