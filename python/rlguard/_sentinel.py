"""Watches gradients for the finite garbage that faulty hardware makes, and for NaN."""

from __future__ import annotations

import logging
import numbers
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

from torch import Tensor, nn

from rlguard import _shards
from rlguard._health import Health
from rlguard._hooks import CommunicationHook, Watch, before_reduction
from rlguard._library import classes
from rlguard._parameters import Parameters, distinct, named
from rlguard._stateful import Stateful, check_types
from rlguard._verdict import Verdict

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.nn.parallel import DistributedDataParallel

_logger = logging.getLogger("rlguard")


def levels_of(name: str, pair: Any) -> list[float]:
    items = pair if isinstance(pair, tuple | list) else ()
    if len(items) != 2 or not all(isinstance(item, numbers.Real) for item in items):
        raise TypeError(f"Sentinel: {name} must be a (warning, fault) pair, but got {pair!r}")
    return [float(item) for item in items]


class Sentinel(Stateful):
    """Keeps a history of each parameter's gradient, and judges each step against it.

    ``mode`` is ``"off"``; ``"log"``; ``"skip"``, which also zeroes a faulty step's gradients;
    ``"raise"``; or ``"debug"``, which raises and logs every step. By default it is the variable
    ``RLGUARD_SENTINEL``, or else ``"log"``. Reports go to the logger ``rlguard``.

    ``levels`` are the rule's thresholds of a warning and of a fault. After ``patience`` finite
    faults a change of scale becomes the baseline, and garbage raises :class:`FaultError` in any
    mode. All ranks of ``group`` get the same verdict; for DTensors it is by default the ranks that
    hold them. Given a module, it follows that module's parameters when they are replaced, as by
    FSDP.
    """

    def __init__(
        self,
        named_parameters: Parameters,
        *,
        mode: Literal["off", "log", "skip", "raise", "debug"] | None = None,
        rule: Literal["shape", "npu_peak", "npu_norm"] = "shape",
        levels: tuple[float, float] | None = None,
        jump_levels: tuple[float, float] = (5e3, 1e5),
        window: int = 4096,
        warmup: int | None = None,
        patience: int = 8,
        group: ProcessGroup | None = None,
    ) -> None:
        check_types("Sentinel", str, "a string", mode="" if mode is None else mode, rule=rule)
        check_types(
            "Sentinel", int, "an integer", window=window, warmup=warmup or 0, patience=patience
        )
        self._parameters = distinct(named("Sentinel", "parameters", named_parameters))
        self._module = named_parameters if isinstance(named_parameters, nn.Module) else None
        self._has_checked = False
        if group is None:
            group = self._group_of_shards()
        self._has_group = group is not None
        self._core = classes._Sentinel(
            [name for name, _ in self._parameters],
            [_shards.local(tensor) for _, tensor in self._parameters],
            mode,
            rule,
            None if levels is None else levels_of("levels", levels),
            levels_of("jump_levels", jump_levels),
            window,
            warmup,
            patience,
            _shards.group_name("Sentinel", group),
        )

    def _group_of_shards(self) -> ProcessGroup | None:
        dtensors = [tensor for _, tensor in self._parameters if _shards.is_dtensor(tensor)]
        return _shards.group_of("Sentinel", dtensors) if dtensors else None

    def _join(self, group: ProcessGroup | None) -> None:
        if group is not None:
            self._core.join(_shards.group_name("Sentinel", group))
            self._has_group = True

    def _gradients(self) -> list[Tensor | None]:
        parameters = [parameter for _, parameter in self._parameters]
        if self._module is not None:
            now = list(self._module.parameters())
            if len(now) != len(parameters):
                raise ValueError(
                    f"Sentinel: the module must keep its {len(parameters)} parameters, "
                    f"but now has {len(now)}"
                )
            self._parameters = [
                (name, p) for (name, _), p in zip(self._parameters, now, strict=True)
            ]
            parameters = list(now)
            if not self._has_group:
                self._join(self._group_of_shards())
        gradients = [parameter.grad for parameter in parameters]
        if not self._has_checked and self._module is None and all(g is None for g in gradients):
            _logger.warning(
                "Sentinel: no parameter has a gradient; if they were replaced, pass the module"
            )
        self._has_checked = True
        return gradients

    @property
    def mode(self) -> str:
        """The mode in use."""
        return str(self._core.mode())

    def check(
        self,
        loss_scale: float | Tensor | None = None,
        *,
        gradients: Sequence[Tensor | None] | None = None,
    ) -> Verdict:
        """Judges this step's gradients; call it before clipping them.

        With a ``loss_scale``, which is what they are multiplied by, an overflow skips the step
        without an alarm. ``gradients`` stand in for each parameter's ``grad``. It waits for the
        device only in the modes ``"raise"`` and ``"debug"``.
        """
        kinds = (numbers.Real, Tensor, type(None))
        check_types("Sentinel", kinds, "a number or a tensor", loss_scale=loss_scale)
        if gradients is None:
            gradients = self._gradients()
        results = self._core.check(
            [None if gradient is None else _shards.local(gradient) for gradient in gradients],
            float(loss_scale) if isinstance(loss_scale, numbers.Real) else None,
            loss_scale if isinstance(loss_scale, Tensor) else None,
        )
        self._pass_on_news(_logger.warning)
        ok, warning, found_inf, health, record = results
        return Verdict(ok, warning, found_inf, Health(health), record)

    def flush(self) -> None:
        """Reports from a device come a step late. This waits for them."""
        self._core.flush()
        self._pass_on_news(_logger.warning)

    def observe(self, gradients: Parameters, *, replace: bool = False) -> None:
        """Scans named gradients now, for the next check.

        A parameter's name makes it that parameter's gradient, and any other an activation's. With
        ``replace``, what was observed under those names since the last check no longer counts.
        """
        pairs = named("Sentinel", "gradients", gradients)
        tensors = [_shards.local(gradient) for _, gradient in pairs]
        self._core.observe([name for name, _ in pairs], tensors, bool(replace))

    def set_step(self, step: int) -> None:
        """Numbers the next check, so that reports count steps as the trainer does."""
        check_types("Sentinel", int, "an integer", step=step)
        self._core.set_step(step)

    def watch(self, module: nn.Module, layers: type | tuple[type, ...] | None = None) -> Watch:
        """Observes activation gradients, so that a fault names the layer where backward went bad.

        ``layers`` are the classes of the submodules to watch; by default, those with no children.
        """
        check_types("Sentinel", nn.Module, "a module", module=module)
        chosen = [
            (name, layer)
            for name, layer in module.named_modules()
            if (
                not any(True for _ in layer.children())
                if layers is None
                else isinstance(layer, layers)
            )
        ]
        if not chosen:
            raise ValueError(f"Sentinel: layers must match a submodule, but got {layers}")
        return Watch(self.observe, [] if self.mode == "off" else chosen)

    def watch_ddp(
        self, ddp: DistributedDataParallel, state: Any = None, hook: CommunicationHook | None = None
    ) -> None:
        """Scans each bucket before it is reduced, so that a fault names its own rank.

        This takes the model's one communication hook; give any of your own as ``state`` and
        ``hook``. A Sentinel without a group takes the model's.
        """
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

        check_types(
            "Sentinel", nn.parallel.DistributedDataParallel, "a DistributedDataParallel", ddp=ddp
        )
        if not self._has_group:
            self._join(ddp.process_group)
        if hook is None:
            state, hook = ddp.process_group, allreduce_hook
        names = {id(parameter): name for name, parameter in self._parameters}
        ddp.register_comm_hook(state, before_reduction(self.observe, names, hook))
