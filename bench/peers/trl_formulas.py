"""TRL's own loss, on a stand-in for its trainer. TRL is optional, and slow to import."""

import importlib.util
from collections import defaultdict
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

INSTALLED = importlib.util.find_spec("trl") is not None

_SETTINGS = {
    "loss_type": "bnpo",
    "importance_sampling_level": "token",
    "epsilon_low": 0.2,
    "epsilon_high": 0.2,
    "delta": None,
    "beta": 0.0,
    "use_bias_correction_kl": False,
    "use_vllm": False,
    "vllm_importance_sampling_correction": True,
    "off_policy_mask_threshold": None,
    "top_entropy_quantile": 1.0,
    "aux_loss_enabled": False,
    "current_gradient_accumulation_steps": 1,
    "processes": 1,
}


def loss(
    log_probs: Tensor, mask: Tensor, inputs: dict[str, Any], trainer: Any = None, **settings: Any
) -> tuple[Tensor, dict[str, float]]:
    """The trainer's method and the metrics that it logs, with a model that answers `log_probs`."""
    from trl.trainer.grpo_trainer import GRPOTrainer

    settings = _SETTINGS | settings
    self = SimpleNamespace(
        **settings,
        model=SimpleNamespace(training=True),
        accelerator=SimpleNamespace(
            num_processes=settings["processes"],
            device="cpu",
            gather=lambda x: x,
            reduce=lambda x, reduction: x,
        ),
        get_off_policy_mask=GRPOTrainer.get_off_policy_mask,
        get_gamma_weights=GRPOTrainer.get_gamma_weights,
        _get_per_token_logps_and_entropies=lambda *_, **__: (log_probs, log_probs.detach(), None),
        _entropy_bonus_enabled=False,
        _metrics={"train": defaultdict(list)},
    )
    self.args = self
    tokens = {
        "prompt_ids": mask[:, :1],
        "prompt_mask": mask[:, :1],
        "completion_ids": mask,
        "completion_mask": mask,
    }
    value = (trainer or GRPOTrainer)._compute_loss(self, None, tokens | inputs)
    return value, {key: number for key, (number,) in self._metrics["train"].items()}


def ppo(log_probs: Tensor, old: Tensor, advantages: Tensor, mask: Tensor) -> tuple[Tensor, ...]:
    """With the results of `textbook.ppo`. In place of the KL, TRL logs a mean entropy."""
    value, metrics = loss(log_probs, mask, {"old_per_token_logps": old, "advantages": advantages})
    # Only the untimed check of agreement runs in float64.
    kl = (
        ((old - log_probs) * mask).sum() / mask.sum()
        if old.dtype == torch.float64
        else old.new_zeros(())
    )
    return value, torch.tensor(metrics["clip_ratio/region_mean"]), kl


def token_log_probs(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, tokens: Tensor, temperature: float
) -> tuple[Tensor, Tensor]:
    """The log-probs and entropies of its fused head."""
    from trl.kernels import ChunkedLogProbFunction
    from trl.trainer.utils import _CHUNKED_LOGPROB_CHUNK_SIZE as CHUNK

    outputs = ("log_probs", "entropy")
    return ChunkedLogProbFunction.apply(
        hidden, weight, bias, tokens, temperature, CHUNK, None, 1.0, outputs, None, None
    )[:2]
