"""Registers fp4tune's torch operators once torch is loaded, without loading it.

A saved program needs them before it calls anything in fp4tune, and the command line must start without torch.
"""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, cast


def register_operators_with_torch() -> None:
    if sys.modules.get("torch") is None:
        sys.meta_path.insert(0, _AfterTorch())
    else:
        import_module("fp4tune.runtime.operators")


class _AfterTorch:
    """An import hook that lets the other finders find torch, and registers the operators after it has run."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "torch":
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None and spec.loader is not None:
            spec.loader = cast(Any, _Loader(spec.loader, self))
        return spec


class _Loader:
    """Stands in for torch's loader until torch is imported. A program may also find torch and never import it."""

    def __init__(self, loader: Any, hook: _AfterTorch) -> None:
        self._loader, self._hook = loader, hook

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        if self._hook in sys.meta_path:
            sys.meta_path.remove(self._hook)
        import_module("fp4tune.runtime.operators")
