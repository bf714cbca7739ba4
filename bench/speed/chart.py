"""The workloads that have a target, as a chart of how much longer each peer takes."""

from pathlib import Path

from bench.speed.measure import COMPILED, EAGER, RLGUARD, Comparison
from bench.speed.operations import VERL

COLOURS = {COMPILED: "#0b62a4", EAGER: "#999999", VERL: "#d9822b"}


def _is_shown(comparison: Comparison) -> bool:
    return bool(comparison.targets) and not comparison.name.startswith(("small", "further"))


def draw(comparisons: list[Comparison], machine: str, path: Path) -> None:
    import matplotlib.pyplot as plt

    shown = [comparison for comparison in comparisons if _is_shown(comparison)] or comparisons
    figure, axes = plt.subplots(figsize=(8.5, 1.3 + 0.25 * len(shown)), layout="constrained")
    for side, colour in COLOURS.items():
        points = [
            (
                c.timings[side].median / c.timings[RLGUARD].median,
                row,
            )
            for row, c in enumerate(shown)
            if side in c.timings
        ]
        if points:
            axes.scatter(*zip(*points, strict=True), color=colour, label=side, zorder=2)
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xscale="log", xlabel="The unguarded code's time over rlguard's")
    axes.set_xticks([1, 2, 5, 10, 20, 50], ["1x", "2x", "5x", "10x", "20x", "50x"])
    axes.set_yticks(range(len(shown)), [c.name.replace(" forward + backward", "") for c in shown])
    axes.invert_yaxis()
    axes.grid(color="#e5e5e5")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside lower center", ncols=len(COLOURS))
    figure.suptitle(machine, fontsize=10)
    figure.savefig(path, dpi=110)
