"""What the comparisons with other trainers share: a clean batch, and how close is equal."""

import dataclasses
import importlib
import importlib.util
import os

import pytest
import torch

# float32 is the documented bound of a gradient or metric. In float64 the peers set the limit: they
# add 1e-8 to counts, and round shares and some constants to float32.
TOLERANCE = {torch.float32: 4e-6, torch.float64: 2e-7}

os.environ["HF_HUB_OFFLINE"] = "1"

each_dtype = pytest.mark.parametrize("dtype", TOLERANCE, ids=["float32", "float64"])


def import_peer(module):
    """`./run test` installs the peers and sets the variable, so that nothing is skipped."""
    package = module.partition(".")[0]
    if not importlib.util.find_spec(package) and not os.environ.get("RLGUARD_REQUIRE_PEERS"):
        pytest.skip(f"{package} is not installed; ./run test installs it", allow_module_level=True)
    return importlib.import_module(module)


@dataclasses.dataclass(frozen=True)
class Rollout:
    """Responses of uneven length with holes, and an int64 mask, as trainers hold them."""

    log_probs: torch.Tensor
    old: torch.Tensor
    sampled: torch.Tensor  # The rollout engine's log-probs.
    ref: torch.Tensor
    advantages: torch.Tensor
    weights: torch.Tensor
    rewards: torch.Tensor
    values: torch.Tensor
    scores: torch.Tensor  # One for each response.
    mask: torch.Tensor

    @staticmethod
    def draw(dtype, shape=(24, 45), empty_row=False):
        def noise(per_token, per_row):
            return per_token * torch.randn(shape) + per_row * torch.randn(shape[0], 1)

        lengths = torch.randint(2, shape[1] + 1, (shape[0], 1))
        mask = (torch.arange(shape[1]) < lengths) & (torch.rand(shape) > 0.15)
        mask[:, 0] = True
        mask[1] &= not empty_row
        old = -0.5 - 4 * torch.rand(shape)
        floats = {
            "log_probs": old + noise(0.6, 0.3),
            "old": old,
            "sampled": old + noise(0.2, 0.1),
            "ref": old + noise(1.5, 0),
            "advantages": noise(1, 1) * (torch.rand(shape) > 0.05),
            "weights": 2 * torch.rand(shape),
            "rewards": noise(1, 0) * mask,
            "values": noise(1, 0),
            "scores": torch.randn(shape[0]),
        }
        batch = Rollout(mask=mask.long(), **{name: x.to(dtype) for name, x in floats.items()})
        batch.log_probs.requires_grad_()
        return batch

    def exact(self):
        """The same numbers in float64, so that a peer adds no rounding of its own."""
        floats = {k: x.detach().double() for k, x in vars(self).items() if x.is_floating_point()}
        floats["log_probs"].requires_grad_()
        return dataclasses.replace(self, **floats)

    def rows(self, index):
        return Rollout(**{name: x[index] for name, x in vars(self).items()})


def assert_matches(ours, theirs, name="value"):
    """A tensor is judged on its largest entry; a scalar on its terms, which are of order 1."""
    theirs = torch.as_tensor(theirs, dtype=torch.float64).detach()
    largest = theirs.abs().max().item()
    scale = largest if theirs.dim() else max(largest, 1)
    torch.testing.assert_close(
        ours.detach().double(),
        theirs,
        rtol=0,
        atol=TOLERANCE[ours.dtype] * scale,
        msg=lambda text: f"{name}: {text}",
    )


def assert_losses_match(ours, batch, theirs, exact):
    assert_matches(ours, theirs)
    incoming = torch.randn(ours.shape)
    (gradient,) = torch.autograd.grad(ours, batch.log_probs, incoming.to(ours.dtype))
    (expected,) = torch.autograd.grad(theirs, exact.log_probs, incoming.double())
    assert expected.any()
    assert_matches(gradient, expected, "gradient")
