"""The operators behind RunningStats, whose state is three tensors."""

from codegen.arguments import (
    FINITE_NON_NEGATIVE,
    MASK,
    POLICY,
    bound,
    integer,
    number,
    positive,
    tensor,
    unchecked,
)
from codegen.model import REQUIRED, Argument, Operator


def state(prefix: str = "", *, written: bool = False) -> list[Argument]:
    """The mean leads, since the others must have its shape."""
    a, b, c = "abc" if written else ("", "", "")
    mean = f"{prefix}mean"
    return [
        tensor(mean, written=a),
        tensor(f"{prefix}var", like=mean, written=b),
        tensor(f"{prefix}count", "Integer", like=mean, written=c),
    ]


OPERATORS = [
    Operator(
        "running_stats_update",
        "Adds a batch.",
        [*state(written=True), tensor("x", "Numeric"), MASK],
        [POLICY],
        result=("health",),
    ),
    Operator(
        "running_stats_merge", "Adds another state.", [*state(written=True), *state("other_")]
    ),
    Operator(
        "_running_stats_load",
        "Checks a saved state, whose tensors have the names of its keys, and takes it over.",
        [
            *state("own_", written=True),
            *map(unchecked, ("mean", "var", "count")),
            integer("version", REQUIRED),
        ],
    ),
    Operator(
        "running_stats_normalize",
        "`(x - mean) / sqrt(var + eps)`.",
        [*state(), tensor("x", "Numeric", grad=True), MASK],
        [number("eps", 1e-8, FINITE_NON_NEGATIVE), bound("clip", None, positive()), POLICY],
        result=("value", "valid", "health"),
    ),
]
