"""Tests this node, or shows why a saved step went bad."""

from __future__ import annotations

import argparse
import platform
import sys
import warnings
from pathlib import Path

import torch

from rlguard import _build, _saved_steps
from rlguard._faults import FaultWarning
from rlguard._known_answers import CHECKS, mismatch
from rlguard._library import ops


def _devices() -> list[tuple[torch.device, str]]:
    threads = torch.get_num_threads()
    devices = [
        (torch.device("cpu"), f"{platform.machine()}, {threads} thread{'s' * (threads > 1)}")
    ]
    for index in range(torch.cuda.device_count()):
        devices.append((torch.device("cuda", index), torch.cuda.get_device_name(index)))
    return devices


def _check(device: torch.device, about: str) -> bool:
    failures = [
        f"  {name}: {why}" for name, check in CHECKS.items() if (why := mismatch(check, device))
    ]
    kernels = ops._build_backend_of.default(torch.empty(0, device=device))
    outcome = f"{len(CHECKS) - len(failures)} of {len(CHECKS)} checks passed"
    print(f"{device} ({about}), {kernels} kernels: {outcome}", *failures, sep="\n", flush=True)
    return not failures


def _check_node() -> int:
    print(f"rlguard in {_build.LIBRARY}, on torch {torch.__version__}")
    built = {k: v for k, v in _build.description().items() if not k.endswith("_flags")}
    print("built with", "; ".join(f"{k}: {v or 'none'}" for k, v in built.items()))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FaultWarning)  # The checks plant bad values.
        passed = [_check(device, about) for device, about in _devices()]
    print("ok" if all(passed) else "FAILED: this node computes wrong answers, or cannot compute")
    return 0 if all(passed) else 1


def main(arguments: list[str] | None = None) -> int:
    """Gives the exit status."""
    manual = f"The manual begins at {Path(__file__).parent / 'share/doc/rlguard/README.md'}"
    parser = argparse.ArgumentParser(prog="python -m rlguard", description=__doc__, epilog=manual)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("check", help="run known-answer tests on the CPU and each GPU")
    explain = commands.add_parser("explain", help="print the report of each saved step")
    explain.add_argument("folder", type=Path, help="the `save_to` of a guard, or one file in it")
    options = parser.parse_args(arguments)
    if options.command == "check":
        return _check_node()
    try:
        for text in _saved_steps.describe(options.folder):
            print(text)
    except ValueError as error:
        explain.error(str(error))
    return 0


if __name__ == "__main__":
    sys.exit(main())
