"""Resizing in plain torch, and its gradient.

Torch's own does the usual cases. The others go axis by axis, as sums over *taps*: the source places
of each result, with their weights.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tritonops._core.convert import Convert
from tritonops._core.fitting import fitted

Tap = tuple[Tensor, Tensor | None]


def resized(batch: Tensor, convert: Convert, working: torch.dtype) -> Tensor:
    """`batch` scaled for the Convert's size, and cut to it. A letterbox still lacks its bars."""
    assert convert.size
    image, fits = batch.shape[-2:], fitted(convert, *batch.shape[-2:])
    by_taps = convert.interpolation == "nearest" or _mostly_cut(fits, convert.size)
    if not by_taps:
        batch = _interpolated(batch, [n for n, _ in fits], convert.interpolation, working)
    for dim in (-2, -1) if image[0] > image[1] else (-1, -2):  # first the axis that is cut
        scaled, margin = fits[dim]
        first, count = (-margin, convert.size[dim]) if convert.fit == "crop" else (0, scaled)
        if by_taps:
            at = torch.arange(count, device=batch.device)[None] + first
            taps = taps_of(convert.interpolation, at, image[dim], image[dim], scaled, working)
            batch = _summed(batch, dim, taps, working)
        else:
            batch = batch.narrow(dim, first, count)
    return batch


def resized_windows(
    batch: Tensor,
    windows: Sequence[Tensor],
    size: tuple[int, int],
    interpolation: str,
    working: torch.dtype,
    on_host: bool,
) -> Tensor:
    """Each sample's own window, of this top, left, height and width, at `size`."""
    if on_host and interpolation != "nearest":
        out = batch.new_empty(*batch.shape[:-2], *size, dtype=working)
        for i, (top, left, height, width) in enumerate(zip(*(x.tolist() for x in windows))):
            window = batch[i : i + 1, ..., top : top + height, left : left + width]
            out[i : i + 1] = _interpolated(window, size, interpolation, working)
        return out
    for dim, start, extent in zip((-2, -1), windows, windows[2:]):
        at = torch.arange(size[dim], device=batch.device)[None]
        taps = taps_of(interpolation, at, extent[:, None], batch.shape[dim], size[dim], working)
        batch = _summed(batch, dim, ((start[:, None] + i, w) for i, w in taps), working)
    return batch


def resizing_gradient(grad: Tensor, convert: Convert, image: Any) -> Tensor:
    """For an `image` of this height and width."""
    assert convert.size
    fits, symbolic = fitted(convert, *image), any(isinstance(n, torch.SymInt) for n in image)
    if convert.interpolation == "bilinear" and not (symbolic or _mostly_cut(fits, convert.size)):
        (height, top), (width, left) = fits
        bottom, right = convert.size[0] - height - top, convert.size[1] - width - left
        planes = F.pad(grad.flatten(0, -3)[:, None], (-left, -right, -top, -bottom))
        planes = torch.ops.aten.upsample_bilinear2d_backward(
            planes, [height, width], [planes.shape[0], 1, *image], False
        )
        return planes.reshape(*grad.shape[:-2], *image)
    for dim in (-1, -2) if image[0] > image[1] else (-2, -1):
        shape, source, (scaled, margin) = list(grad.shape), image[dim], fits[dim]
        at = torch.arange(shape[dim], device=grad.device)[None] - margin
        inside, shape[dim] = grad.where(spread((at >= 0) & (at < scaled), grad, dim), 0), source
        grad, at = grad.new_zeros(shape), at.clamp(0, scaled - 1)
        for index, weight in taps_of(convert.interpolation, at, source, source, scaled, grad.dtype):
            part = inside if weight is None else inside * spread(weight, grad, dim)
            grad = grad.index_add(dim, index[0], part)
    return grad


def _mostly_cut(fits: list[tuple[int, int]], size: tuple[int, int]) -> bool:
    """Whether the whole scaled image, which torch would make, is much larger than the result."""
    return fits[0][0] * fits[1][0] > 2 * size[0] * size[1]


def _interpolated(batch: Tensor, size: Any, interpolation: str, working: torch.dtype) -> Tensor:
    if interpolation != "bilinear" and size[1] == 1 and size[0] != 1:
        # Torch's CPU code gives a single column the same value in every row.
        return _interpolated(batch.mT, size[::-1], interpolation, working).mT
    planes = batch.to(working) if batch.dim() == 4 else batch.to(working).flatten(0, -3)[:, None]
    if planes.numel():
        mode = "bicubic" if interpolation == "bicubic" else "bilinear"
        planes = F.interpolate(planes, size, mode=mode, antialias=interpolation != "bilinear")
    return planes.reshape(*batch.shape[:-2], *size)


def spread(values: Tensor, batch: Tensor, dim: int) -> Tensor:
    """A row of values for each sample, or one for all, as it broadcasts along `dim` of `batch`."""
    shape = [values.shape[0]] + [1] * (batch.dim() - 1)
    shape[dim] = values.shape[1]
    return values.view(shape)


def _summed(batch: Tensor, dim: int, taps: Iterator[Tap], working: torch.dtype) -> Tensor:
    total, shape = None, list(batch.shape)
    for index, weight in taps:
        shape[dim] = index.shape[1]
        part = batch.gather(dim, spread(index, batch, dim).expand(shape))
        if weight is None:
            return part
        part = part.to(working) * spread(weight, batch, dim)
        total = part if total is None else total + part
    assert total is not None
    return total


def taps_of(
    interpolation: str, at: Tensor, source: Any, most: int, scaled: int, working: torch.dtype
) -> Iterator[Tap]:
    """For the places `at` among `scaled`, of `source` places, which are at `most` so many."""
    working = torch.float32 if interpolation == "nearest" else working
    last = torch.zeros_like(at) + source - 1
    ratio = (last + 1).to(working) / torch.full_like(last, scaled, dtype=working)
    centre = ratio * (at.to(working) + 0.5)
    if interpolation == "nearest":
        yield centre.long().minimum(last), None
    elif interpolation == "bilinear":
        exact = (centre - 0.5).clamp(min=0)
        low = exact.long().minimum(last)
        yield low, 1 - (exact - low)
        # An axis that keeps its size has no neighbour, whose NaN would get past a weight of 0.
        yield (low + (ratio != 1)).minimum(last), exact - low
    else:
        reach, radius = ratio.clamp(min=1), 2 if interpolation == "bicubic" else 1
        support = (radius * reach).where(ratio != 1, 0.5)
        first = (centre - support + 0.5).long().clamp(min=0)
        end = (centre + support + 0.5).long().minimum(last + 1)
        count = 2 * radius * -(-int(most) // int(scaled)) + 1
        places = first + torch.arange(count, device=at.device)[:, None, None]
        x = ((places - centre + 0.5).abs() / reach).clamp(max=radius)
        cubic = torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2)
        weights = (cubic if radius == 2 else 1 - x) * (places < end)
        yield from zip(places.minimum(end - 1), weights / weights.sum(0))
