"""The settings that the guarded trainer does not cover."""

from __future__ import annotations

from typing import Any, NoReturn

_CHOICES = {
    "loss_type": ("grpo", "bnpo", "dr_grpo", "dapo", "luspo", "cispo", "sapo"),
    "importance_sampling_level": ("token", "sequence"),
    "vllm_importance_sampling_mode": (
        "token_truncate",
        "token_mask",
        "sequence_truncate",
        "sequence_mask",
    ),
}


def refuse(setting: str) -> NoReturn:
    raise ValueError(
        f"rlguard.trl.GRPOTrainer does not cover {setting}; use trl.GRPOTrainer for it"
    )


def check_config(args: Any) -> None:
    high = args.epsilon if args.epsilon_high is None else args.epsilon_high
    for name, choices in _CHOICES.items():
        if getattr(args, name) not in choices:
            refuse(f"{name}={getattr(args, name)!r}")
    if args.importance_sampling_level != "token" and args.loss_type in ("cispo", "sapo"):
        refuse(
            f"importance_sampling_level={args.importance_sampling_level!r} "
            f"with loss_type={args.loss_type!r}"
        )
    if args.loss_type == "cispo" and high < 1:
        refuse(f"epsilon_high={high} with loss_type='cispo', where it caps the ratio at 1 or more")
    if args.delta is not None and args.delta < 1 + high:
        refuse(f"delta={args.delta}, which is below 1 + epsilon_high")
    if args.use_adaptive_entropy:
        refuse("use_adaptive_entropy=True")


def check_trainer(trainer: Any) -> None:
    """What is known only once the model and the engines exist."""
    if getattr(trainer.model.config.get_text_config(), "final_logit_softcapping", None):
        refuse("a model with final_logit_softcapping")
    if getattr(trainer.accelerator.state.deepspeed_plugin, "zero_stage", 0) == 3:
        refuse("deepspeed with ZeRO stage 3")
    if trainer.use_vllm and trainer.vllm_generation.return_sampling_mask:
        refuse("top_k, top_p or min_p together with vllm_importance_sampling_correction")
