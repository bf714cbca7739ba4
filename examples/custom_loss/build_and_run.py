"""Builds huber.h against the installed rlguard, and calls it. Needs ninja."""

from pathlib import Path

import torch
from torch.utils import cpp_extension

import rlguard

here = Path(__file__).parent
cpp_extension.load("huber", **rlguard.loss_extension(here / "huber.h", here / "huber.cpp"))
huber_loss = rlguard.custom_loss("huber_loss")

values = torch.tensor([[0.5, 4.0, 1.0], [2.0, 0.0, 0.0]], requires_grad=True)
targets = torch.tensor([[0.0, 0.0, torch.nan], [2.0, -torch.inf, -torch.inf]])
mask = torch.tensor([[True, True, True], [True, False, False]])

loss = huber_loss(values, targets, mask, delta=2.0)
loss.value.backward()
print(loss.health)
print(rlguard.to_numbers({"loss": loss.value, **loss.metrics}), values.grad, sep="\n")
