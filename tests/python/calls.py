"""One table of calls, which every test of PyTorch's machinery goes through."""

import dataclasses
from collections.abc import Callable

import pytest
import torch

import rlguard


@dataclasses.dataclass(frozen=True)
class Batch:
    x: torch.Tensor
    y: torch.Tensor
    mask: torch.Tensor
    rows: torch.Tensor  # A positive value for each row.
    ids: torch.Tensor
    offsets: torch.Tensor  # Cuts the flattened data into as many rows, the first of them empty.
    stats: rlguard.RunningStats

    @staticmethod
    def draw(device, shape=(4, 6), dtype=torch.float32):
        def randn(*sizes):
            return torch.randn(*sizes, dtype=dtype, device=device)

        stats = rlguard.RunningStats(shape[1:], device=device)
        stats.update(randn(*shape))
        x = randn(*shape)
        mask = torch.rand(shape, device=device) > 0.2
        ids = torch.randint(3, shape, device=device)
        y, rows = x + 0.3 * randn(*shape), randn(shape[0]).abs() + 0.5
        offsets = torch.arange(shape[0] + 1, device=device) * shape[1]
        offsets[1] = 0
        return Batch(x, y, mask, rows, ids, offsets, stats)

    def tracking(self, names):
        fresh = {name: getattr(self, name).detach().clone().requires_grad_() for name in names}
        return dataclasses.replace(self, **fresh)


FIRST_DERIVATIVE_ONLY = (
    *("temperature", "l2_normalize", "whiten", "stats", "packed_stats", "pearson"),
    *("running_normalize", "log1mexp", "quantile", "logsumexp", "top_k_kl"),
)


@dataclasses.dataclass(frozen=True)
class Call:
    name: str
    run: Callable
    differentiable: tuple[str, ...] = ("x",)
    surrogate: bool = False  # The gradient is by design not the value's; the parity tests check it.

    @property
    def twice(self):
        """Whether it has second derivatives."""
        return bool(self.differentiable) and not self.name.startswith(FIRST_DERIVATIVE_ONLY)


def policy(kind, **options):
    """Advantages are constant along a row, where GSPO's gradient is the true one."""
    return lambda b: rlguard.policy_loss(b.x, b.y, b.rows - 1, b.mask, kind=kind, **options)


def pairs(*tensors):
    return [torch.cat([x, x.roll(1, 0)]) for x in tensors]


def packed(function, *names, **options):
    def run(b):
        flat = [getattr(b, name).flatten() for name in (*names, "mask")]
        return function(*flat, offsets=b.offsets, **options)

    return run


CALLS = [
    Call("log_ratio", lambda b: rlguard.masked_log_ratio(b.x, b.y, b.mask), ("x", "y")),
    Call("temperature", lambda b: rlguard.apply_temperature(b.x, b.rows), ("x", "rows")),
    Call("temperature_number", lambda b: rlguard.apply_temperature(b.x, 0.7)),
    Call("temperature_", lambda b: rlguard.apply_temperature_(b.x * 2, b.rows), ("x", "rows")),
    Call("temperature_view", lambda b: rlguard.apply_temperature_((b.x * 2)[:, 1:], 0.7)),
    Call("l2_normalize", lambda b: rlguard.l2_normalize(b.x, b.mask)),
    Call("whiten", lambda b: rlguard.whiten(b.x, b.mask)),
    Call("whiten_dim", lambda b: rlguard.whiten(b.x, dim=0, center=False)),
    Call("group_size", lambda b: rlguard.group_normalize(b.x, b.x.shape[1]), ()),
    Call("group_ids", lambda b: rlguard.group_normalize(b.x, b.ids), ()),
    Call("stats", lambda b: rlguard.masked_stats(b.x, b.mask, dim=1)),
    Call("mean", lambda b: rlguard.masked_mean(b.x, b.mask)),
    Call("pearson", lambda b: rlguard.pearson(b.x, b.y, b.mask), ("x", "y")),
    Call("running_normalize", lambda b: b.stats.normalize(b.x, b.mask, clip=2.0)),
    Call("ppo", lambda b: rlguard.policy_loss(b.x, b.y, b.rows - 1, b.mask, dual_clip=1.3)),
    Call(
        "ppo_per_token",
        lambda b: rlguard.policy_loss(b.x, b.y, b.y, b.mask, weights=b.rows, reduction="none"),
    ),
    Call(
        "ppo_denominator",
        lambda b: rlguard.policy_loss(
            b.x, b.y, b.y, b.mask, reduction="seq-mean-token-mean", denominator=b.mask.sum()
        ),
    ),
    Call("gspo", policy("gspo")),
    Call("cispo", policy("cispo"), surrogate=True),
    Call("sapo", policy("sapo", reduction="none")),
    Call("gmpo", policy("gmpo")),
    Call("dppo", policy("dppo_kl", clip_high=0.01), surrogate=True),
    Call("dro", policy("dro")),
    Call("kl_cov", policy("kl_cov", cov_share=0.3)),
    Call("clip_cov", policy("clip_cov", cov_share=0.2, cov_band=(0, 9))),
    Call("vespo", policy("vespo"), surrogate=True),
    Call(
        "dpo",
        lambda b: rlguard.preference_loss(*pairs(b.x, b.y, b.mask), label_smoothing=0.1),
        ("x", "y"),
    ),
    Call("ipo", lambda b: rlguard.preference_loss(*pairs(b.x, b.y, b.mask), kind="ipo", beta=2)),
    Call(
        "hinge", lambda b: rlguard.preference_loss(*pairs(b.x, b.y, b.mask), kind="hinge", beta=2)
    ),
    Call("simpo", lambda b: rlguard.preference_loss(*pairs(b.x), None, kind="simpo")),
    Call("orpo", lambda b: rlguard.preference_loss(*pairs(-b.x.exp()), None, kind="orpo", beta=1)),
    Call("k2", lambda b: rlguard.kl_estimate(b.x, b.y, kind="k2", cap=0.05), ("x", "y")),
    Call("huber", lambda b: rlguard.value_loss(b.x, None, b.y, b.mask, huber=0.3)),
    Call("quantile", lambda b: rlguard.masked_quantile(b.x, 0.3, b.mask, dim=1)),
    Call("quantiles", lambda b: rlguard.masked_quantile(b.x, torch.tensor([0.1, 0.7]), b.mask)),
    Call("logsumexp", lambda b: rlguard.masked_logsumexp(b.x, b.mask, dim=0)),
    Call("histogram", lambda b: rlguard.masked_histogram(b.x, b.rows.cumsum(0) - 3, b.mask), ()),
    Call("explained", lambda b: rlguard.explained_variance(b.x, b.y, b.mask), ()),
    Call("mean_dim", lambda b: rlguard.masked_mean(b.x, b.mask, dim=0)),
    Call("group_weights", lambda b: rlguard.group_normalize(b.x, b.ids, weights=b.y.abs()), ()),
    Call(
        "normal",
        lambda b: rlguard.normal_log_prob(
            b.x, b.y, b.rows[:, None], b.mask[:, 0], sum_last_dim=True
        ),
        ("x", "y", "rows"),
    ),
    Call("entropy", lambda b: rlguard.normal_entropy(b.x, b.mask)),
    Call("normal_kl", lambda b: rlguard.normal_kl(b.x, b.y / 2, b.y[0], b.x / 3), ("x", "y")),
    Call("n_step", lambda b: rlguard.gae(b.x, b.y, b.mask, steps=2), ()),
    Call("retrace", lambda b: rlguard.retrace(b.x, b.y, b.y, b.x, b.x, done=b.ids == 0), ()),
    Call("two_hot", lambda b: rlguard.two_hot(b.x, -1, 1, 5, b.mask), ()),
    Call("projection", lambda b: rlguard.categorical_projection(b.x.abs(), b.rows, 0.9, -2, 2), ()),
    Call(
        "log_probs_listed",
        lambda b: rlguard.token_log_probs(
            b.x, b.ids[:, 0], support=b.ids, softcap=2, logit_scale=3, temperature=b.rows
        ),
        ("x", "rows"),
    ),
    Call(
        "linear_listed",
        lambda b: rlguard.linear_token_log_probs(b.x, b.y, b.ids[:, 0], bias=b.rows, support=b.ids),
        ("x", "y", "rows"),
    ),
    Call("top_k_kl", lambda b: rlguard.top_k_kl(b.x, b.ids - 1, -b.y.abs(), b.mask[:, 0])),
    Call("reinforce", lambda b: rlguard.policy_loss(b.x, None, b.y, b.mask, kind="reinforce")),
    Call("k3", lambda b: rlguard.kl_estimate(b.x, b.y, b.mask, cap=0.1, reduction="none")),
    Call("k1+", lambda b: rlguard.kl_estimate(b.x, b.y, b.mask, kind="k1+"), surrogate=True),
    Call("value_loss", lambda b: rlguard.value_loss(b.x, b.y, b.y * 2, b.mask, clip=0.2)),
    Call("aggregate", lambda b: rlguard.aggregate(b.x, b.mask, reduction="seq_mean_token_sum")),
    Call("screen", lambda b: rlguard.screen([b.x, b.y.log(), b.rows], b.mask), ()),
    Call("log1mexp", lambda b: rlguard.log1mexp(-b.x.exp(), b.mask)),
    Call(
        "tanh_normal",
        lambda b: rlguard.tanh_normal_log_prob(b.x, b.y, b.rows[:, None], b.mask),
        ("x", "y", "rows"),
    ),
    Call("gae", lambda b: rlguard.gae(b.x, b.y, b.mask, lam=0.9, bootstrap=b.rows), ()),
    Call("returns", lambda b: rlguard.discounted_returns(b.x, done=b.ids == 0, dim=0), ()),
    Call("vtrace", lambda b: rlguard.vtrace(b.x, b.y, b.y, b.x, b.mask, next_values=b.x), ()),
    Call(
        "correction",
        lambda b: rlguard.rollout_correction(
            b.x, b.y, b.mask, normalize=True, reject={"seq_mean_k1": (0.9, 1.2)}, veto=0.6
        ),
        (),
    ),
    Call("drift", lambda b: rlguard.rollout_metrics(b.x, b.y, b.mask, veto=0.6), ()),
    Call(
        "log_probs",
        lambda b: rlguard.token_log_probs(b.x, b.ids[:, 0], b.mask[:, 0], temperature=b.rows),
    ),
    Call(
        "log_probs_in_place",
        lambda b: rlguard.token_log_probs(
            (b.x * 2)[:, 1:], b.ids[:, 0], entropy=False, inplace_backward=True
        ),
    ),
    Call(
        "linear",
        lambda b: rlguard.linear_token_log_probs(b.x, b.y, b.ids[:, 0], temperature=0.7),
        ("x", "y"),
    ),
    Call(
        "linear_bias",
        lambda b: rlguard.linear_token_log_probs(
            b.x, b.y, b.ids[:, 0], b.mask[:, 0], bias=b.rows, chunk_size=3
        ),
        ("x", "y", "rows"),
    ),
    Call(
        "categorical_kl",
        lambda b: rlguard.categorical_kl(b.x, b.y, b.mask[:, 0]),
        ("x", "y"),
    ),
    Call(
        "categorical_js",
        lambda b: rlguard.categorical_js(b.x, b.y, b.mask[:, 0], beta=0.3),
        ("x", "y"),
    ),
    # These settings leave one token, so that calls can be compared.
    Call(
        "sample",
        lambda b: rlguard.sample(
            b.x, temperature=b.rows - 1, top_k=1, top_p=0.9, support=b.ids, return_support=True
        ),
        (),
    ),
    Call("packed_stats", packed(rlguard.masked_stats, "x", dim=-1)),
    Call("packed_gmpo", packed(rlguard.policy_loss, "x", "y", "y", kind="gmpo")),
    Call("packed_mean", packed(rlguard.masked_mean, "x", dim=-1)),
    Call("packed_gae", packed(rlguard.gae, "x", "y", gamma=0.9), ()),
    Call("packed_correction", packed(rlguard.rollout_correction, "x", "y", level="sequence"), ()),
]


def parametrize(calls):
    return pytest.mark.parametrize("call", calls, ids=lambda call: call.name)


each_call = parametrize(CALLS)
each_differentiable_call = parametrize([call for call in CALLS if call.differentiable])
each_true_gradient = parametrize([c for c in CALLS if c.differentiable and not c.surrogate])


def tensors_of(result):
    """Every tensor in a result, by name."""
    fields = {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    fields |= fields.pop("metrics", {})
    fields["health"] = result.health.tensor
    return {name: value for name, value in fields.items() if isinstance(value, torch.Tensor)}


def with_gradients(result, call, batch):
    """The tensors in a result, and the gradients of a fixed function of them."""
    tensors = tensors_of(result)
    if call.differentiable:
        total = sum(value.sin().sum() for value in tensors.values() if value.requires_grad)
        gradients = torch.autograd.grad(total, [getattr(batch, n) for n in call.differentiable])
        tensors |= {f"gradient {k}": gradient for k, gradient in enumerate(gradients)}
    return {name: value.detach() for name, value in tensors.items()}
