"""verl with rlguard.verl.replace, beside plain verl on a batch from which the faults were taken."""

import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import verl_step
from parity import Rollout, import_peer
from verl_step import CALLS

REPLACING = os.environ | {"VERL_USE_EXTERNAL_MODULES": "rlguard.verl.replace"}
# What each kind of call reads, and whether a bad value there costs a token or a response.
FAULTS = {
    "correction": ("sampled", "token"),
    "loss": ("old", "token"),
    "kl_loss": ("ref", "token"),
    "value_loss": ("values", "token"),
    "advantages": ("rewards", "response"),
    "data_metrics": ("rewards", "response"),
}
FAULTY_CALLS = [name for name in CALLS if name.split()[0] in FAULTS]
BAD_ROWS = [3, 8]


def clean_batch():
    torch.manual_seed(0)
    return vars(Rollout.draw(torch.float32)) | {"groups": torch.arange(24) % 6}


def faulty_batch(name):
    """Row 3 has one bad value, and row 8 nothing else."""
    batch = clean_batch()
    x = batch[FAULTS[name.split()[0]][0]]
    x[3, 0], x[8] = math.inf, math.nan
    return batch


def dead_batch():
    batch = clean_batch()
    batch["old"][:] = math.nan
    return batch


@pytest.fixture(scope="module")
def replaced(tmp_path_factory):
    file = tmp_path_factory.mktemp("verl") / "cases.pt"
    cases = {(name, "clean"): clean_batch() for name in CALLS}
    cases |= {(name, "faulty"): faulty_batch(name) for name in FAULTY_CALLS}
    cases |= {(name, "dead"): dead_batch() for name in CALLS if name.startswith("loss")}
    cases["kl_in_rewards", "faulty"] = faulty_batch("kl_loss")
    cases["resampled", "faulty"] = faulty_batch("advantages")
    torch.save(cases, file)
    subprocess.run([sys.executable, verl_step.__file__, file], env=REPLACING, check=True)
    return torch.load(file)


def assert_has(found, expected):
    for key, value in expected.items():
        assert value.isfinite().all(), key
        torch.testing.assert_close(
            found[key].double(), value.double(), rtol=2e-4, atol=2e-5, msg=lambda s, k=key: k + s
        )


@pytest.mark.parametrize("name", CALLS)
def test_on_clean_data_it_gives_what_verl_does(name, replaced):
    assert_has(replaced[name, "clean"], verl_step.run(name, clean_batch()))


@pytest.mark.parametrize("name", FAULTY_CALLS)
def test_on_faulty_data_it_gives_what_verl_does_without_the_faults(name, replaced):
    batch, found = clean_batch(), replaced[name, "faulty"]
    batch["mask"][3, 0] = 0
    lost = BAD_ROWS if FAULTS[name.split()[0]][1] == "response" else [8]
    rows = torch.tensor([row not in lost for row in range(24)])
    assert not any(x[~rows].any() for x in found.values() if x.dim() > 0)
    found = {key: x[rows] if x.dim() > 0 else x for key, x in found.items()}
    assert_has(found, verl_step.run(name, {key: x[rows] for key, x in batch.items()}))


@pytest.mark.parametrize("name", [name for name in CALLS if name.startswith("loss")])
def test_a_micro_batch_with_no_good_token_has_no_gradient_and_the_same_keys(name, replaced):
    assert replaced[name, "dead"].keys() == replaced[name, "clean"].keys()
    assert not replaced[name, "dead"]["gradient"].any()


def test_a_bad_reference_adds_no_penalty_to_the_rewards(replaced):
    found, expected = replaced["kl_in_rewards", "faulty"], replaced["kl_in_rewards", "clean"]
    rewards, scores = expected["rewards"].clone(), clean_batch()["rewards"]
    rewards[3, 0], rewards[8] = scores[3, 0], scores[8]
    assert found["rewards"].equal(rewards)
    assert all(x.isfinite().all() for x in found.values())


def test_resampling_draws_no_response_with_a_bad_reward(replaced):
    scores = replaced["resampled", "faulty"]["scores"]
    assert len(scores) == 24
    assert scores.isfinite().all()


def test_bad_counts_reach_verls_metrics(replaced):
    mask = clean_batch()["mask"]
    assert replaced["loss dro", "faulty"]["actor/rlguard/bad"] == 1 + mask[8].sum()
    counts = replaced["data_metrics", "faulty"]
    # From three corrections and two bypass losses.
    assert counts["rlguard/rollout_log_probs/bad"] == 5 * (1 + mask[8].sum())


def test_a_reward_on_a_bad_token_moves_to_a_good_one():
    batch = clean_batch()
    batch["mask"][0], batch["rewards"][0] = 1, torch.eye(45)[44]
    batch["sampled"][0, 40:] = math.nan
    theirs = verl_step.helper.compute_rollout_correction_and_add_to_batch

    def masking(data, config):
        data.batch["response_mask"][0, 40:] = 0
        return theirs(data, config)

    ours = import_peer("rlguard.verl._rollout").correction_of_batch
    data, _ = ours(masking, verl_step.data_of(batch), {})
    assert data.batch["token_level_rewards"][0].equal(torch.eye(45)[39])


def test_a_micro_batch_with_nan_metrics_spoils_no_mean_over_ranks():
    import_peer("rlguard.verl")
    metric = import_peer("verl.utils.metric").Metric
    ranks = [metric("mean"), metric("mean")]
    ranks[0].extend([1.0, math.nan])
    ranks[1].extend([2.0, 6.0])
    assert metric.aggregate_dp(ranks) == 3


@pytest.mark.parametrize(
    ("file", "old", "new", "reason"),
    [
        ("version/version", "0.9", "0.10", r"but this is 0\.10"),
        ("workers/engine/base.py", "def train_batch", "def fit_batch", "BaseEngine.train_batch"),
    ],
)
def test_a_verl_that_it_does_not_know_is_refused_whole(file, old, new, reason, tmp_path):
    other = tmp_path / "verl"
    shutil.copytree(Path(verl_step.verl.__file__).parent, other)
    (other / file).write_text((other / file).read_text().replace(old, new))
    program = f"""
import pytest
from verl.trainer.ppo import core_algos
before = dict(vars(core_algos)), core_algos.POLICY_LOSS_REGISTRY["vanilla"]
with pytest.raises(ImportError, match={reason!r}):
    import rlguard.verl.replace
assert before == (vars(core_algos), core_algos.POLICY_LOSS_REGISTRY["vanilla"])
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
