"""What each process of test_ranks.py does. Rank 0 keeps nothing, and the last has the faults."""

import copy
import ctypes
import datetime
import json
import os
import sys
import traceback
import warnings
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.testing import assert_close

import rlguard

SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def own(whole, dim=0):
    return whole.chunk(dist.get_world_size(), dim)[dist.get_rank()]


def is_faulty():
    return dist.get_rank() == dist.get_world_size() - 1


def faulty_rank():
    return f"on rank {dist.get_world_size() - 1}"


def batch():
    rows = 2 * dist.get_world_size()
    x = -torch.rand(rows, 40)
    y, mask = x + 0.2 * torch.randn(rows, 40), torch.rand(rows, 40) < 0.8
    mask[:2], mask[-1, 3], x[-1, 3] = False, True, torch.nan
    return x, y, mask


@scenario
def results_merge_in_one_collective():
    def results(x, y, mask):
        running = rlguard.RunningStats(40)
        health = running.update(x, mask)
        mean = rlguard.masked_mean(y, mask)
        means = rlguard.Means({"y": mean.value}, mean.health.used)
        return (
            rlguard.masked_stats(x, mask, correction=0),
            rlguard.policy_loss(x, y, y, mask),
            running,
            health,
            means,
            mask.sum(),
        )

    data = batch()
    expected, local = results(*data), results(*map(own, data))
    collectives = dist.group.WORLD._get_sequence_number_for_group
    before = collectives()
    stats, loss, running, health, means, kept = rlguard.merge_across(*local)
    assert collectives() == before + 1
    for field in ("count", "sum", "mean", "var", "std", "min", "max"):
        assert_close(getattr(stats, field), getattr(expected[0], field))
    assert_close(loss.metrics, expected[1].metrics)
    assert_close(running.state_dict(), expected[2].state_dict())
    assert health.tensor[:10].equal(expected[3].tensor[:10])
    assert f"x[1, 3] is nan {faulty_rank()}" in str(health)
    assert_close((means.metrics, kept), (expected[4].metrics, expected[5]))
    everyones = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, (stats.var.item(), running.var.tolist()))
    assert all(theirs == everyones[0] for theirs in everyones)


@scenario
def whitening_and_drift_metrics_are_global():
    x, y, mask = batch()
    whole, part = x.clone().requires_grad_(), own(x).clone().requires_grad_()
    expected = rlguard.whiten(whole, mask).value
    result = rlguard.whiten(part, own(mask), group=dist.group.WORLD).value
    expected.backward(y)
    result.backward(own(y))
    assert_close((result, part.grad), (own(expected), own(whole.grad)))
    with torch.inference_mode():
        drift = rlguard.rollout_metrics(own(x), own(y), own(mask), group=dist.group.WORLD)
    assert_close(drift.metrics, rlguard.rollout_metrics(x, y, mask).metrics)
    with pytest.raises(rlguard.NonFiniteError, match=faulty_rank()):
        rlguard.whiten(own(x), own(mask), on_nonfinite="raise", group=dist.group.WORLD)


@scenario
def a_global_denominator_makes_ddp_equal_one_process():
    old, advantages, mask = batch()
    inputs = torch.randn(len(old), 8)
    for reduction in ("token_mean", "seq_mean_token_mean"):
        alone = nn.Linear(8, 40)
        shared = nn.parallel.DistributedDataParallel(copy.deepcopy(alone))
        rlguard.policy_loss(
            alone(inputs), old, advantages, mask, reduction=reduction
        ).value.backward()
        valid = rlguard.screen([own(old)], own(mask)).valid
        count = rlguard.global_denominator(valid.chunk(2), reduction=reduction)
        for rows in (slice(0, 1), slice(1, 2)):
            micro = [own(t)[rows] for t in (old, advantages, mask)]
            log_probs = shared(own(inputs)[rows])
            rlguard.policy_loss(
                log_probs, *micro, reduction=reduction, denominator=count
            ).value.backward()
        assert_close(shared.module.weight.grad, alone.weight.grad)


@scenario
def the_vocabulary_can_be_split():
    logits, tokens = 3 * torch.randn(2, 3, 60), torch.randint(60, (2, 3))
    logits[1, 2, 58] = torch.inf
    whole, part = logits.clone().requires_grad_(), own(logits, -1).clone().requires_grad_()
    expected = rlguard.token_log_probs(whole, tokens, temperature=0.7)
    result = rlguard.token_log_probs(part, tokens, temperature=0.7, group=dist.group.WORLD)
    for scored in (expected, result):
        rlguard.aggregate(scored.value + scored.entropy).value.backward()
    assert_close((result.value, result.entropy), (expected.value, expected.entropy), equal_nan=True)
    assert_close(part.grad, own(whole.grad, -1))
    assert "logits[1, 2, 58] is inf" in str(result.health)


def network():
    # The last bias has fewer elements than there are ranks.
    return nn.Sequential(nn.Linear(16, 37), nn.Tanh(), nn.Linear(37, 1))


@scenario
def fsdp_gradients_are_clipped_and_watched_as_one():

    size = dist.get_world_size()
    for shape in ((size,), (size, 1)):  # Sharded, then replicated.
        alone, inputs = network(), torch.randn(4 * size, 16)
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("copies", "parts")[-len(shape) :])
        sharded = fully_shard(copy.deepcopy(alone), mesh=mesh)
        alone(inputs).square().mean().backward()
        sharded(own(inputs)).square().mean().backward()
        assert_close(
            rlguard.clip_grad_norm_(sharded, 0.01).value,
            nn.utils.clip_grad_norm_(alone.parameters(), 0.01),
        )
        assert_close(
            [p.grad.full_tensor() for p in sharded.parameters()],
            [p.grad for p in alone.parameters()],
        )

        sentinel = rlguard.Sentinel(sharded, mode="skip")
        assert sentinel.check().ok
        if is_faulty():
            sharded[0].weight.grad.to_local()[1, 2] = torch.nan
        norm = rlguard.clip_grad_norm_(sharded, 0.01)
        assert norm.value.isnan()
        assert f"0.weight.grad[1, 2] is nan {faulty_rank()}" in str(norm.health)
        assert not any(p.grad.full_tensor().any() for p in sharded.parameters())

        sharded(own(inputs)).square().mean().backward()
        if is_faulty():
            sharded[0].weight.grad.to_local()[1, 2] = torch.nan
        assert f"{faulty_rank()}: 0.weight.grad[1, 2] is nan" in str(sentinel.check())
        assert not any(p.grad.full_tensor().any() for p in sharded.parameters())


def train_ddp_until_a_fault(mode):
    model = nn.parallel.DistributedDataParallel(network(), bucket_cap_mb=1e-4)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    sentinel = rlguard.Sentinel(model.module, mode=mode)
    sentinel.watch_ddp(model)
    for step in range(42):
        if step == 40 and is_faulty():
            hook = model.module[0].weight.register_hook(
                lambda g: g.put(torch.tensor(20), 8 * g.abs().max())
            )
        optimizer.zero_grad()
        # Rank 0 has equal rewards throughout.
        (model(own(torch.randn(96, 16))).square().mean() * min(dist.get_rank(), 1)).backward()
        if step == 40 and is_faulty():
            hook.remove()
        before = model.module[0].weight.detach().clone()
        verdict = sentinel.check()
        verdict.step(optimizer)
        yield verdict, not model.module[0].weight.equal(before)


@scenario
def a_fault_before_the_reduction_names_its_rank_and_all_skip():
    verdicts, stepped = zip(*train_ddp_until_a_fault("skip"), strict=True)
    assert [step for step, moved in enumerate(stepped) if not moved] == [40]
    cause = verdicts[40].cause
    assert (cause.rank, cause.tensor, cause.index) == (
        dist.get_world_size() - 1,
        "0.weight.grad",
        20,
    )


@scenario
def an_overflow_in_the_reduction_is_a_fault():
    model = nn.parallel.DistributedDataParallel(network())
    sentinel = rlguard.Sentinel(model.module)
    sentinel.watch_ddp(model, dist.group.WORLD, fp16_compress_hook)
    (model(torch.randn(8, 16)).sum() * 1e5).backward()
    assert sentinel.check().cause.test == "finite"


@scenario
def a_rank_with_no_gradient_keeps_the_same_streak():
    weight = torch.zeros(64, requires_grad=True)
    sentinel = rlguard.Sentinel([weight], warmup=1, patience=3, group=dist.group.WORLD)
    for step in range(12):
        weight.grad = torch.linspace(1, 2, 64) * min(dist.get_rank(), 1)
        weight.grad[5] *= 1e3 if step % 2 else 1
        verdict = sentinel.check()
        assert verdict.ok if step % 2 == 0 else not verdict.cause.new_baseline


@scenario
def a_sentinel_follows_a_module_that_is_sharded_later():
    model = network()
    sentinel = rlguard.Sentinel(model)
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    model(torch.randn(8, 16)).sum().backward()
    if is_faulty():
        model[0].weight.grad.to_local()[1, 2] = torch.nan
    assert faulty_rank() in str(sentinel.check())


def sharded(model):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def train_with_a_fault_at_step_40(wrap, planted=None, guards=True, guards_inner=False):
    """Two micro-batches and torch's clip. Gives the steps that moved nothing, and the reports."""
    torch.manual_seed(0)
    inner = network()
    model = wrap(inner)
    optimizer = torch.optim.AdamW(model.parameters())
    guard = rlguard.guard(inner if guards_inner else model, optimizer) if guards else None

    def corrupt(layer, *_):
        if strikes:
            hook = layer.weight.register_hook(
                lambda g: hook.remove() or g.put(torch.tensor(20), planted * g.abs().max())
            )

    def weights():
        return torch.cat([rlguard._shards.local(p).flatten() for p in model.parameters()])

    inner[0].register_forward_pre_hook(corrupt)
    still = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", rlguard.FaultWarning)
        for step in range(44):
            optimizer.zero_grad()
            for part in range(2):
                strikes = planted is not None and (step, part) == (40, 0) and is_faulty()
                model(own(torch.randn(96, 16))).square().mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            before = weights()
            optimizer.step()
            still += [step] * weights().equal(before)
    reports = [str(w.message) for w in caught if w.category is rlguard.FaultWarning]
    return still, reports, weights(), guard


@scenario
def a_guard_skips_on_all_ranks_and_names_the_faulty_one():
    ddp = nn.parallel.DistributedDataParallel
    with_views = partial(ddp, gradient_as_bucket_view=True)
    for wrap, guards_inner in ((ddp, False), (with_views, True), (sharded, False)):
        for planted in (torch.nan, 50):
            still, (report,), *_ = train_with_a_fault_at_step_40(wrap, planted, True, guards_inner)
            assert still == [40]
            assert f"fault at step 40 {faulty_rank()}: 0.weight.grad[1, 4] is" in report


@scenario
def a_guard_keeps_the_bits_of_a_healthy_run_and_any_ranks_state_loads():
    first_fsdp = partial(FullyShardedDataParallel, device_id=torch.device("cpu"))
    for wrap in (nn.parallel.DistributedDataParallel, first_fsdp, sharded):
        still, reports, weights, guard = train_with_a_fault_at_step_40(wrap)
        assert (still, reports) == ([], [])
        assert weights.equal(train_with_a_fault_at_step_40(wrap, guards=False)[2])
    state = [guard.state_dict()]
    dist.broadcast_object_list(state)
    guard.load_state_dict(state[0])


@scenario
def a_guard_refuses_uneven_steps_that_would_hang():
    model = nn.parallel.DistributedDataParallel(network())
    optimizer = torch.optim.SGD(model.parameters())
    rlguard.guard(model, optimizer)
    with pytest.raises(ValueError, match=r"join\(\) cannot be used"), model.join():
        optimizer.step()


@scenario
def one_ranks_nonfinite_weight_stops_all():
    model = sharded(network())
    optimizer = torch.optim.SGD(model.parameters())
    rlguard.guard(model, optimizer)
    if is_faulty():
        model[0].weight.detach().to_local()[1, 2] = torch.nan
    model(torch.randn(8, 16)).sum().backward()
    with pytest.raises(rlguard.FaultError, match=rf"0.weight\[1, 2\] is nan {faulty_rank()}"):
        optimizer.step()


@scenario
def means_take_integers_and_pass_over_an_empty_rank():
    rank, size = dist.get_rank(), dist.get_world_size()
    own_means = rlguard.Means({"a": 2.0 if rank else torch.nan, "b": rank}, min(rank, 1))
    merged = rlguard.merge_across(own_means)[0]
    assert rlguard.to_numbers(merged.metrics) == {"a": 2, "b": size / 2}


@scenario
def all_raise_together():
    with pytest.raises(rlguard.FaultError, match=f"fault at step 40 {faulty_rank()}"):
        list(train_ddp_until_a_fault("raise"))


@scenario
def a_mode_that_one_rank_gets_wrong_is_refused_by_all():
    for variable, message in (
        ("of", f"but got 'of' {faulty_rank()}"),
        ("off", "the same on all ranks"),
    ):
        os.environ["RLGUARD_SENTINEL"] = variable if is_faulty() else "log"
        with pytest.raises(ValueError, match=message):
            rlguard.Sentinel(network(), group=dist.group.WORLD)
    del os.environ["RLGUARD_SENTINEL"]


@scenario
def monitors_count_and_raise_together():
    x, _, mask = batch()
    monitor = rlguard.Monitor(max_bad_steps=1, group=dist.group.WORLD)

    def step():
        if dist.get_rank() > 0:
            monitor.record("mean", rlguard.masked_mean(own(x), own(mask)).health)
        return monitor.step()

    with pytest.warns(rlguard.FaultWarning, match=faulty_rank()):
        counters = step()
    assert (counters["rlguard/mean/kept"], counters["rlguard/mean/nan"]) == (mask.sum(), 1)
    with pytest.raises(rlguard.FaultError, match="2 steps in a row"):
        step()


@scenario
def all_ranks_stop_in_the_same_call():
    x = torch.full((40 if is_faulty() else 1,), torch.nan if is_faulty() else 1.0)
    rlguard.reset_faults()
    for _ in range(99):
        rlguard.whiten(x, group=dist.group.WORLD)
    with pytest.raises(rlguard.FaultError, match=faulty_rank()):
        rlguard.whiten(x, group=dist.group.WORLD)


@scenario
def all_ranks_refuse_metrics_of_different_names():
    one = torch.ones(())
    for odd in ({"b": one}, {"a": one, "b": one}):
        with pytest.raises(ValueError, match="metric names on all ranks"):
            rlguard.merge_across(rlguard.Means(odd if is_faulty() else {"a": one}, one))


def the_cpp_api_works_on_the_same_group():
    built = Path(os.environ["RLGUARD_LIBRARY"]).with_name("tests") / "librlguard_gloo_rank.so"
    assert ctypes.CDLL(str(built)).run_on_group(dist.group.WORLD.group_name.encode()) == 2


# Its tests are built beside the library of a checkout, and are not installed.
if "RLGUARD_LIBRARY" in os.environ:
    scenario(the_cpp_api_works_on_the_same_group)


def main(rank, size, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", UserWarning)
    warnings.simplefilter("ignore", rlguard.FaultWarning)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, int(size), int(rank))
    outcomes = {}
    for name, run in SCENARIOS.items():
        torch.manual_seed(0)
        try:
            run()
            outcomes[name] = "passed"
        except (Exception, pytest.fail.Exception):
            outcomes[name] = traceback.format_exc()
            traceback.print_exc()
        dist.barrier()
    with open(f"{folder}/{rank}.json", "w") as file:
        json.dump(outcomes, file)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
