"""Each operation is an ordinary PyTorch operator."""

import dataclasses

import pytest
import torch
import torch._inductor.config
import torch.utils.checkpoint
from calls import (
    CALLS,
    Batch,
    each_call,
    each_differentiable_call,
    each_true_gradient,
    tensors_of,
    with_gradients,
)
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

import rlguard


class Recorder(TorchDispatchMode):
    """Notes the rlguard operators that are called, and their arguments."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "rlguard":
            copies = [a.detach().clone() if isinstance(a, torch.Tensor) else a for a in args]
            self.seen.append((op, copies, kwargs or {}))
        return op(*args, **(kwargs or {}))


def change_state(batch):
    batch.stats.update(batch.x, batch.mask)
    batch.stats.merge(batch.stats)
    rlguard.normc_(batch.y)


@each_true_gradient
def test_gradcheck(call, device):
    batch = Batch.draw(device, dtype=torch.float64).tracking(call.differentiable)

    def run(*inputs):
        changed = dataclasses.replace(batch, **dict(zip(call.differentiable, inputs, strict=True)))
        tensors = tensors_of(call.run(changed))
        return tuple(tensors[name] for name in differentiable)

    differentiable = [name for name, t in tensors_of(call.run(batch)).items() if t.requires_grad]
    assert differentiable
    inputs = [getattr(batch, name) for name in call.differentiable]
    assert torch.autograd.gradcheck(run, inputs)
    assert not call.twice or torch.autograd.gradgradcheck(run, inputs)


@each_call
def test_opcheck(call, device):
    batch = Batch.draw(device)
    with Recorder() as recorder:
        call.run(batch)
    ((op, args, kwargs),) = recorder.seen
    if call.differentiable and not op._schema.is_mutable:
        args[0].requires_grad_()
    assert set(torch.library.opcheck(op, tuple(args), kwargs).values()) == {"SUCCESS"}


def test_opcheck_of_operators_that_change_state(device):
    batch = Batch.draw(device)
    with Recorder() as recorder:
        change_state(batch)
    assert len(recorder.seen) == 3
    for op, args, kwargs in recorder.seen:
        assert set(torch.library.opcheck(op, tuple(args), kwargs).values()) == {"SUCCESS"}


def test_every_public_operator_is_in_the_table():
    batch = Batch.draw("cpu")
    with Recorder() as recorder:
        change_state(batch)
        for call in CALLS:
            call.run(batch)
        # These take lists; test_gradients.py puts them through the same machinery.
        rlguard.scan_tensors(batch.x)
        rlguard.clip_grad_norm_(batch.x, 1.0)
    names = torch._C._dispatch_get_all_op_names()
    public = {n.split(".")[0] for n in names if n.startswith("rlguard::") and n[9] != "_"}
    assert {op._schema.name for op, _, _ in recorder.seen} == public


@each_call
def test_compiles_to_one_graph_for_all_shapes(call, device):
    torch.compiler.reset()
    compiled = torch.compile(call.run, fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, shape in (("default", (4, 6)), ("fail_on_recompile", (7, 9))):
        batch = Batch.draw(device, shape).tracking(call.differentiable)
        with torch.compiler.set_stance(stance):
            actual = with_gradients(compiled(batch), call, batch)
        expected = with_gradients(call.run(batch), call, batch)
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)


# A graph cached on disk holds the result shapes of whichever build of the library made it.
@torch._inductor.config.patch(fx_graph_cache=False)
def test_a_whole_step_compiles_with_inductor(device):
    def step(logits, old, rewards, mask, stats):
        scaled = rlguard.apply_temperature_(logits * 1, 0.8)
        seen = stats.update(rewards)
        advantages = rlguard.group_normalize(rewards, 2)
        loss = rlguard.policy_loss(scaled.value.log_softmax(-1), old, advantages.value, mask)
        health = scaled.health + seen + loss.health
        return loss.value, health.bad, health.ok

    batch = Batch.draw(device).tracking(["x"])
    batch.rows[1] = torch.nan
    outcomes = []
    for run in (step, torch.compile(step, fullgraph=True, dynamic=True)):
        stats = rlguard.RunningStats(device=device)
        loss, bad, ok = run(batch.x, batch.y, batch.rows, batch.mask, stats)
        outcomes.append((loss, bad, ok, torch.autograd.grad(loss, batch.x), stats.state_dict()))
    torch.testing.assert_close(outcomes[1], outcomes[0])
    assert outcomes[1][1] == 1


def test_raise_keeps_its_type_under_compile(device):
    compiled = torch.compile(
        lambda x: rlguard.whiten(x * 2, on_nonfinite="raise").value + 1,
        backend="aot_eager",
        fullgraph=True,
    )
    assert compiled(torch.ones(3, device=device)).tolist() == [1, 1, 1]
    with pytest.raises(rlguard.NonFiniteError, match=r"x\[1\] is nan"):
        compiled(torch.tensor([1, torch.nan, 1], device=device))


@each_differentiable_call
def test_other_derivatives_are_refused_by_name(call):
    batch = Batch.draw("cpu").tracking(["x"])
    total = sum(t.sum() for t in tensors_of(call.run(batch)).values() if t.requires_grad)
    (gradient,) = torch.autograd.grad(total, batch.x, create_graph=True)
    if not call.twice:
        with pytest.raises(RuntimeError, match=r"rlguard::_\w+_backward"):
            gradient.sum().backward()
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(batch.y, batch.y.clone())
        with pytest.raises(NotImplementedError, match=r"rlguard::\S+ has no forward-mode"):
            call.run(dataclasses.replace(batch, x=dual))


def test_in_place_on_a_leaf_is_refused_before_it_is_written():
    logits = torch.ones(2, 3, requires_grad=True)
    with pytest.raises(RuntimeError, match="leaf"):
        rlguard.apply_temperature_(logits, 0.5)
    assert logits.eq(1).all()


def test_backward_notices_an_input_that_was_changed():
    batch = Batch.draw("cpu").tracking(["x"])
    loss = rlguard.policy_loss(batch.x, batch.y, batch.rows)
    rlguard.apply_temperature_(batch.y, 2.0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.value.backward()


@each_differentiable_call
def test_valid_may_be_edited_before_backward(call):
    batch = Batch.draw("cpu").tracking(call.differentiable)
    expected = with_gradients(call.run(batch), call, batch)
    result = call.run(batch)
    if expected.get("valid") is not None:
        result.valid.zero_()
    torch.testing.assert_close(
        with_gradients(result, call, batch)["gradient 0"], expected["gradient 0"]
    )


def test_works_under_activation_checkpointing():
    batch = Batch.draw("cpu").tracking(["x"])

    def loss(x):
        return rlguard.policy_loss(rlguard.whiten(x).value, batch.y, batch.rows, batch.mask).value

    recomputed = torch.utils.checkpoint.checkpoint(loss, batch.x, use_reentrant=False)
    expected = torch.autograd.grad(loss(batch.x), batch.x)
    torch.testing.assert_close(torch.autograd.grad(recomputed, batch.x), expected, rtol=0, atol=0)


def test_inplace_backward_spares_logits_that_checkpointing_shares():
    def loss(x):
        logits, tokens = x * 1, torch.zeros(len(x), dtype=torch.long)
        z_loss = logits.logsumexp(-1)
        return (z_loss + rlguard.token_log_probs(logits, tokens, inplace_backward=True).value).sum()

    x = torch.tensor([[1.0, 2.0, 3.0]], requires_grad=True)
    torch.utils.checkpoint.checkpoint(loss, x, use_reentrant=False).backward()
    torch.testing.assert_close(x.grad, torch.tensor([[1.0, 0.0, 0.0]]))


def test_sample_draws_afresh_from_the_global_generator_when_compiled(device):
    def twice(logits):
        return rlguard.sample(logits, top_p=0.9).value, rlguard.sample(logits, top_p=0.9).value

    logits = torch.randn(50, 100, device=device)
    outcomes = []
    for run in (twice, torch.compile(twice, fullgraph=True, backend="aot_eager")):
        torch.manual_seed(1)
        outcomes.append(run(logits))
    torch.testing.assert_close(*outcomes)
    assert not torch.equal(*outcomes[1])


def test_autocast_does_not_reach_the_output_layer(device):
    batch = Batch.draw(device).tracking(["x", "y", "rows"])
    (call,) = (call for call in CALLS if call.name == "linear_bias")
    with torch.autocast(device.type):
        actual = with_gradients(call.run(batch), call, batch)
    torch.testing.assert_close(actual, with_gradients(call.run(batch), call, batch), rtol=0, atol=0)
