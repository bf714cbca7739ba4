"""Static figures of the hot CUDA kernels, read from their sm_90 code. None of them is a timing.

It exits with 1 if a kernel has too little in flight, or too much to do, to keep up with an H100's
memory.
"""

import argparse
import sys
from dataclasses import dataclass
from pathlib import Path

from bench.gpu import sass
from bench.markdown_table import table

ARCHITECTURE = "sm_90"
BLOCK, REGISTERS, THREADS, SHARED_BYTES = 256, 65_536, 2048, 228 * 1024  # The last three per SM.
# 132 SMs issue for 128 threads in each cycle at 1.98 GHz, while a copy moves 3 TB/s.
INSTRUCTIONS_PER_BYTE = 132 * 128 * 1.98e9 / 3e12
# Each SM's share of 3 TB/s over a latency of 0.7 us, twice, since warps also spend time computing.
BYTES_IN_FLIGHT = 2 * 3e12 / 132 * 0.7e-6


@dataclass(frozen=True)
class HotKernel:
    """The bytes are those of one thread in one turn of the loop, for the narrowest usual input."""

    work: str
    name: str
    read: int
    written: int = 0


HOT_KERNELS = [
    HotKernel("token_log_probs, bfloat16", "dense_kernel<TokenLogProbs, 8>", 64),
    HotKernel("its backward", "dense_kernel<TokenLogProbsGradient, 8>", 64, 64),
    HotKernel("PPO, float32", "dense_kernel<TokenLoss<Ppo>, 4>", 104),
    HotKernel("its backward", "dense_kernel<TokenLossGradient<Ppo>, 4>", 104, 32),
    HotKernel("masked_stats, float32", "dense_kernel<Stats, 4>", 160),
    HotKernel("apply_temperature, bfloat16", "dense_kernel<Temperature, 8>", 64, 64),
    HotKernel("gradient scan, any dtype", "norm_kernel", 64),
    HotKernel("gradient clip, any dtype", "rescale_kernel", 64, 64),
    HotKernel("sample, bfloat16", "tile_kernel<BFloat16Bits>", 64),
]


def resident_threads(kernel: sass.Kernel) -> int:
    by_registers = REGISTERS // (-(-kernel.registers // 8) * 8 * BLOCK)
    by_shared_memory = SHARED_BYTES // (kernel.shared_bytes + 1024)
    return min(by_registers * BLOCK, by_shared_memory * BLOCK, THREADS)


def judge(
    hot: HotKernel, kernel: sass.Kernel, code: list[sass.Instruction]
) -> tuple[list[str], list[str]]:
    """A row of the table, and the budgets that it passes."""
    # A kernel for any dtype has a loop for each, and that for float64 is not judged.
    paths = sorted(sass.hot_paths(code), key=lambda path: any(i.is_float64 for i in path))
    if len(paths) > 1:
        paths.pop()
    if not paths:
        return [hot.work, *[""] * 6], ["has no loop with 16-byte loads"]
    per_byte = max(map(len, paths)) / (hot.read + hot.written)
    local = max(sum(i.is_local for i in path) for path in paths)
    threads = resident_threads(kernel)
    faults = {
        "takes too many instructions for each byte": per_byte > INSTRUCTIONS_PER_BYTE,
        "has too few bytes in flight": threads * hot.read < BYTES_IN_FLIGHT,
        "uses local memory in its loop": local > 0,
        "computes in float64 in its loop": any(i.is_float64 for path in paths for i in path),
    }
    row = [
        hot.work,
        str(kernel.registers),
        str(local),
        f"{threads / THREADS:.0%}",
        "16",
        f"{threads * hot.read / 1024:.0f}",
        f"{per_byte:.1f}",
    ]
    return row, [fault for fault, found in faults.items() if found]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", type=Path)
    library = parser.parse_args().library
    kernels = {kernel.name: kernel for kernel in sass.kernels_in(library, ARCHITECTURE)}
    if missing := [hot.name for hot in HOT_KERNELS if hot.name not in kernels]:
        sys.exit(f"{library} has no {ARCHITECTURE} code for {missing[0]}")
    code = sass.instructions_of(library, ARCHITECTURE, [kernels[hot.name] for hot in HOT_KERNELS])

    rows, faults = [], []
    for hot in HOT_KERNELS:
        row, own = judge(hot, kernels[hot.name], code[kernels[hot.name]])
        rows.append(row)
        faults += [f"{hot.name} {fault}" for fault in own]
    header = [
        "Kernel",
        "Registers",
        "Spills in the loop",
        "Occupancy",
        "Bytes a load",
        f"KB in flight (least {BYTES_IN_FLIGHT / 1024:.0f})",
        f"Instructions a byte (most {INSTRUCTIONS_PER_BYTE:.1f})",
    ]
    print(f"Static figures for {ARCHITECTURE}, not timings.", table(header, rows), sep="\n\n")
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
