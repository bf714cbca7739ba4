"""Losses, each one fused pass forward and one backward.

`reduction` is "token_mean", "seq_mean_token_mean", "seq_mean_token_sum", "sum" or "none", and
`denominator` replaces its count of tokens or rows.
"""

from collections.abc import Sequence
from dataclasses import replace

from codegen.arguments import (
    FINITE_NON_NEGATIVE,
    MASK,
    NON_NEGATIVE,
    OFFSETS,
    POLICY,
    Range,
    bound,
    choice,
    flag,
    integer,
    number,
    pair,
    plain,
    positive,
    setting,
    tensor,
    unchecked,
)
from codegen.model import Argument, Metric, Operator
from codegen.results import LOSS

REDUCTION = [
    replace(plain("reduction", "str?", "std::string", "str", None), member=""),
    replace(setting("denominator", None, FINITE_NON_NEGATIVE), member=""),
]


def loss(
    name: str,
    doc: str,
    inputs: Sequence[Argument],
    options: Sequence[Argument] = (),
    *,
    struct: str,
    later_options: Sequence[Argument] = (),
    last_options: Sequence[Argument] = (),
    metrics: Sequence[str] = (),
    objective: tuple[str, str] | None = None,
    twice: bool = False,
) -> Operator:
    """An `objective` takes the inputs in their order, and the options as its Params."""
    return Operator(
        name,
        doc,
        [*inputs, MASK],
        [*options, *REDUCTION, *later_options, POLICY, OFFSETS, *last_options],
        struct,
        LOSS,
        [Metric(metric) for metric in metrics],
        saved=["health", "divisor", "row_counts", "row_factors"],
        base="LossCall",
        objective=objective,
        twice=twice,
    )


TAU = Range(0.001, 50)
BETA = Range(1e-6, 1e6)
POLICY_KINDS = [
    *["ppo", "gspo", "cispo", "sapo", "gmpo", "reinforce"],
    *["dppo_tv", "dppo_kl", "dro", "clip_cov", "kl_cov", "vespo"],
]
KL_KINDS = ["k1", "abs", "k2", "k3", "kl", "mse", "low_var_kl"]

OPERATORS = [
    loss(
        "policy_loss",
        """A policy-gradient loss: PPO, or another `kind`.

        With no `old_log_probs` it is on-policy. `advantages` and `weights` hold a value per token
        or per row. The reduction is by default "seq_mean_token_mean" for GSPO, SAPO and GMPO, and
        "token_mean" for the others.""",
        [
            tensor("log_probs", grad=True),
            tensor("old_log_probs", like="log_probs", absent=0),
            tensor("advantages", "Numeric", per_token_or_row="log_probs"),
        ],
        [
            choice("kind", "ppo", POLICY_KINDS, ", ".join(f'"{k}"' for k in POLICY_KINDS) + "."),
            number("clip_low", 0.2, NON_NEGATIVE),
            number("clip_high", 0.2, NON_NEGATIVE),
            bound(
                "dual_clip",
                None,
                Range(1, excludes_low=True),
                "Caps the ratio where the advantage is < 0. DPPO caps all, by default at 20.",
            ),
            tensor("weights", "Numeric", per_token_or_row="log_probs", absent=1, default=None),
        ],
        struct="PolicyLossOptions",
        later_options=[
            bound("clamp", 20.0, positive(), "On the log-ratio."),
            number("tau_pos", 1.0, TAU, "SAPO's temperature where the advantage is > 0."),
            number("tau_neg", 1.05, TAU, "SAPO's temperature elsewhere."),
        ],
        last_options=[
            number("beta", 0.1, BETA, "The weight of the penalty in DRO and KL-cov."),
            number("cov_share", 2e-4, positive(1), "Of the tokens, for clip-cov and KL-cov."),
            pair(
                "cov_band", "float", "The covariances that clip-cov drops from; by default 1 to 5."
            ),
            pair("vespo_k", "float", "Where the advantage is > 0, and elsewhere; by default 2, 3."),
            pair("vespo_lambda", "float", "Likewise; by default 3, 2."),
        ],
        metrics=["pg_clipfrac", "pg_clipfrac_lower", "ppo_kl"],
        twice=True,
    ),
    loss(
        "kl_estimate",
        "An estimate of KL(policy || reference) from the sampled tokens. Differentiable in both.",
        [tensor("log_probs", grad=True), tensor("ref_log_probs", like="log_probs", grad=True)],
        [
            choice(
                "kind",
                "k3",
                [*KL_KINDS, *(f"{kind}+" for kind in KL_KINDS)],
                '"k1", "abs", "k2", "k3" or verl\'s name. A final "+" means straight-through.',
            ),
            bound("cap", None, positive(), "On each token's estimate."),
            flag("straight_through", False, "The gradient of k2, whatever the kind and the cap."),
        ],
        struct="KlOptions",
        later_options=[number("clamp", 20.0, positive(80), "On k3's log-ratio.")],
        twice=True,
    ),
    loss(
        "value_loss",
        """Half the larger squared error of the value and the clipped value.

        With no `old_values`, nothing is clipped.""",
        [
            tensor("values", grad=True),
            tensor("old_values", like="values", or_else="values"),
            tensor("returns", "Numeric", like="values"),
        ],
        [bound("clip", 0.5, NON_NEGATIVE, needs="old_values")],
        struct="ValueLossOptions",
        last_options=[bound("huber", None, BETA, "Beyond this error, the loss grows linearly.")],
        metrics=["vf_clipfrac"],
        objective=("losses/penalties.h", "math::ClippedValueLoss"),
        twice=True,
    ),
    loss(
        "aggregate",
        "Reduces a per-token loss of your own.",
        [tensor("x", "Numeric", grad=True)],
        struct="AggregateOptions",
        twice=True,
    ),
    Operator(
        "preference_loss",
        """The mean loss of pairs of responses, from the log-probs of their tokens.

        The chosen rows come first, and then their rejected rows. A pair with an empty side is left
        out. "simpo" and "orpo" take no `ref_log_probs`, and the other kinds need them.""",
        [
            tensor("log_probs", grad=True),
            tensor("ref_log_probs", like="log_probs", absent=0, grad=True),
            MASK,
        ],
        [
            choice(
                "kind",
                "dpo",
                ["dpo", "ipo", "hinge", "simpo", "orpo"],
                '"dpo", "ipo", "hinge", "simpo" or "orpo".',
            ),
            number("beta", 0.1, BETA),
            number("label_smoothing", 0.0, Range(0, 0.5), 'For "dpo" and "simpo".'),
            number("margin", 0.5, Range(0, 1e6), "SimPO's gamma."),
            POLICY,
            OFFSETS,
        ],
        "PreferenceLossOptions",
        LOSS,
        [Metric(f"rewards/{name}") for name in ("chosen", "rejected", "accuracies", "margins")],
        saved=["health", "pairs", "slopes"],
        twice=True,
    ),
    replace(
        loss(
            "_custom_loss",
            "A loss that an extension has defined.",
            [
                replace(unchecked("x0"), grad=True),
                *(unchecked(f"x{k}", optional=True) for k in (1, 2, 3)),
                integer("id", 0),
                plain("params", "float[]?", "std::vector<double>", "", None),
            ],
            struct="",
        ),
        result=("value", "valid", "metric0", "metric1", "metric2", "health"),
    ),
]
