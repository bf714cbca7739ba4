"""The unguarded formulas. Each converts its mask once, which is fastest, eager and compiled."""

import torch
from torch import Tensor

CLIP = 0.2
GAMMA, LAM = 0.99, 0.95
WEIGHT_CAP, K2_LIMIT = 1.25, 0.04
DRIFT_METRICS = [
    *(f"training/rollout_probs_diff_{name}" for name in ("max", "mean", "std")),
    "training/rollout_actor_probs_pearson_corr",
    *(
        f"rollout_corr/{side}{name}"
        for side in ("training", "rollout")
        for name in ("_log_ppl", "_ppl")
    ),
    *(f"rollout_corr/{name}" for name in ("kl", "k3_kl", "chi2_token")),
    *(f"rollout_corr/log_ppl_{name}" for name in ("diff", "abs_diff", "diff_max", "diff_min")),
    "rollout_corr/ppl_ratio",
    "rollout_corr/chi2_seq",
]


def ppo(
    log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, mask: Tensor
) -> tuple[Tensor, ...]:
    weight = mask.to(log_probs.dtype)
    count = weight.sum()
    log_ratio = log_probs - old_log_probs
    ratio = log_ratio.exp()
    unclipped = advantages * ratio
    clipped = advantages * ratio.clamp(1 - CLIP, 1 + CLIP)
    return (
        -(torch.minimum(unclipped, clipped) * weight).sum() / count,
        ((clipped < unclipped) * weight).sum() / count,
        -(log_ratio.detach() * weight).sum() / count,
    )


def ppo_by_sign(
    log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, mask: Tensor
) -> tuple[Tensor, ...]:
    """`ppo` without `minimum`, whose backward pays for ties."""
    weight = mask.to(log_probs.dtype)
    count = weight.sum()
    log_ratio = log_probs - old_log_probs
    ratio = log_ratio.exp()
    clipped = torch.where(advantages >= 0, ratio.clamp(max=1 + CLIP), ratio.clamp(min=1 - CLIP))
    return (
        -(advantages * clipped * weight).sum() / count,
        torch.where(clipped != ratio, weight, 0).sum() / count,
        -(log_ratio.detach() * weight).sum() / count,
    )


def ppo_by_where(
    log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, mask: Tensor
) -> tuple[Tensor, ...]:
    """`ppo_by_sign`, masked by a selection in place of a product."""
    kept, count = mask != 0, mask.sum(dtype=log_probs.dtype)
    log_ratio = (log_probs - old_log_probs).where(kept, 0)
    ratio = log_ratio.exp()
    clipped = torch.where(advantages >= 0, ratio.clamp(max=1 + CLIP), ratio.clamp(min=1 - CLIP))
    return (
        -(advantages * clipped).where(kept, 0).sum() / count,
        (clipped != ratio).sum(dtype=ratio.dtype) / count,
        -log_ratio.detach().sum() / count,
    )


def masked_mean(x: Tensor, mask: Tensor, dim: int | None) -> Tensor:
    weight = mask.to(x.dtype)
    return (x * weight).sum(dim) / weight.sum(dim)


def _moments(x: Tensor, mask: Tensor, dim: int | None) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, the masked deviations from it, and the sample variance."""
    weight = mask.to(x.dtype)
    count = weight.sum(dim, keepdim=True)
    mean = (x * weight).sum(dim, keepdim=True) / count
    deviation = (x - mean) * weight
    return mean, deviation, deviation.square().sum(dim, keepdim=True) / (count - 1)


def masked_stats(x: Tensor, mask: Tensor, dim: int | None) -> tuple[Tensor, ...]:
    mean, _, var = _moments(x, mask, dim)
    kept, dims = mask.bool(), () if dim is None else dim
    lowest, highest = x.where(kept, torch.inf).amin(dims), x.where(kept, -torch.inf).amax(dims)
    return mean.squeeze(), var.squeeze(), lowest, highest


def masked_stats_by_weight(x: Tensor, mask: Tensor, dim: int | None) -> tuple[Tensor, ...]:
    """`masked_stats` without a cast to bool, which doubles the compiled time on a float mask."""
    weight, dims = mask.to(x.dtype), () if dim is None else dim
    count = weight.sum(dim, keepdim=True)
    mean = (x * weight).sum(dim, keepdim=True) / count
    var = ((x - mean).square() * weight).sum(dim, keepdim=True) / (count - 1)
    kept = weight != 0
    lowest, highest = x.where(kept, torch.inf).amin(dims), x.where(kept, -torch.inf).amax(dims)
    return mean.squeeze(), var.squeeze(), lowest, highest


def whiten(x: Tensor, mask: Tensor, dim: int | None) -> Tensor:
    _, deviation, var = _moments(x, mask, dim)
    return deviation * (var + 1e-8).rsqrt()


def masked_log_ratio(log_p: Tensor, log_q: Tensor, mask: Tensor) -> Tensor:
    return (log_p - log_q).clamp(-20, 20) * mask.to(log_p.dtype)


def l2_normalize(x: Tensor, mask: Tensor, dim: int) -> Tensor:
    kept = x * mask.to(x.dtype)
    return kept * kept.square().sum(dim, keepdim=True).clamp(min=1e-24).rsqrt()


def pearson(x: Tensor, y: Tensor, mask: Tensor) -> Tensor:
    weight = mask.to(x.dtype)
    count = weight.sum()
    dx = (x - (x * weight).sum() / count) * weight
    dy = (y - (y * weight).sum() / count) * weight
    return (dx * dy).sum() / (dx.square().sum() * dy.square().sum()).sqrt()


def group_normalize(scores: Tensor, group_size: int) -> Tensor:
    groups = scores.view(-1, group_size)
    deviation = groups - groups.mean(1, keepdim=True)
    std = (deviation.square().sum(1, keepdim=True) / (group_size - 1)).sqrt()
    return (deviation / (std + 1e-6)).view_as(scores)


def apply_temperature(logits: Tensor, temperature: float) -> Tensor:
    return logits / temperature


def _token_mean(x: Tensor, weight: Tensor) -> Tensor:
    return (x * weight).sum() / weight.sum()


def _row_means(x: Tensor, weight: Tensor) -> Tensor:
    return (x * weight).sum(-1) / weight.sum(-1)


def gspo(
    log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, mask: Tensor
) -> tuple[Tensor, ...]:
    """With one advantage for each row, all but the row means is work on rows."""
    weight = mask.to(log_probs.dtype)
    counts = weight.sum(-1)
    log_ratio = _row_means(log_probs - old_log_probs, weight)
    ratio = log_ratio.exp()
    clipped = torch.where(advantages >= 0, ratio.clamp(max=1 + CLIP), ratio.clamp(min=1 - CLIP))
    return (
        -(advantages * clipped).mean(),
        _token_mean(clipped != ratio, counts),
        -_token_mean(log_ratio.detach(), counts),
    )


def cispo(
    log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, mask: Tensor
) -> tuple[Tensor, ...]:
    weight = mask.to(log_probs.dtype)
    log_ratio = log_probs.detach() - old_log_probs
    ratio = log_ratio.exp()
    clipped = ratio.clamp(1 - CLIP, 1 + CLIP)
    return (
        -_token_mean(clipped * advantages * log_probs, weight),
        torch.where(clipped != ratio, weight, 0).sum() / weight.sum(),
        -_token_mean(log_ratio, weight),
    )


def sapo(
    log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, mask: Tensor
) -> tuple[Tensor, ...]:
    weight = mask.to(log_probs.dtype)
    log_ratio = log_probs - old_log_probs
    tau = torch.where(advantages > 0, 1.0, 1.05)
    gate = (tau * (log_ratio.exp() - 1)).sigmoid() * 4 / tau
    return -_row_means(advantages * gate, weight).mean(), -_token_mean(log_ratio.detach(), weight)


def gmpo(
    log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, mask: Tensor
) -> tuple[Tensor, ...]:
    """By the advantage's sign: choosing between two clamps triples the compiled time."""
    weight = mask.to(log_probs.dtype)
    log_ratio = log_probs - old_log_probs
    sign = advantages.sign()
    clipped = sign * (sign * log_ratio).clamp(max=CLIP)
    return (
        -(_row_means(advantages, weight) * _row_means(clipped, weight).exp()).mean(),
        _token_mean(torch.where(log_ratio.abs() > CLIP, sign.clamp(min=0), 0), weight),
        -_token_mean(log_ratio.detach(), weight),
    )


def reinforce(
    log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, mask: Tensor
) -> tuple[Tensor, ...]:
    weight = mask.to(log_probs.dtype)
    return (
        -_token_mean(advantages * log_probs, weight),
        _token_mean(old_log_probs - log_probs.detach(), weight),
    )


def k3(log_probs: Tensor, ref_log_probs: Tensor, mask: Tensor) -> Tensor:
    log_ratio = ref_log_probs - log_probs
    return _token_mean(log_ratio.exp() - log_ratio - 1, mask.to(log_probs.dtype))


def value_loss(
    values: Tensor, old_values: Tensor, returns: Tensor, mask: Tensor
) -> tuple[Tensor, ...]:
    weight = mask.to(values.dtype)
    plain = (values - returns).square()
    clipped = (values.clamp(old_values - CLIP, old_values + CLIP) - returns).square()
    return (
        0.5 * _token_mean(torch.maximum(plain, clipped), weight),
        torch.where(clipped > plain, weight, 0).sum() / weight.sum(),
    )


def aggregate(x: Tensor, mask: Tensor) -> Tensor:
    return _token_mean(x, mask.to(x.dtype))


def gae(rewards: Tensor, values: Tensor, mask: Tensor) -> tuple[Tensor, ...]:
    """Whitened advantages, and returns."""
    advantage = next_value = torch.zeros_like(values[:, 0])
    steps = []
    for reward, value, kept in reversed([*zip(rewards.T, values.T, mask.bool().T, strict=True)]):
        stepped = reward + GAMMA * (next_value + LAM * advantage) - value
        advantage, next_value = stepped.where(kept, advantage), value.where(kept, next_value)
        steps.append(advantage)
    advantages = torch.stack(steps[::-1], dim=1)
    return whiten(advantages, mask, None), (advantages + values) * mask


def rollout_metrics(log_probs: Tensor, rollout: Tensor, mask: Tensor) -> tuple[Tensor, ...]:
    """In the order of `DRIFT_METRICS`."""
    weight = mask.to(log_probs.dtype)
    probs, rollout_probs = log_probs.exp(), rollout.exp()
    gap = (probs - rollout_probs).abs()
    gap_mean, _, gap_var = _moments(gap, weight, None)
    log_ppl, rollout_log_ppl = -_row_means(log_probs, weight), -_row_means(rollout, weight)
    log_ratio = log_probs - rollout
    diff = -_row_means(log_ratio, weight)
    return (
        (gap * weight).max(),
        gap_mean.squeeze(),
        gap_var.sqrt().squeeze(),
        pearson(probs, rollout_probs, weight),
        log_ppl.mean(),
        log_ppl.exp().mean(),
        rollout_log_ppl.mean(),
        rollout_log_ppl.exp().mean(),
        -_token_mean(log_ratio, weight),
        _token_mean(log_ratio.exp() - 1 - log_ratio, weight),
        _token_mean((2 * log_ratio).exp() - 1, weight),
        diff.mean(),
        diff.abs().mean(),
        diff.max(),
        diff.min(),
        diff.exp().mean(),
        (2 * (log_ratio * weight).sum(-1).clamp(-20, 20)).exp().mean() - 1,
    )


def rollout_correction(log_probs: Tensor, rollout: Tensor, mask: Tensor) -> tuple[Tensor, ...]:
    """The truncated weights, their effective sample size, and the share of tokens rejected."""
    weight = mask.to(log_probs.dtype)
    log_ratio = log_probs - rollout
    weights = log_ratio.exp().clamp(max=WEIGHT_CAP) * weight
    return (
        weights,
        weights.sum().square() / (weights.square().sum() * weight.sum()),
        _token_mean(log_ratio.square() / 2 > K2_LIMIT, weight),
    )
