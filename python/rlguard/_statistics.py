"""Statistics of the used positions; with a ``group``, of those on all its ranks."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor

from rlguard._health import Health
from rlguard._library import call, ops
from rlguard._packing import call_packed
from rlguard._results import OnNonfinite, Reduced, Stats, reduced
from rlguard._shards import group_name

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def masked_stats(
    x: Tensor,
    mask: Tensor | None = None,
    *,
    dim: int | None = None,
    correction: float = 1,
    on_nonfinite: OnNonfinite = "guard",
    offsets: Tensor | None = None,
    group: ProcessGroup | None = None,
) -> Stats:
    """Count, sum, mean, var, std, min and max from one read. The middle four are differentiable."""
    total, mean, var, std, low, high, count, health = call_packed(
        ops.masked_stats.default,
        (),
        x,
        mask,
        dim=dim,
        correction=correction,
        on_nonfinite=on_nonfinite,
        offsets=offsets,
        group=group_name("masked_stats", group),
    )
    return Stats(count, total, mean, var, std, low, high, Health(health), correction)


def masked_mean(
    x: Tensor,
    mask: Tensor | None = None,
    *,
    dim: int | None = None,
    on_nonfinite: OnNonfinite = "guard",
    offsets: Tensor | None = None,
    group: ProcessGroup | None = None,
) -> Reduced:
    """The mean of the used positions, or 0 if there is none. Differentiable."""
    return reduced(
        call_packed(
            ops.masked_mean.default,
            (),
            x,
            mask,
            dim=dim,
            on_nonfinite=on_nonfinite,
            offsets=offsets,
            group=group_name("masked_mean", group),
        )
    )


def pearson(
    x: Tensor,
    y: Tensor,
    mask: Tensor | None = None,
    *,
    on_nonfinite: OnNonfinite = "guard",
    group: ProcessGroup | None = None,
) -> Reduced:
    """The correlation over all used positions; 0 if either side is constant. Differentiable."""
    name = group_name("pearson", group)
    return reduced(call(ops.pearson.default, x, y, mask, on_nonfinite=on_nonfinite, group=name))
