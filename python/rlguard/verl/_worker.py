"""A worker's log-probs, entropy and optimizer step, with verl's signatures after its function."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

import rlguard
from rlguard._guard import guard_of
from rlguard.verl._logs import counted, take_counts


def log_probs(_: Any, logits: Tensor, labels: Tensor, inplace_backward: bool = True) -> Tensor:
    """The logits are never written over: verl allows that even where its entropy needs them."""
    return counted("logits", rlguard.token_log_probs(logits, labels, entropy=False)).value


def entropy(_: Any, logits: Tensor, chunk_size: int = 0) -> Tensor:
    """No chunks are needed, since nothing of the logits' size is made."""
    # The likeliest token is never a banned one. The log-probs report the same rows.
    scored = rlguard.token_log_probs(logits, logits.argmax(-1), on_nonfinite="skip")
    assert scored.entropy is not None
    return scored.entropy


def _guard_for(engine: Any) -> rlguard.Guard | None:
    model, optimizer = getattr(engine, "module", None), getattr(engine, "optimizer", None)
    if isinstance(model, nn.Module) and isinstance(optimizer, torch.optim.Optimizer):
        return guard_of(optimizer) or rlguard.guard(model, optimizer)
    if not getattr(engine, "_rlguard_has_warned", False):
        engine._rlguard_has_warned = True
        logging.getLogger("rlguard").warning(
            "rlguard: the gradients of %s are not guarded, beyond its own check of their norm",
            type(engine).__name__,
        )
    return None


@contextmanager
def _guarding(engine: Any) -> Iterator[rlguard.Guard | None]:
    guard, plain_step = _guard_for(engine), engine.optimizer_step

    def judged_step() -> Any:
        """verl calls no optimizer if the norm is not finite, and such a step must be seen too."""
        assert guard is not None
        with guard._judged_ahead(getattr(engine, "scaler", None)):
            return plain_step()

    if guard is not None:
        engine.optimizer_step = judged_step
    try:
        yield guard
    finally:
        vars(engine).pop("optimizer_step", None)


def lone_step(theirs: Callable[..., Any], worker: Any, *args: Any, **kwargs: Any) -> Any:
    with _guarding(worker.engine):
        return theirs(worker, *args, **kwargs)


def train_batch(theirs: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
    with _guarding(engine) as guard:
        outputs = theirs(engine, *args, **kwargs)
    counts = take_counts()
    if guard is not None:
        counts["rlguard/skipped_step"] = guard.metrics()["rlguard/skipped_step"]
    if engine.is_mp_src_rank_with_outputs():
        outputs["metrics"] |= {key: [count] for key, count in counts.items()}
    return outputs
