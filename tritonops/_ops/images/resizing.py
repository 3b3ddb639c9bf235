"""Resizing in plain torch, and its gradient."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tritonops._core.convert import Convert
from tritonops._ops.images.recipe import fitted


def resized(batch: Tensor, convert: Convert, working: torch.dtype) -> Tensor:
    """`batch` with its last two axes at the Convert's size, in the `working` dtype."""
    assert convert.size
    fits, image = fitted(convert, *batch.shape[-2:]), batch.shape[-2:]
    (height, top), (width, left) = fits
    if height * width > 2 * convert.size[0] * convert.size[1]:  # most of it would be cut off
        batch = batch.to(working)
        for dim, source, fit, size in zip((-2, -1), image, fits, convert.size):
            taps = _taps(dim, source, *fit, size, batch)
            batch = sum(batch.index_select(dim, at) * weight for at, weight in taps)
        return batch
    planes = F.interpolate(
        batch.to(working).flatten(0, -3)[:, None], (height, width), mode="bilinear"
    )
    if convert.fit != "stretch":  # a negative margin cuts
        bottom, right = convert.size[0] - height - top, convert.size[1] - width - left
        planes = F.pad(planes, (left, right, top, bottom))
    return planes.reshape(*batch.shape[:-2], *convert.size)


def resizing_gradient(grad: Tensor, convert: Convert, image: Any) -> Tensor:
    """For an `image` of this height and width."""
    for dim, source, (scaled, margin) in zip((-2, -1), image, fitted(convert, *image)):
        shape, size = list(grad.shape), grad.shape[dim]
        at = _along(dim, torch.arange(size, device=grad.device) - margin)
        inside, shape[dim] = grad.where((at >= 0) & (at < scaled), 0), source
        grad = grad.new_zeros(shape)
        for index, weight in _taps(dim, source, scaled, margin, size, grad):
            grad = grad.index_add(dim, index, inside * weight)
    return grad


def _along(dim: int, vector: Tensor) -> Tensor:
    return vector[:, None] if dim == -2 else vector


def _taps(
    dim: int, source: int, scaled: int, margin: int, size: int, like: Tensor
) -> list[tuple[Tensor, Tensor]]:
    """The two source places of each of `size` results, with their weights."""
    at = (torch.arange(size, device=like.device) - margin).to(like.dtype)
    ratio = like.new_full((), source) / scaled
    exact = (ratio * (at + 0.5) - 0.5).clamp(min=0)
    low = exact.long().clamp(max=source - 1)
    # An axis that keeps its size has no neighbour, whose NaN would get past a weight of 0.
    high, weight = (low + (ratio != 1)).clamp(max=source - 1), _along(dim, exact - low)
    return [(low, 1 - weight), (high, weight)]
