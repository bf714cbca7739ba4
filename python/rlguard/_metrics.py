"""Names for the elements of an operator's ``metrics`` tensor."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from rlguard._library import ops

# Each name, with the option that has to be set for it to be shown.
_NAMES: dict[str, list[tuple[str, str]]] = {
    operation: [name.partition("?")[::2] for name in ops._metric_names.default(operation)]
    for operation in ("policy_loss", "value_loss", "rollout_correction", "rollout_metrics")
}


def named(operation: str, values: Tensor, **chosen: bool) -> dict[str, Tensor]:
    if operation not in _NAMES:
        return {}
    pairs = zip(_NAMES[operation], values.unbind(), strict=True)
    return {name: value for (name, option), value in pairs if not option or chosen[option]}


def to_numbers(metrics: Mapping[str, Tensor]) -> dict[str, float]:
    """The metrics as plain numbers for a logger, from one device-to-host copy."""
    for name, value in metrics.items():
        if value.dim() != 0:
            came = f"shape {list(value.shape)}"
            raise ValueError(f"to_numbers: {name} must be a 0-dim tensor, but got {came}")
    if not metrics:
        return {}
    return dict(zip(metrics, torch.stack(list(metrics.values())).tolist(), strict=True))
