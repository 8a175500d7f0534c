"""The `fp4tune` command: arguments and printing. Each command imports what it needs, so that the others start fast."""

import gc
import os
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

import fp4tune
from fp4tune.cli import bench, inspecting, search, ship, tune
from fp4tune.cli.printing import say
from fp4tune.errors import Fp4tuneError

app = typer.Typer(add_completion=False, rich_markup_mode=None, context_settings={"help_option_names": ["-h", "--help"]})
app.command()(search.search)
app.command()(tune.tune)
app.command()(inspecting.export)
app.command("list")(inspecting.list_winners)
app.command()(inspecting.show)
app.command()(inspecting.families)
app.command()(bench.bench)
app.command()(search.verify)
app.command()(inspecting.report)
app.command()(inspecting.merge)
app.command()(search.record)
app.command()(ship.ship)
app.command()(inspecting.doctor)


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False
) -> None:
    """Tune 4-bit GPU kernels for this machine, and export them."""
    if version or context.invoked_subcommand is None:
        print(f"fp4tune {fp4tune.__version__}" if version else context.get_help())
        raise typer.Exit


def run(arguments: Sequence[str]) -> int:
    """The exit status of a command. A user's mistake is one line, with no traceback."""
    try:
        status = app(list(arguments), "fp4tune", standalone_mode=False) or 0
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
        say(f"error: {error}")
        return 2 if isinstance(error, ValueError) else 1
    except Exception as error:
        if not hasattr(error, "format_message"):  # typer's usage errors, whose class differs between its releases
            raise
        say(f"error: {error.format_message()} (see --help)")
        return 2


def main() -> None:
    # Imports make many objects and little garbage. Going through them, early and at exit, would slow quick commands.
    gc.set_threshold(50_000)
    status = run(sys.argv[1:])
    gc.freeze()
    sys.exit(status)
