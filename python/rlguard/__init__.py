"""Fused, guarded PyTorch operators for the math of RL training."""

from rlguard._advantages import discounted_returns, gae, vtrace
from rlguard._build import cmake_prefix_path, include_paths, library_paths
from rlguard._build import description as _description
from rlguard._densities import log1mexp, tanh_normal_log_prob
from rlguard._faults import FaultWarning, report_faults, reset_faults, set_max_bad_calls
from rlguard._gradients import clip_grad_norm_, scan_tensors
from rlguard._health import Health
from rlguard._hooks import Watch
from rlguard._library import FaultError, NonFiniteError
from rlguard._log_ratio import masked_log_ratio
from rlguard._losses import aggregate, kl_estimate, policy_loss, value_loss
from rlguard._metrics import to_numbers
from rlguard._monitor import Monitor
from rlguard._normalize import group_normalize, l2_normalize, normc_, whiten
from rlguard._ranks import Means, global_denominator, merge_across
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
    TensorScan,
    TokenLogProbs,
)
from rlguard._rollout import rollout_correction, rollout_metrics
from rlguard._running_stats import RunningStats
from rlguard._screen import screen
from rlguard._sentinel import Sentinel
from rlguard._statistics import masked_mean, masked_stats, pearson
from rlguard._temperature import apply_temperature, apply_temperature_
from rlguard._verdict import Cause, Verdict
from rlguard._vocabulary import (
    categorical_js,
    categorical_kl,
    linear_token_log_probs,
    sample,
    token_log_probs,
)

__version__ = _description().get("version", "unknown")

__all__ = [
    "Advantages",
    "Cause",
    "FaultError",
    "FaultWarning",
    "Guarded",
    "Health",
    "Loss",
    "Means",
    "Monitor",
    "NonFiniteError",
    "Reduced",
    "RolloutCorrection",
    "RolloutMetrics",
    "RunningStats",
    "Sampled",
    "Screened",
    "Sentinel",
    "Stats",
    "TensorScan",
    "TokenLogProbs",
    "Verdict",
    "Watch",
    "aggregate",
    "apply_temperature",
    "apply_temperature_",
    "categorical_js",
    "categorical_kl",
    "clip_grad_norm_",
    "cmake_prefix_path",
    "discounted_returns",
    "gae",
    "global_denominator",
    "group_normalize",
    "include_paths",
    "kl_estimate",
    "l2_normalize",
    "library_paths",
    "linear_token_log_probs",
    "log1mexp",
    "masked_log_ratio",
    "masked_mean",
    "masked_stats",
    "merge_across",
    "normc_",
    "pearson",
    "policy_loss",
    "report_faults",
    "reset_faults",
    "rollout_correction",
    "rollout_metrics",
    "sample",
    "scan_tensors",
    "screen",
    "set_max_bad_calls",
    "tanh_normal_log_prob",
    "to_numbers",
    "token_log_probs",
    "value_loss",
    "vtrace",
    "whiten",
]
