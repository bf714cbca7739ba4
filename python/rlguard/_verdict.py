"""What a Sentinel made of a step."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from rlguard._health import Health
from rlguard._library import ops


@dataclass(frozen=True)
class Cause:
    """Why a verdict is not a plain "ok"."""

    level: str  # "warning", "overflow" (of a scaled loss) or "fault".
    test: str  # "finite", or the part of the rule that failed.
    tensor: str
    index: int  # Of the element, in row-major order.
    value: float  # The element, or for the rule "npu_norm" the norm; without the loss scale.
    low: float  # The range in which it would have passed.
    high: float
    step: int  # The number of earlier checks.
    rank: int
    new_baseline: bool  # Such faults have lasted or recurred, so their size now passes.


@dataclass(frozen=True, eq=False, repr=False)
class Verdict:
    """0-dim tensors on the gradients' device. Only printing and ``cause`` wait for it."""

    ok: Tensor  # Bool: the step may be taken.
    warning: Tensor  # Bool: it may, but a value was unusual.
    found_inf: Tensor  # float32: 1 unless ok, as a fused optimizer takes it.
    health: Health  # This rank's nonfinite elements.
    record: Tensor

    @property
    def cause(self) -> Cause | None:
        """None if nothing was unusual."""
        texts, integers, numbers = ops._verdict_cause.default(self.record)
        if not texts:
            return None
        (level, test, tensor), (value, low, high) = texts, numbers
        index, step, rank, new_baseline = integers
        return Cause(level, test, tensor, index, value, low, high, step, rank, bool(new_baseline))

    def step(self, optimizer: Optimizer) -> None:
        """Steps the optimizer if ``ok``. A fused one decides on the device; others wait for it."""
        # Fused SGD leaves its momentum uninitialised if it skips its first step.
        is_new = not optimizer.state and any(g.get("momentum") for g in optimizer.param_groups)
        if is_new or not getattr(optimizer, "_step_supports_amp_scaling", False):
            if self.ok:
                optimizer.step()
            return
        fused: Any = optimizer
        fused.grad_scale, fused.found_inf = None, self.found_inf
        try:
            fused.step()
        finally:
            del fused.grad_scale, fused.found_inf

    def __bool__(self) -> bool:
        raise TypeError("Verdict: a verdict is neither true nor false; read its `ok`")

    def __str__(self) -> str:
        return "no values" if self.record.is_meta else str(ops._verdict_text.default(self.record))

    def __repr__(self) -> str:
        return f"Verdict({self})"
