"""TRL's loss on one micro-batch, with the metrics that TRL logs beside it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

import rlguard


def _without_stand_ins(log_probs: Tensor) -> Tensor:
    """A serving API writes -inf as -9999, which half precision rounds."""
    stand_ins = log_probs.new_tensor([-9999, -9984, -10000])
    return log_probs.masked_fill(torch.isin(log_probs, stand_ins), -torch.inf)


class Objective:
    """``trainer`` is read for its settings alone."""

    def __init__(
        self, trainer: Any, inputs: dict[str, Any], log_probs: Tensor, entropies: Tensor
    ) -> None:
        self._trainer, self._inputs = trainer, inputs
        self._log_probs, self._entropies = log_probs, entropies
        old = inputs.get("old_per_token_logps")
        self._old: Tensor = log_probs.detach() if old is None else old
        self._advantages = inputs["advantages"].reshape(len(log_probs), -1)
        self._corrects = trainer.use_vllm and trainer.vllm_importance_sampling_correction
        self._training = trainer.model.training
        self._accumulation = trainer.current_gradient_accumulation_steps if self._training else 1

        self.read = {
            "log_probs": log_probs,
            "old_log_probs": self._old,
            "advantages": self._advantages,
        }
        if trainer.beta != 0:
            self.read["ref_log_probs"] = inputs["ref_per_token_logps"]
        if self._corrects:
            self.read["sampling_log_probs"] = _without_stand_ins(inputs["sampling_per_token_logps"])
        mask = inputs["completion_mask"] * inputs.get("tool_mask", 1)
        self.healths = {
            name: rlguard.screen([x.expand_as(mask)], mask, on_nonfinite="skip").health
            for name, x in self.read.items()
        }
        self._valid = rlguard.screen(list(self.read.values()), mask).valid
        self.read["mask"] = mask

        self.means: list[rlguard.Means] = []
        self.extremes: dict[str, Tensor] = {}

    def loss(self) -> Tensor:
        trainer = self._trainer
        aggregation = self._aggregation()
        entropy_mask = self._valid
        if trainer.top_entropy_quantile < 1:
            entropies = self._entropies.detach().masked_fill(~self._valid, 0)
            entropy_mask = trainer.get_high_entropy_mask(
                entropies, self._valid, 1 - trainer.top_entropy_quantile
            )
        policy = rlguard.policy_loss(
            self._log_probs,
            self._old,
            self._advantages,
            self._valid,
            weights=self._weights(entropy_mask),
            **self._kind(),
            **aggregation,
        )
        log_ratio = rlguard.masked_log_ratio(self._log_probs, self._old, self._valid).value
        self.healths["policy_loss"] = policy.health
        self._note_clipping(log_ratio.detach())
        self._note_mean("entropy", self._entropies)

        loss = policy.value
        if trainer.beta != 0:
            kl = rlguard.kl_estimate(
                self._log_probs, self.read["ref_log_probs"], self._valid, reduction="none"
            ).value
            if trainer.args.use_bias_correction_kl:
                kl = kl * log_ratio.exp()
            self._note_mean("kl", kl)
            loss = loss + trainer.beta * rlguard.aggregate(kl, self._valid, **aggregation).value
        if trainer.entropy_coef != 0:
            logged = loss.detach() * (
                1 if trainer.loss_type in ("dapo", "cispo") else self._accumulation
            )
            self._note_mean("policy_loss", logged, logged.new_ones(()))
            bonus = rlguard.masked_mean(self._entropies, entropy_mask).value
            loss = loss - trainer.entropy_coef * bonus / self._accumulation
        return loss

    def _aggregation(self) -> dict[str, Any]:
        trainer, rows = self._trainer, len(self._valid)
        reduction, count = "token_mean", self._valid.sum()
        if trainer.loss_type in ("grpo", "sapo", "luspo"):
            reduction = (
                "seq_mean_token_sum" if trainer.loss_type == "luspo" else "seq_mean_token_mean"
            )
            count = count.new_full((), rows)
        elif trainer.loss_type == "dr_grpo":
            count = count.new_full((), rows * trainer.max_completion_length)
        elif trainer.loss_type != "bnpo":
            shares = trainer.accelerator.num_processes * (
                trainer.args.steps_per_generation if self._training else 1
            )
            count = self._inputs["num_items_in_batch"] / shares
        return {"reduction": reduction, "denominator": count * self._accumulation}

    def _kind(self) -> dict[str, Any]:
        trainer, args = self._trainer, self._trainer.args
        if trainer.loss_type == "cispo":
            return {"kind": "cispo", "clip_low": 1.0, "clip_high": trainer.epsilon_high - 1}
        if trainer.loss_type == "sapo":
            return {
                "kind": "sapo",
                "tau_pos": args.sapo_temperature_pos,
                "tau_neg": args.sapo_temperature_neg,
            }
        kind = "ppo" if trainer.importance_sampling_level == "token" else "gspo"
        return {
            "kind": kind,
            "clip_low": trainer.epsilon_low,
            "clip_high": trainer.epsilon_high,
            "dual_clip": args.delta,
        }

    def _weights(self, entropy_mask: Tensor) -> Tensor:
        trainer, weights = self._trainer, entropy_mask.to(self._log_probs.dtype)
        if self._corrects:
            weights = weights * self._importance_weights()
        if trainer.off_policy_mask_threshold is not None:
            sampled = _without_stand_ins(self._inputs.get("sampling_per_token_logps", self._old))
            gap = rlguard.masked_mean(sampled - self._log_probs.detach(), self._valid, dim=-1).value
            weights = weights * (
                (self._advantages >= 0) | (gap[:, None] <= trainer.off_policy_mask_threshold)
            )
        if trainer.importance_sampling_level == "token":
            return weights
        # With one ratio for a row, TRL spreads each token's gradient over that row.
        return rlguard.masked_mean(weights, self._valid, dim=-1).value

    def _importance_weights(self) -> Tensor:
        trainer, sampled = self._trainer, self.read["sampling_log_probs"]
        level, _, treatment = trainer.vllm_importance_sampling_mode.partition("_")
        low, high = (
            trainer.vllm_importance_sampling_clip_min,
            trainer.vllm_importance_sampling_clip_max,
        )
        limits: dict[str, Any] = {"floor": low, "cap": high}
        if treatment == "mask":
            limits = {"band": (low or 0, torch.inf if high is None else high)}
        weights = rlguard.rollout_correction(
            self._old, sampled, self._valid, level=level, **limits
        ).value
        self._note_spread(
            "sampling/sampling_logp_difference", (self._old - sampled).abs(), self._valid
        )
        if level == "token":
            self._note_spread("sampling/importance_sampling_ratio", weights, self._valid)
        else:
            self._note_spread(
                "sampling/importance_sampling_ratio", weights.amax(-1), self._valid.any(-1)
            )
        return weights

    def _note_mean(self, name: str, values: Tensor, mask: Tensor | None = None) -> None:
        mean = rlguard.masked_mean(values.detach(), self._valid if mask is None else mask)
        self.means.append(rlguard.Means({name: mean.value}, mean.health.used))

    def _note_spread(self, name: str, values: Tensor, mask: Tensor) -> None:
        self._note_mean(f"{name}/mean", values, mask)
        stats = rlguard.masked_stats(values, mask)
        self.extremes |= {f"{name}/min": stats.min, f"{name}/max": stats.max}

    def _note_clipping(self, log_ratio: Tensor) -> None:
        trainer, mask = self._trainer, self._valid
        if trainer.importance_sampling_level != "token":
            log_ratio = rlguard.masked_mean(log_ratio, mask, dim=-1).value[:, None]
            mask = mask.any(-1, keepdim=True)
        ratio = log_ratio.exp()
        if trainer.loss_type == "cispo":
            self._note_mean(
                "cispo_clip_ratio", (ratio > trainer.epsilon_high) & (self._advantages > 0)
            )
        elif trainer.loss_type != "sapo":
            low = (ratio < 1 - trainer.epsilon_low) & (self._advantages < 0)
            high = (ratio > 1 + trainer.epsilon_high) & (self._advantages > 0)
            for name, clipped in (("low", low), ("high", high), ("region", low | high)):
                self._note_mean(f"clip_ratio/{name}_mean", clipped, mask)
            for name, clipped, end in (("low_min", low, "min"), ("high_max", high, "max")):
                rows = rlguard.masked_mean(clipped, mask, dim=-1).value
                self.extremes[f"clip_ratio/{name}"] = getattr(
                    rlguard.masked_stats(rows, mask.any(-1)), end
                )
