"""All the math of a verl step, through verl's own callers, for test_verl_replace.py.

As a program it runs under VERL_USE_EXTERNAL_MODULES, which cannot be undone in a process.
"""

import sys

import numpy as np
import torch
from parity import import_peer

verl = import_peer("verl")
algos, configs = import_peer("verl.trainer.ppo.core_algos"), import_peer("verl.workers.config")
trainer, settings = import_peer("verl.trainer.ppo.ray_trainer"), import_peer("verl.trainer.config")
helper = import_peer("verl.trainer.ppo.rollout_corr_helper")
debug, functional = map(import_peer, ("verl.utils.debug.metrics", "verl.utils.torch_functional"))

CORRECTIONS = {
    "token": {"rollout_is": "token", "rollout_is_batch_normalize": True},
    "sequence": {"rollout_is": "sequence", "rollout_is_threshold": "0.5_3"},
    "rejection": {"rollout_rs": "token_k1,seq_mean_k3", "rollout_rs_threshold": "1.5,0.04"},
}
LOSSES = [name for name in algos.POLICY_LOSS_REGISTRY if not name.startswith("rlguard_")]
ESTIMATORS = [name.value for name in algos.AdvantageEstimator]
GROUPED = ["grpo", "rloo", "reinforce_plus_plus_baseline"]
MODES = ["token-mean", "token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm"]
KL_KINDS = ["kl", "abs", "mse", "low_var_kl", "k3+"]


def data_of(b):
    tensors = {
        "old_log_probs": b["old"],
        "rollout_log_probs": b["sampled"],
        "ref_log_prob": b["ref"],
        "token_level_scores": b["rewards"],
        "token_level_rewards": b["rewards"],
        "sum_pi_squared": b["weights"],
        "values": b["values"],
        "response_mask": b["mask"],
        "responses": b["mask"],
        "prompts": b["mask"][:, :0],
        "attention_mask": b["mask"],
    }
    names = np.array([f"p{k}" for k in b["groups"].tolist()], dtype=object)
    return verl.DataProto.from_dict({k: x.clone() for k, x in tensors.items()}, {"uid": names})


def with_gradient(b, loss_of):
    x = b["log_probs"].detach().clone().requires_grad_()
    loss, metrics = loss_of(x)
    return {"loss": loss.detach(), "gradient": torch.autograd.grad(loss, x)[0], **metrics}


def correction(b, name):
    data = data_of(b)
    metrics = debug.calculate_debug_metrics(data)
    data, more = helper.compute_rollout_correction_and_add_to_batch(data, CORRECTIONS[name])
    kept = data.batch.select("rollout_is_weights", "response_mask", strict=False)
    return metrics | more | kept.to_dict()


def policy_loss(b, name, bypass="ppo_clip"):
    corrections = settings.RolloutCorrectionConfig(loss_type=bypass, rollout_is="token")
    options = configs.PolicyLossConfig(dro_beta=0.1, rollout_correction=corrections)
    config = configs.ActorConfig(
        strategy="fsdp", rollout_n=1, use_dynamic_bsz=True, policy_loss=options
    )
    torch.manual_seed(0)
    return with_gradient(
        b,
        lambda x: algos.get_policy_loss_fn(name)(
            old_log_prob=b["old"],
            log_prob=x,
            advantages=b["advantages"],
            response_mask=b["mask"].bool(),
            loss_agg_mode="token-mean",
            config=config,
            rollout_is_weights=b["weights"],
        ),
    )


def kl_loss(b, kind, mode):
    def loss_of(x):
        return algos.agg_loss(algos.kl_penalty(x, b["ref"], kind), b["mask"], mode), {}

    return with_gradient(b, loss_of)


def value_loss(b, mode):
    def loss_of(x):
        loss, share = algos.compute_value_loss(x, b["values"], b["old"], b["mask"], 0.5, mode)
        return loss, {"share": share}

    return with_gradient(b, loss_of)


def kl_in_rewards(b):
    controller = algos.AdaptiveKLController(0.1, 0.05, 100)
    data, metrics = trainer.apply_kl_penalty(data_of(b), controller, "low_var_kl")
    return metrics | {"rewards": data.batch["token_level_rewards"], "next": controller.value}


def advantages(b, name):
    data = data_of(b)
    data.non_tensor_batch["score"] = b["rewards"].sum(-1).numpy()
    if name == "remax":
        data.batch["reward_baselines"] = b["scores"]
    config = settings.AlgoConfig(gamma=0.9, gdpo_reward_keys=["score"])
    batch = trainer.compute_advantage(data, name, 0.9, 0.8, config=config).batch
    return {"advantages": batch["advantages"] * b["mask"]}


def lone_samples(b, name):
    return advantages(b | {"groups": torch.arange(len(b["groups"]))}, name)


def resampled(b):
    torch.manual_seed(0)
    data = algos.compute_pf_ppo_reweight_data(data_of(b))
    return {"scores": data.batch["token_level_scores"]}


def data_metrics(b):
    data = data_of(b)
    data.batch["advantages"] = data.batch["returns"] = b["advantages"]
    return trainer.compute_data_metrics(data)


def vocabulary(b):
    def loss_of(x):
        log_probs = functional.logprobs_from_logits(x, b["groups"])
        return (log_probs + functional.entropy_from_logits(x)).sum(), {}

    return with_gradient(b, loss_of)


CALLS = {
    **{f"correction {name}": (correction, name) for name in CORRECTIONS},
    **{f"loss {name}": (policy_loss, name) for name in LOSSES},
    "loss bypass_mode reinforce": (policy_loss, "bypass_mode", "reinforce"),
    **{f"kl_loss {kind}": (kl_loss, kind, MODES[0]) for kind in KL_KINDS},
    **{f"kl_loss {mode}": (kl_loss, "low_var_kl", mode) for mode in MODES[1:]},
    **{f"value_loss {mode}": (value_loss, mode) for mode in MODES},
    **{f"advantages {name}": (advantages, name) for name in ESTIMATORS},
    **{f"alone {name}": (lone_samples, name) for name in GROUPED},
    "resampled": (resampled,),
    "kl_in_rewards": (kl_in_rewards,),
    "data_metrics": (data_metrics,),
    "vocabulary": (vocabulary,),
}


def run(name, batch):
    function, *arguments = CALLS[name]
    return {key: torch.as_tensor(x) for key, x in function(batch, *arguments).items()}


if __name__ == "__main__":
    cases = torch.load(sys.argv[1])
    torch.save({key: run(key[0], batch) for key, batch in cases.items()}, sys.argv[1])
