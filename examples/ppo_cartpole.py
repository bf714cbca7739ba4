"""Classic PPO on Gymnasium's CartPole, which learns though its sensors give NaN now and then.

It exits nonzero if it does not learn.
"""

import statistics
import sys
from collections import deque

import gymnasium
import torch
from torch import Tensor, nn

import rlguard

ENVIRONMENTS, STEPS, UPDATES, EPOCHS, MINIBATCHES = 8, 64, 50, 8, 2
FAULT_SHARE = 0.005


def network(outputs: int) -> nn.Module:
    layers = [nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)]
    rlguard.normc_(layers[-1].weight, 0.01)
    return nn.Sequential(*layers)


class Agent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.actor, self.critic = network(2), network(1)
        self.observations = rlguard.RunningStats((4,))

    def forward(self, seen: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Logits, values, and which samples are good.

        A mask alone would come too late: a NaN that enters a network spoils every weight's
        gradient. `normalize` gives 0 in its place, and says where.
        """
        states = self.observations.normalize(seen)
        return self.actor(states.value), self.critic(states.value)[..., 0], states.valid.all(-1)

    def loss(self, batch: dict[str, Tensor]) -> Tensor:
        logits, values, good = self(batch["seen"])
        mask = good & batch["mask"]
        scored = rlguard.token_log_probs(logits, batch["actions"], mask)
        advantages = rlguard.whiten(batch["advantages"], mask).value
        policy = rlguard.policy_loss(scored.value, batch["log_probs"], advantages, scored.valid)
        value = rlguard.value_loss(values, None, batch["returns"], mask, huber=10)
        return policy.value + value.value


def sensed(observations: object) -> Tensor:
    x = torch.as_tensor(observations)
    return x.masked_fill(torch.rand_like(x) < FAULT_SHARE, torch.nan)


class Rollouts:
    def __init__(self) -> None:
        vector = gymnasium.make_vec("CartPole-v1", ENVIRONMENTS, "sync")
        self.environments = gymnasium.wrappers.vector.RecordEpisodeStatistics(vector, 20)
        self.returns: deque[float] = self.environments.return_queue
        self.seen = sensed(self.environments.reset(seed=0)[0])
        self.resets = torch.zeros(ENVIRONMENTS, dtype=torch.bool)

    @torch.no_grad()
    def collect(self, agent: Agent) -> dict[str, Tensor]:
        steps = []
        for _ in range(STEPS):
            logits, values, good = agent(self.seen)
            drawn = rlguard.sample(logits)
            after, *outcome, _ = self.environments.step(drawn.value.numpy())
            rewards, terminated, truncated = map(torch.as_tensor, outcome)
            # After an episode's end, Gymnasium spends a step on the reset.
            kept, self.resets = ~self.resets, terminated | truncated
            row = (self.seen, drawn.value, drawn.log_prob, values, good, kept)
            steps.append((*row, rewards.float() / 10, self.resets, terminated))
            self.seen = sensed(after)
        seen, actions, log_probs, values, good, kept, rewards, done, terminated = map(
            torch.stack, zip(*steps, strict=True)
        )
        # A step with a bad observation still has its reward and its end, so it stays in the scan.
        next_values = torch.cat([values[1:], agent(self.seen)[1][None]])
        ends = {"done": done, "terminated": terminated, "next_values": next_values}
        result = rlguard.gae(rewards, values, kept, gamma=0.99, lam=0.95, dim=0, **ends)
        batch = {"seen": seen, "actions": actions, "log_probs": log_probs}
        batch |= {
            "advantages": result.value,
            "returns": result.returns,
            "mask": result.valid & good,
        }
        return {name: x.flatten(0, 1) for name, x in batch.items()}


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    agent, rollouts = Agent(), Rollouts()
    optimizer = torch.optim.Adam(agent.parameters())
    guard = rlguard.guard(agent, optimizer)
    for update in range(1, UPDATES + 1):
        batch = rollouts.collect(agent)
        optimizer.param_groups[0]["lr"] = 2e-3 * (1 - update / UPDATES)
        for _ in range(EPOCHS):
            for rows in torch.randperm(ENVIRONMENTS * STEPS).chunk(MINIBATCHES):
                optimizer.zero_grad()
                agent.loss({name: x[rows] for name, x in batch.items()}).backward()
                optimizer.step()
        agent.observations.update(batch["seen"])
        if update % 10 == 0:
            skipped = guard.metrics()["rlguard/total_skipped_steps"]
            score = float(statistics.fmean(rollouts.returns))
            print(f"update {update}: return {score:.0f}, {skipped:.0f} steps skipped")
    sys.exit(score < 300)


if __name__ == "__main__":
    main()
