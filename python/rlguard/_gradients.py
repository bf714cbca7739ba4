"""One fused read of many tensors, and the gradient clipping that stands on it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

import torch
from torch import Tensor

from rlguard import _shards
from rlguard._health import Health
from rlguard._library import call, ops
from rlguard._parameters import Parameters, distinct, named
from rlguard._results import Reduced, TensorScan, reduced

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_CLIP = "clip_grad_norm_"


def scan_tensors(
    tensors: Parameters, *, on_nonfinite: Literal["skip", "raise"] = "skip"
) -> TensorScan:
    """The peak, norm and nonfinite counts of each tensor, from one read. Dtypes may be mixed.

    Names, from a mapping or from pairs, appear in the health.
    """
    pairs = named("scan_tensors", "tensors", tensors)
    sizes, counts, total_norm, health = call(
        ops.scan_tensors.default,
        [tensor for _, tensor in pairs],
        names=[name for name, _ in pairs],
        on_nonfinite=on_nonfinite,
    )
    peak, runner_up, norm = sizes
    peak_index, nonzero, nan, pos_inf, neg_inf = counts[:5]
    return TensorScan(
        peak.abs(),
        peak_index,
        runner_up,
        norm,
        nonzero,
        nan,
        pos_inf,
        neg_inf,
        total_norm,
        Health(health),
    )


def _gradient_of(parameter: Tensor) -> Tensor:
    """Dense and local. A missing one is empty, so that every rank has the same list."""
    if parameter.grad is None:
        return torch.empty(0, device=parameter.device)
    if parameter.grad.is_sparse:
        parameter.grad = parameter.grad.coalesce()
        return parameter.grad._values()
    return _shards.local(parameter.grad)


def clip_grad_norm_(
    parameters: Parameters,
    max_norm: float,
    *,
    on_nonfinite: Literal["skip", "propagate", "raise"] = "skip",
    group: ProcessGroup | None = None,
) -> Reduced:
    """Scales the gradients down to a joint norm of ``max_norm``, and gives the norm they had.

    With a bad gradient the norm is NaN, nothing is changed, and the health names it; pass a module
    or named parameters to see names. The norm of DTensors is that of the whole. Give ``group``
    only where each of its ranks holds other parameters, or other parts of them.
    """
    pairs = distinct(named(_CLIP, "parameters", parameters))
    dtensors = [parameter for _, parameter in pairs if _shards.is_dtensor(parameter)]
    shares_plain_tensors = group is None and bool(dtensors)
    if shares_plain_tensors:
        group = _shards.group_of(_CLIP, dtensors)

    def is_copy(name: str, gradient: Tensor) -> bool:
        if _shards.is_dtensor(gradient):
            return _shards.is_copy(_CLIP, f"{name}.grad", gradient)
        return shares_plain_tensors and group is not None and group.rank() > 0

    copies = [
        k for k, (name, p) in enumerate(pairs) if p.grad is not None and is_copy(name, p.grad)
    ]
    return reduced(
        call(
            ops.clip_grad_norm_.default,
            [_gradient_of(parameter) for _, parameter in pairs] or [torch.empty(0)],
            max_norm,
            names=[f"{name}.grad" for name, _ in pairs] or None,
            on_nonfinite=on_nonfinite,
            group=_shards.group_name(_CLIP, group),
            copies=copies or None,
        )
    )
