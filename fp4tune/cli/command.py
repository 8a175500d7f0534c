"""The class of every command. It refuses an option that is given twice, where the parser would keep only the last."""

from collections import Counter
from typing import Any

from typer.core import TyperCommand, TyperOption


class Command(TyperCommand):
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
