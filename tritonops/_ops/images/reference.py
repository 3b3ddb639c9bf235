"""The image kernel's twin in plain torch."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from tritonops._core.augment import Augment, changes_colour
from tritonops._core.convert import Convert, fitted, working_dtype
from tritonops._core.dtypes import BITS
from tritonops._core.pixels import rgb_weights
from tritonops._ops.copy.converting import normalised, rearranged
from tritonops._ops.images.draws import Draw, draw, draw_colours, draw_windows, more_bits
from tritonops._ops.images.recipe import Recipe
from tritonops._ops.images.resizing import resized, resized_windows, spread
from tritonops._ops.sampling.random import stream_key


def apply_recipe(
    batch: Tensor,
    recipe: Recipe,
    generator: Tensor | None = None,
    positions: Any = None,
    stream: int = 0,
    on_host: bool = False,
) -> Tensor:
    """What `recipe` makes of `batch`.

    An Augment draws for `positions` from `generator`, or without one takes its middle crop.
    """
    convert, augment, mean, std = recipe.on(batch.dtype)
    key = stream_key(generator[0], generator[1]) if augment and generator is not None else None
    if convert:
        vary = None
        if augment and (augment.scale or changes_colour(augment)):
            bits = more_bits(augment, cast(Tensor, key), positions, stream)
            vary = partial(_varied, convert, augment, bits, batch.dtype, on_host)
        batch = arranged(batch, convert, vary)
    if augment and augment.crop and key is None:
        for dim, size in zip((-2, -1), augment.crop):
            batch = batch.narrow(dim, (batch.shape[dim] - size) // 2, size)
        batch = batch if convert else batch.clone(memory_format=torch.contiguous_format)
    elif augment:
        drawn = draw(augment, batch.shape[-2:], key, positions, stream)
        batch = _windows(batch, augment, drawn, convert.fill if convert else 0)
    if convert:
        batch = normalised(batch, convert, mean, std)
    if augment and augment.cutout:
        rows, columns = (
            torch.arange(size, device=batch.device) - start[:, None]
            for size, start in zip(batch.shape[-2:], (drawn.cut_top, drawn.cut_left))
        )
        rows, columns = ((at >= 0) & (at < augment.cutout) for at in (rows, columns))
        batch = zeroed(batch, spread(rows, batch, -2) & spread(columns, batch, -1))
    return batch


def arranged(batch: Tensor, convert: Convert, vary: Callable[..., Tensor] | None = None) -> Tensor:
    """All that comes before an Augment's shift. `vary` is its resized window and its colours."""
    was_real = batch.is_floating_point()
    floats = convert.dtype.is_floating_point or was_real
    working = working_dtype(convert, batch.dtype) if floats else torch.int64
    batch = _as_rgb(batch, convert) if convert.pixel_format else batch
    batch = rearranged(batch, convert, working)
    fits = fitted(convert, *batch.shape[-2:]) if convert.size else []
    batch = resized(batch, convert, working) if convert.size else batch
    batch = vary(batch) if vary else batch
    if batch.is_floating_point() and not floats:
        batch = batch + 0.5  # which the cast cuts off
    if convert.fill:
        batch = batch.to(working)
    if convert.size and convert.fit == "letterbox":
        (height, top), (width, left) = fits
        bottom, right = convert.size[0] - height - top, convert.size[1] - width - left
        batch = F.pad(batch, (left, right, top, bottom), value=convert.fill)
    return batch


def _as_rgb(batch: Tensor, convert: Convert) -> Tensor:
    """Float32 planes from 0 to 255."""
    if convert.pixel_format == "yuyv":
        y, u, v = batch[..., 0], batch[..., 0::2, 1], batch[..., 1::2, 1]
    else:
        y, rest = batch.tensor_split([batch.shape[-2] // 3 * 2], -2)
        u, v = rest[..., 0::2], rest[..., 1::2]
        if convert.pixel_format == "i420":
            u, v = rest.reshape(*y.shape[:-2], 2, *u.shape[-2:]).unbind(-3)
    rgb = y.new_empty(*y.shape[:-2], 3, *y.shape[-2:], dtype=torch.float32)
    luma, rows = y.float(), 1 if convert.pixel_format == "yuyv" else 2
    for plane, (of_y, of_u, of_v, added) in zip(rgb.unbind(-3), rgb_weights(convert.color)):
        chroma = (u * of_u + v * of_v + added).repeat_interleave(2, -1)[..., None, :]
        lines = u.shape[-2], rows
        torch.add(chroma, luma.unflatten(-2, lines), alpha=of_y, out=plane.unflatten(-2, lines))
    return rgb.clamp_(0, 255)


def _varied(
    convert: Convert,
    augment: Augment,
    bits: Tensor,
    given: torch.dtype,
    on_host: bool,
    batch: Tensor,
) -> Tensor:
    working = working_dtype(convert, given)
    if augment.scale and augment.crop:
        windows = draw_windows(augment, batch.shape[-2:], bits)
        batch = resized_windows(
            batch, windows, augment.crop, convert.interpolation, working, on_host
        )
    if not changes_colour(augment):
        return batch
    (matrix, added), full = (
        draw_colours(augment, bits, working),
        1 if given.is_floating_point else 255,
    )
    lead = len(batch), *[1] * (batch.dim() - 4)
    planes = batch.to(working).contiguous().split(1, -3)
    mixed = torch.addcmul(
        added.view(*lead, 1, 1, 1) * full, matrix[..., 0].view(*lead, 3, 1, 1), planes[0]
    )
    for i in (1, 2):
        mixed.addcmul_(matrix[..., i].view(*lead, 3, 1, 1), planes[i])
    return mixed.clamp_(0, full)


def zeroed(batch: Tensor, where: Tensor) -> Tensor:
    """`masked_fill` with zero, for any real dtype."""
    return batch.view(BITS[batch.itemsize]).masked_fill(where, 0).view(batch.dtype)


def _windows(batch: Tensor, augment: Augment, drawn: Draw, fill: float) -> Tensor:
    if not augment.shift and (augment.scale or not augment.crop):
        bits, flips = batch.view(BITS[batch.itemsize]), spread(drawn.flip[:, None], batch, -1)
        return torch.where(flips, bits.flip(-1), bits).view(batch.dtype) if augment.flip else batch
    for dim, start in ((-2, drawn.top), (-1, drawn.left)):
        size, shape = batch.shape[dim], list(batch.shape)
        shape[dim] = augment.crop[dim] if augment.crop else size
        steps = torch.arange(shape[dim], device=batch.device)
        if dim == -1:
            steps = torch.where(drawn.flip[:, None], steps.flip(0), steps)
        at = spread(start[:, None] + steps, batch, dim)
        if augment.padding == "reflect":
            at = torch.minimum(at.abs(), 2 * (size - 1) - at.abs())
        inside = at.clamp(0, size - 1)
        batch = batch.view(BITS[batch.itemsize]).gather(dim, inside.expand(shape)).view(batch.dtype)
        if augment.padding == "zeros" and augment.shift:
            batch = batch.masked_fill(at != inside, fill) if fill else zeroed(batch, at != inside)
    return batch
