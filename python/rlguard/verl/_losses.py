"""Losses with verl's signatures. Some take verl's own function first."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import verl
from torch import Tensor

import rlguard
from rlguard.verl._logs import counted, logged

_CLAMP = 20
_HEALTH_FIELDS = ("kept", "used", "bad", "clamped", "saturated", "empty_rows")


def _aggregation(mode: str, mask: Tensor, batch: dict[str, Any]) -> tuple[dict[str, Any], float]:
    """Options that do what ``agg_loss`` does with the global batch, and a factor on the loss."""
    ranks = batch.get("dp_size", 1)
    if mode == "token-sum":
        return {"reduction": "sum"}, ranks
    if mode not in (
        "token-mean",
        "seq-mean-token-mean",
        "seq-mean-token-sum",
        "seq-mean-token-sum-norm",
    ):
        raise ValueError(
            f"rlguard.verl: loss_agg_mode must be one of verl's five, but got {mode!r}"
        )
    key = "batch_num_tokens" if mode == "token-mean" else "global_batch_size"
    count = batch.get(key)
    if count is None and ranks > 1:
        raise ValueError(f"rlguard.verl: {key} must be given when dp_size is {ranks}")
    factor = 1 / (batch.get("loss_scale_factor") or mask.shape[-1]) if mode.endswith("-norm") else 1
    denominator = None if count is None else count / ranks
    return {"reduction": mode.removesuffix("-norm"), "denominator": denominator}, factor


def _policy_loss(
    kind: str,
    old_log_prob: Tensor,
    log_prob: Tensor,
    advantages: Tensor,
    response_mask: Tensor,
    loss_agg_mode: str | None = None,
    config: Any = None,
    rollout_is_weights: Tensor | None = None,
) -> tuple[Tensor, dict[str, float]]:
    if config is None:
        raise ValueError("rlguard.verl: config must be the actor's configuration, but got None")
    # As in verl, SAPO and GMPO take no notice of the mode, nor does GSPO in its 0.9.0.
    is_fixed = loss_agg_mode is None or verl.__version__.startswith("0.9.0")
    if kind in ("sapo", "gmpo") or (kind == "gspo" and is_fixed):
        loss_agg_mode = "seq-mean-token-mean"
    options, factor = _aggregation(
        loss_agg_mode or "token-mean", response_mask, config.global_batch_info
    )
    for side in ("low", "high"):
        clip = getattr(config, f"clip_ratio_{side}")
        options[f"clip_{side}"] = config.clip_ratio if clip is None else clip
    if kind == "ppo":
        options["dual_clip"] = config.get("clip_ratio_c", 3.0)
    if kind == "sapo":
        options |= {"tau_pos": config.tau_pos, "tau_neg": config.tau_neg}

    loss = rlguard.policy_loss(
        log_prob,
        old_log_prob,
        advantages,
        response_mask,
        kind=kind,
        weights=rollout_is_weights,
        **options,
    )
    metrics = {f"actor/{name}": value for name, value in loss.metrics.items()}
    return loss.value * factor, rlguard.to_numbers(metrics | _counts(loss))


def _counts(loss: rlguard.Loss) -> dict[str, Tensor]:
    health = logged("policy_loss", loss).health
    return {f"actor/rlguard/{name}": getattr(health, name) for name in _HEALTH_FIELDS}


LOSSES: dict[str, Callable[..., tuple[Tensor, dict[str, float]]]] = {
    "vanilla": partial(_policy_loss, "ppo"),
    "gspo": partial(_policy_loss, "gspo"),
    "cispo": partial(_policy_loss, "cispo"),
    "sapo": partial(_policy_loss, "sapo"),
    "geo_mean": partial(_policy_loss, "gmpo"),
    "gpg": partial(_policy_loss, "reinforce"),
}


def on_good_tokens(
    theirs: Callable[..., tuple[Tensor, dict[str, Any]]],
    old_log_prob: Tensor,
    log_prob: Tensor,
    advantages: Tensor,
    response_mask: Tensor,
    loss_agg_mode: str = "token-mean",
    config: Any = None,
    rollout_is_weights: Tensor | None = None,
) -> tuple[Tensor, dict[str, Any]]:
    """One of verl's policy losses, with bad tokens masked out and zeros wherever it is masked."""
    current = log_prob.detach()
    screened = rlguard.policy_loss(
        current,
        old_log_prob,
        advantages,
        response_mask,
        weights=rollout_is_weights,
        reduction="none",
    )
    valid = screened.valid
    assert valid is not None

    def cleaned(x: Tensor) -> Tensor:
        return x.to(screened.value.dtype).where(valid, 0)

    # Some of them take the exponential of a log-ratio without a clamp.
    old = cleaned(old_log_prob).clamp(cleaned(current) - _CLAMP, cleaned(current) + _CLAMP)
    weights = None if rollout_is_weights is None else cleaned(rollout_is_weights)
    mask = valid.to(response_mask.dtype)
    loss, metrics = theirs(
        old, cleaned(log_prob), cleaned(advantages), mask, loss_agg_mode, config, weights
    )
    counts = rlguard.to_numbers(_counts(screened))
    if counts["actor/rlguard/used"] == 0 < counts["actor/rlguard/bad"]:
        metrics = dict.fromkeys(metrics, torch.nan)
    return loss, metrics | counts


def reinforce(
    theirs: Callable[..., tuple[Tensor, dict[str, Any]]],
    rollout_log_prob: Tensor,
    log_prob: Tensor,
    advantages: Tensor,
    response_mask: Tensor,
    loss_agg_mode: str = "seq-mean-token-sum",
    *args: Any,
    **kwargs: Any,
) -> tuple[Tensor, dict[str, Any]]:
    tensors = (rollout_log_prob, log_prob, advantages, response_mask)
    return on_good_tokens(theirs, *tensors, loss_agg_mode, *args, **kwargs)


def _global_batch(*args: Any, **kwargs: Any) -> dict[str, Any]:
    names = ("dp_size", "batch_num_tokens", "global_batch_size", "loss_scale_factor")
    return dict(zip(names, args, strict=False), **kwargs)


def aggregate(
    _: Any, loss_mat: Tensor, loss_mask: Tensor, loss_agg_mode: str, *args: Any, **kwargs: Any
) -> Tensor:
    options, factor = _aggregation(loss_agg_mode, loss_mask, _global_batch(*args, **kwargs))
    return counted("loss_terms", rlguard.aggregate(loss_mat, loss_mask, **options)).value * factor


def value_loss(
    _: Any,
    vpreds: Tensor,
    returns: Tensor,
    values: Tensor,
    response_mask: Tensor,
    cliprange_value: float,
    loss_agg_mode: str = "token-mean",
    *args: Any,
    **kwargs: Any,
) -> tuple[Tensor, Tensor]:
    options, factor = _aggregation(loss_agg_mode, response_mask, _global_batch(*args, **kwargs))
    loss = rlguard.value_loss(
        vpreds, values, returns, response_mask, clip=cliprange_value, **options
    )
    return counted("value_loss", loss).value * factor, loss.metrics["vf_clipfrac"]


def kl_penalty(_: Any, logprob: Tensor, ref_logprob: Tensor, kl_penalty: str) -> Tensor:
    """NaN at a bad token, with no gradient. The caller has the mask, and counts those it keeps."""
    cap = 10 if kl_penalty.removesuffix("+") in ("k3", "low_var_kl") else None
    kl = rlguard.kl_estimate(logprob, ref_logprob, kind=kl_penalty, cap=cap, reduction="none")
    assert kl.valid is not None
    return kl.value.where(kl.valid, torch.nan)
