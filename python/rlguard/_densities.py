"""Log-probabilities. Since 0 would mean certainty, a skipped position is NaN."""

from __future__ import annotations

from torch import Tensor

from rlguard._library import as_tensor, call, ops
from rlguard._results import Guarded, OnNonfinite, guarded


def log1mexp(
    x: Tensor,
    mask: Tensor | None = None,
    *,
    on_nonfinite: OnNonfinite = "guard",
) -> Guarded:
    """``log(1 - exp(x))`` for ``x < 0``. Differentiable."""
    return guarded(call(ops.log1mexp.default, x, mask, on_nonfinite=on_nonfinite))


def tanh_normal_log_prob(
    u: Tensor,
    loc: Tensor | float,
    scale: Tensor | float,
    mask: Tensor | None = None,
    *,
    on_nonfinite: OnNonfinite = "guard",
) -> Guarded:
    """The log-density of ``tanh(u)`` per element, for ``u`` from ``Normal(loc, scale)``."""
    op = ops.tanh_normal_log_prob.default
    return guarded(
        call(op, u, as_tensor(loc, u), as_tensor(scale, u), mask, on_nonfinite=on_nonfinite)
    )
