"""Gaussian policies, value targets, and the statistics that trainers log."""

from functools import partial

import torch

import rlguard
from bench.peers import textbook_classic as textbook
from bench.speed.data import Data
from bench.speed.operations import Arguments, Operation, read

ATOMS = 255


def _normals(count: int, data: Data) -> Arguments:
    return tuple(data.normal() / 2 for _ in range(count))


def _masked(data: Data) -> Arguments:
    return data.normal(), data.mask()


def _binned(data: Data) -> Arguments:
    x, mask = _masked(data)
    return x, torch.arange(-16, 16, device=x.device) / 4, mask


def _gaussian(name: str, count: int) -> Operation:
    """Each sample's sum is weighted, as by an advantage."""
    ours, usual = getattr(rlguard, name), getattr(textbook, name)
    return Operation(
        f"{name} forward + backward",
        lambda data: (*_normals(count, data), data.normal()[:, 0].contiguous()),
        lambda *x: ours(*x[:-1], sum_last_dim=True).value @ x[-1],
        lambda *x: usual(*x[:-1]).sum(-1) @ x[-1],
        lambda x, *others: (read(x, *others), x.detach().clone()),
        backward=True,
    )


GAUSSIANS = [
    _gaussian("normal_log_prob", 3),
    _gaussian("normal_entropy", 1),
    _gaussian("normal_kl", 4),
]
STATISTICS = [
    Operation(
        "masked_quantile",
        _masked,
        lambda x, mask: rlguard.masked_quantile(x, textbook.QUANTILE, mask).value,
        textbook.quantile,
        read,
    ),
    Operation(
        "masked_logsumexp",
        _masked,
        lambda x, mask: rlguard.masked_logsumexp(x, mask).value,
        textbook.logsumexp,
        read,
    ),
    Operation(
        "explained_variance",
        lambda data: (*data.log_probs(), data.mask()),
        lambda *arguments: rlguard.explained_variance(*arguments).value,
        textbook.explained_variance,
        read,
    ),
    Operation(
        "masked_histogram",
        _binned,
        lambda *arguments: rlguard.masked_histogram(*arguments).value.double(),
        lambda *arguments: textbook.histogram(*arguments).double(),
        read,
    ),
]
N_STEP = Operation(
    "3-step targets",
    partial(_normals, 2),
    lambda *x: rlguard.gae(*x, gamma=textbook.GAMMA, steps=textbook.STEPS).returns,
    textbook.n_step,
    read,
)
RETRACE = Operation(
    "retrace",
    lambda data: (*_normals(2, data), *data.log_probs(), data.normal()),
    lambda *x: rlguard.retrace(*x, gamma=textbook.GAMMA, dim=0).returns,
    textbook.retrace,
    read,
)
TWO_HOT = Operation(
    "two_hot",
    lambda data: (data.normal(),),
    lambda x: rlguard.two_hot(x, textbook.LOW, textbook.HIGH, ATOMS).value,
    lambda x: textbook.two_hot(x, ATOMS),
    read,
)
PROJECTION = Operation(
    "categorical_projection",
    lambda data: (data.normal().softmax(-1), data.normal()[:, 0].contiguous()),
    lambda *x: (
        rlguard.categorical_projection(*x, textbook.GAMMA, textbook.LOW, textbook.HIGH).value
    ),
    textbook.projection,
    read,
)
