"""rlguard's policy losses and advantage estimators in verl's registries, as ``rlguard_<name>``.

Start verl with ``VERL_USE_EXTERNAL_MODULES=rlguard.verl``. To have them under verl's own names
instead, name ``rlguard.verl.replace`` there.
"""

from verl.trainer.ppo import core_algos

from rlguard.verl._advantages import ESTIMATORS
from rlguard.verl._losses import LOSSES

__all__ = ["ESTIMATORS", "LOSSES"]

for _name, _loss in LOSSES.items():
    core_algos.register_policy_loss(f"rlguard_{_name}")(_loss)
for _name, _estimator in ESTIMATORS.items():
    # verl gives values and baselines only to the estimators that have its own names.
    if _name not in ("gae", "remax"):
        core_algos.register_adv_est(f"rlguard_{_name}")(_estimator)
