"""From the types of the public calls to those of the schemas."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

OnNonfinite = Literal["guard", "skip", "skip_row", "propagate", "raise"]

_NO_LOW_BOUND = -1.0


def number_or_tensor(value: Any) -> tuple[Any, Tensor | None]:
    return (None, value) if isinstance(value, Tensor) else (value, None)


def as_tensor(value: Any, data: Any) -> Any:
    """A number becomes a 0-dim tensor that does not widen the result for ``data``."""
    if not isinstance(value, int | float) or not isinstance(data, Tensor):
        return value
    dtype = torch.float64 if data.dtype == torch.float64 else torch.float32
    return torch.full((), value, dtype=dtype, device=data.device)


def as_list(pair: Any) -> Any:
    return list(pair) if isinstance(pair, tuple) else pair


def listed(tensors: Any) -> list[Any]:
    return list(tensors) if isinstance(tensors, Sequence) else [tensors]


def rules_of(reject: Any) -> tuple[list[str] | None, list[float] | None]:
    """The rules' names, and a low and a high for each."""
    if not isinstance(reject, Mapping | None):
        raise TypeError(
            f"rollout_correction: reject must map rules to thresholds, but got {reject!r}"
        )
    bounds: list[float] = []
    for rule, given in (reject or {}).items():
        pair = [_NO_LOW_BOUND, given] if isinstance(given, int | float) else as_list(given)
        if not isinstance(pair, list) or len(pair) != 2:
            raise TypeError(
                f"rollout_correction: reject[{rule!r}] must be a (low, high) pair, "
                f"but got {given!r}"
            )
        bounds += pair
    return (list(reject), bounds) if reject else (None, None)
