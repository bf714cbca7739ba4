"""On clean input, the calls of docs/trainers.md give what TRL's own loss gives."""

import pytest
import torch
from parity import Rollout, assert_losses_match, assert_matches, each_dtype, import_peer

import rlguard
from bench.peers import trl_formulas

GRPOTrainer = import_peer("trl.trainer.grpo_trainer").GRPOTrainer

pytestmark = each_dtype

ACCUMULATION, STEPS_PER_GENERATION, PROCESSES = 2, 4, 3
MAX_LENGTH, GENERATED_TOKENS = 64, 5003
CLIPS = {"clip_low": 0.15, "clip_high": 0.28}
CLIPPED_TYPES = ["grpo", "bnpo", "dr_grpo", "dapo", "luspo"]


def their_loss(b, trainer=GRPOTrainer, on_policy=False, **settings):
    defaults = {
        "loss_type": "dapo",
        "epsilon_low": 0.15,
        "epsilon_high": 0.28,
        "sapo_temperature_pos": 0.8,
        "sapo_temperature_neg": 1.3,
        "max_completion_length": MAX_LENGTH,
        "current_gradient_accumulation_steps": ACCUMULATION,
        "steps_per_generation": STEPS_PER_GENERATION,
        "processes": PROCESSES,
    }
    inputs = {
        "advantages": b.scores,
        "old_per_token_logps": None if on_policy else b.old,
        "sampling_per_token_logps": b.sampled,
        "ref_per_token_logps": b.ref,
        "num_items_in_batch": torch.tensor(GENERATED_TOKENS, dtype=torch.float64),
    }
    return trl_formulas.loss(b.log_probs, b.mask, inputs, trainer, **defaults | settings)


def aggregation(loss_type, b):
    rows = len(b.mask)
    reduction, count = {
        "grpo": ("seq_mean_token_mean", rows),
        "bnpo": ("token_mean", b.mask.sum()),
        "dr_grpo": ("token_mean", rows * MAX_LENGTH),
        "dapo": ("token_mean", GENERATED_TOKENS / PROCESSES / STEPS_PER_GENERATION),
        "luspo": ("seq_mean_token_sum", rows),
    }[loss_type]
    return {"reduction": reduction, "denominator": count * ACCUMULATION}


def our_loss(b, like="dapo", on_policy=False, **options):
    old = None if on_policy else b.old
    options = CLIPS | aggregation(like, b) | options
    return rlguard.policy_loss(b.log_probs, old, b.scores, b.mask, **options)


@pytest.fixture
def batch(dtype):
    return Rollout.draw(dtype, empty_row=True)


@pytest.fixture
def exact(batch):
    return batch.exact()


@pytest.mark.parametrize("delta", [None, 1.4])
@pytest.mark.parametrize(("level", "kind"), [("token", "ppo"), ("sequence", "gspo")])
@pytest.mark.parametrize("loss_type", CLIPPED_TYPES)
def test_clipped_losses(loss_type, level, kind, delta, batch, exact):
    ours = our_loss(batch, loss_type, kind=kind, dual_clip=delta)
    theirs, metrics = their_loss(
        exact, loss_type=loss_type, importance_sampling_level=level, delta=delta
    )
    assert_losses_match(ours.value, batch, theirs, exact)
    assert metrics["clip_ratio/region_mean"] > 0
    if level == "token":  # At sequence level TRL's is a share of rows.
        assert_matches(ours.metrics["pg_clipfrac"], metrics["clip_ratio/region_mean"])


def test_on_policy(batch, exact):
    ours = our_loss(batch, on_policy=True)
    assert_losses_match(ours.value, batch, their_loss(exact, on_policy=True)[0], exact)


def test_cispo(batch, exact):
    ours = our_loss(batch, kind="cispo", clip_low=1.0, clip_high=2.5 - 1)
    theirs, _ = their_loss(exact, loss_type="cispo", epsilon_high=2.5)
    assert_losses_match(ours.value, batch, theirs, exact)


def test_sapo(batch, exact):
    ours = our_loss(batch, "grpo", kind="sapo", tau_pos=0.8, tau_neg=1.3)
    assert_losses_match(ours.value, batch, their_loss(exact, loss_type="sapo")[0], exact)


@pytest.mark.filterwarnings("ignore:.*trl.experimental")
def test_gmpo(batch, exact):
    theirs, _ = their_loss(exact, import_peer("trl.experimental.gmpo").GMPOTrainer)
    # TRL gives an empty row the ratio 1, and so the constant loss -A.
    empty = exact.mask.sum(-1) == 0
    theirs = theirs + (exact.scores * empty).mean() / ACCUMULATION
    assert_losses_match(our_loss(batch, "grpo", kind="gmpo").value, batch, theirs, exact)


@pytest.mark.parametrize("loss_type", CLIPPED_TYPES)
def test_kl_term(loss_type, batch, exact):
    kl = rlguard.kl_estimate(
        batch.log_probs, batch.ref, batch.mask, **aggregation(loss_type, batch)
    )
    theirs, metrics = their_loss(exact, loss_type=loss_type, beta=0.1)
    assert_losses_match(our_loss(batch, loss_type).value + 0.1 * kl.value, batch, theirs, exact)
    assert_matches(rlguard.kl_estimate(batch.log_probs, batch.ref, batch.mask).value, metrics["kl"])


def test_bias_corrected_kl_term(batch, exact):
    k3 = rlguard.kl_estimate(batch.log_probs, batch.ref, batch.mask, reduction="none")
    ratio = rlguard.masked_log_ratio(batch.log_probs, batch.old, batch.mask).value.exp()
    kl = rlguard.aggregate(k3.value * ratio, k3.valid, **aggregation("dapo", batch))
    theirs, _ = their_loss(exact, beta=0.1, use_bias_correction_kl=True)
    assert_losses_match(our_loss(batch).value + 0.1 * kl.value, batch, theirs, exact)


@pytest.mark.parametrize(("ratio_level", "kind"), [("token", "ppo"), ("sequence", "gspo")])
@pytest.mark.parametrize("low", [None, 0.8])
@pytest.mark.parametrize("treatment", ["truncate", "mask"])
@pytest.mark.parametrize("level", ["token", "sequence"])
def test_vllm_importance_sampling(level, treatment, low, ratio_level, kind, batch, exact):
    limits = {"floor": low, "cap": 1.3} if treatment == "truncate" else {"band": (low or 0, 1.3)}
    weights = rlguard.rollout_correction(
        batch.old, batch.sampled, batch.mask, level=level, **limits
    ).value
    if kind == "gspo":  # TRL spreads a token's gradient over its row.
        weights = rlguard.masked_mean(weights, batch.mask, dim=-1).value
    theirs, metrics = their_loss(
        exact,
        importance_sampling_level=ratio_level,
        use_vllm=True,
        vllm_importance_sampling_mode=f"{level}_{treatment}",
        vllm_importance_sampling_clip_min=low,
        vllm_importance_sampling_clip_max=1.3,
    )
    assert_losses_match(our_loss(batch, kind=kind, weights=weights).value, batch, theirs, exact)
    assert metrics["sampling/frac_modified_importance_sampling_ratio"] > 0


def test_token_weight_metrics(batch, exact):
    ours = rlguard.rollout_correction(batch.old, batch.sampled, batch.mask, floor=0.8, cap=1.3)
    _, theirs = their_loss(
        exact,
        use_vllm=True,
        vllm_importance_sampling_mode="token_truncate",
        vllm_importance_sampling_clip_min=0.8,
        vllm_importance_sampling_clip_max=1.3,
    )
    for name in ("min", "mean", "max"):
        expected = theirs[f"sampling/importance_sampling_ratio/{name}"]
        assert_matches(ours.metrics[f"rollout_corr/rollout_is_{name}"], expected, name)


def test_off_policy_mask(batch, exact):
    drift = rlguard.masked_mean(batch.sampled - batch.log_probs, batch.mask, dim=-1).value
    kept = (batch.scores >= 0) | (drift <= 0.1)
    assert not kept.all()
    theirs, _ = their_loss(exact, off_policy_mask_threshold=0.1)
    assert_losses_match(our_loss(batch, weights=kept).value, batch, theirs, exact)
