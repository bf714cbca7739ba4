"""Guarded subclasses of TRL's trainers: ``from rlguard.trl import GRPOTrainer``."""

import trl

from rlguard._internals import require

_ONLINE = {
    "_compute_loss": "self model inputs",
    "_calculate_rewards": "self inputs prompts completions",
    "_generate_and_score_completions": "self inputs",
    "_get_per_token_logps_and_entropies": "self model input_ids attention_mask logits_to_keep",
}
require(
    trl,
    ("1.17", "1.20"),
    {
        "trainer.grpo_trainer": {f"GRPOTrainer.{name}": words for name, words in _ONLINE.items()},
        "trainer.rloo_trainer": {f"RLOOTrainer.{name}": words for name, words in _ONLINE.items()},
        "trainer.dpo_trainer": {
            "DPOTrainer._compute_loss": "self model inputs return_outputs",
            "DPOTrainer.compute_ref_log_probs": "self model inputs",
        },
        "kernels.chunked_logprob": {
            "ChunkedLogProbFunction.forward": "ctx hidden weight bias targets temperature "
            "chunk_size final_logit_softcapping logit_scale outputs support_ids score_ids"
        },
    },
)

from rlguard.trl._dpo import DPOTrainer  # noqa: E402
from rlguard.trl._online import GRPOTrainer, RLOOTrainer  # noqa: E402

__all__ = ["DPOTrainer", "GRPOTrainer", "RLOOTrainer"]
