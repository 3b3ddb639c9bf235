"""Loaders and buffers."""

from tritonops.data._collate import collate
from tritonops.data._loader import DeviceDataLoader

__all__ = ["DeviceDataLoader", "collate"]
