"""The masked log-ratio."""

from codegen.arguments import MASK, OFFSETS, POLICY, bound, positive, tensor
from codegen.model import Operator
from codegen.results import GUARDED

OPERATORS = [
    Operator(
        "masked_log_ratio",
        "`log_p - log_q` within +-clamp, and 0 where not used. Differentiable in both.",
        [tensor("log_p", grad=True), tensor("log_q", like="log_p", grad=True), MASK],
        [bound("clamp", 20.0, positive()), POLICY, OFFSETS],
        "LogRatioOptions",
        GUARDED,
        twice=True,
    )
]
