"""One fused read of many tensors, and the gradient clipping that stands on it."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from types import GeneratorType
from typing import TYPE_CHECKING, Literal

import torch
from torch import Tensor

from rlguard import _shards
from rlguard._generated import Reduced
from rlguard._health import Health
from rlguard._library import call, ops
from rlguard._parameters import Parameters, distinct, named

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_CLIP = "clip_grad_norm_"


@dataclass(frozen=True, eq=False)
class TensorScan:
    """One value for each tensor, but for the last two fields. Sizes are of the finite elements."""

    peak: Tensor  # The largest magnitude...
    peak_index: Tensor  # ... its first row-major index...
    runner_up: Tensor  # ... and the largest among the other elements.
    norm: Tensor
    nonzero: Tensor
    nan: Tensor
    pos_inf: Tensor
    neg_inf: Tensor
    total_norm: Tensor
    health: Health


def scan_tensors(
    tensors: Parameters, *, on_nonfinite: Literal["guard", "skip", "raise"] = "guard"
) -> TensorScan:
    """The peak, norm and nonfinite counts of each tensor, from one read. Dtypes may be mixed.

    Names, from a mapping or from pairs, appear in the health. A DTensor gives its local part.
    """
    pairs = named("scan_tensors", "tensors", tensors)
    sizes, counts, total_norm, health = call(
        ops.scan_tensors.default,
        [_shards.local(tensor) for _, tensor in pairs],
        [name for name, _ in pairs],
        on_nonfinite,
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


def _gradients_of(pairs: list[tuple[str, Tensor]]) -> tuple[list[str], list[Tensor]]:
    """Dense and local. A missing or repeated one is empty, so every rank has the same list."""
    names, gradients, seen = [], [], set()
    for owner, parameter in pairs:
        gradient, name = parameter.grad, f"{owner}.grad"
        if gradient is None or id(gradient) in seen:
            gradient = torch.empty(0, device=parameter.device)
        elif gradient.is_sparse:
            parameter.grad = gradient.coalesce()
            gradient, name = parameter.grad._values(), f"{name}.values"
        seen.add(id(parameter.grad))
        names.append(name)
        gradients.append(_shards.local(gradient))
    return names, gradients


def clip_grad_norm_(
    parameters: Parameters,
    max_norm: float,
    *,
    on_nonfinite: Literal["guard", "skip", "propagate", "raise"] = "guard",
    group: ProcessGroup | None = None,
) -> Reduced:
    """Scales the gradients down to a joint norm of ``max_norm``, and gives the norm they had.

    With a bad gradient the norm is NaN, the health names it, and all gradients become 0 unless the
    policy is ``"propagate"`` or ``"raise"``. Pass a module or named parameters to see names. The
    norm of DTensors is that of the whole. Give ``group`` only where each of its ranks holds other
    parameters, or other parts of them.
    """
    pairs = distinct(named(_CLIP, "parameters", parameters))
    if not pairs and isinstance(parameters, GeneratorType):
        warnings.warn(f"{_CLIP}: parameters is a generator with nothing left", stacklevel=2)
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
    names, gradients = _gradients_of(pairs)
    value, health = call(
        ops.clip_grad_norm_.default,
        gradients or [torch.empty(0)],
        max_norm,
        names or None,
        on_nonfinite,
        _shards.group_name(_CLIP, group),
        copies or None,
    )
    return Reduced(value, Health(health))
