"""Tiny models and runs for test_trl_trainer.py. As a program, it is one of two processes."""

import json
import math
import sys
import warnings
from pathlib import Path

import torch
from parity import import_peer

import rlguard

trl = import_peer("trl")
datasets, tokenizers, transformers = map(import_peer, ("datasets", "tokenizers", "transformers"))

WORDS = ["<pad>", "<end>", *"abcdefghij"]


def make_tiny_model(folder, family="Llama", **settings):
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: k for k, w in enumerate(WORDS)}, "a")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<end>"
    ).save_pretrained(folder)
    config = getattr(transformers, f"{family}Config")(
        vocab_size=len(WORDS),
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
        pad_token_id=0,
        bos_token_id=1,
        eos_token_id=1,
        **settings,
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return str(folder)


def count_a(completions, **_):
    return [text.count("a") + math.log(3 + len(text)) for text in completions]


def count_b_if_any(completions, **_):
    return [text.count("b") or None for text in completions]


def theirs_of(trainer_class):
    return next(kind for kind in trainer_class.__mro__ if kind.__module__.startswith("trl."))


def below(fault, trainer_class):
    """`fault` overrides methods of TRL's own class, under any that `trainer_class` overrides."""
    theirs = theirs_of(trainer_class)
    faulty = type("Faulty", (fault, theirs), {})
    return faulty if trainer_class is theirs else type("Both", (trainer_class, faulty), {})


def make_trainer(
    model,
    folder,
    trainer_class,
    rewards=(count_a, count_b_if_any),
    trainer_options=None,
    **settings,
):
    usual = {
        "output_dir": str(folder),
        "max_steps": 4,
        "learning_rate": 3e-2,
        "optim": "sgd",
        "per_device_train_batch_size": 4,
        "per_device_eval_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
    }
    columns, options = {"prompt": ["a b", "c", "d e f", "g"]}, dict(trainer_options or {})
    method = theirs_of(trainer_class).__name__.removesuffix("Trainer")
    if method == "DPO":
        columns |= {
            "chosen": [" a a", " b", " a c d", " e"],
            "rejected": [" f", " g h", " i", " j"],
        }
        usual["train_sampling_strategy"] = "sequential"
    else:
        usual |= {"num_generations": 4, "num_iterations": 2, "max_completion_length": 7}
        usual |= {"epsilon": 0.02, "temperature": 0.8}
        options["reward_funcs"] = list(rewards)
    data = datasets.Dataset.from_dict({name: 4 * column for name, column in columns.items()})
    torch.manual_seed(0)
    return trainer_class(
        model,
        args=getattr(trl, f"{method}Config")(**usual | settings),
        train_dataset=data,
        eval_dataset=data.select(range(2)),
        **options,
    )


def run_with_faults_on_rank_1(trainer_class, model, folder):
    """With LoRA and bfloat16: a bad reference in step 1, and a bad gradient in step 2."""
    lora = {"peft_config": import_peer("peft").LoraConfig(init_lora_weights=False)}
    settings = {"max_steps": 3, "bf16": True, "beta": 0.1, "optim": "adamw_torch"}
    trainer = make_trainer(model, folder, trainer_class, trainer_options=lora, **settings)
    trained = [p for p in trainer.model.parameters() if p.requires_grad]

    def strikes(step):
        return (trainer.accelerator.process_index, trainer.state.global_step + 1) == (1, step)

    def spoil(_, __, y):
        if strikes(1) and not trained[0].requires_grad:  # The adapter is off for the reference.
            y[0] = math.nan

    trainer.model.base_model.model.model.norm.register_forward_hook(spoil)
    trained[0].register_hook(lambda g: g * math.nan if strikes(2) else g)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", rlguard.FaultWarning)
        trainer.train()
    return {
        "weights": [p.sum().item() for p in trained],
        "skipped": [log["rlguard/skipped_step"] for log in trainer.state.log_history[:3]],
        "reports": [str(w.message) for w in caught if w.category is rlguard.FaultWarning],
    }


if __name__ == "__main__":
    ours = import_peer("rlguard.trl")
    outcomes = {
        name: run_with_faults_on_rank_1(getattr(ours, name), *sys.argv[1:]) for name in ours.__all__
    }
    Path(sys.argv[2], f"{torch.distributed.get_rank()}.json").write_text(json.dumps(outcomes))
    torch.distributed.destroy_process_group()
