"""Statistics of the used positions."""

from codegen.arguments import (
    FINITE_NON_NEGATIVE,
    MASK,
    OFFSETS,
    POLICY,
    dim,
    group,
    number,
    setting,
    tensor,
    unchecked,
)
from codegen.model import REQUIRED, Operator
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
        twice=True,
    ),
    Operator(
        "masked_logsumexp",
        "The log of the sum of `exp(x)` over the used positions, or 0 if none is kept.",
        [X, MASK],
        [DIM, POLICY, OFFSETS, group()],
        "LogSumExpOptions",
        REDUCED,
        saved=["sums"],
    ),
    Operator(
        "masked_quantile",
        """`torch.quantile` of the used positions, at any size and with no sort. Differentiable.

        `q` is a number from 0 to 1, or a tensor of them, which is read on the host. If that has a
        dimension, it becomes the result's first.""",
        [X, setting("q", REQUIRED), MASK],
        [DIM, POLICY, OFFSETS, group()],
        "QuantileOptions",
        REDUCED,
        saved=["neighbours"],
    ),
    Operator(
        "masked_histogram",
        """int64 counts of the used values: below the first of the rising `edges`, from each edge
        up to the next, and from the last on. Histograms with the same edges merge by `+`.

        `edges` is read on the host.""",
        [tensor("x", "Numeric"), unchecked("edges"), MASK],
        [POLICY, group()],
        "HistogramOptions",
        REDUCED,
    ),
    Operator(
        "explained_variance",
        "`1 - var(targets - predictions) / var(targets)`; 0 if the targets are constant.",
        [tensor("predictions", "Numeric"), tensor("targets", "Numeric", like="predictions"), MASK],
        [POLICY, group()],
        "ExplainedVarianceOptions",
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
