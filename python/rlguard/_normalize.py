"""Normalization of vectors, weights, batches and groups."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

import torch
from torch import Tensor

from rlguard._library import call, ops
from rlguard._packing import call_packed
from rlguard._results import Guarded, OnNonfinite, guarded
from rlguard._shards import group_name

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def l2_normalize(
    x: Tensor,
    mask: Tensor | None = None,
    *,
    dim: int = -1,
    on_nonfinite: OnNonfinite = "guard",
    offsets: Tensor | None = None,
) -> Guarded:
    """Unit vectors along ``dim``, in the dtype of ``x``. A zero vector gives 0."""
    return guarded(
        call_packed(
            ops.l2_normalize.default,
            (0, 1),
            x,
            mask,
            dim=dim,
            on_nonfinite=on_nonfinite,
            offsets=offsets,
        )
    )


def normc_(weight: Tensor, std: float = 1.0, *, generator: torch.Generator | None = None) -> Tensor:
    """Fills ``weight`` with Gaussian draws, so that each index of dimension 0 has norm ``std``."""
    with torch.no_grad():
        call(ops.normc_.default, weight, std, generator=generator)
    return weight


def whiten(
    x: Tensor,
    mask: Tensor | None = None,
    *,
    dim: int | None = None,
    eps: float = 1e-8,
    correction: float = 1,
    center: bool = True,
    on_nonfinite: OnNonfinite = "guard",
    offsets: Tensor | None = None,
    group: ProcessGroup | None = None,
) -> Guarded:
    """``(x - mean) / sqrt(var + eps)``; ``center=False`` adds the mean back. Differentiable.

    With a ``group``, the mean and variance are those of all its ranks.
    """
    options = {"dim": dim, "eps": eps, "correction": correction, "center": center}
    return guarded(
        call_packed(
            ops.whiten.default,
            (0, 1),
            x,
            mask,
            **options,
            on_nonfinite=on_nonfinite,
            offsets=offsets,
            group=group_name("whiten", group),
        )
    )


def group_normalize(
    scores: Tensor,
    groups: int | Tensor,
    *,
    baseline: Literal["mean", "leave_one_out"] = "mean",
    scale: bool = True,
    eps: float = 1e-6,
    on_nonfinite: OnNonfinite = "guard",
) -> Guarded:
    """GRPO advantages: ``(score - baseline) / (sample std + eps)`` in each group. No gradient.

    ``groups`` is a group size, or an integer id for each score. Equal scores give exactly 0.
    """
    op = ops.group_normalize.default if isinstance(groups, Tensor) else ops.group_normalize.size
    options = {"baseline": baseline, "scale": scale, "eps": eps}
    return guarded(call(op, scores, groups, **options, on_nonfinite=on_nonfinite))
