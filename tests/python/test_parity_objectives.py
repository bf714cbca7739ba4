"""The preference, distillation and rarer policy losses and estimators, beside verl's and TRL's."""

from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from parity import Rollout, assert_losses_match, assert_matches, each_dtype, import_peer
from test_parity_trl import our_loss, their_loss
from test_parity_verl import CLIPS, algos, configs, their_policy_loss, trainer_configs

import rlguard

pytestmark = each_dtype
GROUP = 4


@pytest.fixture
def batch(dtype):
    return Rollout.draw(dtype)


@pytest.fixture
def exact(batch):
    return batch.exact()


@pytest.mark.parametrize(
    ("kind", "options", "settings"),
    [
        ("dppo_tv", {"dual_clip": 2.5}, {}),
        ("dppo_kl", {"dual_clip": 2.5}, {}),
        ("dro", {"beta": 0.3}, {"dro_beta": 0.3}),
        ("kl_cov", {"beta": 0.3, "cov_share": 0.05}, {"ppo_kl_coef": 0.3, "kl_cov_ratio": 0.05}),
        # verl draws at random, so only a share that takes the whole band can be compared.
        ("clip_cov", {"cov_share": 0.5}, {"clip_cov_ratio": 0.5}),
    ],
)
def test_verls_policy_losses(kind, options, settings, batch, exact):
    arguments = batch.log_probs, batch.old, batch.advantages, batch.mask
    ours = rlguard.policy_loss(*arguments, kind=kind, weights=batch.weights, **CLIPS, **options)
    config = configs.PolicyLossConfig(**settings)
    theirs, metrics = their_policy_loss(
        kind, exact, "token-mean", exact.weights, policy_loss=config
    )
    assert_losses_match(ours.value, batch, theirs, exact)
    for key, value in metrics.items() if kind != "kl_cov" else ():
        assert value != 0
        assert_matches(ours.metrics[key.removeprefix("actor/")], value, key)


def test_vespo(batch, exact):
    settings = {"k_pos": 1.5, "k_neg": 3.0, "lambda_pos": 2.5, "lambda_neg": 0.5}
    ours = our_loss(batch, kind="vespo", vespo_k=(1.5, 3), vespo_lambda=(2.5, 0.5))
    theirs, _ = their_loss(
        exact, loss_type="vespo", **{f"vespo_{k}": x for k, x in settings.items()}
    )
    assert_losses_match(ours.value, batch, theirs, exact)


@pytest.mark.parametrize(("kind", "like"), [("cispo", "dapo"), ("sapo", "grpo")])
def test_a_ratio_for_each_sequence(kind, like, batch, exact):
    log_ratio = rlguard.masked_log_ratio(batch.log_probs, batch.old, batch.mask, clamp=None)
    mean = rlguard.masked_mean(log_ratio.value, log_ratio.valid, dim=-1).value
    vars(batch)["old"] = (batch.log_probs - mean[:, None]).detach()
    options = {"clip_low": 1, "clip_high": 0.1, "tau_pos": 0.8, "tau_neg": 1.3}
    ours = our_loss(batch, like, kind=kind, **options)
    settings = {"loss_type": kind, "importance_sampling_level": "sequence", "epsilon_high": 1.1}
    assert_losses_match(ours.value, batch, their_loss(exact, **settings)[0], exact)


def test_the_entropy_filter(batch):
    accelerator = SimpleNamespace(pad_across_processes=lambda x, **_: x, gather=lambda x: x)
    theirs = import_peer("trl").GRPOTrainer.get_high_entropy_mask
    entropy = batch.weights
    ours = entropy >= rlguard.masked_quantile(entropy, 0.8, batch.mask).value
    expected = theirs(SimpleNamespace(accelerator=accelerator), entropy, batch.mask, 0.8)
    assert expected.equal(ours & batch.mask.bool())


def their_advantages(name, b, **arguments):
    index = np.arange(len(b.mask)) // GROUP
    arguments = {"index": index, "config": trainer_configs.AlgoConfig()} | arguments
    return algos.get_adv_estimator_fn(name)(b.rewards, b.mask, **arguments)[0]


@pytest.mark.parametrize("name", ["opo", "grpo_passk", "gpg"])
def test_verls_group_estimators(name, batch, exact):
    batch.rewards[::5] = exact.rewards[::5] = 0
    scores = batch.rewards.sum(-1)
    options = {
        "opo": {"weights": batch.mask.sum(-1), "scale": False},
        "grpo_passk": {"baseline": "runner_up"},
        "gpg": {"scale": False},
    }[name]
    ours = rlguard.group_normalize(scores, GROUP, **options)
    share = rlguard.masked_mean(scores != 0, ours.valid).value if name == "gpg" else 1
    assert_matches((ours.value / share)[:, None] * batch.mask, their_advantages(name, exact))


def test_gdpo(batch, exact):
    parts = batch.values[:, :2].float().to(batch.values)
    scores = sum(
        w * rlguard.group_normalize(x, GROUP).value for w, x in zip((1, 0.5), parts.T, strict=True)
    )
    ours = rlguard.whiten(scores[:, None].expand_as(batch.mask), batch.mask).value
    theirs = their_advantages(
        "gdpo",
        exact,
        config=trainer_configs.AlgoConfig(
            gdpo_reward_keys=["a", "b"], gdpo_reward_weights=[1, 0.5]
        ),
        non_tensor_batch=dict(zip("ab", parts.T.numpy(), strict=True)),
        batch={"prompts": batch.mask[:, :0], "attention_mask": batch.mask},
    )
    assert_matches(ours.float(), theirs)


@pytest.mark.parametrize("name", ["optimal_token_baseline", "tir_optimal_token_baseline"])
def test_optimal_token_baselines(name, batch, exact):
    squares = batch.old.exp().square() + batch.weights / 9
    mask, returns = batch.mask, rlguard.discounted_returns(batch.rewards, batch.mask).value
    weights = (1 - 2 * batch.old.exp() + squares).where(mask.bool(), 0).cumsum(-1) * mask
    # The multi-turn form lines the responses up by their own tokens.
    order = (1 - mask if name.startswith("tir") else 0 * mask).argsort(dim=-1, stable=True)
    returns, weights = (x.gather(-1, order).T for x in (returns, weights))
    ours = rlguard.group_normalize(returns, GROUP, weights=weights, scale=False).value.T
    ours = torch.empty_like(ours).scatter(-1, order, ours) * mask
    inputs = {"old_log_probs": exact.old, "sum_pi_squared": squares.double()}
    assert_matches(
        ours, their_advantages(name, exact, handle_zero_tail=False, epsilon=1e-30, **inputs)
    )


def their_dpo(b, kind):
    """TRL's own loss and metrics, on a stand-in for the model and the trainer."""
    trainer = import_peer("trl").DPOTrainer.__new__(import_peer("trl").DPOTrainer)
    vars(trainer).update(
        model=SimpleNamespace(training=False),
        accelerator=SimpleNamespace(
            device="cpu", gather=lambda x: x, gather_for_metrics=lambda x: x
        ),
        _metrics={"eval": defaultdict(list)},
        _total_train_tokens=0,
        aux_loss_enabled=False,
        ld_alpha=None,
        precompute_ref_logps=True,
        f_divergence_type="reverse_kl",
        loss_types=[kind],
        loss_weights=[1],
        beta=0.3,
        label_smoothing=0.1,
        use_weighting=False,
    )
    mask = torch.nn.functional.pad(b.mask, (1, 0))
    reference = (b.ref * b.mask).sum(1).chunk(2)
    inputs = {"input_ids": mask, "attention_mask": mask, "completion_mask": mask}
    inputs |= {"ref_chosen_logps": reference[0], "ref_rejected_logps": reference[1]}

    class Outputs(SimpleNamespace):
        def __getattr__(self, _):
            return b.mask

    loss = trainer._compute_loss(lambda **_: Outputs(log_probs=b.log_probs * b.mask), inputs, False)
    return loss, trainer._metrics["eval"]


@pytest.mark.parametrize(("kind", "name"), [("dpo", "sigmoid"), ("ipo", "ipo"), ("hinge", "hinge")])
def test_preference_losses_with_a_reference(kind, name, batch, exact):
    ours = rlguard.preference_loss(batch.log_probs, batch.ref, batch.mask, kind=kind, beta=0.3)
    theirs, metrics = their_dpo(exact, name)
    assert_losses_match(ours.value, batch, theirs, exact)
    for key, value in ours.metrics.items():
        assert_matches(value, metrics[key][0], key)


@pytest.mark.parametrize("kind", ["simpo", "orpo"])
def test_preference_losses_without_one(kind, batch, exact):
    chosen, rejected = ((exact.log_probs * exact.mask).sum(1) / exact.mask.sum(1)).chunk(2)
    settings = {"beta": 2, "label_smoothing": 0.1 if kind == "simpo" else 0}
    trainer = SimpleNamespace(
        accelerator=SimpleNamespace(device="cpu"),
        alpha=0,
        loss_type=kind,
        simpo_gamma=0.5,
        **settings,
    )
    ours = rlguard.preference_loss(batch.log_probs, None, batch.mask, kind=kind, **settings)
    value = ours.value
    if kind == "simpo":
        losses, *rewards = import_peer("trl.experimental.cpo").CPOTrainer.cpo_loss(
            trainer, chosen, rejected
        )
    else:  # TRL's works in float32.
        theirs = import_peer("trl.experimental.orpo").ORPOTrainer.odds_ratio_loss
        gains, *rewards = theirs(trainer, chosen, rejected)[:3]
        losses = -chosen - gains
    if kind == "orpo" and value.dtype == torch.float64:
        return assert_matches(value.float(), losses.mean())
    assert_matches(ours.metrics["rewards/margins"], (rewards[0] - rewards[1]).mean())
    return assert_losses_match(value, batch, losses.mean(), exact)


def test_generalised_js(dtype):
    student, teacher = (3 * torch.randn(2, 9, 200, dtype=dtype)).unbind()
    student.requires_grad_()
    theirs = import_peer("trl.experimental.gkd").GKDTrainer.generalized_jsd_loss
    expected = theirs(student.double(), teacher.double(), beta=0.8, reduction="none").sum(-1)
    ours = rlguard.categorical_js(teacher, student, beta=0.8).value
    assert_matches(ours, expected)
    assert_matches(*(torch.autograd.grad(x.sum(), student)[0] for x in (ours, expected)))


def test_top_k_kl(dtype):
    student = (3 * torch.randn(9, 200, dtype=dtype)).requires_grad_()
    log_probs, ids = (3 * torch.randn(9, 200)).log_softmax(-1).topk(16)
    theirs = import_peer("verl.trainer.distillation.fsdp.losses").compute_forward_kl_topk
    config = SimpleNamespace(distillation_loss=SimpleNamespace(log_prob_min_clamp=None))
    nested = (torch.nested.as_nested_tensor([x], layout=torch.jagged) for x in (log_probs, ids))
    expected = theirs(student[None], *nested, config, "thd")["distillation_losses"][0]
    ours = rlguard.top_k_kl(student, ids, log_probs).value.float()
    assert_matches(ours, expected)
    assert_matches(*(torch.autograd.grad(x.sum(), student)[0].float() for x in (ours, expected)))


def test_trls_head_with_a_cap_a_scale_and_a_kept_set(dtype):
    hidden, weight = (torch.randn(size, 8, dtype=dtype).requires_grad_() for size in (9, 50))
    ids = (
        torch.rand(9, 50)
        .topk(6)
        .indices.masked_fill(torch.arange(6) > torch.arange(9)[:, None], -1)
    )
    options = {"temperature": 0.7, "softcap": 3, "logit_scale": 0.5, "support": ids}
    ours = rlguard.linear_token_log_probs(hidden, weight, ids[:, 0], **options).value.float()
    head = import_peer("trl.trainer.utils")._ChunkedLogProbFunction.apply
    expected = head(
        hidden.float(), weight.float(), None, ids[:, 0], 0.7, 16, 3, 0.5, ("log_probs",), ids, None
    )[0]
    assert_matches(ours, expected)
    assert_matches(*(torch.autograd.grad(x.sum(), weight)[0].float() for x in (ours, expected)))
