"""`scan_tensors` and `clip_grad_norm_` from Python. The C++ suites test their numbers."""

import copy

import pytest
import torch
from torch import nn

import rlguard


def trained(device, sparse=False):
    model = nn.Sequential(nn.Embedding(9, 4, sparse=sparse), nn.Linear(4, 3)).to(device)
    model(torch.tensor([1, 1, 5], device=device)).square().sum().backward()
    return model


@pytest.mark.parametrize(
    "form",
    [
        lambda m: m,
        nn.Module.parameters,
        nn.Module.named_parameters,
        lambda m: dict(m.named_parameters()),
    ],
)
def test_clipping_matches_torch(form, device):
    ours = trained(device)
    theirs = copy.deepcopy(ours)
    for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
        other.grad = mine.grad.clone()
    torch.testing.assert_close(
        rlguard.clip_grad_norm_(form(ours), 0.5).value,
        nn.utils.clip_grad_norm_(theirs.parameters(), 0.5),
    )
    torch.testing.assert_close(
        [p.grad for p in ours.parameters()], [p.grad for p in theirs.parameters()]
    )


def test_a_sparse_gradient_counts_as_its_dense_form(device):
    model = trained(device, sparse=True)
    dense = [p.grad.to_dense().clone() for p in model.parameters()]
    norm = rlguard.clip_grad_norm_(model, 0.5).value
    torch.testing.assert_close(norm, nn.utils.get_total_norm(dense))
    torch.testing.assert_close(model[0].weight.grad.to_dense(), dense[0] * 0.5 / norm)


def test_a_bad_gradient_is_named(device):
    model = trained(device)
    model[1].weight.grad[2, 1] = torch.inf
    result = rlguard.clip_grad_norm_(model, 0.5)
    assert result.value.isnan()
    assert str(result.health) == "clip_grad_norm_: 1.weight.grad[2, 1] is inf; 1 of 51 elements bad"
    model[1].weight.grad[2, 1] = torch.inf
    with pytest.raises(rlguard.NonFiniteError, match=r"parameters\[1\].grad\[2, 1\]"):
        rlguard.clip_grad_norm_(model.parameters(), 0.5, on_nonfinite="raise")


def test_a_bad_sparse_gradient_is_named_among_its_values():
    table = nn.Embedding(99, 2, sparse=True)
    (table(torch.tensor([3, 70])) * torch.tensor([[1], [torch.nan]])).sum().backward()
    assert "weight.grad.values[1, 0] is nan" in str(rlguard.Sentinel(table).check())
    assert "weight.grad.values[1, 0] is nan" in str(rlguard.clip_grad_norm_(table, 1).health)


def test_a_shared_gradient_is_clipped_once():
    a, b = (torch.zeros(4, requires_grad=True) for _ in range(2))
    a.grad = b.grad = torch.ones(4)
    assert rlguard.clip_grad_norm_([a, b], 1).value == 2
    torch.testing.assert_close(a.grad, torch.full((4,), 0.5))
    with pytest.warns(UserWarning, match="a generator with nothing left"):
        rlguard.clip_grad_norm_((p for p in ()), 1)


def test_a_long_name_keeps_its_end():
    health = rlguard.scan_tensors({"é" * 99 + ".weight": torch.tensor(torch.nan)}).health
    assert str(health).startswith("scan_tensors: ...é")
    assert "é.weight is nan" in str(health)


def test_both_are_ordinary_operators(device):
    tensors = [torch.randn(5, 3, device=device), torch.randn(4, device=device).half()]
    for op, args in [("scan_tensors", (tensors,)), ("clip_grad_norm_", (tensors, 0.5))]:
        results = torch.library.opcheck(getattr(torch.ops.rlguard, op).default, args)
        assert set(results.values()) == {"SUCCESS"}


def test_both_compile_as_one_graph(device):
    def step(parameters):
        peaks = rlguard.scan_tensors([p.grad for p in parameters]).peak
        return peaks, rlguard.clip_grad_norm_(parameters, 0.5).value

    parameters = list(trained(device).parameters())
    before = [p.grad.clone() for p in parameters]
    peaks, norm = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")(parameters)
    torch.testing.assert_close(peaks.float(), torch.stack([g.abs().max() for g in before]))
    torch.testing.assert_close([p.grad for p in parameters], [g * 0.5 / norm for g in before])


def test_wrong_calls_are_refused_by_name():
    with pytest.raises(TypeError, match=r"parameters\[0\] must be a tensor, but got int"):
        rlguard.clip_grad_norm_([3], 1.0)
    with pytest.raises(TypeError, match="max_norm must be a number, but got str"):
        rlguard.clip_grad_norm_(trained("cpu"), "1")
    with pytest.raises(ValueError, match="max_norm must be at least 0, but got nan"):
        rlguard.clip_grad_norm_(trained("cpu"), float("nan"))
    with pytest.raises(ValueError, match="tensors must hold a tensor"):
        rlguard.scan_tensors([])
