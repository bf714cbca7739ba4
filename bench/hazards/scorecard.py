"""Puts rlguard, verl, TRL and plain PyTorch through one grid of operations and hazards.

Markdown goes to stdout. The exit status is 1 unless rlguard is right in every cell.
"""

import argparse
import sys
import warnings
from collections import Counter
from dataclasses import dataclass, replace

import torch
from torch import Tensor

import rlguard
from bench.hazards import further_contestants
from bench.hazards.cases import HAZARDS, Batch, Hazard
from bench.hazards.contestants import CONTESTS, SIDES, Contest, Formula
from bench.markdown_table import table

RIGHT, NONFINITE, WRONG, REFUSED = OUTCOMES = ("right", "nonfinite", "silently wrong", "refused")
TOLERANCE = 1e-3


@dataclass(frozen=True)
class Cell:
    contest: str
    hazard: Hazard
    side: str
    outcome: str


def _results(contest: Contest, formula: Formula, batch: Batch) -> list[Tensor]:
    if contest.leaf is None:
        return [formula(batch)]
    leaf = getattr(batch, contest.leaf).clone().requires_grad_()
    value = formula(replace(batch, **{contest.leaf: leaf}))
    return [value, *torch.autograd.grad(value.sum(), leaf, materialize_grads=True)]


def _is_close(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    """Within a thousandth of the largest value, or a few roundings of the inputs' dtype."""
    info = torch.finfo(dtype)
    size = expected.abs().max().item()
    allowed = (
        max(TOLERANCE, 4 * info.eps) * size + info.tiny * info.eps + (1e-6 if size == 0 else 0)
    )
    return bool((actual.double() - expected).abs().max() <= allowed)


def judge(contest: Contest, hazard: Hazard, side: str) -> str:
    given, meant = hazard.make()
    try:
        results = _results(contest, contest.sides[side], given)
    except (RuntimeError, ValueError, AssertionError):
        return RIGHT if hazard.may_refuse else REFUSED
    if meant is None:
        return WRONG if results[0].isfinite().all() else RIGHT
    if not all(result.isfinite().all() for result in results):
        return NONFINITE
    # A peer's float64 result has its own constants and conventions. Failing that, the textbook's.
    own = contest.sides[side] if side != "rlguard" else contest.truth
    for formula in (own, contest.truth):
        expected = _results(contest, formula, meant.exact())
        if all(_is_close(a, e, given.new.dtype) for a, e in zip(results, expected, strict=True)):
            return RIGHT
    return WRONG


def play(sides: tuple[str, ...] = SIDES) -> list[Cell]:
    return [
        Cell(contest.name, hazard, side, judge(contest, hazard, side))
        for contest in (*CONTESTS, *further_contestants.CONTESTS)
        for hazard in HAZARDS
        for side in sides
        if side in contest.sides and set(hazard.applies_to) & set(contest.reads)
    ]


def _share(cells: list[Cell]) -> str:
    return f"{sum(cell.outcome == RIGHT for cell in cells)}/{len(cells)}" if cells else ""


def summary(cells: list[Cell]) -> str:
    by_side = [[cell for cell in cells if cell.side == side] for side in SIDES]
    kinds = dict.fromkeys(hazard.kind for hazard in HAZARDS)
    rows = [
        [kind, *(_share([c for c in own if c.hazard.kind == kind]) for own in by_side)]
        for kind in kinds
    ]
    counts = [Counter(cell.outcome for cell in own) for own in by_side]
    rows += [
        [f"**{outcome}**", *(f"{c[outcome]} ({c[outcome] / c.total():.0%})" for c in counts)]
        for outcome in OUTCOMES
    ]
    return table(["Hazard", *SIDES], rows)


def grid(cells: list[Cell]) -> str:
    outcomes = {(cell.contest, cell.hazard.name, cell.side): cell.outcome for cell in cells}
    places = dict.fromkeys((contest, hazard) for contest, hazard, _ in outcomes)
    return table(
        ["Operation", "Hazard", *SIDES],
        [[*place, *(outcomes.get((*place, side), "") for side in SIDES)] for place in places],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--grid", action="store_true", help="also list every cell")
    options = parser.parse_args()
    warnings.simplefilter("ignore", rlguard.FaultWarning)
    cells = play()
    print(summary(cells), *([grid(cells)] if options.grid else []), sep="\n\n")
    sys.exit(any(cell.side == "rlguard" and cell.outcome != RIGHT for cell in cells))


if __name__ == "__main__":
    main()
