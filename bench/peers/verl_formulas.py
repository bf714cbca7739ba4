"""verl's own functions, with the results of `textbook`. verl is optional, and slow to import."""

import importlib.util

import torch
from torch import Tensor

from bench.peers import textbook

INSTALLED = importlib.util.find_spec("verl") is not None


def gae(rewards: Tensor, values: Tensor, mask: Tensor) -> tuple[Tensor, ...]:
    from verl.trainer.ppo.core_algos import compute_gae_advantage_return

    return compute_gae_advantage_return(rewards, values, mask, textbook.GAMMA, textbook.LAM)


def rollout_metrics(log_probs: Tensor, rollout: Tensor, mask: Tensor) -> tuple[Tensor, ...]:
    from verl import DataProto
    from verl.trainer.ppo.rollout_corr_helper import compute_rollout_corr_metrics_from_logprobs
    from verl.utils.debug.metrics import calculate_debug_metrics

    tensors = {"old_log_probs": log_probs, "rollout_log_probs": rollout}
    tensors |= {"response_mask": mask, "responses": mask}
    metrics = calculate_debug_metrics(DataProto.from_dict(tensors))
    metrics |= compute_rollout_corr_metrics_from_logprobs(log_probs, rollout, mask)
    return torch.tensor([metrics[key] for key in textbook.DRIFT_METRICS]).unbind()


def rollout_correction(log_probs: Tensor, rollout: Tensor, mask: Tensor) -> tuple[Tensor, ...]:
    """Not through verl's one call for both, which would add the drift metrics to its time."""
    from verl.trainer.ppo import rollout_corr_helper as helper

    log_ratio = log_probs - rollout
    weights, metrics = helper.compute_rollout_correction_weights(
        log_ratio, mask, "token", textbook.WEIGHT_CAP
    )
    _, rejection = helper.compute_rollout_rejection_mask(
        log_ratio, mask, "token_k2", textbook.K2_LIMIT
    )
    shares = [metrics["rollout_is_eff_sample_size"], rejection["rollout_rs_masked_fraction"]]
    return weights, *torch.tensor(shares)


def policy_loss(name: str, *arguments: Tensor, weights: Tensor | None = None) -> tuple[Tensor, ...]:
    """The loss, `pg_clipfrac` and `ppo_kl`, with the dual clip out of reach."""
    from verl.trainer.ppo.core_algos import get_policy_loss_fn
    from verl.workers.config import ActorConfig

    log_probs, old, advantages, mask = arguments
    config = ActorConfig(strategy="fsdp", rollout_n=1, use_dynamic_bsz=True, clip_ratio_c=1e30)
    mode = "seq-mean-token-mean" if name == "gspo" else "token-mean"
    loss, metrics = get_policy_loss_fn(name)(
        old, log_probs, advantages, mask, mode, config, weights
    )
    return loss, *torch.tensor([metrics["actor/pg_clipfrac"], metrics["actor/ppo_kl"]])


def k3(log_probs: Tensor, ref_log_probs: Tensor, mask: Tensor) -> Tensor:
    from verl.trainer.ppo.core_algos import agg_loss, kl_penalty

    return agg_loss(kl_penalty(log_probs, ref_log_probs, "low_var_kl"), mask, "token-mean")


def value_loss(
    values: Tensor, old_values: Tensor, returns: Tensor, mask: Tensor
) -> tuple[Tensor, ...]:
    from verl.trainer.ppo.core_algos import compute_value_loss

    return compute_value_loss(values, returns, old_values, mask, textbook.CLIP)


def whiten(x: Tensor, mask: Tensor, _dim: None = None) -> Tensor:
    from verl.utils.torch_functional import masked_whiten

    return masked_whiten(x, mask)


def grpo_advantages(token_rewards: Tensor, mask: Tensor, group_size: int) -> Tensor:
    from verl.trainer.ppo.core_algos import compute_grpo_outcome_advantage

    return compute_grpo_outcome_advantage(
        token_rewards, mask, [k // group_size for k in range(len(mask))]
    )[0]


def token_log_probs(logits: Tensor, tokens: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    from verl.utils.torch_functional import entropy_from_logits, logprobs_from_logits

    scaled = logits / temperature
    return logprobs_from_logits(scaled, tokens, inplace_backward=False), entropy_from_logits(scaled)
