"""The unguarded formulas. Each converts its mask once, which is fastest, eager and compiled."""

import torch
from torch import Tensor

CLIP = 0.2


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
