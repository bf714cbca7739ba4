"""What a loss of one's own is promised. It runs where rlguard is installed, after the example."""

import runpy
import sys
import warnings

import torch
from torch.nn import functional

import rlguard

huber_loss = runpy.run_path(sys.argv[1])["huber_loss"]
warnings.simplefilter("ignore", rlguard.FaultWarning)
torch.manual_seed(0)


def refusal(error, call):
    try:
        call()
    except error as caught:
        return str(caught)
    raise AssertionError(f"no {error.__name__}")


def expected(values, targets, mask, reduction):
    each = functional.huber_loss(values, targets.nan_to_num(0, 0, 0), reduction="none", delta=0.7)
    each = each * mask
    return {
        "none": each,
        "sum": each.sum(),
        "token_mean": each.sum() / mask.sum(),
        "seq_mean_token_mean": (each.sum(1) / mask.sum(1)).mean(),
    }[reduction]


for dtype in (torch.float32, torch.float64):
    for reduction in ("none", "sum", "token_mean", "seq_mean_token_mean"):
        values = torch.randn(7, 3001, dtype=dtype, requires_grad=True)
        mask = torch.rand(7, 3001) < 0.8
        targets = torch.randn(7, 3001, dtype=dtype).masked_fill(~mask, -torch.inf)
        targets[2, 5], mask[2, 5] = torch.nan, True
        loss = huber_loss(values, targets, mask, delta=0.7, reduction=reduction)
        used = mask & targets.isfinite()
        right = expected(values.double(), targets.double(), used, reduction)
        torch.testing.assert_close(loss.value, right.to(dtype))
        torch.testing.assert_close(
            *(torch.autograd.grad(x.sum(), values) for x in (loss.value, right))
        )
        share = ((values - targets).abs() > 0.7)[used].to(dtype).mean()
        torch.testing.assert_close(loss.metrics, {"linear_share": share})
        assert str(loss.health).startswith("huber_loss: targets[2, 5] is nan; 1 of ")

x, y = torch.tensor([3.0, 0.5, -3.0], requires_grad=True), torch.zeros(3)
assert huber_loss(x, y, reduction="sum").value == 2.5 + 0.125 + 2.5
assert huber_loss(x.bfloat16(), y.half(), denominator=2).value == 5.125 / 2
assert (
    huber_loss(x, y, offsets=torch.tensor([0, 2, 3]), reduction="seq_mean_token_mean").value
    == (2.625 / 2 + 2.5) / 2
)
assert huber_loss(x * 1e38, y).value.isfinite()
assert huber_loss(x * 1e38, y, delta=1e30).health.saturated == 1

compiled = torch.compile(lambda x: huber_loss(x, y).value, fullgraph=True, backend="aot_eager")
torch.testing.assert_close(torch.autograd.grad(compiled(x), x)[0], x.clamp(-1, 1) / 3)

dead = x * torch.nan
assert huber_loss(dead, y).value.isnan()
assert "values[0] is nan" in refusal(
    rlguard.NonFiniteError, lambda: huber_loss(dead, y, on_nonfinite="raise")
)
assert "huber_loss: values[0]" in refusal(
    rlguard.FaultError, lambda: [huber_loss(dead, y) for _ in range(100)]
)
assert "huber_loss: targets must hold" in refusal(ValueError, lambda: huber_loss(x, y[:2]))
assert "huber_loss: mask must hold 0" in refusal(ValueError, lambda: huber_loss(x, y, x))
assert "huber_loss: delta must be" in refusal(ValueError, lambda: huber_loss(x, y, delta=torch.nan))
assert "['delta']" in refusal(TypeError, lambda: huber_loss(x, y, beta=1))
assert "but got 'hubris'" in refusal(ValueError, lambda: rlguard.custom_loss("hubris"))
assert "huber_loss: targets must be a tensor" in refusal(TypeError, lambda: huber_loss(x, 0.0))
print("ok")
