"""Scores `rlguard.explain` and `detect_anomaly` on faults planted in pretrained language models."""

import argparse
import random
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import rlguard
from bench.faults.planted import FAULTS, Stage
from bench.markdown_table import table

MODELS = {
    "EleutherAI/pythia-14m": "gpt_neox.layers.0.input_layernorm",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "model.layers.0.input_layernorm",
}
TEXTS = ["The river was high, and so we took the long road", "Two and two make four"]


def make_stage(name: str, dtype: torch.dtype) -> Stage:
    """The second row is padded, with -inf and NaN in its old log-probs there."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).train()
    model.config.use_cache = False
    tokenizer = AutoTokenizer.from_pretrained(name, pad_token="<|endoftext|>", padding_side="right")
    batch = dict(tokenizer(TEXTS, return_tensors="pt", padding=True))
    batch["embeddings"] = model.get_input_embeddings()(batch["input_ids"]).detach()
    batch["advantages"] = torch.tensor([[1.0], [-0.5]])
    padding = batch["attention_mask"][:, 1:] == 0
    batch["old"] = torch.full(padding.shape, -3.0).masked_fill(padding, -torch.inf)
    batch["old"][-1, -1] = torch.nan
    return Stage(model, batch, MODELS[name])


def loss_of(stage: Stage) -> Tensor:
    """In plain PyTorch, which skips nothing."""
    batch, mask = stage.batch, stage.batch["attention_mask"]
    logits = stage.model(inputs_embeds=batch["embeddings"], attention_mask=mask).logits[:, :-1]
    log_probs = logits.float().log_softmax(-1).gather(-1, batch["input_ids"][:, 1:, None])[..., 0]
    return -((log_probs - batch["old"]).where(mask[:, 1:] > 0, 0) * batch["advantages"]).mean()


def ask_detect_anomaly(stage: Stage) -> tuple[bool, str | None]:
    """Whether it raises, and the module of the node that it names, which it does not tell."""
    scopes: list[str | None] = [None]
    tagged, last = set(), [None]

    def tag(values: object) -> None:
        nodes = [x.grad_fn for x in torch.utils._pytree.tree_leaves(values) if torch.is_tensor(x)]
        while nodes:
            if (node := nodes.pop()) is not None and node not in tagged:
                tagged.add(node)
                node.register_prehook(lambda _, name=scopes[-1]: last.__setitem__(0, name))
                nodes += [following for following, _ in node.next_functions]

    def enter(name: str, _: nn.Module, args: object) -> None:
        tag(args)
        scopes.append(name)

    def leave(_: nn.Module, __: object, output: object) -> None:
        tag(output)
        scopes.pop()

    with ExitStack() as hooks, warnings.catch_warnings(action="ignore"):
        for name, module in stage.model.named_modules():
            hooks.enter_context(module.register_forward_pre_hook(partial(enter, name)))
            hooks.enter_context(module.register_forward_hook(leave, always_call=True))
        hooks.enter_context(torch.autograd.detect_anomaly())
        hooks.callback(stage.model.zero_grad)
        tag(loss := loss_of(stage))
        try:
            loss.backward()
        except RuntimeError:
            return True, last[0]
    return False, None


def timed(call: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return call(), time.perf_counter() - start


def measure(stage: Stage, seeds: range) -> list[str]:
    step = partial(loss_of, stage)
    right = noticed = located = false_alarms = 0
    ratios = []
    for seed in seeds:
        if seed == seeds.start or seed == seeds.start + len(seeds) // 2:
            if seed > seeds.start:
                stage.model.activation_checkpointing_enable()
            plain = min(timed(lambda: step().backward())[1] for _ in range(2))
            stage.model.zero_grad()
            false_alarms += rlguard.explain(step, stage.model).kind != "clean"
        fault = FAULTS[seed * 5 % len(FAULTS)]
        with stage.undo:
            random.seed(seed)
            truth = fault(stage)
            report, seconds = timed(partial(rlguard.explain, step, stage.model))
        with stage.undo:
            random.seed(seed)
            fault(stage)
            raised, module = ask_detect_anomaly(stage)
        ratios.append(seconds / plain)
        right += (report.kind, report.module) == truth
        noticed += raised
        located += raised and module == truth[1]
        found = "" if (report.kind, report.module) == truth else f"; but got {report}"
        print(f"{fault.__name__} in {truth[1]}: {ratios[-1]:.1f}x{found}", file=sys.stderr)
    shares = [f"{count}/{len(seeds)}" for count in (right, noticed, located)]
    times = f"{statistics.median(ratios):.1f}x, {max(ratios):.1f}x"
    return [shares[0], f"{false_alarms}/2", times, *shares[1:]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=len(FAULTS), help="for each model and dtype")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", metavar="NAME", help="part of a model's name")
    options = parser.parse_args()
    rows, first = [], options.seed
    for name in (name for name in MODELS if options.only in name):
        for dtype in (torch.float16, torch.bfloat16):
            seeds = range(first, first + options.faults)
            first += options.faults + len(FAULTS) // 2  # The other half gets checkpointing.
            rows.append([name, str(dtype), *measure(make_stage(name, dtype), seeds)])
    header = ["Model", "dtype", "Right kind and module", "Clean steps blamed"]
    header += ["Time over a step: median, worst", "detect_anomaly raises", "in the right module"]
    print(table(header, rows))


if __name__ == "__main__":
    main()
