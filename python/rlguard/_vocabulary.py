"""Operations on logits, whose last dimension is the vocabulary.

-inf, or the dtype's lowest finite value, is a banned token. Masks, ``valid`` and healths have one
entry for each row. A skipped row's result is NaN, and a masked row's is 0.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from rlguard._health import Health
from rlguard._library import call, numbers_or_tensors, ops
from rlguard._results import Guarded, OnNonfinite, Sampled, TokenLogProbs
from rlguard._shards import group_name

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def _score(
    op: Any, *args: Tensor | None, temperature: float | Tensor, **options: Any
) -> TokenLogProbs:
    value, entropy, health, valid, *_ = call(
        op, *args, **numbers_or_tensors(temperature=temperature), **options
    )
    return TokenLogProbs(value, entropy if options["entropy"] else None, valid, Health(health))


def token_log_probs(
    logits: Tensor,
    tokens: Tensor,
    mask: Tensor | None = None,
    *,
    temperature: float | Tensor = 1.0,
    ignore_index: int = -100,
    entropy: bool = True,
    inplace_backward: bool = False,
    on_nonfinite: OnNonfinite = "guard",
    group: ProcessGroup | None = None,
    shard: tuple[int, int] | None = None,
) -> TokenLogProbs:
    """The log-prob of each row's token, and the row's entropy, from one read of the logits.

    A token that is out of range or banned is bad. A greedy row (temperature <= 0) is scored at 1.
    With ``inplace_backward``, the backward pass writes the gradient over the logits.

    With a ``group``, each rank holds a part of every row's logits, and all get the whole row's
    results. ``shard`` is this rank's first token and the size of the vocabulary; by default the
    parts are equal.
    """
    return _score(
        ops.token_log_probs.default,
        logits,
        tokens,
        mask,
        temperature=temperature,
        ignore_index=ignore_index,
        entropy=entropy,
        inplace_backward=inplace_backward,
        on_nonfinite=on_nonfinite,
        group=group_name("token_log_probs", group),
        shard=list(shard) if isinstance(shard, tuple) else shard,
    )


def linear_token_log_probs(
    hidden: Tensor,
    weight: Tensor,
    tokens: Tensor,
    mask: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    temperature: float | Tensor = 1.0,
    ignore_index: int = -100,
    entropy: bool = True,
    chunk_size: int | None = None,
    on_nonfinite: OnNonfinite = "guard",
) -> TokenLogProbs:
    """:func:`token_log_probs` of ``hidden @ weight.T + bias``, ``chunk_size`` rows at a time."""
    overloads = ops.linear_token_log_probs
    return _score(
        overloads.default if bias is None else overloads.bias,
        hidden,
        weight,
        *(() if bias is None else (bias,)),
        tokens,
        mask,
        temperature=temperature,
        ignore_index=ignore_index,
        entropy=entropy,
        chunk_size=chunk_size,
        on_nonfinite=on_nonfinite,
    )


def _divergence(op: Any, *args: Tensor | None, on_nonfinite: OnNonfinite) -> Guarded:
    value, health, valid, *_ = call(op, *args, on_nonfinite=on_nonfinite)
    return Guarded(value, valid, Health(health))


def categorical_kl(
    p_logits: Tensor,
    q_logits: Tensor,
    mask: Tensor | None = None,
    *,
    on_nonfinite: OnNonfinite = "guard",
) -> Guarded:
    """KL(p || q) for each row. Differentiable in both, any number of times."""
    return _divergence(
        ops.categorical_kl.default, p_logits, q_logits, mask, on_nonfinite=on_nonfinite
    )


def categorical_js(
    p_logits: Tensor,
    q_logits: Tensor,
    mask: Tensor | None = None,
    *,
    on_nonfinite: OnNonfinite = "guard",
) -> Guarded:
    """The Jensen-Shannon divergence for each row. Differentiable in both, any number of times."""
    return _divergence(
        ops.categorical_js.default, p_logits, q_logits, mask, on_nonfinite=on_nonfinite
    )


def sample(
    logits: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor | None = None,
    top_p: float | Tensor | None = None,
    min_p: float | Tensor | None = None,
    generator: torch.Generator | None = None,
    fallback_token: int = 0,
    on_nonfinite: OnNonfinite = "guard",
) -> Sampled:
    """Draws a token from each row. Each of the first four settings may hold a value per row.

    A temperature <= 0 is greedy, and a ``top_k`` of 0 or -1 keeps all. Tokens with equal logits
    pass or fail a filter together. A bad row gets ``fallback_token``.
    """
    settings = numbers_or_tensors(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
    value, log_prob, valid, health = call(
        ops.sample.default,
        logits,
        **settings,
        generator=generator,
        fallback_token=fallback_token,
        on_nonfinite=on_nonfinite,
    )
    return Sampled(value, log_prob, valid, Health(health))
