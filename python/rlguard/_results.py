"""The results of operations. Read them by field name: fields may be added."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from rlguard._health import Health

OnNonfinite = Literal["skip", "skip_row", "propagate", "raise"]


@dataclass(frozen=True, eq=False)
class Guarded:
    """A value per position, and the bool mask of the positions that were used."""

    value: Tensor
    valid: Tensor
    health: Health


@dataclass(frozen=True, eq=False)
class Reduced:
    """A value that many positions were reduced to."""

    value: Tensor
    health: Health


@dataclass(frozen=True, eq=False)
class Stats:
    """Every field is 0 where nothing was used."""

    count: Tensor
    sum: Tensor
    mean: Tensor
    var: Tensor
    std: Tensor
    min: Tensor
    max: Tensor
    health: Health


@dataclass(frozen=True, eq=False)
class Loss:
    """A loss and its metrics. There is a ``valid`` only with ``reduction="none"``."""

    value: Tensor
    valid: Tensor | None
    metrics: dict[str, Tensor]
    health: Health


def guarded(results: Sequence[Tensor]) -> Guarded:
    return Guarded(results[0], results[1], Health(results[2]))


def reduced(results: Sequence[Tensor]) -> Reduced:
    return Reduced(results[0], Health(results[1]))


def to_numbers(metrics: Mapping[str, Tensor]) -> dict[str, float]:
    """The metrics as plain numbers for a logger, from one device-to-host copy."""
    for name, value in metrics.items():
        if value.dim() != 0:
            came = f"shape {list(value.shape)}"
            raise ValueError(f"to_numbers: {name} must be a 0-dim tensor, but got {came}")
    if not metrics:
        return {}
    return dict(zip(metrics, torch.stack(list(metrics.values())).tolist(), strict=True))
