"""The ways in which callers name their parameters."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from torch import Tensor, nn

Parameters = (
    Tensor | nn.Module | Mapping[str, Tensor] | Iterable[Tensor] | Iterable[tuple[str, Tensor]]
)


def named(operation: str, argument: str, given: Parameters) -> list[tuple[str, Tensor]]:
    """A tensor that has no name is called by its place in ``argument``."""
    if isinstance(given, nn.Module):
        return list(given.named_parameters())
    if not isinstance(given, Iterable):
        came = type(given).__name__
        raise TypeError(f"{operation}: {argument} must be tensors or a module, but got {came}")
    items = (
        given.items()
        if isinstance(given, Mapping)
        else [given]
        if isinstance(given, Tensor)
        else given
    )
    pairs = []
    for k, item in enumerate(items):
        is_pair = isinstance(item, tuple) and len(item) == 2
        name, tensor = item if is_pair else (f"{argument}[{k}]", item)
        if not isinstance(tensor, Tensor):
            came = type(tensor).__name__
            raise TypeError(f"{operation}: {argument}[{k}] must be a tensor, but got {came}")
        pairs.append((str(name), tensor))
    return pairs


def distinct(pairs: list[tuple[str, Tensor]]) -> list[tuple[str, Tensor]]:
    """A tied parameter stands once, under its first name."""
    firsts: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in pairs:
        firsts.setdefault(id(tensor), (name, tensor))
    return list(firsts.values())


def unwrapped(model: nn.Module) -> nn.Module:
    """Without the wrappers of DDP and torch.compile, which would show in every name."""
    while "_orig_mod" in model._modules or isinstance(model, nn.parallel.DistributedDataParallel):
        model = model.get_submodule("_orig_mod" if "_orig_mod" in model._modules else "module")
    return model
