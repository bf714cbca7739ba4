"""Each operation's inputs, and the ways to compute it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

import rlguard
from bench.peers import textbook, trl_formulas, verl_formulas
from bench.speed.data import Data

VERL, TRL = "verl", "TRL"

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
    rewrites: tuple[Formula, ...] = ()  # Of `textbook`; the fastest form is timed.
    peers: Mapping[str, Formula] = field(default_factory=dict)  # Other libraries, a column each.
    backward: bool = False  # Also differentiate the first result by the first input.
    compiled: bool = True  # Whether torch.compile is a side.
    peers_leave_padding: bool = False  # Then it is zeroed, untimed, by the last input.


def read(*arguments: object) -> None:
    """Sums each tensor's bytes as float32, which is ATen's fastest pass over memory."""
    for argument in arguments:
        if isinstance(argument, Tensor):
            argument.detach().view(-1).view(torch.float32).sum()


def _guarded_stats(x: Tensor, mask: Tensor, dim: int | None) -> tuple[Tensor, ...]:
    stats = rlguard.masked_stats(x, mask, dim=dim)
    return stats.mean, stats.var, stats.min, stats.max


def _masked_values(data: Data) -> Arguments:
    return data.normal(), data.mask(), data.layout.dim


def _masked_log_probs(data: Data) -> Arguments:
    return *data.log_probs(), data.mask()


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


def _loss_floor(x: Tensor, *others: Tensor) -> None:
    """Backward reads every input again, and writes the gradient."""
    *data, mask = others
    read(x, *others)
    (torch.addcmul if len(data) == 2 else torch.add)(x.detach(), *data)
    read(mask)


def _gradient_floor(*arguments: Tensor) -> None:
    """For a loss whose backward needs the mask alone."""
    read(*arguments)
    arguments[-1].to(arguments[0].dtype)


def _loss_inputs(data: Data) -> Arguments:
    return *data.log_probs(), data.normal(), data.mask()


def _policy_loss(name: str, formula: Formula, *metrics: str) -> Operation:
    def guarded(*arguments: Tensor) -> tuple[Tensor, ...]:
        loss = rlguard.policy_loss(*arguments, kind=name.lower())
        return loss.value, *(loss.metrics[metric] for metric in metrics)

    return Operation(
        f"{name} forward + backward", _loss_inputs, guarded, formula, _loss_floor, backward=True
    )


def _guarded_value_loss(*arguments: Tensor) -> tuple[Tensor, ...]:
    loss = rlguard.value_loss(*arguments, clip=textbook.CLIP)
    return loss.value, loss.metrics["vf_clipfrac"]


def _guarded_gae(*arguments: Tensor) -> tuple[Tensor, ...]:
    result = rlguard.gae(*arguments, gamma=textbook.GAMMA, lam=textbook.LAM)
    return rlguard.whiten(result.value, result.valid).value, result.returns


def _guarded_rollout_metrics(*arguments: Tensor) -> tuple[Tensor, ...]:
    metrics = rlguard.rollout_metrics(*arguments).metrics
    return tuple(metrics[key] for key in textbook.DRIFT_METRICS)


def _guarded_rollout_correction(*arguments: Tensor) -> tuple[Tensor, ...]:
    result = rlguard.rollout_correction(
        *arguments, cap=textbook.WEIGHT_CAP, reject={"token_k2": textbook.K2_LIMIT}
    )
    return (
        result.value,
        result.metrics["rollout_corr/rollout_is_eff_sample_size"],
        result.metrics["rollout_corr/rollout_rs_masked_fraction"],
    )


def verl_peer(formula: Formula) -> dict[str, Formula]:
    return {VERL: formula} if verl_formulas.INSTALLED else {}


PPO = replace(
    _policy_loss("PPO", textbook.ppo, "pg_clipfrac", "ppo_kl"),
    rewrites=(textbook.ppo_by_sign, textbook.ppo_by_where),
    peers=verl_peer(partial(verl_formulas.policy_loss, "vanilla"))
    | ({TRL: trl_formulas.ppo} if trl_formulas.INSTALLED else {}),
)
GSPO = replace(
    _policy_loss("GSPO", textbook.gspo, "pg_clipfrac", "ppo_kl"),
    inputs=lambda data: (*data.log_probs(), data.normal()[:, 0].contiguous(), data.mask()),
    floor=_gradient_floor,
)
CISPO = replace(
    _policy_loss("CISPO", textbook.cispo, "pg_clipfrac", "ppo_kl"),
    peers=verl_peer(partial(verl_formulas.policy_loss, "cispo")),
)
SAPO = _policy_loss("SAPO", textbook.sapo, "ppo_kl")
GMPO = _policy_loss("GMPO", textbook.gmpo, "pg_clipfrac", "ppo_kl")
REINFORCE = _policy_loss("REINFORCE", textbook.reinforce, "ppo_kl")
K3 = Operation(
    "k3 forward + backward",
    inputs=_masked_log_probs,
    guarded=lambda *arguments: rlguard.kl_estimate(*arguments).value,
    textbook=textbook.k3,
    peers=verl_peer(verl_formulas.k3),
    floor=_loss_floor,
    backward=True,
)
VALUE_LOSS = Operation(
    "value_loss forward + backward",
    inputs=_loss_inputs,
    guarded=_guarded_value_loss,
    textbook=textbook.value_loss,
    peers=verl_peer(verl_formulas.value_loss),
    floor=_loss_floor,
    backward=True,
)
AGGREGATE = Operation(
    "aggregate forward + backward",
    inputs=lambda data: (data.normal(), data.mask()),
    guarded=lambda x, mask: rlguard.aggregate(x, mask).value,
    textbook=textbook.aggregate,
    floor=_gradient_floor,
    backward=True,
)
GAE = Operation(
    "gae + whiten",  # verl's function whitens too.
    inputs=lambda data: (data.normal(), data.normal(), data.mask()),
    guarded=_guarded_gae,
    textbook=textbook.gae,
    floor=lambda rewards, values, mask: (rewards.clone(), values.clone(), read(mask)),
    peers=verl_peer(verl_formulas.gae),
    compiled=False,  # It would unroll the loop over time.
    peers_leave_padding=True,
)
ROLLOUT_METRICS = Operation(
    "rollout_metrics",
    inputs=_masked_log_probs,
    guarded=_guarded_rollout_metrics,
    textbook=textbook.rollout_metrics,
    floor=read,
    peers=verl_peer(verl_formulas.rollout_metrics),
    compiled=False,
)
ROLLOUT_CORRECTION = Operation(
    "rollout_correction",
    inputs=_masked_log_probs,
    guarded=_guarded_rollout_correction,
    textbook=textbook.rollout_correction,
    floor=lambda log_probs, rollout, mask: (log_probs - rollout, mask.clone()),
    peers=verl_peer(verl_formulas.rollout_correction),
    compiled=False,
)
