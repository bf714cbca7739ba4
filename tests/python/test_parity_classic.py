"""On clean input, the calls of classic RL give what Stable-Baselines3, TorchRL and torch give."""

import pytest
import torch
from parity import assert_matches, each_dtype, import_peer
from torch import distributions

import rlguard

pytestmark = each_dtype


def assert_gradients_match(ours, theirs, leaves):
    assert_matches(ours, theirs)
    incoming = torch.randn_like(ours)
    found, expected = (torch.autograd.grad(x, leaves, incoming.to(x)) for x in (ours, theirs))
    for mine, wanted in zip(found, expected, strict=True):
        assert_matches(mine, wanted, "gradient")


def leaves_of(dtype, *shapes):
    return [(torch.randn(shape, dtype=dtype) / 2).requires_grad_() for shape in shapes]


def test_gaussian_policies(dtype):
    theirs = import_peer("stable_baselines3.common.distributions")
    x, loc, log_scale = leaves = leaves_of(dtype, (50, 6), (50, 6), (6,))

    def policy(kind):
        return kind(6).proba_distribution(loc.double(), log_scale.double())

    ours = rlguard.normal_log_prob(x, loc, log_scale, sum_last_dim=True).value
    assert_gradients_match(
        ours, policy(theirs.DiagGaussianDistribution).log_prob(x.double()), leaves
    )
    ours = rlguard.normal_entropy(log_scale.expand_as(loc), sum_last_dim=True).value
    assert_gradients_match(ours, policy(theirs.DiagGaussianDistribution).entropy(), [log_scale])
    squashed = policy(theirs.SquashedDiagGaussianDistribution)
    squashed.epsilon = 0
    ours = rlguard.tanh_normal_log_prob(x, loc, log_scale.exp(), sum_last_dim=True).value
    assert_gradients_match(ours, squashed.log_prob(x.double().tanh(), x.double()), leaves)


def test_gaussian_kl(dtype):
    leaves = leaves_of(dtype, (50, 6), (50, 6), (50, 1), (6,))
    p, q = (distributions.Normal(m.double(), s.double().exp()) for m, s in (leaves[:2], leaves[2:]))
    assert_gradients_match(
        rlguard.normal_kl(*leaves).value, distributions.kl_divergence(p, q), leaves
    )


def test_huber(dtype):
    values, returns = leaves_of(dtype, (200,), (200,))
    theirs = torch.nn.functional.huber_loss(values.double(), returns.double(), delta=0.4)
    assert_gradients_match(
        rlguard.value_loss(values, None, returns, huber=0.4).value, theirs, [values]
    )


def test_explained_variance(dtype):
    returns, noise = torch.randn(2, 500, dtype=dtype)
    values = 0.8 * returns + 0.5 * noise + 3
    theirs = import_peer("stable_baselines3.common.utils").explained_variance
    expected = theirs(values.double().numpy(), returns.double().numpy())
    assert_matches(rlguard.explained_variance(values, returns).value, expected)


@pytest.mark.parametrize("dim", [None, 0, -1])
def test_quantiles_and_logsumexp(dim, dtype):
    (x,), q = leaves_of(dtype, (37, 41)), torch.tensor([0, 0.013, 0.5, 0.8, 1], dtype=torch.float64)
    mask = torch.rand(x.shape) > 0.3
    theirs = x.double().where(mask, torch.nan).nanquantile(q, dim)
    assert_gradients_match(rlguard.masked_quantile(x, q, mask, dim=dim).value, theirs, [x])
    theirs = x.double().where(mask, -torch.inf).logsumexp((0, 1) if dim is None else dim)
    assert_gradients_match(rlguard.masked_logsumexp(x, mask, dim=dim).value, theirs, [x])


def test_a_quantile_of_more_than_torch_takes(dtype):
    x = torch.arange(2**24 + 2, dtype=dtype).flip(0).sub_(2**23)
    assert rlguard.masked_quantile(x, 0.5).value == 0.5


@pytest.fixture
def steps(dtype):
    rewards, values, next_values = torch.randn(3, 4, 30, dtype=dtype)
    done = torch.rand(4, 30) < 0.15
    ends = {"done": done, "terminated": done & (torch.rand(4, 30) < 0.5)}
    return rewards, values, next_values, ends


def test_td_targets(steps):
    rewards, values, next_values, ends = steps
    theirs = import_peer("torchrl.objectives.value.functional").td0_return_estimate
    ours = rlguard.gae(rewards, values, gamma=0.9, next_values=next_values, steps=1, **ends)
    assert_matches(ours.returns, theirs(0.9, next_values, rewards, ends["terminated"]))


def test_n_step_targets(steps):
    """TorchRL's TD(1) return, on each window of three steps."""
    rewards, values, _, ends = steps
    next_values = values.roll(-1, 1)
    theirs = import_peer("torchrl.objectives.value.functional").td1_return_estimate
    columns = [x.double()[..., None] for x in (next_values, rewards)]
    columns += [x[..., None] for x in ends.values()]
    windows = [theirs(0.9, *(x[:, t : t + 3] for x in columns))[:, 0] for t in range(30)]
    ours = rlguard.gae(rewards, values, gamma=0.9, next_values=next_values, steps=3, **ends)
    assert_matches(ours.returns, torch.cat(windows, 1))


def test_retrace_on_policy_is_td_lambda(steps):
    rewards, q_values, _, ends = steps
    next_values, log_probs = q_values.roll(-1, 1), -torch.rand_like(rewards)
    theirs = import_peer("torchrl.objectives.value.functional").td_lambda_return_estimate
    columns = [x[..., None] for x in (next_values.double(), rewards.double(), *ends.values())]
    ours = rlguard.retrace(
        rewards, q_values, log_probs, log_probs, next_values, gamma=0.9, lam=0.75, **ends
    )
    assert_matches(ours.returns, theirs(0.9, 0.75, *columns)[..., 0])


def test_categorical_projection_and_two_hot(dtype):
    modules, objectives = import_peer("torchrl.modules"), import_peer("torchrl.objectives")
    spec = import_peer("torchrl.data").OneHot(1)
    network = torch.nn.Sequential(torch.nn.Linear(3, 11), torch.nn.Unflatten(1, (11, 1)))
    actor = modules.DistributionalQValueActor(network, torch.linspace(-5, 5, 11), spec=spec)
    theirs = objectives.DistributionalDQNLoss(actor, gamma=0.9, delay_value=False, reduction="none")
    now, later, rewards, done = (
        torch.randn(40, 3),
        torch.randn(40, 3),
        torch.randn(40),
        torch.rand(40) < 0.5,
    )
    following = {"observation": later, "reward": rewards[:, None], "done": done[:, None]}
    data = {"observation": now, "action": torch.ones(40, 1).long(), "next": following}
    expected = theirs(import_peer("tensordict").TensorDict(data, [40]))["loss"]

    log_probs, probs = network(now)[..., 0].log_softmax(-1), network(later)[..., 0].softmax(-1)
    target = rlguard.categorical_projection(probs.to(dtype), rewards, 0.9 * ~done, -5, 5).value
    assert_matches(-(target.float() * log_probs).sum(-1), expected)
    target = rlguard.two_hot(rewards.to(dtype), -5, 5, 11).value
    assert_matches(-(target.float() * log_probs).sum(-1)[done], expected[done])
