"""Trains a small language model with TRL's GRPOTrainer and with rlguard's, and plots both.

On clean data the two follow each other. Then faults are planted: NaN reference log-probs, as from a
float16 copy of the model, an infinite reward, and a flipped bit in a gradient.

Needs `pip install trl matplotlib`. Exits nonzero unless the clean losses agree and only rlguard's
run survives the faults.
"""

import argparse
import math
import statistics
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
import trl
from datasets import Dataset

import rlguard.trl

PROMPTS = ["The answer is", "In the year", "It costs about", "The total was", "She counted", "Page"]
FIRST_FAULT = 8
AGREEMENT = 1e-3


def digits(completions: list[str], **_: Any) -> list[float]:
    """The share of a completion's characters that are digits."""
    return [sum(map(str.isdigit, text)) / max(len(text), 1) for text in completions]


class PlantedFaults:
    """Goes before either trainer's class. From FIRST_FAULT on, the three faults take turns."""

    state: Any

    def _is_turn_of(self, fault: int) -> bool:
        return self.state.global_step >= FIRST_FAULT and self.state.global_step % 4 == fault

    def _calculate_rewards(self, *args: Any) -> torch.Tensor:
        rewards = super()._calculate_rewards(*args)
        if self._is_turn_of(1):
            rewards[0] = math.inf
        return rewards

    def _generate_and_score_completions(self, inputs: Any) -> dict[str, Any]:
        batch = super()._generate_and_score_completions(inputs)
        if self._is_turn_of(0):
            batch["ref_per_token_logps"][0, 0] = math.nan
        return batch

    def training_step(self, model: Any, *args: Any) -> torch.Tensor:
        loss = super().training_step(model, *args)
        if self._is_turn_of(2):
            next(model.parameters()).grad.view(torch.int32)[7, 7] ^= 1 << 30
        return loss


@dataclass(frozen=True)
class Run:
    losses: list[float]
    rewards: list[float]
    survived: bool


def train(trainer_class: type, model: str, steps: int, faults: bool) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        config = trl.GRPOConfig(
            output_dir=folder,
            max_steps=steps,
            learning_rate=2e-5,
            lr_scheduler_type="constant",
            beta=0.04,
            per_device_train_batch_size=8,
            num_generations=4,
            max_completion_length=6,
            logging_steps=1,
            logging_nan_inf_filter=False,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            use_cpu=not torch.cuda.is_available(),
            bf16=False,
            gradient_checkpointing=False,
            model_init_kwargs={"dtype": torch.float32},
        )
        if faults:
            # The faults come from below the guarded trainer, as they would from TRL's own code.
            faulty = type("Faulty", (PlantedFaults, trl.GRPOTrainer), {})
            trainer_class = (
                faulty
                if trainer_class is trl.GRPOTrainer
                else type("Guarded", (trainer_class, faulty), {})
            )
        trainer = trainer_class(model, digits, config, Dataset.from_dict({"prompt": PROMPTS * 10}))
        trainer.remove_callback(transformers.PrinterCallback)
        try:
            trainer.train()
        except RuntimeError as error:
            print(f"  the run stopped: {str(error).splitlines()[0]}")
    logs = [entry for entry in trainer.state.log_history if "reward" in entry]
    finite = all(parameter.isfinite().all() for parameter in trainer.model.parameters())
    return Run(
        [e["loss"] for e in logs], [e["reward"] for e in logs], finite and len(logs) == steps
    )


def plot(runs: dict[tuple[str, bool], Run], model: str, path: Path) -> None:
    import matplotlib.pyplot as plt

    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.2), layout="constrained")
    for name, style in (
        ("TRL", {"color": "#999999", "linewidth": 4}),
        ("rlguard", {"color": "#0b62a4"}),
    ):
        left.plot(runs[name, False].losses, label=name, **style)
        faulty = runs[name, True]
        right.plot(faulty.rewards, label=name, **style)
        if not faulty.survived:
            end = (len(faulty.rewards) - 1, faulty.rewards[-1])
            right.plot(*end, "x", color="#b3261e", markersize=10, label=f"{name}'s weights are NaN")
    right.axvline(FIRST_FAULT, color="#b3261e", linewidth=0.8, linestyle=":", label="first fault")
    left.set(title="Clean data", xlabel="step", ylabel="loss")
    right.set(title="With planted faults", xlabel="step", ylabel="mean reward")
    figure.legend(
        *right.get_legend_handles_labels(), frameon=False, loc="outside lower center", ncols=4
    )
    for axes in (left, right):
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"GRPO on {model}")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--plot", type=Path, metavar="PNG")
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()

    runs = {}
    for faults in (False, True):
        for name, trainer_class in (("TRL", trl.GRPOTrainer), ("rlguard", rlguard.trl.GRPOTrainer)):
            print(f"{name}, {'with faults' if faults else 'clean'}", flush=True)
            run = runs[name, faults] = train(trainer_class, options.model, options.steps, faults)
            first, last = (statistics.mean(part) for part in (run.rewards[:5], run.rewards[-5:]))
            print(
                f"  {len(run.rewards)} steps; mean reward {first:.2f} at first, {last:.2f} at last"
            )
    if options.plot:
        plot(runs, options.model, options.plot)

    pairs = zip(runs["TRL", False].losses, runs["rlguard", False].losses, strict=True)
    gap = max(abs(theirs - ours) for theirs, ours in pairs)
    print(f"On clean data the losses differ by at most {gap:.2g}.")
    guarded = runs["rlguard", True]
    learned = statistics.mean(guarded.rewards[-5:]) > statistics.mean(guarded.rewards[:FIRST_FAULT])
    if not (gap < AGREEMENT and guarded.survived and learned and not runs["TRL", True].survived):
        sys.exit("That is not what was expected.")


if __name__ == "__main__":
    main()
