"""The preference, distillation and rarer policy losses, and log-probs of adjusted logits."""

import torch
from torch import Tensor

import rlguard
from bench.peers import textbook_objectives as textbook
from bench.speed.data import Data
from bench.speed.operations import Arguments, Formula, Operation, read

LISTED = 64


def _both_ways(name: str, inputs: Formula, guarded: Formula, formula: Formula) -> Operation:
    return Operation(
        f"{name} forward + backward",
        inputs,
        lambda *arguments: guarded(*arguments).value.sum(),
        lambda *arguments: formula(*arguments).sum(),
        lambda x, *others: (read(x, *others), x.detach().clone()),
        backward=True,
    )


def _policy_inputs(data: Data) -> Arguments:
    """The policies are so close that the product of a row's ratios is of order 1."""
    new, old = data.log_probs()
    return new, new + (old - new - 1 / 32) / 16, data.normal(), data.mask()


def _policy(kind: str) -> Operation:
    def guarded(*arguments: Tensor) -> rlguard.Loss:
        return rlguard.policy_loss(*arguments, kind=kind)

    return _both_ways(kind, _policy_inputs, guarded, getattr(textbook, kind))


def _listed(data: Data) -> Arguments:
    logits = 2 * data.normal()
    rows, vocabulary = logits.shape
    ids = (7919 * torch.arange(rows * LISTED, device=logits.device) % vocabulary).view(rows, -1)
    return logits, ids[:, 0].contiguous(), ids


def _allowed(data: Data) -> Arguments:
    logits, tokens, _ = _listed(data)
    return logits, tokens, (logits > 0).scatter(1, tokens[:, None], True)


def _taught(data: Data) -> Arguments:
    logits, _, ids = _listed(data)
    return logits, ids, logits[:, :LISTED].log_softmax(-1)


def _with_support(logits: Tensor, tokens: Tensor, support: Tensor) -> rlguard.TokenLogProbs:
    return rlguard.token_log_probs(logits, tokens, entropy=False, support=support)


ON_TOKENS = [
    *map(_policy, ("dppo_tv", "dro", "kl_cov", "vespo")),
    _both_ways(
        "DPO", lambda d: (*_policy_inputs(d)[:2], d.mask()), rlguard.preference_loss, textbook.dpo
    ),
    _both_ways(
        "SimPO",
        lambda data: (data.log_probs()[0], data.mask()),
        lambda x, mask: rlguard.preference_loss(x, None, mask, kind="simpo"),
        textbook.simpo,
    ),
    _both_ways(
        "Huber value_loss",
        lambda data: (data.normal(), data.normal(), data.mask()),
        lambda values, returns, mask: rlguard.value_loss(values, None, returns, mask, huber=1),
        textbook.huber,
    ),
]
ON_LOGITS = [
    _both_ways(
        "soft-capped log-probs",
        lambda data: _listed(data)[:2],
        lambda *x: rlguard.token_log_probs(*x, entropy=False, softcap=textbook.SOFTCAP),
        textbook.capped_log_probs,
    ),
    _both_ways("log-probs over a mask", _allowed, _with_support, textbook.allowed_log_probs),
    _both_ways("log-probs over 64 ids", _listed, _with_support, textbook.listed_log_probs),
    _both_ways("top_k_kl", _taught, rlguard.top_k_kl, textbook.top_k_kl),
    _both_ways(
        "generalised JS",
        lambda data: (data.normal(), data.normal()),
        lambda p, q: rlguard.categorical_js(p, q, beta=textbook.JS_BETA),
        textbook.generalised_js,
    ),
]
WEIGHTED_BASELINE = Operation(
    "weighted group_normalize",
    lambda data: (data.normal().flatten(), -data.log_probs()[0].flatten(), data.layout.shape[1]),
    lambda x, weights, size: rlguard.group_normalize(x, size, weights=weights, scale=False).value,
    textbook.weighted_baseline,
    read,
)
