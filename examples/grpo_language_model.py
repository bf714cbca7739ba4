"""One GRPO step on a real language model, with the textbook formulas and with rlguard.

Responses are sampled from a float16 distilgpt2, with top-k and mixed temperatures, and rescored in
float32. A finished response is padded with a token that top-k has mostly banned, so the sampler's
own log-probs are padded with -inf. On clean tokens the two steps agree; on the log-probs as the
sampler gave them, only rlguard's leaves a working model.

Needs `pip install transformers`. Exits nonzero if any of that does not hold.
"""

import copy
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerBase

import rlguard

MODEL = "distilbert/distilgpt2"
END_OF_TEXT = "<|endoftext|>"
PROMPTS = [
    "The best way to learn is",
    "My favourite city in Europe is",
    "Scientists have found that",
]
GROUP_TEMPERATURES = [0.0, 0.7, 1.0, 1.3]  # One response to each prompt at each; 0 is greedy.
GROUP_SIZE = len(GROUP_TEMPERATURES)
TOP_K = 20
MAX_TOKENS = 16
CLIP = 0.2
LEARNING_RATE = 1e-4
AGREEMENT = 1e-4


@dataclass(frozen=True)
class Rollout:
    tokens: Tensor  # Prompts, padded on the left, then responses, padded on the right.
    attention: Tensor
    temperatures: Tensor
    log_probs: Tensor  # This and the mask cover the responses alone.
    mask: Tensor

    @property
    def responses(self) -> Tensor:
        return self.tokens[:, -self.mask.shape[1] :]


@dataclass(frozen=True)
class Step:
    loss: float
    gradient: Tensor
    loss_after: float

    @property
    def survived(self) -> bool:
        return bool(self.gradient.isfinite().all()) and math.isfinite(self.loss + self.loss_after)


LossFunction = Callable[[Tensor, Rollout, Tensor], Tensor]


def log_probs_of(tokens: Tensor, logits: Tensor) -> Tensor:
    return logits.log_softmax(-1).gather(-1, tokens[..., None]).squeeze(-1)


def sample(tokenizer: PreTrainedTokenizerBase) -> Rollout:
    """Continues each prompt to the end of its sentence."""
    model: Any = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float16)
    prompts = [prompt for prompt in PROMPTS for _ in range(GROUP_SIZE)]
    encoded = tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt")
    temperatures = torch.tensor(GROUP_TEMPERATURES * len(PROMPTS))
    stops = [tokenizer.encode(text)[0] for text in (".", "!", "?", "\n", END_OF_TEXT)]

    def apply_temperatures(_tokens: Tensor, logits: Tensor) -> Tensor:
        return rlguard.apply_temperature(logits, temperatures).value

    output = model.generate(
        **encoded,
        do_sample=True,
        top_k=TOP_K,
        logits_processor=[apply_temperatures],
        max_new_tokens=MAX_TOKENS,
        eos_token_id=stops,
        pad_token_id=tokenizer.pad_token_id,
        output_scores=True,
        return_dict_in_generate=True,
    )
    responses = output.sequences[:, -len(output.scores) :]
    is_stop = torch.isin(responses, torch.tensor(stops)).long()
    mask = is_stop.cumsum(1) - is_stop == 0
    return Rollout(
        tokens=output.sequences,
        attention=torch.cat([encoded["attention_mask"], mask], 1),
        temperatures=temperatures,
        log_probs=log_probs_of(responses, torch.stack(output.scores, 1)),
        mask=mask,
    )


def rescore(model: nn.Module, rollout: Rollout) -> Tensor:
    """The responses' log-probs at their temperatures; those of greedy ones at 1."""
    attention = rollout.attention[:, :-1]
    logits = model(
        rollout.tokens[:, :-1],
        attention_mask=attention,
        position_ids=(attention.cumsum(1) - 1).clamp(min=0),
        logits_to_keep=rollout.mask.shape[1],
        use_cache=False,
    ).logits
    temperatures = torch.where(rollout.temperatures > 0, rollout.temperatures, 1)
    return log_probs_of(rollout.responses, logits / temperatures[:, None, None])


def reward_brevity(rollout: Rollout) -> Tensor:
    return 1 - rollout.mask.sum(-1) / MAX_TOKENS


def textbook_loss(log_probs: Tensor, rollout: Rollout, rewards: Tensor) -> Tensor:
    groups = rewards.view(-1, GROUP_SIZE)
    advantages = (groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-6)
    advantages = advantages.view(-1, 1)
    ratio = (log_probs - rollout.log_probs).exp()
    losses = -torch.minimum(advantages * ratio, advantages * ratio.clamp(1 - CLIP, 1 + CLIP))
    return (losses * rollout.mask).sum() / rollout.mask.sum()


def guarded_loss(log_probs: Tensor, rollout: Rollout, rewards: Tensor) -> Tensor:
    advantages = rlguard.group_normalize(rewards, GROUP_SIZE).value
    return rlguard.policy_loss(
        log_probs, rollout.log_probs, advantages, rollout.mask, clip_low=CLIP, clip_high=CLIP
    ).value


def take_step(start: nn.Module, loss_function: LossFunction, rollout: Rollout) -> Step:
    """Trains a copy of `start`."""
    model = copy.deepcopy(start)
    rewards = reward_brevity(rollout)
    loss = loss_function(rescore(model, rollout), rollout, rewards)
    torch.autograd.backward(loss)
    torch.optim.SGD(model.parameters(), lr=LEARNING_RATE).step()
    with torch.no_grad():
        loss_after = loss_function(rescore(model, rollout), rollout, rewards)
    gradient = torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])
    return Step(loss.item(), gradient, loss_after.item())


def print_rollout(rollout: Rollout, tokenizer: PreTrainedTokenizerBase) -> None:
    for row, reward in enumerate(reward_brevity(rollout)):
        if row % GROUP_SIZE == 0:
            print(f"\n{PROMPTS[row // GROUP_SIZE]} ...")
        text = tokenizer.decode(rollout.responses[row][rollout.mask[row]])
        print(f"  T={rollout.temperatures[row]:.1f}  reward {reward:.2f}  {text!r}")
    padding = rollout.log_probs[~rollout.mask]
    print(f"\n{padding.isneginf().sum()} of {padding.numel()} padded log-probs are -inf.")


def check_claims(steps: dict[tuple[str, str], Step]) -> bool:
    textbook, guarded = steps["textbook", "0"], steps["rlguard", "0"]
    textbook_inf, guarded_inf = steps["textbook", "-inf"], steps["rlguard", "-inf"]
    loss_error = abs(guarded.loss - textbook.loss) / abs(textbook.loss)
    gradient_error = float(
        (guarded.gradient - textbook.gradient).abs().max() / textbook.gradient.abs().max()
    )
    claims = {
        f"clean: the losses agree (off by {loss_error:.1e})": loss_error < AGREEMENT,
        f"clean: the gradients agree (off by {gradient_error:.1e})": gradient_error < AGREEMENT,
        "-inf padding: the textbook step ruins the model": not textbook_inf.survived,
        "-inf padding: rlguard's step lowers the loss": (
            guarded_inf.survived and guarded_inf.loss_after < guarded_inf.loss
        ),
        "-inf padding: rlguard's loss and gradient are the clean ones, bit for bit": (
            guarded_inf.loss == guarded.loss and torch.equal(guarded_inf.gradient, guarded.gradient)
        ),
    }
    print()
    for claim, holds in claims.items():
        print(f"{'ok' if holds else 'FAILED':7}{claim}")
    return all(claims.values())


def main() -> int:
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL, pad_token=END_OF_TEXT)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    rollout = sample(tokenizer)
    print_rollout(rollout, tokenizer)

    rollouts = {
        "0": replace(rollout, log_probs=rollout.log_probs.masked_fill(~rollout.mask, 0)),
        "-inf": rollout,
    }
    print(f"\n{'':10}{'padding':>8}{'loss':>12}{'gradient norm':>16}{'loss after':>13}")
    steps = {}
    for padding, padded in rollouts.items():
        for name, loss_function in {"textbook": textbook_loss, "rlguard": guarded_loss}.items():
            step = steps[name, padding] = take_step(model, loss_function, padded)
            norm = step.gradient.square().sum().sqrt()
            print(f"{name:10}{padding:>8}{step.loss:12.6f}{norm:16.6f}{step.loss_after:13.6f}")
    return 0 if check_claims(steps) else 1


if __name__ == "__main__":
    sys.exit(main())
