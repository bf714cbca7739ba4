"""Temperature scaling that is safe to sample from."""

from dataclasses import replace

from codegen.arguments import POLICY, setting, tensor
from codegen.model import REQUIRED, Operator
from codegen.results import GUARDED

TEMPERATURE = setting("temperature", REQUIRED, grad=True)
APPLY = Operator(
    "apply_temperature",
    """`logits / temperature`, such that the softmax of every row is a distribution.

    The temperature is a number or one value per row; a finite one <= 0 means greedy. A banned token
    (-inf) stays banned. `valid` and `health` count rows.""",
    [tensor("logits", grad=True), TEMPERATURE],
    [POLICY],
    result=GUARDED,
    saved=["divisors"],
    reads_result=True,
)

OPERATORS = [
    APPLY,
    replace(
        APPLY,
        name="apply_temperature_",
        doc="`apply_temperature` in place: `value` is `logits`.",
        inputs=[tensor("logits", grad=True, written="a"), TEMPERATURE],
        returns_first=True,
    ),
]
