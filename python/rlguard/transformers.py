""":func:`rlguard.guard` for the transformers ``Trainer``: ``callbacks=[GuardCallback()]``."""

from __future__ import annotations

import base64
import io
import zlib
from typing import Any

import torch
from transformers import TrainerCallback

import rlguard
from rlguard._faults import warn
from rlguard._guard import guard_of

__all__ = ["GuardCallback"]

_KEY = "rlguard"
_LOGGED = ("rlguard/total_skipped_steps", "rlguard/total_overflows")


def _as_text(state: dict[str, torch.Tensor]) -> str:
    file = io.BytesIO()
    torch.save(state, file)
    return base64.b64encode(zlib.compress(file.getvalue())).decode()


def _from_text(text: str) -> Any:
    return torch.load(io.BytesIO(zlib.decompress(base64.b64decode(text))), weights_only=True)


class GuardCallback(TrainerCallback):  # type: ignore[misc]
    """Guards the trainer's optimizer, keeps the guard's state in each checkpoint, and logs skips.

    ``options`` are those of :func:`rlguard.guard`. ``guard`` is None until training begins.
    """

    def __init__(self, **options: Any) -> None:
        self._options = options
        self.guard: rlguard.Guard | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **trainer: Any) -> None:
        if getattr(args, "deepspeed_plugin", None) is not None:
            warn(
                "rlguard: DeepSpeed keeps the gradients to itself, so they are not guarded. "
                "A nonfinite or corrupt gradient can reach the weights"
            )
            return
        optimizer = trainer["optimizer"]
        self.guard = guard_of(optimizer) or rlguard.guard(
            trainer["model"], optimizer, **self._options
        )
        if saved := state.stateful_callbacks.get(_KEY):
            try:
                self.guard.load_state_dict(_from_text(saved["attributes"]["state"]))
            except (ValueError, zlib.error) as refusal:  # The run itself can still resume.
                warn(f"rlguard: the guard starts with no history, since: {refusal}")

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.guard is not None:
            self.guard.set_step(state.global_step + 1)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """The trainer saves after this, and has no event between."""
        if self.guard is not None and (control.should_save or control.should_evaluate):
            self.guard.check_weights()
            text = _as_text(self.guard.state_dict())
            state.stateful_callbacks[_KEY] = {"args": {}, "attributes": {"state": text}}

    on_epoch_end = on_step_end

    def on_train_end(self, *_: Any, **__: Any) -> None:
        """``save_model()`` usually comes next."""
        if self.guard is not None:
            self.guard.check_weights()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if self.guard is not None and "loss" in logs:
            counters = {name: self.guard.metrics()[name] for name in _LOGGED}
            logs.update(counters)
            state.log_history[-1].update(counters)
