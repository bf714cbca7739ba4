"""Loads the shared library, and calls its operators."""

from __future__ import annotations

import numbers
from typing import Any

import torch

from rlguard import _build


class NonFiniteError(FloatingPointError):
    """Raised under ``on_nonfinite="raise"``. The message names the argument and the index."""


class FaultError(NonFiniteError, RuntimeError):
    """Stops a run: raised by ``"guard"``, a :class:`Sentinel` or a :class:`Monitor`."""


_build.load()
ops: Any = torch.ops.rlguard
classes: Any = torch.classes.rlguard

_PYTHON_TYPES: dict[str, tuple[type, str]] = {
    "Tensor": (torch.Tensor, "a tensor"),
    "float": (numbers.Real, "a number"),
    "int": (numbers.Integral, "an integer"),
    "bool": (bool, "a bool"),
    "List[Tensor]": (list, "a list of tensors"),
    "List[float]": (list, "a list of numbers"),
    "List[int]": (list, "a list of integers"),
    "List[str]": (list, "a list of strings"),
    "str": (str, "a string"),
    "Generator": (torch.Generator, "a torch.Generator"),
}


def _find_type_error(op: Any, args: tuple[Any, ...]) -> TypeError | None:
    """The dispatcher reports a wrong type as a RuntimeError about its schema."""
    for argument, value in zip(op._schema.arguments, args, strict=True):
        type_name = str(argument.type)
        if value is None and type_name.startswith("Optional"):
            continue
        if type_name.startswith("Optional["):
            type_name = type_name.removeprefix("Optional[").removesuffix("]")
        items = [value]
        if type_name.startswith("List[") and isinstance(value, list):
            items, type_name = value, type_name.removeprefix("List[").removesuffix("]")
        expected, text = _PYTHON_TYPES[type_name]
        operation = op._schema.name.removeprefix("rlguard::").lstrip("_")
        name = argument.name.removesuffix("_tensor")
        for k, item in enumerate(items):
            must = f"{operation}: {name}{f'[{k}]' if items is value else ''} must be"
            if not isinstance(item, expected):
                is_result = isinstance(getattr(item, "value", None), expected)
                hint = "; pass its .value" if is_result else ""
                return TypeError(f"{must} {text}, but got {type(item).__name__}{hint}")
            if isinstance(item, torch.Tensor) and item.is_nested:
                return TypeError(f"{must} a dense tensor here, but got a nested one")
    return None


def call(op: Any, *args: Any) -> Any:
    """Calls an operator with all its arguments. Keywords would take longer to match."""
    if torch.compiler.is_compiling():
        return op(*args)
    try:
        return op._op(*args)  # All that calling `op` does, less a Python frame.
    except RuntimeError:
        if wrong_type := _find_type_error(op, args):
            raise wrong_type from None
        raise
