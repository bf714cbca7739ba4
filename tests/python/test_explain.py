"""`explain`, `headroom`, and the step that a guard saves."""

import copy
import math
import random
from itertools import count

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributions import Categorical
from torch.utils.checkpoint import checkpoint

import rlguard
from rlguard.__main__ import main


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def network(function=torch.tanh, dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 8), Apply(function), nn.Linear(8, 3)).to(dtype)


def explained(model, x=None):
    x = torch.randn(4, 6, 5, dtype=model[0].weight.dtype) if x is None else x
    return rlguard.explain(lambda: model(x).float().square().mean(), model)


def in_row(x, row=2):
    return (torch.arange(len(x)) == row).view(-1, 1, 1)


def with_bans(x):
    """Some in every row, and nothing else in one."""
    return x.masked_fill(in_row(x) | torch.eye(6, 8).bool(), -math.inf)


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize(
    ("function", "kind", "operation", "said"),
    [
        (lambda x: (x.abs() * ~in_row(x)).log(), "forward", "log", "log of 0"),
        (lambda x: (x.abs() - 99 * in_row(x)).sqrt(), "forward", "sqrt", "negative number"),
        (lambda x: x * ~in_row(x) / ~in_row(x), "forward", "div", "0/0"),
        (lambda x: (x + 100 * in_row(x)).exp(), "forward", "exp", "and float32 ends at"),
        (
            lambda x: (x + 100 * in_row(x)).half().exp().float(),
            *("forward", "exp", "neither bfloat16 nor float32"),
        ),
        (lambda x: with_bans(x).log_softmax(-1).exp(), "forward", "_log_softmax", "fully masked"),
        (
            lambda x: Categorical(logits=with_bans(x), validate_args=False).probs,
            *("forward", "sub", "no allowed choice"),
        ),
        (lambda x: (x + 1e5 * in_row(x)).half().float(), "forward", "_to_copy", "would have held"),
        (
            lambda x: x.masked_fill(in_row(x), -math.inf).softmax(-1),
            *("forward", "_softmax", "fully masked softmax row"),
        ),
        (
            lambda x: x.masked_fill(in_row(x), -math.inf) * ~in_row(x),
            *("forward", "mul", "0 x inf"),
        ),
        (lambda x: x.masked_fill(in_row(x), math.nan), "forward", "masked_fill", "writes NaN"),
        (lambda x: (x.abs() * ~in_row(x)).sqrt(), "backward", "sqrt", "sqrt at 0"),
        (
            lambda x: (x.abs() * ~in_row(x)).log().where(~in_row(x), 0),
            *("backward", "log", "0 x inf through `where`"),
        ),
        (
            lambda x: (x + 100 * in_row(x)).exp().where(~in_row(x), 0),
            *("backward", "exp", "0 x inf through `where`"),
        ),
    ],
)
def test_it_names_the_operation_the_row_the_line_and_the_cause(
    function, kind, operation, said, reentrant
):
    model, x = network(function), torch.randn(4, 6, 5)

    def step():
        if reentrant is None:
            return model(x).square().mean()
        return checkpoint(model[1:], model[0](x), use_reentrant=reentrant).square().mean()

    report = rlguard.explain(step, model)
    assert (report.kind, report.module, report.rows) == (kind, "1", [2])
    assert report.operation == f"aten::{operation}"
    assert said in report.cause
    assert report.source.startswith(f"{__file__}:{function.__code__.co_firstlineno}: ")
    assert all(part in str(report) for part in (report.cure, report.source, *report.inputs))


def test_an_overflow_gives_the_true_size_and_the_inputs_ranges():
    model, x = network(torch.relu, torch.float16), torch.ones(4, 6, 5).half()
    model[0].weight.data.fill_(100)
    x[3] = 200
    report = explained(model, x)
    assert (report.kind, report.module, report.operation) == ("forward", "0", "aten::addmm")
    assert report.rows == [3]
    assert "reaches 1e+05" in report.cause
    assert "mat1: float16 [24, 5] from 1 to 200" in report.inputs


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_values_that_were_bad_before(value):
    model, x = network(torch.relu), torch.randn(4, 6, 5)
    x[1, 2, 3] = value
    report = explained(model, x)
    assert (report.kind, report.module, report.rows) == ("input", "0", [1])
    assert "[1, 2, 3]" in report.cause
    model[2].weight.data[1, 7] = value
    report = explained(model)
    assert (report.kind, report.module, report.rows) == ("weight", "2", [])
    assert "2.weight held 1" in report.cause
    assert "[1, 7]" in report.cause


@pytest.mark.parametrize("make", [torch.tensor, lambda x: torch.from_numpy(np.array(x))])
def test_data_that_becomes_a_tensor_in_the_step_is_an_input(make):
    model, x = network(), torch.randn(2, 5)
    report = rlguard.explain(lambda: (model(x)[:, 0] * make([1, math.nan])).sum(), model)
    assert (report.kind, report.module, report.rows) == ("input", None, [1])


@pytest.mark.parametrize("fault", [False, True])
@pytest.mark.parametrize("padding", [math.nan, -math.inf, math.inf])
def test_masks_bans_and_padding_are_no_cause(padding, fault):
    def attend(x):
        causal = torch.ones(6, 6).tril().log()
        return (x @ x.mT + causal).softmax(-1) @ x

    model, x = network(attend), torch.randn(4, 6, 5)
    mask = torch.arange(6) < torch.tensor([6, 3, 4, 5])[:, None]
    old = torch.zeros(4, 6).where(mask, padding)

    def step():
        shifted = old + 1
        logits = model(x).masked_fill(torch.arange(3) == 2, -math.inf)
        gap = logits.log_softmax(-1)[..., 0] - shifted
        gap = gap / (1 - fault * in_row(x)[:, 0].float())
        return gap.where(mask, 0).mean()

    report = rlguard.explain(step, model)
    assert (report.kind, report.operation) == (("forward", "aten::div") if fault else ("clean", ""))


def test_of_two_bad_values_it_blames_the_one_that_is_used():
    model, x = network(lambda x: (x + 100 * in_row(x)).exp()), torch.randn(4, 6, 5)
    mask = ~in_row(x, 0)

    def step():
        padded = x[..., :3].where(mask, 0) / mask
        return (model(x) - padded).where(mask, 0).mean()

    report = rlguard.explain(step, model)
    assert (report.kind, report.module, report.operation) == ("forward", "1", "aten::exp")


def test_a_row_that_the_loss_skips_still_spoils_the_gradient():
    model, x = network(lambda x: (x + 100 * in_row(x)).exp()), torch.randn(4, 6, 5)
    report = rlguard.explain(lambda: rlguard.aggregate(model(x), on_nonfinite="skip").value, model)
    assert (report.kind, report.module, report.rows) == ("forward", "1", [2])
    assert "backward pass" in report.cause


@pytest.mark.parametrize(
    "refuse",
    [
        lambda y: Categorical(logits=y, validate_args=True).entropy(),
        lambda y: torch.distributions.Normal(y, 1, validate_args=True).entropy(),
        lambda y: torch.distributions.Normal(0, 1, validate_args=True).log_prob(y),
        lambda y: nn.functional.binary_cross_entropy(y.sigmoid(), torch.ones_like(y)),
    ],
)
def test_a_step_that_refuses_a_bad_value(refuse):
    model, x = network(), torch.randn(4, 5)
    x[1, 1] = math.nan
    report = rlguard.explain(lambda: refuse(model(x)).mean(), model)
    assert (report.kind, report.module, report.rows) == ("input", "0", [1])
    assert "The step then raised: " in report.cause


@pytest.mark.parametrize("call", [rlguard.explain, rlguard.headroom])
def test_another_error_is_passed_on(call):
    model, x = network(torch.log), torch.randn(4, 5)
    with pytest.raises(RuntimeError, match="invalid for input"):
        call(lambda: model(x).view(7), model)
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())


def test_padding_beside_a_real_fault():
    model, x, mask = network(), torch.randn(4, 5), torch.arange(3) < 2
    paddings, old = torch.zeros(5, 4, 3).where(mask, math.nan), torch.zeros(4, 3)
    paddings = [each.clone() for each in paddings]
    old[3, 0] = -200
    step = lambda: (model(x) + sum(paddings) - old).exp().where(mask, 0).sum()  # noqa: E731
    report = rlguard.explain(step, model)
    assert (report.operation, report.rows, report.cause[:8]) == ("aten::exp", [3], "overflow")
    old[3, 0] = -math.inf
    report = rlguard.explain(step, model)
    assert (report.kind, report.operation) == ("input", "aten::sub")


def test_an_overflow_to_minus_infinity_is_no_mask():
    model, x = nn.Linear(5, 3).half(), torch.ones(4, 5).half()
    model.weight.data.fill_(-50)
    x[2] = 400
    step = lambda: model(x).float().log_softmax(-1).sum()  # noqa: E731
    report = rlguard.explain(step, model)
    assert (report.module, report.operation, report.rows) == ("", "aten::addmm", [2])
    assert rlguard.headroom(step, model).layers[""].activations.room == 0


def test_rows_of_an_attention_that_is_time_major_inside():
    model, x = nn.MultiheadAttention(16, 2, batch_first=True).half(), torch.randn(4, 6, 16).half()
    model.in_proj_weight.data.abs_()
    x[2, 0] = 6e4
    assert rlguard.explain(lambda: model(x, x, x)[0].float().sum(), model).rows == [2]


def test_state_and_history_from_outside_the_model_are_left_alone():
    model, encoder, norm = network(), nn.Linear(2, 5), nn.BatchNorm1d(5)
    model.state, encoded = torch.zeros(3), encoder(torch.randn(4, 2)).tanh()

    def step():
        model.state = model.state.detach() + model(norm(encoded))
        return model.state.square().sum()

    assert rlguard.explain(step, model).kind == "clean"
    assert not model.state.any()
    assert not norm.running_mean.any()
    assert encoder.weight.grad is None
    encoded.sum().backward()


@pytest.mark.parametrize("run", [0, 1])
@pytest.mark.parametrize("value", [40.0, math.nan])
@pytest.mark.parametrize("where", ["operator", "memory", "gradient", "weight's gradient"])
def test_a_step_that_does_not_repeat(where, value, run):
    calls = count()

    def flip(x):
        x = x.clone()
        if next(calls) == run:
            (x.detach().numpy() if where == "memory" else x)[0, 1] = value
        return x

    def function(x):
        if where == "gradient":
            (x := x * 1).register_hook(flip)
        return x if "gradient" in where else flip(x)

    model = network(function)
    if where == "weight's gradient":
        model[2].weight.register_hook(flip)
    report = explained(model, torch.randn(4, 5))
    assert (report.kind, report.module) == ("unrepeatable", "2" if "weight" in where else "1")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_rounding_and_caches_are_repeatable(dtype):
    noise, cache = random.SystemRandom(), []

    def function(x):
        if not cache:
            cache.append(torch.arange(8).to(dtype).cos())
        ulps = torch.tensor([noise.choice([-1, 0, 1]) for _ in range(8)])
        return (x * (1 + torch.finfo(dtype).eps * ulps.double())).to(dtype) * cache[0]

    assert explained(network(function, dtype)).kind == "clean"


def test_it_leaves_all_as_it_found_it():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x):
            self.calls = self.calls + 1
            return x * self.calls * random.random() * np.random.rand()

    layers = [nn.Embedding(9, 5, max_norm=0.5), nn.BatchNorm1d(5), nn.Dropout(), Counter()]
    model, own = nn.Sequential(*layers), torch.Generator()
    tokens, outside = torch.arange(4), torch.ones((), requires_grad=True)
    guard = rlguard.guard(model, torch.optim.SGD(model.parameters()))
    model[1].weight.grad = gradient = torch.ones(5)

    def state():
        tensors = [*model.state_dict().values(), tokens, torch.get_rng_state(), own.get_state()]
        numbers = np.random.get_state()[1:3]
        return [x.tolist() for x in tensors], random.getstate(), str(numbers), guard.metrics()

    def step():
        return (model(tokens.add_(1)) * outside * torch.rand(5, generator=own)).square().sum()

    before = state()
    with torch.no_grad():
        assert rlguard.explain(step, model).kind == "clean"
        assert not torch.is_grad_enabled()
    assert rlguard.headroom(step, model).layers["1"].gradients.peak > 0
    assert state() == before
    assert [p.grad for p in (model[0].weight, model[1].bias, outside)] == [None] * 3
    assert model[1].weight.grad is gradient
    assert gradient.eq(1).all()


def test_a_guard_does_not_see_its_gradients():
    model = network()
    optimizer = torch.optim.SGD(model.parameters())
    guard = rlguard.guard(model, optimizer)
    model(torch.randn(4, 5)).sum().backward()
    assert explained(model, torch.full((4, 5), math.nan)).kind == "input"
    optimizer.step()
    assert guard.metrics()["rlguard/total_skipped_steps"] == 0


def test_under_autocast_and_torch_compile():
    model, x = network(), torch.full((4, 5), 300.0)
    model[0].weight.data.fill_(100)
    compiled = torch.compile(model, backend="aot_eager")

    def step():
        with torch.autocast("cpu", torch.float16):
            return compiled(x).float().sum()

    model[1].function = torch.relu
    report = rlguard.explain(step, compiled)
    assert (report.kind, report.module) == ("forward", "0")
    assert "float16 ends" in report.cause


@pytest.mark.parametrize("call", [rlguard.explain, rlguard.headroom])
@pytest.mark.parametrize(
    ("step", "error", "said"),
    [
        (torch.ones(()), TypeError, "a function"),
        (lambda: 1.0, TypeError, "gave float"),
        (lambda: torch.full((3,), math.nan), ValueError, "one element"),
    ],
)
def test_wrong_calls(call, step, error, said):
    with pytest.raises(error, match=said):
        call(step, network())
    assert explained(network()).kind == "clean"


def test_headroom(tmp_path):
    model = nn.Sequential(nn.Linear(4, 4, bias=False), Apply(lambda x: x * 2))
    model[0].weight.data = torch.diag(torch.tensor([16376, 1e-6, 1e-9, 0]))
    report = rlguard.headroom(lambda: model(torch.ones(2, 4)).sum() * 1e-9, model)
    first = report.layers["0"]
    assert first.activations == rlguard.Magnitudes(16376, 2 / 3, 1 / 3)
    assert (first.activations.room, report.layers["1"].activations.room) == (4, 2)
    assert (first.gradients.peak, first.gradients.flushed) == (pytest.approx(2e-9), 1)
    assert first.weight_gradients.peak == pytest.approx(4e-9)
    assert report.layers["1"].weight_gradients is None
    assert str(report).splitlines()[2].split()[:4] == ["0", "1.64e+04", "4x", "33.3%"]
    assert len(report.table(1).splitlines()) == 4
    pytest.importorskip("matplotlib")
    report.plot(tmp_path / "headroom.png")
    assert (tmp_path / "headroom.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("in_model", [True, False])
def test_a_guard_saves_its_first_fault(in_model, tmp_path, capsys):
    model = nn.Sequential(nn.Dropout(), nn.Linear(5, 3), Apply(torch.exp))
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    rlguard.guard(model, optimizer, save_to=tmp_path)
    copy.deepcopy(model)
    states = []
    with pytest.warns(rlguard.FaultWarning) as caught:  # noqa: PT031
        for step, part in np.ndindex(4, 2):
            is_bad = step > 1 and part == 0
            x = torch.randn(4, 5) * (
                1 + 1e6 * (is_bad and in_model) * (torch.arange(4) == 2)[:, None]
            )
            states.append((x, torch.get_rng_state()))
            (model(x).sum() * (math.nan if is_bad and not in_model else 1)).backward()
            if part == 1:
                before = torch.get_rng_state()
                optimizer.step()
                optimizer.zero_grad()
                assert torch.get_rng_state().equal(before)
    (file,) = tmp_path.iterdir()
    assert sum(str(file) in str(each.message) for each in caught) == 1
    (call,) = torch.load(file, weights_only=True)["calls"]
    assert call["args"][0].equal(states[4][0])
    assert call["random_state"]["cpu"].equal(states[4][1])
    assert main(["explain", str(tmp_path)]) == 0
    printed = capsys.readouterr().out
    assert "step 2 on rank 0" in printed
    assert ("forward: overflow" if in_model else "the loss sent back") in printed


@pytest.mark.parametrize("damaged", [False, True])
def test_a_folder_with_no_readable_step_is_refused(damaged, tmp_path, capsys):
    if damaged:
        (tmp_path / "rlguard-explain-step1-rank0.pt").write_bytes(b"PK")
    with pytest.raises(SystemExit):
        main(["explain", str(tmp_path)])
    assert "saved step" in capsys.readouterr().err


def test_an_input_is_described_as_its_user_knows_it():
    model, x, old = network(), torch.randn(8, 5), torch.zeros(3, 1)[:, 0]
    x[0, 0] = x[6, 1] = old[2] = math.nan
    report = rlguard.explain(lambda: model(x[torch.tensor([5, 6, 7])]).mean(), model)
    assert "passed on only 1 nan, first at [1, 1] of its result" in report.cause
    report = rlguard.explain(
        lambda: rlguard.aggregate(model(x[1:4])[:, 0] * old, on_nonfinite="propagate"), model
    )
    assert "of shape [3] held 1 nan before the step, first at [2]" in report.cause


def test_a_weight_of_a_network_that_was_not_passed_is_not_taken_for_data():
    model, critic = network(), nn.Linear(3, 1)
    critic.weight.data[0, 1] = math.nan
    report = rlguard.explain(lambda: critic(model(torch.ones(2, 5))).mean(), model)
    assert "may be a weight of another network" in report.cure


def test_a_step_that_reuses_a_spent_graph_is_told_to_run_it_again():
    model = network()
    outputs = model(torch.ones(2, 5))
    outputs.mean().backward()
    with pytest.raises(ValueError, match="step must run the forward pass itself"):
        rlguard.explain(outputs.mean, model)
