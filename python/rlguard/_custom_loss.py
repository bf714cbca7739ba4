"""Token losses that an extension defines. See docs/extending.md."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rlguard import _build
from rlguard._arguments import OnNonfinite, number_or_tensor
from rlguard._generated import Loss
from rlguard._health import Health
from rlguard._library import call, ops
from rlguard._packing import call_packed
from rlguard._stateful import check_types

_MAX_INPUTS, _MAX_METRICS = 4, 3


def custom_loss(name: str) -> Callable[..., Loss]:
    """The ``rlguard::CustomLoss`` of that name, as ``loss(inputs..., mask=None, *, params...)``.

    It also takes the options of :func:`aggregate`.
    """
    key, inputs, params, defaults, metrics = call(ops._loss_definition.default, name)

    def loss(
        *tensors: Tensor | None,
        mask: Tensor | None = None,
        reduction: str | None = None,
        denominator: float | Tensor | None = None,
        on_nonfinite: OnNonfinite = "guard",
        offsets: Tensor | None = None,
        **given: float,
    ) -> Loss:
        if len(tensors) == len(inputs) + 1 and mask is None:
            tensors, mask = tensors[:-1], tensors[-1]
        if len(tensors) != len(inputs) or any(param not in params for param in given):
            raise TypeError(
                f"{name}: the arguments must be {inputs}, a mask and any of {params}, "
                f"but got {len(tensors)} tensors and {list(given)}"
            )
        check_types(name, Tensor, "a tensor", **dict(zip(inputs, tensors, strict=True)))
        check_types(name, (int, float), "a number", **given)
        results = call_packed(
            ops._custom_loss.default,
            (0, 1),
            *tensors,
            *[None] * (_MAX_INPUTS - len(tensors)),
            key,
            [given.get(param, default) for param, default in zip(params, defaults, strict=True)],
            mask,
            reduction,
            *number_or_tensor(denominator),
            on_nonfinite,
            offsets,
        )
        named = {metric: results[2 + k] for k, metric in enumerate(metrics)}
        return Loss(results[0], results[1], named, Health(results[2 + _MAX_METRICS]))

    return loss


def loss_extension(
    formulas: str | Path, *sources: str | Path, cuda: bool | None = None
) -> dict[str, Any]:
    """The keywords with which ``torch.utils.cpp_extension.load`` builds a loss of your own.

    ``formulas`` is its header. With ``cuda``, which by default is whether there is a GPU, its CUDA
    kernels are built too.
    """
    header, built = Path(formulas).resolve(strict=True), _build.description()
    if header.suffix != ".h" or not header.stem.isidentifier():
        raise ValueError(f"loss_extension: formulas must be named like my_loss.h, but got {header}")
    root = Path(_build.include_paths()[0]) / "rlguard/internal"
    if not root.exists():
        raise RuntimeError("loss_extension: rlguard must be installed, but runs from a checkout")
    kernels = [f"cpu/formulas_{target}.cpp" for target in built["cpu_targets"].split()]
    if torch.cuda.is_available() if cuda is None else cuda:
        kernels += [f"cuda/{name}.cu" for name in ("formulas", "flags", "runtime")]
    # So that an edited header is built again, and shares no symbol with its earlier build.
    chosen = [
        f"-DRLGUARD_FORMULAS={header.stem}",
        f"-DRLGUARD_CRC={zlib.crc32(header.read_bytes())}",
    ]
    hidden = "-fvisibility=hidden"
    return {
        "sources": [*map(str, sources), *(str(root / "backends" / file) for file in kernels)],
        "extra_include_paths": [*_build.include_paths(), str(root), str(header.parent)],
        "extra_cflags": ["-std=c++20", hidden, *chosen, *built["cpu_flags"].split()],
        "extra_cuda_cflags": [f"-Xcompiler={hidden}", *chosen, *built["cuda_flags"].split()],
        "extra_ldflags": [*(f"-L{path}" for path in _build.library_paths()), "-lrlguard"],
        "is_python_module": False,
    }
