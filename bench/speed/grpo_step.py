"""One GRPO step after the log-probs: metrics, weights, advantages, loss, KL and backward."""

from torch import Tensor

import rlguard
from bench.peers import textbook, verl_formulas
from bench.speed.data import Data
from bench.speed.operations import Arguments, Operation, read, verl_peer

# The policy loss nearly cancels, so a large KL term gives the agreement check a scale.
GROUP_SIZE, BETA = 8, 1.0
METRIC = "rollout_corr/k3_kl"


def _inputs(data: Data) -> Arguments:
    """The new, old, rollout and reference log-probs; a reward for each token; the mask."""
    new, old = data.log_probs()
    rollout, reference = (old + (data.normal() - 0.5) / spread for spread in (16, 4))
    return new, old, rollout, reference, data.normal(), data.mask()


def _guarded(*arguments: Tensor) -> tuple[Tensor, ...]:
    new, old, rollout, reference, rewards, mask = arguments
    metrics = rlguard.rollout_metrics(old, rollout, mask).metrics
    weights = rlguard.rollout_correction(old, rollout, mask, cap=textbook.WEIGHT_CAP)
    advantages = rlguard.group_normalize(rewards.sum(-1), GROUP_SIZE).value
    loss = rlguard.policy_loss(new, old, advantages, weights.valid, weights=weights.value)
    kl = rlguard.kl_estimate(new, reference, weights.valid)
    rlguard.to_numbers(metrics | weights.metrics | loss.metrics)
    return loss.value + BETA * kl.value, metrics[METRIC]


def _textbook(*arguments: Tensor) -> tuple[Tensor, ...]:
    new, old, rollout, reference, rewards, mask = arguments
    metric = textbook.rollout_metrics(old, rollout, mask)[textbook.DRIFT_METRICS.index(METRIC)]
    weights = textbook.rollout_correction(old, rollout, mask)[0]
    advantages = textbook.group_normalize(rewards.sum(-1), GROUP_SIZE)[:, None]
    loss = textbook.ppo(new, old, advantages * weights, mask)[0]
    return loss + BETA * textbook.k3(new, reference, mask), metric


def _verl(*arguments: Tensor) -> tuple[Tensor, ...]:
    from verl.trainer.ppo.rollout_corr_helper import compute_rollout_correction_weights

    new, old, rollout, reference, rewards, mask = arguments
    metric = verl_formulas.rollout_metrics(old, rollout, mask)[textbook.DRIFT_METRICS.index(METRIC)]
    weights, _ = compute_rollout_correction_weights(
        old - rollout, mask, "token", textbook.WEIGHT_CAP
    )
    advantages = verl_formulas.grpo_advantages(rewards, mask, GROUP_SIZE)
    kept = mask.bool()  # As its actor does.
    loss = verl_formulas.policy_loss("vanilla", new, old, advantages, kept, weights=weights)[0]
    return loss + BETA * verl_formulas.k3(new, reference, kept), metric


GRPO_STEP = Operation(
    "GRPO step",
    _inputs,
    _guarded,
    _textbook,
    floor=lambda new, *others: (read(new, *others), new.detach().clone()),
    peers=verl_peer(_verl),
    backward=True,
    compiled=False,
)
