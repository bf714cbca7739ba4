"""``from rlguard.trl import GRPOTrainer`` in place of TRL's own."""

from rlguard.trl._trainer import GRPOTrainer

__all__ = ["GRPOTrainer"]
