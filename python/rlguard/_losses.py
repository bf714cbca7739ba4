"""Losses, each one fused pass forward and one backward. Only the first argument gets a gradient.

``reduction`` is ``"token_mean"``, ``"seq_mean_token_mean"``, ``"seq_mean_token_sum"``, ``"sum"`` or
``"none"``, and ``denominator`` replaces its count of tokens or rows.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from rlguard._health import Health
from rlguard._library import numbers_or_tensors, ops
from rlguard._metrics import named
from rlguard._packing import call_packed
from rlguard._results import Loss, OnNonfinite


def _loss(
    operation: str, *args: Tensor | None, denominator: float | Tensor | None, **options: Any
) -> Loss:
    if denominator is not None:
        options |= numbers_or_tensors(denominator=denominator)
    per_token = options["reduction"] == "none"
    op = getattr(ops, operation).default
    value, valid, metrics, health, *_ = call_packed(
        op, (0, 1) if per_token else (), *args, **options
    )
    return Loss(value, valid if per_token else None, named(operation, metrics), Health(health))


def policy_loss(
    log_probs: Tensor,
    old_log_probs: Tensor | None,
    advantages: Tensor,
    mask: Tensor | None = None,
    *,
    kind: str = "ppo",
    clip_low: float = 0.2,
    clip_high: float = 0.2,
    dual_clip: float | None = None,
    weights: Tensor | None = None,
    reduction: str | None = None,
    denominator: float | Tensor | None = None,
    clamp: float | None = 20.0,
    tau_pos: float = 1.0,
    tau_neg: float = 1.05,
    on_nonfinite: OnNonfinite = "guard",
    offsets: Tensor | None = None,
) -> Loss:
    """A policy-gradient loss: PPO, GSPO, CISPO, SAPO, GMPO or REINFORCE.

    ``old_log_probs=None`` is on-policy. ``advantages`` and ``weights`` hold a value per token or
    per row. The metrics are ``pg_clipfrac``, ``pg_clipfrac_lower`` and ``ppo_kl``.
    """
    return _loss(
        "policy_loss",
        log_probs,
        old_log_probs,
        advantages,
        mask,
        kind=kind,
        clip_low=clip_low,
        clip_high=clip_high,
        dual_clip=dual_clip,
        weights=weights,
        reduction=reduction,
        denominator=denominator,
        clamp=clamp,
        tau_pos=tau_pos,
        tau_neg=tau_neg,
        on_nonfinite=on_nonfinite,
        offsets=offsets,
    )


def kl_estimate(
    log_probs: Tensor,
    ref_log_probs: Tensor,
    mask: Tensor | None = None,
    *,
    kind: str = "k3",
    cap: float | None = None,
    straight_through: bool = False,
    reduction: str | None = None,
    denominator: float | Tensor | None = None,
    clamp: float = 20.0,
    on_nonfinite: OnNonfinite = "guard",
    offsets: Tensor | None = None,
) -> Loss:
    """KL(policy || reference) by k1, abs, k2 or k3, also under verl's names."""
    return _loss(
        "kl_estimate",
        log_probs,
        ref_log_probs,
        mask,
        kind=kind,
        cap=cap,
        straight_through=straight_through,
        reduction=reduction,
        denominator=denominator,
        clamp=clamp,
        on_nonfinite=on_nonfinite,
        offsets=offsets,
    )


def value_loss(
    values: Tensor,
    old_values: Tensor,
    returns: Tensor,
    mask: Tensor | None = None,
    *,
    clip: float | None = 0.5,
    reduction: str | None = None,
    denominator: float | Tensor | None = None,
    on_nonfinite: OnNonfinite = "guard",
    offsets: Tensor | None = None,
) -> Loss:
    """Half the larger squared error of the value and the clipped value."""
    return _loss(
        "value_loss",
        values,
        old_values,
        returns,
        mask,
        clip=clip,
        reduction=reduction,
        denominator=denominator,
        on_nonfinite=on_nonfinite,
        offsets=offsets,
    )


def aggregate(
    x: Tensor,
    mask: Tensor | None = None,
    *,
    reduction: str | None = None,
    denominator: float | Tensor | None = None,
    on_nonfinite: OnNonfinite = "guard",
    offsets: Tensor | None = None,
) -> Loss:
    """Reduces a per-token loss of your own."""
    return _loss(
        "aggregate",
        x,
        mask,
        reduction=reduction,
        denominator=denominator,
        on_nonfinite=on_nonfinite,
        offsets=offsets,
    )
