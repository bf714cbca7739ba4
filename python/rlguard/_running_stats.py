"""Moments of a stream."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Literal

import torch
from torch import Tensor

from rlguard._arguments import OnNonfinite
from rlguard._generated import Guarded
from rlguard._health import Health
from rlguard._library import call, ops
from rlguard._stateful import check_types

_FORMAT_VERSION = 1
_STATE_KEYS = ("mean", "var", "count")


class RunningStats:
    """Population mean and variance of ``[..., *shape]`` batches, which no bad value can poison.

    ``count``, ``mean`` and ``var`` have the shape ``shape`` and are updated in place.
    ``dtype=torch.float32`` serves devices that have no float64.
    """

    def __init__(
        self,
        shape: int | Sequence[int] = (),
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype = torch.float64,
    ) -> None:
        sizes = [shape] if isinstance(shape, int) else list(shape)
        if any(size < 0 for size in sizes):
            raise ValueError(f"RunningStats: shape must have no negative size, but got {sizes}")
        if dtype not in (torch.float64, torch.float32):
            raise ValueError(f"RunningStats: dtype must be float64 or float32, but got {dtype}")
        # The state must stay writable outside inference mode, wherever it was made.
        with torch.inference_mode(False):
            self.count = torch.zeros(sizes, dtype=torch.int64, device=device)
            self.mean = torch.zeros(sizes, dtype=dtype, device=device)
            self.var = torch.zeros(sizes, dtype=dtype, device=device)

    def _state(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.mean, self.var, self.count

    def update(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        *,
        on_nonfinite: Literal["guard", "skip", "skip_row", "raise"] = "guard",
    ) -> Health:
        """Adds a batch. If it raises, the state is as it was."""
        op = ops.running_stats_update.default
        return Health(call(op, *self._state(), x, mask, on_nonfinite))

    def merge(self, other: RunningStats) -> None:
        """Adds all that ``other`` has seen."""
        if not isinstance(other, RunningStats):
            came = type(other).__name__
            raise TypeError(f"running_stats_merge: other must be a RunningStats, but got {came}")
        call(ops.running_stats_merge.default, *self._state(), *other._state())

    def normalize(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        *,
        eps: float = 1e-8,
        clip: float | None = None,
        on_nonfinite: OnNonfinite = "guard",
    ) -> Guarded:
        """``(x - mean) / sqrt(var + eps)`` within ``±clip``; ``x`` where nothing has been seen."""
        # Backward needs the state as it is now, and an update may come first.
        records = isinstance(x, Tensor) and x.requires_grad
        state = [tensor.clone() if records else tensor for tensor in self._state()]
        op = ops.running_stats_normalize.default
        value, valid, health = call(op, *state, x, mask, eps, clip, on_nonfinite)
        return Guarded(value, valid, Health(health))

    def to(self, device: torch.device | str) -> RunningStats:
        """Moves the state to ``device``."""
        self.mean, self.var, self.count = (tensor.to(device=device) for tensor in self._state())
        return self

    def state_dict(self) -> dict[str, Tensor]:
        """Copies of ``count``, ``mean`` and ``var``, and the format's ``version``."""
        state = {"count": self.count.clone(), "mean": self.mean.clone(), "var": self.var.clone()}
        return {"version": torch.tensor(_FORMAT_VERSION, device="cpu"), **state}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Refuses a damaged or mismatched state, and then changes nothing."""
        check_types("RunningStats", Mapping, "a mapping", state=state)
        for key in ("version", *_STATE_KEYS):
            if not isinstance(state.get(key), Tensor):
                raise ValueError(
                    f"RunningStats: state must hold the tensor '{key}', but it is missing"
                )
        version = state["version"]
        if version.numel() != 1 or version.dtype != torch.int64:
            raise ValueError("RunningStats: version must be one int64")
        saved = (state[key].to(self.mean.device) for key in _STATE_KEYS)
        call(ops._running_stats_load.default, *self._state(), *saved, int(version))
