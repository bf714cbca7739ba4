"""`rlguard.guard` in ordinary loops. Those of many ranks are in rank_scenarios.py."""

import contextlib
import copy
import gc
import io
import math
import pickle
import weakref
from functools import partial

import pytest
import torch
from parity import import_peer
from torch import nn, optim

import rlguard

pytestmark = pytest.mark.filterwarnings("error::rlguard.FaultWarning")


class AdamWithAnExtraStep(optim.Adam):
    def step(self, closure=None):
        return super().step(closure)


OPTIMIZERS = {
    "sgd": partial(optim.SGD, lr=0.01, momentum=0.9, weight_decay=0.1),
    "fused sgd": partial(optim.SGD, lr=0.01, momentum=0.9, fused=True),
    "adamw": optim.AdamW,
    "foreach adamw": partial(optim.AdamW, foreach=True),
    "fused adamw": partial(optim.AdamW, fused=True),
    "adafactor": optim.Adafactor,
    "subclass": AdamWithAnExtraStep,
}


class Loop:
    """Two micro-batches, torch's own clip, and a schedule."""

    def __init__(self, optimizer="adamw", device="cpu", guards=True, steps=50, **options):
        torch.manual_seed(0)
        self.device = torch.device(device)
        self.model = nn.Sequential(nn.Linear(24, 40), nn.Tanh(), nn.Linear(40, 8)).to(device)
        self.forward = self.model
        self.optimizer = OPTIMIZERS[optimizer](self.model.parameters())
        self.guard = rlguard.guard(self.model, self.optimizer, **options) if guards else None
        self.schedule = optim.lr_scheduler.ExponentialLR(self.optimizer, 0.999)
        for _ in range(steps):
            self.step()

    def loss(self, planted=None):
        x = torch.randn(16, 24, device=self.device)
        loss = (self.forward(x) - x[:, :8]).float().square().mean()
        return loss if planted is None else loss + planted * self.model[2].weight[3, 17]

    def backward(self, planted=None):
        self.optimizer.zero_grad()
        self.loss(planted).backward()
        self.loss().backward()

    def step(self, planted=None):
        self.backward(planted)
        nn.utils.clip_grad_norm_(self.model.parameters(), 0.1)
        self.optimizer.step()
        self.schedule.step()

    def state(self):
        return copy.deepcopy((self.model.state_dict(), self.optimizer.state_dict()["state"]))


def assert_same(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)


def skipped(culprit):
    return pytest.warns(rlguard.FaultWarning, match=rf"{culprit}.*; the step was skipped$")


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_healthy_run_keeps_its_bits_and_a_faulty_step_changes_none(optimizer, device):
    plain, loop = Loop(optimizer, device, guards=False), Loop(optimizer, device)
    assert_same(loop.state(), plain.state())
    for step, planted in enumerate((math.nan, -math.inf, 50, 1e30), 50):
        with skipped(rf"^rlguard: fault at step {step}: 2\.weight\.grad\[3, 17\] is") as reports:
            loop.step(planted)
        assert [report.filename for report in reports] == [__file__]
        assert_same(loop.state(), plain.state())
    assert loop.model[0].weight.grad is not None
    assert loop.guard.metrics() == {
        "rlguard/skipped_step": 1,
        "rlguard/skipped_steps_in_a_row": 4,
        "rlguard/total_steps": 54,
        "rlguard/total_skipped_steps": 4,
        "rlguard/total_overflows": 0,
        "rlguard/total_near_alarms": 0,
    }
    loop.step()
    assert loop.guard.metrics()["rlguard/skipped_step"] == 0
    assert not loop.model[0].weight.equal(plain.model[0].weight)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_first_step_that_is_skipped_leaves_no_state(optimizer):
    loop = Loop(optimizer, steps=0)
    with skipped("is nan"):
        loop.step(math.nan)
    assert not loop.optimizer.state


@pytest.mark.parametrize("clips", [False, True])
@pytest.mark.parametrize("planted", [math.inf, 50])
def test_a_gradient_that_goes_bad_after_backward_is_caught(planted, clips):
    loop = Loop()
    before = loop.state()
    loop.backward()
    loop.model[2].weight.grad[3, 17] = planted
    if clips:
        nn.utils.clip_grad_norm_(loop.model.parameters(), 0.1)
    with skipped(r"2\.weight\.grad\[3, 17\]"):
        loop.optimizer.step()
    assert_same(loop.state(), before)


@pytest.mark.parametrize("bonus", [1e-3, 1e-2, 1e-1])
@pytest.mark.parametrize("hidden", [False, True])
def test_rare_rewards_beside_an_entropy_bonus_cost_no_step(bonus, hidden):
    model = (
        nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 10))
        if hidden
        else nn.Linear(4, 10)
    )
    optimizer = torch.optim.Adam(model.parameters())
    guard = rlguard.guard(model, optimizer)
    for step in range(300):
        policy = torch.distributions.Categorical(logits=model(torch.randn(8, 4)))
        reward = step >= 100 and step % 20 == 0
        optimizer.zero_grad()
        (
            -policy.log_prob(policy.sample())[0] * reward / 8 - bonus * policy.entropy().mean()
        ).backward()
        optimizer.step()
    assert guard.metrics()["rlguard/total_skipped_steps"] == 0


def test_a_gradient_that_was_thrown_away_costs_no_step():
    loop = Loop()
    loop.loss(math.nan).backward()
    loop.step()
    torch.autograd.grad(loop.loss(math.nan), list(loop.model.parameters()))
    loop.optimizer.step()
    loop.loss(math.nan).backward()
    loop.optimizer.zero_grad()
    loop.model[0].weight.sum().mul(1e-3).backward()
    loop.optimizer.step()
    assert loop.guard.metrics()["rlguard/total_skipped_steps"] == 0


def test_a_skipped_step_leaves_no_nan_in_running_statistics():
    model = nn.Sequential(nn.LazyLinear(30), nn.BatchNorm1d(30), nn.Linear(30, 2))
    optimizer = optim.Adam(model.parameters())
    rlguard.guard(model, optimizer)

    def step(x):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    step(torch.randn(16, 8))
    before = model[1].running_mean.clone(), model[1].running_var.clone()
    with skipped("at step 1: .* is nan"):
        step(torch.full((16, 8), math.nan))
    assert_same((model[1].running_mean, model[1].running_var), before)


def test_it_sees_through_a_clip_after_a_move_and_after_a_resize():
    loop = Loop("sgd")
    loop.model.double().float()
    with skipped(r"at step 50: 2\.weight\.grad\[3, 17\] is (49\.9|50)"):
        loop.step(50)
    loop.optimizer.state.clear()
    loop.model[2].bias.data = torch.zeros(1)
    loop.step()
    with skipped(r"at step 52: 2\.weight\.grad\[3, 17\] is nan"):
        loop.step(math.nan)
    assert loop.guard.metrics()["rlguard/total_skipped_steps"] == 2


@pytest.mark.parametrize(("planted", "steps"), [(math.nan, 24), (1e4, 8)])
def test_a_lasting_fault_stops_the_run(planted, steps):
    loop = Loop()
    before = loop.state()
    for _ in range(steps - 1):
        with skipped(r"\[3, 17\]"):
            loop.step(planted)
    with pytest.raises(rlguard.FaultError, match=r"^rlguard: .*\[3, 17\].* at every step"):
        loop.step(planted)
    assert_same(loop.state(), before)


@pytest.mark.parametrize("steps", [0, 5])
def test_a_nonfinite_weight_stops_the_run(steps):
    loop = Loop(steps=steps)
    loop.model[2].bias.data[5] = math.nan
    with pytest.raises(rlguard.FaultError, match=r"^rlguard: 2\.bias\[5\] is nan"):
        loop.step()


def test_a_nonfinite_weight_that_spoils_no_gradient_is_found_too():
    table = nn.Embedding(10, 20)
    optimizer = optim.SGD(table.parameters())
    guard = rlguard.guard(table, optimizer)
    optimizer.step()
    table.weight.data[9, 1] = math.inf
    with pytest.raises(rlguard.FaultError, match=r"weight\[9, 1\] is inf"):
        guard.check_weights()
    for _ in range(99):
        optimizer.step()
    with pytest.raises(rlguard.FaultError, match=r"weight\[9, 1\] is inf"):
        optimizer.step()


@pytest.mark.parametrize("unscales", [False, True])
@pytest.mark.parametrize("optimizer", ["adamw", "fused adamw"])
def test_grad_scaler(optimizer, unscales, device):
    def run(guards):
        loop = Loop(optimizer, device, guards, steps=0)
        scaler = torch.amp.GradScaler(device.type, init_scale=2.0**24, growth_interval=3)

        def step(planted=None):
            loop.optimizer.zero_grad()
            with torch.autocast(device.type, torch.float16):
                loss = loop.loss(planted)
            scaler.scale(loss).backward()
            if unscales:
                scaler.unscale_(loop.optimizer)
                nn.utils.clip_grad_norm_(loop.model.parameters(), 0.1)
            scaler.step(loop.optimizer)
            scaler.update()

        for _ in range(70):
            step()
        return loop, scaler, step

    (plain, plain_scaler, _), (loop, scaler, step) = run(False), run(True)
    assert_same(loop.state(), plain.state())
    assert scaler.get_scale() == plain_scaler.get_scale()
    assert loop.guard.metrics()["rlguard/total_overflows"] > 5

    scaler.update(64.0)
    with skipped(r"\[3, 17\] is (49\.9|50)"):
        step(50)
    with pytest.warns(rlguard.FaultWarning), pytest.raises(rlguard.FaultError, match="is nan"):
        [step(math.nan) for _ in range(24)]
    assert_same(loop.state(), plain.state())


@pytest.mark.parametrize("by_name", [False, True])
def test_a_step_with_a_closure(by_name):
    loop = Loop()
    before = loop.state()

    def closure():
        loop.backward(math.nan)
        return 7

    with skipped("is nan"):
        loss = loop.optimizer.step(closure=closure) if by_name else loop.optimizer.step(closure)
    assert loss == 7
    assert_same(loop.state(), before)


def test_a_compiled_model_and_a_compiled_step():
    loop = Loop(steps=0, guards=False)
    loop.forward = torch.compile(loop.model, backend="aot_eager", fullgraph=True)
    rlguard.guard(loop.forward, loop.optimizer)
    step = torch.compile(lambda: loop.optimizer.step(), backend="eager")
    for _ in range(2):
        loop.backward()
        step()
    before = loop.state()
    loop.backward(math.nan)
    with skipped(r": 2\.weight\.grad\[3, 17\] is nan"):
        step()
    assert_same(loop.state(), before)


@pytest.mark.filterwarnings("error")
def test_the_model_can_be_copied_and_saved_and_its_copies_are_not_guarded():
    loop, file = Loop(steps=2), io.BytesIO()
    torch.save((loop.model, loop.optimizer), file)
    assert b"rlguard" not in file.getvalue()
    for twin in (copy.deepcopy(loop.model), pickle.loads(pickle.dumps(loop.model))):
        twin(torch.full((1, 24), math.nan)).sum().backward()
    loop.optimizer.step()
    loop.model.guard = loop.guard
    saved = pickle.loads(pickle.dumps(copy.deepcopy(loop.model)))
    assert_same(saved.guard.state_dict(), loop.guard.state_dict())


def test_it_lasts_as_long_as_its_optimizer_or_until_it_is_removed():
    loop = Loop(steps=1)
    with pytest.raises(ValueError, match="must have no guard yet"):
        rlguard.guard(loop.model, loop.optimizer)
    loop.guard.remove()
    guard = weakref.ref(rlguard.guard(loop.model, loop.optimizer))
    gc.collect()
    with skipped("is nan"):
        loop.step(math.nan)
    guard().remove()
    loop.step(math.nan)
    assert loop.model[0].weight.isnan().all()

    weight = weakref.ref(Loop(steps=1).model[0].weight)
    gc.collect()
    assert weight() is None


def test_it_resumes_bit_for_bit_and_refuses_a_damaged_state():
    loop, resumed = Loop(), Loop(steps=0)
    state = loop.guard.state_dict()
    for key in ("guard_counts", "memory"):
        with pytest.raises(ValueError, match="checksum"):
            resumed.guard.load_state_dict(state | {key: state[key] + 1})
        assert resumed.guard.metrics()["rlguard/total_steps"] == 0
    resumed.guard.load_state_dict(state)
    assert_same(resumed.guard.state_dict(), state)
    with skipped("at step 50"):
        resumed.step(50)


def test_it_follows_parameters_that_are_added_unfrozen_or_converted():
    loop = Loop(steps=0, guards=False)
    loop.model[2].requires_grad_(False)
    rlguard.guard(loop.model, loop.optimizer)
    loop.step()
    loop.model[2].requires_grad_(True)
    extra = torch.zeros(3, dtype=torch.complex64, requires_grad=True)
    loop.optimizer.add_param_group({"params": [extra]})
    loop.schedule = optim.lr_scheduler.ExponentialLR(loop.optimizer, 1)
    loop.step()
    with skipped(r"2\.weight\.grad\[3, 17\]"):
        loop.step(math.nan)
    loop.backward()
    (extra.real[1] * math.nan).backward()
    with skipped(r"parameters\[4\]\.grad\[1, 0\]"):
        loop.optimizer.step()


@pytest.mark.parametrize(
    ("mode", "reaction", "steps"),
    [
        ("off", contextlib.nullcontext, True),
        ("log", partial(pytest.warns, rlguard.FaultWarning, match="test$"), True),
        ("skip", partial(skipped, r"is (49\.9|50)"), False),
        ("raise", partial(pytest.raises, rlguard.FaultError, match=r"is (49\.9|50)"), False),
    ],
)
def test_the_sentinels_variable_changes_what_a_fault_does(mode, reaction, steps, monkeypatch):
    monkeypatch.setenv("RLGUARD_SENTINEL", mode)
    loop = Loop()
    before = loop.model[0].weight.clone()
    with reaction():
        loop.step(50)
    assert loop.model[0].weight.equal(before) != steps


def test_sparse_gradients():
    table = nn.Embedding(10, 20, sparse=True)
    optimizer = optim.SparseAdam(table.parameters())
    rlguard.guard(table, optimizer)
    (table(torch.tensor([1, 1, 4])).sum() * math.nan).backward()
    with skipped(r"weight\.grad\.values\[0, 0\] is nan"):
        optimizer.step()
    assert table.weight.isfinite().all()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"model": [torch.ones(1)]}, TypeError, "or several in an nn.ModuleList, but got list"),
        ({"optimizer": None}, TypeError, "optimizer must be a torch.optim.Optimizer"),
        ({"patience": 0}, ValueError, "patience must be at least 1"),
        ({"group": "all"}, TypeError, "group must be a ProcessGroup"),
    ],
)
def test_a_wrong_call_is_refused_and_leaves_no_hook(arguments, error, message):
    loop = Loop(steps=0, guards=False)
    with pytest.raises(error, match=message):
        rlguard.guard(**({"model": loop.model, "optimizer": loop.optimizer} | arguments))
    loop.step(math.nan)


def train_stable_baselines(name, guards, fault_at=None):
    library = import_peer("stable_baselines3")
    if name == "PPO":
        agent = library.PPO("MlpPolicy", "CartPole-v1", n_steps=256, seed=0, device="cpu")
        networks, steps = [agent.policy], 512
    else:
        small = {"net_arch": [32, 32]}
        agent = library.SAC("MlpPolicy", "Pendulum-v1", policy_kwargs=small, seed=0, device="cpu")
        networks, steps = [agent.actor, agent.critic], 180
    for network in networks if guards else ():
        rlguard.guard(network, network.optimizer)
    passes = iter(range(10**6))
    next(networks[0].parameters()).register_hook(
        lambda g: g * math.nan if next(passes) == fault_at else g
    )
    agent.learn(steps).save(io.BytesIO())
    return agent.policy.state_dict()


@pytest.mark.parametrize("name", ["PPO", "SAC"])
def test_stable_baselines_unchanged(name):
    assert_same(train_stable_baselines(name, True), train_stable_baselines(name, False))
    assert any(w.isnan().any() for w in train_stable_baselines(name, False, 79).values())
    with skipped(r"at step 79: \S+\.0\.weight\.grad\[0, 0\] is nan"):
        weights = train_stable_baselines(name, True, fault_at=79)
    assert all(weight.isfinite().all() for weight in weights.values())
