"""rlguard.verl, through the installed verl's own registries and callers."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from parity import Rollout, assert_losses_match, assert_matches, import_peer

verl = import_peer("verl")
algos, configs = import_peer("verl.trainer.ppo.core_algos"), import_peer("verl.workers.config")
compute_advantage = import_peer("verl.trainer.ppo.ray_trainer").compute_advantage
AlgoConfig = import_peer("verl.trainer.config").AlgoConfig
ours = import_peer("rlguard.verl")

GLOBAL_BATCH = {
    "dp_size": 4,
    "batch_num_tokens": 5003,
    "global_batch_size": 96,
    "loss_scale_factor": 50,
}
MODES = [
    "token-mean",
    "token-sum",
    "seq-mean-token-mean",
    "seq-mean-token-sum",
    "seq-mean-token-sum-norm",
]


def loss_of(name, b, mode="token-mean", batch_info=None):
    config = configs.ActorConfig(
        strategy="fsdp",
        rollout_n=1,
        use_dynamic_bsz=True,
        clip_ratio_low=0.15,
        clip_ratio_high=None,
        clip_ratio_c=2.5,
        tau_neg=1.3,
    )
    config.global_batch_info.update(batch_info or {})
    return algos.get_policy_loss_fn(name)(
        old_log_prob=b.old,
        log_prob=b.log_probs,
        advantages=b.advantages,
        response_mask=b.mask.bool(),
        loss_agg_mode=mode,
        config=config,
        rollout_is_weights=b.weights,
    )


@pytest.mark.parametrize("batch_info", [None, GLOBAL_BATCH], ids=["local", "global"])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ours.LOSSES)
def test_a_loss_equals_verls_with_its_keys_and_the_health(name, mode, batch_info):
    batch = Rollout.draw(torch.float32)
    exact = batch.exact()
    value, metrics = loss_of(f"rlguard_{name}", batch, mode, batch_info)
    expected, their_metrics = loss_of(name, exact, mode, batch_info)
    if name == "geo_mean" and batch_info:  # verl's takes no notice of the global batch.
        expected = expected * len(batch.mask) * 4 / 96
    assert_losses_match(value, batch, expected, exact)
    for key, theirs in their_metrics.items():
        assert_matches(torch.tensor(metrics[key]), theirs, key)
    assert (metrics["actor/rlguard/used"], metrics["actor/rlguard/bad"]) == (batch.mask.sum(), 0)


def test_a_bad_token_is_skipped_counted_and_logged(caplog):
    batch = Rollout.draw(torch.float32)
    batch.old[3, 0] = torch.nan
    value, metrics = loss_of("rlguard_vanilla", batch)
    assert value.isfinite()
    assert metrics["actor/rlguard/bad"] == 1
    assert "old_log_probs[3, 0] is nan" in caplog.text


def test_many_ranks_need_the_global_count():
    with pytest.raises(ValueError, match="batch_num_tokens must be given when dp_size is 2"):
        loss_of("rlguard_vanilla", Rollout.draw(torch.float32), batch_info={"dp_size": 2})


def advantages_of(name, b, **config):
    tensors = {
        "token_level_rewards": b.rewards,
        "response_mask": b.mask,
        "values": b.values,
        "reward_baselines": b.scores,
    }
    data = verl.DataProto.from_dict(
        tensors, {"uid": np.array([f"p{k % 6}" for k in range(len(b.mask))], dtype=object)}
    )
    config = AlgoConfig(gamma=0.9, **config)
    result = compute_advantage(
        data, name, 0.9, 0.8, norm_adv_by_std_in_grpo=config.norm_adv_by_std_in_grpo, config=config
    )
    return result.batch["advantages"] * b.mask, result.batch["returns"] * b.mask


@pytest.mark.parametrize("scale", [True, False])
@pytest.mark.parametrize("name", ours.ESTIMATORS)
def test_an_estimator_equals_verls(name, scale, monkeypatch):
    batch = Rollout.draw(torch.float32)
    expected = advantages_of(name, batch.exact(), norm_adv_by_std_in_grpo=scale)
    if name in ("gae", "remax"):  # As rlguard.verl.replace does.
        monkeypatch.setattr(algos, "compute_gae_advantage_return", ours.ESTIMATORS["gae"])
        monkeypatch.setitem(algos.ADV_ESTIMATOR_REGISTRY, "remax", ours.ESTIMATORS["remax"])
    else:
        name = f"rlguard_{name}"
    for actual, theirs in zip(
        advantages_of(name, batch, norm_adv_by_std_in_grpo=scale), expected, strict=True
    ):
        assert_matches(actual, theirs)


def test_a_response_with_a_bad_reward_gets_no_advantage(caplog):
    batch = Rollout.draw(torch.float32)
    batch.rewards[5, 0] = torch.nan
    batch.rewards[7, -1], batch.mask[7, -1] = torch.inf, 0  # As on a tool's last token.
    advantages, _ = advantages_of("rlguard_grpo", batch)
    assert advantages.any(1).tolist() == [row not in (5, 7) for row in range(len(advantages))]
    assert advantages.isfinite().all()
    assert "x[5, 0] is nan" in caplog.text


@pytest.mark.parametrize(
    ("module", "first_import", "owners"),
    [
        ("rlguard.verl", "verl", "rlguard verl verl verl"),
        ("rlguard.verl.replace", "rlguard.verl", "rlguard rlguard rlguard rlguard"),
    ],
)
def test_verl_loads_it_by_its_variable(module, first_import, owners):
    program = f"""
import {first_import}
from verl.trainer.ppo import core_algos as a
used = a.get_policy_loss_fn("rlguard_gspo"), a.get_policy_loss_fn("vanilla")
used += a.compute_gae_advantage_return, a.compute_policy_loss_vanilla
files = (getattr(f, "func", f).__code__.co_filename for f in used)
print(*("rlguard" if "/rlguard/verl/" in file else "verl" for file in files))
"""
    environment = os.environ | {"VERL_USE_EXTERNAL_MODULES": module}
    output = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert output.splitlines()[-1] == owners
