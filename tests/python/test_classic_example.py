import pytest
import torch
from parity import import_peer

import rlguard


def test_a_nan_observation_costs_only_its_own_sample():
    import_peer("gymnasium")
    example = import_peer("examples.ppo_cartpole")
    agent = example.Agent()
    with pytest.warns(rlguard.FaultWarning):
        batch = example.Rollouts().collect(agent)
    batch["seen"][7, 2], batch["mask"][7] = torch.nan, True
    good = batch["seen"].isfinite().all(-1)

    def gradients(samples):
        return torch.autograd.grad(agent.loss(samples), list(agent.parameters()))

    without = {name: x[good] for name, x in batch.items()}
    torch.testing.assert_close(gradients(batch), gradients(without))
