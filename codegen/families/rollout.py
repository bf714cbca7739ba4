"""The gap between the trainer's log-probs and the rollout engine's. Nothing has a gradient."""

from codegen.arguments import (
    LARGEST_FLOAT32,
    MASK,
    NON_NEGATIVE,
    OFFSETS,
    POLICY,
    bound,
    choice,
    flag,
    group,
    number,
    pair,
    positive,
    tensor,
)
from codegen.model import Argument, Binding, Metric, Operator, Parameter
from codegen.results import ROLLOUT_CORRECTION, ROLLOUT_METRICS


def metrics(prefix: str, names: str, option: str = "") -> list[Metric]:
    return [Metric(prefix + name, option) for name in names.split()]


INPUTS = [tensor("log_probs"), tensor("rollout_log_probs", like="log_probs"), MASK]
SHARED = [
    number("veto", None, positive(LARGEST_FLOAT32), "For the rows that hold a ratio below it."),
    number("clamp", 20.0, positive(30)),
    POLICY,
    OFFSETS,
    group(),
]
REJECT = Argument(
    "reject",
    None,
    [Parameter("reject", "str[]?", None), Parameter("reject_bounds", "float[]?", None)],
    Binding("std::vector<RejectionRule>", "ops::names_of({0}), ops::bounds_of({0})", "!{}.empty()"),
    Binding("Mapping[str, float | tuple[float, float]] | None", "*rules_of({})"),
    "std::optional<std::vector<std::string>> reject; "
    "std::optional<std::vector<double>> reject_bounds;",
    "this->reject = reject; this->reject_bounds = reject_bounds;",
    'Thresholds for rules such as "seq_mean_k1".',
)
IS = "rollout_corr/rollout_is_"
VETO_METRICS = metrics(IS, "veto_fraction catastrophic_token_fraction", "veto")

OPERATORS = [
    Operator(
        "rollout_correction",
        """Truncated importance weights, the mask to train on, and the weights' metrics.

        `reject` and `veto` clear `valid`.""",
        INPUTS,
        [
            choice("level", "token", ["token", "sequence"]),
            bound("cap", 2.0, positive()),
            number("floor", None, NON_NEGATIVE),
            pair("band", "float", "Weights outside it become 0, in place of `cap` and `floor`."),
            flag("normalize", False, "Divides the weights by their mean."),
            REJECT,
            *SHARED,
        ],
        "RolloutCorrectionOptions",
        ROLLOUT_CORRECTION,
        [
            *metrics(IS, "batch_norm_factor", "normalize"),
            *metrics(IS, "mean std max min eff_sample_size ratio_fraction_high ratio_fraction_low"),
            *metrics(IS + "seq_", "mean std max min max_deviation fraction_high fraction_low"),
            *metrics(IS, "oob_ratio", "band"),
            *metrics("rollout_corr/rollout_rs_", "masked_fraction seq_masked_fraction", "reject"),
            *VETO_METRICS,
        ],
    ),
    Operator(
        "rollout_metrics",
        "Every drift metric, under verl's names, from one read of the data.",
        INPUTS,
        SHARED,
        "RolloutMetricsOptions",
        ROLLOUT_METRICS,
        [
            *metrics("training/rollout_probs_diff_", "valid max mean std"),
            *metrics("training/rollout_", "actor_probs_pearson_corr"),
            *metrics("rollout_corr/", "training_log_ppl training_ppl rollout_log_ppl rollout_ppl"),
            *metrics("rollout_corr/log_ppl_", "diff abs_diff diff_max diff_min"),
            *metrics("rollout_corr/", "ppl_ratio chi2_seq kl k3_kl chi2_token"),
            *VETO_METRICS,
            *metrics("rollout_corr/nonfinite_", "token_fraction seq_fraction"),
        ],
    ),
]
