"""Shows each parameter's gradient as the backward pass makes it, before any clip or reduction."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from rlguard._hooks import outside_graphs

# Takes a name, the gradient, and whether those of earlier passes have been thrown away.
Observe = Callable[[str, Tensor, bool], None]


def _fsdp_modules(model: nn.Module, kind: str) -> list[nn.Module]:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return [m for m in model.modules() if fsdp is not None and isinstance(m, getattr(fsdp, kind))]


class BackwardHooks:
    """They are on autograd's nodes, so no copy of the model has them, and a user's hooks run first.

    ``observer`` is a weak reference.
    """

    def __init__(self, observer: Callable[[], Observe | None]) -> None:
        self._observer = observer
        self._followed: list[Any] = []
        self._handles: list[Any] = []
        self._nodes: dict[int, Any] = {}  # By parameter. A node lives only while someone holds it.

    def follow(self, model: nn.Module, parameters: list[tuple[str, Tensor]]) -> None:
        """A parameter gets a new node when it is moved or converted."""
        now = [(id(p), p.requires_grad, p.dtype, p.device) for _, p in parameters]
        if now == self._followed:
            return
        self.remove()
        self._followed = now
        # The first FSDP changes its parameters' shapes, which a node that is held would not follow.
        if _fsdp_modules(model, "FullyShardedDataParallel"):
            return
        names = {id(p): name for name, p in parameters}
        for module in _fsdp_modules(model, "FSDPModule"):
            shards = {
                place: (names[id(p)], p) for place, p in module.named_parameters() if id(p) in names
            }
            self._follow_unsharded(module, shards)
        for name, parameter in parameters:
            self._hook(name, parameter, parameter)

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._followed, self._handles, self._nodes = [], [], {}

    def _follow_unsharded(
        self, module: nn.Module, shards: Mapping[str, tuple[str, Tensor]]
    ) -> None:
        """FSDP2 gives gradients to whole parameters, which it makes for the first forward pass."""

        def hook_once(*_: object) -> None:
            handle.remove()
            for place, whole in module.named_parameters():
                if place in shards:
                    self._hook(shards[place][0], whole, shards[place][1])

        handle = module.register_forward_pre_hook(outside_graphs(hook_once))
        self._handles.append(handle)

    def _hook(self, name: str, leaf: Tensor, owner: Tensor) -> None:
        if leaf.requires_grad and id(leaf) not in self._nodes:
            node = self._nodes[id(leaf)] = get_gradient_edge(leaf).node
            show = partial(outside_graphs(_show), self._observer, name, leaf, owner)
            self._handles.append(node.register_prehook(show))


def _show(
    observer: Callable[[], Observe | None],
    name: str,
    leaf: Tensor,
    owner: Tensor,
    gradients: tuple[Tensor | None],
) -> None:
    if (observe := observer()) is not None and gradients[0] is not None:
        observe(name, gradients[0], leaf.grad is None and owner.grad is None)
