"""Two and three real processes on loopback play rank_scenarios.py."""

import json
import subprocess
import sys

import pytest
import rank_scenarios
import torch

import rlguard


@pytest.fixture(scope="module", params=[2, 3])
def outcomes(request, tmp_path_factory):
    size, folder = request.param, tmp_path_factory.mktemp("ranks")
    ranks = [
        subprocess.Popen([sys.executable, rank_scenarios.__file__, str(rank), str(size), folder])
        for rank in range(size)
    ]
    try:
        assert [rank.wait(timeout=600) for rank in ranks] == [0] * size
    finally:
        for rank in ranks:
            rank.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(size)]


@pytest.mark.parametrize("name", rank_scenarios.SCENARIOS)
def test_on_every_rank(name, outcomes):
    for rank, outcome in enumerate(outcomes):
        assert outcome[name] == "passed", f"rank {rank}: {outcome[name]}"


def test_one_process_is_a_group_of_its_own():
    x = torch.randn(3, 5)
    stats = rlguard.masked_stats(x, dim=1)
    torch.testing.assert_close(rlguard.merge_across(stats)[0].var, stats.var)
    jagged = torch.nested.nested_tensor_from_jagged(
        torch.tensor([1, 0, 0, 1, 1]), torch.tensor([0, 2, 3, 5])
    )
    assert rlguard.global_denominator(jagged) == 3
    assert rlguard.global_denominator(jagged, reduction="seq-mean-token-mean") == 2


def test_wrong_calls_are_refused_by_name():
    x = torch.randn(3, 5)
    with pytest.raises(TypeError, match=r"but got RolloutMetrics; .* a `group` of their own"):
        rlguard.merge_across(rlguard.rollout_metrics(x, x))
    with pytest.raises(ValueError, match="reduction must be one of"):
        rlguard.global_denominator(x, reduction="sum")
    with pytest.raises(ValueError, match="shard must go with a group"):
        rlguard.token_log_probs(x, torch.zeros(3, dtype=torch.long), shard=(0, 5))
