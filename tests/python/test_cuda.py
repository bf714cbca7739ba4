"""What only a real GPU can show. These are skipped without one."""

import contextlib
import dataclasses
from functools import partial

import pytest
import torch
import torch.distributed as dist
from calls import Batch, each_call, tensors_of, with_gradients
from conftest import needs_gpu

import rlguard

pytestmark = needs_gpu
SHAPE = (8, 20000)


def run(call, batch):
    return with_gradients(call.run(batch), call, batch)


@contextlib.contextmanager
def never_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_our_kernels_run_and_not_the_portable_back_end():
    batch = Batch.draw("cuda", SHAPE)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        rlguard.policy_loss(batch.x, batch.y, batch.rows, batch.mask)
        torch.cuda.synchronize()
    assert sum("dense_kernel" in event.name for event in profile.events()) == 1


@each_call
@pytest.mark.parametrize("shape", [(4501, 1100), (300, 9001), (4, 1_200_007)], ids=str)
def test_a_full_device_agrees_with_the_cpu_and_repeats(call, shape):
    """Blocks take several rows in turn, or many share one row, as no smaller input makes them."""
    batch = Batch.draw("cuda", shape)
    x, y = batch.x, batch.y
    if "linear" in call.name:  # Logits near 1, whose rounding is small.
        x, y = x / shape[1] ** 0.5, y / shape[1] ** 0.5
    elif call.name != "sample":  # On a grid, no log-ratio is within rounding of a clip bound.
        x, y = (x * 64).round() / 64, (y * 64).round() / 64
    batch = dataclasses.replace(batch, x=x, y=y).tracking(call.differentiable)
    on_host = {name: value.cpu() for name, value in vars(batch).items() if name != "stats"}
    stats = rlguard.RunningStats(shape[1:])
    stats.load_state_dict(batch.stats.state_dict())
    expected = run(call, Batch(**on_host, stats=stats).tracking(call.differentiable))
    actual = run(call, batch)
    torch.testing.assert_close(run(call, batch), actual, rtol=0, atol=0)
    for name, value in expected.items():
        # The gradients are those of a sine, which magnifies the last bits of a large result.
        share = 1e-2 if name.startswith("gradient") or "linear" in call.name else 1e-5
        allowed = share * value.abs().max().item() if value.is_floating_point() else 0
        torch.testing.assert_close(
            actual[name].cpu(),
            value,
            rtol=0,
            atol=allowed,
            msg=lambda text, name=name: f"{name}: {text}",
        )


def test_calls_on_several_streams_share_nothing():
    batches = [Batch.draw("cuda", (600, 4000)) for _ in range(4)]
    expected = [tensors_of(rlguard.policy_loss(b.x, b.y, b.rows, b.mask)) for b in batches]
    streams = [torch.cuda.Stream() for _ in batches]
    torch.cuda.synchronize()
    results = []
    for _ in range(20):
        for stream, b in zip(streams, batches, strict=True):
            with torch.cuda.stream(stream):
                torch.cuda._sleep(100_000)  # So that the calls queue up, and then overlap.
                results.append(tensors_of(rlguard.policy_loss(b.x, b.y, b.rows, b.mask)))
    torch.cuda.synchronize()
    torch.testing.assert_close(results, expected * 20, rtol=0, atol=0)


@each_call
def test_never_waits_for_the_device(call):
    batch = Batch.draw("cuda", SHAPE).tracking(call.differentiable)
    expected = run(call, batch)
    with never_waiting():
        actual = run(call, batch)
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


def with_gradients_of(value, count):
    parameters = {f"w{k}": torch.zeros(3, 3, device="cuda") for k in range(count)}
    for parameter in parameters.values():
        parameter.grad = torch.full_like(parameter, value)
    return parameters


def test_a_captured_scan_and_clip_follow_their_gradients():
    parameters = with_gradients_of(1, 400)
    gradients = [parameter.grad for parameter in parameters.values()]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        scan = rlguard.scan_tensors(gradients)
        clipped = rlguard.clip_grad_norm_(parameters.items(), 30.0)
    graph.replay()
    assert (scan.total_norm.item(), clipped.value.item()) == (60, 60)
    torch.testing.assert_close(torch.stack(gradients), torch.full((400, 3, 3), 0.5, device="cuda"))
    gradients[333][1, 2] = torch.inf
    graph.replay()
    assert "tensors[333][1, 2] is inf" in str(scan.health)
    assert "w333.grad[1, 2] is inf" in str(clipped.health)


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_what_counts_steps_on_the_host_refuses_a_capture():
    parameters = with_gradients_of(1, 2)
    sentinel, monitor = rlguard.Sentinel(parameters.items()), rlguard.Monitor()
    health = rlguard.masked_mean(parameters["w0"]).health
    for name, use in (
        ("Sentinel", sentinel.check),
        ("Monitor", lambda: monitor.record("x", health)),
    ):
        with (
            torch.cuda.graph(torch.cuda.CUDAGraph()),
            pytest.raises(RuntimeError, match=f"{name} cannot be captured"),
        ):
            use()
        use()


def test_the_replays_of_a_graph_are_guarded():
    x = torch.ones(SHAPE, device="cuda")
    rlguard.masked_mean(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        rlguard.masked_mean(x)

    def replay(times):
        for _ in range(times):
            graph.replay()
        torch.cuda.synchronize()
        rlguard.report_faults()

    replay(200)
    x.fill_(torch.nan)
    with pytest.warns(rlguard.FaultWarning, match=r"masked_mean: x\[0, 0\] is nan"):
        replay(99)
    with pytest.raises(rlguard.FaultError):
        replay(1)


def test_a_run_that_never_waits_is_stopped():
    x = torch.full(SHAPE, torch.nan, device="cuda")

    def train():
        for _ in range(5000):
            rlguard.aggregate(x)

    with never_waiting(), pytest.raises(rlguard.FaultError):
        train()
    torch.cuda.synchronize()


def test_wrong_masks_and_time_limits_are_reported_without_waiting():
    x = torch.ones(SHAPE, device="cuda")
    with pytest.warns(rlguard.FaultWarning) as caught:  # noqa: PT031
        with never_waiting():
            results = rlguard.whiten(x, x / 2), rlguard.gae(x, x, done=x, terminated=0 * x)
        torch.cuda.synchronize()
        rlguard.report_faults()
    text = " ".join(str(warning.message) for warning in caught)
    assert "mask must hold" in text
    assert "next_values must be given" in text
    assert not any(result.valid.any() for result in results)


def test_a_bad_loss_scale_on_the_device_is_blamed_and_not_a_gradient():
    sentinel = rlguard.Sentinel(with_gradients_of(1, 3).items())
    assert "loss_scale" in str(sentinel.check(torch.zeros((), device="cuda")))


def test_a_sentinel_names_a_fault_without_waiting(caplog):
    parameters = with_gradients_of(1, 3)
    sentinel = rlguard.Sentinel(parameters.items(), mode="skip")
    parameters["w1"].grad[2, 0] = torch.nan
    with never_waiting():
        sentinel.check()
    sentinel.flush()
    assert "w1.grad[2, 0] is nan" in caplog.text
    assert not any(parameter.grad.any() for parameter in parameters.values())


def test_one_rank_of_nccl_gives_the_results_of_none(tmp_path):
    dist.init_process_group("nccl", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        b = Batch.draw("cuda", SHAPE)
        for call in (
            partial(rlguard.whiten, b.x, b.mask),
            partial(rlguard.whiten, b.x.cpu(), b.mask.cpu()),  # These travel through the GPU.
            partial(rlguard.rollout_metrics, b.x, b.y, b.mask),
            partial(rlguard.token_log_probs, b.x, b.ids[:, 0]),
            partial(rlguard.clip_grad_norm_, list(with_gradients_of(1, 3).values()), 100.0),
        ):
            alone, joined = tensors_of(call()), tensors_of(call(group=dist.group.WORLD))
            for result in (alone, joined):
                result["health"] = result["health"][:-1]  # Its last word names the rank.
            torch.testing.assert_close(joined, alone)
        dead = partial(rlguard.whiten, b.x * torch.nan, group=dist.group.WORLD)
        for _ in range(99 + 16):  # Ranks act so many calls late.
            dead()
        with pytest.raises(rlguard.FaultError):
            dead()
    finally:
        dist.destroy_process_group()


def test_tensors_on_different_devices_are_refused():
    with pytest.raises(
        ValueError, match=r"mask must be on the device of x \(cuda:0\), but got cpu"
    ):
        rlguard.whiten(torch.ones(2, device="cuda:0"), torch.ones(2))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_runs_on_the_device_of_its_inputs():
    assert rlguard.masked_mean(torch.full((5,), 3.0, device="cuda:1")).value.item() == 3
    assert torch.cuda.current_device() == 0
