"""What an operation found in its inputs."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from rlguard._library import ops


@dataclass(frozen=True, eq=False, repr=False)
class Health:
    """Counts of positions, as 0-dim tensors on the inputs' device.

    Reading a field does not wait for the device; printing does. ``a + b`` adds the counts and keeps
    the earlier culprit, and ``sum`` works on a list.
    """

    tensor: Tensor

    @property
    def kept(self) -> Tensor:
        """Kept by the mask."""
        return self.tensor[0]

    @property
    def used(self) -> Tensor:
        """Kept, and not skipped."""
        return self.tensor[1]

    @property
    def bad(self) -> Tensor:
        """Kept, with a bad value: ``nan + pos_inf + neg_inf + out_of_domain``."""
        return self.tensor[2]

    @property
    def nan(self) -> Tensor:
        """The first bad argument there is NaN."""
        return self.tensor[3]

    @property
    def pos_inf(self) -> Tensor:
        """The first bad argument there is +inf."""
        return self.tensor[4]

    @property
    def neg_inf(self) -> Tensor:
        """The first bad argument there is -inf."""
        return self.tensor[5]

    @property
    def out_of_domain(self) -> Tensor:
        """The first bad argument there is finite, but outside the operation's domain."""
        return self.tensor[6]

    @property
    def clamped(self) -> Tensor:
        """Log-ratios cut by the ``clamp`` option."""
        return self.tensor[7]

    @property
    def saturated(self) -> Tensor:
        """Results too large for their dtype."""
        return self.tensor[8]

    @property
    def empty_rows(self) -> Tensor:
        """Rows in which nothing was used."""
        return self.tensor[9]

    @property
    def ok(self) -> Tensor:
        """Bool: nothing was bad or saturated."""
        return self.bad + self.saturated == 0

    def __add__(self, later: Health) -> Health:
        if not isinstance(later, Health):
            return NotImplemented
        return Health(ops._health_add.default(self.tensor, later.tensor))

    def __bool__(self) -> bool:
        raise TypeError("Health: a health is neither true nor false; read its `ok`")

    def __radd__(self, start: int) -> Health:
        return self if start == 0 else NotImplemented

    def __str__(self) -> str:
        try:
            return (
                "no values" if self.tensor.is_meta else str(ops._health_text.default(self.tensor))
            )
        except UnicodeDecodeError as altered:
            return altered.object.decode(errors="replace")

    def __repr__(self) -> str:
        return f"Health({self})"
