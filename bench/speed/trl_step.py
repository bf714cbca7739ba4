"""The time and the peak memory of a whole GRPO step, with TRL's trainer and with rlguard's."""

import argparse
import multiprocessing
import resource
import statistics
import tempfile
import time
from itertools import pairwise

from bench.markdown_table import table


def train(guarded: bool, options: argparse.Namespace) -> tuple[float, float]:
    """The median seconds of a step after the first, and the process's peak in GiB."""
    import torch
    import transformers
    import trl
    from datasets import Dataset

    import rlguard.trl

    ends: list[float] = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            ends.append(time.perf_counter())

    with tempfile.TemporaryDirectory() as folder:
        config = trl.GRPOConfig(
            output_dir=folder,
            max_steps=1 + options.steps,
            per_device_train_batch_size=8,
            num_generations=4,
            max_completion_length=options.tokens,
            generation_kwargs={"min_new_tokens": options.tokens},
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            use_cpu=not torch.cuda.is_available(),
            bf16=False,
            gradient_checkpointing=False,
            model_init_kwargs={"dtype": torch.float32},
        )
        trainer = (rlguard.trl if guarded else trl).GRPOTrainer(
            options.model,
            lambda completions, **_: [float(len(text)) for text in completions],
            config,
            Dataset.from_dict({"prompt": ["The answer is", "In the year"] * 32}),
        )
        trainer.add_callback(Clock())
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    seconds = statistics.median(later - earlier for earlier, later in pairwise(ends))
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=32, help="in each of 8 completions")
    parser.add_argument("--steps", type=int, default=5)
    options = parser.parse_args()
    rows = []
    for name, guarded in (("TRL", False), ("rlguard", True)):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            seconds, peak = pool.apply(train, (guarded, options))
        rows.append([name, f"{seconds:.2f}", f"{peak:.2f}"])
    print(table(["Trainer", "Seconds a step", "Peak GiB"], rows))


if __name__ == "__main__":
    main()
