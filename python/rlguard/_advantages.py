"""Advantages by a backward recursion that passes over masked steps. None has a gradient."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from rlguard._health import Health
from rlguard._library import as_tensor, ops
from rlguard._packing import call_packed
from rlguard._results import Advantages, OnNonfinite


def _advantages(op: Any, *args: Tensor | None, **options: Any) -> Advantages:
    options["bootstrap"] = as_tensor(options["bootstrap"], args[0])
    value, returns, valid, health = call_packed(op, (0, 1, 2), *args, **options)
    return Advantages(value, returns, valid, Health(health))


def gae(
    rewards: Tensor,
    values: Tensor,
    mask: Tensor | None = None,
    *,
    gamma: float = 1.0,
    lam: float = 1.0,
    done: Tensor | None = None,
    terminated: Tensor | None = None,
    next_values: Tensor | None = None,
    bootstrap: Tensor | float | None = None,
    dim: int = -1,
    on_nonfinite: OnNonfinite = "guard",
    offsets: Tensor | None = None,
) -> Advantages:
    """Generalised advantage estimation, not whitened. ``dim=0`` takes time-major data.

    A step that is ``done`` but not ``terminated`` is a time limit, and needs ``next_values``.
    ``bootstrap`` is the value after each row's last step. By default a bad value drops its
    episode.
    """
    return _advantages(
        ops.gae.default,
        rewards,
        values,
        mask,
        gamma=gamma,
        lam=lam,
        done=done,
        terminated=terminated,
        next_values=next_values,
        bootstrap=bootstrap,
        dim=dim,
        on_nonfinite=on_nonfinite,
        offsets=offsets,
    )


def discounted_returns(
    rewards: Tensor,
    mask: Tensor | None = None,
    *,
    gamma: float = 1.0,
    done: Tensor | None = None,
    bootstrap: Tensor | float | None = None,
    dim: int = -1,
    on_nonfinite: OnNonfinite = "guard",
    offsets: Tensor | None = None,
) -> Advantages:
    """The discounted sum of the rewards from each step on, as both ``value`` and ``returns``."""
    return _advantages(
        ops.discounted_returns.default,
        rewards,
        mask,
        gamma=gamma,
        done=done,
        bootstrap=bootstrap,
        dim=dim,
        on_nonfinite=on_nonfinite,
        offsets=offsets,
    )


def vtrace(
    rewards: Tensor,
    values: Tensor,
    log_probs: Tensor,
    behavior_log_probs: Tensor,
    mask: Tensor | None = None,
    *,
    gamma: float = 1.0,
    lam: float = 1.0,
    rho_bar: float = 1.0,
    c_bar: float = 1.0,
    rho_pg_bar: float = 1.0,
    done: Tensor | None = None,
    terminated: Tensor | None = None,
    next_values: Tensor | None = None,
    bootstrap: Tensor | float | None = None,
    dim: int = -1,
    clamp: float = 20.0,
    on_nonfinite: OnNonfinite = "guard",
    offsets: Tensor | None = None,
) -> Advantages:
    """V-trace: ``value`` is the policy-gradient advantage, and ``returns`` the value target."""
    return _advantages(
        ops.vtrace.default,
        rewards,
        values,
        log_probs,
        behavior_log_probs,
        mask,
        gamma=gamma,
        lam=lam,
        rho_bar=rho_bar,
        c_bar=c_bar,
        rho_pg_bar=rho_pg_bar,
        done=done,
        terminated=terminated,
        next_values=next_values,
        bootstrap=bootstrap,
        dim=dim,
        clamp=clamp,
        on_nonfinite=on_nonfinite,
        offsets=offsets,
    )
