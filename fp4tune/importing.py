"""Running our code when another library is imported, without importing that library."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, cast


def import_after(theirs: str, ours: str) -> None:
    """Import the module `ours` as soon as the module `theirs` has been imported, which may be now."""
    if sys.modules.get(theirs) is None:
        sys.meta_path.insert(0, _Finder(theirs, ours))
    else:
        import_module(ours)


class _Finder:
    """An import hook that lets the other finders find a module, and puts its own loader in front of theirs."""

    def __init__(self, theirs: str, ours: str) -> None:
        self.theirs, self.ours = theirs, ours

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self.theirs:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None and spec.loader is not None:
            spec.loader = cast(Any, _Loader(spec.loader, self))
        return spec


class _Loader:
    """Stands in for a module's loader until it is imported. A program may also find a module and never import it."""

    def __init__(self, loader: Any, finder: _Finder) -> None:
        self._loader, self._finder = loader, finder

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        if self._finder in sys.meta_path:
            sys.meta_path.remove(self._finder)
        import_module(self._finder.ours)
