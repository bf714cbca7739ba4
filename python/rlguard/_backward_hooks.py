"""Shows each parameter's gradient as the backward pass makes it, before any clip or reduction."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.parameter import is_lazy

from rlguard._hooks import outside_graphs
from rlguard._shards import fsdp_modules

# Takes a name, the gradient, and whether those of earlier passes have been thrown away.
Observe = Callable[[str, Tensor, bool], None]
# By place in an FSDP module: the name in the model, and the sharded parameter.
Shards = Mapping[str, tuple[str, Tensor]]


class BackwardHooks:
    """A user's own hooks run before these. ``observer`` is a weak reference."""

    def __init__(self, observer: Callable[[], Observe | None]) -> None:
        self._observer = observer
        self._followed: list[tuple[int, bool]] = []
        self._handles: list[Any] = []
        # By leaf: the hook on its node, of which it has a new one for each graph.
        self._on_nodes: dict[int, Any] = {}

    def follow(self, model: nn.Module, parameters: list[tuple[str, Tensor]]) -> None:
        now = [(id(p), p.requires_grad) for _, p in parameters if not is_lazy(p)]
        if now == self._followed:
            return
        self.remove()
        self._followed = now
        # The first FSDP has gradients of other shapes in the backward pass than at the step.
        if fsdp_modules(model, "FullyShardedDataParallel"):
            return
        names = {id(p): name for name, p in parameters}
        for module in fsdp_modules(model, "FSDPModule"):
            shards = {
                place: (names[id(p)], p) for place, p in module.named_parameters() if id(p) in names
            }
            self._follow_unsharded(module, shards)
        for name, parameter in parameters:
            self._hook(name, parameter, parameter)

    def remove(self) -> None:
        for handle in filter(None, [*self._handles, *self._on_nodes.values()]):
            handle.remove()
        self._followed, self._handles, self._on_nodes = [], [], {}

    def _follow_unsharded(self, module: nn.Module, shards: Shards) -> None:
        """FSDP2 gives gradients to whole parameters, which it makes for the first forward pass."""

        def hook_once(*_: object) -> None:
            handle.remove()
            for place, whole in module.named_parameters():
                if place in shards:
                    self._hook(shards[place][0], whole, shards[place][1])

        handle = module.register_forward_pre_hook(outside_graphs(hook_once))
        self._handles.append(handle)

    def _hook(self, name: str, leaf: Tensor, owner: Tensor) -> None:
        if is_lazy(leaf) or not leaf.requires_grad or id(leaf) in self._on_nodes:
            return
        on_nodes = self._on_nodes
        show = partial(outside_graphs(_show), self._observer, name, leaf, owner)
        on_nodes[id(leaf)] = None

        # A tensor's hooks outlast a move or a resize, which its node does not. But they run in the
        # order of their making, and for `autograd.grad` too; the node's run after them all.
        def hook_node(_: Tensor) -> None:
            if earlier := on_nodes[id(leaf)]:
                earlier.remove()
            on_nodes[id(leaf)] = get_gradient_edge(leaf).node.register_prehook(show)

        self._handles.append(leaf.register_hook(outside_graphs(hook_node)))  # type: ignore[no-untyped-call]


def _show(
    observer: Callable[[], Observe | None],
    name: str,
    leaf: Tensor,
    owner: Tensor,
    gradients: tuple[Tensor | None],
) -> None:
    if (observe := observer()) is not None and gradients[0] is not None:
        observe(name, gradients[0], leaf.grad is None and owner.grad is None)
