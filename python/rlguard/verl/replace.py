"""Guards all the math of a verl job, whose configuration stays as it is."""

from collections.abc import Callable
from functools import partial
from typing import Any

import verl
from verl.trainer.ppo import core_algos

from rlguard._internals import require
from rlguard.verl import _advantages, _logs, _losses, _rollout, _worker
from rlguard.verl._patching import replace
from rlguard.verl._releases import RELEASES


def _instead(ours: Callable[..., Any]) -> Callable[..., Any]:
    return lambda _, *args, **kwargs: ours(*args, **kwargs)


_PAIR = "old_log_prob rollout_log_prob response_mask"
_POLICY = "log_prob advantages response_mask loss_agg_mode config rollout_is_weights"
_GLOBAL = "dp_size batch_num_tokens global_batch_size loss_scale_factor"

# For each module and function: the parameters that it begins with, and what takes its place.
_REPLACEMENTS: dict[str, dict[str, tuple[str, Callable[..., Any]]]] = {
    "utils.torch_functional": {
        "logprobs_from_logits": ("logits labels inplace_backward", _worker.log_probs),
        "entropy_from_logits": ("logits", _worker.entropy),
        "entropy_from_logits_with_chunking": ("logits chunk_size", _worker.entropy),
        "masked_whiten": ("values mask shift_mean", _advantages.whiten),
    },
    "utils.debug.metrics": {"calculate_debug_metrics": ("data", _rollout.debug_metrics)},
    "trainer.ppo.rollout_corr_helper": {
        "compute_offpolicy_metrics": (_PAIR, _rollout.offpolicy_metrics),
        "compute_rollout_correction_and_rejection_mask": (_PAIR, _rollout.correction),
        "compute_rollout_correction_and_add_to_batch": ("batch", _rollout.correction_of_batch),
    },
    "trainer.ppo.core_algos": {
        "agg_loss": (f"loss_mat loss_mask loss_agg_mode {_GLOBAL}", _losses.aggregate),
        "kl_penalty": ("logprob ref_logprob kl_penalty", _losses.kl_penalty),
        "compute_value_loss": (
            "vpreds returns values response_mask cliprange_value loss_agg_mode",
            _losses.value_loss,
        ),
        "compute_pf_ppo_reweight_data": ("data", _advantages.resampled),
        # verl calls these without asking its registries.
        "compute_policy_loss_vanilla": (
            f"old_log_prob {_POLICY}",
            _instead(_losses.LOSSES["vanilla"]),
        ),
        "compute_policy_loss_reinforce": (f"rollout_log_prob {_POLICY}", _losses.reinforce),
        "compute_gae_advantage_return": (
            "token_level_rewards values response_mask gamma lam",
            _instead(_advantages.ESTIMATORS["gae"]),
        ),
        "compute_grpo_outcome_advantage": (
            "token_level_rewards response_mask index epsilon norm_adv_by_std_in_grpo config",
            _instead(_advantages.ESTIMATORS["grpo"]),
        ),
    },
    "trainer.ppo.ray_trainer": {
        "apply_kl_penalty": ("data kl_ctrl kl_penalty", _advantages.kl_in_rewards)
    },
    "trainer.ppo.metric_utils": {"compute_data_metrics": ("batch", _logs.data_metrics)},
    "workers.engine.base": {"BaseEngine.train_batch": ("self data", _worker.train_batch)},
    "workers.engine_workers_tinker": {
        "TinkerTrainingWorker.optimizer_step": ("self", _worker.lone_step)
    },
}

require(
    verl,
    RELEASES,
    {
        module: {name: words for name, (words, _) in functions.items()}
        for module, functions in _REPLACEMENTS.items()
    },
)
for _module, _functions in _REPLACEMENTS.items():
    for _name, (_, _ours) in _functions.items():
        replace(_module, _name, _ours)

# Where rlguard has no kernel, verl's own formula gets only good values. Bypass mode is made of
# functions that are replaced above.
for _registry, _own, _screened in (
    (core_algos.POLICY_LOSS_REGISTRY, _losses.LOSSES, _losses.on_good_tokens),
    (core_algos.ADV_ESTIMATOR_REGISTRY, _advantages.ESTIMATORS, _advantages.on_good_responses),
):
    for _name, _theirs in _registry.items():
        if getattr(_theirs, "__module__", "").startswith("verl.") and _name != "bypass_mode":
            _registry[_name] = _own.get(_name) or partial(_screened, _theirs)
