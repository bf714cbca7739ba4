"""Operations on logits, whose last dimension is the vocabulary.

-inf, or the dtype's lowest finite value, is a banned token. Masks, `valid` and healths have one
entry for each row.
"""

from codegen.arguments import (
    GENERATOR,
    LARGEST,
    MASK,
    POLICY,
    SHARE,
    Range,
    flag,
    group,
    integer,
    pair,
    positive,
    setting,
    tensor,
)
from codegen.model import Operator
from codegen.results import GUARDED, SAMPLED, TOKEN_LOG_PROBS

TOKENS = [tensor("tokens", "Integer"), MASK]
SCORING = [
    setting("temperature", 1.0, grad=True, doc="A greedy row, with at most 0, is scored at 1."),
    integer("ignore_index", -100, "Masks out its row."),
    flag("entropy", True),
]


def divergence(name: str, doc: str) -> Operator:
    return Operator(
        name,
        f"{doc} for each row. Differentiable in both, any number of times.",
        [
            tensor("p_logits", logits=True, grad=True),
            tensor("q_logits", like="p_logits", grad=True),
            MASK,
        ],
        [POLICY],
        result=GUARDED,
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
        ],
        "TokenLogProbsOptions",
        TOKEN_LOG_PROBS,
        differentiable=["value", "entropy"],
        saved=["state"],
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
        ],
        "LinearTokenLogProbsOptions",
        TOKEN_LOG_PROBS,
        differentiable=["value", "entropy"],
        saved=["state"],
    ),
    divergence("categorical_kl", "KL(p || q)"),
    divergence("categorical_js", "The Jensen-Shannon divergence"),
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
        ],
        "SampleOptions",
        SAMPLED,
        random=True,
    ),
]
