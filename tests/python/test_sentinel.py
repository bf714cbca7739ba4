"""The Sentinel's rules, modes and hooks."""

import copy
import io
import math

import pytest
import torch
from torch import nn

import rlguard

RULES = ["shape", "npu_peak", "npu_norm"]


class Run:
    """Parameters whose gradients are drawn at random."""

    def __init__(self, device="cpu", dtype=torch.float32, steps=120, **options):
        self.model = nn.Linear(40, 30, device=device, dtype=dtype)
        self.sentinel = rlguard.Sentinel(self.model.named_parameters(), **options)
        assert all(self.step().ok for _ in range(steps))

    def draw(self, scale=1.0):
        for parameter in self.model.parameters():
            parameter.grad = torch.randn_like(parameter) * scale

    def step(self, scale=1.0, spike=None, loss_scale=None):
        self.draw(scale)
        if spike is not None:
            self.model.weight.grad[3, 17] = spike
        return self.sentinel.check(loss_scale)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_an_element_at_four_times_the_peak_is_named(dtype, device):
    run = Run(device, dtype)
    run.draw()
    peak = run.model.weight.grad.abs().max().item()
    run.model.weight.grad[3, 17] = -4 * peak
    verdict = run.sentinel.check()
    cause = verdict.cause
    assert not verdict.ok
    assert (cause.level, cause.tensor, cause.index) == ("fault", "weight.grad", 137)
    assert (cause.value, cause.step, cause.rank) == (-4 * peak, 120, 0)
    assert peak < cause.high == -cause.low < 4 * peak
    assert str(verdict).startswith("Sentinel: fault at step 120: weight.grad[3, 17] is -")
    assert run.step().cause is None


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_nonfinite_value_is_a_fault_from_the_first_step(rule, value, device):
    verdict = Run(device, steps=0, rule=rule).step(spike=value)
    assert str(verdict) == f"Sentinel: fault at step 0: weight.grad[3, 17] is {value}"
    assert verdict.health.bad == 1


def test_each_test_of_the_default_rule_has_its_own_prey():
    run = Run()
    assert run.step(scale=1e-6, spike=1e-4).cause.test == "gap"
    run.draw()
    run.model.weight.grad[0, :2] = 30
    assert run.sentinel.check().cause.test == "crest"
    assert run.step(scale=1e3).cause.test == "peak"


def test_the_range_under_a_huge_value_is_that_of_the_other_elements():
    run = Run()
    assert all(4 < run.step(spike=spike).cause.high < 25 for spike in (1e2, 1e4, 1e6, 1e30))


def test_a_warning_lets_the_step_pass(caplog):
    run = Run(levels=(0.5, 1))
    run.model.weight.grad[3, 17] = 3 * run.model.weight.grad.abs().max()
    verdict = run.sentinel.check()
    assert (bool(verdict.ok), bool(verdict.warning), float(verdict.found_inf)) == (True, True, 0)
    assert "warning at step 120" in caplog.messages[-1]


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("spike", [1e30, math.nan])
def test_faults_never_enter_the_history(rule, spike):
    run = Run(rule=rule)
    before = run.sentinel.state_dict()
    assert not any(run.step(spike=spike).ok for _ in range(5))
    assert run.sentinel.state_dict()["memory"].equal(before["memory"])
    assert run.step().ok


@pytest.mark.parametrize("rule", RULES)
def test_quiet_gradients_raise_no_alarm(rule):
    run = Run(rule=rule, mode="raise", window=64)
    for _ in range(200):
        assert run.step(scale=0).cause is None
    run.model.zero_grad()
    assert run.sentinel.check().cause is None
    assert run.step().cause is None


def test_tiny_gradients_between_real_ones_raise_no_alarm():
    run = Run(mode="raise")
    assert all(run.step(1e-8 if step % 300 else 1).ok for step in range(1, 601))


@pytest.mark.parametrize("sparse", [False, True])
def test_embedding_gradients_raise_no_alarm(sparse):
    table = nn.Embedding(5000, 32, sparse=sparse)
    sentinel = rlguard.Sentinel(table, mode="raise")
    for count in [2000] * 60 + [1, 2000, 3, 1, 500]:
        table.zero_grad()
        table(torch.randint(5000, (count,))).backward(torch.randn(count, 32))
        assert sentinel.check().cause is None


@pytest.mark.parametrize("rule", RULES)
def test_loss_scale_changes_raise_no_alarm(rule, device):
    run = Run(device, rule=rule, mode="raise")
    for scale in (2.0**24, torch.tensor(2.0**-8, device=device), 2.0**30):
        assert run.step(scale, loss_scale=scale).cause is None
    with pytest.raises(rlguard.FaultError, match=r"1e\+09|norm"):
        run.step(1024, spike=1024e9, loss_scale=1024)


def test_an_overflow_of_a_scaled_loss_is_excused_until_it_lasts():
    run = Run(steps=0, mode="raise")
    for _ in range(16):
        verdict = run.step(spike=math.inf, loss_scale=8.0)
        assert (bool(verdict.ok), verdict.cause.level) == (False, "overflow")
    with pytest.raises(rlguard.FaultError):
        run.step(spike=math.inf, loss_scale=8.0)


@pytest.mark.parametrize("rule", ["shape", "npu_peak"])
def test_a_lasting_change_of_scale_becomes_the_baseline(rule):
    run = Run(rule=rule, patience=4)
    verdicts = [run.step(0 if step == 1 else 1e5) for step in range(60)]
    assert [step for step, verdict in enumerate(verdicts) if not verdict.ok] == [0, 2, 3, 4]
    assert str(verdicts[4]).endswith("it is the new baseline")
    assert not run.step(1e5, spike=1e10).ok


def test_real_gradients_that_recur_among_tiny_ones_become_the_baseline():
    run = Run(steps=0)
    assert all(run.step().ok for _ in range(40))
    verdicts = [run.step(scale=1 if step % 5 else 100) for step in range(100)]
    assert [step for step, v in enumerate(verdicts) if not v.ok] == list(range(0, 40, 5))
    assert verdicts[35].cause.new_baseline
    assert not run.step(100, spike=5000).ok


def test_a_rise_to_an_ordinary_size_passes_only_if_it_is_shared():
    run = Run(steps=0)
    assert all(run.step(1e-2).ok for _ in range(40))
    run.draw(1e-2)
    run.model.weight.grad *= 100
    assert not run.sentinel.check().ok
    assert all(run.step(1e-2 if step % 5 else 1).ok for step in range(100))
    assert not run.step(spike=50).ok


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(("tiny", "real"), [(1e-9, 1e-2), (1e-9, 30), (1e-5, 1)])
def test_the_first_real_gradients_after_negligible_ones_are_kept(tiny, real, rule):
    run = Run(steps=0, mode="skip", rule=rule)
    assert all(run.step(tiny).ok for _ in range(100))
    assert not run.step(tiny, spike=1e8 * tiny).ok
    assert run.step(1e-5).ok
    assert all(run.step(real).ok for _ in range(120))
    assert not run.step(real, spike=1e9 * real).ok


@pytest.mark.parametrize(("bonus", "most_lost"), [(1e-6, 0), (1, 8)])
def test_sparse_rewards_that_change_the_gradients_shape_do_not_stop_a_run(bonus, most_lost):
    model = nn.Linear(16, 1000)
    sentinel, lost = rlguard.Sentinel(model), 0
    for step in range(160):
        model.zero_grad()
        scored = rlguard.token_log_probs(model(torch.randn(32, 16)), torch.randint(1000, (32,)))
        (-scored.value[0] * (step >= 100) / 32 - bonus * scored.entropy.mean()).backward()
        lost += not sentinel.check().ok
    assert lost <= most_lost


@pytest.mark.parametrize(
    ("clean", "elements", "value"),
    [(120, 1, 40), (120, 2, 1e4), (120, 2, 1e9), (120, 200, 1e9), (10, 1, 1e9), (10, 8, 1e30)],
)
def test_garbage_of_any_width_stops_the_run_even_between_quiet_steps(clean, elements, value):
    run = Run(steps=clean)

    def step():
        assert run.step(scale=0).ok
        run.draw()
        run.model.weight.grad.view(-1)[:elements] = value
        return run.sentinel.check()

    assert not any(step().ok for _ in range(7))
    with pytest.raises(rlguard.FaultError):
        step()


@pytest.mark.parametrize("where", ["one tensor", "a random tensor", "every tensor"])
@pytest.mark.parametrize(
    ("elements", "value"), [(2, 30), (3, 50), (4, 500), (8, 100), (16, 900), (32, 200)]
)
def test_modest_garbage_in_several_elements_stops_the_run(elements, value, where):
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(3)))
    sentinel = rlguard.Sentinel(model)

    def step(*victims):
        for parameter in model.parameters():
            parameter.grad = torch.randn_like(parameter)
        for victim in victims:
            places = torch.randperm(victim.numel())[:elements]
            victim.grad.view(-1)[places] = value * (1 + torch.rand(elements) / 10)
        return sentinel.check()

    def faulty_step():
        if where == "every tensor":
            return step(*model.parameters())
        return step(model[0 if where == "one tensor" else int(torch.randint(3, ()))].weight)

    assert all(step().ok for _ in range(120))
    assert not any(faulty_step().ok for _ in range(7))
    with pytest.raises(rlguard.FaultError):
        faulty_step()


@pytest.mark.parametrize("tensors", [slice(None), slice(0, 1), slice(1, 2), slice(4, 6)])
def test_a_change_of_scale_in_some_tensors_is_accepted(tensors):
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(3)))
    sentinel, lost = rlguard.Sentinel(model), 0
    for step in range(200):
        for parameter in model.parameters():
            parameter.grad = torch.randn_like(parameter)
        for parameter in list(model.parameters())[tensors] if step >= 120 else []:
            parameter.grad *= 100
        lost += not sentinel.check().ok
    assert lost == 8


@pytest.mark.parametrize(("record", "peak", "passes"), [(4, 1, True), (1, 1, False), (4, 9, False)])
def test_a_small_tensor_with_a_record_of_outliers_may_have_more_of_the_usual_size(
    record, peak, passes
):
    head = torch.zeros(64, requires_grad=True)
    sentinel = rlguard.Sentinel([head])
    head.grad = torch.cat([torch.tensor([1.0]), torch.full((63,), 1 / record)])
    assert all(sentinel.check().ok for _ in range(100))
    head.grad = peak * torch.cat([torch.tensor([1.0]), torch.full((63,), 1 / 16)])
    assert sentinel.check().ok == passes


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("mode", ["log", "skip"])
@pytest.mark.parametrize(("spike", "steps"), [(1e9, 8), (math.nan, 24)])
def test_hardware_that_fails_at_every_step_stops_the_run(spike, steps, mode, rule, device):
    run = Run(device, mode=mode, rule=rule)

    def step():
        verdict = run.step(spike=spike)
        run.sentinel.flush()
        return verdict

    assert not any(step().ok for _ in range(steps - 1))
    for _ in range(40):  # A loop that catches the error must not get the garbage either.
        with pytest.raises(rlguard.FaultError, match=r"weight.grad"):
            step()
    assert run.step().ok


def test_flips_that_recur_never_become_the_baseline():
    run = Run()
    assert all(run.step().ok and not run.step(spike=1e3).ok for _ in range(20))


@pytest.mark.parametrize(
    ("dead", "outlier", "passes"), [(20, 0.1, True), (0, 0.1, False), (20, 0.2, False)]
)
def test_a_small_outlier_among_dead_units_is_no_fault(dead, outlier, passes):
    bias = torch.zeros(64, requires_grad=True)
    sentinel = rlguard.Sentinel([bias])
    shape = torch.linspace(0.5, 1, 64) * (torch.arange(64) >= dead)
    bias.grad = shape.clone()
    assert all(sentinel.check().ok for _ in range(100))
    bias.grad = 0.02 * shape
    bias.grad[40] = outlier
    assert sentinel.check().ok == passes


@pytest.mark.parametrize(
    ("size", "gap", "learned"), [(0.01, 5, True), (0.01, 10, False), (1, 5, False)]
)
def test_a_small_and_modest_outlier_is_learned_from_its_first_alarm(size, gap, learned):
    bias = torch.zeros(64, requires_grad=True)
    sentinel = rlguard.Sentinel([bias])
    bias.grad = torch.cat([torch.tensor([1.0]), torch.full((63,), 0.5)])
    assert all(sentinel.check().ok for _ in range(100))
    bias.grad = size * torch.cat([torch.tensor([float(gap)]), torch.ones(63)])
    assert not sentinel.check().ok
    assert sentinel.check().ok == learned


def test_a_huge_flip_in_the_warm_up_blinds_no_test():
    run = Run(steps=5)
    assert not run.step(spike=1e30).ok
    run.step(spike=1e9)
    assert all(run.step().ok for _ in range(100))
    assert not run.step(spike=50).ok


def test_an_observed_gradient_is_still_checked_for_nonfinite_values():
    run = Run(mode="skip")
    run.sentinel.observe({"bias": run.model.bias.grad})
    run.model.bias.grad[4] = math.inf
    verdict = run.sentinel.check()
    assert str(verdict).endswith("bias.grad[4] is inf")
    assert verdict.health.bad == 1
    assert not run.model.bias.grad.any()


def test_it_follows_a_module_whose_parameters_are_replaced(caplog):
    model = nn.Linear(4, 3)
    follows, stale = rlguard.Sentinel(model), rlguard.Sentinel(model.named_parameters())
    model.bias = nn.Parameter(torch.zeros(3))
    model.bias.grad = torch.full((3,), math.nan)
    assert not follows.check().ok
    stale.check()
    assert "no parameter has a gradient" in caplog.text
    model.bias = None
    with pytest.raises(ValueError, match="must keep its 2 parameters, but now has 1"):
        follows.check()
    with pytest.raises(TypeError, match="use its state_dict"):
        copy.deepcopy(follows)


def test_a_first_step_that_is_skipped_leaves_no_momentum():
    run = Run(steps=0)
    optimizer = torch.optim.SGD(run.model.parameters(), momentum=0.9, fused=True)
    run.step(spike=math.nan).step(optimizer)
    assert not optimizer.state


def test_the_window_forgets_a_scale_that_has_gone():
    run = Run(window=64)
    assert run.step(7).ok
    assert all(run.step(1e-2).ok for _ in range(64))
    assert run.step(7).cause.test == "peak"


def test_npu_peak_follows_its_published_rule():
    run = Run(rule="npu_peak", steps=0)
    average = None
    for _ in range(50):
        run.step()
        square = run.model.weight.grad.abs().max().item() ** 2
        average = square if average is None else 0.99 * average + 0.01 * square
    limit = math.sqrt(1e6 * average / (1 - 0.99**50))
    assert run.step(spike=1.01 * limit).cause.high == pytest.approx(limit)
    assert run.step(spike=0.11 * limit).cause.level == "warning"


def test_npu_norm_follows_its_published_rule():
    assert Run(rule="npu_norm", steps=0).step(spike=2e4).cause.level == "warning"
    assert Run(rule="npu_norm", steps=0).step(spike=2e6).cause.level == "fault"
    run = Run(rule="npu_norm", steps=0)
    norms = []
    for step in range(100):
        assert run.step(1e-3, spike=0.5 if step == 5 else None).cause is None
        norms.append(run.model.weight.grad.norm().item())
    cause = run.step(1e-3, spike=9e4).cause
    assert (cause.level, cause.test) == ("fault", "jump")
    assert cause.high == pytest.approx(norms[-1] + 1e5 * (max(norms) - min(norms)), rel=1e-5)


@pytest.mark.parametrize(
    ("mode", "ok", "zeroed", "reports"),
    [("off", True, False, 0), ("log", False, False, 1), ("skip", False, True, 1)],
)
def test_modes_that_go_on(mode, ok, zeroed, reports, caplog, device):
    run = Run(device, steps=2, mode=mode)
    assert run.model.bias.grad.any()
    assert run.step(spike=math.nan).ok == ok
    run.sentinel.flush()
    assert all(p.grad.eq(0).all() == zeroed for p in run.model.parameters())
    assert len(caplog.messages) == reports


@pytest.mark.parametrize(("mode", "reports"), [("raise", 0), ("debug", 40)])
def test_modes_that_raise(mode, reports, caplog, device):
    run = Run(device, steps=40, mode=mode)
    with pytest.raises(rlguard.FaultError, match="fault at step 40"):
        run.step(spike=1e9)
    assert len(caplog.messages) == reports
    assert all("within the range" in message for message in caplog.messages)


def test_the_environment_sets_a_mode_that_the_code_does_not(monkeypatch):
    monkeypatch.delenv("RLGUARD_SENTINEL", raising=False)
    assert Run(steps=0).sentinel.mode == "log"
    monkeypatch.setenv("RLGUARD_SENTINEL", "skip")
    assert Run(steps=0).sentinel.mode == "skip"
    assert Run(steps=0, mode="log").sentinel.mode == "log"
    monkeypatch.setenv("RLGUARD_SENTINEL", "2")
    with pytest.raises(ValueError, match=r"RLGUARD_SENTINEL must be one of .*, but got '2'"):
        Run()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"mode": "loud"}, ValueError, "mode must be one of"),
        ({"mode": 1}, TypeError, "mode must be a string"),
        ({"rule": "z"}, ValueError, "rule must be one of"),
        ({"levels": (2, 1)}, ValueError, "0 < warning <= fault"),
        ({"levels": 2}, TypeError, "pair"),
        ({"window": 3}, ValueError, "window must be at least 16"),
        ({"warmup": 0}, ValueError, "warmup must be at least 1"),
        ({"patience": 1.5}, TypeError, "patience must be an integer"),
        ({"group": "all"}, TypeError, "group must be a ProcessGroup"),
    ],
)
def test_wrong_options_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        Run(**options)


@pytest.mark.parametrize("scale", [0, torch.tensor(0.0), torch.tensor(math.nan)])
def test_a_bad_loss_scale_is_refused(scale):
    with pytest.raises(ValueError, match="loss_scale must be finite and greater than 0"):
        Run(steps=0).step(loss_scale=scale)


def test_gradients_of_the_wrong_size_are_refused():
    with pytest.raises(ValueError, match=r"gradients\[1\] must have the 30 elements of bias"):
        Run(steps=0).sentinel.check(gradients=[torch.ones(30, 40), torch.ones(31)])


def test_a_check_reads_no_value():
    """On the meta device, reading one is an error."""
    run = Run("meta", steps=0, mode="skip")
    assert run.step(loss_scale=torch.ones((), device="meta")).ok.is_meta


def test_it_works_in_and_out_of_inference_mode():
    with torch.inference_mode():
        run = Run(steps=3)
    assert run.step().ok


@pytest.mark.parametrize("fused", [False, True])
def test_a_verdict_drives_an_optimizer(fused, device):
    run = Run(device)
    optimizer = torch.optim.AdamW(run.model.parameters(), fused=fused)
    run.step().step(optimizer)
    before = copy.deepcopy((run.model.state_dict(), optimizer.state_dict()["state"]))
    run.step(spike=1e6).step(optimizer)
    torch.testing.assert_close(
        (run.model.state_dict(), optimizer.state_dict()["state"]), before, rtol=0, atol=0
    )
    run.step().step(optimizer)
    assert not run.model.weight.equal(before[0]["weight"])


def test_it_works_beside_grad_scaler(caplog, device):
    model = nn.Linear(40, 30, device=device)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    scaler = torch.amp.GradScaler(device.type, init_scale=2.0**22, growth_interval=5)
    sentinel = rlguard.Sentinel(model, mode="skip")
    levels = []
    for step in range(60):
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.float16):
            loss = model(torch.randn(8, 40, device=device)).float().square().mean()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        if step == 59:
            model.weight.grad.nan_to_num_(0, 0, 0)[0, 0] = 1e3
        before = model.weight.detach().clone()
        verdict = sentinel.check(loss_scale=1)
        verdict.step(optimizer)
        scaler.update()
        levels.append(verdict.cause and verdict.cause.level)
        assert model.weight.equal(before) != bool(verdict.ok)
    sentinel.flush()
    assert set(levels[:-1]) == {None, "overflow"}
    assert levels[-1] == "fault"
    assert len(caplog.messages) == 1


class Faulty(nn.Module):
    """Passes values on, and may corrupt their gradient."""

    planted = None

    def forward(self, x):
        y = x.clone()
        if self.planted is not None:
            y.register_hook(
                lambda g: g.put(torch.tensor(5, device=g.device), g.new_tensor(self.planted))
            )
        return y.clone()


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.relu = nn.Linear(32, 32), nn.ReLU(inplace=True)
        self.left, self.right, self.last = Faulty(), Faulty(), nn.Linear(32, 32)

    def forward(self, x):
        shared = self.relu(self.first(x)) + self.first(x)
        return self.last(self.left(shared) + self.right(x=shared)).square().mean()


@pytest.mark.parametrize("planted", [math.nan, 1e6])
@pytest.mark.parametrize("layer", ["left", "right"])
def test_a_watch_names_the_layer_where_backward_went_bad(layer, planted, device):
    model = Branches().to(device)
    sentinel = rlguard.Sentinel(model)

    def step():
        model.zero_grad()
        model(torch.randn(16, 32, device=device)).backward()
        return sentinel.check()

    with sentinel.watch(model):
        assert all(step().ok for _ in range(40))
        getattr(model, layer).planted = planted
        cause = step().cause
    assert (cause.level, cause.tensor, cause.index) == ("fault", f"{layer}.grad_input", 5)
    assert step().cause.tensor.startswith("first.")


def test_a_watch_changes_no_gradient():
    model, x = Branches(), torch.randn(16, 32)
    expected = torch.autograd.grad(model(x), model.parameters())
    rlguard.Sentinel(model).watch(model)
    torch.testing.assert_close(torch.autograd.grad(model(x), model.parameters()), expected)


def test_a_watched_model_can_be_copied_and_saved_and_its_copies_are_not_watched():
    model, file = Branches(), io.BytesIO()
    sentinel = rlguard.Sentinel(model)
    sentinel.watch(model)
    torch.save(model, file)
    file.seek(0)
    for twin in (copy.deepcopy(model), torch.load(file, weights_only=False)):
        twin.left.planted = math.nan
        twin(torch.randn(16, 32)).backward()
    model(torch.randn(16, 32)).backward()
    assert sentinel.check().ok


def test_a_fault_is_still_named_after_many_unchecked_passes():
    model = Branches()
    sentinel = rlguard.Sentinel(model)
    sentinel.watch(model)
    for turn in range(600):
        model.left.planted = math.nan if turn == 3 else None
        model(torch.randn(2, 32)).backward()
    assert sentinel.check().cause.tensor == "left.grad_input"
