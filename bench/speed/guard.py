"""Times the training step of a language model with `rlguard.guard` and without.

A machine's speed drifts by more than the guard costs. So this adds up the time inside the guard's
own hooks, and sets it beside the rest of the same steps.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoModelForCausalLM

import rlguard
from rlguard import _backward_hooks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--tokens", type=int, nargs="+", default=[256, 1024], help="in a step")
    parser.add_argument("--steps", type=int, default=4)
    options = parser.parse_args()
    inside = 0.0

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            nonlocal inside
            start = time.perf_counter()
            result = function(*args)
            inside += time.perf_counter() - start
            return result

        return call

    _backward_hooks._show = timed(_backward_hooks._show)
    rlguard.Guard._before_step = timed(rlguard.Guard._before_step)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    rlguard.guard(model, optimizer)
    for tokens in options.tokens:
        rounds = []
        for _ in range(1 + options.steps):
            batch = torch.randint(model.config.vocab_size, (tokens // 128, 128))
            inside, start = 0.0, time.perf_counter()
            optimizer.zero_grad()
            model(batch, labels=batch).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            rounds.append((inside, time.perf_counter() - start - inside))
        cost, rest = map(statistics.median, zip(*rounds[1:], strict=True))
        print(f"{tokens} tokens: {cost:.4f} s beside {rest:.2f} s, or {cost / rest:.2%}")


if __name__ == "__main__":
    main()
