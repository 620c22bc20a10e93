"""Runs a function as soon as a module has been imported, without importing it."""

import sys
import threading
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_callbacks: dict[str, Callable[[], None]] = {}
_watched: set[str] = set()


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.searching: set[str] = set()  # other finders may ask all of sys.meta_path again
        self.depth = 0  # watched imports under way
        self.finished: list[str] = []


_thread = _ThreadState()


def after_import(name: str, callback: Callable[[], None]) -> None:
    """Calls `callback` once, before the `import` of `name` returns. It replaces an earlier callback for that name."""
    _callbacks[name] = callback
    postpone_during(name)


def postpone_during(name: str) -> None:
    """Holds callbacks back while `name` is being imported, so that they never see it half made."""
    _watched.add(name)
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _watched or name in _thread.searching:
            return None
        _thread.searching.add(name)
        try:
            specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, specs), None)
        finally:
            _thread.searching.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec)  # type: ignore[assignment]
        return spec


class _Loader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, attribute: str) -> Any:
        return getattr(self._loader, attribute)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        _thread.depth += 1
        try:
            self._loader.exec_module(module)
            _bind_to_parent(self._spec.name)
            _thread.finished.append(self._spec.name)
        finally:
            _thread.depth -= 1
            if _thread.depth == 0:
                _run_callbacks()


def _bind_to_parent(name: str) -> None:
    """Python does this only after the loader returns, too late for a callback that says `package.module`."""
    parent, _, child = name.rpartition(".")
    if parent in sys.modules and name in sys.modules:
        setattr(sys.modules[parent], child, sys.modules[name])


def _run_callbacks() -> None:
    while _thread.finished:
        callback = _callbacks.pop(_thread.finished.pop(0), None)
        if callback is not None:
            callback()
