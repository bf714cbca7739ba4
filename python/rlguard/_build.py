"""Where the library and its headers are, and what it was built for."""

from __future__ import annotations

import json
import os
import re
import sys
from pathlib import Path

import torch

_PACKAGE = Path(__file__).resolve().parent
LIBRARY = Path(os.environ.get("RLGUARD_LIBRARY") or _PACKAGE / "lib" / "librlguard.so").absolute()

cmake_prefix_path = str(_PACKAGE)
"""What ``CMAKE_PREFIX_PATH`` needs for ``find_package(rlguard)``."""


def include_paths() -> list[str]:
    """The folders of rlguard's headers, for ``torch.utils.cpp_extension``."""
    installed = _PACKAGE / "include"
    return [str(installed if installed.exists() else _PACKAGE.parents[1] / "include")]


def library_paths() -> list[str]:
    """The folders in which ``-lrlguard`` is found."""
    return [str(LIBRARY.parent)]


def description() -> dict[str, str]:
    """What CMake wrote beside the library."""
    path = LIBRARY.resolve().with_name("rlguard-build.json")
    described: dict[str, str] = json.loads(path.read_text()) if path.exists() else {}
    return described


def _rebuild_advice() -> str:
    minor = ".".join(torch.__version__.split(".")[:2])
    pip = f"{sys.executable} -m pip install"
    return (
        f"Install the wheel with +torch{minor} in its name. Or build it again, from rlguard's "
        "source folder or git URL:\n"
        f"  {pip} scikit-build-core && "
        f"{pip} --force-reinstall --no-deps --no-cache-dir --no-build-isolation ."
    )


def load() -> None:
    """LibTorch's C++ interface changes with each minor version, so that is compared first."""
    if not LIBRARY.exists():
        raise ImportError(
            f"rlguard: {LIBRARY} does not exist. Install the package with "
            "`pip install --no-build-isolation .`, or point RLGUARD_LIBRARY at a built library."
        )
    built_for = description().get("torch")
    if built_for is not None and not re.match(rf"{re.escape(built_for)}(?!\d)", torch.__version__):
        raise ImportError(
            f"rlguard was built for torch {built_for}, but this is torch {torch.__version__}. "
            f"{_rebuild_advice()}\nor go back with: pip install 'torch=={built_for}.*'"
        )
    try:
        torch.ops.load_library(str(LIBRARY))  # type: ignore[no-untyped-call]
    except OSError as error:
        raise ImportError(
            f"rlguard: {LIBRARY} does not fit this build of torch {torch.__version__}. "
            + _rebuild_advice()
        ) from error
