"""Faults of each kind that `rlguard.explain` knows, planted at a random place in a model."""

import random
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import count

import torch
from torch import Tensor, nn


@dataclass
class Stage:
    """A model and its batch. `undo` takes a fault out again."""

    model: nn.Module
    batch: dict[str, Tensor]
    first_module: str  # That reads batch["embeddings"].
    undo: ExitStack = field(default_factory=ExitStack)

    def pick(self, kinds: type | tuple[type, ...] = nn.Module) -> tuple[str, nn.Module]:
        """A module with a weight, other than the embedding, which the batch has been through."""
        return random.choice(
            [
                (name, module)
                for name, module in self.model.named_modules()
                if isinstance(module, kinds)
                and "weight" in module._parameters
                and not isinstance(module, nn.Embedding)
            ]
        )

    def write(self, tensor: Tensor, place: object, value: float | Tensor) -> None:
        self.undo.callback(tensor.data.copy_, tensor.detach().clone())
        tensor.data[place] = value

    def change_output(self, change: Callable[[Tensor], Tensor]) -> str:
        name, module = self.pick()
        self.undo.enter_context(module.register_forward_hook(lambda _, __, out: change(out)))
        return name


# Each plants its fault, and gives the kind and the module that a report should have.
Truth = tuple[str, str | None]


def _place(tensor: Tensor) -> tuple[int, ...]:
    return tuple(random.randrange(size) for size in tensor.shape)


def _bad() -> float:
    return random.choice([torch.nan, torch.inf])


def bad_weight(stage: Stage) -> Truth:
    name, module = stage.pick()
    stage.write(module.weight, _place(module.weight), _bad())
    return "weight", name


def bad_embedding(stage: Stage) -> Truth:
    stage.write(stage.batch["embeddings"], _place(stage.batch["embeddings"]), _bad())
    return "input", stage.first_module


def bad_advantage(stage: Stage) -> Truth:
    stage.write(stage.batch["advantages"], _place(stage.batch["advantages"]), _bad())
    return "input", None


def overflow(stage: Stage) -> Truth:
    """One row of a weight is finite, but as large as can be."""
    name, module = stage.pick(nn.Linear)
    inputs: list[Tensor] = []
    with module.register_forward_pre_hook(lambda _, args: inputs.append(args[0])), torch.no_grad():
        stage.model(inputs_embeds=stage.batch["embeddings"])
    signs = inputs[0][0, 0].sign()
    stage.write(module.weight, _place(module.weight)[0], signs * torch.finfo(signs.dtype).max)
    return "forward", name


def log_of_zero(stage: Stage) -> Truth:
    return "forward", stage.change_output(lambda x: x + (x - x.amin()).log() / 100)


def zero_over_zero(stage: Stage) -> Truth:
    return "forward", stage.change_output(lambda x: x * (x - x.amin()) / (x - x.amin()))


def masked_softmax_row(stage: Stage) -> Truth:
    def change(x: Tensor) -> Tensor:
        banned = torch.arange(x.shape[1])[:, None] == 2
        return x + x.masked_fill(banned, -torch.inf).softmax(-1)

    return "forward", stage.change_output(change)


def root_at_zero(stage: Stage) -> Truth:
    return "backward", stage.change_output(lambda x: x + (x - x.detach()).sqrt())


def log_behind_where(stage: Stage) -> Truth:
    return "backward", stage.change_output(lambda x: x + (x * (x > 0)).log().where(x > 1, 0) / 100)


def gradient_overflow(stage: Stage) -> Truth:
    def change(x: Tensor) -> Tensor:
        large = torch.finfo(x.dtype).max
        return x + (x - x.detach()) * large * large * large

    return "backward", stage.change_output(change)


def _flipper() -> Callable[[Tensor], Tensor]:
    """Flips the highest bit of one exponent, once, where the dispatcher cannot see it."""
    calls = count()

    def flip(x: Tensor) -> Tensor:
        x = x.clone(memory_format=torch.contiguous_format)
        if next(calls) == 0:
            bits = x.detach().view(torch.int16).numpy().reshape(-1)
            bits[random.choice(((bits & 0x4000) == 0).nonzero()[0])] ^= 0x4000
        return x

    return flip


def flipped_activation(stage: Stage) -> Truth:
    flip = _flipper()
    return "unrepeatable", stage.change_output(flip)


def flipped_gradient(stage: Stage) -> Truth:
    flip = _flipper()

    def change(x: Tensor) -> Tensor:
        if x.requires_grad:
            x.register_hook(flip)
        return x

    return "unrepeatable", stage.change_output(change)


FAULTS = [
    *(bad_weight, bad_embedding, bad_advantage),
    *(overflow, log_of_zero, zero_over_zero, masked_softmax_row),
    *(root_at_zero, log_behind_where, gradient_overflow),
    *(flipped_activation, flipped_gradient),
]
