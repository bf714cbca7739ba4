"""The default policy's reports as Python sees them. The C++ laws test what each operator counts."""

import warnings

import pytest
import torch
from torch import nn

import rlguard


def arrived(device):
    """From a GPU, a report comes with a later call."""
    if device.type == "cuda":
        torch.cuda.synchronize()
    rlguard.report_faults()


def test_a_warning_comes_once_and_points_at_the_caller(device):
    values, zeros = torch.tensor([1, torch.nan, 2], device=device), torch.zeros(3, device=device)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(5):
            rlguard.value_loss(values, zeros, zeros)
        arrived(device)
    (warning,) = caught
    assert (warning.category, warning.filename) == (rlguard.FaultWarning, __file__)
    assert str(warning.message).startswith("value_loss: values[1] is nan")


@pytest.mark.parametrize("backend", [None, "aot_eager", "inductor"])
def test_a_dead_policy_is_stopped(backend, device):
    tokens, old = torch.zeros(2, 3, dtype=torch.long, device=device), -torch.ones(2, 3).to(device)
    logits = torch.full((2, 3, 5), torch.nan, device=device, requires_grad=True)
    steps = []

    def loss_of(logits):
        scored = rlguard.token_log_probs(logits, tokens)
        return rlguard.policy_loss(scored.value, old, old, scored.valid).value

    def train():
        step = (
            loss_of if backend is None else torch.compile(loss_of, backend=backend, fullgraph=True)
        )
        for _ in range(300):
            rlguard.token_log_probs(torch.zeros_like(logits), tokens)  # A healthy reference.
            steps.append(step(logits).backward())
            arrived(device)

    culprit = r"token_log_probs: logits\[0, 0, 0\] is nan"
    with (
        pytest.warns(rlguard.FaultWarning, match=culprit),
        pytest.raises(rlguard.FaultError, match=f"{culprit}.* 100 calls in a row"),
    ):
        train()
    assert len(steps) in (99, 100)


def test_one_bad_group_of_micro_batches_does_not_stop_a_run():
    bad, good = torch.full((4,), torch.nan), torch.ones(4)
    means = [rlguard.masked_mean(x).value for x in 3 * (64 * [bad] + [good])]
    assert torch.stack(means).isnan().sum() == 3 * 64


def test_the_streak_can_be_set():
    assert rlguard.set_max_bad_calls(1) == 100
    with pytest.raises(rlguard.FaultError):
        rlguard.masked_mean(torch.tensor([torch.nan]))
    with pytest.raises(ValueError, match="calls must be at least 1"):
        rlguard.set_max_bad_calls(0)


def test_a_warning_can_be_made_an_error():
    with warnings.catch_warnings(action="error"), pytest.raises(rlguard.FaultWarning):
        rlguard.whiten(torch.tensor([1, 2, torch.inf]))


def test_a_step_after_the_clip_keeps_the_weights_and_grad_scaler_sees_the_overflow(device):
    model = nn.Linear(3, 2, device=device)
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler(device.type)
    before = model.weight.detach().clone()
    scaler.scale(model(torch.full((3,), torch.inf, device=device)).sum()).backward()
    scaler.unscale_(optimizer)
    assert rlguard.clip_grad_norm_(model, 1.0).value.isnan()
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2.0**15
    optimizer.step()
    assert model.weight.equal(before)


def test_a_healthy_actor_does_not_hide_a_dead_critic():
    actor, critic = nn.Linear(3, 2), nn.Linear(3, 1)

    def train(steps):
        for _ in range(steps):
            for model, x in ((actor, 1.0), (critic, torch.nan)):
                model(torch.full((3,), x)).sum().backward()
                rlguard.clip_grad_norm_(model, 1.0)

    train(99)
    with pytest.raises(rlguard.FaultError, match=r"weight.grad\[0, 0\] is nan"):
        train(1)


def test_a_scan_of_nothing_but_bad_values_has_no_size(device):
    bad, good = torch.full((3,), torch.nan, device=device), torch.tensor([3.0, 4], device=device)
    assert rlguard.scan_tensors([bad]).total_norm.isnan()
    scan = rlguard.scan_tensors([bad, good, 0 * good])
    assert scan.norm.isnan().tolist() == scan.peak.isnan().tolist() == [True, False, False]
    assert scan.total_norm == 5


def test_a_wrong_mask_is_told_what_to_pass():
    x = torch.tensor([1.0, 2, 90])
    with pytest.raises(ValueError, match=r"`mask == 0` for an additive.* but got -inf"):
        rlguard.masked_mean(x, torch.tensor([0, 0, -torch.inf]))
    with pytest.raises(ValueError, match=r"`labels != -100`.* but got -100"):
        rlguard.global_denominator(torch.tensor([5, 7, -100]))
    assert rlguard.masked_mean(x, torch.tensor([3, 4, 0])).value == 1.5


def test_a_count_is_not_rounded_to_a_metrics_dtype():
    for dtype in (torch.bfloat16, torch.float16):
        metrics = {"a": torch.ones((), dtype=dtype), "n": torch.tensor(70_001)}
        assert rlguard.to_numbers(metrics) == {"a": 1, "n": 70_001}


def test_an_altered_health_can_be_printed():
    health = rlguard.masked_mean(torch.tensor([[1, torch.nan]])).health
    assert "altered" in str(rlguard.Health(health.tensor * 2))
    for word in range(len(health.tensor)):
        for value in (-1, 2**62, 0x0101010101010101):
            altered = health.tensor.index_fill(0, torch.tensor(word), value)
            assert str(rlguard.Health(altered))


def test_wrong_calls_get_named_errors():
    x = torch.randn(3, 5)
    with pytest.raises(TypeError, match="shard must be a list of integers"):
        rlguard.token_log_probs(x, torch.zeros(3, dtype=torch.long), shard=2)
    with pytest.raises(TypeError, match="b must be a tensor"):
        rlguard.to_numbers({"b": 2.0})
    for holder in (rlguard.RunningStats(), rlguard.Monitor(), rlguard.Sentinel([x])):
        with pytest.raises(TypeError, match="state must be a mapping"):
            holder.load_state_dict(None)


def test_a_negated_view_is_tempered_in_place():
    view = torch.tensor([1 + 2j, 3 + 4j]).conj().imag
    rlguard.apply_temperature_(view, 2.0)
    assert view.tolist() == [-1, -2]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_number_serves_as_a_bootstrap_a_location_or_a_scale(dtype, device):
    u = torch.ones(2, 3, dtype=dtype, device=device)
    assert rlguard.discounted_returns(u, bootstrap=4).value.tolist() == [[7, 6, 5]] * 2
    torch.testing.assert_close(
        rlguard.tanh_normal_log_prob(u, 0, 0.3).value,
        rlguard.tanh_normal_log_prob(u, 0 * u, 0.3 * u).value,
    )


def test_a_running_count_stops_at_its_largest_value():
    stats = rlguard.RunningStats()
    stats.load_state_dict(stats.state_dict() | {"count": torch.tensor(2**63 - 2)})
    stats.update(torch.ones(5))
    assert stats.count == 2**63 - 1


def test_a_monitor_adds_up_a_step_of_any_length():
    monitor = rlguard.Monitor(max_bad_share=1)
    health = rlguard.masked_mean(torch.tensor([1, 2, torch.nan])).health
    for _ in range(3000):
        monitor.record("mean", health)
    counters = monitor.step()
    assert (counters["rlguard/mean/kept"], counters["rlguard/mean/nan"]) == (9000, 3000)
