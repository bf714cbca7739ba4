"""Operations on logits, whose last dimension is the vocabulary.

-inf, or the dtype's lowest finite value, is a banned token. Masks, `valid` and healths have one
entry for each row.
"""

from dataclasses import replace

from codegen.arguments import (
    GENERATOR,
    LARGEST,
    MASK,
    POLICY,
    SHARE,
    Range,
    bound,
    flag,
    group,
    integer,
    number,
    pair,
    plain,
    positive,
    setting,
    tensor,
)
from codegen.model import Argument, Operator
from codegen.results import GUARDED, SAMPLED, TOKEN_LOG_PROBS

TOKENS = [tensor("tokens", "Integer"), MASK]
SCORING = [
    setting("temperature", 1.0, grad=True, doc="A greedy row, with at most 0, is scored at 1."),
    integer("ignore_index", -100, "Masks out its row."),
    flag("entropy", True),
]
SUPPORT = [
    replace(
        plain("support", "Tensor?", "at::Tensor", "Tensor", None),
        doc="The only tokens that count: ids `[..., K]` padded with -1, or bool like the logits.",
    ),
    replace(
        plain("support_offsets", "Tensor?", "at::Tensor", "Tensor", None),
        doc="With flat ids: where each row's begin, and where the last ends. Read on the host.",
    ),
]
FACTOR = Range(1e-6, 1e6)
ADJUSTMENTS = [
    *SUPPORT,
    bound("softcap", None, FACTOR, "Each logit x becomes `softcap * tanh(x / softcap)`."),
    number("logit_scale", 1.0, FACTOR, "A factor, before the cap and the temperature."),
]


def divergence(name: str, doc: str, struct: str, *options: Argument) -> Operator:
    return Operator(
        name,
        f"{doc} for each row. Differentiable in both, any number of times.",
        [
            tensor("p_logits", logits=True, grad=True),
            tensor("q_logits", like="p_logits", grad=True),
            MASK,
        ],
        [POLICY, *options],
        struct,
        GUARDED,
        saved=["normalizers", "halves"],
        twice=True,
    )


OPERATORS = [
    Operator(
        "token_log_probs",
        """The log-prob of each row's token, and the row's entropy, from one read of the logits.

        Both are differentiable. A token that is out of range or banned is bad.""",
        [tensor("logits", logits=True, grad=True), *TOKENS],
        [
            *SCORING,
            flag("inplace_backward", False, "Backward writes the gradient over the logits."),
            POLICY,
            group("Each rank holds a part of every row, and gets the whole row's results."),
            pair(
                "shard",
                "int",
                "This rank's first token and the vocabulary's size. By default parts are equal.",
            ),
            *ADJUSTMENTS,
        ],
        "TokenLogProbsOptions",
        TOKEN_LOG_PROBS,
        differentiable=["value", "entropy"],
        saved=["state"],
        twice=True,
    ),
    Operator(
        "linear_token_log_probs",
        "`token_log_probs` of `hidden @ weight.T + bias`, which never exists all at once.",
        [tensor("hidden", grad=True), tensor("weight", grad=True), *TOKENS],
        [
            tensor("bias", absent=0, default=None, grad=True),
            *SCORING,
            integer("chunk_size", None, "The rows at a time; by default, 2^26 logits' worth."),
            POLICY,
            *ADJUSTMENTS,
        ],
        "LinearTokenLogProbsOptions",
        TOKEN_LOG_PROBS,
        differentiable=["value", "entropy"],
        saved=["state"],
        twice=True,
    ),
    divergence("categorical_kl", "KL(p || q)", "GuardOptions"),
    divergence(
        "categorical_js",
        "The Jensen-Shannon divergence",
        "JsOptions",
        number("beta", 0.5, Range(0.001, 0.999), "The weight of p, in the mixture and the sum."),
    ),
    Operator(
        "top_k_kl",
        """The terms of KL(teacher || student) at the teacher's listed tokens, summed for each row.

        Both of the teacher's tensors are `[..., K]`, and a token of -1 is padding. Differentiable
        in the student's `logits`.""",
        [
            tensor("logits", logits=True, grad=True),
            tensor("teacher_tokens", "Integer"),
            tensor("teacher_log_probs", like="teacher_tokens"),
            MASK,
        ],
        [POLICY],
        result=GUARDED,
        saved=["state"],
    ),
    Operator(
        "sample",
        """Draws a token from each row.

        Each of the first four options is a number or one value per row. Tokens with equal logits
        pass or fail a filter together.""",
        [tensor("logits", logits=True)],
        [
            setting(
                "temperature",
                1.0,
                Range(-LARGEST, LARGEST, wording="finite"),
                doc="At most 0 is greedy.",
            ),
            setting(
                "top_k",
                None,
                Range(-1, LARGEST, wording="a whole number of at least -1"),
                python="int",
                doc="0 and -1 keep all.",
            ),
            setting("top_p", None, positive(1)),
            setting("min_p", None, SHARE),
            GENERATOR,
            integer("fallback_token", 0, "For a row that is not valid."),
            POLICY,
            *SUPPORT,
            flag("return_support", False),
        ],
        "SampleOptions",
        SAMPLED,
        random=True,
    ),
]
