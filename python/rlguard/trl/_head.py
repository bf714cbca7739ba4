"""Stands in for the function with which TRL's fused head turns hidden states into log-probs.

TRL's own code around it knows how each kind of model and of sharding gives up those states.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

import rlguard


class Head:
    """A bad row's log-prob is NaN. The trainer, which has the mask, reports it."""

    def __init__(self, theirs: Any) -> None:
        self._theirs = theirs

    def apply(self, *arguments: Any) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, tokens, temperature, _, cap, scale, outputs, *token_sets = arguments
        # Beside a kept set, TRL wants the entropy of the whole vocabulary.
        if scale <= 0 or any(ids is not None for ids in token_sets):
            return tuple(self._theirs.apply(*arguments))
        if torch.is_autocast_enabled(hidden.device.type):
            dtype = torch.get_autocast_dtype(hidden.device.type)
            hidden, weight = hidden.to(dtype), weight.to(dtype)
        scored = rlguard.linear_token_log_probs(
            hidden,
            weight,
            tokens,
            bias=bias,
            temperature=temperature,
            softcap=cap or None,
            logit_scale=scale,
            entropy="entropy" in outputs,
            on_nonfinite="skip",
        )
        return scored.value, scored.entropy, None, None, None, None
