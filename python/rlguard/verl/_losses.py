"""Policy losses with verl's signature."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

import rlguard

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
    # As in verl, SAPO and GMPO take no notice of the mode.
    if kind in ("sapo", "gmpo") or (kind == "gspo" and loss_agg_mode is None):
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
    metrics |= {f"actor/rlguard/{name}": getattr(loss.health, name) for name in _HEALTH_FIELDS}
    numbers = rlguard.to_numbers(metrics)
    if numbers["actor/rlguard/bad"] + numbers["actor/rlguard/saturated"] > 0:
        logging.getLogger("rlguard").warning("%s", loss.health)
    # The NaN of a micro-batch with no good token would spoil verl's mean over the others.
    return loss.value * factor, {k: v for k, v in numbers.items() if not math.isnan(v)}


LOSSES: dict[str, Callable[..., tuple[Tensor, dict[str, float]]]] = {
    "vanilla": partial(_policy_loss, "ppo"),
    "gspo": partial(_policy_loss, "gspo"),
    "cispo": partial(_policy_loss, "cispo"),
    "sapo": partial(_policy_loss, "sapo"),
    "geo_mean": partial(_policy_loss, "gmpo"),
    "gpg": partial(_policy_loss, "reinforce"),
}
