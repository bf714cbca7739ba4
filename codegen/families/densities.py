"""Log-probabilities and Gaussians. Since 0 would mean certainty, a skipped position is NaN.

All arguments broadcast to the shape of the first, and all get a gradient.
"""

from codegen.arguments import MASK, POLICY, flag, tensor, tensor_or_constant
from codegen.model import Operator
from codegen.results import GUARDED

SUMMED = flag(
    "sum_last_dim",
    False,
    "Gives one value for each sample, which a bad element makes bad as a whole. The mask may then "
    "lack that dimension.",
)


def density(name: str, doc: str, first: str, *others: str) -> Operator:
    return Operator(
        name,
        doc,
        [
            tensor(first, grad=True),
            *(tensor_or_constant(x, first, "Floating", required=True, grad=True) for x in others),
            MASK,
        ],
        [POLICY, SUMMED],
        "DensityOptions",
        GUARDED,
        saved=["health", "live"],
        twice=True,
    )


OPERATORS = [
    Operator(
        "log1mexp",
        "`log(1 - exp(x))` for `x < 0`. Differentiable.",
        [tensor("x", grad=True), MASK],
        [POLICY],
        result=GUARDED,
    ),
    density(
        "normal_log_prob",
        "The log-density of `x` under `Normal(loc, exp(log_scale))`.",
        *("x", "loc", "log_scale"),
    ),
    density(
        "tanh_normal_log_prob",
        "The log-density of `tanh(u)`, where u is from `Normal(loc, scale)`.",
        *("u", "loc", "scale"),
    ),
    density("normal_entropy", "The entropy of a Gaussian with this log of its scale.", "log_scale"),
    density(
        "normal_kl",
        "KL(p || q) of two Gaussians.",
        *("p_loc", "p_log_scale", "q_loc", "q_log_scale"),
    ),
]
