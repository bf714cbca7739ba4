"""A stand-in for vLLM. It samples from the policy, and from some step on gives NaN log-probs."""

import math
import zlib
from collections import Counter
from collections.abc import Iterable
from typing import Any

import ray
import torch
from transformers import AutoModelForCausalLM
from verl.workers.rollout import base, replica

NAME = "stand_in"
FIRST_FAULTY_STEP = 3
FAULTY_EVERY = 4  # Of the responses to a prompt.


class Server:
    def __init__(self, model: str, length: int) -> None:
        self._model = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()
        self._length, self._steps_done = length, 0
        self._requests: Counter[str] = Counter()

    def load(self, weights: dict[str, torch.Tensor], steps_done: int) -> None:
        self._model.load_state_dict(weights)
        self._steps_done = steps_done

    @torch.no_grad()
    def generate(self, prompt_ids: list[int], **_: Any) -> replica.TokenOutput:
        # The draws must not depend on the order in which requests come.
        key = f"{self._steps_done} {prompt_ids}"
        self._requests[key] += 1
        seed = zlib.crc32(f"{key} {self._requests[key]}".encode())
        generator = torch.Generator().manual_seed(seed)
        tokens, log_probs = list(prompt_ids), []
        for _step in range(self._length):
            logits = self._model(torch.tensor([tokens]), logits_to_keep=1).logits[0, -1]
            scores = (logits / 1.02).log_softmax(-1)  # No engine agrees exactly with the trainer.
            tokens.append(int(scores.exp().multinomial(1, generator=generator)))
            log_probs.append(float(scores[tokens[-1]]))
        if self._steps_done + 1 >= FIRST_FAULTY_STEP and self._requests[key] % FAULTY_EVERY == 0:
            start = seed % self._length
            log_probs[start:] = [math.nan] * (self._length - start)
        return replica.TokenOutput(
            token_ids=tokens[len(prompt_ids) :],
            log_probs=log_probs,
            extra_fields={"global_steps": self._steps_done},
        )


class Replica(replica.RolloutReplica):
    async def launch_servers(self) -> None:
        server = ray.remote(Server).options(name=NAME)
        self._server_handle = server.remote(self.model_config.path, self.config.response_length)
        self._server_address = NAME


class Adapter(base.BaseRollout):
    """The engine's end in each training worker."""

    async def update_weights(
        self, weights: Iterable[tuple[str, torch.Tensor]], global_steps: int, **_: Any
    ) -> None:
        whole = {name: weight.detach().clone() for name, weight in weights}
        if torch.distributed.get_rank() == 0:
            await ray.get_actor(NAME).load.remote(whole, global_steps)

    async def resume(self, tags: list[str]) -> None:
        """It never sleeps."""

    async def release(self) -> None:
        """It holds no device memory."""


replica.RolloutReplicaRegistry.register(NAME, lambda: Replica)
base._ROLLOUT_REGISTRY[NAME, "async"] = f"{__name__}.Adapter"
