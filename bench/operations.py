"""Each operation's inputs, and the ways to compute it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

import rlguard
import textbook
from data import Data

Arguments = tuple[object, ...]
Formula = Callable[..., Tensor | tuple[Tensor, ...]]


@dataclass(frozen=True)
class Operation:
    """All callables take what `inputs` returns, and all but `floor` return the same results."""

    name: str
    inputs: Callable[[Data], Arguments]
    guarded: Formula
    textbook: Formula
    floor: Callable[..., object]  # Reads each input and writes each result, once per direction.
    rewrites: tuple[Formula, ...] = ()  # Of `textbook`; torch.compile is timed on the fastest.
    peers: Mapping[str, Formula] = field(default_factory=dict)  # Other libraries, a column each.
    backward: bool = False  # Also differentiate the first result by the first input.


def read(*arguments: object) -> None:
    """Sums each tensor's bytes as float32, which is ATen's fastest pass over memory."""
    for argument in arguments:
        if isinstance(argument, Tensor):
            argument.detach().view(-1).view(torch.float32).sum()


def _ppo_floor(log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, mask: Tensor) -> None:
    read(log_probs, old_log_probs, advantages, mask)
    torch.addcmul(log_probs.detach(), old_log_probs, advantages)
    read(mask)


def _guarded_ppo(
    log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, mask: Tensor
) -> tuple[Tensor, ...]:
    loss = rlguard.policy_loss(log_probs, old_log_probs, advantages, mask)
    return loss.value, loss.metrics["pg_clipfrac"], loss.metrics["ppo_kl"]


def _guarded_stats(x: Tensor, mask: Tensor, dim: int | None) -> tuple[Tensor, ...]:
    stats = rlguard.masked_stats(x, mask, dim=dim)
    return stats.mean, stats.var, stats.min, stats.max


def _masked_values(data: Data) -> Arguments:
    return data.normal(), data.mask(), data.layout.dim


def _masked_log_probs(data: Data) -> Arguments:
    return *data.log_probs(), data.mask()


PPO = Operation(
    "PPO forward + backward",
    inputs=lambda data: (*data.log_probs(), data.normal(), data.mask()),
    guarded=_guarded_ppo,
    textbook=textbook.ppo,
    rewrites=(textbook.ppo_by_sign,),
    floor=_ppo_floor,
    backward=True,
)
MASKED_STATS = Operation(
    "masked_stats",
    inputs=_masked_values,
    guarded=_guarded_stats,
    textbook=textbook.masked_stats,
    rewrites=(textbook.masked_stats_by_weight,),
    floor=read,
)
MASKED_MEAN = Operation(
    "masked_mean",
    inputs=_masked_values,
    guarded=lambda x, mask, dim: rlguard.masked_mean(x, mask, dim=dim).value,
    textbook=textbook.masked_mean,
    floor=read,
)
WHITEN = Operation(
    "whiten",
    inputs=_masked_values,
    guarded=lambda x, mask, dim: rlguard.whiten(x, mask, dim=dim).value,
    textbook=textbook.whiten,
    floor=lambda x, mask, _: (x.clone(), mask.clone()),
)
MASKED_LOG_RATIO = Operation(
    "masked_log_ratio",
    inputs=_masked_log_probs,
    guarded=lambda log_p, log_q, mask: rlguard.masked_log_ratio(log_p, log_q, mask).value,
    textbook=textbook.masked_log_ratio,
    floor=lambda log_p, log_q, mask: (log_p - log_q, mask.clone()),
)
L2_NORMALIZE = Operation(
    "l2_normalize",
    inputs=_masked_values,
    guarded=lambda x, mask, dim: rlguard.l2_normalize(x, mask, dim=dim).value,
    textbook=textbook.l2_normalize,
    floor=lambda x, mask, _: (x.clone(), mask.clone()),
)
PEARSON = Operation(
    "pearson",
    inputs=_masked_log_probs,
    guarded=lambda x, y, mask: rlguard.pearson(x, y, mask).value,
    textbook=textbook.pearson,
    floor=read,
)
GROUP_NORMALIZE = Operation(
    "group_normalize",
    inputs=lambda data: (data.normal().flatten(), data.layout.shape[1]),
    guarded=lambda scores, size: rlguard.group_normalize(scores, size).value,
    textbook=textbook.group_normalize,
    floor=lambda scores, _: scores.clone(),
)
APPLY_TEMPERATURE = Operation(
    "apply_temperature",
    inputs=lambda data: (data.normal(), 0.7),
    guarded=lambda logits, temperature: rlguard.apply_temperature(logits, temperature).value,
    textbook=textbook.apply_temperature,
    floor=textbook.apply_temperature,
)
