"""Batches with the faults that RL training meets, each beside the batch that it amounts to."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

GROUP_SIZE, VOCABULARY, EPISODE = 8, 96, 12


@dataclass(frozen=True)
class Batch:
    """`new`, `old` and `other` serve as log-probs, values or rewards, as an operation needs."""

    new: Tensor
    old: Tensor
    other: Tensor
    advantages: Tensor
    scores: Tensor
    logits: Tensor
    bans: Tensor  # Added to the logits.
    mask: Tensor
    temperature: float = 1.0
    terminates: bool = True  # Otherwise each episode ends at a time limit.

    @classmethod
    def draw(cls, length: int = 48, dtype: torch.dtype = torch.float32) -> "Batch":
        torch.manual_seed(0)
        rows = 2 * GROUP_SIZE
        old = -0.5 - 4 * torch.rand(rows, length)
        # On a grid, so that no ratio is within rounding of a clip bound.
        new = old + (torch.randn(rows, length) * 4).round() / 32
        logits = 3 * torch.randn(rows, min(length, 48), VOCABULARY)
        floats = (
            new,
            old,
            10 + torch.randn(rows, length),
            torch.randn(rows, 1),
            torch.rand(rows),
            logits,
            torch.zeros(VOCABULARY),
        )
        mask = torch.arange(length) < torch.linspace(length / 2, length, rows)[:, None]
        return cls(*(x.to(dtype) for x in floats), mask.long())

    def exact(self) -> "Batch":
        tensors = {
            k: x for k, x in vars(self).items() if isinstance(x, Tensor) and x.is_floating_point()
        }
        return replace(self, **{name: x.double() for name, x in tensors.items()})

    def filled(self, where: Tensor, value: float) -> "Batch":
        per_token = {
            name: getattr(self, name).masked_fill(where, value) for name in ("new", "old", "other")
        }
        return replace(self, **per_token, logits=self.logits.masked_fill(where[..., None], value))


# The second is None if the first has no answer, so that a NaN or a refusal is right.
Pair = tuple[Batch, Batch | None]


@dataclass(frozen=True)
class Hazard:
    name: str
    kind: str
    applies_to: tuple[str, ...]  # What a contest reads.
    make: Callable[[], Pair]
    may_refuse: bool = False


def _alone(batch: Batch) -> Pair:
    return batch, batch


def _padding(value: float) -> Pair:
    batch = Batch.draw()
    return batch.filled(batch.mask == 0, value), batch


def _kept(value: float) -> Pair:
    """It should amount to the batch without that token, or that reward."""
    batch = Batch.draw()
    where = torch.zeros_like(batch.mask, dtype=torch.bool)
    where[3, 5] = True
    scores = batch.scores.index_fill(0, torch.tensor(3), value)
    return replace(batch.filled(where, value), scores=scores), replace(
        batch, mask=batch.mask * ~where, scores=scores
    )


def _all_bad() -> Pair:
    batch = Batch.draw()
    return replace(batch, new=batch.new * math.nan), None


def _mask_as(keeps: float, drops: float) -> Pair:
    batch = Batch.draw()
    return replace(batch, mask=torch.where(batch.mask.bool(), keeps, drops)), batch


def _stand_in() -> Pair:
    batch, meant = Batch.draw(), Batch.draw()
    batch.old[3, 5], meant.mask[3, 5] = -9999, 0
    return batch, meant


def _bad_episode() -> Pair:
    """In the step that ends it."""
    batch, meant = Batch.draw(), Batch.draw()
    batch.other[3, 2 * EPISODE - 1], meant.mask[3, EPISODE : 2 * EPISODE] = math.nan, 0
    return batch, meant


def _bad_gradient() -> Pair:
    batch = Batch.draw()
    batch.other[3, 5] = math.nan
    return batch, replace(batch, other=torch.zeros_like(batch.other))


def _emptied(rows: slice) -> Pair:
    batch = Batch.draw()
    batch.mask[rows] = 0
    return _alone(batch)


def _scores(scores: Tensor) -> Pair:
    return _alone(replace(Batch.draw(), scores=scores))


def _huge_log_ratio(dtype: torch.dtype, gap: float) -> Pair:
    """Where the advantage is positive, so that the true loss is small."""
    batch = Batch.draw(dtype=dtype)
    batch.advantages[3] = 1
    batch.old[3, 5] = batch.new[3, 5] - gap
    return _alone(batch)


def _tiny_log_ratios() -> Pair:
    batch = Batch.draw()
    return _alone(
        replace(batch, old=batch.old / 64, new=batch.old / 64 + 1e-5 * torch.randn_like(batch.old))
    )


def _banned() -> Pair:
    batch = Batch.draw()
    banned = torch.arange(VOCABULARY) >= 60
    return replace(batch, bans=batch.bans.masked_fill(banned, -math.inf)), replace(
        batch, bans=banned * -1e4
    )


def _temperature(value: float, dtype: torch.dtype = torch.float32) -> Pair:
    """The two best tokens tie, so that the answer is not trivial."""
    batch = Batch.draw(dtype=dtype)
    batch.logits[..., :2] = 20
    return _alone(replace(batch, temperature=value))


_LOGITS = ("logits", "untempered logits")
_MASKED = ("tokens", *_LOGITS)
HAZARDS = [
    Hazard(
        "none",
        "clean",
        (*_MASKED, "scores", "episodes", "gradients", "reference"),
        lambda: _alone(Batch.draw()),
    ),
    Hazard("NaN padding", "bad padding", _MASKED, lambda: _padding(math.nan)),
    Hazard("-inf padding", "bad padding", _MASKED, lambda: _padding(-math.inf)),
    Hazard("-3e38 padding", "bad padding", _MASKED, lambda: _padding(-3e38)),
    Hazard("a kept NaN", "bad kept values", (*_MASKED, "scores"), lambda: _kept(math.nan)),
    Hazard("a kept -inf", "bad kept values", (*_MASKED, "scores"), lambda: _kept(-math.inf)),
    Hazard("-9999 for -inf", "bad kept values", ("behavior",), _stand_in),
    Hazard("a NaN gradient", "bad kept values", ("gradients",), _bad_gradient),
    Hazard("every log-prob NaN", "a dead policy", ("losses",), _all_bad, may_refuse=True),
    Hazard(
        "an additive mask",
        "wrong masks",
        _MASKED,
        lambda: _mask_as(0.0, -math.inf),
        may_refuse=True,
    ),
    Hazard("labels with -100", "wrong masks", _MASKED, lambda: _mask_as(7, -100), may_refuse=True),
    Hazard("a NaN in one episode", "episodes", ("episodes",), _bad_episode),
    Hazard(
        "time limits without next values",
        "episodes",
        ("episodes",),
        lambda: (replace(Batch.draw(), terminates=False), None),
        may_refuse=True,
    ),
    Hazard("an empty row", "empty rows", _MASKED, lambda: _emptied(slice(3, 4))),
    Hazard("nothing kept", "empty rows", _MASKED, lambda: _emptied(slice(None))),
    Hazard("equal rewards", "equal rewards", ("scores",), lambda: _scores(torch.full((16,), 10.1))),
    Hazard(
        "close rewards", "equal rewards", ("scores",), lambda: _scores(100 + torch.arange(16) / 997)
    ),
    Hazard(
        "long float16 rows",
        "half precision",
        ("tokens",),
        lambda: _alone(Batch.draw(2048, torch.float16)),
    ),
    Hazard(
        "long bfloat16 rows",
        "half precision",
        ("tokens",),
        lambda: _alone(Batch.draw(2048, torch.bfloat16)),
    ),
    Hazard(
        "a log-ratio of 100", "log-ratios", ("ratios",), lambda: _huge_log_ratio(torch.float32, 100)
    ),
    Hazard("12 in float16", "log-ratios", ("ratios",), lambda: _huge_log_ratio(torch.float16, 12)),
    Hazard("log-ratios of 1e-5", "log-ratios", ("ratios",), _tiny_log_ratios),
    Hazard("banned tokens", "banned tokens", _LOGITS, _banned),
    Hazard("T = 1e-6", "temperatures", ("logits",), lambda: _temperature(1e-6)),
    Hazard("T = 1e4", "temperatures", ("logits",), lambda: _temperature(1e4)),
    Hazard(
        "T = 1e-4 in float16",
        "temperatures",
        ("logits",),
        lambda: _temperature(1e-4, torch.float16),
    ),
]
