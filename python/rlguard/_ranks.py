"""Results of many ranks as one. Every rank makes each call, and all get the same bits."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from rlguard import _shards
from rlguard._generated import Loss, Stats
from rlguard._health import Health
from rlguard._library import call, ops
from rlguard._running_stats import RunningStats

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_STATS_FIELDS = ("count", "mean", "std", "var", "sum", "min", "max")


@dataclass(frozen=True, eq=False)
class Means:
    """Metrics that are means over ``count`` things."""

    metrics: dict[str, Tensor]
    count: Tensor


class _Kind(IntEnum):
    HEALTH = 0
    STATS = 1
    RUNNING = 2
    MEANS = 3
    SUM = 4


class _Parcel:
    """Collects tensors. Each ``add`` gives a function that reads the result after ``exchange``."""

    def __init__(self) -> None:
        self._tensors: list[Tensor] = []
        self._items: list[tuple[int, int, float, str]] = []

    def _put(
        self, kind: _Kind, tensors: list[Tensor], correction: float = 0, names: str = ""
    ) -> Callable[[], list[Tensor]]:
        place = slice(len(self._tensors), len(self._tensors) + len(tensors))
        self._tensors += tensors
        self._items.append((int(kind), len(tensors), correction, names))
        return lambda: self._tensors[place]

    def exchange(self, group: str | None) -> None:
        columns = ([item[k] for item in self._items] for k in range(4))
        self._tensors = call(ops._ranks_merge.default, self._tensors, *columns, group)

    def add(self, item: Any) -> Callable[[], Any]:
        if isinstance(item, Tensor):
            merged = self._put(_Kind.SUM, [item])
            return lambda: merged()[0]
        if isinstance(item, Health):
            merged = self._put(_Kind.HEALTH, [item.tensor])
            return lambda: Health(merged()[0])
        if isinstance(item, Means):
            names = sorted(item.metrics)
            merged = self._put(
                _Kind.MEANS,
                [torch.as_tensor(x) for x in (item.count, *map(item.metrics.get, names))],
                names=" ".join(names),
            )
            return lambda: Means(dict(zip(names, merged()[1:], strict=True)), merged()[0])
        if isinstance(item, Loss):
            means, health = self.add(Means(item.metrics, item.health.used)), self.add(item.health)
            return lambda: replace(item, metrics=means().metrics, health=health())
        if isinstance(item, Stats):
            merged = self._put(
                _Kind.STATS, [getattr(item, name) for name in _STATS_FIELDS], item.correction
            )
            health = self.add(item.health)
            return lambda: replace(item, health=health(), **_by_name(_STATS_FIELDS, merged()))
        if isinstance(item, RunningStats):
            merged = self._put(_Kind.RUNNING, [item.count, item.mean, item.var])
            return lambda: _with_state(item, merged())
        raise TypeError(
            "merge_across: items must be Health, Stats, RunningStats, Loss, Means or tensors, "
            f"but got {type(item).__name__}; rollout metrics and other reductions take a `group` "
            "of their own"
        )


def _by_name(names: Sequence[str], tensors: list[Tensor]) -> dict[str, Any]:
    return dict(zip(names, tensors, strict=True))


def _with_state(like: RunningStats, state: list[Tensor]) -> RunningStats:
    stats = copy.copy(like)
    with torch.inference_mode(False):
        stats.count, stats.mean, stats.var = (tensor.clone() for tensor in state)
    return stats


def merge_across(*items: Any, group: ProcessGroup | None = None) -> tuple[Any, ...]:
    """Gives each item as that of all ranks together, with one collective and no gradient.

    Items are :class:`Health`, :class:`Stats`, :class:`RunningStats`, :class:`Means`, a
    :class:`Loss` (its metrics and health), or a tensor, which is summed. Every rank gives the same
    kinds, shapes and metric names in the same order; to check that, it waits for the collective.
    ``group`` is the whole world by default.
    """
    parcel = _Parcel()
    results = [parcel.add(item) for item in items]
    parcel.exchange(_shards.group_name("merge_across", _shards.world() if group is None else group))
    return tuple(result() for result in results)


def global_denominator(
    masks: Tensor | Sequence[Tensor],
    *,
    reduction: str = "token_mean",
    averaged: bool = True,
    offsets: Tensor | Sequence[Tensor] | None = None,
    group: ProcessGroup | None = None,
) -> Tensor:
    """The ``denominator`` that makes all micro-batches on all ranks add up to the whole batch.

    Each mask has the full shape of its batch; the ``valid`` of :func:`screen` leaves out bad
    values. ``averaged`` says that the ranks average their gradients, as DDP and FSDP do.
    ``group`` is the whole world by default.
    """
    masks = [masks] if isinstance(masks, Tensor) else list(masks)
    offsets = [offsets] if isinstance(offsets, Tensor) else list(offsets or ())
    if masks and all(isinstance(mask, Tensor) and mask.is_nested for mask in masks):
        jagged: list[Any] = masks
        masks, offsets = [mask.values() for mask in jagged], [mask.offsets() for mask in jagged]
    name = _shards.group_name("global_denominator", _shards.world() if group is None else group)
    count: Tensor = call(ops._global_denominator.default, masks, name, reduction, averaged, offsets)
    return count
