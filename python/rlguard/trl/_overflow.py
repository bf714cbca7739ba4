"""Keeps a response that overflows inside the model from spoiling the others' gradient."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from rlguard._explain import tensors_in

Result = TypeVar("Result")


def with_overflowed_rows(
    model: Any, run: Callable[[], Result], tokens: Tensor
) -> tuple[Result, Tensor]:
    """Also gives the rows of ``tokens`` whose last hidden states were not all finite."""
    seen: list[Tensor] = []

    def look(_: nn.Module, __: Any, output: Any) -> None:
        seen.append(tensors_in(output)[0].detach().sum(-1, dtype=torch.float32).isfinite().all(1))

    causal = model.get_base_model() if hasattr(model, "get_base_model") else model
    with causal.base_model.register_forward_hook(look):
        result = run()
    good = torch.cat(seen) if seen else torch.ones(len(tokens), dtype=torch.bool)
    return result, ~good.to(tokens.device)


def with_stand_ins(
    inputs: dict[str, Any], names: tuple[str, ...], overflowed: Tensor, filler: int
) -> dict[str, Any]:
    """Each such row gets the tokens of a good one; ``names`` begins with the completion's.

    If there is none, or rows come with images, only the completion becomes ``filler``.
    """
    if overflowed.all() or "pixel_values" in inputs:
        tokens = inputs[names[0]]
        generated = inputs["completion_mask"].bool() & overflowed[:, None]
        return inputs | {names[0]: tokens.masked_fill(generated, filler)}
    rows = torch.arange(len(overflowed), device=overflowed.device)
    rows = rows.where(~overflowed, overflowed.int().argmin())
    return inputs | {name: inputs[name][rows] for name in names if name in inputs}
