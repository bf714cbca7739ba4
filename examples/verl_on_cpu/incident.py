"""Runs one verl job twice: as it is, and with VERL_USE_EXTERNAL_MODULES=rlguard.verl.replace.

From the third step on, its rollout engine gives NaN log-probs for a quarter of the responses. Any
arguments override verl's configuration. Exits nonzero if a claim that it prints does not hold.
"""

import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

CLEAN_STEPS = 2
AGREEMENT = 1e-4
SHOWN = ["rollout_corr/kl", "actor/pg_loss", "actor/grad_norm", "critic/score/mean"]
MATH = ("actor/", "critic/", "rollout_corr/", "training/rollout_")
BAD = "rlguard/rollout_log_probs/bad"

Log = list[dict[str, float]]


def run_job(modules: str) -> Log:
    print(f"Running verl with VERL_USE_EXTERNAL_MODULES={modules!r}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        job = subprocess.run(
            [sys.executable, Path(__file__).with_name("job.py"), folder, *sys.argv[1:]],
            env=os.environ | {"VERL_USE_EXTERNAL_MODULES": modules},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        if job.returncode != 0:
            sys.exit(job.stdout[-5000:])
        for line in job.stdout.splitlines():
            if "FaultWarning: " in line:
                print("  ", line.partition("FaultWarning: ")[2])
        steps = map(json.loads, Path(folder, "log.jsonl").read_text().splitlines())
        # JSON has no NaN, so verl writes null.
        return [{k: math.nan if x is None else x for k, x in s["data"].items()} for s in steps]


def math_of(step: dict[str, float]) -> dict[str, float]:
    return {key: x for key, x in step.items() if key.startswith(MATH) and "/perf/" not in key}


def main() -> None:
    plain, guarded = run_job(""), run_job("rlguard.verl.replace")
    print("\nstep", *(f"{key:>23}" for key in SHOWN), "  bad")
    print("    ", *(f"{'plain':>12}{'guarded':>11}" for _ in SHOWN))
    for number, (theirs, ours) in enumerate(zip(plain, guarded, strict=True), 1):
        cells = (f"{theirs[key]:12.4g}{ours[key]:11.4g}" for key in SHOWN)
        print(f"{number:4}", *cells, f"{ours[BAD]:5.0f}")

    def score(steps: Log) -> float:
        return statistics.mean(step["critic/score/mean"] for step in steps)

    faulty = math_of(plain[CLEAN_STEPS])
    spoiled = sum(map(math.isnan, faulty.values()))
    gaps = [
        abs(x - ours[key]) / max(abs(x), 1)
        for theirs, ours in zip(plain[:CLEAN_STEPS], guarded, strict=False)
        for key, x in math_of(theirs).items()
    ]
    claims = {
        f"on clean data the two agree in all {len(faulty)} metrics, within {max(gaps):.1g}": all(
            gap < AGREEMENT for gap in gaps
        ),
        f"then {spoiled} of plain verl's are NaN, and it takes no further step": all(
            math.isnan(step["actor/grad_norm"]) for step in plain[CLEAN_STEPS:]
        ),
        "the guarded job has no NaN, skips no step, and counts the bad tokens": all(
            all(map(math.isfinite, math_of(step).values()))
            and step["actor/rlguard/skipped_step"] == 0 < step[BAD]
            for step in guarded[CLEAN_STEPS:]
        ),
        f"it ends with a score of {score(guarded[-4:]):.2f}, and plain verl with "
        f"{score(plain[-4:]):.2f}": score(guarded[-4:]) > score(plain[-4:]),
    }
    print()
    for claim, holds in claims.items():
        print("ok    " if holds else "FAILED", claim)
    sys.exit(not all(claims.values()))


if __name__ == "__main__":
    main()
