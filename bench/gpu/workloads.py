"""The hot paths at sizes that keep a GPU busy, each beside the peers that are installed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor

import rlguard
from bench.peers import textbook
from bench.peers import textbook_vocabulary as vocabulary
from bench.peers.textbook_vocabulary import TEMPERATURE, TOP_K, TOP_P
from bench.speed.data import PADDING

RLGUARD, EAGER, COMPILED = "rlguard", "eager", "torch.compile"
LIGER, FLASHINFER = "Liger", "FlashInfer"
VOCABULARY = 151_936

Side = Callable[[], object]


@dataclass(frozen=True)
class Case:
    """Each side gives the same results, unless `agree` is false. A peer may have several forms."""

    bytes_moved: int  # Each input read once and each result written once, in each direction.
    ours: Side
    peers: dict[str, list[Side]]
    agree: bool = True


def _randn(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.randn(shape, dtype=dtype, device="cuda")


def _case(
    bytes_moved: int,
    arguments: tuple[object, ...],
    ours: Callable[..., object],
    forms: list[Callable[..., object]],
    others: dict[str, list[Callable[..., object]]] | None = None,
    *,
    backward: bool = False,
    agree: bool = True,
) -> Case:
    def bind(formula: Callable[..., object]) -> Side:
        if not backward:
            return partial(formula, *arguments)
        leaf = arguments[0].requires_grad_()

        def both_ways() -> object:
            results = formula(*arguments)
            loss = results[0] if isinstance(results, tuple) else results
            return loss, *torch.autograd.grad(loss, leaf)

        return both_ways

    compiled = [torch.compile(form, fullgraph=True, dynamic=False) for form in forms]
    peers = {EAGER: forms, COMPILED: compiled, **(others or {})}
    bound = {name: [bind(form) for form in each] for name, each in peers.items() if each}
    return Case(bytes_moved, bind(ours), bound, agree)


def _picked(logits: Tensor, tokens: Tensor) -> Tensor:
    scaled = logits.float() / TEMPERATURE
    return (scaled.gather(-1, tokens[:, None])[:, 0] - scaled.logsumexp(-1)).sum()


def _by_cross_entropy(logits: Tensor, tokens: Tensor) -> Tensor:
    return -torch.nn.functional.cross_entropy(logits.float() / TEMPERATURE, tokens, reduction="sum")


def _by_liger(logits: Tensor, tokens: Tensor) -> Tensor:
    """Its kernels take one more row of logits than tokens, which they do not read."""
    from liger_kernel.ops.grpo_loss import fused_selective_log_softmax

    rows = logits.as_strided((1, len(logits) + 1, VOCABULARY), (0, VOCABULARY, 1))
    return fused_selective_log_softmax(rows, tokens[None], TEMPERATURE).sum()


def _by_liger_cross_entropy(logits: Tensor, tokens: Tensor) -> Tensor:
    from liger_kernel.transformers.functional import liger_cross_entropy

    return liger_cross_entropy(logits, tokens, reduction="sum")


def log_probs(rows: int, *, backward: bool = False, entropy: bool = False) -> Case:
    logits = _randn(rows + 1, VOCABULARY, dtype=torch.bfloat16).mul_(2)[:rows]
    tokens = torch.randint(VOCABULARY, (rows,), device="cuda")

    def ours(logits: Tensor, tokens: Tensor) -> Tensor:
        scored = rlguard.token_log_probs(logits, tokens, temperature=TEMPERATURE, entropy=entropy)
        return (scored.value + scored.entropy if entropy else scored.value).sum()

    with_entropy = [vocabulary.token_log_probs, vocabulary.token_log_probs_by_logsumexp]
    forms = with_entropy if entropy else [_picked, _by_cross_entropy]
    liger = [_by_liger] if find_spec("liger_kernel") and not entropy and not backward else []
    passes = 3 if backward else 1
    return _case(
        passes * logits.nbytes, (logits, tokens), ours, forms, {LIGER: liger}, backward=backward
    )


def cross_entropy(rows: int) -> Case:
    """Log-probs with no temperature, which is what Liger has a backward pass for.

    It saves a pass if the incoming gradient is 1, and it overwrites its logits.
    """
    logits = _randn(rows, VOCABULARY, dtype=torch.bfloat16).mul_(2)
    tokens = torch.randint(VOCABULARY, (rows,), device="cuda")
    case = _case(
        3 * logits.nbytes,
        (logits, tokens),
        lambda x, t: -rlguard.token_log_probs(x, t, entropy=False).value.sum(),
        [lambda x, t: torch.nn.functional.cross_entropy(x.float(), t, reduction="sum")],
        backward=True,
    )
    if find_spec("liger_kernel"):
        own = (logits.detach().clone(), tokens)
        case.peers[LIGER] = [_case(0, own, _by_liger_cross_entropy, [], backward=True).ours]
    return case


def _mask(rows: int, width: int, padded: bool) -> Tensor:
    lengths = width * (1 - 2 * PADDING * padded * torch.rand(rows, 1, device="cuda"))
    return torch.arange(width, device="cuda") < lengths


def ppo(rows: int, width: int, *, backward: bool = True, padded: bool = False) -> Case:
    # On a grid, so that no ratio is within rounding of a clip bound.
    new = -0.5 - 4 * torch.rand(rows, width, device="cuda")
    old = new + (8 + 32 * _randn(rows, width)).round() / 256
    mask = _mask(rows, width, padded)

    def ours(*arguments: Tensor) -> tuple[Tensor, ...]:
        loss = rlguard.policy_loss(*arguments)
        return loss.value, loss.metrics["pg_clipfrac"], loss.metrics["ppo_kl"]

    read = mask.numel() + 12 * int(mask.sum())
    return _case(
        2 * read + new.nbytes if backward else read,
        (new, old, 0.5 + _randn(rows, width), mask),
        ours,
        [textbook.ppo, textbook.ppo_by_sign],
        backward=backward,
    )


def masked_stats(rows: int, width: int) -> Case:
    def ours(x: Tensor, mask: Tensor, dim: None) -> tuple[Tensor, ...]:
        stats = rlguard.masked_stats(x, mask, dim=dim)
        return stats.mean, stats.var, stats.min, stats.max

    x, mask = 0.5 + _randn(rows, width), _mask(rows, width, padded=False)
    return _case(x.nbytes + mask.nbytes, (x, mask, None), ours, [textbook.masked_stats])


def temperature(rows: int, dtype: torch.dtype) -> Case:
    logits = _randn(rows, VOCABULARY, dtype=dtype)
    return _case(
        2 * logits.nbytes,
        (logits, TEMPERATURE),
        lambda *arguments: rlguard.apply_temperature(*arguments).value,
        [textbook.apply_temperature],
    )


def _gradients(dtype: torch.dtype) -> list[Tensor]:
    """Those of twelve transformer layers of width 2048."""
    layer = [3 * 2048**2, 2048**2, 4 * 2048**2, 4 * 2048**2, 3 * 2048, 4 * 2048, *[2048] * 6]
    return [_randn(size, dtype=dtype) for size in layer * 12]


def gradient_scan(dtype: torch.dtype) -> Case:
    gradients = _gradients(dtype)
    return _case(
        sum(gradient.nbytes for gradient in gradients),
        (gradients,),
        lambda each: rlguard.scan_tensors(each).total_norm,
        [],
        {EAGER: [torch.nn.utils.get_total_norm]},
    )


def gradient_clip(dtype: torch.dtype) -> Case:
    parameters = [torch.empty_like(gradient) for gradient in _gradients(dtype)]
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    # Each call has to clip what the last one left, and 2% shows in bfloat16.
    limit = [1e4]

    def tighter(clip: Callable[..., object]) -> object:
        limit[0] *= 0.98
        return clip(parameters, limit[0])

    moved = 3 * sum(parameter.nbytes for parameter in parameters)
    eager = [partial(tighter, torch.nn.utils.clip_grad_norm_)]
    return Case(moved, partial(tighter, rlguard.clip_grad_norm_), {EAGER: eager}, agree=False)


def _by_flashinfer(setting: dict[str, float]) -> list[Callable[[Tensor], Tensor]]:
    """These give a token alone, with no log-prob."""
    if not find_spec("flashinfer"):
        return []
    from flashinfer import sampling

    def probs(logits: Tensor) -> Tensor:
        return sampling.softmax(logits, TEMPERATURE)

    if "top_k" in setting:
        return [
            lambda x: sampling.top_k_sampling_from_probs(probs(x), TOP_K),
            lambda x: sampling.top_k_top_p_sampling_from_logits(x / TEMPERATURE, TOP_K, 1.0),
        ]
    if "top_p" in setting:
        return [lambda x: sampling.top_p_sampling_from_probs(probs(x), TOP_P)]
    return [
        lambda x: sampling.sampling_from_probs(probs(x)),
        lambda x: sampling.sampling_from_logits(x / TEMPERATURE),
    ]


def _by_gumbel_max(logits: Tensor) -> Tensor:
    return (logits / TEMPERATURE - torch.empty_like(logits).exponential_().log()).argmax(-1)


def _top_k_by_gumbel_max(logits: Tensor) -> Tensor:
    best, order = logits.topk(TOP_K)
    return order.gather(-1, _by_gumbel_max(best)[:, None])


def sample(rows: int, *, flat: bool = False, **setting: float) -> Case:
    """A language model's logits fall off like Zipf's law; `flat` ones are normal."""
    if flat:
        logits = 2 * _randn(rows, VOCABULARY)
    else:
        logits = -torch.rand(rows, VOCABULARY, device="cuda").mul_(VOCABULARY).add_(1).log_()
    form = _top_k_by_gumbel_max if "top_k" in setting else _by_gumbel_max
    others = {FLASHINFER: _by_flashinfer(setting)}
    if "top_p" in setting:  # A sort, which a compiler leaves as it is.
        others[EAGER] = [vocabulary.sample_top_p]
    return _case(
        logits.nbytes,
        (logits,),
        lambda x: rlguard.sample(x, temperature=TEMPERATURE, **setting).value,
        [] if "top_p" in setting else [form],
        others,
        agree=False,
    )


def gae(rows: int, width: int) -> Case:
    rewards, values = _randn(rows, width), _randn(rows, width)
    mask = _mask(rows, width, padded=False)
    ours = partial(rlguard.gae, rewards, values, mask, gamma=textbook.GAMMA, lam=textbook.LAM)
    return Case(4 * rewards.nbytes + 2 * mask.nbytes, ours, {}, agree=False)


def workloads() -> Iterator[tuple[str, Callable[[], Case]]]:
    """Rows of logits have 151,936 tokens, and † is forward and backward."""
    yield "token_log_probs, 4096 rows bfloat16", partial(log_probs, 4096)
    yield "token_log_probs †, 4096 rows bfloat16", partial(cross_entropy, 4096)
    both_ways = partial(log_probs, 4096, backward=True, entropy=True)
    yield "token_log_probs † with entropy, 4096 rows bfloat16", both_ways
    yield "PPO, 4096x16384", partial(ppo, 4096, 16384, backward=False)
    yield "PPO †, 4096x16384", partial(ppo, 4096, 16384)
    yield "PPO †, 4096x16384 padded", partial(ppo, 4096, 16384, padded=True)
    yield "masked_stats, 8192x32768", partial(masked_stats, 8192, 32768)
    for name, dtype in (("float32", torch.float32), ("bfloat16", torch.bfloat16)):
        yield f"apply_temperature, 2048 rows {name}", partial(temperature, 2048, dtype)
        yield f"gradient scan, 604M {name}", partial(gradient_scan, dtype)
        yield f"gradient clip, 604M {name}", partial(gradient_clip, dtype)
    yield "sample, 2048 rows", partial(sample, 2048)
    yield "sample top-k, 2048 rows", partial(sample, 2048, top_k=TOP_K)
    yield "sample top-p, 2048 rows", partial(sample, 2048, top_p=TOP_P)
    yield "sample top-p, 2048 flat rows", partial(sample, 2048, flat=True, top_p=TOP_P)
    yield "gae, 4096x8192", partial(gae, 4096, 8192)
    yield "small: token_log_probs, 1 row bfloat16", partial(log_probs, 1)
    yield "small: PPO †, 512x8192 padded", partial(ppo, 512, 8192, padded=True)
    yield "small: sample top-k, 64 rows", partial(sample, 64, top_k=TOP_K)
    yield "small: sample top-p, 64 rows", partial(sample, 64, top_p=TOP_P)
    yield "small: sample top-p, 1 row", partial(sample, 1, top_p=TOP_P)
    yield "small: gae, 64x8192", partial(gae, 64, 8192)
