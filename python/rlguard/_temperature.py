"""Temperature scaling that is safe to sample from."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from rlguard._health import Health
from rlguard._library import call, ops
from rlguard._results import Guarded, OnNonfinite, guarded


def _overload(op: Any, temperature: float | Tensor) -> Any:
    return op.default if isinstance(temperature, Tensor) else op.number


def apply_temperature(
    logits: Tensor, temperature: float | Tensor, *, on_nonfinite: OnNonfinite = "guard"
) -> Guarded:
    """``logits / temperature``, such that the softmax of every row is a distribution.

    The temperature is a number or one value per row; a finite one <= 0 means greedy. A banned token
    (-inf) stays banned. ``valid`` and ``health`` count rows.
    """
    op = _overload(ops.apply_temperature, temperature)
    return guarded(call(op, logits, temperature, on_nonfinite=on_nonfinite))


def apply_temperature_(
    logits: Tensor, temperature: float | Tensor, *, on_nonfinite: OnNonfinite = "guard"
) -> Guarded:
    """:func:`apply_temperature` in place: ``value`` is ``logits``."""
    op = _overload(ops.apply_temperature_, temperature)
    valid, health, _ = call(op, logits, temperature, on_nonfinite=on_nonfinite)
    return Guarded(logits, valid, Health(health))
