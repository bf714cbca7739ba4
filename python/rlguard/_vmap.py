"""The rule for ``torch.vmap``. A call reduces and judges its batch, so each sample gets its own."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rlguard._library import ops


def _sample_of(argument: Any, dim: Any, sample: int) -> Any:
    if isinstance(dim, list):
        return [_sample_of(*each, sample) for each in zip(argument, dim, strict=True)]
    return argument if dim is None else argument.select(dim, sample)


def _for_each_sample(op: Any, info: Any, dims: tuple[Any, ...], *args: Any) -> Any:
    samples = [op(*_sample_of(args, list(dims), k)) for k in range(info.batch_size)]
    if isinstance(samples[0], Tensor):
        return torch.stack(samples), 0
    results = tuple(x[0] if x[0] is None else torch.stack(x) for x in zip(*samples, strict=True))
    return results, tuple(None if x is None else 0 for x in results)


def register(operations: Iterable[str]) -> None:
    """Also for their backward operators. Those that write or draw are left to PyTorch."""
    for name in (name for each in operations for name in (each, f"_{each.lstrip('_')}_backward")):
        if name[0].isupper() or not hasattr(ops, name):
            continue
        op = getattr(ops, name).default
        if not op._schema.is_mutable and torch.Tag.nondeterministic_seeded not in op.tags:
            torch.library.register_vmap(op, partial(_for_each_sample, op))
