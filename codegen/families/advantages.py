"""Advantages and value targets, most by a backward recursion along `dim`. None has a gradient.

A masked step is passed over: its reward is dropped, and nothing is discounted across it. By default
a bad value drops its episode.
"""

from codegen.arguments import (
    MASK,
    NON_NEGATIVE,
    OFFSETS,
    POLICY,
    SHARE,
    Range,
    dim,
    integer,
    number,
    positive,
    tensor,
    tensor_or_constant,
)
from codegen.model import REQUIRED, Argument, Operator
from codegen.results import ADVANTAGES, GUARDED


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

STEPS = integer("steps", None, "Looks only so far ahead: `returns` is then a TD or n-step target.")
LOG_PROBS = [tensor("log_probs", like="rewards"), tensor("behavior_log_probs", like="rewards")]
CLAMP = number("clamp", 20.0, positive(20))
ATOM = Range(-1e18, 1e18)
ENDS = [number("low", REQUIRED, ATOM), number("high", REQUIRED, ATOM)]

OPERATORS = [
    Operator(
        "gae",
        "Generalised advantage estimation, not whitened; `returns` is `value + values`.",
        [REWARDS, VALUES, MASK],
        [GAMMA, LAM, *EPISODES, *ROWS, POLICY, OFFSETS, STEPS],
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
        [REWARDS, VALUES, *LOG_PROBS, MASK],
        [
            GAMMA,
            LAM,
            number("rho_bar", 1.0, NON_NEGATIVE, "Caps the ratio in each TD error."),
            number("c_bar", 1.0, SHARE, "Caps it in the trace."),
            number("rho_pg_bar", 1.0, NON_NEGATIVE, "Caps it in the advantage."),
            *EPISODES,
            *ROWS,
            CLAMP,
            POLICY,
            OFFSETS,
        ],
        "VtraceOptions",
        ADVANTAGES,
    ),
    Operator(
        "retrace",
        """Retrace: `returns` is the target for `q_values`, and `value` its lead over them.

        `next_values` is the policy's expected Q in the state after each step.""",
        [
            REWARDS,
            tensor("q_values", "Numeric", like="rewards"),
            *LOG_PROBS,
            tensor("next_values", "Numeric", like="rewards"),
            MASK,
        ],
        [GAMMA, LAM, *EPISODES[:2], ROWS[1], CLAMP, POLICY, OFFSETS],
        "RetraceOptions",
        ADVANTAGES,
    ),
    Operator(
        "two_hot",
        """Splits each value between its two neighbours among `atoms` evenly spaced ones from
        `low` to `high`, along a new last dimension. A skipped value gets all 0.""",
        [tensor("x", "Numeric"), *ENDS, integer("atoms", REQUIRED), MASK],
        [POLICY],
        result=GUARDED,
    ),
    Operator(
        "categorical_projection",
        """C51's target: the distribution of `rewards + discounts * z`, where z has `probs` on
        evenly spaced atoms from `low` to `high`, on those same atoms.

        `rewards`, `discounts`, the mask and `valid` have a value for each row of `probs`. A row
        with a bad value is all 0.""",
        [
            tensor("probs"),
            tensor("rewards", "Numeric"),
            tensor_or_constant("discounts", "probs", "Numeric", required=True),
            *ENDS,
            MASK,
        ],
        [POLICY],
        result=GUARDED,
    ),
]
