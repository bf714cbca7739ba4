"""A float16 GRPO step at full size, with NaN from the rollout engine in three responses."""

import importlib
import math
from pathlib import Path

import pytest
from parity import import_peer


@pytest.fixture
def incident(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return importlib.import_module("nan_rollout_incident")


def test_the_step_is_that_of_the_good_tokens(incident):
    batch = incident.draw_batch()
    step = incident.rlguard_step(batch)
    expected = incident.rlguard_step(batch.without_bad_tokens())
    assert all(map(math.isfinite, step.log.values()))
    assert step.gradient.any()
    assert step.gradient.equal(expected.gradient)

    bad, kept = batch.rollout_log_probs.isnan().sum().item(), batch.mask.sum().item()
    assert step.log == expected.log | {
        "rollout_corr/nonfinite_token_fraction": pytest.approx(bad / kept),
        "rollout_corr/nonfinite_seq_fraction": 3 / 512,
    }
    assert step.report == (
        "rollout_correction: rollout_log_probs[37, 100] is nan; "
        f"{bad} of {kept} kept positions skipped"
    )


def test_the_example_s_claims_about_verl_hold(incident):
    import_peer("verl")
    with pytest.raises(SystemExit) as stopped:
        incident.main()
    assert not stopped.value.code
