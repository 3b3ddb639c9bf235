"""Tensors that hold an object's state, which graphs and compiled code write in place."""

import torch
from torch import Tensor

from tritonops._core.layout import Layout, allocate, dense
from tritonops._runtime.internals.dispatch import mark_static


def static_tensor(layout: Layout) -> Tensor:
    """New memory that can be written in any mode, whichever it is made in."""
    if not torch.is_inference_mode_enabled():
        return allocate(layout)
    with torch.inference_mode(False):
        return allocate(layout)


def static_copy(device: torch.device, tensor: Tensor) -> Tensor:
    copied = static_tensor(dense(tensor.shape, tensor.dtype, device)).copy_(tensor)
    mark_static(copied)
    return copied
