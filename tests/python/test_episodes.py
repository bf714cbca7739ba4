"""The docs' GAE calls for Gymnasium and Stable-Baselines3, against the latter's own GAE."""

import pytest
import snippets
import torch
from parity import import_peer

import rlguard

STEPS, ENVS, LIMIT, GAMMA, LAM = 60, 3, 14, 0.99, 0.95


def critic(observations):
    return 5 + torch.as_tensor(observations) @ torch.tensor([3.0, -1, 40, 2])


def advantages_by(recipe, **variables):
    variables |= {"torch": torch, "rlguard": rlguard}
    exec(snippets.marked(f"recipe: {recipe}"), variables)
    return variables["result"]


def episode_advantages(rewards, values, last_value):
    buffers, spaces = (
        import_peer("stable_baselines3.common.buffers"),
        import_peer("gymnasium.spaces"),
    )
    space = spaces.Discrete(2)
    buffer = buffers.RolloutBuffer(len(rewards), space, space, "cpu", LAM, GAMMA)
    buffer.rewards[:, 0], buffer.values[:, 0] = rewards, values
    buffer.compute_returns_and_advantage(last_value, torch.zeros(1).numpy())
    return torch.from_numpy(buffer.advantages[:, 0])


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_gymnasium(mode):
    envs = import_peer("gymnasium").make_vec(
        "CartPole-v1", ENVS, "sync", {"autoreset_mode": mode}, max_episode_steps=LIMIT
    )
    observations, _ = envs.reset(seed=0)
    envs.action_space.seed(0)
    steps = []
    for _ in range(STEPS):
        values = critic(observations)
        observations, rewards, terminated, truncated, info = envs.step(envs.action_space.sample())
        following, done = observations.copy(), terminated | truncated
        for env in done.nonzero()[0] if mode == "SameStep" else []:
            following[env] = info["final_obs"][env]
        if mode == "Disabled" and done.any():
            observations, _ = envs.reset(options={"reset_mask": done})
        steps.append(
            [
                torch.as_tensor(x)
                for x in (rewards, values, critic(following), terminated, truncated)
            ]
        )
    names = ("rewards", "values", "next_values", "terminated", "truncated")
    rollout = {
        name: torch.stack(x) for name, x in zip(names, zip(*steps, strict=True), strict=True)
    }
    assert rollout["terminated"].any()
    assert (rollout["truncated"] & ~rollout["terminated"]).any()

    recipe = "next step" if mode == "NextStep" else "same step"
    result = advantages_by(recipe, **rollout, was_done=torch.zeros(ENVS, dtype=torch.bool))
    expected = torch.zeros(STEPS, ENVS)
    for env in range(ENVS):
        rewards, values, next_values, terminated, truncated = (x[:, env] for x in rollout.values())
        first = 0
        for last in range(STEPS):
            if last >= first and (terminated[last] or truncated[last] or last == STEPS - 1):
                span = slice(first, last + 1)
                after = next_values[last] * ~terminated[last]
                expected[span, env] = episode_advantages(rewards[span], values[span], after)
                first = last + (2 if mode == "NextStep" else 1)
    torch.testing.assert_close(result.value.float(), expected, rtol=1e-5, atol=1e-4)


def test_stable_baselines3():
    make = import_peer("stable_baselines3.common.env_util").make_vec_env
    envs = make("CartPole-v1", ENVS, seed=0, env_kwargs={"max_episode_steps": LIMIT})
    agent = import_peer("stable_baselines3").PPO(
        "MlpPolicy", envs, n_steps=STEPS, batch_size=STEPS, n_epochs=1, seed=0, device="cpu"
    )
    buffer, compared = agent.rollout_buffer, []
    own = buffer.compute_returns_and_advantage

    def compare(last_values, dones):
        own(last_values, dones)
        result = advantages_by(
            "rollout buffer", buffer=buffer, last_values=last_values, dones=dones
        )
        torch.testing.assert_close(result.value.numpy(), buffer.advantages, rtol=1e-5, atol=1e-4)
        torch.testing.assert_close(result.returns.numpy(), buffer.returns, rtol=1e-5, atol=1e-4)
        compared.append(buffer.episode_starts.sum())

    buffer.compute_returns_and_advantage = compare
    agent.learn(2 * STEPS * ENVS)
    assert len(compared) == 2
    assert min(compared) > ENVS
