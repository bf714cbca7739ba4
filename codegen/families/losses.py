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
    metrics: Sequence[str] = (),
    objective: tuple[str, str] | None = None,
) -> Operator:
    """An `objective` takes the inputs in their order, and the options as its Params."""
    return Operator(
        name,
        doc,
        [*inputs, MASK],
        [*options, *REDUCTION, *later_options, POLICY, OFFSETS],
        struct,
        LOSS,
        [Metric(metric) for metric in metrics],
        saved=["health", "divisor", "row_counts", "row_factors"],
        base="LossCall",
        objective=objective,
    )


TAU = Range(0.001, 50)
KL_KINDS = ["k1", "abs", "k2", "k3", "kl", "mse", "low_var_kl"]

OPERATORS = [
    loss(
        "policy_loss",
        """A policy-gradient loss: PPO, GSPO, CISPO, SAPO, GMPO or REINFORCE.

        With no `old_log_probs` it is on-policy. `advantages` and `weights` hold a value per token
        or per row. The reduction is by default "seq_mean_token_mean" for GSPO, SAPO and GMPO, and
        "token_mean" for the others.""",
        [
            tensor("log_probs", grad=True),
            tensor("old_log_probs", like="log_probs", absent=0),
            tensor("advantages", "Numeric", per_token_or_row="log_probs"),
        ],
        [
            choice("kind", "ppo", ["ppo", "gspo", "cispo", "sapo", "gmpo", "reinforce"]),
            number("clip_low", 0.2, NON_NEGATIVE),
            number("clip_high", 0.2, NON_NEGATIVE),
            bound(
                "dual_clip",
                None,
                Range(1, excludes_low=True),
                "Caps the ratio where the advantage is < 0.",
            ),
            tensor("weights", "Numeric", per_token_or_row="log_probs", absent=1, default=None),
        ],
        struct="PolicyLossOptions",
        later_options=[
            bound("clamp", 20.0, positive(), "On the log-ratio."),
            number("tau_pos", 1.0, TAU, "SAPO's temperature where the advantage is > 0."),
            number("tau_neg", 1.05, TAU, "SAPO's temperature elsewhere."),
        ],
        metrics=["pg_clipfrac", "pg_clipfrac_lower", "ppo_kl"],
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
    ),
    loss(
        "value_loss",
        "Half the larger squared error of the value and the clipped value.",
        [
            tensor("values", grad=True),
            tensor("old_values", like="values"),
            tensor("returns", "Numeric", like="values"),
        ],
        [bound("clip", 0.5, NON_NEGATIVE)],
        struct="ValueLossOptions",
        metrics=["vf_clipfrac"],
        objective=("losses/penalties.h", "math::ClippedValueLoss"),
    ),
    loss(
        "aggregate",
        "Reduces a per-token loss of your own.",
        [tensor("x", "Numeric", grad=True)],
        struct="AggregateOptions",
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
