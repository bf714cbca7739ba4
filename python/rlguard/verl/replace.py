"""Puts rlguard's functions under verl's own names, so that a job's configuration can stay."""

from verl.trainer.ppo import core_algos

from rlguard.verl._advantages import ESTIMATORS
from rlguard.verl._losses import LOSSES

core_algos.POLICY_LOSS_REGISTRY.update(LOSSES)
core_algos.ADV_ESTIMATOR_REGISTRY.update(ESTIMATORS)
# verl calls these without asking the registry; the first, in its bypass mode.
core_algos.compute_policy_loss_vanilla = LOSSES["vanilla"]
core_algos.compute_gae_advantage_return = ESTIMATORS["gae"]
core_algos.compute_grpo_outcome_advantage = ESTIMATORS["grpo"]
