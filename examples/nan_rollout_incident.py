"""A rollout engine returns NaN log-probs for a few responses: one GRPO step in verl and in rlguard.

The run is float16, with 512 responses of up to 8,192 tokens in groups of 8, clip_high 0.28 and
truncated importance weights. The log-probs are synthetic, and stand in for the model's parameters.
verl gets them in float32, so that nothing but the NaN can be blamed for its result.

Needs verl. Exits nonzero if a claim that it prints does not hold.
"""

import math
import sys
from dataclasses import dataclass, replace

import torch
from torch import Tensor

import rlguard

RESPONSES, MAX_TOKENS, GROUP_SIZE = 512, 8192, 8
CLIP_HIGH, DUAL_CLIP, WEIGHT_CAP = 0.28, 3.0, 2.0
LOSS_SCALE = 2.0**16  # Without it a token's gradient is below float16's normal range.
FIRST_NAN = {37: 100, 205: 0, 411: 250}  # By response; the rest of that response is NaN too.
DRIFT_METRICS = [
    "training/rollout_probs_diff_max",
    "training/rollout_probs_diff_mean",
    "training/rollout_probs_diff_std",
    "training/rollout_actor_probs_pearson_corr",
    "rollout_corr/kl",
    "rollout_corr/k3_kl",
    "rollout_corr/chi2_token",
    "rollout_corr/rollout_is_mean",
    "rollout_corr/rollout_is_eff_sample_size",
]
NONFINITE_METRICS = ["rollout_corr/nonfinite_token_fraction", "rollout_corr/nonfinite_seq_fraction"]


@dataclass(frozen=True)
class Batch:
    log_probs: Tensor
    old_log_probs: Tensor
    rollout_log_probs: Tensor
    scores: Tensor
    mask: Tensor

    def without_bad_tokens(self) -> "Batch":
        good = self.rollout_log_probs.isfinite()
        cleaned = self.rollout_log_probs.where(good, 0)
        return replace(self, rollout_log_probs=cleaned, mask=self.mask * good)


@dataclass(frozen=True)
class Step:
    metrics: dict[str, float]
    loss: float
    gradient: Tensor
    report: str = ""

    @property
    def log(self) -> dict[str, float]:
        norm = self.gradient.double().norm().item()
        return self.metrics | {"actor/pg_loss": self.loss, "actor/grad_norm": norm}


def draw_batch() -> Batch:
    generator = torch.Generator().manual_seed(0)

    def uniform(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator)

    def perturbed(log_probs: Tensor, spread: float) -> Tensor:
        noise = torch.randn(log_probs.shape, generator=generator)
        return (log_probs * (spread * noise).exp()).half()

    old = (0.01 + 0.99 * uniform(RESPONSES, MAX_TOKENS)).log()
    rollout = perturbed(old, 0.08)
    lengths = torch.randint(512, MAX_TOKENS + 1, (RESPONSES, 1), generator=generator)
    for response, start in FIRST_NAN.items():
        rollout[response, start : lengths[response]] = torch.nan
    mask = (torch.arange(MAX_TOKENS) < lengths).long()
    return Batch(perturbed(old, 0.1), old.half(), rollout, (uniform(RESPONSES) < 0.4).float(), mask)


def scaled_backward(loss: Tensor, log_probs: Tensor) -> Tensor:
    (gradient,) = torch.autograd.grad(loss * LOSS_SCALE, log_probs)
    return gradient.float() / LOSS_SCALE


def rlguard_step(batch: Batch) -> Step:
    log_probs = batch.log_probs.clone().requires_grad_()
    drift = rlguard.rollout_metrics(batch.old_log_probs, batch.rollout_log_probs, batch.mask)
    weights = rlguard.rollout_correction(
        batch.old_log_probs, batch.rollout_log_probs, batch.mask, cap=WEIGHT_CAP
    )
    advantages = rlguard.group_normalize(batch.scores, GROUP_SIZE)
    loss = rlguard.policy_loss(
        log_probs,
        batch.old_log_probs,
        advantages.value,
        weights.valid,
        clip_high=CLIP_HIGH,
        dual_clip=DUAL_CLIP,
        weights=weights.value,
    )
    metrics = rlguard.to_numbers(drift.metrics | weights.metrics)
    gradient = scaled_backward(loss.value, log_probs)
    return Step(metrics, loss.value.item(), gradient, str(weights.health))


def verl_step(batch: Batch) -> Step:
    from verl import DataProto
    from verl.trainer.ppo import core_algos, rollout_corr_helper
    from verl.utils.debug.metrics import calculate_debug_metrics
    from verl.workers.config import ActorConfig

    log_probs = batch.log_probs.clone().requires_grad_()
    old, rollout = batch.old_log_probs.float(), batch.rollout_log_probs.float()
    tensors = {"old_log_probs": old, "rollout_log_probs": rollout}
    tensors |= {"response_mask": batch.mask, "responses": batch.mask}
    drift = calculate_debug_metrics(DataProto.from_dict(tensors))
    weights, mask, metrics = rollout_corr_helper.compute_rollout_correction_and_rejection_mask(
        old, rollout, batch.mask, rollout_is="token", rollout_is_threshold=WEIGHT_CAP
    )
    prompts = (torch.arange(RESPONSES) // GROUP_SIZE).numpy()
    advantages, _ = core_algos.compute_grpo_outcome_advantage(batch.scores[:, None], mask, prompts)
    config = ActorConfig(
        strategy="fsdp",
        rollout_n=GROUP_SIZE,
        use_dynamic_bsz=True,
        clip_ratio_high=CLIP_HIGH,
        clip_ratio_c=DUAL_CLIP,
    )
    loss, _ = core_algos.compute_policy_loss_vanilla(
        old,
        log_probs.float(),
        advantages,
        mask,
        config=config,
        rollout_is_weights=weights.batch["rollout_is_weights"],
    )
    return Step(drift | metrics, loss.item(), scaled_backward(loss, log_probs))


def main() -> None:
    batch = draw_batch()
    cleaned = batch.without_bad_tokens()
    theirs, ours = verl_step(batch), rlguard_step(batch)
    theirs_cleaned, ours_cleaned = verl_step(cleaned), rlguard_step(cleaned)

    shared = [*DRIFT_METRICS, "actor/pg_loss", "actor/grad_norm"]
    logs = {"verl": theirs.log, "rlguard": ours.log, "verl, cleaned": theirs_cleaned.log}
    print(" " * 42, *(f"{name:>14}" for name in logs))
    for key in [*shared, *NONFINITE_METRICS]:
        cells = (f"{log[key]:14.6g}" if key in log else f"{'-':>14}" for log in logs.values())
        print(f"{key:42}", *cells)
    print(f"\n{ours.report}\n")

    response, token = min(FIRST_NAN.items())
    claims = {
        "verl's drift metrics, loss and gradient norm are NaN": all(
            math.isnan(logs["verl"][key]) for key in shared
        ),
        "all of rlguard's are finite": all(map(math.isfinite, logs["rlguard"].values())),
        "they are verl's on the batch without the bad tokens": all(
            math.isclose(logs["rlguard"][key], logs["verl, cleaned"][key], rel_tol=1e-3)
            for key in shared
        ),
        "the loss and gradient are, bit for bit, rlguard's on that batch": (
            ours.loss == ours_cleaned.loss and ours.gradient.equal(ours_cleaned.gradient)
        ),
        "the report names the first bad token": (
            f"rollout_log_probs[{response}, {token}] is nan" in ours.report
        ),
    }
    for claim, holds in claims.items():
        print("ok    " if holds else "FAILED", claim)
    sys.exit(not all(claims.values()))


if __name__ == "__main__":
    main()
