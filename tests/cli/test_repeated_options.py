"""No command silently drops the value of an option that is given twice."""

import pytest
import typer

from fp4tune import cli

COMMANDS = typer.main.get_command(cli.app).commands
LISTS = {"--shape", "--tokens", "--include", "--ignore-setting", "--config", "--engine", "--stock", "--ours"}


def refusal(capsys, *words):
    """With --help, a command that takes its arguments does no work."""
    status = cli.run([*words, "--help"])
    return status and capsys.readouterr().err


@pytest.mark.parametrize("name", COMMANDS)
def test_every_option_keeps_all_its_values_or_refuses_the_second(name, capsys):
    options = [each for each in COMMANDS[name].params if each.param_type_name == "option"]
    assert options
    for option in options:
        first, last = option.opts[0], (option.secondary_opts or option.opts)[-1]
        words = [first, last] if option.is_flag else [first, "1", f"{last}={2}" if last[1] == "-" else f"{last}2"]
        if first in LISTS or (name, first) == ("ship", "--family"):
            context = COMMANDS[name].make_context(name, words, resilient_parsing=True)
            assert list(map(str, context.params[option.name])) == ["1", "2"]
        elif option.is_flag and not option.secondary_opts:
            assert not refusal(capsys, name, *words)
        else:
            words = [first, "linear", last, "moe"] if first == "--family" else words
            error = refusal(capsys, name, *words)
            assert first in error and "is given 2 times" in error


def test_a_value_that_looks_like_an_option_is_no_repeat(capsys):
    assert not refusal(capsys, "show", "--gpu", "--gpu")
