"""The flags that choose a variant, such as --weights and --dtype. They are made from the families' options."""

import functools
import inspect
import keyword
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Annotated, Any

from typer import Option

from fp4tune.codegen.family import Family


def with_variant_flags(command: Callable[..., None], families: Iterable[Family]) -> Callable[..., None]:
    """Replace a command's parameter `variant`, if it has one, with a flag for each option of these families."""
    own = inspect.signature(command, eval_str=True).parameters
    if "variant" not in own:
        return command
    # An option that is named like one of the command's own flags can still be set in a file of shapes.
    flags = {name: flag for name, flag in _flags(families).items() if name not in {*own, "help"}}

    @functools.wraps(command)
    def gathered(**given: Any) -> None:
        variant = {name: given.pop(name) for name in flags}
        command(variant=variant, **given)

    parameters = []
    for each in own.values():
        if each.name == "variant":
            parameters += [each.replace(name=name, annotation=flag, default=None) for name, flag in flags.items()]
        else:
            parameters.append(each)
    gathered.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return gathered


def _flags(families: Iterable[Family]) -> dict[str, Any]:
    """The annotation that tells typer about each option. Families that declare an option alike share a sentence."""
    uses: dict[str, dict[tuple[str, tuple[str, ...]], list[str]]] = defaultdict(lambda: defaultdict(list))
    for family in families:
        for option in family.options:
            if option.name.isidentifier() and not keyword.iskeyword(option.name):
                uses[option.name][option.doc.rstrip("."), option.values].append(family.name)
    flags: dict[str, Any] = {}
    for name, meanings in uses.items():
        text = " ".join(
            f"For {', '.join(owners)}: {doc} ({', '.join([f'{values[0]} by default', *values[1:]])})."
            for (doc, values), owners in meanings.items()
        )
        word = name.replace("_", "-")
        if all(set(values) == {"yes", "no"} for _, values in meanings):
            flags[name] = Annotated[bool | None, Option(f"--{word}/--no-{word}", help=text, show_default=False)]
        else:
            flags[name] = Annotated[str | None, Option(f"--{word}", metavar="VALUE", help=text)]
    return flags
