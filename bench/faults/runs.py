"""Clean RL training runs, recorded as what a sentinel would have seen at each step."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

import rlguard

LANGUAGE_MODEL = "EleutherAI/pythia-14m"
GROUP_SIZE = 4
SAMPLES = 8
VARIANTS = ("noisy reward", "entropy bonus", "plain")


@dataclass(frozen=True)
class Trace:
    """The leading dimensions are steps and tensors."""

    readings: Tensor  # Peak, runner-up, norm and nonzero count.
    samples: Tensor  # Elements drawn at random, whose bits can be flipped.
    sizes: Tensor  # Of the tensors.


# A run trains for so many steps from a seed, and shows each step's gradients before any clip.
Observer = Callable[[nn.Module], None]
Run = Callable[[int, int, Observer], None]


@dataclass(frozen=True)
class Task:
    model: nn.Module
    hidden: Callable[[Tensor], Tensor]
    head: nn.Module
    prompts: Callable[[], Tensor]
    reward: Callable[[Tensor, Tensor], Tensor]
    response_length: int
    learning_rate: float


class _Transformer(nn.Module):
    def __init__(self, vocabulary: int, width: int, length: int) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(vocabulary, width), nn.Embedding(length, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary)

    def forward(self, tokens: Tensor) -> Tensor:
        length = tokens.shape[1]
        x = self.tokens(tokens) + self.places.weight[:length]
        causal = nn.Transformer.generate_square_subsequent_mask(length)
        for layer in self.layers:
            x = layer(x, causal, is_causal=True)
        return self.norm(x)


def small_policy(seed: int, steps: int, observe: Observer) -> None:
    """A two-layer transformer learns to reverse three tokens."""
    model = _Transformer(vocabulary=6, width=32, length=6)
    task = Task(
        model,
        model,
        model.head,
        prompts=lambda: torch.randint(6, (8, 3)),
        reward=lambda prompts, responses: (responses == prompts.flip(1)).float().mean(1),
        response_length=3,
        learning_rate=1e-3,
    )
    _grpo(task, seed, steps, observe)


def language_model(
    seed: int,
    steps: int,
    observe: Observer,
    name: str = LANGUAGE_MODEL,
    dtype: torch.dtype = torch.float32,
) -> None:
    """A pretrained model learns to go on in long words, and not to repeat them."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    tokenizer = AutoTokenizer.from_pretrained(name)
    pieces = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    is_long = torch.zeros(model.config.vocab_size)
    is_long[: len(pieces)] = torch.tensor([p.isalpha() and len(p) > 5 for p in pieces])
    parts = [
        ["Yesterday", "Today", "Then", "Later", "Sometimes", "Meanwhile", "Now", "Often"],
        [" the", " a", " my", " our", " every", " that", " one", " no"],
        [" doctor", " city", " dog", " team", " child", " river", " student", " machine"],
        [" found", " made", " was", " became", " needed", " saw", " had", " left"],
    ]
    choices = torch.tensor([[tokenizer.encode(word)[0] for word in part] for part in parts])

    def reward(_: Tensor, responses: Tensor) -> Tensor:
        repeats = (responses[:, :, None] == responses[:, None, :]).tril(-1).any(2)
        return (is_long[responses] * ~repeats).mean(1)

    task = Task(
        model,
        lambda tokens: model.base_model(tokens, use_cache=False).last_hidden_state,
        model.get_output_embeddings(),
        prompts=lambda: choices.gather(1, torch.randint(8, (len(parts), 2))).T,
        reward=reward,
        response_length=4,
        learning_rate=1e-5,
    )
    _grpo(task, seed, steps, observe)


class _WideProducts(TorchDispatchMode):
    """Sums a product in float32 and rounds it once, as a GPU does. Most CPUs take far longer."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is not torch.ops.aten.mm.default:
            return op(*args, **(kwargs or {}))
        return op(args[0].float(), args[1].float()).to(args[0].dtype)


def larger_model(seed: int, steps: int, observe: Observer) -> None:
    """The same with 135M parameters, all in bfloat16."""
    with _WideProducts():
        language_model(seed, steps, observe, "HuggingFaceTB/SmolLM2-135M-Instruct", torch.bfloat16)


def _grpo(task: Task, seed: int, steps: int, observe: Observer) -> None:
    """With Adam and clipping at 1. The seed picks the variant."""
    variant = VARIANTS[seed % len(VARIANTS)]
    optimizer = torch.optim.Adam(task.model.parameters(), task.learning_rate, fused=True)
    for _ in range(steps):
        tokens = prompts = task.prompts().repeat_interleave(GROUP_SIZE, 0)
        with torch.no_grad():
            for _ in range(task.response_length):
                drawn = rlguard.sample(task.head(task.hidden(tokens)[:, -1])).value
                tokens = torch.cat([tokens, drawn[:, None]], 1)
        responses = tokens[:, -task.response_length :]
        rewards = task.reward(prompts, responses)
        noise = 0.1 * torch.randn_like(rewards) if variant == "noisy reward" else 0
        advantages = rlguard.group_normalize(rewards + noise, GROUP_SIZE).value

        logits = task.head(task.hidden(tokens[:, :-1])[:, -task.response_length :])
        scored = rlguard.token_log_probs(logits, responses)
        loss = rlguard.policy_loss(scored.value, None, advantages).value
        if variant == "entropy bonus":
            loss = loss - 0.01 * rlguard.masked_mean(scored.entropy).value
        optimizer.zero_grad()
        loss.backward()
        observe(task.model)
        rlguard.clip_grad_norm_(task.model, 1.0)
        optimizer.step()


def sac_critic(seed: int, steps: int, observe: Observer) -> None:
    """The twin critics of Stable-Baselines3's SAC on Pendulum. Odd seeds have small ones."""
    from stable_baselines3 import SAC

    small: dict[str, Any] = {"policy_kwargs": {"net_arch": [64, 64]}, "learning_rate": 1e-3}
    agent = SAC("MlpPolicy", "Pendulum-v1", seed=seed, device="cpu", **(small if seed % 2 else {}))
    agent.critic.optimizer.register_step_pre_hook(lambda *_: observe(agent.critic))
    agent.learn(agent.learning_starts + steps)


def ppo_cartpole(seed: int, steps: int, observe: Observer) -> None:
    """The actor and critic of its PPO on CartPole, with its defaults."""
    from stable_baselines3 import PPO

    def observe_and_clip(*_: object) -> None:
        observe(agent.policy)
        rlguard.clip_grad_norm_(agent.policy, 0.5)

    agent = PPO("MlpPolicy", "CartPole-v1", max_grad_norm=math.inf, seed=seed, device="cpu")
    agent.policy.optimizer.register_step_pre_hook(observe_and_clip)
    agent.learn(steps * agent.batch_size // agent.n_epochs)


def record(run: Run, seed: int, steps: int) -> Trace:
    readings: list[Tensor] = []
    samples: list[Tensor] = []
    sizes: list[int] = []

    def observe(model: nn.Module) -> None:
        gradients = [p.grad for p in model.parameters() if p.grad is not None]
        scan = rlguard.scan_tensors(gradients, on_nonfinite="raise")
        readings.append(torch.stack([scan.peak, scan.runner_up, scan.norm, scan.nonzero], 1))
        sizes[:] = [gradient.numel() for gradient in gradients]
        places = torch.randint(2**62, (len(sizes), SAMPLES)) % torch.tensor(sizes)[:, None]
        drawn = [g.take(i) for g, i in zip(gradients, places, strict=True)]
        samples.append(torch.stack(drawn).float())

    torch.manual_seed(seed)
    run(seed, steps, observe)
    return Trace(torch.stack(readings[:steps]), torch.stack(samples[:steps]), torch.tensor(sizes))
