"""rlguard.trl.GRPOTrainer beside TRL's own, on real runs of a tiny model that is made here."""

import math

import pytest
import torch
from parity import import_peer

import rlguard

trl = import_peer("trl")
datasets, tokenizers, transformers = map(import_peer, ("datasets", "tokenizers", "transformers"))
Guarded = import_peer("rlguard.trl").GRPOTrainer

WORDS = ["<pad>", "<end>", *"abcdefghij"]


def make_tiny_model(folder):
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: k for k, w in enumerate(WORDS)}, "a")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<end>"
    ).save_pretrained(folder)
    config = transformers.LlamaConfig(
        vocab_size=len(WORDS),
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        pad_token_id=0,
        bos_token_id=1,
        eos_token_id=1,
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return str(folder)


def count_a(completions, **_):
    return [text.count("a") + math.log(3 + len(text)) for text in completions]


def count_b_if_any(completions, **_):
    return [text.count("b") or None for text in completions]


@pytest.fixture(scope="module")
def make(tmp_path_factory):
    model = make_tiny_model(tmp_path_factory.mktemp("model"))

    def make(trainer_class, rewards=(count_a, count_b_if_any), trainer_options=None, **settings):
        usual = {
            "output_dir": str(tmp_path_factory.mktemp("run")),
            "max_steps": 4,
            "learning_rate": 3e-2,
            "optim": "sgd",
            "per_device_train_batch_size": 4,
            "per_device_eval_batch_size": 4,
            "gradient_accumulation_steps": 2,
            "num_generations": 4,
            "num_iterations": 2,
            "max_completion_length": 7,
            "epsilon": 0.02,
            "temperature": 0.8,
            "logging_steps": 1,
            "save_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
            "use_cpu": True,
            "bf16": False,
            "gradient_checkpointing": False,
        }
        data = datasets.Dataset.from_dict({"prompt": ["a b", "c", "d e f", "g"] * 4})
        config = trl.GRPOConfig(**usual | settings)
        return trainer_class(
            model, list(rewards), config, data, data.select(range(2)), **trainer_options or {}
        )

    return make


def trained(trainer):
    trainer.train()
    trainer.evaluate()
    return trainer


def assert_same_run(ours, theirs, unlogged=()):
    torch.testing.assert_close(
        ours.model.state_dict(), theirs.model.state_dict(), rtol=0, atol=2e-6
    )
    for mine, expected in zip(ours.state.log_history, theirs.state.log_history, strict=True):
        for name, value in expected.items():
            if not any(word in name for word in ("time", "second", "memory", *unlogged)):
                assert mine[name] == pytest.approx(value, rel=1e-3, abs=1e-5), name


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
    ],
    ids=lambda settings: settings.get("loss_type", "dapo"),
)
def test_a_clean_run_follows_trl(settings, make):
    ours = trained(make(Guarded, **settings))
    assert_same_run(ours, trained(make(trl.GRPOTrainer, **settings)), unlogged=["entropy_coef"])
    assert ours.state.log_history[0]["grad_norm"] > 0
    assert ours.state.log_history[0]["rlguard/faults"] == 0


def below(fault, trainer_class):
    """`fault` overrides methods of TRL's own class, under any that `trainer_class` overrides."""
    faulty = type("Faulty", (fault, trl.GRPOTrainer), {})
    return faulty if trainer_class is trl.GRPOTrainer else type("Both", (trainer_class, faulty), {})


class Engine:
    """Gives log-probs as a rollout engine would, without one."""

    def _generate_and_score_completions(self, inputs):
        self.use_vllm = False
        batch = super()._generate_and_score_completions(inputs)
        self.use_vllm = True
        old = batch["old_per_token_logps"]
        batch["sampling_per_token_logps"] = old + 0.2 * torch.randn_like(old)
        return batch


@pytest.mark.parametrize("mode", ["token_truncate", "sequence_mask"])
def test_the_correction_for_a_rollout_engine_follows_trl(mode, make):
    settings = {"vllm_importance_sampling_mode": mode, "vllm_importance_sampling_clip_max": 1.2}
    runs = [trained(make(below(Engine, kind), **settings)) for kind in (Guarded, trl.GRPOTrainer)]
    assert_same_run(*runs, unlogged=["raw_importance", "frac_modified"])


class NanLogProb:
    def _generate_and_score_completions(self, inputs):
        batch = super()._generate_and_score_completions(inputs)
        batch["old_per_token_logps"][0, 0] = math.nan
        return batch


class NanGradient:
    def training_step(self, model, *args):
        loss = super().training_step(model, *args)
        next(model.parameters()).grad[2, 3] = math.nan
        return loss


@pytest.mark.parametrize(
    ("fault", "logged"), [(NanLogProb, "old_log_probs/bad"), (NanGradient, "skipped_step")]
)
def test_a_fault_that_ruins_trl_is_survived_and_logged(fault, logged, make):
    ours, theirs = (make(below(fault, kind), max_steps=1) for kind in (Guarded, trl.GRPOTrainer))
    for trainer in (ours, theirs):
        trainer.train()
    assert all(p.isfinite().all() for p in ours.model.parameters())
    assert not all(p.isfinite().all() for p in theirs.model.parameters())
    assert ours.state.log_history[0][f"rlguard/{logged}"] == 1


def test_an_infinite_reward_counts_as_no_reward(make):
    def first_is(value):
        return lambda completions, **_: [value, *count_a(completions)[1:]]

    ours = trained(make(Guarded, [first_is(math.inf)]))
    assert_same_run(ours, trained(make(trl.GRPOTrainer, [first_is(None)])))
    assert ours.state.log_history[0]["rlguard/rewards/bad"] == 1


def test_a_run_stops_at_its_monitors_limit_or_when_its_gradients_stay_bad(make):
    strict = {"monitor_options": {"max_bad_steps": 1}}
    with pytest.raises(rlguard.FaultError, match="2 steps in a row"):
        make(below(NanLogProb, Guarded), trainer_options=strict).train()
    with pytest.raises(
        rlguard.FaultError, match=r"step 23: .*grad\[2, 3\] is nan; .* cannot go on"
    ):
        make(below(NanGradient, Guarded), max_steps=30).train()


@pytest.mark.parametrize(
    "settings",
    [
        {"loss_type": "vespo"},
        {"use_adaptive_entropy": True},
        {"delta": 1.01},
        {"importance_sampling_level": "tokens"},
        {"importance_sampling_level": "sequence", "loss_type": "sapo"},
        {"epsilon_high": 0.3, "loss_type": "cispo"},
    ],
)
def test_a_setting_that_is_not_covered_is_refused_by_name(settings, make):
    with pytest.raises(ValueError, match=f"does not cover {next(iter(settings))}="):
        make(Guarded, **settings)
