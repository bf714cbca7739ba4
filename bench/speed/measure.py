"""Turns a workload into calls, checks that they agree, and times them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from bench.speed.data import Data, Layout
from bench.speed.fairness import check_agreement, check_vectorised
from bench.speed.memory import peak_bytes
from bench.speed.operations import VERL, Arguments, Formula, Operation
from bench.speed.timing import Timer, Timing
from bench.speed.workloads import Sweep, Workload

RLGUARD, EAGER, FLOOR = "rlguard", "eager", "floor"
COMPILED, BEST = "torch.compile", "the best of eager and torch.compile"
MASK_DTYPES = (torch.bool, torch.float32, torch.int64)

Results = tuple[Tensor, ...]
Side = Callable[[], Results]


@dataclass(frozen=True)
class Target:
    side: str
    bound: float
    ratio: float  # rlguard's time over the floor's, or a peer's time over rlguard's.
    met: bool


@dataclass(frozen=True)
class Comparison:
    name: str
    timings: dict[str, Timing]
    targets: list[Target]
    extra_memory: dict[str, float]  # Beside the results, as a share of the inputs.


@dataclass(frozen=True)
class LayoutCost:
    layout: str
    bytes_moved: int
    timing: Timing
    extra_memory: float


def _bind(operation: Operation, formula: Formula, arguments: Arguments) -> Side:
    def forward() -> Results:
        results = formula(*arguments)
        return results if isinstance(results, tuple) else (results,)

    if not operation.backward:
        return forward
    leaf = arguments[0]
    assert isinstance(leaf, Tensor)
    leaf.requires_grad_()

    def forward_and_backward() -> Results:
        results = forward()
        return *results, *torch.autograd.grad(results[0], leaf)

    return forward_and_backward


def _exact_results(operation: Operation, layout: Layout, device: torch.device) -> Results:
    arguments = operation.inputs(Data(layout, device, reference=True))
    return _bind(operation, operation.textbook, arguments)()


def _peer_results(workload: Workload, side: str, timer: Timer) -> Results:
    """In float64: it need only be the same formula, and verl's float32 correlation is 2e-4 off."""
    operation = workload.operation
    arguments = operation.inputs(Data(workload.layout, timer.device, reference=True))
    results = _bind(operation, operation.peers[side], arguments)()
    if operation.peers_leave_padding:
        return tuple(result * arguments[-1] for result in results)
    return results


def _usual_sides(workload: Workload, arguments: Arguments, timer: Timer) -> dict[str, list[Side]]:
    """Each form of the formula on each dtype of mask, since Inductor is slow to load a bool one."""
    operation, layout = workload.operation, workload.layout
    inputs = [arguments]
    if any(isinstance(a, Tensor) and a.dtype == layout.mask_dtype for a in arguments):
        others = (replace(layout, mask_dtype=x) for x in MASK_DTYPES if x != layout.mask_dtype)
        inputs += [operation.inputs(Data(other, timer.device)) for other in others]
    forms = (operation.textbook, *operation.rewrites)
    sides = {EAGER: [_bind(operation, form, given) for form in forms for given in inputs]}
    if not operation.compiled:
        return sides

    torch.compiler.reset()  # Or a formula with many workloads would reach the recompile limit.
    compiled = [torch.compile(form, fullgraph=True, dynamic=False) for form in forms]
    sides[COMPILED] = [_bind(operation, form, given) for form in compiled for given in inputs]
    if timer.device.type == "cpu":
        check_vectorised(f"{workload}: {COMPILED}", sides[COMPILED][0])
    return sides


def _fastest(calls: list[Side], timer: Timer) -> Side:
    if len(calls) == 1:
        return calls[0]
    timings = Timer(timer.device, 3).measure({call: call for call in calls})
    return min(calls, key=lambda call: timings[call].median)


def _judge(workload: Workload, timings: dict[str, Timing]) -> list[Target]:
    own = timings[RLGUARD].median
    times = {side: timing.median for side, timing in timings.items()}
    times[BEST] = min(times[side] for side in (EAGER, COMPILED) if side in times)
    most = workload.slowdown_from_floor
    at_floor = most is not None and own / times[FLOOR] <= most
    targets = [
        Target(side, least, times[side] / own, times[side] / own >= least or at_floor)
        for side, least in ((BEST, workload.speedup), (VERL, workload.speedup_over_verl))
        if least is not None and side in times
    ]
    if most is not None and not targets:
        targets.append(Target(FLOOR, most, own / times[FLOOR], at_floor))
    return targets


def _bytes_of(tensors: tuple[object, ...]) -> int:
    return sum(tensor.nbytes for tensor in tensors if isinstance(tensor, Tensor))


def _extra_memory(call: Side, arguments: Arguments, timer: Timer) -> float:
    results = _bytes_of(call())
    return max(peak_bytes(call, timer.device) - results, 0) / _bytes_of(arguments)


def compare_sides(workload: Workload, timer: Timer) -> Comparison:
    operation = workload.operation
    arguments = operation.inputs(Data(workload.layout, timer.device))
    usual = _usual_sides(workload, arguments, timer)
    sides = {RLGUARD: _bind(operation, operation.guarded, arguments)}
    sides |= {side: _fastest(calls, timer) for side, calls in usual.items()}
    sides |= {side: _bind(operation, peer, arguments) for side, peer in operation.peers.items()}

    exact = _exact_results(operation, workload.layout, timer.device)
    for side, call in sides.items():
        results = _peer_results(workload, side, timer) if side in operation.peers else call()
        check_agreement(f"{workload}: {side}", results, exact)
    timings = timer.measure({**sides, FLOOR: partial(operation.floor, *arguments)})
    memory = {side: _extra_memory(call, arguments, timer) for side, call in sides.items()}
    return Comparison(str(workload), timings, _judge(workload, timings), memory)


def compare_layouts(sweep: Sweep, timer: Timer) -> list[LayoutCost]:
    operation = sweep.operation
    calls, bytes_moved, memory = {}, {}, {}
    for layout in sweep.layouts:
        arguments = operation.inputs(Data(layout, timer.device))
        calls[layout] = _bind(operation, operation.guarded, arguments)
        results = calls[layout]()
        exact = _exact_results(operation, layout, timer.device)
        check_agreement(f"{operation.name}, {layout}: {RLGUARD}", results, exact)
        bytes_moved[layout] = _bytes_of((*arguments, *results))
        memory[layout] = _extra_memory(calls[layout], arguments, timer)

    timings = timer.measure(calls)
    return [
        LayoutCost(str(layout), bytes_moved[layout], timings[layout], memory[layout])
        for layout in calls
    ]
