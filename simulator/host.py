"""Launches on CPU tensors. One has ended when its call returns, and a fault is its error."""

import ctypes
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any

from simulator.build import address_of, load, torch_flags
from simulator.kernel import Counts, Launch, machine


@cache
def _allocator() -> ctypes.CDLL:
    """It tells the simulator where tensors begin and end."""
    return load("allocator.cpp", *torch_flags())


@cache
def _cpu() -> Any:
    return import_module("torch").device("cpu")


@dataclass(frozen=True)
class Host:
    """An H100 whose tensors are the CPU's."""

    def start(self) -> None:
        self.track_allocations(True)

    def track_allocations(self, on: bool) -> None:
        _allocator().track_allocations(ctypes.c_bool(on))

    def run(self, launch: Launch, stream: int) -> Counts:
        launch.find_region = address_of(_allocator().find_region)
        machine().run_grid(ctypes.byref(launch))
        if launch.fault:
            raise RuntimeError(launch.message.decode())
        return Counts(*launch.counts)

    def get_active_torch_device(self) -> Any:
        return _cpu()

    def get_current_device(self) -> None:
        """The index of the device, which a CPU tensor does not have."""

    def get_current_stream(self, device: None = None) -> int:
        return 0
