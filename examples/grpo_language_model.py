"""One GRPO step on a real language model, with the textbook formulas and with rlguard.

Responses are sampled from a float16 distilgpt2 by `rlguard.sample`, with top-k and mixed
temperatures, and rescored in float32. The sampler's log-probs are padded with -inf, as some engines
pad them. With that padding cleaned, the two steps agree; as it came, only rlguard's step leaves a
working model.

Needs `pip install transformers`. Exits nonzero if any of that does not hold.
"""

import copy
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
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


LossFunction = Callable[[Any, Rollout], Tensor]


def positions_of(attention: Tensor) -> Tensor:
    return (attention.cumsum(1) - 1).clamp(min=0)


@torch.no_grad()
def sample(tokenizer: PreTrainedTokenizerBase) -> Rollout:
    """Continues each prompt to the end of its sentence."""
    model: Any = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float16)
    prompts = [prompt for prompt in PROMPTS for _ in range(GROUP_SIZE)]
    encoded = tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt")
    temperatures = torch.tensor(GROUP_TEMPERATURES * len(PROMPTS))
    stops = torch.tensor([tokenizer.encode(text)[0] for text in (".", "!", "?", "\n", END_OF_TEXT)])

    tokens, attention = encoded["input_ids"], encoded["attention_mask"]
    fresh, cache = tokens, None
    going = torch.ones(len(prompts), dtype=torch.bool)
    log_probs = []
    for _ in range(MAX_TOKENS):
        output = model(
            fresh,
            attention_mask=attention,
            position_ids=positions_of(attention)[:, -fresh.shape[1] :],
            past_key_values=cache,
        )
        drawn = rlguard.sample(output.logits[:, -1], temperature=temperatures, top_k=TOP_K)
        going &= drawn.valid
        fresh, cache = drawn.value[:, None], output.past_key_values
        tokens, attention = torch.cat([tokens, fresh], 1), torch.cat([attention, going[:, None]], 1)
        log_probs.append(drawn.log_prob.masked_fill(~going, -torch.inf))
        going &= ~torch.isin(drawn.value, stops)
    mask = attention[:, -MAX_TOKENS:].bool()
    return Rollout(tokens, attention, temperatures, torch.stack(log_probs, 1), mask)


def hidden_states(model: Any, rollout: Rollout) -> Tensor:
    """Those that predict the responses."""
    attention = rollout.attention[:, :-1]
    output = model.base_model(
        rollout.tokens[:, :-1],
        attention_mask=attention,
        position_ids=positions_of(attention),
        use_cache=False,
    )
    hidden: Tensor = output.last_hidden_state
    return hidden[:, -MAX_TOKENS:]


def reward_brevity(rollout: Rollout) -> Tensor:
    return 1 - rollout.mask.sum(-1) / MAX_TOKENS


def textbook_loss(model: Any, rollout: Rollout) -> Tensor:
    temperatures = torch.where(rollout.temperatures > 0, rollout.temperatures, 1)
    logits = model.lm_head(hidden_states(model, rollout)) / temperatures[:, None, None]
    log_probs = logits.log_softmax(-1).gather(-1, rollout.responses[..., None]).squeeze(-1)
    groups = reward_brevity(rollout).view(-1, GROUP_SIZE)
    advantages = (groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-6)
    advantages = advantages.view(-1, 1)
    ratio = (log_probs - rollout.log_probs).exp()
    losses = -torch.minimum(advantages * ratio, advantages * ratio.clamp(1 - CLIP, 1 + CLIP))
    return (losses * rollout.mask).sum() / rollout.mask.sum()


def guarded_loss(model: Any, rollout: Rollout, *, chunked: bool = False) -> Tensor:
    hidden, temperature = hidden_states(model, rollout), rollout.temperatures[:, None]
    if chunked:
        scored = rlguard.linear_token_log_probs(
            hidden,
            model.lm_head.weight,
            rollout.responses,
            rollout.mask,
            temperature=temperature,
            chunk_size=64,
        )
    else:
        scored = rlguard.token_log_probs(
            model.lm_head(hidden),
            rollout.responses,
            rollout.mask,
            temperature=temperature,
            inplace_backward=True,
        )
    advantages = rlguard.group_normalize(reward_brevity(rollout), GROUP_SIZE).value
    return rlguard.policy_loss(
        scored.value, rollout.log_probs, advantages, scored.valid, clip_low=CLIP, clip_high=CLIP
    ).value


LOSSES: dict[str, LossFunction] = {
    "textbook": textbook_loss,
    "rlguard": guarded_loss,
    "chunked": partial(guarded_loss, chunked=True),
}


def take_step(start: nn.Module, loss_function: LossFunction, rollout: Rollout) -> Step:
    """Trains a copy of `start`."""
    model = copy.deepcopy(start)
    loss = loss_function(model, rollout)
    torch.autograd.backward(loss)
    torch.optim.SGD(model.parameters(), lr=LEARNING_RATE).step()
    with torch.no_grad():
        loss_after = loss_function(model, rollout)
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
    textbook = steps["textbook", "0"]
    claims = {
        "textbook, -inf padding: the step ruins the model": not steps["textbook", "-inf"].survived
    }
    for name in ("rlguard", "chunked"):
        clean, padded = steps[name, "0"], steps[name, "-inf"]
        loss_error = abs(clean.loss - textbook.loss) / abs(textbook.loss)
        gradient_error = float(
            (clean.gradient - textbook.gradient).abs().max() / textbook.gradient.abs().max()
        )
        claims |= {
            f"{name}, clean: the textbook's loss (off by {loss_error:.1e})": loss_error < AGREEMENT,
            f"{name}, clean: its gradient (off by {gradient_error:.1e})": gradient_error
            < AGREEMENT,
            f"{name}, -inf padding: the step lowers the loss": padded.survived
            and padded.loss_after < padded.loss,
            f"{name}, -inf padding: the clean loss and gradient, bit for bit": padded.loss
            == clean.loss
            and torch.equal(padded.gradient, clean.gradient),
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
        for name, loss_function in LOSSES.items():
            step = steps[name, padding] = take_step(model, loss_function, padded)
            norm = step.gradient.square().sum().sqrt()
            print(f"{name:10}{padding:>8}{step.loss:12.6f}{norm:16.6f}{step.loss_after:13.6f}")
    return 0 if check_claims(steps) else 1


if __name__ == "__main__":
    sys.exit(main())
