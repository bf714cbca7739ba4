"""The results of operations. Read them by field name: fields may be added."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from rlguard._health import Health

OnNonfinite = Literal["guard", "skip", "skip_row", "propagate", "raise"]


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
    correction: float = 1


@dataclass(frozen=True, eq=False)
class Loss:
    """A loss and its metrics. There is a ``valid`` only with ``reduction="none"``."""

    value: Tensor
    valid: Tensor | None
    metrics: dict[str, Tensor]
    health: Health


@dataclass(frozen=True, eq=False)
class Screened:
    """The positions that a loss on the screened tensors will use."""

    valid: Tensor
    health: Health


@dataclass(frozen=True, eq=False)
class Advantages:
    """Advantages, and the ``returns`` that are the value function's target."""

    value: Tensor
    returns: Tensor
    valid: Tensor
    health: Health


@dataclass(frozen=True, eq=False)
class RolloutCorrection:
    """Importance weights, and in ``valid`` the mask to train on."""

    value: Tensor
    valid: Tensor
    metrics: dict[str, Tensor]
    health: Health


@dataclass(frozen=True, eq=False)
class RolloutMetrics:
    """Drift metrics, under verl's names."""

    metrics: dict[str, Tensor]
    health: Health


@dataclass(frozen=True, eq=False)
class TokenLogProbs:
    """Each row's log-prob, and its ``entropy`` unless that was switched off."""

    value: Tensor
    entropy: Tensor | None
    valid: Tensor
    health: Health


@dataclass(frozen=True, eq=False)
class Sampled:
    """Each row's token, and its ``log_prob`` under the distribution that it was drawn from."""

    value: Tensor
    log_prob: Tensor
    valid: Tensor
    health: Health


@dataclass(frozen=True, eq=False)
class TensorScan:
    """One value for each tensor, but for the last two fields. Sizes are of the finite elements."""

    peak: Tensor  # The largest magnitude...
    peak_index: Tensor  # ... its first row-major index...
    runner_up: Tensor  # ... and the largest among the other elements.
    norm: Tensor
    nonzero: Tensor
    nan: Tensor
    pos_inf: Tensor
    neg_inf: Tensor
    total_norm: Tensor
    health: Health


def guarded(results: Sequence[Tensor]) -> Guarded:
    return Guarded(results[0], results[1], Health(results[2]))


def reduced(results: Sequence[Tensor]) -> Reduced:
    return Reduced(results[0], Health(results[1]))
