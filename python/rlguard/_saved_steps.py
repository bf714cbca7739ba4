"""Keeps what is needed to run a model's last calls again, and saves a bad one with its report."""

from __future__ import annotations

import tempfile
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import count
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from rlguard import _shards
from rlguard._explain import Explanation, check_model, explain, tensors_in
from rlguard._faults import warn
from rlguard._hooks import Hook, outside_graphs
from rlguard._library import ops
from rlguard._parameters import unwrapped

_VERSION = 1
_PATTERN = "rlguard-explain-step*.pt"
_MOST_CALLS = 256  # Of one step. It bounds the memory of a loop that never steps.
_OUTSIDE = Explanation(
    "backward",
    cause="the model's outputs were finite, but the gradient that the loss sent back was not",
    cure="the fault is in the loss or its data: call rlguard.explain with a step that includes it",
)
_ELSEWHERE = Explanation(
    "clean",
    cause="the model's calls on this rank were finite, and repeated. That leaves another rank, a "
    "finite spike in the data or the loss, a loss term on the weights, or a passing hardware fault",
)


def _random_state(device: torch.device) -> dict[str, Tensor]:
    own = {} if device.type == "cpu" else {str(device): _generators(device).get_rng_state(device)}
    return {"cpu": torch.get_rng_state(), **own}


def _generators(device: torch.device) -> Any:
    return torch.get_device_module(device)


def _plain(value: Any) -> Any:
    """What ``torch.load(weights_only=True)`` reads; any other object becomes its text."""
    if isinstance(value, Tensor):
        return value.detach().cpu()
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value if type(value) in (bool, int, float, str, type(None)) else repr(value)


def _tracked(output: Any) -> list[Tensor]:
    return [x for x in tensors_in(output) if x.requires_grad]


def _is_used(output: Tensor, gradient: Tensor) -> Tensor:
    """A bad gradient says nothing of whether the loss used a banned logit."""
    return (gradient != 0) & (gradient.isfinite() | ~output.isneginf())


@dataclass
class _Call:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    device: torch.device
    random_state: dict[str, Tensor]
    autocast: torch.dtype | None
    gradients: dict[int, Tensor] = field(default_factory=dict)  # By the place of the output.

    def keep_gradient(self, place: int, gradient: Tensor | None) -> None:
        if gradient is not None:
            self.gradients[place] = gradient.detach().clone()

    def loss(self, model: nn.Module) -> Tensor:
        """One with the same gradient in the outputs as the real loss had."""
        with torch.autocast(self.device.type, self.autocast, self.autocast is not None):
            outputs = _tracked(model(*self.args, **self.kwargs))
        given = self.gradients or dict(enumerate(map(torch.ones_like, outputs)))
        terms = [
            (outputs[k].where(_is_used(outputs[k], g), 0).double() * g.nan_to_num(1, 1, 1)).sum()
            for k, g in given.items()
        ]
        return torch.stack(terms).sum()

    def explain(self, model: nn.Module) -> Explanation:
        others = [] if self.device.type == "cpu" else [self.device]
        with torch.random.fork_rng(others, device_type=self.device.type if others else "cuda"):
            torch.set_rng_state(self.random_state["cpu"])
            for device in others:
                _generators(device).set_rng_state(self.random_state[str(device)], device)
            report = explain(partial(self.loss, model), model)
        if report.kind != "clean":
            return report
        return _ELSEWHERE if all(g.isfinite().all() for g in self.gradients.values()) else _OUTSIDE


class StepRecorder:
    """Records until the first fault has been saved."""

    def __init__(self, caller: str, model: nn.Module, folder: str | PathLike[str]) -> None:
        check_model(f"{caller} with save_to", model)
        self._model, self._folder = unwrapped(model), Path(folder)
        self._folder.mkdir(parents=True, exist_ok=True)
        self._calls: deque[_Call] = deque(maxlen=_MOST_CALLS)
        self._hooks, self._is_on = ExitStack(), True
        before, after = (Hook(outside_graphs(hook)) for hook in (self._before, self._after))
        self._hooks.enter_context(self._model.register_forward_pre_hook(before, with_kwargs=True))
        self._hooks.enter_context(self._model.register_forward_hook(after))

    @staticmethod
    def _records() -> bool:
        return torch.is_grad_enabled() and not ops._is_replaying.default()

    def _before(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        if not self._records():
            return
        device = next(model.parameters()).device
        casts = torch.is_autocast_enabled(device.type)
        args, kwargs = tree_map_only(Tensor, lambda x: x.detach().clone(), (args, kwargs))
        dtype = torch.get_autocast_dtype(device.type) if casts else None
        self._calls.append(_Call(args, kwargs, device, _random_state(device), dtype))

    def _after(self, _: nn.Module, __: Any, output: Any) -> None:
        for place, x in enumerate(_tracked(output) if self._calls and self._records() else ()):
            if not x.is_leaf:
                x.register_hook(partial(self._calls[-1].keep_gradient, place))  # type: ignore[no-untyped-call]

    def forget(self) -> None:
        self._calls.clear()

    def remove(self) -> None:
        self._is_on = False
        self._hooks.close()
        self.forget()

    def save(self, step: int, *, last_call: bool = False) -> None:
        """Explains the recorded calls up to the first bad one. A failure only gives a warning."""
        if not self._is_on:
            return
        calls = [call for call in self._calls if call.gradients]
        calls = list(self._calls)[-1:] if last_call else calls
        self.remove()
        if not calls:
            warn(f"rlguard: step {step} was not saved, since it made no call of `model(...)`")
            return
        try:
            for call in calls:
                if (report := call.explain(self._model)).kind != "clean":
                    break
            path = self._write(step, report, calls if report.kind == "clean" else [call])
        except Exception as error:  # The run matters more than its evidence.
            warn(f"rlguard: step {step} could not be explained and saved: {error!r}")
        else:
            warn(f"rlguard: step {step} was run again, and is saved in {path}\n{report}")

    def _write(self, step: int, report: Explanation, calls: list[_Call]) -> Path:
        rank = 0 if _shards.world() is None else torch.distributed.get_rank()
        kept = ("args", "kwargs", "random_state", "autocast", "gradients")
        saved = {"version": _VERSION, "step": step, "rank": rank, "report": asdict(report)}
        saved["calls"] = [{name: _plain(getattr(call, name)) for name in kept} for call in calls]
        stem = f"rlguard-explain-step{step}-rank{rank}"
        paths = (self._folder / f"{stem}{f'-{k}' if k > 1 else ''}.pt" for k in count(1))
        with tempfile.TemporaryDirectory(dir=self._folder) as scratch:
            torch.save(saved, partial_file := Path(scratch, "partial"))
            return partial_file.rename(next(path for path in paths if not path.exists()))


def describe(place: Path) -> Iterator[str]:
    """The text of a saved step, or of each in a folder."""
    files = sorted(place.glob(_PATTERN)) if place.is_dir() else [place]
    if not files or not place.exists():
        raise ValueError(f"{place} holds no saved step; pass the `save_to` folder of a guard")
    for file in files:
        try:
            saved = torch.load(file, weights_only=True, mmap=True)
            if saved["version"] != _VERSION:
                raise ValueError(f"its format is version {saved['version']}, not {_VERSION}")
            given = tree_leaves([[call["args"], call["kwargs"]] for call in saved["calls"]])
            shapes = ", ".join(str(list(x.shape)) for x in given if isinstance(x, Tensor))
            head = f"{file}: step {saved['step']} on rank {saved['rank']}, with inputs {shapes}"
            yield f"{head}\n{Explanation(**saved['report'])}"
        except Exception as error:
            raise ValueError(f"{file} is not a saved step that can be read: {error}") from error
