"""On clean input, the calls of docs/trainers.md give what verl's own functions give."""

import pytest
import torch
from parity import Rollout, assert_losses_match, assert_matches, each_dtype, import_peer

import rlguard

verl = import_peer("verl")
algos = import_peer("verl.trainer.ppo.core_algos")
correction = import_peer("verl.trainer.ppo.rollout_corr_helper")
debug = import_peer("verl.utils.debug.metrics")
functional = import_peer("verl.utils.torch_functional")
configs = import_peer("verl.workers.config")
trainer_configs = import_peer("verl.trainer.config")

pytestmark = each_dtype

MODES = ["token-mean", "seq-mean-token-mean", "seq-mean-token-sum"]
CLIPS = {"clip_low": 0.15, "clip_high": 0.28}
POLICY_LOSSES = {
    "vanilla": {"kind": "ppo", "dual_clip": 2.5, **CLIPS},
    "gspo": {"kind": "gspo", **CLIPS},
    "cispo": {"kind": "cispo", **CLIPS},
    "sapo": {"kind": "sapo", "tau_pos": 0.8, "tau_neg": 1.3},
    "geo_mean": {"kind": "gmpo", **CLIPS},
    "gpg": {"kind": "reinforce"},
}
# verl's SAPO and GMPO take a mode and ignore it.
FIXED_MODE = {"sapo": "seq-mean-token-mean", "geo_mean": "seq-mean-token-mean"}
REJECTION_RULES = {
    "token_k1": (0.7, 1.2),
    "token_k2": 0.05,
    "token_k3": 0.05,
    "seq_sum_k1": (0.2, 2.0),
    "seq_sum_k2": 0.4,
    "seq_sum_k3": 0.4,
    "seq_mean_k1": (0.85, 1.05),
    "seq_mean_k2": 0.025,
    "seq_mean_k3": 0.025,
    "seq_max_k2": 0.1,
    "seq_max_k3": 0.1,
}


def actor_config(**options):
    return configs.ActorConfig(
        strategy="fsdp",
        rollout_n=1,
        use_dynamic_bsz=True,
        clip_ratio_low=0.15,
        clip_ratio_high=0.28,
        clip_ratio_c=2.5,
        tau_pos=0.8,
        tau_neg=1.3,
        **options,
    )


def our_policy_loss(name, b, **options):
    return rlguard.policy_loss(
        b.log_probs, b.old, b.advantages, b.mask, **POLICY_LOSSES[name], **options
    )


def their_policy_loss(name, b, mode, weights=None, **config):
    return algos.get_policy_loss_fn(name)(
        b.old, b.log_probs, b.advantages, b.mask, mode, actor_config(**config), weights
    )


def assert_metrics_match(ours, theirs):
    for key, value in theirs.items():
        assert_matches(ours[key.removeprefix("actor/")], value, key)


def threshold_text(threshold):
    return "_".join(map(str, threshold)) if isinstance(threshold, tuple) else str(threshold)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    ("name", "mode"),
    [(n, m) for n in POLICY_LOSSES for m in MODES if FIXED_MODE.get(n, m) == m],
)
def test_policy_losses(name, mode, weighted, dtype):
    # GMPO alone counts an empty row; see test_gmpo_with_an_empty_row.
    batch = Rollout.draw(dtype, empty_row=name != "geo_mean")
    exact = batch.exact()
    ours = our_policy_loss(name, batch, reduction=mode, weights=batch.weights if weighted else None)
    theirs, metrics = their_policy_loss(name, exact, mode, exact.weights if weighted else None)
    assert_losses_match(ours.value, batch, theirs, exact)
    assert_metrics_match(ours.metrics, metrics)
    if name in ("vanilla", "geo_mean"):
        assert metrics["actor/pg_clipfrac_lower"] > 0
    if name not in ("sapo", "gpg"):
        assert metrics["actor/pg_clipfrac"] > 0


def test_gmpo_with_an_empty_row(dtype):
    batch = Rollout.draw(dtype, empty_row=True)
    exact = batch.exact()
    ours = our_policy_loss("geo_mean", batch, denominator=len(batch.mask))
    theirs, _ = their_policy_loss("geo_mean", exact, "token-mean")
    assert_losses_match(ours.value, batch, theirs, exact)


@pytest.mark.parametrize("name", POLICY_LOSSES)
def test_on_policy(name, dtype):
    batch = Rollout.draw(dtype)
    exact = batch.exact()
    exact.old.copy_(exact.log_probs.detach())
    mode = "seq-mean-token-mean"
    ours = rlguard.policy_loss(
        batch.log_probs, None, batch.advantages, batch.mask, reduction=mode, **POLICY_LOSSES[name]
    )
    theirs, metrics = their_policy_loss(name, exact, mode)
    assert_losses_match(ours.value, batch, theirs, exact)
    assert_metrics_match(ours.metrics, metrics)


@pytest.mark.parametrize("name", ["vanilla", "gspo", "cispo", "sapo", "gpg"])
@pytest.mark.parametrize("mode", MODES)
def test_micro_batches_on_two_ranks(name, mode, dtype):
    batch = Rollout.draw(dtype)
    exact = batch.exact()
    mode = FIXED_MODE.get(name, mode)
    tokens, rows = batch.mask.sum(), len(batch.mask)
    info = {"dp_size": 2, "batch_num_tokens": tokens, "global_batch_size": rows}
    denominator = (tokens if mode == "token-mean" else rows) / 2
    total = 0
    for part in (slice(0, 5), slice(5, 16), slice(16, None)):
        ours = our_policy_loss(name, batch.rows(part), reduction=mode, denominator=denominator)
        theirs, _ = their_policy_loss(name, exact.rows(part), mode, global_batch_info=info)
        assert_matches(ours.value, theirs)
        total = total + ours.value / 2
    assert_losses_match(total, batch, their_policy_loss(name, exact, mode)[0], exact)


@pytest.mark.parametrize("loss_type", ["ppo_clip", "reinforce"])
def test_bypass_mode(loss_type, dtype):
    batch = Rollout.draw(dtype)
    exact = batch.exact()
    corrected = rlguard.rollout_correction(
        batch.log_probs, batch.old, batch.mask, reject={"seq_mean_k1": 1.3}
    )
    options = {"kind": "reinforce", "weights": corrected.value}
    if loss_type == "ppo_clip":
        options = POLICY_LOSSES["vanilla"]
    ours = rlguard.policy_loss(
        batch.log_probs, batch.old, batch.advantages, corrected.valid, **options
    )
    settings = trainer_configs.RolloutCorrectionConfig(
        loss_type=loss_type, rollout_is="token", rollout_rs="seq_mean_k1", rollout_rs_threshold=1.3
    )
    policy_loss = configs.PolicyLossConfig(rollout_correction=settings)
    theirs, metrics = their_policy_loss("bypass_mode", exact, "token-mean", policy_loss=policy_loss)
    assert_losses_match(ours.value, batch, theirs, exact)
    assert_matches(ours.metrics["ppo_kl"], metrics["actor/ppo_kl"])


@pytest.mark.parametrize("suffix", ["", "+"])
@pytest.mark.parametrize("kind", ["k1", "kl", "abs", "k2", "mse", "k3", "low_var_kl"])
def test_kl_penalty(kind, suffix, dtype):
    batch = Rollout.draw(dtype, empty_row=True)
    exact = batch.exact()
    cap = 10.0 if kind in ("k3", "low_var_kl") else None
    for reduction in ("none", *MODES):
        ours = rlguard.kl_estimate(
            batch.log_probs, batch.ref, batch.mask, kind=kind + suffix, cap=cap, reduction=reduction
        )
        theirs = algos.kl_penalty(exact.log_probs, exact.ref, kind + suffix) * exact.mask
        assert cap is None or theirs.max() == cap
        if reduction != "none":
            theirs = algos.agg_loss(theirs, exact.mask, reduction)
        assert_losses_match(ours.value, batch, theirs, exact)


@pytest.mark.parametrize("mode", MODES)
def test_value_loss(mode, dtype):
    batch = Rollout.draw(dtype, empty_row=True)
    exact = batch.exact()
    ours = rlguard.value_loss(
        batch.log_probs, batch.old, batch.ref, batch.mask, clip=0.4, reduction=mode
    )
    theirs, clipped = algos.compute_value_loss(
        exact.log_probs, exact.ref, exact.old, exact.mask, 0.4, mode
    )
    assert_losses_match(ours.value, batch, theirs, exact)
    assert_matches(ours.metrics["vf_clipfrac"], clipped)
    assert clipped > 0


@pytest.mark.parametrize(
    ("mode", "info", "options"),
    [
        *((mode, {}, {"reduction": mode}) for mode in MODES),
        ("token-sum", {}, {"reduction": "sum"}),
        ("token-sum", {"dp_size": 4}, {"denominator": 1 / 4}),
        ("token-mean", {"dp_size": 4, "batch_num_tokens": 3001}, {"denominator": 3001 / 4}),
        *(
            (
                mode,
                {"dp_size": 4, "global_batch_size": 90},
                {"reduction": mode, "denominator": 22.5},
            )
            for mode in MODES[1:]
        ),
        (
            "seq-mean-token-sum-norm",
            {"dp_size": 4, "global_batch_size": 90, "loss_scale_factor": 64},
            {"reduction": "seq-mean-token-sum", "denominator": 90 * 64 / 4},
        ),
    ],
)
def test_agg_loss(mode, info, options, dtype):
    batch = Rollout.draw(dtype, empty_row=True)
    exact = batch.exact()
    ours = rlguard.aggregate(batch.log_probs, batch.mask, **options)
    theirs = algos.agg_loss(exact.log_probs, exact.mask, mode, **info)
    assert_losses_match(ours.value, batch, theirs, exact)


@pytest.mark.parametrize("center", [True, False])
def test_masked_whiten(center, dtype):
    batch = Rollout.draw(dtype, empty_row=True)
    exact = batch.exact()
    ours = rlguard.whiten(batch.log_probs, batch.mask, center=center)
    theirs = functional.masked_whiten(exact.log_probs, exact.mask, shift_mean=center)
    assert_losses_match(ours.value, batch, theirs * exact.mask, exact)


def test_masked_moments(dtype):
    batch = Rollout.draw(dtype, empty_row=True)
    exact = batch.exact()
    for dim in (None, -1):
        ours = rlguard.masked_mean(batch.log_probs, batch.mask, dim=dim).value
        theirs = functional.masked_mean(exact.log_probs, exact.mask, dim)
        assert_losses_match(ours, batch, theirs, exact)
    ours = rlguard.masked_stats(batch.log_probs, batch.mask).var
    assert_losses_match(ours, batch, functional.masked_var(exact.log_probs, exact.mask), exact)


@pytest.mark.parametrize(("gamma", "lam"), [(1.0, 1.0), (0.99, 0.95), (0.9, 0.0)])
def test_gae(gamma, lam, dtype):
    batch = Rollout.draw(dtype, empty_row=True)
    exact = batch.exact()
    ours = rlguard.gae(batch.rewards, batch.values, batch.mask, gamma=gamma, lam=lam)
    advantages, returns = algos.compute_gae_advantage_return(
        exact.rewards, exact.values, exact.mask, gamma, lam
    )
    assert_matches(rlguard.whiten(ours.value, ours.valid).value, advantages * exact.mask)
    assert_matches(ours.returns, returns * exact.mask, "returns")


@pytest.mark.parametrize(
    ("estimator", "theirs_options", "options"),
    [
        ("grpo", {}, {}),
        ("grpo", {"norm_adv_by_std_in_grpo": False}, {"scale": False}),
        ("rloo", {}, {"baseline": "leave_one_out", "scale": False}),
        ("rloo_vectorized", {}, {"baseline": "leave_one_out", "scale": False}),
        ("reinforce_plus_plus_baseline", {}, {"scale": False}),
    ],
)
def test_group_recipes(estimator, theirs_options, options, dtype):
    batch = Rollout.draw(dtype)
    exact = batch.exact()
    groups = torch.randperm(len(batch.mask)) % 5
    scores = exact.rewards.sum(-1).to(dtype)
    ours = rlguard.group_normalize(scores, groups, **options).value[:, None] * batch.mask
    if estimator == "reinforce_plus_plus_baseline":
        ours = rlguard.whiten(ours, batch.mask).value
    theirs, _ = algos.get_adv_estimator_fn(estimator)(
        exact.rewards, exact.mask, groups.numpy(), **theirs_options
    )
    assert_matches(ours, theirs)


@pytest.mark.parametrize("gamma", [1.0, 0.9])
def test_reinforce_plus_plus_recipe(gamma, dtype):
    batch = Rollout.draw(dtype, empty_row=True)
    exact = batch.exact()
    returns = rlguard.discounted_returns(batch.rewards, batch.mask, gamma=gamma).value
    theirs = algos.compute_reinforce_plus_plus_outcome_advantage(
        exact.rewards, exact.mask, trainer_configs.AlgoConfig(gamma=gamma)
    )
    assert_matches(rlguard.whiten(returns, batch.mask).value, theirs[0])
    assert_matches(returns, theirs[1], "returns")


def test_remax_recipe(dtype):
    batch = Rollout.draw(dtype, empty_row=True)
    exact = batch.exact()
    rewards, mask, greedy_scores = batch.rewards, batch.mask.long(), batch.scores
    returns = rlguard.discounted_returns(rewards, mask).value
    ours = (returns - greedy_scores[:, None]).where(mask.bool(), 0)
    theirs, _ = algos.compute_remax_outcome_advantage(exact.rewards, exact.scores, exact.mask)
    assert_matches(ours, theirs * exact.mask)


def their_correction(b, **options):
    return correction.compute_rollout_correction_and_rejection_mask(
        b.old, b.sampled, b.mask, **options
    )


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("limit", [{"cap": 1.2}, {"band": (0.7, 1.4)}], ids=["cap", "band"])
@pytest.mark.parametrize("level", ["token", "sequence"])
def test_rollout_weights(level, limit, normalize, dtype):
    batch = Rollout.draw(dtype)
    ours = rlguard.rollout_correction(
        batch.old, batch.sampled, batch.mask, level=level, normalize=normalize, **limit
    )
    weights, mask, metrics = their_correction(
        batch.exact(),
        rollout_is=level,
        rollout_is_threshold=threshold_text(*limit.values()),
        rollout_is_batch_normalize=normalize,
    )
    assert_matches(ours.value, weights.batch["rollout_is_weights"])
    assert ours.valid.equal(mask.bool())
    metrics = {key: value for key, value in metrics.items() if "/rollout_is_" in key}
    assert ours.metrics.keys() == metrics.keys()
    assert_metrics_match(ours.metrics, metrics)
    assert metrics["rollout_corr/rollout_is_ratio_fraction_high"] > 0
    assert metrics["rollout_corr/rollout_is_ratio_fraction_low"] > 0


@pytest.mark.parametrize(
    "rules",
    [
        *(
            {rule: REJECTION_RULES[rule]}
            for rule in sorted(correction.SUPPORTED_ROLLOUT_RS_OPTIONS)
        ),
        {"token_k1": 1.3},
        {"seq_sum_k1": 3.0},
        {"seq_mean_k1": 1.1, "token_k3": 0.08, "seq_max_k2": 0.15},
    ],
    ids=",".join,
)
def test_rejection(rules, dtype):
    batch = Rollout.draw(dtype)
    ours = rlguard.rollout_correction(
        batch.old, batch.sampled, batch.mask, normalize=True, reject=rules
    )
    weights, mask, metrics = their_correction(
        batch.exact(),
        rollout_is="token",
        rollout_is_batch_normalize=True,
        rollout_rs=",".join(rules),
        rollout_rs_threshold=",".join(map(threshold_text, rules.values())),
    )
    assert 0 < mask.sum() < batch.mask.sum()
    assert ours.valid.equal(mask.bool())
    assert_matches(ours.value, weights.batch["rollout_is_weights"])
    assert "rollout_corr/rollout_rs_seq_masked_fraction" in ours.metrics
    assert_metrics_match(ours.metrics, {key: metrics[key] for key in ours.metrics})


def test_drift_metrics(dtype):
    batch = Rollout.draw(dtype)
    exact = batch.exact()
    ours = rlguard.rollout_metrics(batch.old, batch.sampled, batch.mask).metrics
    tensors = {"old_log_probs": exact.old, "rollout_log_probs": exact.sampled}
    tensors |= {"response_mask": exact.mask, "responses": exact.mask}
    theirs = debug.calculate_debug_metrics(verl.DataProto.from_dict(tensors))
    theirs |= correction.compute_rollout_corr_metrics_from_logprobs(
        exact.old, exact.sampled, exact.mask
    )
    theirs |= {f"rollout_corr/nonfinite_{unit}_fraction": 0 for unit in ("token", "seq")}
    assert ours.keys() == theirs.keys()
    assert_metrics_match(ours, theirs)
