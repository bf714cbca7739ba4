"""The results of the public calls."""

from codegen.model import Field, Result

HEALTH, METRICS = Field("health", kind="health"), Field("metrics", kind="metrics")
VALUE = Field("value", per_token=True)
VALID = Field("valid", "Bool: the positions that were used.", per_token=True)

GUARDED = Result("Guarded", "A value per position.", [VALUE, VALID, HEALTH])
REDUCED = Result(
    "Reduced", "A value that many positions were reduced to.", [Field("value"), HEALTH]
)
SCREENED = Result("Screened", "The positions that a loss will use.", [VALID, HEALTH])
STATS = Result(
    "Stats",
    "Every field is 0 where nothing was kept. All but `count` are differentiable.",
    [
        Field("count", "int64."),
        Field("sum"),
        Field("mean"),
        Field("var", "0 unless count > correction."),
        Field("std"),
        Field("min"),
        Field("max"),
        HEALTH,
        Field("correction", "As it was given.", kind="argument", default=1),
    ],
)
LOSS = Result(
    "Loss",
    "A loss and its metrics.",
    [VALUE, Field("valid", 'Only with the reduction "none".', "optional", True), METRICS, HEALTH],
    is_loss=True,
)
ADVANTAGES = Result(
    "Advantages",
    "Advantages and returns.",
    [VALUE, Field("returns", "The target for the value function.", per_token=True), VALID, HEALTH],
)
ROLLOUT_CORRECTION = Result(
    "RolloutCorrection",
    "Importance weights and their metrics.",
    [
        VALUE,
        Field("valid", "The mask to train on: used, not rejected and not vetoed.", per_token=True),
        METRICS,
        HEALTH,
    ],
)
ROLLOUT_METRICS = Result("RolloutMetrics", "Drift metrics, under verl's names.", [METRICS, HEALTH])
TOKEN_LOG_PROBS = Result(
    "TokenLogProbs",
    "Each row's log-prob. A skipped row's is NaN, and a masked row's 0.",
    [VALUE, Field("entropy", "Unless it was switched off.", "optional"), VALID, HEALTH],
)
SAMPLED = Result(
    "Sampled",
    "Each row's token.",
    [
        Field("value", "int64, always in range."),
        Field("log_prob", "After the filters; 0 in a greedy row, and NaN in an invalid one."),
        VALID,
        HEALTH,
        Field("support", "Bool: the tokens that the filters kept, if asked for.", "optional"),
    ],
)
