"""Loads the shared library, and calls its operators."""

from __future__ import annotations

import numbers
from collections.abc import Callable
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


def _find_type_error(op: Any, args: tuple[Any, ...], options: dict[str, Any]) -> TypeError | None:
    """The dispatcher reports a wrong type as a RuntimeError about its schema."""
    declared = op._schema.arguments
    given = dict(zip((argument.name for argument in declared), args, strict=False)) | options
    for argument in declared:
        value = given.get(argument.name)
        type_name = str(argument.type)
        if value is None and (type_name.startswith("Optional") or argument.name not in given):
            continue
        if type_name.startswith("Optional["):
            type_name = type_name.removeprefix("Optional[").removesuffix("]")
        items = [value]
        if type_name.startswith("List[") and isinstance(value, list):
            items, type_name = value, type_name.removeprefix("List[").removesuffix("]")
        expected, text = _PYTHON_TYPES[type_name]
        operation = op._schema.name.removeprefix("rlguard::")
        for k, item in enumerate(items):
            must = f"{operation}: {argument.name}{f'[{k}]' if items is value else ''} must be"
            if not isinstance(item, expected):
                return TypeError(f"{must} {text}, but got {type(item).__name__}")
            if isinstance(item, torch.Tensor) and item.is_nested:
                return TypeError(f"{must} a dense tensor here, but got a nested one")
    return None


def _call_eagerly(op: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    try:
        return op(*args, **options)
    except RuntimeError as error:
        if str(error).endswith("on_nonfinite is 'raise'"):
            raise NonFiniteError(str(error)) from None
        wrong_type = _find_type_error(op, args, options)
        if wrong_type is not None:
            raise wrong_type from None
        raise


def numbers_or_tensors(**options: Any) -> dict[str, Any]:
    """An operator takes a tensor in the argument ``<name>_tensor``."""
    return {
        f"{name}_tensor" if isinstance(value, torch.Tensor) else name: value
        for name, value in options.items()
    }


def as_tensor(value: Any, data: Any) -> Any:
    """A number becomes a 0-dim tensor that does not widen the result for ``data``."""
    if not isinstance(value, int | float) or not isinstance(data, torch.Tensor):
        return value
    dtype = torch.float64 if data.dtype == torch.float64 else torch.float32
    return torch.full((), value, dtype=dtype, device=data.device)


def call(op: Any, *args: Any, **options: Any) -> Any:
    """Calls one overload of an operator, and gives its errors their Python types."""
    if not torch.compiler.is_compiling():
        return _call_eagerly(op, args, options)
    if options.get("on_nonfinite") == "raise":
        # Outside the graph, where the error can be translated.
        disable: Callable[..., Any] = torch.compiler.disable
        return disable(_call_eagerly)(op, args, options)
    return op(*args, **options)
