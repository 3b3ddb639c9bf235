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
    if _mostly_cut(fits, convert.size):
        for dim in (-2, -1) if image[0] > image[1] else (-1, -2):  # first the axis that is cut
            like = batch.new_empty(0, dtype=working)
            taps = _taps(dim, image[dim], *fits[dim], convert.size[dim], like)
            low, high = (batch.index_select(dim, at).to(working) * weight for at, weight in taps)
            batch = low + high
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
    assert convert.size
    fits = fitted(convert, *image)
    if not (any(isinstance(n, torch.SymInt) for n in image) or _mostly_cut(fits, convert.size)):
        (height, top), (width, left) = fits
        bottom, right = convert.size[0] - height - top, convert.size[1] - width - left
        planes = F.pad(grad.flatten(0, -3)[:, None], (-left, -right, -top, -bottom))
        planes = torch.ops.aten.upsample_bilinear2d_backward(
            planes, [height, width], [planes.shape[0], 1, *image], False
        )
        return planes.reshape(*grad.shape[:-2], *image)
    for dim in (-1, -2) if image[0] > image[1] else (-2, -1):
        shape, size, source, (scaled, margin) = (
            list(grad.shape),
            grad.shape[dim],
            image[dim],
            fits[dim],
        )
        at = _along(dim, torch.arange(size, device=grad.device) - margin)
        inside, shape[dim] = grad.where((at >= 0) & (at < scaled), 0), source
        grad = grad.new_zeros(shape)
        for index, weight in _taps(dim, source, scaled, margin, size, grad):
            grad = grad.index_add(dim, index, inside * weight)
    return grad


def _mostly_cut(fits: list[tuple[int, int]], size: tuple[int, int]) -> bool:
    """Whether the whole scaled image, which torch would make, is much larger than the result."""
    return fits[0][0] * fits[1][0] > 2 * size[0] * size[1]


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
