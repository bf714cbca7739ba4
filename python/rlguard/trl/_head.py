"""Stands in for the function with which TRL's fused head turns hidden states into log-probs.

TRL's own code around it knows how each kind of model and of sharding gives up those states.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from trl.trainer import utils

import rlguard
from rlguard.trl._coverage import refuse

_SEAM = "_ChunkedLogProbFunction"
if not hasattr(utils, _SEAM):
    raise ImportError(
        "rlguard.trl is written for the fused head of TRL 1.20: pip install 'trl==1.20.*'"
    )


class _Head:
    def __init__(self, record: Callable[[rlguard.Health], None]) -> None:
        self._record = record

    def apply(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        tokens: Tensor,
        temperature: float,
        _chunk_size: int,
        softcapping: float | None,
        logit_scale: float,
        outputs: tuple[str, ...],
        *token_sets: Tensor | None,
    ) -> tuple[Tensor | None, ...]:
        if softcapping or logit_scale <= 0 or any(ids is not None for ids in token_sets):
            refuse("final_logit_softcapping, a logit_scale of 0 or less, or a sampling mask")
        if torch.is_autocast_enabled(hidden.device.type):
            dtype = torch.get_autocast_dtype(hidden.device.type)
            hidden, weight = hidden.to(dtype), weight.to(dtype)
        scored = rlguard.linear_token_log_probs(
            hidden,
            weight,
            tokens,
            bias=bias,
            temperature=temperature / logit_scale,
            entropy="entropy" in outputs,
        )
        self._record(scored.health)
        return scored.value, scored.entropy, None, None, None, None


@contextmanager
def guarded_head(record: Callable[[rlguard.Health], None]) -> Iterator[None]:
    theirs = getattr(utils, _SEAM)
    setattr(utils, _SEAM, _Head(record))
    try:
        yield
    finally:
        setattr(utils, _SEAM, theirs)
