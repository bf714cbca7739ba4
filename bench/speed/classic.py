"""Gaussian policies, value targets, and the statistics that trainers log."""

from functools import partial

import torch

import rlguard
from bench.peers import textbook_classic as textbook
from bench.speed.data import Data
from bench.speed.objectives import both_ways
from bench.speed.operations import Arguments, Operation, read

ATOMS = 255


def _normals(count: int, data: Data) -> Arguments:
    return tuple(data.normal() / 2 for _ in range(count))


def _masked(data: Data) -> Arguments:
    return data.normal(), data.mask()


def _binned(data: Data) -> Arguments:
    x, mask = _masked(data)
    return x, torch.arange(-16, 16, device=x.device) / 4, mask


GAUSSIANS = [
    both_ways(
        name,
        partial(_normals, count),
        partial(getattr(rlguard, name), sum_last_dim=True),
        getattr(textbook, name),
    )
    for name, count in (("normal_log_prob", 3), ("normal_entropy", 1), ("normal_kl", 4))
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
    lambda *x: rlguard.retrace(*x, gamma=textbook.GAMMA).returns,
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
