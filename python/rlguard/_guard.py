"""One call that keeps faulty gradients away from the weights of any training loop."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from os import PathLike
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from rlguard import _shards
from rlguard._backward_hooks import BackwardHooks
from rlguard._explain import A_MODEL
from rlguard._faults import warn
from rlguard._hooks import outside_graphs
from rlguard._library import classes
from rlguard._parameters import distinct, unwrapped
from rlguard._saved_steps import StepRecorder
from rlguard._sentinel import levels_of
from rlguard._stateful import Stateful, check_types

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_NO_WEIGHTS, _TRAINED_WEIGHTS = 0, 1
_FLOATING = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

# An optimizer's hooks keep its guard alive, and nothing else does.
_guards: weakref.WeakKeyDictionary[Optimizer, weakref.ref[Guard]] = weakref.WeakKeyDictionary()


def _innermost(optimizer: Any) -> Any:
    """Accelerate and Lightning wrap the optimizer that does the work."""
    while isinstance(getattr(optimizer, "optimizer", None), Optimizer):
        optimizer = optimizer.optimizer
    return optimizer


def guard_of(optimizer: Any) -> Guard | None:
    found = _guards.get(_innermost(optimizer))
    return None if found is None else found()


def _elements(tensor: Tensor) -> Tensor:
    local = _shards.local(tensor)
    return torch.view_as_real(local.resolve_conj()) if local.is_complex() else local


def _group_for(model: nn.Module, parameters: list[Tensor]) -> ProcessGroup | None:
    if dtensors := [p for p in parameters if _shards.is_dtensor(p)]:
        return _shards.group_of("guard", dtensors)
    for module in model.modules():
        if isinstance(module, nn.parallel.DistributedDataParallel):
            group: ProcessGroup = module.process_group
            return group
    return _shards.world()


@functools.cache
def _follow_grad_scalers() -> None:
    """A GradScaler has no hook, hides its scale, and calls no optimizer after an overflow."""
    plain_step = torch.amp.GradScaler.step

    @functools.wraps(plain_step)
    def step(scaler: torch.amp.GradScaler, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        guard = guard_of(optimizer)
        with nullcontext() if guard is None else guard._judged_ahead(scaler):
            return plain_step(scaler, optimizer, *args, **kwargs)

    torch.amp.GradScaler.step = step  # type: ignore[method-assign, assignment]


class GuardCopy:
    """What is left of a guard that was copied or saved. Saved models name this class."""

    def __init__(self, metrics: dict[str, float], state: dict[str, Tensor]) -> None:
        self._metrics, self._state = metrics, state

    def metrics(self) -> dict[str, float]:
        return self._metrics

    def state_dict(self) -> dict[str, Tensor]:
        return self._state


class Guard(Stateful):
    """What :func:`guard` gives. It stays in force, kept or not, until ``remove()``."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        *,
        patience: int = 8,
        levels: tuple[float, float] | None = None,
        group: ProcessGroup | None = None,
        save_to: str | PathLike[str] | None = None,
    ) -> None:
        optimizer = _innermost(optimizer)
        check_types("guard", nn.Module, A_MODEL, model=model)
        check_types("guard", Optimizer, "a torch.optim.Optimizer", optimizer=optimizer)
        check_types("guard", int, "an integer", patience=patience)
        if guard_of(optimizer) is not None:
            raise ValueError("guard: optimizer must have no guard yet; remove() the one it has")
        self._model, self._optimizer = model, optimizer
        if group is None:
            group = _group_for(model, self._parameters())
        options = (
            None if levels is None else levels_of("levels", levels),
            patience,
            _shards.group_name("guard", group),
        )
        self._report: Callable[[str], None] = warn
        self._hidden: list[tuple[Tensor, Tensor | None]] = []
        self._decision: bool | None = None
        self._depth = 0  # An optimizer's step may call that of its base class.
        self._backward_hooks = BackwardHooks(weakref.WeakMethod(self._observe))
        self._take_stock()
        self._core = classes._Guard(*self._outlined(), *options)
        self._core.keep(self._buffers())
        self._recorder = None if save_to is None else StepRecorder("guard", model, save_to)
        self._step_shift = 0.0  # From the count of steps to the number of the next.
        self._backward_hooks.follow(model, self._trained)

        self._handles = [
            optimizer.register_step_pre_hook(outside_graphs(self._before_step)),
            optimizer.register_step_post_hook(outside_graphs(self._after_step)),
        ]
        _guards[optimizer] = weakref.ref(self)
        _follow_grad_scalers()

    def __reduce__(self) -> tuple[Any, ...]:
        """A model may hold its guard. A copy keeps the history, and guards nothing."""
        return GuardCopy, (self.metrics(), self.state_dict())

    def metrics(self) -> dict[str, float]:
        """Counters for a logger, such as ``"rlguard/skipped_step"``, which is 1 if the last was.

        ``total_overflows`` counts a ``GradScaler``'s, which are no faults. ``total_near_alarms``
        counts the steps that were taken, but came close to being skipped.
        """
        return dict(self._core.metrics())

    def set_step(self, step: int) -> None:
        """Numbers the next step, so that reports count steps as the trainer does."""
        check_types("guard", int, "an integer", step=step)
        self._core.set_step(step)
        self._step_shift = step - self.metrics()["rlguard/total_steps"]

    def check_weights(self) -> None:
        """Raises :class:`FaultError` if a weight is not finite. All ranks call it together."""
        self._check_weights(self._weights())

    def remove(self) -> None:
        """Takes all hooks off."""
        for handle in self._handles:
            handle.remove()
        self._backward_hooks.remove()
        if self._recorder is not None:
            self._recorder.remove()
        if guard_of(self._optimizer) is self:
            del _guards[self._optimizer]

    def _parameters(self) -> list[Tensor]:
        return [p for group in self._optimizer.param_groups for p in group["params"]]

    def _weights(self) -> list[tuple[str, Tensor]]:
        places = [(f"parameters[{k}]", p) for k, p in enumerate(self._parameters())]
        return distinct([*unwrapped(self._model).named_parameters(), *places])

    def _buffers(self) -> list[Tensor]:
        buffers = (x for module in self._with_buffers for x in module._buffers.values())
        return [x for x in buffers if type(x) is Tensor]

    def _shapes_now(self) -> dict[int, tuple[int, ...]]:
        """The whole ones, so that any rank's state serves every rank."""
        return {
            id(p): () if is_lazy(p) else (*p.shape, 1 + p.is_complex()) for p in self._parameters()
        }

    def _take_stock(self) -> None:
        self._shapes = self._shapes_now()
        named = {id(p): (name, p) for name, p in self._weights()}
        self._trained = [named[key] for key in self._shapes]
        modules = list(self._model.modules())
        self._with_buffers = [module for module in modules if module._buffers]
        self._joinable = [module for module in modules if "_join_config" in vars(module)]

    def _outlined(self) -> tuple[list[str], list[Tensor]]:
        outline = torch.empty((), device=self._trained[0][1].device)
        return [name for name, _ in self._trained], list(map(outline.expand, self._shapes.values()))

    def _follow_parameters(self) -> None:
        """They may have been added, unfrozen or resized since the last step."""
        if list(self._shapes_now().items()) != list(self._shapes.items()):
            self._take_stock()
            self._core.follow(*self._outlined())
        self._backward_hooks.follow(self._model, self._trained)

    def _refuse_uneven_steps(self) -> None:
        for join in (vars(module)["_join_config"] for module in self._joinable):
            if join.enable and not join.throw_on_early_termination:
                raise ValueError(
                    "guard: all ranks must take every step, so DDP's join() cannot be used; give "
                    "each rank as many batches, or pass throw_on_early_termination=True"
                )

    def _observe(self, name: str, gradient: Tensor, is_first: bool) -> None:
        self._depth = 0
        self._core.observe(name, _elements(gradient), is_first)

    def _check_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        # Quantized and offloaded weights have no plain values to read.
        plain = {
            name: part
            for name, weight in weights
            if not is_lazy(weight)
            and type(part := _elements(weight.detach())) is Tensor
            and part.dtype in _FLOATING
            and not part.is_meta
        } or {"weights": torch.empty(0)}
        self._core.check_weights(list(plain), list(plain.values()))
        self._pass_on_news(self._report)

    def _passes(self, loss_scale: Tensor | None = None) -> bool:
        self._refuse_uneven_steps()
        self._follow_parameters()
        before = self.metrics() if self._recorder is not None else {}
        gradients = [None if p.grad is None else _elements(p.grad) for _, p in self._trained]
        if (due := self._core.judge(gradients, loss_scale)) != _NO_WEIGHTS:
            self._check_weights(self._trained if due == _TRAINED_WEIGHTS else self._weights())
        passes = bool(self._core.conclude(self._buffers()))
        try:
            self._pass_on_news(self._report)
        finally:
            if self._recorder is not None:
                overflows = "rlguard/total_overflows"  # Of a GradScaler, and no fault.
                if not passes and self.metrics()[overflows] == before[overflows]:
                    self._recorder.save(int(before["rlguard/total_steps"] + self._step_shift))
                self._recorder.forget()
        return passes

    @contextmanager
    def _judged_ahead(self, scaler: torch.amp.GradScaler | None) -> Iterator[None]:
        """For code that decides for itself whether to call the optimizer."""
        earlier = self._decision
        if earlier is None:
            one = torch.ones((), device=self._trained[0][1].device)
            scales = scaler is not None and scaler.is_enabled()
            self._decision = self._passes(scaler.scale(one) if scaler and scales else None)
        try:
            yield
        finally:
            self._decision = earlier

    def _hide_faulty_gradients(self) -> None:
        """An optimizer leaves a parameter that has no gradient, and its state, as they are."""
        if not (self._passes() if self._decision is None else self._decision):
            self._hidden = [(p, p.grad) for _, p in self._trained]
            for parameter, _ in self._hidden:
                parameter.grad = None

    def _before_step(self, _: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        closure = args[1] if len(args) > 1 else kwargs.get("closure")

        def guarded_closure() -> Any:
            loss = closure()  # type: ignore[misc]
            self._hide_faulty_gradients()
            return loss

        if self._depth == 0 and not callable(closure):
            self._hide_faulty_gradients()
        elif self._depth == 0 and len(args) > 1:
            args = (args[0], guarded_closure, *args[2:])
        elif self._depth == 0:
            kwargs = kwargs | {"closure": guarded_closure}
        self._depth += 1
        return args, kwargs

    def _after_step(self, *_: object) -> None:
        self._depth = max(self._depth - 1, 0)
        while self._depth == 0 and self._hidden:
            parameter, gradient = self._hidden.pop()
            if parameter.grad is None:
                parameter.grad = gradient


def guard(
    model: nn.Module,
    optimizer: Optimizer,
    *,
    patience: int = 8,
    levels: tuple[float, float] | None = None,
    group: ProcessGroup | None = None,
    save_to: str | PathLike[str] | None = None,
) -> Guard:
    """Makes ``optimizer.step()`` do nothing when a gradient is nonfinite or corrupt.

    The culprit is named in a :class:`FaultWarning`. A gradient is corrupt if it lies far outside
    its tensor's history, which takes 32 steps to learn. A lasting fault, or a weight that is not
    finite, raises :class:`FaultError`.

    model: It gives the weights their names. Pass several networks in an ``nn.ModuleDict``.
    patience: The run stops after so many corrupt steps in a row, or 16 more of nonfinite ones.
    levels: The multiples of a gradient's limit at which its step is counted as a near alarm, and
        skipped. By default they are (0.8, 1). With (1e9, 1e9), little but NaN and infinity is.
    group: Its ranks all call this, and skip together. By default they are the model's ranks, or
        else the whole world.
    save_to: A folder for the first skipped step, which is run again under :func:`explain`. Only
        calls of ``model(...)`` itself are saved.
    """
    return Guard(model, optimizer, patience=patience, levels=levels, group=group, save_to=save_to)
