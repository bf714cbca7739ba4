"""What the Python layer adds: result objects, error types and saved state."""

import copy
import dataclasses
import io
import pickle
from pathlib import Path

import pytest
import torch

import rlguard

NAN, INF = torch.nan, torch.inf


def test_a_step_survives_padding_and_a_bad_token(device):
    log_probs = torch.tensor([[-1, -INF, -2]], device=device, requires_grad=True)
    old = torch.tensor([[-1.25, -INF, NAN]], device=device)
    mask = torch.tensor([[1, 0, 1]], device=device)
    loss = rlguard.policy_loss(log_probs, old, torch.ones(1, device=device), mask, clip_high=0.5)
    loss.value.backward()
    assert loss.value.item() == pytest.approx(-1.2840254)
    assert log_probs.grad[0].tolist() == pytest.approx([-1.2840254, 0, 0])
    assert loss.valid is None
    assert rlguard.to_numbers(loss.metrics) == {
        "pg_clipfrac": 0,
        "pg_clipfrac_lower": 0,
        "ppo_kl": -0.25,
    }
    assert (
        str(loss.health) == "policy_loss: old_log_probs[0, 2] is nan; 1 of 2 kept positions skipped"
    )
    with pytest.raises(dataclasses.FrozenInstanceError):
        loss.value = None


def test_stats_fields_have_their_names():
    stats = rlguard.masked_stats(torch.tensor([1.0, 3, 8]))
    expected = {"count": 3, "sum": 12, "mean": 4, "var": 13, "std": 13**0.5, "min": 1, "max": 8}
    assert {name: getattr(stats, name).item() for name in expected} == pytest.approx(expected)


def test_health_fields_have_their_names():
    row = [NAN] + [INF] * 2 + [-INF] * 3 + [30.0] * 4 + [0.0] * 5
    log_p = torch.tensor([row] * 9)
    mask = torch.arange(9).eq(0).unsqueeze(1)
    health = rlguard.masked_log_ratio(log_p, torch.zeros_like(log_p), mask).health
    expected = {"kept": 15, "used": 9, "bad": 6, "nan": 1, "pos_inf": 2, "neg_inf": 3}
    expected |= {"out_of_domain": 0, "clamped": 4, "saturated": 0, "empty_rows": 8, "ok": False}
    assert {name: getattr(health, name).item() for name in expected} == expected

    x = torch.zeros(1)
    assert rlguard.policy_loss(x, x, x, denominator=x - 1).health.out_of_domain == 1
    saturated = rlguard.masked_stats(torch.full((2,), 3e38)).health
    assert (saturated.saturated, saturated.bad, saturated.ok) == (1, 0, False)


def test_healths_add_up_and_keep_the_earlier_culprit():
    good = rlguard.masked_mean(torch.ones(3)).health
    first = rlguard.whiten(torch.tensor([[1, INF]])).health
    second = rlguard.masked_mean(torch.tensor([NAN])).health
    total = pickle.loads(pickle.dumps(sum([good, first, second])))
    assert str(total) == "whiten: x[0, 1] is inf; 2 of 6 kept positions skipped"


def test_a_health_cannot_pass_for_true():
    with pytest.raises(TypeError, match="read its `ok`"):
        bool(rlguard.masked_mean(X).health)


def test_raise_names_the_value_and_writes_nothing():
    logits = torch.tensor([[1, 2], [3, NAN]])
    with pytest.raises(FloatingPointError, match=r"logits\[1, 1\] is nan") as caught:
        rlguard.apply_temperature_(logits, 2.0, on_nonfinite="raise")
    assert caught.type is rlguard.NonFiniteError
    assert logits[0].tolist() == [1, 2]


X = torch.zeros(2, 3)


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: rlguard.whiten([1.0]), TypeError, "whiten: x must be a tensor, but got list"),
        (lambda: rlguard.whiten(None), TypeError, "whiten: x must be .*, but got no tensor"),
        (lambda: rlguard.whiten(X, [1]), TypeError, "whiten: mask must be a tensor, but got list"),
        (lambda: rlguard.whiten(X, dim=(0, 1)), TypeError, "dim must be an integer, but got tuple"),
        (lambda: rlguard.whiten(X, eps="1"), TypeError, "eps must be a number, but got str"),
        (lambda: rlguard.whiten(X, on_nonfinite=1), TypeError, "on_nonfinite must be a string"),
        (lambda: rlguard.whiten(X, on_nonfinite="drop"), ValueError, "on_nonfinite must be one of"),
        (lambda: rlguard.whiten(X, X[:, 0]), ValueError, r"mask must .* x \[2, 3\].* shape \[2\]"),
        (lambda: rlguard.whiten(X.to_sparse()), TypeError, "x must be a dense tensor"),
        (lambda: rlguard.whiten(X, X.to("meta")), ValueError, "mask must be on the device of x"),
        (lambda: rlguard.l2_normalize(X.long()), TypeError, "x must be a float16, .* got int64"),
        (lambda: rlguard.group_normalize(X, 1.5), TypeError, "groups must be an integer"),
        (lambda: rlguard.apply_temperature(X, None), TypeError, "temperature must be a number"),
        (lambda: rlguard.policy_loss(X, X, None), TypeError, "advantages must be .* no tensor"),
        (lambda: rlguard.normc_(X, generator=0), TypeError, "generator must be a torch.Generator"),
        (lambda: rlguard.RunningStats().merge(X), TypeError, "other must be a RunningStats"),
        (lambda: rlguard.RunningStats(-1), ValueError, "shape must have no negative size"),
    ],
)
def test_a_wrong_call_names_its_cause(call, error, text):
    with pytest.raises(error, match=text):
        call()


def test_normc_takes_a_parameter_and_a_generator():
    layers = [torch.nn.Linear(5, 3) for _ in range(2)]
    for layer in layers:
        generator = torch.Generator().manual_seed(1)
        assert rlguard.normc_(layer.weight, 0.5, generator=generator) is layer.weight
    assert layers[0].weight.equal(layers[1].weight)
    assert layers[0].weight.norm(dim=1).tolist() == pytest.approx([0.5] * 3)


def test_running_stats_resume_bit_for_bit(device):
    stats = rlguard.RunningStats(3, device=device)
    stats.update(torch.randn(5, 3, device=device))
    file = io.BytesIO()
    torch.save(stats.state_dict(), file)
    file.seek(0)
    resumed = rlguard.RunningStats(3, device=device)
    resumed.load_state_dict(torch.load(file, map_location="cpu"))
    batch = torch.randn(4, 3, device=device)
    for each in (stats, resumed):
        each.update(batch)
    torch.testing.assert_close(resumed.state_dict(), stats.state_dict(), rtol=0, atol=0)


def test_running_stats_of_format_1_still_open():
    stats = rlguard.RunningStats(2)
    stats.load_state_dict(torch.load(Path(__file__).parent / "running_stats_v1.pt"))
    assert (stats.count.tolist(), stats.mean.tolist(), stats.var.tolist()) == (
        [2, 1],
        [2, 5],
        [1, 0],
    )


@pytest.mark.parametrize(
    "damage",
    [
        {"var": None},
        {"version": torch.tensor(2)},
        {"mean": torch.tensor([NAN, 0], dtype=torch.float64)},
        {"var": torch.tensor([-1.0, 0], dtype=torch.float64)},
        {"count": torch.tensor([1, 1, 1])},
    ],
)
def test_a_damaged_state_is_refused_and_changes_nothing(damage):
    stats = rlguard.RunningStats(2)
    stats.update(torch.randn(4, 2))
    other = copy.deepcopy(stats)
    other.update(torch.randn(4, 2))
    before = stats.state_dict()
    with pytest.raises(ValueError, match=next(iter(damage))):
        stats.load_state_dict(other.state_dict() | damage)
    torch.testing.assert_close(stats.state_dict(), before, rtol=0, atol=0)


def test_normalize_can_be_differentiated_after_an_update():
    stats = rlguard.RunningStats()
    stats.update(torch.tensor([0.0, 4.0]))
    x = torch.ones(2, requires_grad=True)
    value = stats.normalize(x, eps=0).value
    stats.update(torch.tensor([100.0]))
    value.sum().backward()
    assert x.grad.tolist() == [0.5, 0.5]


def test_a_loss_has_backward():
    x = torch.ones(4, requires_grad=True)
    rlguard.aggregate(x).backward()
    assert x.grad.tolist() == [0.25] * 4
