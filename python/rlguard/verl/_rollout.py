"""Rollout weights, rejection and drift metrics, with verl's signatures after its own function."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from verl import DataProto

import rlguard
from rlguard.verl._logs import counted

_DRIFT, _DEBUG = "rollout_corr/", "training/"


def debug_metrics(theirs: Callable[..., Any], data: Any) -> Any:
    batch = data.batch
    mask = batch.get("response_mask", batch.get("attention_mask", None))
    if mask is not None:
        mask = mask[:, -batch["responses"].size(1) :]
    if mask is not None and not mask.any():
        return theirs(data)
    result = rlguard.rollout_metrics(batch["old_log_probs"], batch["rollout_log_probs"], mask)
    return rlguard.to_numbers({k: v for k, v in result.metrics.items() if k.startswith(_DEBUG)})


def offpolicy_metrics(
    theirs: Callable[..., Any],
    old_log_prob: Tensor,
    rollout_log_prob: Tensor | None,
    response_mask: Tensor,
) -> dict[str, float]:
    if not response_mask.any():
        return dict(theirs(old_log_prob, rollout_log_prob, response_mask))
    rollout = old_log_prob if rollout_log_prob is None else rollout_log_prob
    result = rlguard.rollout_metrics(old_log_prob, rollout, response_mask)
    prefix = _DRIFT + ("training_" if rollout_log_prob is None else "")
    chosen = {k.removeprefix(_DRIFT): v for k, v in result.metrics.items() if k.startswith(prefix)}
    return rlguard.to_numbers(chosen)


def correction(
    theirs: Callable[..., Any],
    old_log_prob: Tensor,
    rollout_log_prob: Tensor,
    response_mask: Tensor,
    *args: Any,
    **kwargs: Any,
) -> tuple[Any, Tensor, dict[str, float]]:
    """verl's own rules and metrics, on the good tokens of the responses that have any."""
    if not old_log_prob.shape == rollout_log_prob.shape == response_mask.shape or (
        not response_mask.any()
    ):
        return tuple(theirs(old_log_prob, rollout_log_prob, response_mask, *args, **kwargs))
    screened = rlguard.rollout_correction(old_log_prob, rollout_log_prob, response_mask)
    valid = counted("rollout_log_probs", screened).valid
    rows, any_good = valid.any(-1), bool(valid.any())
    # With none, a made-up token gives the metrics' keys, and keeps the ranks' collectives paired.
    if not any_good:
        rows[0] = True
    mask = valid if any_good else torch.ones_like(valid)
    dtype = torch.promote_types(old_log_prob.dtype, torch.float32)
    old, rollout = (x.to(dtype).where(valid, 0)[rows] for x in (old_log_prob, rollout_log_prob))
    weights, kept, metrics = theirs(
        old, rollout, mask[rows].to(response_mask.dtype), *args, **kwargs
    )

    def in_place_of_rows(part: Tensor) -> Tensor:
        return part.new_zeros(valid.shape).index_put((rows,), part) * valid

    if weights is not None:
        tensors = {key: in_place_of_rows(x) for key, x in weights.batch.items()}
        weights = DataProto.from_dict(tensors=tensors)
    drift = rlguard.rollout_metrics(
        old_log_prob, rollout_log_prob, response_mask, on_nonfinite="skip"
    ).metrics
    shares = rlguard.to_numbers({k: v for k, v in drift.items() if "/nonfinite_" in k})
    metrics = (metrics if any_good else dict.fromkeys(metrics, math.nan)) | shares
    return weights, in_place_of_rows(kept), metrics


def correction_of_batch(theirs: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
    """Most estimators drop a masked token's reward, so that of a bad one moves to a good one."""
    tensors = batch.batch
    rewards = tensors.get("token_level_rewards", None)
    if rewards is None:
        return theirs(batch, *args, **kwargs)
    kept = tensors["response_mask"].bool()
    good = rlguard.rollout_correction(
        tensors["old_log_probs"], tensors["rollout_log_probs"], kept, on_nonfinite="skip"
    ).valid
    batch, metrics = theirs(batch, *args, **kwargs)
    lost = kept & ~good
    if lost.any():
        # In a response that has no token left, this is the first place.
        last = batch.batch["response_mask"].bool().cumsum(-1).argmax(-1, keepdim=True)
        moved = rewards.where(lost, 0).sum(-1, keepdim=True)
        batch.batch["token_level_rewards"] = rewards.where(~lost, 0).scatter_add(-1, last, moved)
    return batch, metrics
