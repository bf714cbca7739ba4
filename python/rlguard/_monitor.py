"""Gathers the healths of a step, and stops a run that keeps meeting bad values."""

from __future__ import annotations

import numbers
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from torch import Tensor

from rlguard import _shards
from rlguard._faults import warn
from rlguard._health import Health
from rlguard._library import classes
from rlguard._parameters import named
from rlguard._stateful import Stateful, check_types

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class Monitor(Stateful):
    """Counts faults, which are bad values and saturated results.

    It raises :class:`FaultError` when, under any one name, they pass ``max_bad_share`` of a step's
    kept positions, or when more than ``max_bad_steps`` steps in a row have one. The inputs of
    faulty calls go to at most ``max_saves`` files in the folder ``save_to``, which ``torch.load``
    opens. The ranks of ``group`` count together, and raise together.
    """

    def __init__(
        self,
        *,
        max_bad_share: float = 0.25,
        max_bad_steps: int = 10,
        save_to: str | os.PathLike[str] | None = None,
        max_saves: int = 3,
        group: ProcessGroup | None = None,
    ) -> None:
        check_types("Monitor", numbers.Real, "a number", max_bad_share=max_bad_share)
        check_types("Monitor", int, "an integer", max_bad_steps=max_bad_steps, max_saves=max_saves)
        check_types("Monitor", (str, os.PathLike, type(None)), "a path", save_to=save_to)
        self._core = classes._Monitor(
            float(max_bad_share),
            max_bad_steps,
            None if save_to is None else os.fspath(save_to),
            max_saves,
            _shards.group_name("Monitor", group),
        )

    def record(
        self, name: str, health: Health, inputs: Mapping[str, Tensor | None] | None = None
    ) -> None:
        """Adds a health to this step, without waiting for its device.

        ``inputs`` are saved if it shows a fault. On a device they are held, not copied, until the
        step ends.
        """
        check_types("Monitor", str, "a string", name=name)
        check_types("Monitor", Health, "a Health", health=health)
        check_types("Monitor", (Mapping, type(None)), "a mapping", inputs=inputs)
        pairs = named(
            "Monitor", "inputs", {k: v for k, v in (inputs or {}).items() if v is not None}
        )
        tensors = [t.values() if t.is_nested else _shards.local(t) for _, t in pairs]
        self._core.record(name, health.tensor, [key for key, _ in pairs], tensors)

    def step(self) -> dict[str, float]:
        """Ends the step, and gives counters such as ``"rlguard/<name>/bad"`` for a logger."""
        return self._step(warn)

    def _step_in_silence(self) -> dict[str, float]:
        """For an adapter that has reported the faults itself."""
        return self._step(lambda news: None if "Monitor: at step" in news else warn(news))

    def _step(self, report: Callable[[str], None]) -> dict[str, float]:
        self._core.step()
        self._pass_on_news(report)
        return self.counters

    @property
    def counters(self) -> dict[str, float]:
        """Those of the last step, even if it raised."""
        return dict(self._core.counters())
