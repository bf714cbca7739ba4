"""The trainers of rlguard.trl beside TRL's own, on real runs of a tiny model that is made here."""

import itertools
import json
import math
import os
import subprocess
import sys
import warnings

import pytest
import torch
import trl_runs
from parity import import_peer
from trl_runs import below, count_a, count_b_if_any, make_tiny_model, make_trainer

import rlguard

trl, peft = import_peer("trl"), import_peer("peft")
ours = import_peer("rlguard.trl")
Guarded = ours.GRPOTrainer

pytestmark = pytest.mark.filterwarnings("error::rlguard.FaultWarning")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def make(model, tmp_path):
    return lambda *args, **kwargs: make_trainer(model, tmp_path, *args, **kwargs)


def trained(trainer):
    trainer.train()
    trainer.evaluate()
    return trainer


def reports_of(trainer, **arguments):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", rlguard.FaultWarning)
        trainer.train(**arguments)
    return [str(w.message) for w in caught if w.category is rlguard.FaultWarning]


def is_finite(trainer):
    return all(p.isfinite().all() for p in trainer.model.parameters())


def assert_same_run(mine, theirs):
    torch.testing.assert_close(
        mine.model.state_dict(), theirs.model.state_dict(), rtol=0, atol=2e-6
    )
    for found, expected in zip(mine.state.log_history, theirs.state.log_history, strict=True):
        for name, value in expected.items():
            if value is None:  # TRL logs a NaN so.
                assert found[name] is None, name
            elif not any(word in name for word in ("time", "second", "memory")):
                assert found[name] == pytest.approx(value, rel=1e-3, abs=1e-5), name


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"loss_type": "grpo", "beta": 0.1, "delta": 1.03},
        {
            "loss_type": "bnpo",
            "beta": 0.1,
            "use_bias_correction_kl": False,
            "scale_rewards": "batch",
        },
        {
            "loss_type": "dr_grpo",
            "scale_rewards": "none",
            "num_iterations": 1,
            "entropy_coef": 0.05,
        },
        {
            "loss_type": "luspo",
            "importance_sampling_level": "sequence",
            "top_entropy_quantile": 0.6,
        },
        {"loss_type": "cispo", "epsilon_high": 1.02, "off_policy_mask_threshold": 1e-3},
        {"loss_type": "sapo", "multi_objective_aggregation": "normalize_then_sum"},
        {"loss_type": "vespo", "use_adaptive_entropy": True, "entropy_target": 9.0},
        {"loss_type": "cispo", "importance_sampling_level": "sequence", "epsilon_high": 0.9},
        {"loss_type": "sapo", "importance_sampling_level": "sequence"},
        {"loss_type": "grpo", "delta": 1.01},
    ],
    ids=lambda settings: settings.get("loss_type", "dapo"),
)
def test_a_clean_run_follows_trl(settings, make):
    mine = trained(make(Guarded, **settings))
    assert_same_run(mine, trained(make(trl.GRPOTrainer, **settings)))
    assert mine.state.log_history[0]["grad_norm"] > 0
    assert mine.state.log_history[0]["rlguard/faults"] == 0


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("RLOOTrainer", {"beta": 0.1}),
        ("RLOOTrainer", {"beta": 0, "normalize_advantages": True}),
        ("DPOTrainer", {}),
        ("DPOTrainer", {"loss_type": ["ipo", "sft"], "ld_alpha": 0.5}),
        ("DPOTrainer", {"use_weighting": True}),
        ("DPOTrainer", {"precompute_ref_log_probs": True}),
    ],
)
def test_the_other_trainers_follow_trl(name, settings, make):
    assert_same_run(*(trained(make(getattr(kind, name), **settings)) for kind in (ours, trl)))


def test_a_soft_capped_model_follows_trl(tmp_path):
    gemma = make_tiny_model(tmp_path / "gemma", "Gemma2", final_logit_softcapping=0.05, head_dim=8)
    runs = (trained(make_trainer(gemma, tmp_path, kind)) for kind in (Guarded, trl.GRPOTrainer))
    assert_same_run(*runs)


class Engine:
    """Gives log-probs and kept sets as a rollout engine would, without one."""

    def _generate_and_score_completions(self, inputs):
        self.use_vllm = False
        batch = super()._generate_and_score_completions(inputs)
        self.use_vllm = True
        old, tokens = batch["old_per_token_logps"], batch["completion_ids"]
        batch["sampling_per_token_logps"] = old + 0.2 * torch.randn_like(old)
        if trl.__version__.startswith("1.17"):
            batch["importance_sampling_ratio"] = (old - batch["sampling_per_token_logps"]).exp()
        if self.top_k:
            batch["sampling_mask"] = torch.stack([tokens, (tokens + 1) % 12, 0 * tokens - 1], 2)
        return batch


@pytest.mark.parametrize(("mode", "top_k"), [("token_truncate", 2), ("sequence_mask", 0)])
def test_the_correction_for_a_rollout_engine_follows_trl(mode, top_k, make):
    settings = {"vllm_importance_sampling_mode": mode, "vllm_importance_sampling_clip_max": 1.2}
    kinds = (below(Engine, kind) for kind in (Guarded, trl.GRPOTrainer))
    assert_same_run(*(trained(make(kind, top_k=top_k, **settings)) for kind in kinds))


def bad_log_prob(key, value=math.nan, where=(2, 0)):
    class Fault(Engine if key.startswith("sampling") else object):
        def _generate_and_score_completions(self, inputs):
            batch = super()._generate_and_score_completions(inputs)
            batch[key][where] = value
            return batch

    return Fault


def bad_gradient(steps, value=math.nan):
    class Fault:
        def training_step(self, model, *args):
            loss = super().training_step(model, *args)
            if self.state.global_step + 1 in steps:
                next(p for p in model.parameters() if p.requires_grad).grad[2, 3] = value
            return loss

    return Fault


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize(
    ("key", "value", "source", "said"),
    [
        ("old_per_token_logps", math.nan, "old_log_probs", "old policy's log-prob is nan"),
        ("ref_per_token_logps", math.inf, "ref_log_probs", "reference model's log-prob is inf"),
        ("sampling_per_token_logps", -9999, "sampling_log_probs", "engine's log-prob is -inf"),
    ],
)
def test_a_bad_log_prob_is_left_out_logged_and_reported_once(key, value, source, said, bf16, make):
    lora = {"peft_config": peft.LoraConfig(init_lora_weights=False)}
    kind = below(bad_log_prob(key, value), Guarded)
    trainer = make(kind, trainer_options=lora, max_steps=2, beta=0.1, bf16=bf16)
    (report,) = reports_of(trainer)
    assert report.startswith("rlguard: at step 1, ")
    assert f"{said} at token 0 (" in report
    assert ") of completion 2; 1 of " in report
    log = trainer.state.log_history[0]
    assert is_finite(trainer)
    assert all(math.isfinite(x) for x in log.values())
    assert (log[f"rlguard/{source}/bad"], log["rlguard/skipped_step"]) == (1, 0)


@pytest.mark.parametrize("fault", [bad_log_prob("old_per_token_logps"), bad_gradient([1])])
def test_such_faults_ruin_trl(fault, make):
    theirs = make(below(fault, trl.GRPOTrainer), max_steps=1)
    theirs.train()
    assert not is_finite(theirs)


@pytest.mark.parametrize("name", ours.__all__)
def test_a_skipped_step_moves_no_weight_even_by_momentum(name, make):
    def run(steps):
        lora = {"peft_config": peft.LoraConfig(init_lora_weights=False)}
        settings = {"optim": "adamw_torch", "lr_scheduler_type": "constant", "max_steps": steps}
        kind = below(bad_gradient([3]), getattr(ours, name))
        trainer = make(kind, trainer_options=lora, **settings)
        return trainer, reports_of(trainer)

    (before, _), (after, (report,)) = run(2), run(3)
    torch.testing.assert_close(after.model.state_dict(), before.model.state_dict(), rtol=0, atol=0)
    assert report.startswith("rlguard: fault at step 3: ")
    assert report.endswith(".grad[2, 3] is nan; the step was skipped")
    assert [log["rlguard/faults"] for log in after.state.log_history[:3]] == [0, 0, 1]


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("name", ours.__all__)
def test_a_response_that_overflows_costs_only_itself(name, checkpointing, make, tmp_path):
    class Without:
        def _compute_loss(self, model, inputs, *rest):
            size = len(inputs["completion_mask"])
            rows = torch.arange(size) % 4 != 1  # In DPO, the other side of its pair goes too.
            kept = {k: x[rows] if torch.is_tensor(x) and x.dim() else x for k, x in inputs.items()}
            # GRPO's default divides by the tokens that were generated, and RLOO by all rows.
            return super()._compute_loss(model, kept, *rest) * (0.75 if "RLOO" in name else 1)

    settings = {"max_steps": 1, "gradient_accumulation_steps": 1, "max_grad_norm": 0}
    settings["gradient_checkpointing"] = checkpointing
    theirs = make(below(Without, getattr(trl, name)), **settings)
    theirs.train()
    options = {"save_to": tmp_path / "steps"}
    trainer = make(getattr(ours, name), trainer_options=options, **settings)
    seen = []

    def note(_, args):
        seen.extend(args if torch.is_grad_enabled() else ())

    def overflow(_, __, y):
        if y.requires_grad and seen:
            y = y * (1 + 1e30 * seen[-1].eq(seen[0][1]).all(1)[:, None, None]).square()
        return y

    trainer.model.model.embed_tokens.register_forward_pre_hook(note)
    trainer.model.model.layers[0].mlp.register_forward_hook(overflow)
    saved, left_out = reports_of(trainer)
    assert "forward: overflow" in saved
    assert "model.layers.0.mlp\n" in saved
    assert len(list(options["save_to"].iterdir())) == 1
    assert left_out.endswith("are left out")
    torch.testing.assert_close(
        trainer.model.state_dict(), theirs.model.state_dict(), rtol=0, atol=2e-6
    )


def test_a_nan_that_no_other_tokens_cure_is_one_fault(make):
    trainer = make(Guarded, max_steps=1, gradient_accumulation_steps=1)
    trainer.model.model.layers[0].mlp.register_forward_hook(
        lambda _, __, y: (
            y * torch.tensor([1, math.nan, 1, 1])[:, None, None] if y.requires_grad else y
        )
    )
    (report,) = reports_of(trainer)
    assert report.startswith("rlguard: at step 1, the policy's log-prob is nan at token 0")
    assert report.endswith("; the step was skipped")
    assert is_finite(trainer)


@pytest.mark.parametrize("name", ["GRPOTrainer", "RLOOTrainer"])
@pytest.mark.parametrize("value", [math.nan, -math.inf])
def test_a_bad_reward_from_one_function_leaves_its_completion_unscored(value, name, make):
    def judge(second):
        async def slow_judge(completions, **_):
            return [1.0, second, *count_a(completions)[2:]]

        return slow_judge

    def without_second(completions, **_):
        return [None if k == 1 else x for k, x in enumerate(count_b_if_any(completions))]

    without_second.__name__ = "count_b_if_any"
    mine = make(getattr(ours, name), [count_b_if_any, judge(value)], max_steps=2)
    assert reports_of(mine) == [
        f"rlguard: at step 1, the reward function slow_judge gave {value} for completion 1; "
        "1 of 8 completions count as unscored"
    ]
    theirs = make(getattr(trl, name), [without_second, judge(None)], max_steps=2)
    theirs.train()
    assert_same_run(mine, theirs)
    assert mine.state.log_history[0]["rlguard/rewards/bad"] == 1


def test_rewards_that_do_not_apply_are_no_fault(make):
    def mostly_none(completions, **_):
        return [x if k < 2 else None for k, x in enumerate(count_a(completions))]

    trainer = make(Guarded, [mostly_none], max_steps=9, num_iterations=1)
    assert reports_of(trainer) == []


def spoil_reference(trainer, row):
    def hook(_, __, y):
        y[row] = math.nan

    trainer.ref_model.model.norm.register_forward_hook(hook)
    return trainer


def test_rloo_leaves_out_a_completion_with_a_bad_reference(make):
    def without_first(completions, **_):
        return [None if k % 4 == 0 else x for k, x in enumerate(count_a(completions))]

    mine = spoil_reference(make(ours.RLOOTrainer, [count_a], max_steps=1), 0)
    (report,) = reports_of(mine)
    assert "the reference model's log-prob is nan at token 0" in report
    assert report.endswith("2 of 8 completions in that batch are left out")
    theirs = make(trl.RLOOTrainer, [without_first], max_steps=1)
    theirs.train()
    torch.testing.assert_close(mine.model.state_dict(), theirs.model.state_dict())
    assert all(map(math.isfinite, mine.state.log_history[0].values()))


@pytest.mark.parametrize("pairs", [1, 4])
def test_dpo_trains_as_if_a_pair_with_a_bad_reference_were_not_there(pairs, make):
    settings = {"max_steps": 1, "gradient_accumulation_steps": 1, "loss_type": ["sigmoid", "sft"]}
    mine = spoil_reference(make(ours.DPOTrainer, per_device_train_batch_size=pairs, **settings), -1)
    (report,) = reports_of(mine)
    assert "the reference model's log-prob is nan for the rejected response that begins" in report
    theirs = make(trl.DPOTrainer, per_device_train_batch_size=max(pairs - 1, 1), **settings)
    if pairs > 1:
        theirs.train()
        del theirs.state.log_history[1:], mine.state.log_history[1:]
        for name in ("epoch", "num_tokens"):
            del theirs.state.log_history[0][name]
    else:
        mine.state.log_history.clear()
    assert_same_run(mine, theirs)


@pytest.mark.parametrize("name", ours.__all__)
def test_a_nonfinite_weight_is_named_and_not_saved(name, make, tmp_path):
    trainer = make(getattr(ours, name), save_strategy="steps", save_steps=1)
    trainer.create_optimizer().register_step_post_hook(
        lambda *_: trainer.model.lm_head.weight.data[4, 5].fill_(math.nan) is None
    )
    with pytest.raises(rlguard.FaultError, match=r"lm_head.weight\[4, 5\] is nan"):
        trainer.train()
    assert not list(tmp_path.glob("checkpoint-*"))


def test_a_dead_run_stops(make):
    def broken(completions, **_):
        return [math.nan] * len(completions)

    strict = {"monitor_options": {"max_bad_steps": 1}}
    one, every = (bad_log_prob("old_per_token_logps", where=w) for w in ((2, 0), ...))
    for trainer, message in (
        (lambda: make(below(one, Guarded), trainer_options=strict), "2 steps in a row"),
        (lambda: make(below(every, Guarded), max_steps=9), "most old_log_probs .* in 8 steps"),
        (lambda: make(Guarded, [count_a, broken], max_steps=20), "step 15, .* broken gave nan"),
        (
            lambda: make(below(bad_gradient(range(99)), Guarded), max_steps=30),
            r"step 24: .*grad\[2, 3\] is nan; .* cannot go on",
        ),
    ):
        with pytest.raises(rlguard.FaultError, match=message):
            reports_of(trainer())


@pytest.mark.parametrize(
    ("name", "where", "units"),
    [("RLOOTrainer", (slice(None), 2), "completions"), ("DPOTrainer", slice(4), "pairs")],
)
def test_a_run_stops_if_a_few_bad_values_cost_all_of_it(name, where, units, make):
    trainer = spoil_reference(make(getattr(ours, name), max_steps=9), where)
    with pytest.raises(rlguard.FaultError, match=f"most {units} .* the reference model's log-prob"):
        reports_of(trainer)


def test_a_dpo_batch_with_no_good_pair_spoils_no_log(make):
    sizes = {"per_device_train_batch_size": 1, "per_device_eval_batch_size": 1}
    trainer, calls = make(ours.DPOTrainer, max_steps=1, **sizes), itertools.count()
    trainer.ref_model.model.norm.register_forward_hook(
        lambda _, __, y: y * math.nan if next(calls) % 2 else y
    )
    with pytest.warns(rlguard.FaultWarning, match="1 of 1 pairs"):
        train, *_, evaluation = trained(trainer).state.log_history
    assert all(map(math.isfinite, [*train.values(), *evaluation.values()]))
    assert train["rlguard/pairs/bad"] == 1
    assert evaluation["eval_loss"] == pytest.approx(math.log(2), abs=0.05)


def test_the_guards_history_resumes_from_a_checkpoint(make, tmp_path):
    settings = {"max_steps": 37, "save_strategy": "steps", "save_steps": 36}
    make(Guarded, **settings).train()
    resumed = make(below(bad_gradient([37], 1e3), Guarded), **settings)
    (report,) = reports_of(resumed, resume_from_checkpoint=str(tmp_path / "checkpoint-36"))
    assert "fault at step 37: model.embed_tokens.weight.grad[2, 3] is 1000" in report


def test_two_processes_under_accelerate(model, tmp_path):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    loopback = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    subprocess.run(
        [sys.executable, *launcher, *loopback, trl_runs.__file__, model, tmp_path],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "ACCELERATE_USE_CPU": "true"},
        check=True,
        timeout=600,
    )
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    for name in ours.__all__:
        assert first[name]["weights"] == second[name]["weights"]
        assert first[name]["skipped"] == second[name]["skipped"] == [0, 1, 0]
        (skip,) = first[name]["reports"]
        assert skip.startswith("rlguard: fault at step 2 on rank 1: ")
        assert second[name]["reports"][0].startswith("rlguard: at step 1 on rank 1, the ")
