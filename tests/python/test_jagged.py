"""A jagged nested tensor gives the results of the padded batch."""

import pytest
import torch
from calls import tensors_of

import rlguard

LENGTHS = [3, 0, 7, 1, 5]

# Each takes two per-token tensors, a value for each row and a mask.
CALLS = {
    "log_ratio": lambda x, y, rows, mask: rlguard.masked_log_ratio(x, y, mask),
    "l2_normalize": lambda x, y, rows, mask: rlguard.l2_normalize(x, mask),
    "whiten": lambda x, y, rows, mask: rlguard.whiten(x, mask),
    "whiten_rows": lambda x, y, rows, mask: rlguard.whiten(x, mask, dim=-1),
    "stats": lambda x, y, rows, mask: rlguard.masked_stats(x, mask, dim=-1),
    "mean": lambda x, y, rows, mask: rlguard.masked_mean(x, mask),
    "screen": lambda x, y, rows, mask: rlguard.screen([x, y, rows], mask),
    "ppo": lambda x, y, rows, mask: rlguard.policy_loss(x, y, rows, mask, weights=y),
    "gspo": lambda x, y, rows, mask: rlguard.policy_loss(x, y, rows, mask, kind="gspo"),
    "on_policy": lambda x, y, rows, mask: rlguard.policy_loss(x, None, y, mask, reduction="none"),
    "kl": lambda x, y, rows, mask: rlguard.kl_estimate(x, y, mask, reduction="none"),
    "value_loss": lambda x, y, rows, mask: rlguard.value_loss(x, y, y * 2, mask),
    "aggregate": lambda x, y, rows, mask: rlguard.aggregate(
        x, mask, reduction="seq_mean_token_mean"
    ),
    "gae": lambda x, y, rows, mask: rlguard.gae(x, y, mask, lam=0.9, done=y > 1, bootstrap=rows),
    "returns": lambda x, y, rows, mask: rlguard.discounted_returns(x, mask, gamma=0.9),
    "vtrace": lambda x, y, rows, mask: rlguard.vtrace(x, y, y, x, mask, next_values=y * 2),
    "correction": lambda x, y, rows, mask: rlguard.rollout_correction(
        x, y, mask, level="sequence", reject={"token_k2": 1.0}
    ),
    "drift": lambda x, y, rows, mask: rlguard.rollout_metrics(x, y, mask),
}


def jagged(values, offsets):
    return torch.nested.nested_tensor_from_jagged(values, torch.as_tensor(offsets))


@pytest.mark.parametrize("name", CALLS)
def test_values_and_gradients_are_the_padded_ones(name, device):
    offsets = torch.tensor([0, *LENGTHS], device=device).cumsum(0)
    inside = torch.arange(max(LENGTHS), device=device) < offsets.diff()[:, None]
    x, y = torch.randn(2, *inside.shape, dtype=torch.float64, device=device)
    x.requires_grad_()
    rows = torch.randn(len(LENGTHS), dtype=torch.float64, device=device)
    mask = inside & (torch.rand_like(y) > 0.2)

    def pack(padded):
        return jagged(padded[inside], offsets)

    packed_x = pack(x)
    result = CALLS[name](packed_x, pack(y), rows, pack(mask))
    padded = CALLS[name](x, y, rows, mask)
    actual, expected = tensors_of(result), tensors_of(padded)
    del actual["health"], expected["health"]
    for field in ("kept", "used", "empty_rows"):
        assert getattr(result.health, field) == getattr(padded.health, field)
    for field, tensor in expected.items():
        if tensor.shape == inside.shape:
            assert actual[field].shape == packed_x.shape
            actual[field], expected[field] = actual[field].values(), tensor[inside]
    torch.testing.assert_close(actual, expected, rtol=1e-12, atol=1e-12)

    if any(tensor.requires_grad for tensor in expected.values()):
        totals = [sum(t.double().sin().sum() for t in side.values()) for side in (actual, expected)]
        gradients = [torch.autograd.grad(total, x) for total in totals]
        torch.testing.assert_close(*gradients, rtol=1e-12, atol=1e-12)


def test_a_jagged_leaf_gets_a_jagged_gradient():
    x = torch.nested.nested_tensor(
        [torch.ones(1), torch.ones(4)], layout=torch.jagged, requires_grad=True
    )
    rlguard.aggregate(x, reduction="seq_mean_token_mean").value.backward()
    assert [row.tolist() for row in x.grad.unbind()] == [[0.5], [0.125] * 4]


def test_a_culprit_is_named_by_its_flat_position():
    x = jagged(torch.tensor([1, 2, 3, torch.nan, 5]), [0, 2, 5])
    result = rlguard.masked_mean(x, dim=-1, on_nonfinite="skip_row")
    assert result.value.tolist() == [1.5, 0]
    assert "x[3] is nan" in str(result.health)


FLAT = torch.arange(6.0)
ROWS = jagged(FLAT, [0, 2, 6])


def with_gaps():
    starts, lengths = torch.tensor([0, 1]), torch.tensor([2, 1])
    return torch.nested.narrow(FLAT.view(2, 3), 1, starts, lengths, layout=torch.jagged)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda: rlguard.whiten(jagged(FLAT.view(3, 2), [0, 1, 3])), "whiten: x must"),
        (lambda: rlguard.whiten(with_gaps()), "whiten: x must"),
        (lambda: rlguard.whiten(torch.nested.nested_tensor([FLAT, FLAT[:2]])), "whiten: x must"),
        (lambda: rlguard.whiten(ROWS, offsets=ROWS.offsets()), "whiten: offsets must"),
        (lambda: rlguard.whiten(ROWS, torch.ones(2, 4)), "whiten: mask must"),
        (lambda: rlguard.whiten(jagged(FLAT, [0, 7, 6])), "whiten: offsets must"),
        (
            lambda: rlguard.kl_estimate(ROWS, jagged(FLAT, [0, 3, 6])),
            "kl_estimate: ref_log_probs must",
        ),
        (lambda: rlguard.whiten(FLAT, ROWS), "whiten: mask must"),
        (lambda: rlguard.pearson(ROWS, ROWS), "pearson: x must"),
    ],
)
def test_a_wrong_jagged_call_names_its_cause(call, text):
    with pytest.raises((TypeError, ValueError), match=text):
        call()


def test_dense_advantages_are_per_row_even_with_as_many_rows_as_tokens():
    log_probs = jagged(torch.zeros(3), [0, 0, 1, 3])
    loss = rlguard.policy_loss(log_probs, None, torch.tensor([1.0, 2, 3]))
    assert loss.value.item() == pytest.approx(-8 / 3)
