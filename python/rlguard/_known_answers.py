"""Calls whose answers are known in closed form, large enough to use every lane and thread."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

import rlguard

_ROWS, _WIDTH = 64, 4099
_TOLERANCE = 1e-5

Answers = Iterator[tuple[Tensor, float | Tensor]]
Check = Callable[[torch.device], Answers]
CHECKS: dict[str, Check] = {}


def _known(check: Check) -> Check:
    CHECKS[check.__name__.removeprefix("_")] = check
    return check


def mismatch(check: Check, device: torch.device) -> str | None:
    """What went wrong, if anything."""
    try:
        for number, (result, known) in enumerate(check(device), 1):
            got = result.detach().cpu().double()
            expected = torch.as_tensor(known, dtype=torch.float64).cpu().expand_as(got)
            wrong = ~torch.isclose(got, expected, rtol=_TOLERANCE, atol=0)
            if wrong.any():
                return f"answer {number} is {got[wrong][0]:.9g}, not {expected[wrong][0]:.9g}"
    except RuntimeError as error:
        return str(error).partition("\n")[0]
    return None


def _filled(value: float, device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.full((_ROWS, _WIDTH), value, device=device, dtype=dtype)


def _steps(device: torch.device) -> Tensor:
    return torch.arange(_WIDTH, device=device).expand(_ROWS, -1)


@_known
def _policy_loss(device: torch.device) -> Answers:
    mask = _steps(device) < 3000
    log_probs = _filled(-1, device).masked_fill(~mask, -math.inf).requires_grad_()
    old = _filled(-1.125, device)
    old[5, 7] = math.nan
    loss = rlguard.policy_loss(log_probs, old, _filled(2, device), mask)
    used = mask & ~old.isnan()
    yield loss.value, -2 * math.exp(0.125)
    yield loss.health.nan, 1
    yield (
        torch.autograd.grad(loss.value, log_probs)[0],
        used * (-2 * math.exp(0.125) / (_ROWS * 3000 - 1)),
    )


@_known
def _kl_estimate(device: torch.device) -> Answers:
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        k3 = rlguard.kl_estimate(_filled(0, device, dtype), _filled(2**-14, device, dtype))
        yield k3.value, math.expm1(2**-14) - 2**-14


@_known
def _statistics(device: torch.device) -> Answers:
    x = _steps(device) + 1e6
    stats = rlguard.masked_stats(x, correction=0)
    yield stats.mean, 1e6 + (_WIDTH - 1) / 2
    yield stats.var, (_WIDTH**2 - 1) / 12
    yield (
        rlguard.whiten(x, dim=-1, correction=0).value[:, -1],
        math.sqrt(3 * (_WIDTH - 1) / (_WIDTH + 1)),
    )


@_known
def _normalization(device: torch.device) -> Answers:
    yield rlguard.l2_normalize(_filled(2e19, device)).value, _WIDTH**-0.5
    yield rlguard.group_normalize(_filled(10.1, device).flatten(), 8).value, 0


@_known
def _gae(device: torch.device) -> Answers:
    advantages = rlguard.gae(_filled(1, device), _filled(0, device), gamma=0.5).value
    yield advantages, 2 - 2 * 0.5 ** (_WIDTH - _steps(device)).double()


@_known
def _token_log_probs(device: torch.device) -> Answers:
    logits = _filled(20, device, torch.bfloat16).masked_fill(_steps(device) >= 4000, -math.inf)
    scored = rlguard.token_log_probs(logits, torch.arange(_ROWS, device=device), temperature=1e-3)
    yield scored.value, -math.log(4000)
    assert scored.entropy is not None
    yield scored.entropy, math.log(4000)


@_known
def _sampling(device: torch.device) -> Answers:
    best = torch.arange(_ROWS, device=device) * 61
    logits = -(_steps(device) - best[:, None]).abs().float()
    yield rlguard.sample(logits, top_k=1).value, best
    yield rlguard.apply_temperature(logits, 0.5).value, 2 * logits


@_known
def _clip_grad_norm(device: torch.device) -> Answers:
    parameter = _filled(0, device).requires_grad_()
    parameter.grad = gradient = _filled(3e19, device)
    yield rlguard.clip_grad_norm_(parameter, 1.0).value, 3e19 * math.sqrt(_ROWS * _WIDTH)
    yield gradient, (_ROWS * _WIDTH) ** -0.5
