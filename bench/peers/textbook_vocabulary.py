"""The unguarded formulas over a vocabulary."""

import torch
from torch import Tensor

TEMPERATURE, TOP_K, TOP_P = 0.7, 50, 0.9


def _scaled(logits: Tensor) -> Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32)) / TEMPERATURE


def token_log_probs(logits: Tensor, tokens: Tensor) -> Tensor:
    """The log-probs plus the entropies, so that backward starts from both."""
    log_probs = _scaled(logits).log_softmax(-1)
    return (
        log_probs.gather(-1, tokens[:, None])[:, 0] - (log_probs.exp() * log_probs).sum(-1)
    ).sum()


def token_log_probs_by_logsumexp(logits: Tensor, tokens: Tensor) -> Tensor:
    """`token_log_probs` without the log-probs of the tokens that were not picked."""
    scaled = _scaled(logits)
    normalizer = scaled.logsumexp(-1)
    entropy = normalizer - (scaled.softmax(-1) * scaled).sum(-1)
    return (scaled.gather(-1, tokens[:, None])[:, 0] - normalizer + entropy).sum()


def categorical_kl(p_logits: Tensor, q_logits: Tensor) -> Tensor:
    log_p, log_q = p_logits.log_softmax(-1), q_logits.log_softmax(-1)
    return (log_p.exp() * (log_p - log_q)).sum()


def _draw(filtered: Tensor, logits: Tensor, order: Tensor) -> Tensor:
    """Draws differ, so this gives the log of the weight that was kept, which does not."""
    log_probs = filtered.log_softmax(-1)
    drawn = log_probs.exp().multinomial(1)
    return (_scaled(logits.gather(-1, order.gather(-1, drawn))) - log_probs.gather(-1, drawn))[:, 0]


def sample_top_p(logits: Tensor) -> Tensor:
    ordered, order = _scaled(logits).sort(-1)
    dropped = ordered.softmax(-1).cumsum(-1) <= 1 - TOP_P
    return _draw(ordered.masked_fill(dropped, -torch.inf), logits, order)


def sample_top_k(logits: Tensor) -> Tensor:
    best, order = _scaled(logits).topk(TOP_K)
    return _draw(best, logits, order)
