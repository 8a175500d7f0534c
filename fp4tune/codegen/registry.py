"""The registry of families. Importing `fp4tune.families` adds the built-in ones."""

from functools import cache
from typing import Any

from fp4tune.codegen.family import Family
from fp4tune.errors import warn_once

_FAMILIES: dict[str, Family] = {}


def register_family(family: Family) -> None:
    """Make a family known to this process. Provisional."""
    if not isinstance(family, Family):
        raise TypeError(f"family must be an instance of a subclass of Family, not {family!r}")
    if type(_FAMILIES.setdefault(family.name, family)) is not type(family):
        raise ValueError(f"another family is already named {family.name!r}")


def all_families() -> list[Family]:
    for name in _entry_points():
        if name not in _FAMILIES and (fault := _load(name)):
            warn_once(fault)
    return list(_FAMILIES.values())


def get_family(name: str) -> Family:
    spellings = (name, str(name).strip().lower().replace("_", "-"))
    if known := _FAMILIES.get(spellings[0]) or _FAMILIES.get(spellings[1]):
        return known
    installed = next((each for each in spellings if each in _entry_points()), None)
    if installed is None:
        names = dict.fromkeys((*_FAMILIES, *_entry_points()))
        raise ValueError(f"unknown family {name!r}: choose from {', '.join(names)}")
    if fault := _load(installed):
        raise ValueError(fault)
    return _FAMILIES[installed]


@cache
def _entry_points() -> dict[str, Any]:
    """The families of other installed packages. Looking for them is slow, so using a built-in family never does."""
    from importlib.metadata import entry_points

    return {entry.name: entry for entry in entry_points(group="fp4tune.families")}


def _load(name: str) -> str | None:
    """Register an installed family, or say why that failed."""
    entry = _entry_points()[name]
    try:
        family = entry.load()()
        if family.name != name:
            raise ValueError(f"it calls itself {family.name!r}")
        register_family(family)
    except Exception as error:  # another package's code may raise anything
        return f"cannot load the family {name!r} from {entry.value} ({error}): mend or uninstall its package"
    return None
