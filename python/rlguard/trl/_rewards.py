"""TRL's rewards and advantages. To TRL, NaN means "does not apply", and None becomes NaN."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from trl.trainer.utils import is_async_callable

import rlguard

_EPS = 1e-4


def marking_faults(function: Any, faults: dict[int, float]) -> Callable[..., Any]:
    """The reward function, with inf for a nonfinite reward, which goes into `faults` by place."""

    def marked(rewards: Any) -> list[Any]:
        rewards = list(rewards)
        faults.update(
            (k, float(x)) for k, x in enumerate(rewards) if x is not None and not math.isfinite(x)
        )
        return [math.inf if k in faults else x for k, x in enumerate(rewards)]

    async def awaited(**arguments: Any) -> list[Any]:
        return marked(await function(**arguments))

    if isinstance(function, nn.Module):
        return function
    return awaited if is_async_callable(function) else lambda **kw: marked(function(**kw))


def advantages(
    rewards: Tensor, weights: Tensor, group_size: int, aggregation: str, scale: str
) -> Tensor:
    """GRPO's. An unscored completion gets 0, and does not move its group's baseline."""

    def normalized(scores: Tensor, size: int, scale: bool = True) -> Tensor:
        return rlguard.group_normalize(
            scores, size, scale=scale, eps=_EPS, on_nonfinite="skip"
        ).value

    unscored = rewards.isnan().all(1)
    if aggregation == "normalize_then_sum":
        rewards = normalized(rewards.T, group_size).T
    scores = (rewards * weights.to(rewards.device)).nansum(1).masked_fill(unscored, torch.nan)
    if aggregation == "normalize_then_sum":
        return normalized(scores, len(scores))
    result = normalized(scores, group_size, scale == "group")
    if scale != "batch":
        return result
    return result / (rlguard.masked_stats(scores, on_nonfinite="skip").std + _EPS)
