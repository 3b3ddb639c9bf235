"""The image kernel's reference, in plain torch."""

from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from tritonops._core.augment import Augment, changes_colour, middle_corner, overhangs
from tritonops._core.convert import channel_axis, narrows, working_dtype
from tritonops._core.dtypes import BITS, ELEMENTS
from tritonops._core.fitting import fitted
from tritonops._core.layout import layout_of
from tritonops._core.pixels import image_size
from tritonops._ops.copy.converting import normalised, rearranged
from tritonops._ops.images.colours import recoloured
from tritonops._ops.images.draws import Draw, draw, draw_windows, more_bits
from tritonops._ops.images.frames import as_rgb_floats, resized_rgb, skips_pixels
from tritonops._ops.images.recipe import Recipe
from tritonops._ops.images.resizing import resized, resized_windows, spread
from tritonops._ops.sampling.random import stream_key
from tritonops._runtime.backend import on_host as may_read
from tritonops._runtime.internals.dispatch import assert_on_device
from tritonops._runtime.upload import is_readable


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
    given, recipe = batch, recipe.on(batch.dtype)
    convert, augment, *_ = recipe
    key = stream_key(generator[0], generator[1]) if augment and generator is not None else None
    if convert:
        bits = None
        if augment and (augment.scale or changes_colour(augment)):
            bits = more_bits(augment, cast(Tensor, key), positions, stream)
        batch = arranged(batch, recipe, bits, on_host)
    fill = convert.fill if convert else 0
    if augment and augment.crop and key is None:
        corner = middle_corner(augment, convert, image_size(layout_of(given), convert))
        batch = _middle(batch, augment, corner, fill)
        batch = batch if convert else batch.clone(memory_format=torch.contiguous_format)
    elif augment:
        drawn = draw(augment, batch.shape[-2:], key, positions, stream)
        batch = _windows(batch, augment, drawn, fill)
    if convert:
        batch = finished(batch, recipe, given.dtype)
    if augment and augment.cutout:
        rows, columns = (
            torch.arange(size, device=batch.device) - start[:, None]
            for size, start in zip(batch.shape[-2:], (drawn.cut_top, drawn.cut_left))
        )
        rows, columns = ((at >= 0) & (at < augment.cutout) for at in (rows, columns))
        rows = rows if drawn.cuts is None else rows & drawn.cuts[:, None]
        batch = zeroed(batch, spread(rows, batch, -2) & spread(columns, batch, -1))
    return batch


def arranged(
    batch: Tensor, recipe: Recipe, bits: Tensor | None = None, on_host: bool = False
) -> Tensor:
    """All that comes before an Augment's shift. `bits` draw its resized window and its colours."""
    (convert, augment, *_), was_real, windows = recipe, batch.is_floating_point(), None
    assert convert
    floats = convert.dtype.is_floating_point or was_real or recipe.rounds
    working = working_dtype(convert, batch.dtype) if floats else torch.int64
    image, were_bytes = image_size(layout_of(batch), convert), batch.dtype == torch.uint8
    if convert.pixel_format and not changes_colour(augment) and skips_pixels(batch, convert, image):
        batch = source = rearranged(resized_rgb(batch, convert, image), convert, working)
    else:
        batch = as_rgb_floats(batch, convert) if convert.pixel_format else batch
        batch = source = rearranged(batch, convert, working)
        batch = resized(batch, convert, working) if convert.size else batch
    if augment and bits is not None and augment.scale:
        windows = draw_windows(augment, batch.shape[-2:], bits)
        batch = resized_windows(
            batch, windows, augment.crop, convert.interpolation, working, on_host
        )
    stays_bytes = convert.dtype == torch.uint8 or changes_colour(augment)
    if convert.interpolation == "bicubic" and were_bytes and stays_bytes:
        batch = batch.clamp(0, 255)  # it overshoots at edges
    if augment and bits is not None and changes_colour(augment):
        dim, is_grey = channel_axis(convert, batch.dim()), batch.dim() == 3
        batch, stored = (x[:, None] if is_grey else x.movedim(dim, 1) for x in (batch, source))
        batch = recoloured(batch, stored, windows, augment, bits, working, not was_real)
        batch = batch[:, 0] if is_grey else batch.movedim(1, dim)
    if recipe.rounds:
        batch = (batch + 0.5).floor_()
    if convert.fill:
        batch = batch.to(working)
    if convert.size and convert.fit == "letterbox":
        (height, top), (width, left) = fitted(convert, *image)
        bottom, right = convert.size[0] - height - top, convert.size[1] - width - left
        batch = F.pad(batch, (left, right, top, bottom), value=convert.fill)
    return batch


def finished(batch: Tensor, recipe: Recipe, given: torch.dtype) -> Tensor:
    """Normalised and cast, in new memory. The samples were of the dtype `given`."""
    convert = recipe.convert
    assert convert
    if narrows(ELEMENTS[given], ELEMENTS[convert.dtype]) and batch.numel():
        _check_fits(batch, given, convert.dtype)
    return normalised(batch, convert, recipe.mean, recipe.std)


def _check_fits(batch: Tensor, given: torch.dtype, dtype: torch.dtype) -> None:
    least, most, real = torch.iinfo(dtype).min, torch.iinfo(dtype).max, batch.is_floating_point()
    if real:
        batch = batch.to(torch.float64 if batch.itemsize == 8 else torch.float32)
    elif not given.is_signed:  # a uint64 that int64 cannot hold turns negative
        batch, least = batch.long(), 0
    low, high = batch.aminmax()
    if may_read(batch.device) and is_readable(batch):
        for value in low.item(), high.item():
            if not least - 1 < value < most + 1:
                fault = f"the value {value} is out of range for its Convert's dtype, {dtype}"
                raise ValueError(f"{fault}; give one that holds it")
        return
    if real:
        fits = (low.trunc() >= float(least)) & (high < float(most + 1))
    else:
        fits = (low.long() >= least) & (high.long() <= min(most, 2**63 - 1))
    assert_on_device(fits, "a value is out of range for its Convert's dtype")


def zeroed(batch: Tensor, where: Tensor) -> Tensor:
    """`masked_fill` with zero, for any real dtype."""
    return batch.view(BITS[batch.itemsize]).masked_fill(where, 0).view(batch.dtype)


def _middle(batch: Tensor, augment: Augment, corner: list[int], fill: float) -> Tensor:
    if any(overhangs(augment, batch.shape[-2:])):
        top, left = (torch.full((1,), start, device=batch.device) for start in corner)
        return _windows(batch, augment, Draw(top, left, top != top), fill)
    return batch.narrow(-2, corner[0], augment.crop[0]).narrow(-1, corner[1], augment.crop[1])


def _windows(batch: Tensor, augment: Augment, drawn: Draw, fill: float) -> Tensor:
    flips = {-1: drawn.flip} if augment.flip else {}
    flips |= {-2: drawn.upside_down} if augment.flip_vertical else {}
    if not augment.shift and (augment.scale or not augment.crop):
        bits = batch.view(BITS[batch.itemsize])
        for dim, chosen in flips.items():
            bits = torch.where(spread(chosen[:, None], batch, dim), bits.flip(dim), bits)
        return bits.view(batch.dtype)
    pads = overhangs(augment, batch.shape[-2:])
    for dim, start in ((-2, drawn.top), (-1, drawn.left)):
        size, shape = batch.shape[dim], list(batch.shape)
        shape[dim] = augment.crop[dim] if augment.crop else size
        steps = torch.arange(shape[dim], device=batch.device)
        if dim in flips:
            steps = torch.where(flips[dim][:, None], steps.flip(0), steps)
        at = spread(start[:, None] + steps, batch, dim)
        if augment.padding == "reflect":
            at = torch.minimum(at.abs(), 2 * (size - 1) - at.abs())
        inside = at.clamp(0, size - 1)
        batch = batch.view(BITS[batch.itemsize]).gather(dim, inside.expand(shape)).view(batch.dtype)
        if augment.padding == "zeros" and pads[dim]:
            batch = batch.masked_fill(at != inside, fill) if fill else zeroed(batch, at != inside)
    return batch
