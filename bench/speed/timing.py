"""Times several calls in turns, so that a drifting machine affects them alike."""

import random
import statistics
import time
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import TypeVar

import torch

SAMPLE_SECONDS = 0.02

Key = TypeVar("Key", bound=Hashable)
Call = Callable[[], object]


@dataclass(frozen=True)
class Timing:
    median: float  # Seconds per call.
    spread: float  # Half the interquartile range, as a share of the median.

    @classmethod
    def of(cls, samples: list[float]) -> "Timing":
        lower, median, upper = statistics.quantiles(samples, n=4, method="inclusive")
        return cls(median, (upper - lower) / 2 / median)


@dataclass(frozen=True)
class Timer:
    device: torch.device
    rounds: int

    def measure(self, calls: Mapping[Key, Call]) -> dict[Key, Timing]:
        repeats = {
            key: int(SAMPLE_SECONDS / self._sample(call, 1)) + 1 for key, call in calls.items()
        }
        samples: dict[Key, list[float]] = {key: [] for key in calls}
        order = random.Random(0)
        for _ in range(self.rounds):
            for key in order.sample(list(calls), len(calls)):
                samples[key].append(self._sample(calls[key], repeats[key]))
        return {key: Timing.of(samples[key]) for key in calls}

    def _sample(self, call: Call, repeats: int) -> float:
        call()  # Untimed, so that the caches hold this side's data and not the previous side's.
        start = self._now()
        for _ in range(repeats):
            call()
        return (self._now() - start) / repeats

    def _now(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return time.perf_counter()
