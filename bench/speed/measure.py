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
COMPILED, COMPILED_FLOAT_MASK = "torch.compile", "torch.compile, float mask"
REWRITTEN = "torch.compile, rewritten"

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


def _compiled_sides(workload: Workload, arguments: Arguments, timer: Timer) -> dict[str, Side]:
    """Inductor's CPU code is slow to load a bool mask, so a second column gives it a float one."""
    operation = workload.operation
    inputs = {COMPILED: arguments}
    has_bool = any(isinstance(a, Tensor) and a.dtype == torch.bool for a in arguments)
    if has_bool and timer.device.type == "cpu":
        float_mask = replace(workload.layout, mask_dtype=torch.float32)
        inputs[COMPILED_FLOAT_MASK] = operation.inputs(Data(float_mask, timer.device))

    torch.compiler.reset()  # Or a formula with many workloads would reach the recompile limit.
    forms = [
        torch.compile(form, fullgraph=True, dynamic=False)
        for form in (operation.textbook, *operation.rewrites)
    ]
    candidates = {side: [_bind(operation, form, inputs[side]) for form in forms] for side in inputs}
    if timer.device.type == "cpu":
        for side, calls in candidates.items():
            for call in calls:
                check_vectorised(f"{workload}: {side}", call)
    if operation.rewrites:
        candidates[REWRITTEN] = candidates[COMPILED][1:]
        del candidates[COMPILED][1:]
    return {side: _fastest(calls, timer) for side, calls in candidates.items()}


def _fastest(calls: list[Side], timer: Timer) -> Side:
    if len(calls) == 1:
        return calls[0]
    timings = timer.measure({call: call for call in calls})
    return min(calls, key=lambda call: timings[call].median)


def _judge(workload: Workload, timings: dict[str, Timing]) -> list[Target]:
    """Only sides that were given the same inputs as rlguard are judged."""
    targets = []
    speedups = dict.fromkeys((COMPILED, REWRITTEN), workload.speedup_over_compile)
    speedups |= {VERL: workload.speedup_over_verl, EAGER: workload.speedup_over_eager}
    for side, least in speedups.items():
        if least is not None and side in timings:
            speedup = timings[side].median / timings[RLGUARD].median
            targets.append(Target(side, least, speedup, speedup >= least))
    if (most := workload.slowdown_from_floor) is not None:
        slowdown = timings[RLGUARD].median / timings[FLOOR].median
        targets.append(Target(FLOOR, most, slowdown, slowdown <= most))
    return targets


def _bytes_of(tensors: tuple[object, ...]) -> int:
    return sum(tensor.nbytes for tensor in tensors if isinstance(tensor, Tensor))


def _extra_memory(call: Side, arguments: Arguments, timer: Timer) -> float:
    results = _bytes_of(call())
    return max(peak_bytes(call, timer.device) - results, 0) / _bytes_of(arguments)


def compare_sides(workload: Workload, timer: Timer) -> Comparison:
    operation = workload.operation
    arguments = operation.inputs(Data(workload.layout, timer.device))
    formulas = {RLGUARD: operation.guarded, EAGER: operation.textbook, **operation.peers}
    sides = {side: _bind(operation, formula, arguments) for side, formula in formulas.items()}
    if operation.compiled:
        sides |= _compiled_sides(workload, arguments, timer)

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
