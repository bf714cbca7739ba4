"""Metrics for a logger."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from rlguard._stateful import check_types


def to_numbers(metrics: Mapping[str, Tensor]) -> dict[str, float]:
    """The metrics as plain numbers for a logger, from one device-to-host copy."""
    check_types("to_numbers", Mapping, "a mapping", metrics=metrics)
    for name, value in metrics.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"to_numbers: {name} must be a tensor, but got {type(value).__name__}")
        if value.dim() != 0:
            came = f"shape {list(value.shape)}"
            raise ValueError(f"to_numbers: {name} must be a 0-dim tensor, but got {came}")
    if not metrics:
        return {}
    # A common dtype of their own would round a count to that of a half-precision metric.
    on_mps = any(value.is_mps for value in metrics.values())
    wide = [value.to(torch.float32 if on_mps else torch.float64) for value in metrics.values()]
    return dict(zip(metrics, torch.stack(wide).tolist(), strict=True))
