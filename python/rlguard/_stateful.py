"""What the wrappers of the C++ classes share."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from torch import Tensor

from rlguard._library import FaultError


def check_types(owner: str, kind: type | tuple[type, ...], text: str, **arguments: Any) -> None:
    for name, value in arguments.items():
        if not isinstance(value, kind):
            raise TypeError(f"{owner}: {name} must be {text}, but got {type(value).__name__}")


class Stateful:
    """Holds an object of ``torch.classes.rlguard``."""

    _core: Any

    def __getstate__(self) -> NoReturn:
        raise TypeError(f"{type(self).__name__} cannot be pickled or copied; use its state_dict()")

    def _pass_on_news(self, report: Callable[[str], None]) -> None:
        messages, fault = self._core.news()
        for message in messages:
            report(message)
        if fault is not None:
            raise FaultError(fault)

    def state_dict(self) -> dict[str, Tensor]:
        """Copies of the state on the CPU, with the format's ``version`` and a ``checksum``."""
        return dict(self._core.state_dict())

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Refuses a damaged or mismatched state, and then changes nothing."""
        check_types(type(self).__name__, Mapping, "a mapping", state=state)
        tensors = {k: v for k, v in state.items() if isinstance(k, str) and isinstance(v, Tensor)}
        self._core.load_state_dict(tensors)
