"""The operations that have a formula of a line or two, and those on lists of tensors."""

import math

import torch
from torch import Tensor

import rlguard
from bench.peers import textbook, trl_formulas
from bench.speed.data import Data
from bench.speed.operations import TRL, Arguments, Formula, Operation, read

_WIDTH = 768
_LAYER = [
    3 * _WIDTH**2,
    _WIDTH**2,
    4 * _WIDTH**2,
    4 * _WIDTH**2,
    3 * _WIDTH,
    4 * _WIDTH,
    *[_WIDTH] * 6,
]
GRADIENTS_SHAPE = (12, sum(_LAYER))  # The 144 tensors of twelve transformer layers.


def _gradients(data: Data) -> Arguments:
    return data.normal().flatten().split(_LAYER * 12)


def _eager(
    name: str, inputs: Formula, guarded: Formula, formula: Formula, **options: object
) -> Operation:
    """Its floor only reads, and torch.compile is no side."""
    return Operation(name, inputs, guarded, formula, read, compiled=False, **options)


def _scan_steps(rewards: Tensor, decays: Tensor) -> Tensor:
    total, steps = torch.zeros_like(rewards[:, 0]), []
    for reward, decay in zip(rewards.T.flip(0), decays.T.flip(0), strict=True):
        steps.append(total := reward + decay * total)
    return torch.stack(steps[::-1], 1)


def _vtrace(rewards: Tensor, values: Tensor, log_probs: Tensor, behavior: Tensor) -> Tensor:
    ratio = (log_probs - behavior).exp().clamp(max=1)
    later = torch.cat([values[:, 1:], torch.zeros_like(values[:, :1])], 1)
    errors = ratio * (rewards + textbook.GAMMA * later - values)
    return values + _scan_steps(errors, textbook.GAMMA * ratio)


def _running_normalize(x: Tensor) -> Tensor:
    stats = rlguard.RunningStats(device=x.device)
    stats.update(x)
    return stats.normalize(x).value


def _running_update(x: Tensor) -> tuple[Tensor, Tensor]:
    stats = rlguard.RunningStats(device=x.device)
    stats.update(x)
    return stats.mean, stats.var


def _tanh_normal(u: Tensor, loc: Tensor, scale: Tensor) -> Tensor:
    normal = -(((u - loc) / scale).square()) / 2 - scale.log() - math.log(2 * math.pi) / 2
    return normal - 2 * (math.log(2) - u - torch.nn.functional.softplus(-2 * u))


def _jensen_shannon(p_logits: Tensor, q_logits: Tensor) -> Tensor:
    p, q = p_logits.log_softmax(-1), q_logits.log_softmax(-1)
    middle = torch.logaddexp(p, q) - math.log(2)
    return (p.exp() * (p - middle) + q.exp() * (q - middle)).sum() / 2


def _head_inputs(data: Data) -> Arguments:
    """The layout is the weight's."""
    weight = (data.normal() - 0.5) / 8
    return weight[:256] * 4, weight, torch.arange(256, device=weight.device) * 7


def _head(hidden: Tensor, weight: Tensor, tokens: Tensor, mask: Tensor | None = None) -> Tensor:
    log_probs = (hidden @ weight.T).log_softmax(-1)
    terms = log_probs.gather(-1, tokens[:, None])[:, 0] - (log_probs.exp() * log_probs).sum(-1)
    return (terms if mask is None else terms * mask).sum()


def _guarded_head(*arguments: Tensor) -> Tensor:
    scored = rlguard.linear_token_log_probs(*arguments)
    return (scored.value + scored.entropy).sum()


def _trl_head(hidden: Tensor, weight: Tensor, tokens: Tensor) -> Tensor:
    return sum(trl_formulas.token_log_probs(hidden, weight, None, tokens, 1.0)).sum()


SCAN = _eager(
    "gradient scan",
    _gradients,
    lambda *g: rlguard.scan_tensors(g).total_norm,
    lambda *g: torch.nn.utils.get_total_norm(g),
)
RETURNS = _eager(
    "discounted_returns",
    lambda data: (data.normal(),),
    lambda rewards: rlguard.discounted_returns(rewards, gamma=textbook.GAMMA).value,
    lambda rewards: _scan_steps(rewards, torch.full_like(rewards, textbook.GAMMA)),
)
VTRACE = _eager(
    "vtrace",
    lambda data: (data.normal(), data.normal(), *data.log_probs()),
    lambda *arguments: rlguard.vtrace(*arguments, gamma=textbook.GAMMA).returns,
    _vtrace,
)
SCREEN = _eager(
    "screen",
    lambda data: (*data.log_probs(), data.mask()),
    lambda x, y, mask: rlguard.screen([x, y], mask).valid[0].float(),
    lambda x, y, mask: (x.isfinite() & y.isfinite() & mask.bool())[0].float(),
)
RUNNING_UPDATE = _eager(
    "RunningStats update",
    lambda data: (data.normal(),),
    _running_update,
    lambda x: (x.mean(), x.var(correction=0)),
)
RUNNING_STATS = _eager(
    "RunningStats update + normalize",
    lambda data: (data.normal(),),
    _running_normalize,
    lambda x: (x - x.mean()) / (x.var(correction=0) + 1e-8).sqrt(),
)
LOG1MEXP = _eager(
    "log1mexp",
    lambda data: data.log_probs()[:1],
    lambda x: rlguard.log1mexp(x).value,
    lambda x: (-x.exp()).log1p(),
)
TANH_NORMAL = _eager(
    "tanh_normal_log_prob",
    lambda data: (data.normal(), data.normal(), -data.log_probs()[0]),
    lambda *arguments: rlguard.tanh_normal_log_prob(*arguments).value,
    _tanh_normal,
)
CATEGORICAL_JS = _eager(
    "categorical_js forward + backward",
    lambda data: (data.normal(), data.normal()),
    lambda p, q: rlguard.categorical_js(p, q).value.sum(),
    _jensen_shannon,
    backward=True,
)
LINEAR_LOG_PROBS = _eager(
    "linear_token_log_probs forward + backward",
    _head_inputs,
    _guarded_head,
    _head,
    backward=True,
    peers={TRL: _trl_head} if trl_formulas.INSTALLED else {},
)
HALF_MASKED_HEAD = _eager(
    "linear_token_log_probs forward + backward, half masked",
    lambda data: (*(x := _head_inputs(data)), x[2] % 64 < 32),
    _guarded_head,
    _head,
    backward=True,
)
COPY = _eager("a plain copy", lambda data: (data.normal(),), torch.clone, torch.clone)
RETURNS_ALONG = _eager(
    "discounted_returns",
    lambda data: (data.normal(), data.layout.dim),
    lambda x, dim: rlguard.discounted_returns(x, gamma=textbook.GAMMA, dim=dim).value,
    lambda x, dim: RETURNS.textbook(x.transpose(dim, -1)).transpose(dim, -1),
)
