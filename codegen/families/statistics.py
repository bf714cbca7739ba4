"""Statistics of the used positions."""

from codegen.arguments import FINITE_NON_NEGATIVE, MASK, OFFSETS, POLICY, dim, group, number, tensor
from codegen.model import Operator
from codegen.results import REDUCED, STATS

X = tensor("x", "Numeric", grad=True)
DIM = dim("x", None, "By default, over all positions.")

OPERATORS = [
    Operator(
        "masked_stats",
        "Count, sum, mean, var, std, min and max, from one read of the data.",
        [X, MASK],
        [DIM, number("correction", 1, FINITE_NON_NEGATIVE), POLICY, OFFSETS, group()],
        "StatsOptions",
        STATS,
        differentiable=["sum", "mean", "var", "std", "min", "max"],
    ),
    Operator(
        "masked_mean",
        "The mean of the used positions, or 0 if none is kept. Differentiable.",
        [X, MASK],
        [DIM, POLICY, OFFSETS, group()],
        "MeanOptions",
        REDUCED,
    ),
    Operator(
        "pearson",
        "The correlation over all used positions; 0 if either side is constant. Differentiable.",
        [X, tensor("y", "Numeric", like="x", grad=True), MASK],
        [POLICY, group()],
        "PearsonOptions",
        REDUCED,
    ),
]
