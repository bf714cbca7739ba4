"""The gap between the trainer's log-probs and the rollout engine's. Nothing has a gradient.

With a ``group``, the metrics and the batch normalisation are those of all its ranks.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

from torch import Tensor

from rlguard._health import Health
from rlguard._library import ops
from rlguard._metrics import named
from rlguard._packing import call_packed
from rlguard._results import OnNonfinite, RolloutCorrection, RolloutMetrics
from rlguard._shards import group_name

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_NO_LOW_BOUND = -1.0


def _pair(name: str, value: Any) -> list[float]:
    items = value if isinstance(value, tuple | list) else ()
    if len(items) != 2 or not all(isinstance(item, int | float) for item in items):
        raise TypeError(f"rollout_correction: {name} must be a (low, high) pair, but got {value!r}")
    return list(value)


def _bounds(reject: Mapping[str, float | tuple[float, float]]) -> list[float]:
    if not isinstance(reject, Mapping):
        raise TypeError(
            f"rollout_correction: reject must map rules to thresholds, but got {reject!r}"
        )
    bounds: list[Any] = []
    for rule, given in reject.items():
        is_number = isinstance(given, int | float)
        bounds += [_NO_LOW_BOUND, given] if is_number else _pair(f"reject[{rule!r}]", given)
    return bounds


def rollout_correction(
    log_probs: Tensor,
    rollout_log_probs: Tensor,
    mask: Tensor | None = None,
    *,
    level: Literal["token", "sequence"] = "token",
    cap: float | None = 2.0,
    floor: float | None = None,
    band: tuple[float, float] | None = None,
    normalize: bool = False,
    reject: Mapping[str, float | tuple[float, float]] | None = None,
    veto: float | None = None,
    clamp: float = 20.0,
    on_nonfinite: OnNonfinite = "guard",
    offsets: Tensor | None = None,
    group: ProcessGroup | None = None,
) -> RolloutCorrection:
    """Truncated importance weights, the mask to train on, and the weights' metrics.

    ``band`` zeroes the weights outside it. ``reject`` maps rules such as ``"seq_mean_k1"`` to
    thresholds, and ``veto`` drops each row that holds a ratio below it; both clear ``valid``.
    """
    rules = {} if reject is None else reject
    value, valid, values, health = call_packed(
        ops.rollout_correction.default,
        (0, 1),
        log_probs,
        rollout_log_probs,
        mask,
        level=level,
        cap=cap,
        floor=floor,
        band=None if band is None else _pair("band", band),
        normalize=normalize,
        reject_bounds=_bounds(rules) or None,
        reject=list(rules) or None,
        veto=veto,
        clamp=clamp,
        on_nonfinite=on_nonfinite,
        offsets=offsets,
        group=group_name("rollout_correction", group),
    )
    chosen = {"band": band is not None, "reject": len(rules) > 0, "veto": veto is not None}
    metrics = named("rollout_correction", values, normalize=normalize, **chosen)
    return RolloutCorrection(value, valid, metrics, Health(health))


def rollout_metrics(
    log_probs: Tensor,
    rollout_log_probs: Tensor,
    mask: Tensor | None = None,
    *,
    veto: float | None = None,
    clamp: float = 20.0,
    on_nonfinite: OnNonfinite = "guard",
    offsets: Tensor | None = None,
    group: ProcessGroup | None = None,
) -> RolloutMetrics:
    """Every drift metric, under verl's names, from one read of the data."""
    values, health = call_packed(
        ops.rollout_metrics.default,
        (),
        log_probs,
        rollout_log_probs,
        mask,
        veto=veto,
        clamp=clamp,
        on_nonfinite=on_nonfinite,
        offsets=offsets,
        group=group_name("rollout_metrics", group),
    )
    return RolloutMetrics(named("rollout_metrics", values, veto=veto is not None), Health(health))
