"""What the default policy, ``"guard"``, reports. All threads share its state."""

from __future__ import annotations

import inspect
import warnings
from pathlib import Path

import torch

from rlguard._library import FaultError, NonFiniteError, call, ops

OWN_FOLDERS = tuple(f"{Path(file).parent}/" for file in (__file__, torch.__file__))


class FaultWarning(RuntimeWarning):
    """The first bad value in an operation's argument, or under a name of a :class:`Monitor`."""


def warn(message: str) -> None:
    """Warns at the first line outside rlguard and torch."""
    level, frame = 1, inspect.currentframe()
    while frame is not None and frame.f_code.co_filename.startswith(OWN_FOLDERS):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, FaultWarning, stacklevel=level)


def _report(message: str, severity: int) -> None:
    if severity > 0:
        raise (FaultError if severity == 1 else NonFiniteError)(message)
    warn(message)


# The operators call this one, so a report has its Python type even from inside a compiled graph.
torch.library.define("rlguard::_report", "(str message, int severity) -> ()")
torch.library.impl("rlguard::_report", "default", _report)


def set_max_bad_calls(calls: int) -> int:
    """So many calls in a row that lose most of their data raise :class:`FaultError`.

    It is 100 at first. Gives the number that it replaces.
    """
    return int(call(ops._faults_set_max.default, calls))


def report_faults() -> None:
    """Makes the reports that have come from a device.

    Every guarded call does so too, so this is for the end of a run, after a synchronisation, and
    for a loop that only replays a CUDA graph.
    """
    ops._faults_report.default()


def reset_faults() -> None:
    """Forgets the streaks, and which warnings were given: for the next run in the same process."""
    ops._faults_reset.default()
