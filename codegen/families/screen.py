"""Finds the usable positions ahead of a loss."""

from codegen.arguments import MASK, OFFSETS, POLICY, tensors
from codegen.model import Operator
from codegen.results import SCREENED

OPERATORS = [
    Operator(
        "screen",
        """The kept positions where each of up to 8 tensors is finite.

        They are what a loss on those tensors will use, to be counted before a collective. Tensors
        after the first may hold a value per row.""",
        [tensors("tensors"), MASK],
        [POLICY, OFFSETS],
        "ScreenOptions",
        SCREENED,
    )
]
