"""The Monitor's counters, limits and saved inputs."""

import pytest
import torch

import rlguard


def values(bad, device="cpu"):
    x = torch.arange(100.0, device=device)
    x[7 : 7 + bad] = torch.nan
    return x


def health(bad, device="cpu"):
    return rlguard.masked_mean(values(bad, device), on_nonfinite="skip").health


def test_counters_are_flat_and_add_up_calls(device):
    monitor = rlguard.Monitor()
    monitor.record("loss", health(0, device))
    monitor.record("loss", health(2, device))
    monitor.record("rewards", health(0))
    with pytest.warns(
        rlguard.FaultWarning, match=r"at step 0, in loss: masked_mean: x\[7\] is nan; 2 of 200"
    ):
        counters = monitor.step()
    assert {type(value) for value in counters.values()} == {float}
    assert [counters[f"rlguard/loss/{field}"] for field in ("kept", "used", "nan")] == [200, 198, 2]
    assert (counters["rlguard/rewards/bad"], counters["rlguard/bad_share"]) == (0, 0.01)
    assert monitor.step() == {
        "rlguard/faults": 0,
        "rlguard/bad_share": 0,
        "rlguard/bad_steps_in_a_row": 0,
        "rlguard/total_faults": 2,
        "rlguard/total_bad_steps": 1,
    }


@pytest.mark.filterwarnings("error::rlguard.FaultWarning")
def test_it_warns_once_and_raises_when_faults_last():
    monitor = rlguard.Monitor(max_bad_steps=2)
    monitor.record("loss", health(1))
    with pytest.warns(rlguard.FaultWarning):
        monitor.step()
    for bad in (1, 0, 1, 1):
        monitor.record("loss", health(bad))
        monitor.step()
    monitor.record("loss", health(1))
    with pytest.raises(rlguard.FaultError, match="3 steps in a row"):
        monitor.step()
    assert monitor.counters["rlguard/total_bad_steps"] == 5


def test_a_large_share_raises_at_once_however_healthy_other_calls_are():
    monitor = rlguard.Monitor(max_bad_share=0.1)
    monitor.record("tokens", rlguard.masked_mean(torch.zeros(10**5)).health)
    monitor.record("rewards", health(11))
    with pytest.raises(rlguard.FaultError, match=r"in rewards: .* a share of 0.11 is more than"):
        monitor.step()
    assert monitor.step()["rlguard/faults"] == 0


def test_a_saturated_result_is_a_fault():
    monitor = rlguard.Monitor()
    monitor.record("sum", rlguard.aggregate(torch.full((9,), 3e38), reduction="sum").health)
    with pytest.warns(rlguard.FaultWarning, match="1 saturated"):
        monitor.step()


def test_offending_inputs_are_saved_for_torch_load(tmp_path, device):
    monitor = rlguard.Monitor(save_to=tmp_path / "faults", max_saves=2)
    x = values(1, device).bfloat16().requires_grad_()
    for _ in range(3):
        monitor.record("fine", health(0, device), {"x": values(0, device)})
        monitor.record("loss", health(1, device), {"x": x[5:9], "mask": x > 1, "weights": None})
        monitor.step()
    files = sorted((tmp_path / "faults").iterdir())
    assert [file.name for file in files] == ["rlguard-step0-rank0.pt", "rlguard-step1-rank0.pt"]
    saved = torch.load(files[1], weights_only=True)
    (call,) = saved["calls"]
    assert (saved["step"], call["name"], call["health"]) == (1, "loss", str(health(1)))
    expected = {"x": x[5:9].detach().cpu(), "mask": (x > 1).cpu()}
    torch.testing.assert_close(call["inputs"], expected, rtol=0, atol=0, equal_nan=True)


def test_a_folder_that_cannot_be_made_only_warns(tmp_path):
    (tmp_path / "taken").touch()
    monitor = rlguard.Monitor(save_to=tmp_path / "taken")
    monitor.record("loss", health(1), {"x": values(1)})
    with pytest.warns(rlguard.FaultWarning) as caught:
        monitor.step()
    assert "were not saved" in str(caught[0].message)


def test_wrong_calls_are_refused_by_name():
    with pytest.raises(ValueError, match="max_bad_share must be from 0 to 1"):
        rlguard.Monitor(max_bad_share=2)
    with pytest.raises(TypeError, match="health must be a Health, but got Reduced"):
        rlguard.Monitor().record("loss", rlguard.masked_mean(values(0)))
