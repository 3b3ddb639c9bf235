"""Loaders and buffers."""

from tritonops.data._collate import collate
from tritonops.data._loader.loader import DeviceDataLoader
from tritonops.data._loader.samplers import LabelSampler, UniformSampler, WeightedSampler
from tritonops.data._loader.stream import Stream
from tritonops.data._released import name_old_modules
from tritonops.data._replay.buffer import ReplayBuffer
from tritonops.data._replay_batches import Transitions, Windows

name_old_modules(
    _loader={"DeviceDataLoader": DeviceDataLoader},
    _replay={"ReplayBuffer": ReplayBuffer, "Transitions": Transitions, "Windows": Windows},
)

__all__ = [
    "DeviceDataLoader",
    "LabelSampler",
    "ReplayBuffer",
    "Stream",
    "Transitions",
    "UniformSampler",
    "WeightedSampler",
    "Windows",
    "collate",
]
