"""Checks and settings without which a timing would flatter rlguard."""

import ctypes
import math
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from torch._inductor.runtime.cache_dir_utils import cache_dir
from torch._inductor.utils import run_and_get_code

MALLOC_SETTINGS = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**36)}
TOLERANCE = 1e-4
LONG_LOOP = 4096

# The index, bound and stride of a loop in Inductor's C++.
LOOP = re.compile(r"for\s*\(int64_t x(\d+)=[^;]*;[^;]*\((\d+)L+\);[^;\n]*\((\d+)L+\)\)")


class UnfairError(Exception):
    """The sides cannot be compared, so no time is reported."""


def restart_keeping_freed_memory() -> None:
    """Page faults on fresh outputs can cost several times a kernel. malloc reads these at start."""
    if not MALLOC_SETTINGS.items() <= os.environ.items():
        os.execve(
            sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | MALLOC_SETTINGS
        )


def separate_compiler_caches() -> None:
    """Inductor would reuse code made for another ATEN_CPU_CAPABILITY, and compute garbage."""
    capability = torch.backends.cpu.get_cpu_capability().replace(" ", "")
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(Path(cache_dir(), capability))


def load_sleef() -> None:
    """conda-forge's torch.compile silently emits scalar code unless Sleef's symbols are global."""
    library = Path(sys.prefix, "lib", "libsleef.so")
    if library.exists():
        ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)


def check_vectorised(side: str, compiled_call: Callable[[], object]) -> None:
    """Every long loop nest must step by whole vectors. This drops all earlier compilations."""
    _, sources = run_and_get_code(compiled_call)
    nests: list[list[tuple[int, int]]] = []
    for index, bound, stride in LOOP.findall("\n".join(sources)):
        if index == "0":
            nests.append([])
        nests[-1].append((int(bound), int(stride)))
    long_nests = [nest for nest in nests if math.prod(bound for bound, _ in nest) >= LONG_LOOP]
    if not long_nests or any(all(stride == 1 for _, stride in nest) for nest in long_nests):
        raise UnfairError(f"{side} is not vectorised; TORCH_LOGS=output_code shows its code")


def check_agreement(side: str, results: tuple[Tensor, ...], expected: tuple[Tensor, ...]) -> None:
    for index, (result, exact) in enumerate(zip(results, expected, strict=True)):
        info = torch.finfo(result.dtype)
        allowed = max(TOLERANCE, info.eps) * exact.abs().max().item() + info.tiny * info.eps
        error = (result.reshape_as(exact) - exact).abs().max().item()
        if not error <= allowed:
            raise UnfairError(
                f"{side}: result {index} is {error:.3g} from the float64 formula, "
                f"but {allowed:.3g} is allowed"
            )
