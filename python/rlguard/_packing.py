"""Lets an operation take jagged nested tensors, as flat values and offsets."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rlguard._library import call

_PER_ROW = ("advantages", "weights", "tensors", "x1", "x2", "x3")


def _is_nested(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_nested


class _Flattener:
    """Gives the values of nested tensors that have the rows of the first."""

    def __init__(self, op: Any, first: Any) -> None:
        self.operation = op._schema.name.removeprefix("rlguard::").lstrip("_")
        self.first = first

    def __call__(self, name: str, value: Any) -> Any:
        if isinstance(value, list):
            return [self(name, item) for item in value]
        if not _is_nested(value):
            # A value per token would be jagged, so this is one per row even if B is N.
            per_row = name in _PER_ROW and isinstance(value, Tensor)
            return value.unsqueeze(1) if per_row and value.dim() == 1 else value
        if value.layout != torch.jagged or value.dim() != 2 or value.lengths() is not None:
            raise ValueError(
                f"{self.operation}: {name} must be jagged, of shape [B, j] and without gaps, "
                f"but got a nested tensor of layout {value.layout} and {value.dim()} dimensions"
            )
        if not self._same_rows(value.offsets(), self.first.offsets()):
            raise ValueError(f"{self.operation}: {name} must have the rows of the first argument")
        return value.values()

    @staticmethod
    def _same_rows(a: Tensor, b: Tensor) -> bool:
        # On a device, comparing the values would wait for it.
        if a is b or not a.is_cpu or not b.is_cpu or torch.compiler.is_compiling():
            return a.shape == b.shape
        return torch.equal(a, b)


def call_packed(op: Any, per_token: Sequence[int], *args: Any) -> Any:
    """Calls an operator with ``offsets``. Jagged input makes the ``per_token`` results jagged."""
    first = args[0][0] if isinstance(args[0], list) and args[0] else args[0]
    if not _is_nested(first):
        return call(op, *args)
    flat = _Flattener(op, first)
    given = {a.name: flat(a.name, arg) for a, arg in zip(op._schema.arguments, args, strict=True)}
    if given["offsets"] is not None:
        raise ValueError(f"{flat.operation}: offsets must be left out when the data is nested")
    given["offsets"] = first.offsets()
    if given.get("dim") == 1:
        given["dim"] = -1
    elif given.get("dim") not in (None, -1):
        raise ValueError(f"{flat.operation}: dim must be the jagged one, but got {given['dim']}")
    results = list(call(op, *given.values()))
    for k in per_token:
        if results[k] is not None and results[k].dim() > 0:  # A loss may have been reduced.
            results[k] = torch.nested.nested_tensor_from_jagged(results[k], first.offsets())
    return results
