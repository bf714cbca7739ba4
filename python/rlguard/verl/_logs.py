"""Brings the counts of bad values into verl's own logs, and keeps those values out of them."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import torch

import rlguard


class _Result(Protocol):
    @property
    def health(self) -> rlguard.Health: ...


_AnyResult = TypeVar("_AnyResult", bound=_Result)

# Of this process. The operations themselves stop a run whose data stays bad.
_monitor = rlguard.Monitor(max_bad_share=1, max_bad_steps=2**62)


def counted(name: str, result: _AnyResult) -> _AnyResult:
    _monitor.record(name, result.health)
    return result


def logged(name: str, result: _AnyResult) -> _AnyResult:
    """This waits for the device."""
    if not result.health.ok:
        logging.getLogger("rlguard").warning("%s", result.health)
    return counted(name, result)


def take_counts() -> dict[str, float]:
    """Those since the last time, as ``rlguard/<name>/bad``."""
    counters = _monitor._step_in_silence()
    return {key: count for key, count in counters.items() if key.endswith("/bad")}


def data_metrics(
    theirs: Callable[..., dict[str, Any]], batch: Any, *args: Any, **kwargs: Any
) -> dict[str, Any]:
    """Every trainer calls this once in each step."""
    keys = ("token_level_scores", "token_level_rewards", "values")
    rows = [batch.batch[key].isfinite().all(-1) for key in keys if key in batch.batch]
    good = torch.stack(rows).all(0).cpu()
    if good.any() and not good.all():
        batch = batch.select_idxs(good)
    return theirs(batch, *args, **kwargs) | take_counts()


def mean_over_micro_batches(theirs: Callable[..., Any], cls: Any, metric_lists: list[Any]) -> Any:
    """One with no good token has NaN metrics, which it must give, since all give the same keys."""
    result = theirs(cls, metric_lists)
    values = [x for metric in metric_lists for x in metric.values if not math.isnan(x)]
    if math.isnan(result) and values and metric_lists[0].aggregation.value == "mean":
        return sum(values) / len(values)
    return result
