"""Rewards and advantages, with verl's signatures."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from verl.trainer.ppo import core_algos

import rlguard
from rlguard.verl._logs import counted, logged


def _scores(rewards: Tensor) -> Tensor:
    """A reward may lie on a masked token, such as a tool's last, so the whole row counts."""
    return logged("rewards", rlguard.masked_stats(rewards, dim=-1, on_nonfinite="propagate")).sum


def _groups(index: Sequence[Any], device: torch.device) -> Tensor:
    numbers: dict[Any, int] = {}
    names = index.tolist() if isinstance(index, Tensor) else index
    return torch.tensor([numbers.setdefault(name, len(numbers)) for name in names], device=device)


def _group_advantages(
    rewards: Tensor, mask: Tensor, index: Sequence[Any], **options: Any
) -> tuple[Tensor, Tensor]:
    """Each response's advantage at each of its tokens, and the mask without the unscored ones."""
    scores, groups = _scores(rewards), _groups(index, rewards.device)
    result = rlguard.group_normalize(scores, groups, **options)
    # To verl, the only sample of a prompt has a baseline of 0 and a deviation of 1.
    alone = scores / (1 + options["eps"]) if options["scale"] else scores
    advantages = alone.where(groups.bincount()[groups] == 1, result.value)
    valid = mask.ne(0) & result.valid[:, None]
    return torch.where(valid, advantages[:, None], 0), valid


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
    returns = logged(
        "rewards",
        rlguard.discounted_returns(token_level_rewards, response_mask, gamma=config.gamma),
    )
    return rlguard.whiten(returns.value, returns.valid).value, returns.value


def _remax(
    token_level_rewards: Tensor, reward_baselines: Tensor, response_mask: Tensor, **_: Any
) -> tuple[Tensor, Tensor]:
    returns = logged("rewards", rlguard.discounted_returns(token_level_rewards, response_mask))
    baselines = reward_baselines[:, None].expand_as(returns.value)
    return logged(
        "rewards", rlguard.masked_log_ratio(returns.value, baselines, returns.valid, clamp=None)
    ).value, returns.value


def _gae(
    token_level_rewards: Tensor, values: Tensor, response_mask: Tensor, gamma: float, lam: float
) -> tuple[Tensor, Tensor]:
    result = logged(
        "rewards",
        rlguard.gae(token_level_rewards, values, response_mask, gamma=float(gamma), lam=float(lam)),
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


def on_good_responses(
    theirs: Callable[..., tuple[Tensor, Tensor]], *args: Any, **kwargs: Any
) -> tuple[Tensor, Tensor]:
    """One of verl's estimators, on the responses whose inputs are finite. The others get 0."""
    given = inspect.signature(theirs).bind(*args, **kwargs)
    named = given.arguments
    rewards, mask = named["token_level_rewards"], named["response_mask"].bool()
    scores = _scores(rewards)
    for name in ("old_log_probs", "sum_pi_squared", "rollout_is_weights"):
        if named.get(name) is not None:
            valid = logged(name, rlguard.screen([named[name]], mask)).valid
            scores = scores.where(valid.eq(mask).all(-1), torch.nan)
            named[name] = named[name].where(valid, 0)
    columns = named.get("non_tensor_batch") or {}  # GDPO's rewards are there.
    for key in (named["config"].get("gdpo_reward_keys") or ()) if columns else ():
        scores = scores + 0 * scores.new_tensor([float(x) for x in columns[key]])
    groups = _groups(named.get("index", range(len(scores))), scores.device)
    good = rlguard.group_normalize(scores, groups).valid
    if good.all():
        return theirs(*given.args, **given.kwargs)

    # To verl, a group of one has a baseline of 0.
    survivors = groups.bincount(good.double())[groups]
    good &= (survivors > 1) | (groups.bincount()[groups] == 1)
    if not good.any():
        return torch.zeros_like(rewards), torch.zeros_like(rewards)
    for name, value in named.items():
        if name == "batch" or (isinstance(value, Tensor) and value.dim() > 0):
            named[name] = value[good]
    if columns:
        named["non_tensor_batch"] = {k: x[good.cpu().numpy()] for k, x in columns.items()}
    if "index" in named:
        named["index"] = groups[good].cpu().numpy()
    advantages, returns = (
        part.new_zeros(rewards.shape).index_put((good,), part)
        for part in theirs(*given.args, **given.kwargs)
    )
    return advantages, returns


def resampled(theirs: Callable[..., Any], data: Any, *args: Any, **kwargs: Any) -> Any:
    """PF-PPO draws by score, and must not draw a response that has none."""
    good = data.batch["token_level_scores"].isfinite().all(-1).cpu()
    if good.all() or not good.any():
        return theirs(data, *args, **kwargs) if good.any() else data
    rows, scored = torch.arange(len(good)), good.nonzero()[:, 0]
    rows[~good] = scored[torch.randint(len(scored), (len(good) - len(scored),))]
    return theirs(data.select_idxs(rows), *args, **kwargs)


def whiten(_: Any, values: Tensor, mask: Tensor, shift_mean: bool = True) -> Tensor:
    return counted("advantages", rlguard.whiten(values, mask, center=shift_mean)).value


def kl_in_rewards(_: Any, data: Any, kl_ctrl: Any, kl_penalty: str = "kl") -> Any:
    """A token with a bad log-prob has no penalty, and no say in the next coefficient."""
    batch, beta = data.batch, kl_ctrl.value
    kl = core_algos.kl_penalty(batch["old_log_probs"], batch["ref_log_prob"], kl_penalty)
    rows = counted("kl_in_rewards", rlguard.masked_mean(kl, batch["response_mask"], dim=-1)).value
    penalties = kl.nan_to_num(0) * batch["response_mask"]
    batch["token_level_rewards"] = batch["token_level_scores"] - beta * penalties
    mean = rows.nanmean().item()
    if not math.isnan(mean):
        kl_ctrl.update(current_kl=mean, n_steps=len(rows))
    return data, {"actor/reward_kl_penalty": mean, "actor/reward_kl_penalty_coeff": beta}
