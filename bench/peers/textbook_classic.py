"""The usual formulas of classic RL and of logged statistics, with no guard."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

GAMMA, STEPS, QUANTILE, LOW, HIGH = 0.99, 3, 0.8, -10.0, 10.0


def normal_log_prob(x: Tensor, loc: Tensor, log_scale: Tensor) -> Tensor:
    return -((x - loc) / log_scale.exp()).square() / 2 - log_scale - math.log(2 * math.pi) / 2


def normal_entropy(log_scale: Tensor) -> Tensor:
    return log_scale + (1 + math.log(2 * math.pi)) / 2


def normal_kl(p_loc: Tensor, p_log_scale: Tensor, q_loc: Tensor, q_log_scale: Tensor) -> Tensor:
    log_ratio = 2 * (p_log_scale - q_log_scale)
    return (log_ratio.exp() + ((p_loc - q_loc) / q_log_scale.exp()).square() - 1 - log_ratio) / 2


def _ahead(x: Tensor, steps: int) -> Tensor:
    return pad(x[:, steps:], (0, steps))


def n_step(rewards: Tensor, values: Tensor) -> Tensor:
    gathered = sum(GAMMA**k * _ahead(rewards, k) for k in range(STEPS))
    return gathered + GAMMA**STEPS * _ahead(values, STEPS)


def retrace(
    rewards: Tensor, q: Tensor, log_probs: Tensor, behavior: Tensor, later: Tensor
) -> Tensor:
    """Time-major."""
    errors, traces = rewards + GAMMA * later - q, (log_probs - behavior).exp().clamp(max=1)
    carried, leads = torch.zeros_like(q[0]), []
    for error, trace in zip(errors.flip(0), traces.flip(0), strict=True):
        leads.append(error + GAMMA * carried)
        carried = trace * leads[-1]
    return q + torch.stack(leads[::-1])


def _split(places: Tensor, mass: Tensor, atoms: int) -> Tensor:
    places = (places.clamp(LOW, HIGH) - LOW) / (HIGH - LOW) * (atoms - 1)
    below = places.floor().clamp(max=atoms - 2)
    result = mass.new_zeros(*mass.shape[:-1], atoms)
    result = result.scatter_add(-1, below.long(), mass * (below + 1 - places))
    return result.scatter_add(-1, below.long() + 1, mass * (places - below))


def two_hot(x: Tensor, atoms: int) -> Tensor:
    return _split(x[..., None], torch.ones_like(x)[..., None], atoms)


def projection(probs: Tensor, rewards: Tensor) -> Tensor:
    atoms = torch.linspace(LOW, HIGH, probs.shape[-1], dtype=probs.dtype, device=probs.device)
    return _split(rewards[..., None] + GAMMA * atoms, probs, len(atoms))


def quantile(x: Tensor, mask: Tensor) -> Tensor:
    return x.where(mask != 0, math.nan).nanquantile(QUANTILE).where(mask.any(), 0)


def logsumexp(x: Tensor, mask: Tensor) -> Tensor:
    return x.masked_fill(mask == 0, -math.inf).logsumexp((0, 1)).where(mask.any(), 0)


def explained_variance(predictions: Tensor, targets: Tensor, mask: Tensor) -> Tensor:
    def squares(x: Tensor) -> Tensor:
        return ((x - (x * mask).sum() / mask.sum()).square() * mask).sum()

    return (1 - squares(targets - predictions) / squares(targets)).where(mask.any(), 0)


def histogram(x: Tensor, edges: Tensor, mask: Tensor) -> Tensor:
    bins = torch.bucketize(x, edges.to(x.dtype), right=True).flatten()
    return bins.new_zeros(len(edges) + 1).index_add(0, bins, mask.long().flatten())
