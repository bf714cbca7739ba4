"""Times the CUDA hot paths beside a copy, eager PyTorch, torch.compile, Liger and FlashInfer.

Each row of Markdown is printed as soon as it is measured. Only ratios from one run are comparable.
"""

import argparse
import importlib.metadata
import sys
from importlib.util import find_spec

import torch
from torch import Tensor

from bench.gpu.workloads import COMPILED, EAGER, FLASHINFER, LIGER, RLGUARD, Case, Side, workloads
from bench.speed.fairness import UnfairError
from bench.speed.timing import Timer

PEERS = (EAGER, COMPILED, LIGER, FLASHINFER)
COPY_BYTES = 2**30
ROUNDS = 7


def _tensors(results: object) -> tuple[Tensor, ...]:
    return results if isinstance(results, tuple) else (results,)


def check_agreement(name: str, peer: Side, expected: tuple[Tensor, ...]) -> None:
    for index, (theirs, ours) in enumerate(zip(_tensors(peer()), expected, strict=True)):
        allowed = max(1e-3, 2 * torch.finfo(theirs.dtype).eps) * ours.abs().max()
        if not (theirs - ours).abs().max() <= allowed:
            raise UnfairError(f"{name} and rlguard disagree on result {index}")


def measure(case: Case, copy: Side, timer: Timer) -> list[str]:
    sides = {(name, k): form for name, forms in case.peers.items() for k, form in enumerate(forms)}
    if case.agree:
        expected = _tensors(case.ours())
        for (name, _), peer in sides.items():
            check_agreement(name, peer, expected)
    timings = timer.measure({RLGUARD: case.ours, "copy": copy, **sides})
    ours = timings[RLGUARD]
    copy_speed = 2 * COPY_BYTES / timings["copy"].median
    cells = [
        f"{ours.median * 1e6:.0f} ±{ours.spread:.0%}",
        f"{case.bytes_moved / ours.median / copy_speed:.0%}",
    ]
    for peer in PEERS:
        times = [timings[side].median for side in sides if side[0] == peer]
        cells.append(f"{min(times) / ours.median:.2f}x" if times else "")
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", metavar="NAME", help="part of a name, such as PPO")
    only = parser.parse_args().only.lower()
    chosen = {name: make for name, make in workloads() if only in name.lower()}
    if not chosen:
        parser.error("\n  ".join([f"--only {only!r} is part of none of:", *dict(workloads())]))
    if not torch.cuda.is_available():
        parser.error("torch sees no GPU")

    timer = Timer(torch.device("cuda"), ROUNDS)
    source, target = torch.randn(2, COPY_BYTES // 4, device="cuda")
    copy_time = timer.measure({"copy": lambda: target.copy_(source)})["copy"].median
    packages = {"liger_kernel": "liger-kernel", "flashinfer": "flashinfer-python"}
    versions = [f"{p} {importlib.metadata.version(p)}" for m, p in packages.items() if find_spec(m)]
    print(torch.cuda.get_device_name(), f"torch {torch.__version__}", *versions, sep="; ")
    print(f"A copy reads and writes {2 * COPY_BYTES / copy_time / 1e12:.2f} TB/s.\n")
    print("| Work | µs | Of a copy's speed |", " | ".join(PEERS), "|")
    print("|---" * (3 + len(PEERS)) + "|")
    for name, make in chosen.items():
        torch.manual_seed(0)
        torch.compiler.reset()
        try:
            cells = measure(make(), lambda: target.copy_(source), timer)
        except UnfairError as error:
            sys.exit(f"no result for {name}: {error}")
        print("|", " | ".join([name, *cells]), "|", flush=True)


if __name__ == "__main__":
    main()
