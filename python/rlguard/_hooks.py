"""Brings gradients to a Sentinel while the backward pass runs."""

# DistributedDataParallel compares a hook's annotations with the classes themselves, so they cannot
# be strings here.
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import GradBucket  # type: ignore[attr-defined]
from torch.futures import Future
from torch.utils._pytree import tree_leaves

Observe = Callable[[list[tuple[str, Tensor]]], None]
CommunicationHook = Callable[[Any, GradBucket], Future[Tensor]]

outside_graphs: Callable[..., Any] = torch.compiler.disable


def _is_tracked(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled()


def _watch(observe: Observe, name: str, tensors: Iterable[Tensor]) -> None:
    def hook(site: str, gradient: Tensor | None) -> None:
        if gradient is not None:
            observe([(site, gradient)])

    for k, tensor in enumerate(tensors):
        site = name if k == 0 else f"{name}{k}"
        tensor.register_hook(partial(hook, site))  # type: ignore[no-untyped-call]


def _watch_inputs(
    observe: Observe, name: str, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    # A view of its own receives this layer's part of the gradient, and no other reader's.
    views = {id(x): x.view_as(x) for x in (*args, *kwargs.values()) if _is_tracked(x)}
    _watch(observe, f"{name}grad_input", views.values())
    return tuple(views.get(id(x), x) for x in args), {
        k: views.get(id(x), x) for k, x in kwargs.items()
    }


def _watch_outputs(observe: Observe, name: str, _: nn.Module, __: Any, output: Any) -> None:
    # A hook on a parameter would outlive this step.
    made = [x for x in tree_leaves(output) if _is_tracked(x) and not x.is_leaf]
    _watch(observe, f"{name}grad_output", made)


def _do_nothing(*_: object) -> None:
    """Saved models name this function, so it must keep its name and place."""


class Hook(partial[Any]):
    """A copy of a watched model, or one that was saved, is not watched."""

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (_do_nothing,)


class Watch:
    """The hooks of :meth:`Sentinel.watch`. ``remove()``, or the end of a ``with``, ends them."""

    def __init__(self, observe: Observe, layers: Iterable[tuple[str, nn.Module]]) -> None:
        self._handles = []
        for name, layer in layers:
            prefix = f"{name}." if name else ""
            before = Hook(outside_graphs(_watch_inputs), observe, prefix)
            after = Hook(outside_graphs(_watch_outputs), observe, prefix)
            self._handles.append(layer.register_forward_pre_hook(before, with_kwargs=True))
            self._handles.append(layer.register_forward_hook(after))

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def __enter__(self) -> "Watch":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def before_reduction(
    observe: Observe, names: dict[int, str], then: CommunicationHook
) -> CommunicationHook:
    """``names`` is by the parameters' ids."""

    def check_bucket(state: Any, bucket: GradBucket) -> Future[Tensor]:
        gradients = [bucket.buffer()] if bucket.buffer().is_sparse else bucket.gradients()
        pairs = zip(map(id, bucket.parameters()), gradients, strict=True)
        observe([(names[key], gradient) for key, gradient in pairs if key in names])
        return then(state, bucket)

    return check_bucket
