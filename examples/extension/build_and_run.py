"""Builds grpo_loss.cpp against the installed rlguard, and backpropagates. Needs ninja."""

from pathlib import Path

import torch
from torch.utils import cpp_extension

import rlguard

cpp_extension.load(
    "my_trainer",
    [str(Path(__file__).with_name("grpo_loss.cpp"))],
    extra_cflags=["-std=c++20"],
    extra_include_paths=rlguard.include_paths(),
    extra_ldflags=[*(f"-L{path}" for path in rlguard.library_paths()), "-lrlguard"],
    is_python_module=False,
)

logits = torch.randn(4, 6, 50, requires_grad=True)
tokens, mask = torch.randint(50, (4, 6)), torch.ones(4, 6)
old_log_probs = rlguard.token_log_probs(logits.detach(), tokens).value
old_log_probs[1, 2] = torch.nan
rewards = torch.tensor([1.0, 0.0, 0.0, 1.0])

loss, health = torch.ops.my_trainer.grpo_loss(logits, tokens, old_log_probs, rewards, mask, 2)
loss.backward()
print(rlguard.Health(health))
print("tokens with a finite, nonzero gradient:", int((logits.grad.norm(dim=-1) > 0).sum()))
