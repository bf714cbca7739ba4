"""Finds the usable positions ahead of a loss."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from rlguard._health import Health
from rlguard._library import ops
from rlguard._packing import call_packed
from rlguard._results import OnNonfinite, Screened


def screen(
    tensors: Tensor | Sequence[Tensor],
    mask: Tensor | None = None,
    *,
    on_nonfinite: OnNonfinite = "guard",
    offsets: Tensor | None = None,
) -> Screened:
    """The kept positions where each of up to 8 tensors is finite, to count before a collective."""
    listed = list(tensors) if isinstance(tensors, Sequence) else [tensors]
    valid, health = call_packed(
        ops.screen.default, (0,), listed, mask, on_nonfinite=on_nonfinite, offsets=offsets
    )
    return Screened(valid, Health(health))
