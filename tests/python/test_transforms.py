"""torch.func's transforms, and second derivatives where finite differences cannot check them."""

import dataclasses
import math

import pytest
import torch
from calls import CALLS, Batch, each_differentiable_call, parametrize, tensors_of
from torch import func

import rlguard

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
PURE = [call for call in CALLS if call.name not in ("temperature_", "temperature_view", "sample")]


def total_of(call, batch):
    """A number that depends on `x` through each of the call's results."""
    tracked = tensors_of(call.run(batch.tracking(["x"])))
    names = [name for name, value in tracked.items() if value.requires_grad]

    def total(x):
        tensors = tensors_of(call.run(dataclasses.replace(batch, x=x)))
        return sum(tensors[name].sin().sum() for name in names)

    return total


@each_differentiable_call
def test_func_grad_equals_backward(call, device):
    batch = Batch.draw(device)
    total, x = total_of(call, batch), batch.x.clone().requires_grad_()
    (expected,) = torch.autograd.grad(total(x), x)
    torch.testing.assert_close(func.grad(total)(batch.x), expected, rtol=0, atol=0)


@parametrize(PURE)
def test_vmap_equals_a_loop(call, device):
    batch = Batch.draw(device)
    samples = batch.x + 0.1 * torch.randn(3, *batch.x.shape, device=device)

    def run(x):
        results = tensors_of(call.run(dataclasses.replace(batch, x=x)))
        return results | ({"gradient": func.grad(total)(x)} if call.differentiable else {})

    total = total_of(call, batch)
    looped = [run(x) for x in samples]
    expected = {name: torch.stack([each[name] for each in looped]) for name in looped[0]}
    torch.testing.assert_close(func.vmap(run, 1)(samples.movedim(0, 1)), expected)


@parametrize([call for call in CALLS if call.twice])
def test_nested_transforms_give_autograds_hessian(call):
    batch = Batch.draw("cpu", dtype=torch.float64)
    total = total_of(call, batch)
    expected = torch.autograd.functional.hessian(total, batch.x)
    assert expected.any()
    torch.testing.assert_close(func.jacrev(func.grad(total))(batch.x), expected)


def test_per_sample_gradients_of_a_policy():
    policy = torch.nn.Linear(5, 3)
    states, actions, advantages = torch.randn(6, 5), torch.randint(3, (6,)), torch.randn(6)
    advantages[2] = math.nan

    def loss(weights, state, action, advantage):
        scored = rlguard.token_log_probs(func.functional_call(policy, weights, state), action)
        return rlguard.policy_loss(scored.value, None, advantage, on_nonfinite="skip").value

    weights = dict(policy.named_parameters())
    found = func.vmap(func.grad(loss), (None, 0, 0, 0))(weights, states, actions, advantages)
    errors = policy(states).softmax(-1) - torch.eye(3)[actions]
    torch.testing.assert_close(found["bias"], errors * advantages.nan_to_num()[:, None])


def naive_loss(kind, x, old, advantages):
    ratio = (x - old).exp()
    return {
        "ppo": -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages),
        "cispo": -ratio.clamp(0.8, 1.2).detach() * advantages * x,
        "kl_cov": -ratio * advantages + 0.1 * (x - old).abs(),
    }[kind].mean()


@pytest.mark.parametrize("on_policy", [False, True])
@pytest.mark.parametrize("kind", ["ppo", "cispo", "kl_cov"])
def test_a_meta_gradient_is_the_naive_formulas_whatever_the_bad_tokens_hold(kind, on_policy):
    good = torch.tensor([1, 1, 0, 1, 0, 1, 1]).bool()
    start, old, advantages = torch.randn(3, 7, dtype=torch.float64) / 4
    old[2], advantages[2], advantages[4] = -9999, math.inf, math.nan

    def ours(x):
        behavior = None if on_policy else old
        options = {"kind": kind, "cov_share": 1, "on_nonfinite": "skip"}
        return rlguard.policy_loss(x, behavior, advantages, **options).value

    def theirs(x):
        return naive_loss(kind, x[good], (x.detach() if on_policy else old)[good], advantages[good])

    def meta_gradient(loss):
        def after_a_step(w):
            return (w - func.grad(lambda v: loss(v.sin()))(w)).square().sum()

        return func.grad(after_a_step)(start)

    torch.testing.assert_close(meta_gradient(ours), meta_gradient(theirs))
