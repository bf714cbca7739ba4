"""The masked log-ratio."""

from __future__ import annotations

from torch import Tensor

from rlguard._library import ops
from rlguard._packing import call_packed
from rlguard._results import Guarded, OnNonfinite, guarded


def masked_log_ratio(
    log_p: Tensor,
    log_q: Tensor,
    mask: Tensor | None = None,
    *,
    clamp: float | None = 20.0,
    on_nonfinite: OnNonfinite = "guard",
    offsets: Tensor | None = None,
) -> Guarded:
    """``log_p - log_q`` within ``±clamp``, and 0 where not used. Differentiable in both."""
    op = ops.masked_log_ratio.default
    return guarded(
        call_packed(
            op, (0, 1), log_p, log_q, mask, clamp=clamp, on_nonfinite=on_nonfinite, offsets=offsets
        )
    )
