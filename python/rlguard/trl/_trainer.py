"""TRL's GRPOTrainer, with its math done by rlguard."""

from __future__ import annotations

import os
import sys
from functools import partial
from typing import Any

import torch
import trl
from torch import Tensor

import rlguard
from rlguard import _shards
from rlguard.trl import _coverage, _rewards
from rlguard.trl._head import guarded_head
from rlguard.trl._objective import Objective

_MODEL_INPUTS = (
    "pixel_values",
    "image_grid_thw",
    "num_images",
    "pixel_attention_mask",
    "spatial_shapes",
    "num_tiles",
    "image_sizes",
    "token_type_ids",
    "mm_token_type_ids",
    "image_position_ids",
    "sampling_mask",
)
_LOGGED = ("/bad", "/saturated", "/faults", "/bad_share", "/skipped_step")


class GRPOTrainer(trl.GRPOTrainer):  # type: ignore[misc]
    """Takes TRL's arguments. Bad tokens and rewards are left out, and logged under ``rlguard/``.

    A :class:`rlguard.Sentinel` zeroes the gradients of a faulty step, unless ``RLGUARD_SENTINEL``
    names another mode. ``monitor_options`` go to :class:`rlguard.Monitor`; by default it sets no
    limit, but the run stops if its gradients, or most of its tokens, stay bad. A setting that is
    not covered is refused by name.
    """

    def __init__(
        self, *args: Any, monitor_options: dict[str, Any] | None = None, **kwargs: Any
    ) -> None:
        for given in (*args, *kwargs.values()):
            if isinstance(given, trl.GRPOConfig):
                _coverage.check_config(given)
        super().__init__(*args, **kwargs)
        _coverage.check_trainer(self)
        group = _shards.world()
        unlimited: dict[str, Any] = {"max_bad_share": 1, "max_bad_steps": sys.maxsize}
        self.monitor = rlguard.Monitor(**(unlimited | (monitor_options or {})), group=group)
        self._sentinel: rlguard.Sentinel | None = None

    @property
    def _mode(self) -> str:
        return "train" if self.model.training else "eval"

    def _log_numbers(self, numbers: dict[str, float]) -> None:
        for name, value in numbers.items():
            self._metrics[self._mode][name].append(value)

    def _log_health(self, counters: dict[str, float]) -> None:
        self._log_numbers(
            {name: value for name, value in counters.items() if name.endswith(_LOGGED)}
        )

    def _get_per_token_logps_and_entropies(self, *args: Any, **kwargs: Any) -> Any:
        with guarded_head(partial(self.monitor.record, "token_log_probs")):
            return super()._get_per_token_logps_and_entropies(*args, **kwargs)

    def _calculate_rewards(self, *args: Any, **kwargs: Any) -> Tensor:
        given = super()._calculate_rewards(*args, **kwargs)
        self._all_rewards, health = _rewards.screened(given)
        if self.accelerator.is_main_process:  # Every rank has all the rewards.
            self.monitor.record("rewards", health, {"rewards": given})
        return self._all_rewards

    def _generate_and_score_completions(self, inputs: Any) -> dict[str, Any]:
        batch: dict[str, Any] = super()._generate_and_score_completions(inputs)
        group_size = self.num_generations if self.model.training else self.num_generations_eval
        advantages = _rewards.advantages(
            self._all_rewards,
            self.reward_weights,
            group_size,
            self.multi_objective_aggregation,
            self.scale_rewards,
        )
        batch["advantages"] = advantages.view(-1, len(batch["advantages"]))[
            self.accelerator.process_index
        ]
        return batch

    def _compute_loss(self, model: Any, inputs: dict[str, Any]) -> Tensor:
        log_probs, entropies, aux_loss = self._get_per_token_logps_and_entropies(
            model,
            torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], 1),
            torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], 1),
            inputs["completion_ids"].size(1),
            compute_entropy=True,
            compute_aux_loss=self.aux_loss_enabled,
            **{name: inputs.get(name) for name in _MODEL_INPUTS},
        )
        objective = Objective(self, inputs, log_probs, entropies)
        loss = objective.loss()
        for name, health in objective.healths.items():
            self.monitor.record(name, health, objective.read)
        if self.aux_loss_enabled:
            steps = self.current_gradient_accumulation_steps if self.model.training else 1
            loss = loss + self.router_aux_loss_coef * aux_loss / steps
            objective.means.append(
                rlguard.Means({"aux_loss": aux_loss.detach()}, aux_loss.new_ones(()))
            )
        self._log_objective(objective)
        if not self.model.training:
            self._log_health(self.monitor.step())
        return loss

    def _log_objective(self, objective: Objective) -> None:
        metrics = {
            k: v
            for means in rlguard.merge_across(*objective.means)
            for k, v in means.metrics.items()
        }
        for name, own in objective.extremes.items():
            everyones = self.accelerator.gather(own)
            metrics[name] = everyones.min() if name.endswith("min") else everyones.max()
        self._log_numbers(rlguard.to_numbers(metrics))

    def training_step(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        """Ends with the checks of a whole optimizer step, before its gradients are clipped."""
        loss = super().training_step(model, *args, **kwargs)
        if not self.accelerator.sync_gradients:
            return loss
        if self._sentinel is None:  # Only now are the parameters sharded.
            self._sentinel = rlguard.Sentinel(
                [(name, p) for name, p in model.named_parameters() if p.requires_grad],
                mode=None if os.environ.get("RLGUARD_SENTINEL") else "skip",
                group=_shards.world(),
            )
        scaler = self.accelerator.scaler
        verdict = self._sentinel.check(None if scaler is None else scaler.get_scale())
        skipped = float(verdict.found_inf) if self._sentinel.mode == "skip" else 0.0
        self._log_health(self.monitor.step() | {"rlguard/skipped_step": skipped})
        return loss
