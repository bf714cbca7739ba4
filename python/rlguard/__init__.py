"""Fused, guarded PyTorch operators for the math of RL training."""

from rlguard._advantages import discounted_returns, gae, vtrace
from rlguard._densities import log1mexp, tanh_normal_log_prob
from rlguard._health import Health
from rlguard._library import NonFiniteError
from rlguard._log_ratio import masked_log_ratio
from rlguard._losses import aggregate, kl_estimate, policy_loss, value_loss
from rlguard._metrics import to_numbers
from rlguard._normalize import group_normalize, l2_normalize, normc_, whiten
from rlguard._results import (
    Advantages,
    Guarded,
    Loss,
    Reduced,
    RolloutCorrection,
    RolloutMetrics,
    Sampled,
    Screened,
    Stats,
    TokenLogProbs,
)
from rlguard._rollout import rollout_correction, rollout_metrics
from rlguard._running_stats import RunningStats
from rlguard._screen import screen
from rlguard._statistics import masked_mean, masked_stats, pearson
from rlguard._temperature import apply_temperature, apply_temperature_
from rlguard._vocabulary import (
    categorical_js,
    categorical_kl,
    linear_token_log_probs,
    sample,
    token_log_probs,
)

__all__ = [
    "Advantages",
    "Guarded",
    "Health",
    "Loss",
    "NonFiniteError",
    "Reduced",
    "RolloutCorrection",
    "RolloutMetrics",
    "RunningStats",
    "Sampled",
    "Screened",
    "Stats",
    "TokenLogProbs",
    "aggregate",
    "apply_temperature",
    "apply_temperature_",
    "categorical_js",
    "categorical_kl",
    "discounted_returns",
    "gae",
    "group_normalize",
    "kl_estimate",
    "l2_normalize",
    "linear_token_log_probs",
    "log1mexp",
    "masked_log_ratio",
    "masked_mean",
    "masked_stats",
    "normc_",
    "pearson",
    "policy_loss",
    "rollout_correction",
    "rollout_metrics",
    "sample",
    "screen",
    "tanh_normal_log_prob",
    "to_numbers",
    "token_log_probs",
    "value_loss",
    "vtrace",
    "whiten",
]
