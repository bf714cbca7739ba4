"""Normalization of vectors, weights, batches and groups."""

from codegen.arguments import (
    FINITE_NON_NEGATIVE,
    GENERATOR,
    MASK,
    OFFSETS,
    POLICY,
    choice,
    dim,
    flag,
    group,
    number,
    tensor,
)
from codegen.model import REQUIRED, Argument, Binding, Operator, Parameter
from codegen.results import GUARDED

GROUPS = Argument(
    "groups",
    REQUIRED,
    [Parameter("groups", "SymInt?"), Parameter("groups_tensor", "Tensor?", None)],
    Binding("SizeOrIds", "{0}.size(), {0}.ids()"),
    Binding("int | Tensor", "*number_or_tensor({})"),
    "std::optional<c10::SymInt> size; std::optional<at::Tensor> ids;",
    "size = std::move(groups); ids = groups_tensor;",
)

OPERATORS = [
    Operator(
        "l2_normalize",
        "Unit vectors along `dim`, in the dtype of `x`. A zero vector gives 0, with zero gradient.",
        [tensor("x", grad=True), MASK],
        [dim("x", -1), POLICY, OFFSETS],
        "L2NormalizeOptions",
        GUARDED,
    ),
    Operator(
        "normc_",
        "Fills `weight` with Gaussian draws, so that each index of dimension 0 has norm `std`.",
        [tensor("weight", written="a"), number("std", 1.0)],
        [GENERATOR],
        "NormcOptions",
        returns_first=True,
        random=True,
    ),
    Operator(
        "whiten",
        "`(x - mean) / sqrt(var + eps)` over the used positions. Differentiable.",
        [tensor("x", "Numeric", grad=True), MASK],
        [
            dim("x", None, "By default, over all positions."),
            number("eps", 1e-8, FINITE_NON_NEGATIVE),
            number("correction", 1, FINITE_NON_NEGATIVE),
            flag("center", True, "If false, the mean is added back."),
            POLICY,
            OFFSETS,
            group(),
        ],
        "WhitenOptions",
        GUARDED,
    ),
    Operator(
        "group_normalize",
        """GRPO advantages: `(score - baseline) / (sample std + eps)` in each group. No gradient.

        `groups` is the size of consecutive groups, or an integer id for each score, of any value
        and in any order. Equal scores and a group of one give exactly 0.""",
        [tensor("scores", "Numeric"), GROUPS],
        [
            choice(
                "baseline",
                "mean",
                ["mean", "leave_one_out", "runner_up"],
                'RLOO has "leave_one_out". With "runner_up", for pass@k, only the best is not 0.',
            ),
            flag("scale", True, "If false, there is no division."),
            number("eps", 1e-6, FINITE_NON_NEGATIVE),
            POLICY,
            tensor(
                "weights",
                "Numeric",
                like="scores",
                absent=1,
                default=None,
                doc="Of each score in the mean, such as its response's length.",
            ),
        ],
        "GroupNormalizeOptions",
        GUARDED,
    ),
]
