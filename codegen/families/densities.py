"""Log-probabilities. Since 0 would mean certainty, a skipped position is NaN."""

from codegen.arguments import MASK, POLICY, tensor, tensor_or_constant
from codegen.model import Operator
from codegen.results import GUARDED

OPERATORS = [
    Operator(
        "log1mexp",
        "`log(1 - exp(x))` for `x < 0`. Differentiable.",
        [tensor("x", grad=True), MASK],
        [POLICY],
        result=GUARDED,
    ),
    Operator(
        "tanh_normal_log_prob",
        """The log-density of `tanh(u)` for each element, where u is from `Normal(loc, scale)`.

        `loc` and `scale` broadcast to the shape of `u`. Differentiable in all three.""",
        [
            tensor("u", grad=True),
            tensor_or_constant("loc", "u", "Floating", required=True, grad=True),
            tensor_or_constant("scale", "u", "Floating", required=True, grad=True),
            MASK,
        ],
        [POLICY],
        result=GUARDED,
    ),
]
