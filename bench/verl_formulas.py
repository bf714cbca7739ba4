"""verl's own functions, with the results of `textbook`. verl is optional, and slow to import."""

import importlib.util

import torch
from torch import Tensor

import textbook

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
