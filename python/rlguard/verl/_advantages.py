"""Advantage estimators with verl's signatures. These return no metrics, so faults are logged."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

import rlguard

_Result = TypeVar("_Result", rlguard.Guarded, rlguard.Advantages, rlguard.Stats)


def _logged(result: _Result) -> _Result:
    if not result.health.ok:
        logging.getLogger("rlguard").warning("%s", result.health)
    return result


def _group_advantages(
    rewards: Tensor, mask: Tensor, index: Sequence[Any], **options: Any
) -> tuple[Tensor, Tensor]:
    """Each response's advantage at each of its tokens, and the mask without the unscored ones."""
    # A reward may lie on a masked token, such as a tool's last, so the whole row counts.
    scores = _logged(rlguard.masked_stats(rewards, dim=-1, on_nonfinite="propagate")).sum
    numbers: dict[Any, int] = {}
    names = index.tolist() if isinstance(index, Tensor) else index
    groups = torch.tensor(
        [numbers.setdefault(name, len(numbers)) for name in names], device=scores.device
    )
    result = rlguard.group_normalize(scores, groups, **options)
    valid = mask.ne(0) & result.valid[:, None]
    return torch.where(valid, result.value[:, None], 0), valid


def _grpo(
    token_level_rewards: Tensor,
    response_mask: Tensor,
    index: Sequence[Any],
    epsilon: float = 1e-6,
    norm_adv_by_std_in_grpo: bool | None = None,
    config: Any = None,
    **_: Any,
) -> tuple[Tensor, Tensor]:
    scale = norm_adv_by_std_in_grpo
    if scale is None:
        scale = config is None or config.get("norm_adv_by_std_in_grpo", True)
    advantages, _valid = _group_advantages(
        token_level_rewards, response_mask, index, scale=scale, eps=epsilon
    )
    return advantages, advantages


def _rloo(
    token_level_rewards: Tensor, response_mask: Tensor, index: Sequence[Any], **_: Any
) -> tuple[Tensor, Tensor]:
    advantages, _valid = _group_advantages(
        token_level_rewards, response_mask, index, baseline="leave_one_out", scale=False
    )
    return advantages, advantages


def _reinforce_plus_plus_baseline(
    token_level_rewards: Tensor, response_mask: Tensor, index: Sequence[Any], **_: Any
) -> tuple[Tensor, Tensor]:
    advantages = rlguard.whiten(
        *_group_advantages(token_level_rewards, response_mask, index, scale=False)
    ).value
    return advantages, advantages


def _reinforce_plus_plus(
    token_level_rewards: Tensor, response_mask: Tensor, config: Any, **_: Any
) -> tuple[Tensor, Tensor]:
    returns = _logged(
        rlguard.discounted_returns(token_level_rewards, response_mask, gamma=config.gamma)
    )
    return rlguard.whiten(returns.value, returns.valid).value, returns.value


def _remax(
    token_level_rewards: Tensor, reward_baselines: Tensor, response_mask: Tensor, **_: Any
) -> tuple[Tensor, Tensor]:
    returns = _logged(rlguard.discounted_returns(token_level_rewards, response_mask))
    baselines = reward_baselines[:, None].expand_as(returns.value)
    return _logged(
        rlguard.masked_log_ratio(returns.value, baselines, returns.valid, clamp=None)
    ).value, returns.value


def _gae(
    token_level_rewards: Tensor, values: Tensor, response_mask: Tensor, gamma: float, lam: float
) -> tuple[Tensor, Tensor]:
    result = _logged(
        rlguard.gae(token_level_rewards, values, response_mask, gamma=float(gamma), lam=float(lam))
    )
    # The critic still trains on a dropped response, so its target there is its own value.
    dropped = response_mask.ne(0) & ~result.valid
    returns = torch.where(dropped, values.detach().nan_to_num(0, 0, 0), result.returns)
    return rlguard.whiten(result.value, result.valid).value, returns


ESTIMATORS: dict[str, Callable[..., tuple[Tensor, Tensor]]] = {
    "grpo": _grpo,
    "rloo": _rloo,
    "reinforce_plus_plus": _reinforce_plus_plus,
    "reinforce_plus_plus_baseline": _reinforce_plus_plus_baseline,
    "remax": _remax,
    "gae": _gae,
}
