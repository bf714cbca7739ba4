"""The scorecard's rarer operations, each beside its usual formula in PyTorch."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import rlguard
from bench.hazards.cases import GROUP_SIZE, VOCABULARY, Batch
from bench.hazards.contestants import Contest, Formula
from bench.peers import textbook_classic as classic
from bench.peers import textbook_objectives as objectives

_TOKENS, _LOGITS = ("tokens",), ("untempered logits",)
_EDGES = torch.arange(8.0, 12.0)


def _contest(
    name: str, reads: tuple[str, ...], leaf: str | None, ours: Formula, usual: Formula
) -> Contest:
    return Contest(name, reads, leaf, usual, {"rlguard": ours, "PyTorch": usual})


def _reduced(
    name: str,
    leaf: str | None,
    ours: Callable[..., object],
    usual: Callable[..., Tensor],
    *fields: str,
) -> Contest:
    """Both take the batch's `fields`, and then its mask."""

    def arguments(b: Batch) -> list[Tensor]:
        return [getattr(b, field) for field in (*fields, "mask")]

    return _contest(
        name, _TOKENS, leaf, lambda b: ours(*arguments(b)).value, lambda b: usual(*arguments(b))
    )


def _summed(
    name: str,
    reads: tuple[str, ...],
    leaf: str | None,
    ours: Callable[[Batch], rlguard.Guarded],
    usual: Formula,
) -> Contest:
    """Of a value for each token, as a trainer would add it up."""

    def guarded(b: Batch) -> Tensor:
        result = ours(b)
        return result.value[result.valid].sum(0)

    def unguarded(b: Batch) -> Tensor:
        values = usual(b)
        return (values * b.mask.view(*b.mask.shape, *[1] * (values.dim() - 2))).sum((0, 1))

    return _contest(name, reads, leaf, guarded, unguarded)


def _tokens(b: Batch) -> Tensor:
    return torch.arange(b.mask.numel()).view_as(b.mask) % 8


def _ids(b: Batch) -> Tensor:
    return torch.arange(16).expand(*b.mask.shape, -1)


def _teacher(b: Batch) -> Tensor:
    return -torch.linspace(1, 9, 16).expand(*b.mask.shape, -1)


def _logits(b: Batch) -> Tensor:
    return b.logits + b.bans


def _true_capped(b: Batch) -> Tensor:
    capped = objectives.SOFTCAP * (b.logits / objectives.SOFTCAP).tanh() + b.bans
    return (capped.log_softmax(-1).gather(-1, _tokens(b)[..., None])[..., 0] * b.mask).sum()


def _retrace(*inputs: Tensor) -> Tensor:
    return classic.retrace(*(x.T for x in inputs)).T


def _true_baseline(b: Batch) -> Tensor:
    good = b.scores.isfinite()
    weights = b.mask.sum(-1) * good
    return objectives.weighted_baseline(b.scores.where(good, 0), weights, GROUP_SIZE) * good


def _on_kept_steps(formula: Callable[..., Tensor], b: Batch, *inputs: Tensor) -> Tensor:
    """With each row's kept steps moved to its front, and zeros after them."""
    order = (b.mask == 0).argsort(dim=-1, stable=True)
    targets = formula(*((x * b.mask).gather(-1, order) for x in inputs))
    return torch.empty_like(targets).scatter(-1, order, targets) * b.mask


_CAPPED = _summed(
    "soft-capped log-probs",
    _LOGITS,
    "logits",
    lambda b: rlguard.token_log_probs(_logits(b), _tokens(b), b.mask, softcap=objectives.SOFTCAP),
    lambda b: objectives.capped_log_probs(_logits(b), _tokens(b)),
)
_POLICY = ("new", "old", "advantages")

CONTESTS = [
    *(
        _reduced(
            kind,
            "new",
            partial(rlguard.policy_loss, kind=kind),
            getattr(objectives, kind),
            *_POLICY,
        )
        for kind in ("dppo_tv", "dro", "kl_cov", "vespo")
    ),
    _reduced("DPO", "new", rlguard.preference_loss, objectives.dpo, "new", "old"),
    _reduced(
        "SimPO",
        "new",
        lambda x, mask: rlguard.preference_loss(x, None, mask, kind="simpo"),
        objectives.simpo,
        "new",
    ),
    _reduced(
        "Huber",
        "new",
        lambda x, y, mask: rlguard.value_loss(x, None, y, mask, huber=1),
        objectives.huber,
        "new",
        "old",
    ),
    _reduced(
        "quantile",
        None,
        lambda x, mask: rlguard.masked_quantile(x, classic.QUANTILE, mask),
        classic.quantile,
        "other",
    ),
    _reduced("logsumexp", "other", rlguard.masked_logsumexp, classic.logsumexp, "other"),
    _reduced(
        "explained variance",
        None,
        rlguard.explained_variance,
        classic.explained_variance,
        "new",
        "old",
    ),
    _reduced(
        "histogram",
        None,
        lambda x, mask: rlguard.masked_histogram(x, _EDGES, mask),
        lambda x, mask: classic.histogram(x, _EDGES, mask),
        "other",
    ),
    _summed(
        "Gaussian log-prob",
        _TOKENS,
        "new",
        lambda b: rlguard.normal_log_prob(b.new, b.old, b.old, b.mask),
        lambda b: classic.normal_log_prob(b.new, b.old, b.old),
    ),
    _summed(
        "Gaussian entropy",
        _TOKENS,
        "new",
        lambda b: rlguard.normal_entropy(b.new, b.mask),
        lambda b: classic.normal_entropy(b.new),
    ),
    _summed(
        "Gaussian KL",
        _TOKENS,
        "new",
        lambda b: rlguard.normal_kl(b.other, b.new, b.other, b.old, b.mask),
        lambda b: classic.normal_kl(b.other, b.new, b.other, b.old),
    ),
    _summed(
        "two-hot",
        _TOKENS,
        None,
        lambda b: rlguard.two_hot(b.new, classic.LOW, classic.HIGH, 21, b.mask),
        lambda b: classic.two_hot(b.new, 21),
    ),
    _summed(
        "categorical projection",
        _TOKENS,
        None,
        lambda b: rlguard.categorical_projection(
            _teacher(b).softmax(-1), b.new, classic.GAMMA, classic.LOW, classic.HIGH, b.mask
        ),
        lambda b: classic.projection(_teacher(b).softmax(-1).to(b.new.dtype), b.new),
    ),
    Contest(_CAPPED.name, _LOGITS, "logits", _true_capped, _CAPPED.sides),
    _summed(
        "log-probs over a support",
        _LOGITS,
        "logits",
        lambda b: rlguard.token_log_probs(_logits(b), _tokens(b), b.mask, support=_ids(b)),
        lambda b: objectives.allowed_log_probs(
            _logits(b), _tokens(b), torch.arange(VOCABULARY) < 16
        ),
    ),
    _summed(
        "top-k KL",
        _LOGITS,
        "logits",
        lambda b: rlguard.top_k_kl(_logits(b), _ids(b), _teacher(b), b.mask),
        lambda b: objectives.top_k_kl(_logits(b), _ids(b), _teacher(b)),
    ),
    _summed(
        "generalised JS",
        _LOGITS,
        "logits",
        lambda b: rlguard.categorical_js(
            _logits(b), _logits(b) / 2, b.mask, beta=objectives.JS_BETA
        ),
        lambda b: objectives.generalised_js(_logits(b), _logits(b) / 2),
    ),
    Contest(
        "weighted baseline",
        ("scores",),
        None,
        _true_baseline,
        {
            "rlguard": lambda b: (
                rlguard.group_normalize(
                    b.scores, GROUP_SIZE, weights=b.mask.sum(-1), scale=False
                ).value
            ),
            "PyTorch": lambda b: objectives.weighted_baseline(b.scores, b.mask.sum(-1), GROUP_SIZE),
        },
    ),
    _contest(
        "3-step targets",
        _TOKENS,
        None,
        lambda b: (
            rlguard.gae(
                b.other,
                b.old,
                b.mask,
                gamma=classic.GAMMA,
                steps=classic.STEPS,
                on_nonfinite="skip",
            ).returns
        ),
        lambda b: _on_kept_steps(classic.n_step, b, b.other, b.old),
    ),
    _contest(
        "Retrace",
        _TOKENS,
        None,
        lambda b: (
            rlguard.retrace(
                b.other,
                b.old,
                b.new,
                b.old,
                b.new,
                b.mask,
                gamma=classic.GAMMA,
                on_nonfinite="skip",
            ).returns
        ),
        lambda b: _on_kept_steps(_retrace, b, b.other, b.old, b.new, b.old, b.new),
    ),
]
