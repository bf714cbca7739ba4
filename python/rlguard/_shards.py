"""Process groups by name, and this rank's part of a DTensor."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from torch import Tensor, nn

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def group_name(operation: str, group: ProcessGroup | None) -> str | None:
    """What an operator's ``group`` argument takes."""
    if group is None:
        return None
    if not isinstance(group, dist.ProcessGroup):
        came = type(group).__name__
        raise TypeError(f"{operation}: group must be a ProcessGroup of this rank, but got {came}")
    return group.group_name


def world() -> ProcessGroup | None:
    """The default group, if there is one."""
    return dist.group.WORLD if dist.is_initialized() else None


def is_dtensor(tensor: Tensor) -> bool:
    # The module is slow to import, and there is no DTensor until someone has.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> Tensor:
    """Shares its memory."""
    part: Tensor = tensor.detach().to_local() if is_dtensor(tensor) else tensor
    return part


def is_copy(operation: str, name: str, tensor: Any) -> bool:
    """Whether an earlier rank holds the same part of a DTensor."""
    if any(placement.is_partial() for placement in tensor.placements):
        raise ValueError(
            f"{operation}: {name} must be sharded or replicated, but got a partial sum"
        )
    places = zip(tensor.placements, tensor.device_mesh.get_coordinate() or (), strict=False)
    return any(placement.is_replicate() and index > 0 for placement, index in places)


def group_of(operation: str, dtensors: list[Any]) -> ProcessGroup | None:
    """The ranks that hold the parts of these DTensors."""
    meshes = {tensor.device_mesh for tensor in dtensors}
    if all(mesh.size() == dist.get_world_size() for mesh in meshes):
        return world()
    if len(meshes) == 1 and (mesh := meshes.pop()).ndim == 1:
        group: ProcessGroup = mesh.get_group()
        return group
    raise ValueError(
        f"{operation}: group must name the ranks that share the gradients, "
        "since their meshes are neither the whole world nor one line of it"
    )


def fsdp_modules(model: nn.Module, kind: str) -> list[nn.Module]:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return [m for m in model.modules() if fsdp is not None and isinstance(m, getattr(fsdp, kind))]
