"""What only a real GPU can show. These are skipped without one."""

import pytest
import torch
from calls import Batch, each_call, with_gradients
from conftest import needs_gpu

import rlguard

pytestmark = needs_gpu
SHAPE = (8, 20000)


def run(call, batch):
    return with_gradients(call.run(batch), call, batch)


def test_our_kernels_run_and_not_the_portable_back_end():
    batch = Batch.draw("cuda", SHAPE)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        rlguard.policy_loss(batch.x, batch.y, batch.rows, batch.mask)
        torch.cuda.synchronize()
    assert sum("formula_kernel" in event.name for event in profile.events()) == 2


@each_call
def test_never_waits_for_the_device(call):
    batch = Batch.draw("cuda", SHAPE).tracking(call.differentiable)
    expected = run(call, batch)
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = run(call, batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@each_call
def test_is_captured_on_the_current_stream(call):
    """A capture fails on any synchronisation, and misses work on another stream."""
    batch = Batch.draw("cuda", SHAPE)
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        batch = batch.tracking(call.differentiable)
        run(call, batch)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        captured = run(call, batch)
    with torch.cuda.stream(stream):
        batch.x.detach().normal_()
        graph.replay()
        expected = run(call, batch)
    stream.synchronize()
    torch.testing.assert_close(captured, expected, rtol=0, atol=0)


def test_tensors_on_different_devices_are_refused():
    with pytest.raises(
        ValueError, match=r"mask must be on the device of x \(cuda:0\), but got cpu"
    ):
        rlguard.whiten(torch.ones(2, device="cuda:0"), torch.ones(2))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_runs_on_the_device_of_its_inputs():
    assert rlguard.masked_mean(torch.full((5,), 3.0, device="cuda:1")).value.item() == 3
    assert torch.cuda.current_device() == 0
