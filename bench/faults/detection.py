"""Flips bits in the gradients of real training runs, and counts what each sentinel rule catches.

Each run is clean. It is recorded once, and replayed through the Sentinel's own history and rules.
At each step, elements drawn at random have each of their bits flipped in turn, and every flip is
judged alone against the clean history. Markdown goes to stdout and progress to stderr.
"""

import argparse
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from torch import Tensor

from bench.faults import runs
from bench.faults.runs import SAMPLES, Run, Trace
from bench.markdown_table import table

RULES = ("shape", "npu_peak", "npu_norm", "finite")
WARNING, FAULT = 1, 3
REACH = 4
WARMUP = 100  # Flips start after the longest warm-up. False alarms count from the first step.
FLIP_EVERY = 4
EXPONENT_BITS = 1 << torch.arange(23, 31, dtype=torch.int32)  # No other bit can double a value.


@dataclass(frozen=True)
class Study:
    run: Run
    steps: int
    tuning_seeds: Sequence[int]
    held_out_seeds: range


STUDIES = [
    Study(runs.small_policy, 2000, (*range(6), *range(100, 115)), range(115, 130)),
    Study(runs.language_model, 1000, (*range(3), *range(101, 105)), range(105, 109)),
    Study(runs.larger_model, 200, (), range(105, 106)),
    Study(runs.sac_critic, 5000, (*range(3), *range(100, 108)), range(108, 116)),
    Study(runs.ppo_cartpole, 5000, (*range(3), *range(100, 116)), range(116, 132)),
]


@dataclass(frozen=True)
class Faults:
    """Corruptions of one step that reach the given multiple of their tensor's peak."""

    sites: Tensor
    readings: Tensor
    nonfinite: Tensor

    @classmethod
    def of(cls, readings: Tensor, before: Tensor, after: Tensor) -> "Faults":
        """`before` and `after` are [tensors, corruptions, elements]."""
        peak, _, norm, nonzero, size = readings[:, None].unbind(2)
        sizes = after.abs().double()
        finite = sizes.nan_to_num(0, 0)
        first, second = (
            torch.cat([finite, peak.expand(sizes.shape[:2])[..., None]], 2).topk(2).values.unbind(2)
        )
        squares = norm**2 + (finite**2 - before.double() ** 2).sum(2)
        nonzero = nonzero + (before == 0).sum(2)
        changed = torch.stack([first, second, squares.sqrt(), nonzero, size.expand_as(first)], 2)
        nonfinite = ~sizes.isfinite().all(2)
        counts = (peak > 0) & (nonfinite | (first >= REACH * peak))
        return cls(counts.nonzero()[:, 0], changed[counts], nonfinite[counts])


def corruptions(readings: Tensor, samples: Tensor) -> dict[str, Faults]:
    """A flip hits one element. A burst flips the same bit of all the samples."""
    before = samples[:, None].expand(-1, len(EXPONENT_BITS), SAMPLES)
    after = (before.view(torch.int32) ^ EXPONENT_BITS[:, None]).view(torch.float32)
    singly = [values.flatten(1)[..., None] for values in (before, after)]
    return {"flip": Faults.of(readings, *singly), "burst": Faults.of(readings, before, after)}


def replay(trace: Trace, tallies: dict[str, Counter[str]]) -> None:
    sites = torch.arange(len(trace.sizes))
    histories = {rule: torch.classes.rlguard._Replay(rule, len(sites)) for rule in RULES[:-1]}
    for step, scanned in enumerate(trace.readings):
        readings = torch.cat([scanned, trace.sizes[:, None]], 1)
        injects = step >= WARMUP and step % FLIP_EVERY == 0
        injected = corruptions(readings, trace.samples[step]) if injects else {}
        for rule, tally in tallies.items():
            history = histories.get(rule)
            first_real = None if history is None else history.first_real(readings, sites)
            for kind, faults in injected.items():
                caught = faults.nonfinite
                if history is not None and len(caught) > 0:
                    levels = history.levels(faults.readings, faults.sites, first_real[faults.sites])
                    caught = caught | (levels >= FAULT)
                weights = trace.sizes[faults.sites]
                tally[f"{kind} tensors"] += len(caught)
                tally[f"{kind} tensors caught"] += int(caught.sum())
                tally[f"{kind} elements"] += int(weights.sum())
                tally[f"{kind} elements caught"] += int(weights[caught].sum())
            tally["steps"] += 1
            tally["nonzero steps"] += bool(readings[:, 0].any())
            if history is not None:
                level = history.levels(readings, sites, first_real).max()
                history.advance(readings, sites, level)
                tally["warnings"] += int(level) == WARNING
                tally["false alarms"] += int(level) >= FAULT


def trace_of(study: Study, seed: int, steps: int, folder: Path) -> Trace:
    path = folder / f"{study.run.__name__}-{seed}-{steps}.pt"
    if not path.exists():
        print(f"training {path.stem}", file=sys.stderr)
        partial = path.with_suffix(".partial")
        torch.save(asdict(runs.record(study.run, seed, steps)), partial)
        partial.rename(path)
    return Trace(**torch.load(path))


def row(rule: str, tally: Counter[str]) -> list[str]:
    shares = ("flip elements", "flip tensors", "burst elements")
    rates = [f"{tally[f'{kind} caught'] / max(tally[kind], 1):.2%}" for kind in shares]
    return [rule, *rates, str(tally["false alarms"]), str(tally["warnings"])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--traces", type=Path, default=Path("build/traces"), help="keeps the runs")
    parser.add_argument("--tuning", action="store_true", help="the seeds that chose the margins")
    parser.add_argument("--quick", action="store_true", help="one short run of the small policy")
    parser.add_argument("--only", default="", help="the runs whose names hold this")
    parser.add_argument("--runs", type=int, help="at most so many seeds of each")
    options = parser.parse_args()
    options.traces.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)

    header = ["Rule", "Flips, by element", "Flips, by tensor", "Bursts", "False alarms", "Warnings"]
    for study in STUDIES[:1] if options.quick else STUDIES:
        if options.only not in study.run.__name__:
            continue
        seeds = study.tuning_seeds if options.tuning else study.held_out_seeds
        seeds, steps = (seeds[:1], 300) if options.quick else (seeds[: options.runs], study.steps)
        tallies: dict[str, Counter[str]] = {rule: Counter() for rule in RULES}
        for seed in seeds:
            replay(trace_of(study, seed, steps, options.traces), tallies)
        totals = tallies["finite"]
        print(
            f"{study.run.__name__}: {len(seeds)} runs, {totals['steps']:,} steps "
            f"({totals['nonzero steps']:,} with a gradient), {totals['flip tensors']:,} flips\n",
            table(header, [row(rule, tally) for rule, tally in tallies.items()]) + "\n",
            sep="\n",
        )


if __name__ == "__main__":
    main()
