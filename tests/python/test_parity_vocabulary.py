"""Log-probs and entropy equal verl's and TRL's, and the sampler keeps what transformers keeps."""

import pytest
import torch
from parity import import_peer

import rlguard


@pytest.fixture
def batch():
    return 3 * torch.randn(3, 5, 300, dtype=torch.float64), torch.randint(300, (3, 5))


@pytest.mark.parametrize(
    ("module", "log_probs"),
    [
        ("verl.utils.torch_functional", "logprobs_from_logits_v2"),
        ("trl.trainer.utils", "selective_log_softmax"),
    ],
)
def test_log_probs_and_entropy(batch, module, log_probs):
    theirs = import_peer(module)
    logits, tokens = batch[0].requires_grad_(), batch[1]
    ours = rlguard.token_log_probs(logits, tokens, temperature=0.7)
    expected = (
        getattr(theirs, log_probs)(logits / 0.7, tokens),
        theirs.entropy_from_logits(logits / 0.7),
    )
    for actual, wanted in zip((ours.value, ours.entropy), expected, strict=True):
        torch.testing.assert_close(actual, wanted)
        incoming = torch.randn_like(wanted)
        gradients = [
            torch.autograd.grad(x, logits, incoming, retain_graph=True) for x in (actual, wanted)
        ]
        torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(
    ("warper", "setting"),
    [
        ("TopKLogitsWarper", {"top_k": 20}),
        ("TopPLogitsWarper", {"top_p": 0.8}),
        ("MinPLogitsWarper", {"min_p": 0.05}),
    ],
)
def test_the_sampler_filters_as_transformers_does(batch, warper, setting):
    logits = batch[0].flatten(0, 1)
    filtered = getattr(import_peer("transformers"), warper)(**setting)(None, logits / 1.3)
    drawn = rlguard.sample(logits, temperature=1.3, **setting)
    torch.testing.assert_close(
        drawn.log_prob, filtered.log_softmax(-1).gather(-1, drawn.value[:, None])[:, 0]
    )
