"""The most memory that a call holds at once."""

import ctypes
import re
from collections.abc import Callable
from pathlib import Path

import torch


def _status(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found is not None
    return int(found[1]) * 1024


def peak_bytes(call: Callable[[], object], device: torch.device) -> int:
    """Beyond what was held before. On the CPU it counts every page touched, not tensors alone."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    before = _status("VmRSS")
    call()
    return _status("VmHWM") - before
