"""What the trainers share: the guard on their steps, their logs, and one message for each fault."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from os import PathLike
from typing import Any, TypeVar

import torch
from torch import Tensor

import rlguard
from rlguard import _shards
from rlguard._faults import warn
from rlguard.transformers import GuardCallback
from rlguard.trl._overflow import with_overflowed_rows, with_stand_ins

Result = TypeVar("Result")

POLICY = "log_probs"
_LOGGED = ("/bad", "/faults", "/bad_share")
_PATIENCE = 8
_SKIPPED = "; the step was skipped"


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Sets an attribute for a while. It may be one that the owner has from its class."""
    own = vars(owner)
    before = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        del own[name]
        own.update(before)


class _Callback(GuardCallback):
    def __init__(self, trainer: Guarded, **options: Any) -> None:
        super().__init__(**options)
        self._trainer = trainer

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        super().on_train_begin(*args, **kwargs)
        self._trainer._dead_steps.clear()
        if self.guard is not None:
            self.guard._report = self._trainer._note_skip
            self.guard.check_weights()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self._trainer._end_step()
        super().on_step_end(*args, **kwargs)

    def on_log(self, *_: Any, **__: Any) -> None:
        """The trainer's own metrics have the counts, and so every logger has."""


class Guarded:
    """Goes before the class of a TRL trainer."""

    accelerator: Any
    model: Any
    processing_class: Any
    state: Any
    _metrics: Any

    def __init__(
        self,
        *args: Any,
        monitor_options: dict[str, Any] | None = None,
        save_to: str | PathLike[str] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        unlimited: dict[str, Any] = {"max_bad_share": 1, "max_bad_steps": sys.maxsize}
        options = unlimited | (monitor_options or {})
        self.monitor = rlguard.Monitor(**options, group=_shards.world())
        self._messages: dict[str, str] = {}  # Of this step, by source.
        self._last_messages: dict[str, str] = {}
        self._last_message = ""
        self._dead_steps: Counter[str] = Counter()
        self._until_step_ends = ExitStack()
        self._callback = _Callback(self, save_to=save_to)
        self.add_callback(self._callback)  # type: ignore[attr-defined]

    @property
    def guard(self) -> rlguard.Guard | None:
        """None until training begins, and under DeepSpeed."""
        return self._callback.guard

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        """A step is judged before the trainer's clip, which would spread a NaN."""
        self._until_step_ends.close()
        loss = super().training_step(*args, **kwargs)  # type: ignore[misc]
        if self.guard is not None and self.accelerator.sync_gradients:
            self._until_step_ends.enter_context(self.guard._judged_ahead(self.accelerator.scaler))
        return loss

    def _run_policy(
        self, run: Callable[[dict[str, Any]], Result], inputs: dict[str, Any], *names: str
    ) -> tuple[Result, Tensor]:
        """Gives ``run(inputs)``, and the rows that overflowed in the model and must be left out.

        A zero gradient times their activations would be NaN, so the model runs again on other
        tokens there: on all ranks, since a forward pass may have collectives.
        """
        model = self.accelerator.unwrap_model(self.model)
        result, rows = with_overflowed_rows(model, lambda: run(inputs), inputs[names[0]])
        if not self.model.training or not self.accelerator.gather(rows.any()).any():
            return result, rows
        del result
        if rows.any() and self.guard is not None and self.guard._recorder is not None:
            self.guard._recorder.save(self.state.global_step + 1, last_call=True)
        tokenizer = getattr(self.processing_class, "tokenizer", self.processing_class)
        return run(with_stand_ins(inputs, names, rows, tokenizer.eos_token_id)), rows

    def _screen(
        self, source: str, x: Tensor, mask: Tensor | None, inputs: dict[str, Any] | None = None
    ) -> Tensor:
        """Counts the bad values under the source's name, and gives the good places."""
        result = rlguard.screen([x], mask, on_nonfinite="skip")
        self.monitor.record(source, result.health, inputs)
        return result.valid

    def _count_lost(self, units: str, good: Tensor) -> None:
        """Where one bad value costs a whole completion or pair, a few can kill the run."""
        self._screen(units, torch.where(good, 0, torch.nan), None)

    def _note(self, source: str, fault: str) -> None:
        """The first fault of each source in a step is reported when the step ends."""
        when = f"at step {self.state.global_step + 1}" if self.model.training else "in evaluation"
        if self.accelerator.num_processes > 1:
            when += f" on rank {self.accelerator.process_index}"
        self._messages.setdefault(source, f"rlguard: {when}, {fault}")

    def _note_skip(self, message: str) -> None:
        """A NaN that is born in the model spoils the gradient too, and is still one fault."""
        if POLICY in self._messages and message.endswith(_SKIPPED):
            self._messages[POLICY] += _SKIPPED
        else:
            self._messages["gradients"] = message

    def _end_step(self) -> None:
        self._until_step_ends.close()
        messages, self._messages = self._messages, {}
        self._last_messages |= messages
        for message in messages.values():
            self._last_message = message
            warn(message)
        counters = self.monitor._step_in_silence()
        logged = {name: count for name, count in counters.items() if name.endswith(_LOGGED)}
        if self.guard is not None and self.model.training:
            skipped = logged["rlguard/skipped_step"] = self.guard.metrics()["rlguard/skipped_step"]
            logged["rlguard/faults"] = max(logged["rlguard/faults"], skipped)
        for name, count in logged.items():
            self._metrics["train" if self.model.training else "eval"][name].append(count)
        if self.model.training:
            self._stop_if_dead(counters)

    def _stop_if_dead(self, counters: dict[str, float]) -> None:
        """All ranks have the same counters, and so stop together."""
        for source in (name.split("/")[1] for name in counters if name.endswith("/bad")):
            is_dead = counters[f"rlguard/{source}/bad"] * 2 > counters[f"rlguard/{source}/kept"]
            self._dead_steps[source] = self._dead_steps[source] + 1 if is_dead else 0
            if self._dead_steps[source] >= _PATIENCE:
                last = self._last_messages.get(source, self._last_message).removeprefix("rlguard: ")
                raise rlguard.FaultError(
                    f"rlguard: most {source} have been bad in {_PATIENCE} steps in a row, so the "
                    f"run cannot go on{last and f'. The last time, {last}'}"
                )
