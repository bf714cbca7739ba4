"""rlguard's policy losses and advantage estimators in verl's registries, as ``rlguard_<name>``.

Start verl with ``VERL_USE_EXTERNAL_MODULES=rlguard.verl``. To guard all of a job's math, under
verl's own names, name ``rlguard.verl.replace`` there.
"""

import verl  # noqa: F401  It may import `replace`, which needs the modules below whole.

# isort: split
from rlguard.verl import _releases  # noqa: F401

# isort: split
from verl.trainer.ppo import core_algos

from rlguard.verl._advantages import ESTIMATORS
from rlguard.verl._logs import mean_over_micro_batches
from rlguard.verl._losses import LOSSES
from rlguard.verl._patching import replace as _replace

__all__ = ["ESTIMATORS", "LOSSES"]

_replace("utils.metric.utils", "Metric.aggregate_dp", mean_over_micro_batches)
for _name, _loss in LOSSES.items():
    core_algos.register_policy_loss(f"rlguard_{_name}")(_loss)
for _name, _estimator in ESTIMATORS.items():
    # verl gives values and baselines only to the estimators that have its own names.
    if _name not in ("gae", "remax"):
        core_algos.register_adv_est(f"rlguard_{_name}")(_estimator)
