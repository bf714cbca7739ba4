"""How near each layer's activations and gradients come to the limits of float16."""

from __future__ import annotations

import math
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from os import PathLike
from typing import Any

import torch
from torch import Tensor, nn

import rlguard
from rlguard._explain import Replay, Step, hookable_modules, tensors_in
from rlguard._parameters import unwrapped

_HALF = torch.finfo(torch.float16)
# Sizes up to the second round to 0 in float16, and those below the third lose digits.
_EDGES = (2.0**-149, 2.0**-25 * (1 + 2.0**-23), _HALF.smallest_normal)
_KINDS = ("activations", "gradients", "weight_gradients")
_SHOWN = 20


@dataclass(frozen=True)
class Magnitudes:
    """The sizes of some values.

    peak: The largest; infinite if any is not finite.
    subnormal: The share of the nonzero values that float16 holds with fewer digits, or not at all.
    flushed: The share of them that it rounds to 0.
    """

    peak: float
    subnormal: float
    flushed: float

    @property
    def room(self) -> float:
        """The factor by which the values can grow before float16 overflows."""
        return _HALF.max / self.peak if self.peak > 0 else math.inf


@dataclass(frozen=True)
class LayerHeadroom:
    """A module's outputs, their gradients, and those of its own parameters; None if it has none."""

    activations: Magnitudes | None
    gradients: Magnitudes | None
    weight_gradients: Magnitudes | None

    def _parts(self) -> list[Magnitudes | None]:
        return [getattr(self, kind) for kind in _KINDS]


@dataclass(frozen=True)
class Headroom:
    """``layers`` has each module by name, in the order in which they finish."""

    layers: dict[str, LayerHeadroom]

    def table(self, limit: int | None = None) -> str:
        """All layers in their order, or the ``limit`` that are nearest to either end."""
        names = list(self.layers)
        if limit is not None and limit < len(names):
            parts = {name: [x for x in self.layers[name]._parts() if x] for name in names}
            highest = sorted(names, key=lambda name: min(x.room for x in parts[name]))
            lowest = sorted(names, key=lambda name: -max(x.flushed for x in parts[name]))
            in_turn = dict.fromkeys(x for pair in zip(highest, lowest, strict=True) for x in pair)
            chosen = set(list(in_turn)[:limit])
            names = [name for name in names if name in chosen]
        width = max(map(len, ["(model)", *names]))
        lines = [
            " " * width + "".join(f"{kind.replace('_', ' '):>31}" for kind in _KINDS),
            "layer".ljust(width) + f"{'peak':>12}{'room':>10}{'flushed':>9}" * len(_KINDS),
        ]
        for name in names:
            cells = (
                f"{x.peak:>12.3g}{x.room:>9.3g}x{x.flushed:>9.1%}" if x else " " * 31
                for x in self.layers[name]._parts()
            )
            lines.append(((name or "(model)").ljust(width) + "".join(cells)).rstrip())
        if len(names) < len(self.layers):
            lines.append(f"The {len(names)} of {len(self.layers)} layers nearest to a limit.")
        return "\n".join(lines)

    def __str__(self) -> str:
        return self.table(_SHOWN)

    def plot(self, path: str | PathLike[str]) -> None:
        """Draws each layer's peaks and flushed shares. It needs matplotlib."""
        from matplotlib.figure import Figure

        figure = Figure(figsize=(9, 6.5), layout="constrained")
        top, bottom = figure.subplots(2, sharex=True, height_ratios=(2, 1))
        for kind in _KINDS:
            parts = [getattr(layer, kind) for layer in self.layers.values()]
            places = [k for k, x in enumerate(parts) if x and x.peak > 0]
            peaks = [min(parts[k].peak, 1e38) for k in places]
            top.plot(places, peaks, ".", label=kind.replace("_", " "))
            bottom.plot(places, [100 * parts[k].flushed for k in places], ".")
        top.axhline(_HALF.max, color="black", label="float16's largest")
        top.axhline(_HALF.smallest_normal, color="black", ls=":", label="its smallest normal")
        top.set(yscale="log", ylabel="Largest size")
        bottom.set(ylabel="Rounded to 0 (%)")
        names, stride = list(self.layers), math.ceil(len(self.layers) / 24) or 1
        bottom.set_xticks(range(0, len(names), stride), names[::stride], rotation=60, ha="right")
        bottom.tick_params(axis="x", labelsize=7)
        figure.legend(loc="outside upper center", ncols=5, frameon=False, fontsize=9)
        figure.savefig(path, dpi=110)


class _Tally:
    def __init__(self) -> None:
        self._peak, self._counts = 0.0, torch.zeros(len(_EDGES) + 1, dtype=torch.int64)

    def add(self, x: Tensor | None, may_mask: bool) -> None:
        if x is None or x.numel() == 0:
            return
        x = (x._values() if x.is_sparse else x).detach()
        sizes = (x.masked_fill(x <= torch.finfo(x.dtype).min, 0) if may_mask else x).abs()
        edges = torch.tensor(_EDGES, dtype=torch.float64)
        self._counts += rlguard.masked_histogram(sizes, edges, on_nonfinite="skip").value.cpu()
        peak = sizes.max().item()
        self._peak = max(self._peak, math.inf if math.isnan(peak) else peak)

    def result(self) -> Magnitudes:
        _, flushed, subnormal, normal = self._counts.tolist()
        nonzero = max(flushed + subnormal + normal, 1)
        return Magnitudes(self._peak, (flushed + subnormal) / nonzero, flushed / nonzero)


def headroom(step: Step, model: nn.Module) -> Headroom:
    """Runs ``step`` and its backward pass once, as :func:`explain` does, and changes nothing.

    Run it in float32 or bfloat16 to learn what float16 would do. With a loss scale, have ``step``
    return the scaled loss.
    """
    replay = Replay("headroom", step, model)
    tallies: dict[str, dict[str, _Tally]] = defaultdict(lambda: defaultdict(_Tally))

    def note(name: str, kind: str, x: Tensor | None, may_mask: bool = False) -> None:
        tallies[name][kind].add(x, may_mask)

    def watch(name: str, module: nn.Module, _: Any, output: Any) -> None:
        for x in filter(torch.is_floating_point, tensors_in(output)):
            note(name, "activations", x, may_mask=not module._parameters)
            if x.requires_grad:
                hook = partial(note, name, "gradients")
                hooks.enter_context(x.register_hook(hook))  # type: ignore[no-untyped-call]

    with ExitStack() as hooks:
        for name, module in hookable_modules(model):
            hooks.enter_context(module.register_forward_hook(partial(watch, name)))
        for name, weight in unwrapped(model).named_parameters():
            if weight.requires_grad and weight.is_floating_point():
                hook = partial(note, name.rpartition(".")[0], "weight_gradients")
                hooks.enter_context(weight.register_hook(hook))  # type: ignore[no-untyped-call]
        replay.core.begin_run()
        replay.run()
    return Headroom(
        {
            name: LayerHeadroom(*(own[kind].result() if kind in own else None for kind in _KINDS))
            for name, own in tallies.items()
            if own
        }
    )
