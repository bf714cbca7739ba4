"""Fused, guarded PyTorch operators for the math of RL training."""

from rlguard import _generated, _vmap
from rlguard._build import cmake_prefix_path, include_paths, library_paths
from rlguard._build import description as _description
from rlguard._custom_loss import custom_loss, loss_extension
from rlguard._explain import Explanation, explain
from rlguard._faults import FaultWarning, report_faults, reset_faults, set_max_bad_calls
from rlguard._generated import *  # noqa: F403
from rlguard._gradients import TensorScan, clip_grad_norm_, scan_tensors
from rlguard._guard import Guard, guard
from rlguard._headroom import Headroom, LayerHeadroom, Magnitudes, headroom
from rlguard._health import Health
from rlguard._hooks import Watch
from rlguard._library import FaultError, NonFiniteError
from rlguard._metrics import to_numbers
from rlguard._monitor import Monitor
from rlguard._ranks import Means, global_denominator, merge_across
from rlguard._running_stats import RunningStats
from rlguard._sentinel import Sentinel
from rlguard._verdict import Cause, Verdict

__version__ = _description().get("version", "unknown")
_vmap.register([*_generated.__all__, "running_stats_normalize", "_custom_loss"])

__all__ = [
    "Cause",
    "Explanation",
    "FaultError",
    "FaultWarning",
    "Guard",
    "Headroom",
    "Health",
    "LayerHeadroom",
    "Magnitudes",
    "Means",
    "Monitor",
    "NonFiniteError",
    "RunningStats",
    "Sentinel",
    "TensorScan",
    "Verdict",
    "Watch",
    "clip_grad_norm_",
    "cmake_prefix_path",
    "custom_loss",
    "explain",
    "global_denominator",
    "guard",
    "headroom",
    "include_paths",
    "library_paths",
    "loss_extension",
    "merge_across",
    "report_faults",
    "reset_faults",
    "scan_tensors",
    "set_max_bad_calls",
    "to_numbers",
]
__all__ += _generated.__all__
