"""Times rlguard beside eager PyTorch, torch.compile, verl, TRL and a floor.

Markdown goes to stdout and progress to stderr. Only ratios from one run are comparable.
"""

import argparse
import json
import sys
from dataclasses import asdict
from pathlib import Path

import torch

from bench.speed import chart, fairness, tables
from bench.speed.measure import compare_layouts, compare_sides
from bench.speed.timing import Timer
from bench.speed.workloads import SWEEPS, WORKLOADS

SIDE_ROUNDS, LAYOUT_ROUNDS, QUICK_ROUNDS = 21, 7, 3


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--quick", action="store_true", help=f"only {QUICK_ROUNDS} rounds")
    parser.add_argument(
        "--only", default="", metavar="NAME", help='part of a name: "PPO", "512x8192", "layouts"'
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.add_argument("--chart", type=Path, metavar="PNG", help="also draw the speedups")
    options = parser.parse_args()

    names = [str(entry) for entry in (*WORKLOADS, *SWEEPS)]
    if not any(options.only.lower() in name.lower() for name in names):
        parser.error("\n  ".join([f"--only {options.only!r} is part of none of:", *names]))
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: torch sees no GPU")
    for path in (options.json, options.chart):
        if path and not path.parent.is_dir():
            parser.error(f"there is no folder {path.parent}")
    return options


def run(options: argparse.Namespace) -> None:
    device = torch.device(options.device)
    side_timer = Timer(device, QUICK_ROUNDS if options.quick else SIDE_ROUNDS)
    layout_timer = Timer(device, QUICK_ROUNDS if options.quick else LAYOUT_ROUNDS)

    comparisons, layout_costs = [], {}
    for workload in WORKLOADS:
        if options.only.lower() in str(workload).lower():
            print(f"measuring {workload}", file=sys.stderr)
            comparisons.append(compare_sides(workload, side_timer))
    for sweep in SWEEPS:
        if options.only.lower() in str(sweep).lower():
            print(f"measuring {sweep}", file=sys.stderr)
            layout_costs[sweep.operation.name] = compare_layouts(sweep, layout_timer)

    machine = tables.describe_machine(device)
    sections = [machine]
    if comparisons:
        sections.append(tables.sides_table(comparisons))
    if any(comparison.targets for comparison in comparisons):
        sections.append(tables.targets_table(comparisons))
    if comparisons:
        sections.append(tables.memory_table(comparisons))
    if layout_costs:
        sections.append(tables.layouts_table(layout_costs))
    print(*sections, sep="\n\n")

    if options.chart and comparisons:
        chart.draw(comparisons, machine, options.chart)
    if options.json:
        results = {"machine": machine, "workloads": comparisons, "layouts": layout_costs}
        options.json.write_text(json.dumps(results, indent=2, default=asdict) + "\n")


def main() -> None:
    options = parse_options()
    fairness.restart_keeping_freed_memory()
    fairness.separate_compiler_caches()
    fairness.load_sleef()
    try:
        run(options)
    except fairness.UnfairError as error:
        sys.exit(f"no result: {error}")


if __name__ == "__main__":
    main()
