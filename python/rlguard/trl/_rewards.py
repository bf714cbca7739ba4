"""TRL's advantages, from a reward for each completion and function."""

from __future__ import annotations

import torch
from torch import Tensor

import rlguard

_EPS = 1e-4


def screened(rewards: Tensor) -> tuple[Tensor, rlguard.Health]:
    """To TRL, NaN means "does not apply". A completion is bad with an infinite reward, or none."""
    applies = ~rewards.isnan()
    kept = applies | ~applies.any(1, keepdim=True)
    result = rlguard.screen([rewards], kept, on_nonfinite="skip_row")
    return rewards.masked_fill(~result.valid, torch.nan), result.health


def advantages(
    rewards: Tensor, weights: Tensor, group_size: int, aggregation: str, scale: str
) -> Tensor:
    """An unscored completion gets 0, and does not move its group's baseline."""
    unscored = rewards.isnan().all(1)
    if aggregation == "normalize_then_sum":  # Here a NaN is no fault.
        rewards = rlguard.group_normalize(
            rewards.T, group_size, eps=_EPS, on_nonfinite="skip"
        ).value.T
    scores = (rewards * weights.to(rewards.device)).nansum(1).masked_fill(unscored, torch.nan)
    if aggregation == "normalize_then_sum":
        return rlguard.group_normalize(scores, len(scores), eps=_EPS).value
    result = rlguard.group_normalize(scores, group_size, scale=scale == "group", eps=_EPS).value
    if scale != "batch":
        return result
    return result / (rlguard.masked_stats(scores, ~unscored).std + _EPS)
