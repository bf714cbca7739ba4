"""A Sentinel and a Monitor resume bit for bit, and refuse a state that is not theirs."""

import io
import resource
from pathlib import Path

import pytest
import torch

import rlguard


class SentinelRun:
    sample = "sentinel_v1.pt"

    def __init__(self, size=20, name="weight", **options):
        self.weight = torch.zeros(size, requires_grad=True)
        self.object = rlguard.Sentinel({name: self.weight}, **options)

    def step(self, number):
        """Exact in any arithmetic, so that a saved sample stays comparable."""
        self.weight.grad = (torch.arange(20.0) * 7 + number) % 23 - 11
        self.weight.grad[3] *= 2.0**20 if number >= 38 else 1
        self.object.observe({"hidden": self.weight.grad})
        try:
            return str(self.object.check())
        except rlguard.FaultError as error:
            return str(error)


class MonitorRun:
    sample = "monitor_v1.pt"

    def __init__(self):
        self.object = rlguard.Monitor(max_bad_steps=5)

    def step(self, number):
        """It leaves a step open."""
        try:
            outcome = self.object.step()
        except rlguard.FaultError as error:
            outcome = str(error)
        x = torch.arange(9.0).where(torch.arange(9) != 4, torch.nan if number >= 37 else 0)
        self.object.record("loss", rlguard.masked_mean(x).health)
        return outcome


def after(steps, run):
    for number in range(steps):
        run.step(number)
    return run


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


each_class = pytest.mark.parametrize("make", [SentinelRun, MonitorRun])


@each_class
def test_it_resumes_bit_for_bit(make):
    original, resumed, file = after(40, make()), make(), io.BytesIO()
    torch.save(original.object.state_dict(), file)
    resumed.object.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    for number in range(40, 60):
        assert resumed.step(number) == original.step(number)
    assert_same(resumed.object.state_dict(), original.object.state_dict())


@each_class
def test_the_saved_sample_of_version_1_resumes(make):
    original, resumed = after(40, make()), make()
    saved = torch.load(Path(__file__).with_name(make.sample))
    resumed.object.load_state_dict(saved)
    assert_same(resumed.object.state_dict(), saved)
    for number in range(40, 50):
        outcome, expected = (str(run.step(number)) for run in (resumed, original))
        # The sample's Sentinel counted its last two faults towards a new baseline, not a stop.
        assert outcome.partition("; such faults")[0] == expected.partition("; such faults")[0]
    assert "cannot go on" in outcome or "steps in a row with a fault" in outcome


def damaged_copies(state):
    for key, tensor in state.items():
        flipped = tensor.clone()
        flipped.view(-1).view(torch.uint8)[-1] ^= 1
        for replacement in (flipped, tensor.float(), tensor.flatten()[:-1], "text"):
            yield {**state, key: replacement}
        yield {k: v for k, v in state.items() if k != key}


@each_class
def test_a_damaged_state_is_refused_and_changes_nothing(make):
    run = after(3, make())
    before = run.object.state_dict()
    for state in damaged_copies(after(40, make()).object.state_dict()):
        with pytest.raises(ValueError, match=type(run.object).__name__):
            run.object.load_state_dict(state)
        assert_same(run.object.state_dict(), before)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: SentinelRun(size=21), "weight with 20 elements, but got weight with 21"),
        (lambda: SentinelRun(name="bias"), "but got bias with 20"),
        (lambda: SentinelRun(rule="npu_peak"), "but got 'npu_peak'"),
        (lambda: SentinelRun(window=64), "but got 'shape' with a window of 64"),
        (MonitorRun, "must hold the tensor"),
    ],
)
def test_a_mismatched_state_is_refused_and_changes_nothing(other, message):
    sentinel = after(3, SentinelRun()).object
    before = sentinel.state_dict()
    with pytest.raises(ValueError, match=message):
        sentinel.load_state_dict(other().object.state_dict())
    assert_same(sentinel.state_dict(), before)


@each_class
def test_a_later_version_is_refused_by_number(make):
    with pytest.raises(ValueError, match="version must be 1, but got 2"):
        make().object.load_state_dict({**make().object.state_dict(), "version": torch.tensor(2)})


@pytest.mark.parametrize(
    "make", [lambda: after(3, SentinelRun()).object, rlguard.Monitor, rlguard.RunningStats]
)
def test_an_oversized_state_is_refused_under_a_cap_on_memory(make):
    owner, untouched = make(), torch.empty(2**30 + 8, dtype=torch.uint8)
    before, limits = owner.state_dict(), resource.getrlimit(resource.RLIMIT_AS)
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**28, limits[1]))
    try:
        for key, tensor in before.items():
            for huge in (tensor.new_zeros(()).expand(2**40), untouched.view(tensor.dtype)):
                with pytest.raises(ValueError, match=key):
                    owner.load_state_dict(before | {key: huge})
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
    assert_same(owner.state_dict(), before)
