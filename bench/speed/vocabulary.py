"""The operations over a vocabulary."""

import torch
from torch import Tensor

import rlguard
from bench.peers import textbook_vocabulary as textbook
from bench.speed.data import Data
from bench.speed.operations import Arguments, Formula, Operation, read


def _logits(data: Data) -> Tensor:
    return 2 * data.normal()


def _scoring_inputs(data: Data) -> Arguments:
    logits = _logits(data)
    rows, vocabulary = logits.shape
    return logits, torch.arange(rows, device=logits.device) * 7919 % vocabulary


def _guarded_log_probs(logits: Tensor, tokens: Tensor) -> Tensor:
    result = rlguard.token_log_probs(logits, tokens, temperature=textbook.TEMPERATURE)
    assert result.entropy is not None
    return (result.value + result.entropy).sum()


def _sampling(name: str, formula: Formula, **setting: float) -> Operation:
    def guarded(logits: Tensor) -> Tensor:
        drawn = rlguard.sample(logits, temperature=textbook.TEMPERATURE, **setting)
        return logits.gather(-1, drawn.value[:, None])[:, 0] / textbook.TEMPERATURE - drawn.log_prob

    return Operation(name, lambda data: (_logits(data),), guarded, formula, read, compiled=False)


TOKEN_LOG_PROBS = Operation(
    "token_log_probs forward + backward",
    inputs=_scoring_inputs,
    guarded=_guarded_log_probs,
    textbook=textbook.token_log_probs,
    rewrites=(textbook.token_log_probs_by_logsumexp,),
    floor=lambda logits, _: (read(logits), logits.detach().clone()),
    backward=True,
)
CATEGORICAL_KL = Operation(
    "categorical_kl forward + backward",
    inputs=lambda data: (_logits(data), _logits(data)),
    guarded=lambda p, q: rlguard.categorical_kl(p, q).value.sum(),
    textbook=textbook.categorical_kl,
    floor=lambda p, q: (read(p, q), p.detach() + q),
    backward=True,
)
SAMPLE_TOP_P = _sampling("sample top-p", textbook.sample_top_p, top_p=textbook.TOP_P)
SAMPLE_TOP_K = _sampling("sample top-k", textbook.sample_top_k, top_k=textbook.TOP_K)
