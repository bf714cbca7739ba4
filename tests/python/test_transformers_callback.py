"""GuardCallback in the transformers Trainer, on a tiny model with LoRA."""

import json
import math

import pytest
import torch
from parity import import_peer

import rlguard

transformers, peft = import_peer("transformers"), import_peer("peft")
GuardCallback = import_peer("rlguard.transformers").GuardCallback

pytestmark = pytest.mark.filterwarnings("error::rlguard.FaultWarning")


def trainer_for(folder, callbacks, faults=None, **arguments):
    """`faults` maps a step to what its gradient gains at one element."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=50, hidden_size=32, intermediate_size=32, num_hidden_layers=1,
        num_attention_heads=2,
    )  # fmt: skip
    model = peft.get_peft_model(
        transformers.LlamaForCausalLM(config), peft.LoraConfig(init_lora_weights=False)
    )
    settings = {"max_steps": 40, "save_steps": 36, "logging_steps": 1, "disable_tqdm": True}
    trainer = transformers.Trainer(
        model,
        transformers.TrainingArguments(
            folder, use_cpu=True, gradient_accumulation_steps=2, **(settings | arguments)
        ),
        train_dataset=[{"input_ids": x, "labels": x} for x in torch.randint(50, (640, 8))],
        callbacks=callbacks,
    )

    def corrupt(gradient):
        planted = (faults or {}).get(trainer.state.global_step + 1, 0)
        return gradient.put(torch.tensor(5), torch.tensor(float(planted)), accumulate=True)

    next(p for p in model.parameters() if p.requires_grad).register_hook(corrupt)
    return trainer


def weights_of(trainer):
    return torch.cat([p.detach().flatten() for p in trainer.model.parameters()])


def test_a_healthy_run_keeps_its_bits(tmp_path):
    plain, guarded = trainer_for(tmp_path, []), trainer_for(tmp_path, [GuardCallback()])
    plain.train()
    guarded.train()
    assert weights_of(guarded).equal(weights_of(plain))


@pytest.mark.parametrize("restores", [False, True])
def test_a_fault_is_skipped_and_logged_and_the_history_resumes(tmp_path, restores):
    first = trainer_for(tmp_path, [GuardCallback()], {3: math.nan})
    with pytest.warns(rlguard.FaultWarning, match=r"step 3: \S+lora_A\S+\.grad\[0, 5\] is nan"):
        first.train()
    assert weights_of(first).isfinite().all()
    counts = [entry.get("rlguard/total_skipped_steps") for entry in first.state.log_history]
    assert counts[:4] == [0, 0, 1, 1]

    # Without its history, the guard would still be warming up.
    resumed = trainer_for(
        tmp_path, [GuardCallback()], {37: 50}, restore_callback_states_from_checkpoint=restores
    )
    with pytest.warns(rlguard.FaultWarning, match="step 37: .* is 50"):
        resumed.train(str(tmp_path / "checkpoint-36"))
    assert resumed.state.log_history[-2]["rlguard/total_skipped_steps"] == 2


def test_a_damaged_history_costs_only_itself(tmp_path):
    trainer_for(tmp_path, [GuardCallback()], max_steps=2).train()
    file = tmp_path / "checkpoint-2/trainer_state.json"
    state = json.loads(file.read_text())
    state["stateful_callbacks"]["rlguard"]["attributes"]["state"] = "AAAA"
    file.write_text(json.dumps(state))
    with pytest.warns(rlguard.FaultWarning, match="starts with no history"):
        trainer_for(tmp_path, [GuardCallback()], max_steps=3).train(str(file.parent))


def test_nonfinite_weights_are_never_saved(tmp_path):
    class Overflow(transformers.TrainerCallback):
        def on_optimizer_step(self, args, state, control, model, **_):
            if state.global_step == 1:
                next(p for p in model.parameters() if p.requires_grad).data[0, 1] = math.inf

    with pytest.raises(rlguard.FaultError, match=r"weight\[0, 1\] is inf"):
        trainer_for(tmp_path, [Overflow(), GuardCallback()], save_steps=1).train()
    assert [folder.name for folder in tmp_path.iterdir()] == ["checkpoint-1"]
    with pytest.raises(rlguard.FaultError, match=r"weight\[0, 1\] is inf"):
        trainer_for(
            tmp_path, [Overflow(), GuardCallback()], max_steps=2, save_strategy="no"
        ).train()


def test_deepspeed_is_said_not_to_be_guarded(tmp_path):
    trainer = trainer_for(tmp_path, [])
    trainer.args.deepspeed_plugin = object()
    with pytest.warns(rlguard.FaultWarning, match="DeepSpeed .* not guarded"):
        GuardCallback().on_train_begin(trainer.args, trainer.state, trainer.control)
