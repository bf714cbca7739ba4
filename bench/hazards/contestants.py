"""Each side's way to do each operation of the scorecard, called as its own trainer calls it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

import rlguard
from bench.hazards.cases import EPISODE, GROUP_SIZE, VOCABULARY, Batch
from bench.peers import textbook
from bench.peers import trl_formulas as trl
from bench.peers import verl_formulas as verl

Formula = Callable[[Batch], Tensor]
SIDES = ("rlguard", "verl", "TRL", "PyTorch")


@dataclass(frozen=True)
class Contest:
    name: str
    reads: tuple[str, ...]
    leaf: str | None  # The field whose gradient is judged too.
    truth: Formula  # Judges rlguard, in float64. Each peer is judged by its own float64 result.
    sides: dict[str, Formula]


def _kept(x: Tensor, b: Batch) -> Tensor:
    """What a trainer would read of a result for each token."""
    return x.where(b.mask.bool(), 0)


def _mean(x: Tensor, b: Batch) -> Tensor:
    return (x * b.mask).sum() / b.mask.sum().clamp(min=1)


def _clipped_loss(log_ratio: Tensor, advantages: Tensor) -> Tensor:
    ratio = log_ratio.exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)


def _gspo(b: Batch) -> Tensor:
    lengths = b.mask.sum(-1, keepdim=True)
    log_ratio = ((b.new - b.old) * b.mask).sum(-1, keepdim=True) / lengths.clamp(min=1)
    return (_clipped_loss(log_ratio, b.advantages) * (lengths > 0)).sum() / (
        lengths > 0
    ).sum().clamp(min=1)


def _k3(log_ratio: Tensor, b: Batch) -> Tensor:
    return _mean(log_ratio.expm1() - log_ratio, b)


def _value_loss(b: Batch) -> Tensor:
    clipped = b.old + (b.new - b.old).clamp(-textbook.CLIP, textbook.CLIP)
    return _mean(torch.maximum((b.new - b.other) ** 2, (clipped - b.other) ** 2), b) / 2


def _whiten(x: Tensor, b: Batch) -> Tensor:
    centred = x - _mean(x, b)
    variance = (centred**2 * b.mask).sum() / (b.mask.sum() - 1).clamp(min=1)
    return _kept(centred / (variance + 1e-8).sqrt(), b)


def _gae(b: Batch) -> Tensor:
    return _kept(textbook.gae(b.other, b.old, b.mask)[1], b)


def _flags(b: Batch) -> tuple[Tensor, Tensor]:
    """`done` and `terminated`."""
    done = (torch.arange(b.mask.shape[1]) % EPISODE == EPISODE - 1).expand_as(b.mask)
    return done, done & b.terminates


def _episode_returns(b: Batch) -> Tensor:
    done, terminated = _flags(b)
    advantage = next_value = torch.zeros_like(b.old[:, 0])
    steps = []
    for t in reversed(range(b.mask.shape[1])):
        error = b.other[:, t] + textbook.GAMMA * next_value * ~terminated[:, t] - b.old[:, t]
        stepped = error + textbook.GAMMA * textbook.LAM * advantage * ~done[:, t]
        kept = b.mask[:, t].bool()
        advantage, next_value = stepped.where(kept, advantage), b.old[:, t].where(kept, next_value)
        steps.append(advantage)
    return _kept(torch.stack(steps[::-1], 1) + b.old, b)


def _guarded_episode_returns(b: Batch) -> Tensor:
    done, terminated = _flags(b)
    return rlguard.gae(
        b.other,
        b.old,
        b.mask,
        gamma=textbook.GAMMA,
        lam=textbook.LAM,
        done=done,
        terminated=terminated,
    ).returns


def _clipped_step(clip: Callable[[list[Tensor], float], object]) -> Formula:
    def step(b: Batch) -> Tensor:
        weights = b.old.clone()
        weights.grad = b.other.clone()
        clip([weights], 100.0)
        return weights - weights.grad

    return step


def _true_advantages(b: Batch) -> Tensor:
    groups = b.scores.view(-1, GROUP_SIZE)
    scored = [group[group.isfinite()] for group in groups]
    each = [
        (group - good.mean()) / (good.std() + 1e-6)
        for group, good in zip(groups, scored, strict=True)
    ]
    return torch.cat(each).where(b.scores.isfinite(), 0)


def _verl_advantages(b: Batch) -> Tensor:
    return verl.grpo_advantages(
        b.scores[:, None].clone(), torch.ones(len(b.scores), 1), GROUP_SIZE
    )[:, 0]


def _trl(b: Batch, advantages: Tensor | None = None, **settings: object) -> Tensor:
    advantages = b.advantages if advantages is None else advantages
    inputs = {"old_per_token_logps": b.old, "ref_per_token_logps": b.old, "advantages": advantages}
    return trl.loss(b.new, b.mask, inputs, **settings)[0]


def _verl_policy(name: str) -> Formula:
    return lambda b: verl.policy_loss(
        name, b.new, b.old, b.advantages.expand_as(b.new), b.mask.bool()
    )[0]


def _tokens(b: Batch) -> Tensor:
    return torch.zeros_like(b.mask, dtype=torch.long)


def _scored(b: Batch, log_probs: Tensor, entropy: Tensor) -> Tensor:
    return torch.stack([_kept(log_probs.view_as(b.mask), b), _kept(entropy.view_as(b.mask), b)])


def _log_probs(b: Batch) -> Tensor:
    log_probs = ((b.logits + b.bans) / b.temperature).log_softmax(-1)
    return _scored(b, log_probs[..., 0], -(log_probs.exp() * log_probs).sum(-1))


def _guarded_log_probs(b: Batch) -> Tensor:
    scored = rlguard.token_log_probs(
        b.logits + b.bans, _tokens(b), b.mask, temperature=b.temperature
    )
    return torch.stack([scored.value, scored.entropy]).where(scored.valid, 0)


def _verl_log_probs(b: Batch) -> Tensor:
    """It removes the padding first."""
    kept = b.mask.bool()
    results = verl.token_log_probs(b.logits[kept] + b.bans, _tokens(b)[kept], b.temperature)
    return _scored(b, *(x.new_zeros(kept.shape).masked_scatter(kept, x) for x in results))


def _trl_log_probs(b: Batch) -> Tensor:
    """Its head starts from hidden states, and on a GPU it too scores the kept ones alone."""
    kept, identity = b.mask.bool(), torch.eye(VOCABULARY, dtype=b.logits.dtype)
    results = trl.token_log_probs(b.logits[kept], identity, b.bans, _tokens(b)[kept], b.temperature)
    return _scored(b, *(x.new_zeros(kept.shape).masked_scatter(kept, x) for x in results))


def _weights(b: Batch) -> Tensor:
    return (b.new - b.old).exp().clamp(max=textbook.WEIGHT_CAP) * b.mask


def _verl_weights(b: Batch) -> Tensor:
    from verl.trainer.ppo.rollout_corr_helper import compute_rollout_correction_weights

    return compute_rollout_correction_weights(b.new - b.old, b.mask, "token", textbook.WEIGHT_CAP)[
        0
    ]


def _ppo(b: Batch) -> Tensor:
    return _mean(_clipped_loss(b.new - b.old, b.advantages), b)


_RATIOS = ("tokens", "ratios")
_K3 = Contest(
    "k3",
    (*_RATIOS, "losses"),
    "new",
    lambda b: _k3((b.old - b.new).clamp(-20, 20), b),
    {
        "rlguard": lambda b: rlguard.kl_estimate(b.new, b.old, b.mask).value,
        "verl": lambda b: verl.k3(b.new, b.old, b.mask.bool()),
        "TRL": lambda b: _trl(b, 0 * b.advantages, beta=1.0),
        "PyTorch": lambda b: _k3(b.old - b.new, b),
    },
)
CONTESTS = [
    Contest(
        "PPO",
        (*_RATIOS, "losses", "behavior"),
        "new",
        _ppo,
        {
            "rlguard": lambda b: rlguard.policy_loss(b.new, b.old, b.advantages, b.mask).value,
            "verl": _verl_policy("vanilla"),
            "TRL": _trl,
            "PyTorch": _ppo,
        },
    ),
    Contest(
        "GSPO",
        (*_RATIOS, "losses", "behavior"),
        "new",
        _gspo,
        {
            "rlguard": lambda b: (
                rlguard.policy_loss(b.new, b.old, b.advantages, b.mask, kind="gspo").value
            ),
            "verl": _verl_policy("gspo"),
            "TRL": lambda b: _trl(b, loss_type="grpo", importance_sampling_level="sequence"),
            "PyTorch": _gspo,
        },
    ),
    _K3,
    replace(_K3, name="k3, by its reference", reads=("reference",), leaf="old"),
    Contest(
        "value loss",
        ("tokens", "losses"),
        "new",
        _value_loss,
        {
            "rlguard": lambda b: (
                rlguard.value_loss(b.new, b.old, b.other, b.mask, clip=textbook.CLIP).value
            ),
            "verl": lambda b: verl.value_loss(b.new, b.old, b.other, b.mask.bool())[0],
            "PyTorch": _value_loss,
        },
    ),
    Contest(
        "whiten",
        ("tokens",),
        None,
        lambda b: _whiten(b.other, b),
        {
            "rlguard": lambda b: rlguard.whiten(b.other, b.mask).value,
            "verl": lambda b: _kept(verl.whiten(b.other, b.mask), b),
            "PyTorch": lambda b: _whiten(b.other, b),
        },
    ),
    Contest(
        "GAE",
        ("tokens",),
        None,
        _gae,
        {
            "rlguard": lambda b: (
                rlguard.gae(
                    b.other,
                    b.old,
                    b.mask,
                    gamma=textbook.GAMMA,
                    lam=textbook.LAM,
                    on_nonfinite="skip",
                ).returns
            ),
            "verl": lambda b: _kept(verl.gae(b.other, b.old, b.mask)[1], b),
            "PyTorch": _gae,
        },
    ),
    Contest(
        "GAE over episodes",
        ("episodes",),
        None,
        _episode_returns,
        {"rlguard": _guarded_episode_returns, "PyTorch": _episode_returns},
    ),
    Contest(
        "clip and step",
        ("gradients",),
        None,
        _clipped_step(torch.nn.utils.clip_grad_norm_),
        {
            "rlguard": _clipped_step(rlguard.clip_grad_norm_),
            "PyTorch": _clipped_step(torch.nn.utils.clip_grad_norm_),
        },
    ),
    Contest(
        "rollout weights",
        (*_RATIOS, "behavior"),
        None,
        _weights,
        {
            "rlguard": lambda b: (
                rlguard.rollout_correction(b.new, b.old, b.mask, cap=textbook.WEIGHT_CAP).value
            ),
            "verl": _verl_weights,
            "PyTorch": _weights,
        },
    ),
    Contest(
        "GRPO advantages",
        ("scores",),
        None,
        _true_advantages,
        {
            "rlguard": lambda b: rlguard.group_normalize(b.scores, GROUP_SIZE).value,
            "verl": _verl_advantages,
            "PyTorch": lambda b: textbook.group_normalize(b.scores, GROUP_SIZE),
        },
    ),
    Contest(
        "log-probs",
        ("logits",),
        "logits",
        _log_probs,
        {
            "rlguard": _guarded_log_probs,
            "verl": _verl_log_probs,
            "TRL": _trl_log_probs,
            "PyTorch": _log_probs,
        },
    ),
]
