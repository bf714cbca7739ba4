"""Traces a bad training step to its first cause, by running it again."""

from __future__ import annotations

import inspect
import linecache
import random
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import astuple, dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy
from torch.utils._pytree import tree_leaves

from rlguard import _shards
from rlguard._faults import OWN_FOLDERS
from rlguard._generated.results import Loss
from rlguard._library import classes, ops
from rlguard._parameters import unwrapped
from rlguard._stateful import check_types

Step = Callable[[], Tensor | Loss]
A_MODEL = "a module, or several in an nn.ModuleList"


@dataclass(frozen=True)
class Explanation:
    """Why a step's loss or gradients are bad. Print it. What is not known is empty.

    kind: "clean"; "input" or "weight" if the value was bad before the step; "forward" or "backward"
        if an operation made it; "unrepeatable" if two runs differed beyond rounding.
    module: As ``named_modules`` has it; None outside the model.
    operation: Such as "aten::addmm". For "backward", the one whose derivative was being taken.
    rows: The rows of the batch that held a bad value there.
    source: The line that called the operator and, if that is a library's, your own that led there.
    inputs: The range of each of the operator's tensors.
    """

    kind: str
    module: str | None = None
    operation: str = ""
    rows: list[int] = field(default_factory=list)
    source: str = ""
    inputs: list[str] = field(default_factory=list)
    cause: str = ""
    cure: str = ""

    def __str__(self) -> str:
        return str(ops._explanation_text.default(*astuple(self)))


def _source_line() -> str:
    installed = tuple(map(sysconfig.get_path, ("purelib", "platlib", "stdlib")))
    lines: list[str] = []
    frame = inspect.currentframe()
    while (frame := frame and frame.f_back) and frame.f_code is not explain.__code__:
        file = frame.f_code.co_filename
        is_users = not file.startswith(installed)
        if not file.startswith(OWN_FOLDERS) and (is_users or not lines):
            text = linecache.getline(file, frame.f_lineno).strip()
            lines.append(f"{file}:{frame.f_lineno}: {text}".removesuffix(": "))
            if is_users:
                break
    return "\n".join(lines)


torch.library.define("rlguard::_source_line", "() -> str")
torch.library.impl("rlguard::_source_line", "default", _source_line)


def check_model(caller: str, model: nn.Module) -> None:
    check_types(caller, nn.Module, A_MODEL, model=model)
    if _shards.fsdp_modules(model, "FullyShardedDataParallel") or any(
        map(_shards.is_dtensor, model.parameters())
    ):
        raise ValueError(
            f"{caller}: model must be whole on this rank, but is sharded; load its checkpoint "
            "into one process"
        )
    if any(isinstance(m, DistributedDataParallel) and m.static_graph for m in model.modules()):
        raise ValueError(f"{caller}: model must not be under DDP with static_graph=True")
    if any(map(is_lazy, model.parameters())):
        raise ValueError(f"{caller}: model must have all its weights, but has lazy ones")


def _reset(own: dict[str, Any], before: dict[str, Any]) -> None:
    own.clear()
    own.update(before)


@contextmanager
def _python_state_kept(model: nn.Module) -> Iterator[None]:
    """What the core cannot see: Python's generators, and what a module assigns to itself."""
    with ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        if (numpy := sys.modules.get("numpy")) is not None:
            undo.callback(numpy.random.set_state, numpy.random.get_state())
        for module in model.modules():
            if not isinstance(module, torch.jit.ScriptModule):
                for own in (vars(module), module._buffers):
                    undo.callback(_reset, own, dict(own))
            if isinstance(module, DistributedDataParallel):  # So that one rank can do this alone.
                vars(module).update(require_forward_param_sync=False, _has_rebuilt_buckets=True)
                undo.enter_context(module.no_sync())
        if "torch._dynamo" in sys.modules:  # Fused kernels hide their operators.
            undo.enter_context(torch.compiler.set_stance("force_eager"))
        yield


def tensors_in(output: Any) -> list[Tensor]:
    """Also those of an object such as a dataclass or a distribution."""
    if isinstance(output, Tensor):
        return [output]
    leaves = (vars(x).values() if _has_fields(x) else [x] for x in tree_leaves(output))
    return [x for some in leaves for x in some if isinstance(x, Tensor)]


def _has_fields(value: Any) -> bool:
    return hasattr(value, "__dict__") and not isinstance(value, Tensor)


def hookable_modules(model: nn.Module) -> list[tuple[str, nn.Module]]:
    named = unwrapped(model).named_modules()
    return [(name, m) for name, m in named if not isinstance(m, torch.jit.ScriptModule)]


class Replay:
    """Runs a step under the core's observer, which puts back what the step changes."""

    def __init__(self, caller: str, step: Step, model: nn.Module) -> None:
        check_types(caller, Callable, "a function that gives the loss", step=step)  # type: ignore[arg-type]
        check_model(caller, model)
        self._caller, self._step, self._model = caller, step, model
        inner = unwrapped(model)
        self.core = classes._Explainer(dict(inner.named_parameters()), dict(inner.named_buffers()))

    def run(self, refusals: tuple[type[Exception], ...] = ()) -> None:
        """Call it once the core has begun a run. `refusals` may be how the step meets a NaN."""
        try:
            with _python_state_kept(self._model):
                given = self._step()
                loss = given.value if isinstance(given, Loss) else given
                if not isinstance(loss, Tensor):
                    raise TypeError(
                        f"{self._caller}: step must give the loss, a tensor, but gave "
                        f"{type(loss).__name__}"
                    )
                retains = self.core.take_loss(loss)
                if loss.requires_grad:
                    loss.backward(retain_graph=retains)  # type: ignore[no-untyped-call]
            self.core.end_run()
        except refusals as error:
            if "through the graph a second time" in str(error):  # It has no type of its own.
                raise ValueError(
                    f"{self._caller}: step must run the forward pass itself, but uses a result "
                    "that has already been differentiated; compute it again from its inputs"
                ) from error
            if not self.core.end_failed_run(f"{type(error).__name__}: {error}"):
                raise
        finally:
            self.core.abandon_run()


def _enter(core: Any, name: str, _: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    given = (x for x in (*args, *kwargs.values()) if isinstance(x, Tensor))
    core.enter(name, next(given, None))


def explain(step: Step, model: nn.Module) -> Explanation:
    """Finds the first cause of a loss or a gradient that is not finite, or does not repeat.

    ``step()`` computes the loss of one batch and returns it. It and its backward pass run twice, or
    a few times. Weights, buffers, inputs, gradients and random state are left as they were found.
    If the step uses several networks, ``model`` is an ``nn.ModuleList`` of them.
    """
    replay = Replay("explain", step, model)
    core = replay.core
    with ExitStack() as hooks:
        for name, module in hookable_modules(model):
            before = partial(_enter, core, name)
            hooks.enter_context(
                module.register_forward_pre_hook(before, prepend=True, with_kwargs=True)
            )
            hooks.enter_context(
                module.register_forward_hook(
                    lambda _, __, output: core.leave(tensors_in(output)), always_call=True
                )
            )
        while core.begin_run():
            replay.run((ValueError, RuntimeError, AssertionError, FloatingPointError))
    report = Explanation(*core.answer())
    is_time_major = any(vars(module).get("batch_first") is False for module in model.modules())
    return replace(report, rows=[]) if is_time_major else report
