"""Seeded inputs in any layout."""

from dataclasses import dataclass

import torch
from torch import Tensor

PADDING = 0.23


def _short(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, int] = (512, 8192)
    dim: int | None = None
    dtype: torch.dtype = torch.float32
    mask_dtype: torch.dtype = torch.bool
    nan_share: float = 0.0
    subnormal: bool = False

    def __str__(self) -> str:
        parts = [f"{self.shape[0]}x{self.shape[1]}"]
        if self.dim is not None:
            parts.append(f"dim={self.dim}")
        if self.dtype != torch.float32:
            parts.append(_short(self.dtype))
        if self.mask_dtype != torch.bool:
            parts.append(f"{_short(self.mask_dtype)} mask")
        if self.nan_share:
            parts.append(f"{self.nan_share:.0%} NaN")
        if self.subnormal:
            parts.append("subnormal")
        return " ".join(parts)


class Data:
    """Draws the tensors of one call.

    With `reference`, the same draws come in float64, with the mask leaving out the positions that
    would be NaN. An unguarded formula then gives the right answer.
    """

    def __init__(self, layout: Layout, device: torch.device, *, reference: bool = False) -> None:
        self.layout = layout
        self._device = device
        self._reference = reference
        self._generator = torch.Generator().manual_seed(0)
        self._is_nan = self._uniform() < layout.nan_share

    def normal(self) -> Tensor:
        return self._finish(0.5 + self._normal())

    def log_probs(self) -> tuple[Tensor, Tensor]:
        """Those of a new and an old policy."""
        new = -0.5 - 4 * self._uniform()
        # On a grid, so that no ratio is within rounding of a clip bound, where the gradient jumps.
        drift = (8 + 32 * self._normal()).round() / 256
        return self._finish(new), self._finish(new + drift)

    def mask(self) -> Tensor:
        """Pads the end of each row, or of each column for `dim=0`."""
        time_major = self.layout.dim == 0
        rows, width = self.layout.shape[::-1] if time_major else self.layout.shape
        ranks = (torch.randperm(rows, generator=self._generator) + 0.5) / rows
        lengths = (width * (1 - 2 * PADDING * ranks)).round()
        mask = torch.arange(width) < lengths[:, None]
        if time_major:
            mask = mask.T.contiguous()
        if self._reference:
            return (mask & ~self._is_nan).to(self._device, self.layout.mask_dtype)
        return mask.to(self._device, self.layout.mask_dtype)

    def _uniform(self) -> Tensor:
        return torch.rand(self.layout.shape, generator=self._generator)

    def _normal(self) -> Tensor:
        return torch.randn(self.layout.shape, generator=self._generator)

    def _finish(self, values: Tensor) -> Tensor:
        values = (values * 2**-130 if self.layout.subnormal else values).to(self.layout.dtype)
        if self._reference:
            return values.to(self._device, torch.float64)
        return values.masked_fill(self._is_nan, torch.nan).to(self._device)
