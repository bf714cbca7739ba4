"""TRL's trainers that generate. Their own losses and metrics are given nothing but good tokens."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import trl
from torch import Tensor, nn
from trl.trainer import utils

import rlguard
from rlguard.trl import _rewards
from rlguard.trl._guarded import POLICY, Guarded, replaced
from rlguard.trl._head import Head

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
_TOKENS = ("completion_ids", "completion_mask", "prompt_ids", "prompt_mask", "sampling_mask")
_OWNERS = {
    POLICY: "the policy's log-prob",
    "old_log_probs": "the old policy's log-prob",
    "ref_log_probs": "the reference model's log-prob",
    "sampling_log_probs": "the rollout engine's log-prob",
    "importance_weights": "the importance weight",
    "advantages": "the advantage",
}
_PLACE = "rlguard_place"  # A completion's, in its generation batch. TRL shuffles it with the rest.
_GOOD = "rlguard_good"  # Whether all its log-probs were good when it was generated.
_CLAMP = 20  # On a log-ratio, whose exponential TRL takes.

_Scores = tuple[Tensor, Tensor, Tensor | None]


def _near(x: Tensor, centre: Tensor) -> Tensor:
    return x.clamp(centre.detach() - _CLAMP, centre.detach() + _CLAMP)


class _Online(Guarded):
    reward_funcs: list[Any]
    reward_func_names: list[str]

    def _get_per_token_logps_and_entropies(self, *args: Any, **kwargs: Any) -> Any:
        theirs = utils._ChunkedLogProbFunction
        # ZeRO 3 frees the head's weight between the passes, which only TRL's function knows.
        is_freed = getattr(self.accelerator.state.deepspeed_plugin, "zero_stage", 0) == 3
        with replaced(utils, "_ChunkedLogProbFunction", theirs if is_freed else Head(theirs)):
            return super()._get_per_token_logps_and_entropies(*args, **kwargs)  # type: ignore[misc]

    def _generate_and_score_completions(self, inputs: Any) -> dict[str, Any]:
        # Sampling would fail on a nonfinite weight, and not say which.
        if self.guard is not None:
            self.guard.check_weights()
        self._noted: set[tuple[str, int]] = set()
        batch: dict[str, Any] = super()._generate_and_score_completions(inputs)  # type: ignore[misc]
        return batch | {_PLACE: self._places(batch["advantages"])}

    def _places(self, rows: Tensor) -> Tensor:
        first = self.accelerator.process_index * len(rows)
        return torch.arange(first, first + len(rows), device=rows.device)

    def _calculate_rewards(self, inputs: Any, prompts: Any, *args: Any, **kwargs: Any) -> Tensor:
        """A completion with a nonfinite reward from any function counts as unscored."""
        faults: list[dict[int, float]] = [{} for _ in self.reward_funcs]
        marking = list(map(_rewards.marking_faults, self.reward_funcs, faults))
        with replaced(self, "reward_funcs", marking):
            rewards: Tensor = super()._calculate_rewards(inputs, prompts, *args, **kwargs)  # type: ignore[misc]
        is_model = rewards.new_tensor([isinstance(f, nn.Module) for f in marking]).bool()
        bad = rewards.isinf() | (rewards.isnan() & is_model)

        first = self.accelerator.process_index * len(prompts)
        own = slice(first, first + len(prompts))
        marks = torch.where(bad[own].any(1), torch.nan, 0)
        self._screen("rewards", marks, None, {"rewards": rewards[own]})
        for row, column in bad[own].nonzero()[:1].tolist():
            value = faults[column].get(row, rewards[first + row, column].item())
            self._note(
                "rewards",
                f"the reward function {self.reward_func_names[column]} gave {value} for completion "
                f"{first + row}; {int(marks.isnan().sum())} of {len(prompts)} completions count "
                "as unscored",
            )
        self._all_rewards = rewards.masked_fill(bad.any(1, keepdim=True), torch.nan)
        return self._all_rewards

    def _good_tokens(
        self, read: dict[str, Tensor], mask: Tensor, tokens: Tensor, places: Tensor | None
    ) -> Tensor:
        """Counts and reports the bad values of each source, and gives the mask without them."""
        valid = mask.bool()
        places = self._places(mask) if places is None else places
        for source, given in read.items():
            x = given.detach().reshape(len(mask), -1).expand_as(mask)
            if source in ("old_log_probs", "sampling_log_probs"):  # -9999 stands for -inf there.
                stays = rlguard.rollout_correction(torch.zeros_like(x), x, on_nonfinite="skip")
                x = x.masked_fill(~stays.valid & x.isfinite(), -torch.inf)
            lost = mask.bool() & ~self._screen(source, x, mask, read | {"mask": mask})
            valid = valid & ~lost
            for row, column in lost.nonzero()[:1].tolist():
                # A batch serves several steps, and is scored by the policy anew in each.
                if source != POLICY and (source, int(places[row])) in self._noted:
                    continue
                self._noted.add((source, int(places[row])))
                text = self.processing_class.decode(tokens[row, column])
                self._note(
                    source,
                    f"{_OWNERS[source]} is {x[row, column].item()} at token {column} ({text!r}) of "
                    f"completion {int(places[row])}; {self._share(lost, mask)} in that batch "
                    "are left out",
                )
        return valid

    def _share(self, lost: Tensor, mask: Tensor) -> str:
        return f"{int(lost.sum())} of {int(mask.sum())} tokens"

    def _score(self, model: Any, inputs: dict[str, Any]) -> _Scores:
        (log_probs, *rest), overflowed = self._run_policy(
            partial(self._their_scores, model), inputs, *_TOKENS
        )
        return log_probs.masked_fill(overflowed[:, None], torch.nan), *rest  # type: ignore[return-value]

    def _their_scores(self, model: Any, inputs: dict[str, Any]) -> _Scores:
        scores: _Scores = self._get_per_token_logps_and_entropies(
            model,
            torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], 1),
            torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], 1),
            inputs["completion_ids"].size(1),
            compute_entropy=True,
            compute_aux_loss=self.aux_loss_enabled,  # type: ignore[attr-defined]
            **{name: inputs[name] for name in _MODEL_INPUTS if name in inputs},
        )
        return scores

    def _their_loss(self, theirs: Callable[[], Tensor], scores: _Scores, valid: Tensor) -> Tensor:
        """TRL's loss, which finds the model already run."""
        log_probs, entropies, aux_loss = scores
        cleaned = log_probs.where(valid, 0), entropies.where(valid, 0), aux_loss
        with replaced(self, "_get_per_token_logps_and_entropies", lambda *_, **__: cleaned):
            loss = theirs()
        if not self.model.training:
            self._end_step()
        return loss


class GRPOTrainer(_Online, trl.GRPOTrainer):  # type: ignore[misc]
    """Takes TRL's arguments. Bad tokens and rewards are left out, and logged under ``rlguard/``.

    A step with a faulty gradient is skipped, and a run that stays bad is stopped.
    ``monitor_options`` go to :class:`rlguard.Monitor`, and may set stricter limits.
    """

    def _generate_and_score_completions(self, inputs: Any) -> dict[str, Any]:
        batch = super()._generate_and_score_completions(inputs)
        group_size = self.num_generations if self.model.training else self.num_generations_eval
        advantages = _rewards.advantages(
            self._all_rewards,
            self.reward_weights,
            group_size,
            self.multi_objective_aggregation,
            self.scale_rewards,
        )
        return batch | {"advantages": advantages[batch[_PLACE]]}

    def _compute_loss(self, model: Any, inputs: dict[str, Any]) -> Tensor:
        scores = self._score(model, inputs)
        keys = {"old_log_probs": "old_per_token_logps", "advantages": "advantages"}
        if self.beta != 0:
            keys["ref_log_probs"] = "ref_per_token_logps"
        corrects = self.use_vllm and self.vllm_importance_sampling_correction
        if corrects or self.off_policy_mask_threshold is not None:
            keys["sampling_log_probs"] = "sampling_per_token_logps"
            keys["importance_weights"] = "importance_sampling_ratio"
        read = {source: inputs[key] for source, key in keys.items() if inputs.get(key) is not None}
        valid = self._good_tokens(
            {POLICY: scores[0]} | read,
            inputs["completion_mask"] * inputs.get("tool_mask", 1),
            inputs["completion_ids"],
            inputs.get(_PLACE),
        )

        cleaned = inputs | {"tool_mask": valid.to(inputs["completion_mask"].dtype)}
        for source, x in read.items():
            cleaned[keys[source]] = (
                _near(x.where(valid, 0), scores[0].where(valid, 0))
                if source.endswith(POLICY)
                else x.nan_to_num(0, 0, 0)
            )
        theirs = super()._compute_loss
        return self._their_loss(lambda: theirs(model, cleaned), scores, valid)


class RLOOTrainer(_Online, trl.RLOOTrainer):  # type: ignore[misc]
    """As :class:`GRPOTrainer`. Its ratios are of whole completions, so a bad token drops one."""

    _scored: list[Tensor] | None = None  # While a batch is generated: the old policy's log-probs.

    def _generate_and_score_completions(self, inputs: Any) -> dict[str, Any]:
        with replaced(self, "_scored", []):
            return super()._generate_and_score_completions(inputs) | {_GOOD: self._good_rows}

    def _share(self, lost: Tensor, mask: Tensor) -> str:
        return f"{int(lost.any(1).sum())} of {len(mask)} completions"

    def _get_per_token_logps_and_entropies(
        self, model: Any, input_ids: Tensor, mask: Tensor, length: int, *args: Any, **kwargs: Any
    ) -> Any:
        log_probs, *rest = super()._get_per_token_logps_and_entropies(
            model, input_ids, mask, length, *args, **kwargs
        )
        if self._scored is None:
            return log_probs, *rest
        # TRL scores with the policy and then with the reference, and takes their KL off the reward.
        source, mask = "ref_log_probs" if self._scored else "old_log_probs", mask[:, -length:]
        valid = self._good_tokens({source: log_probs}, mask, input_ids[:, -length:], None)
        good = valid.eq(mask.bool()).all(1) & (self._good_rows if self._scored else True)
        self._good_rows: Tensor = good
        self._scored.append(log_probs.where(good[:, None], self._scored[0] if self._scored else 0))
        return self._scored[-1], *rest

    def _calculate_rewards(self, *args: Any, **kwargs: Any) -> Tensor:
        rewards = super()._calculate_rewards(*args, **kwargs)
        return rewards.where(self.accelerator.gather(self._good_rows)[:, None], torch.nan)

    def _compute_loss(self, model: Any, inputs: dict[str, Any]) -> Tensor:
        scores, mask = self._score(model, inputs), inputs["completion_mask"]
        old, advantages = inputs["old_logps"], inputs["advantages"]
        read = {POLICY: scores[0], "advantages": advantages}
        if not old.isfinite().all():  # Its tokens were counted when they were scored.
            read["old_log_probs"] = old
        valid = self._good_tokens(read, mask, inputs["completion_ids"], inputs.get(_PLACE))
        good = valid.eq(mask.bool()).all(1)
        self._count_lost("completions", good & inputs.get(_GOOD, True))
        valid = valid & good[:, None]
        cleaned = inputs | {
            "completion_mask": valid.to(mask.dtype),
            "old_logps": _near(old.where(good, 0), scores[0].where(valid, 0).sum(1)),
            "advantages": advantages.where(good, 0),
        }
        theirs = super()._compute_loss
        return self._their_loss(lambda: theirs(model, cleaned), scores, valid)
