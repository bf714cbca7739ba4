"""Replaces functions of verl in modules that are imported already, or only later."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import reduce, wraps
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from inspect import getattr_static
from types import ModuleType
from typing import Any

_waiting: dict[str, list[Callable[[ModuleType], None]]] = {}


class _AfterImport(MetaPathFinder):
    """verl loads this package in every process, and most have no use for its heavy modules."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path, target) if name in _waiting else None
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_patch(module: ModuleType) -> None:
            execute(module)
            for patch in _waiting[name]:
                patch(module)

        spec.loader.exec_module = execute_and_patch
        return spec  # type: ignore[no-any-return]


sys.meta_path.insert(0, _AfterImport())


def replace(module: str, name: str, ours: Callable[..., Any]) -> None:
    """``ours`` gets verl's function before its arguments. ``name`` may be that of a method."""

    def patch(home: ModuleType) -> None:
        *classes, attribute = name.split(".")
        owner: Any = reduce(getattr, classes, home)
        original = getattr_static(owner, attribute)
        theirs = getattr(original, "__func__", original)

        @wraps(theirs)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            return ours(theirs, *args, **kwargs)

        setattr(owner, attribute, classmethod(guarded) if theirs is not original else guarded)
        # Each `from ... import` that has run holds the old one.
        for other_name, other in list(sys.modules.items()):
            if other_name.startswith("verl.") and vars(other).get(attribute) is original:
                setattr(other, attribute, guarded)

    _waiting.setdefault(f"verl.{module}", []).append(patch)
    if imported := sys.modules.get(f"verl.{module}"):
        patch(imported)
