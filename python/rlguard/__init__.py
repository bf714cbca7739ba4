"""Fused, guarded PyTorch operators for the math of RL training."""

from rlguard._health import Health
from rlguard._library import NonFiniteError
from rlguard._log_ratio import masked_log_ratio
from rlguard._losses import policy_loss
from rlguard._normalize import group_normalize, l2_normalize, normc_, whiten
from rlguard._results import Guarded, Loss, Reduced, Stats, to_numbers
from rlguard._running_stats import RunningStats
from rlguard._statistics import masked_mean, masked_stats, pearson
from rlguard._temperature import apply_temperature, apply_temperature_

__all__ = [
    "Guarded",
    "Health",
    "Loss",
    "NonFiniteError",
    "Reduced",
    "RunningStats",
    "Stats",
    "apply_temperature",
    "apply_temperature_",
    "group_normalize",
    "l2_normalize",
    "masked_log_ratio",
    "masked_mean",
    "masked_stats",
    "normc_",
    "pearson",
    "policy_loss",
    "to_numbers",
    "whiten",
]
