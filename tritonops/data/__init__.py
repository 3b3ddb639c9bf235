"""Loaders and buffers."""

from tritonops.data._collate import collate
from tritonops.data._loader import DeviceDataLoader
from tritonops.data._replay import ReplayBuffer, Transitions, Windows

__all__ = ["DeviceDataLoader", "ReplayBuffer", "Transitions", "Windows", "collate"]
