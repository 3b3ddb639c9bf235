"""Cameras' formats as RGB, in plain torch."""

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor

from tritonops._core.convert import Convert
from tritonops._core.fitting import fitted
from tritonops._core.pixels import FULL_PLANES, rgb_weights
from tritonops._ops.images.resizing import taps_of


def _planes(batch: Tensor, pixel_format: str | None) -> Sequence[Tensor]:
    if pixel_format == "yuyv":
        return batch[..., 0], batch[..., 0::2, 1], batch[..., 1::2, 1]
    if pixel_format == FULL_PLANES:
        return batch.unbind(-3)
    y, rest = batch.tensor_split([batch.shape[-2] // 3 * 2], -2)
    if pixel_format == "i420":
        return y, *rest.reshape(*y.shape[:-2], 2, y.shape[-2] // 2, y.shape[-1] // 2).unbind(-3)
    return y, rest[..., 0::2], rest[..., 1::2]


def _rgb(y: Tensor, u: Tensor, v: Tensor, color: str) -> Tensor:
    rgb = y.new_empty(*y.shape[:-2], 3, *y.shape[-2:], dtype=torch.float32)
    rows, columns = (y.shape[dim] // max(u.shape[dim], 1) for dim in (-2, -1))
    lines, (y, u, v) = (u.shape[-2], rows), (plane.float() for plane in (y, u, v))
    for plane, (of_y, of_u, of_v, added) in zip(rgb.unbind(-3), rgb_weights(color)):
        chroma = (u * of_u).add_(v, alpha=of_v).add_(added)
        chroma = chroma.repeat_interleave(columns, -1) if columns > 1 else chroma
        luma, out = y.unflatten(-2, lines), plane.unflatten(-2, lines)
        torch.add(chroma[..., None, :], luma, alpha=of_y, out=out)
    return rgb.clamp_(0, 255)


def as_rgb_floats(batch: Tensor, convert: Convert) -> Tensor:
    """Float32 planes from 0 to 255."""
    y, u, v = _planes(batch, convert.pixel_format)
    return _rgb(y, u, v, convert.color)


def skips_pixels(batch: Tensor, convert: Convert, image: Sequence[int]) -> bool:
    """Whether resizing reads so few of the pixels that `resized_rgb` is quicker."""
    if not (batch.is_cpu and convert.size and convert.interpolation == "bilinear"):
        return False
    shown = (min(n, size) for (n, _), size in zip(fitted(convert, *image), convert.size))
    return not convert.flip_rows and 6 * prod(shown) < prod(image)


def resized_rgb(batch: Tensor, convert: Convert, image: Sequence[int]) -> Tensor:
    """As `resizing.resized` of `as_rgb_floats`, converting only the pixels that have a weight."""
    assert convert.size
    taps = []
    for (scaled, margin), source, size in zip(fitted(convert, *image), image, convert.size):
        at = torch.arange(min(scaled, size), device=batch.device) + max(-margin, 0)
        found = taps_of("bilinear", at, source, source, scaled, torch.float32)
        taps.append(
            [(index, weight) for index, weight in found if weight is not None and weight.any()]
        )
    planes, total = _planes(batch, convert.pixel_format), None
    for down, above in taps[0]:
        lines = [x.index_select(-2, down // (image[0] // x.shape[-2])) for x in planes]
        for across, beside in taps[1]:
            places = [
                (across // (image[1] // x.shape[-1])).expand(*x.shape[:-1], -1) for x in lines
            ]
            y, u, v = (x.gather(-1, index) for x, index in zip(lines, places))
            part = _rgb(y, u, v, convert.color).mul_(above[:, None] * beside)
            total = part if total is None else total.add_(part)
    assert total is not None
    return total
