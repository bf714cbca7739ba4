"""Tells verl, which knows only accelerators, how to run its own workers on the CPU."""

import os
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.plugin.platform.platform_manager import PlatformRegistry
from verl.utils import import_utils


class _DeviceModule:
    """torch.cpu, with the memory statistics and controls of torch.cuda, which do nothing."""

    def __getattr__(self, name: str) -> Any:
        return getattr(torch.cpu, name, lambda *_, **__: 0)

    def current_device(self) -> str:
        return "cpu"

    def get_device_name(self) -> str:
        return "CPU"

    def mem_get_info(self) -> tuple[int, int]:
        return 1, 1


@PlatformRegistry.register(platform="cpu")
class Cpu(PlatformCUDA):
    """Ray is told that the node has GPUs, and hands them out as mere slots."""

    device_name = vendor_name = "cpu"

    @property
    def device_module(self) -> _DeviceModule:
        return _DeviceModule()

    def is_available(self) -> bool:
        return True

    def current_device(self) -> str:
        return "cpu"

    def communication_backend_name(self) -> str:
        return "gloo"

    def nvtx_range(self, msg: str) -> nullcontext[None]:
        return nullcontext()

    def _do_nothing(self, *_: object) -> None:
        pass

    set_device = synchronize = empty_cache = set_allocator_settings = _do_nothing


os.environ |= {"VERL_PLATFORM": "cpu", "VERL_ENGINE_DEVICE": "cuda"}
_init_process_group = dist.init_process_group
# verl asks for "cpu:gloo" and then once more for its own device, which torch refuses.
dist.init_process_group = lambda backend, **options: _init_process_group("gloo", **options)
# verl keeps the reference model in pinned memory, which needs a driver.
torch.Tensor.pin_memory = lambda tensor: tensor
# If TRL is installed, verl imports a class from it that today's TRL lacks.
import_utils.is_trl_available = lambda: False
