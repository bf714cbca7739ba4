"""The scan of a list of tensors, and the clipping that stands on it."""

from codegen.arguments import NON_NEGATIVE, POLICY, group, number, plain, tensors
from codegen.model import REQUIRED, Operator

NAMES = plain("names", "str[]?", "std::vector<std::string>", "", None)

OPERATORS = [
    Operator(
        "scan_tensors",
        "Its `sizes` and `counts` have a column for each tensor.",
        [tensors("tensors")],
        [NAMES, POLICY],
        result=("sizes", "counts", "total_norm", "health"),
    ),
    Operator(
        "clip_grad_norm_",
        "Its `copies` are the gradients that another rank counts.",
        [tensors("gradients", written="a"), number("max_norm", REQUIRED, NON_NEGATIVE)],
        [NAMES, POLICY, group(), plain("copies", "int[]?", "std::vector<int64_t>", "", None)],
        result=("value", "health"),
    ),
]
