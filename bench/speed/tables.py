"""The results as Markdown."""

import platform
import re
from pathlib import Path

import torch

from bench.markdown_table import table
from bench.speed.measure import FLOOR, RLGUARD, Comparison, LayoutCost
from bench.speed.timing import Timing


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    found = cpuinfo.exists() and re.search(r"model name\s*: (.*)", cpuinfo.read_text())
    return found[1] if found else platform.machine()


def describe_machine(device: torch.device) -> str:
    parts = [
        f"{_processor()} ({torch.backends.cpu.get_cpu_capability()})",
        f"threads: {torch.get_num_threads()}",
        f"torch {torch.__version__}",
    ]
    if device.type == "cuda":
        parts.insert(0, torch.cuda.get_device_name(device))
    return "; ".join(parts)


def _milliseconds(timing: Timing) -> str:
    return f"{timing.median * 1e3:#.3g}".rstrip(".") + f" ±{timing.spread:.0%}"


def _side_cell(timings: dict[str, Timing], side: str) -> str:
    if side not in timings:
        return ""
    if side == RLGUARD:
        return _milliseconds(timings[side])
    return f"{_milliseconds(timings[side])} ({timings[side].median / timings[RLGUARD].median:.2f}x)"


def sides_table(comparisons: list[Comparison]) -> str:
    seen = dict.fromkeys(side for comparison in comparisons for side in comparison.timings)
    sides = sorted(seen, key=lambda side: side == FLOOR)
    rows = [[c.name, *(_side_cell(c.timings, side) for side in sides)] for c in comparisons]
    return (
        "Median ms ± half the interquartile range, and in brackets that time over rlguard's.\n"
        "The floor only moves the same bytes; for temperature it is a bare division.\n\n"
        + table(["Work", *sides], rows)
    )


def targets_table(comparisons: list[Comparison]) -> str:
    rows = [
        [
            comparison.name,
            f"within {target.bound:g}x of the floor"
            if target.side == FLOOR
            else f"{target.bound:g}x {target.side}",
            f"{target.ratio:.2f}x",
            "met" if target.met else "missed",
        ]
        for comparison in comparisons
        for target in comparison.targets
    ]
    return table(["Work", "Target", "Measured", "Verdict"], rows)


def memory_table(comparisons: list[Comparison]) -> str:
    sides = list(dict.fromkeys(side for c in comparisons for side in c.extra_memory))
    rows = [
        [
            c.name,
            *(f"{c.extra_memory[side]:.1%}" if side in c.extra_memory else "" for side in sides),
        ]
        for c in comparisons
    ]
    return (
        "Peak memory beside the results and the gradient, over the size of the inputs.\n\n"
        + table(["Work", *sides], rows)
    )


def _layout_cells(cost: LayoutCost, usual: LayoutCost) -> list[str]:
    own, first = (of.timing.median * 1e12 / of.bytes_moved for of in (cost, usual))
    return [
        cost.layout,
        _milliseconds(cost.timing),
        f"{own:.1f}",
        f"{own / first:.2f}x",
        f"{cost.extra_memory:.1%}",
    ]


def layouts_table(costs_by_operation: dict[str, list[LayoutCost]]) -> str:
    rows = [
        [name if cost is costs[0] else "", *_layout_cells(cost, usual=costs[0])]
        for name, costs in costs_by_operation.items()
        for cost in costs
    ]
    header = ["Work", "Layout", "ms", "ps/B", "Over the first", "Extra memory"]
    return "Picoseconds per byte of inputs and results.\n\n" + table(header, rows)
