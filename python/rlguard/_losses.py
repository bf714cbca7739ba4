"""Losses, each one fused pass forward and one backward."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from rlguard._health import Health
from rlguard._library import call, ops
from rlguard._results import Loss, OnNonfinite

_POLICY_METRICS = ("pg_clipfrac", "pg_clipfrac_lower", "ppo_kl")


def _loss(
    op: Any,
    metric_names: tuple[str, ...],
    *args: Tensor | None,
    reduction: str | None,
    denominator: float | Tensor | None,
    **options: Any,
) -> Loss:
    key = "denominator_tensor" if isinstance(denominator, Tensor) else "denominator"
    value, valid, metrics, health, *_ = call(
        op, *args, reduction=reduction, **{key: denominator}, **options
    )
    named = dict(zip(metric_names, metrics.unbind(), strict=True))
    return Loss(value, valid if reduction == "none" else None, named, Health(health))


def policy_loss(
    log_probs: Tensor,
    old_log_probs: Tensor,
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
    on_nonfinite: OnNonfinite = "skip",
) -> Loss:
    """The clipped PPO objective. Only ``log_probs`` gets a gradient.

    ``advantages`` and ``weights`` hold a value per token or per row. ``reduction`` is
    ``"token_mean"`` (the default), ``"seq_mean_token_mean"``, ``"seq_mean_token_sum"``, ``"sum"``
    or ``"none"``, and ``denominator`` replaces its count of tokens or rows. The metrics are
    ``pg_clipfrac``, ``pg_clipfrac_lower`` and ``ppo_kl``.
    """
    return _loss(
        ops.policy_loss.default,
        _POLICY_METRICS,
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
        on_nonfinite=on_nonfinite,
    )
