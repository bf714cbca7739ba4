"""TRL's DPOTrainer, whose own loss and metrics are given nothing but good pairs."""

from __future__ import annotations

import math
from contextlib import nullcontext
from typing import Any

import torch
import trl
from accelerate.utils import gather_object
from torch import Tensor

from rlguard.trl._guarded import POLICY, Guarded, replaced

_REFERENCE = ("ref_chosen_logps", "ref_rejected_logps")


def _gather_uneven(x: Tensor) -> Tensor:
    """Ranks may have lost different numbers of pairs."""
    return torch.cat(gather_object([x.detach().reshape(-1).cpu()])).to(x.device)


class DPOTrainer(Guarded, trl.DPOTrainer):  # type: ignore[misc]
    """Takes TRL's arguments. A pair with a bad log-prob is left out, and logged under ``rlguard/``.

    A step with a faulty gradient is skipped, and a run that stays bad is stopped.
    ``monitor_options`` go to :class:`rlguard.Monitor`, and may set stricter limits.
    """

    def _compute_loss(self, model: Any, inputs: dict[str, Any], return_outputs: bool) -> Any:
        inputs = dict(inputs)
        if not self.precompute_ref_logps:
            reference = self.model if self.ref_model is None else self.ref_model
            inputs |= zip(_REFERENCE, self.compute_ref_log_probs(reference, inputs), strict=True)
        routing = {"output_router_logits": True} if self.aux_loss_enabled else {}

        def arguments_in(batch: dict[str, Any]) -> dict[str, Any]:
            given = {k: x for k, x in batch.items() if k not in ("completion_mask", *_REFERENCE)}
            return given | {"use_cache": False}

        def run(batch: dict[str, Any]) -> Any:
            labels = batch["input_ids"].masked_fill(batch["completion_mask"] == 0, -100)
            return model(**arguments_in(batch), **routing, labels=labels, fused_lm_head=True)

        arguments = arguments_in(inputs)
        outputs, overflowed = self._run_policy(
            run, inputs, "input_ids", "attention_mask", "completion_mask"
        )
        good = self._good_pairs(
            outputs.log_probs.masked_fill(overflowed[:, None], math.nan), inputs
        )
        loses_any = not self.accelerator.gather(good.all()).all()
        if loses_any:
            rows = good.repeat(2)
            for name, x in outputs.items():
                if isinstance(x, Tensor) and x.shape[:1] == rows.shape:
                    outputs[name] = x[rows]
            inputs |= {name: inputs[name][rows] for name in ("input_ids", "completion_mask")}
            inputs |= {name: inputs[name][good] for name in _REFERENCE}

        def already_run(**given: Any) -> Any:
            return outputs if given.get("fused_lm_head") else model(**arguments)

        uneven = replaced(self.accelerator, "gather", _gather_uneven)
        with replaced(self, "precompute_ref_logps", True), uneven if loses_any else nullcontext():
            result = super()._compute_loss(already_run, inputs, return_outputs)
        if loses_any:
            self._drop_empty_means()
        if not self.model.training:
            self._end_step()
        if good.any() or not self.model.training:
            return result
        # The ranks' backward passes must stay paired, and this one has nothing to add.
        return outputs.log_probs.sum()

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        """A batch with no good pair has no say in the mean loss."""
        loss, *rest = super().prediction_step(*args, **kwargs)
        mean = self.accelerator.gather(loss.reshape(1)).nanmean()
        return (None, None, None) if mean.isnan() else (loss.where(~loss.isnan(), mean), *rest)

    def _drop_empty_means(self) -> None:
        """A mean over no pair is NaN, which would spoil that over the batches of a log."""
        metrics = self._metrics["train" if self.model.training else "eval"]
        for name, values in list(metrics.items()):
            metrics[name] = [x for x in values if not math.isnan(x)]
            if not metrics[name]:
                del metrics[name]

    def _good_pairs(self, log_probs: Tensor, inputs: dict[str, Any]) -> Tensor:
        sums = {
            POLICY: ("the policy", log_probs.detach().sum(1).view(2, -1)),
            "ref_log_probs": ("the reference model", torch.stack([inputs[k] for k in _REFERENCE])),
        }
        good = torch.ones_like(inputs[_REFERENCE[0]], dtype=torch.bool)
        for source, (owner, x) in sums.items():
            valid = self._screen(source, x, None, {source: x, "input_ids": inputs["input_ids"]})
            good &= valid.all(0)
            for side, pair in (~valid).nonzero()[:1].tolist():
                row = side * len(good) + pair
                tokens = inputs["input_ids"][row][inputs["completion_mask"][row].bool()]
                self._note(
                    source,
                    f"{owner}'s log-prob is {x[side, pair].item()} for the "
                    f"{('chosen', 'rejected')[side]} response that begins "
                    f"{self.processing_class.decode(tokens[:8])!r}; {int((~valid).any(0).sum())} "
                    f"of {len(good)} pairs in that batch are left out",
                )
        self._count_lost("pairs", good)
        return good
