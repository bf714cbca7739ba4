"""Advantages by a backward recursion along `dim`. None has a gradient.

A masked step is passed over: its reward is dropped, and nothing is discounted across it. By default
a bad value drops its episode.
"""

from codegen.arguments import (
    MASK,
    NON_NEGATIVE,
    OFFSETS,
    POLICY,
    SHARE,
    dim,
    number,
    positive,
    tensor,
    tensor_or_constant,
)
from codegen.model import Argument, Operator
from codegen.results import ADVANTAGES


def per_step(name: str, doc: str) -> Argument:
    return tensor(name, "Numeric", like="rewards", absent=0, default=None, doc=doc)


REWARDS, VALUES = tensor("rewards", "Numeric"), tensor("values", "Numeric", like="rewards")
GAMMA, LAM = number("gamma", 1.0, SHARE), number("lam", 1.0, SHARE)
DONE = per_step("done", "The episode ends with this step.")
EPISODES = [
    DONE,
    per_step(
        "terminated",
        "It ends in a state of value 0, as by default every end does. Any other end is a time "
        "limit, and needs `next_values`.",
    ),
    per_step("next_values", "Of the state after each step; by default, the next used step's."),
]
ROWS = [
    tensor_or_constant(
        "bootstrap", "rewards", "Numeric", required=False, doc="The value after a row's last step."
    ),
    dim("rewards", -1, "0 for time-major data."),
]

OPERATORS = [
    Operator(
        "gae",
        "Generalised advantage estimation, not whitened; `returns` is `value + values`.",
        [REWARDS, VALUES, MASK],
        [GAMMA, LAM, *EPISODES, *ROWS, POLICY, OFFSETS],
        "GaeOptions",
        ADVANTAGES,
    ),
    Operator(
        "discounted_returns",
        "The discounted sum of the rewards from each step on, as both `value` and `returns`.",
        [REWARDS, MASK],
        [GAMMA, DONE, *ROWS, POLICY, OFFSETS],
        "ReturnsOptions",
        ADVANTAGES,
    ),
    Operator(
        "vtrace",
        "V-trace: `value` is the policy-gradient advantage, and `returns` the value target.",
        [
            REWARDS,
            VALUES,
            tensor("log_probs", like="rewards"),
            tensor("behavior_log_probs", like="rewards"),
            MASK,
        ],
        [
            GAMMA,
            LAM,
            number("rho_bar", 1.0, NON_NEGATIVE, "Caps the ratio in each TD error."),
            number("c_bar", 1.0, SHARE, "Caps it in the trace."),
            number("rho_pg_bar", 1.0, NON_NEGATIVE, "Caps it in the advantage."),
            *EPISODES,
            *ROWS,
            number("clamp", 20.0, positive(20)),
            POLICY,
            OFFSETS,
        ],
        "VtraceOptions",
        ADVANTAGES,
    ),
]
