"""The usual formulas of the preference, distillation and rarer policy losses, with no guard."""

import math

import torch
from torch import Tensor
from torch.nn.functional import huber_loss, logsigmoid

BETA, CLIP, COV_SHARE, SOFTCAP, JS_BETA = 0.1, 0.2, 2e-4, 30.0, 0.8


def _token_mean(x: Tensor, mask: Tensor) -> Tensor:
    return (x * mask).sum() / mask.sum().clamp(min=1)


def _pair_mean(x: Tensor, mask: Tensor) -> Tensor:
    chosen, rejected = mask.bool().any(-1).chunk(2)
    return _token_mean(x, chosen & rejected)


def dpo(log_probs: Tensor, ref: Tensor, mask: Tensor) -> Tensor:
    chosen, rejected = ((log_probs - ref) * mask).sum(-1).chunk(2)
    return _pair_mean(-logsigmoid(BETA * (chosen - rejected)), mask)


def simpo(log_probs: Tensor, mask: Tensor) -> Tensor:
    chosen, rejected = ((log_probs * mask).sum(-1) / mask.sum(-1).clamp(min=1)).chunk(2)
    return _pair_mean(-logsigmoid(BETA * (chosen - rejected) - 0.5), mask)


def dppo_tv(log_probs: Tensor, old: Tensor, advantages: Tensor, mask: Tensor) -> Tensor:
    change = log_probs.exp() - old.exp()
    inside = torch.where(advantages > 0, change <= CLIP, change >= -CLIP)
    ratio = (log_probs - old).clamp(-20, 20).exp().clamp(max=20).detach()
    return _token_mean(-advantages * ratio * log_probs * inside, mask)


def dro(log_probs: Tensor, old: Tensor, advantages: Tensor, mask: Tensor) -> Tensor:
    return _token_mean(BETA / 2 * (log_probs - old).square() - advantages * log_probs, mask)


def kl_cov(log_probs: Tensor, old: Tensor, advantages: Tensor, mask: Tensor) -> Tensor:
    first, second = (x.detach() - _token_mean(x.detach(), mask) for x in (log_probs, advantages))
    terms = (first * second).masked_fill(mask == 0, -math.inf)
    count = max(int(COV_SHARE * int(mask.count_nonzero())), 1)
    selected = terms > terms.flatten().topk(count + 1).values[-1]
    log_ratio = log_probs - old
    return _token_mean(BETA * log_ratio.abs() * selected - advantages * log_ratio.exp(), mask)


def vespo(log_probs: Tensor, old: Tensor, advantages: Tensor, mask: Tensor) -> Tensor:
    total = ((log_probs.detach() - old).clamp(-20, 20) * mask).sum(-1, keepdim=True)
    log = total.clamp(math.log(1e-8), 20)
    positive, negative = ((rate + k * log - rate * log.exp()).exp() for k, rate in ((2, 3), (3, 2)))
    return _token_mean(-positive.where(advantages > 0, negative) * advantages * log_probs, mask)


def huber(values: Tensor, returns: Tensor, mask: Tensor) -> Tensor:
    return _token_mean(huber_loss(values, returns.expand_as(values), reduction="none"), mask)


def _scored(logits: Tensor, tokens: Tensor) -> Tensor:
    return logits.log_softmax(-1).gather(-1, tokens[..., None])[..., 0]


def capped_log_probs(logits: Tensor, tokens: Tensor) -> Tensor:
    return _scored(SOFTCAP * (logits / SOFTCAP).tanh(), tokens)


def allowed_log_probs(logits: Tensor, tokens: Tensor, allowed: Tensor) -> Tensor:
    return _scored(logits.masked_fill(~allowed, -math.inf), tokens)


def listed_log_probs(logits: Tensor, tokens: Tensor, ids: Tensor) -> Tensor:
    """The ids of a row must differ."""
    listed = logits.gather(-1, ids.clamp(min=0)).masked_fill(ids < 0, -math.inf)
    return logits.gather(-1, tokens[..., None])[..., 0] - listed.logsumexp(-1)


def top_k_kl(logits: Tensor, ids: Tensor, teacher: Tensor) -> Tensor:
    return (teacher.exp() * (teacher - logits.log_softmax(-1).gather(-1, ids))).sum(-1)


def generalised_js(p_logits: Tensor, q_logits: Tensor) -> Tensor:
    p, q = p_logits.log_softmax(-1), q_logits.log_softmax(-1)
    mixture = torch.logaddexp(p + math.log(JS_BETA), q + math.log(1 - JS_BETA))
    return (JS_BETA * p.exp() * (p - mixture) + (1 - JS_BETA) * q.exp() * (q - mixture)).sum(-1)


def weighted_baseline(scores: Tensor, weights: Tensor, size: int) -> Tensor:
    scores, weights = scores.view(-1, size), weights.view(-1, size)
    baselines = (scores * weights).sum(-1, keepdim=True) / weights.sum(-1, keepdim=True)
    return (scores - baselines).flatten()
