"""The image kernel's twin in plain torch. Its draws are the kernel's, bit for bit."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritonops._core.augment import Augment
from tritonops._core.convert import Convert, working_dtype
from tritonops._core.dtypes import BITS
from tritonops._ops.copy.converting import normalised, rearranged
from tritonops._ops.images.recipe import CROP, CUTOUT, SHIFT, STREAM_BITS, WORDS, Recipe
from tritonops._ops.images.resizing import resized
from tritonops._ops.sampling.random import random_bits, stream_key


class Draw(NamedTuple):
    """Vectors with an entry for each sample, as tensors or arrays."""

    top: Any  # of the window in the image
    left: Any
    flip: Any
    cut_top: Any  # of the cutout in the window
    cut_left: Any


def draw(augment: Augment, image: Any, key: Any, positions: Any, stream: int) -> Draw:
    """The draws of the samples at `positions`, an int64 tensor or array."""
    counter = positions * WORDS + ((stream + 1) << STREAM_BITS)

    def below(bits: Any, rows: int, columns: int) -> tuple[Any, Any]:
        return ((bits >> 33) & 0x7FFFFFFF) * rows >> 31, ((bits >> 1) & 0x7FFFFFFF) * columns >> 31

    (height, width), shift, side = augment.crop or image, augment.shift, augment.cutout
    bits = random_bits(key, counter + SHIFT)
    top, left = (offset - shift for offset in below(bits, 2 * shift + 1, 2 * shift + 1))
    if augment.crop:
        corners = image[0] - height + 1, image[1] - width + 1
        corner = below(random_bits(key, counter + CROP), *corners)
        top, left = top + corner[0], left + corner[1]
    cut = None, None
    if side:
        cut = below(random_bits(key, counter + CUTOUT), height - side + 1, width - side + 1)
    return Draw(top, left, bits & int(augment.flip) == 1, *cut)


def apply_recipe(
    batch: Tensor,
    recipe: Recipe,
    generator: Tensor | None = None,
    positions: Tensor | None = None,
    stream: int = 0,
) -> Tensor:
    """What `recipe` makes of `batch`. An Augment draws for `positions` from `generator`."""
    convert, augment = recipe.convert, recipe.augment
    if convert:
        batch = arranged(batch, convert)
    if augment:
        assert generator is not None
        key = stream_key(generator[0], generator[1])
        drawn = draw(augment, batch.shape[-2:], key, positions, stream)
        batch = _windows(batch, augment, drawn)
    if convert:
        batch = normalised(batch, convert, recipe.mean, recipe.std)
    if augment and augment.cutout:
        rows, columns = (
            torch.arange(size, device=batch.device) - start[:, None]
            for size, start in zip(batch.shape[-2:], (drawn.cut_top, drawn.cut_left))
        )
        rows, columns = ((at >= 0) & (at < augment.cutout) for at in (rows, columns))
        batch = zeroed(batch, _spread(rows, batch, -2) & _spread(columns, batch, -1))
    return batch


def arranged(batch: Tensor, convert: Convert) -> Tensor:
    """All of `convert` that comes before an Augment's window."""
    floats = convert.dtype.is_floating_point or batch.is_floating_point()
    working = working_dtype(convert, batch.dtype) if floats else torch.int64
    batch = rearranged(batch, convert, working)
    return resized(batch, convert, working) if convert.size else batch


def zeroed(batch: Tensor, where: Tensor) -> Tensor:
    """`masked_fill` with zero, for any real dtype."""
    return batch.view(BITS[batch.itemsize]).masked_fill(where, 0).view(batch.dtype)


def _spread(values: Tensor, batch: Tensor, dim: int) -> Tensor:
    """A row of values for each sample, in the form that broadcasts along `dim` of `batch`."""
    shape = [values.shape[0]] + [1] * (batch.dim() - 1)
    shape[dim] = values.shape[1]
    return values.view(shape)


def _windows(batch: Tensor, augment: Augment, drawn: Draw) -> Tensor:
    for dim, start in ((-2, drawn.top), (-1, drawn.left)):
        size, shape = batch.shape[dim], list(batch.shape)
        shape[dim] = augment.crop[dim] if augment.crop else size
        steps = torch.arange(shape[dim], device=batch.device)
        if dim == -1:
            steps = torch.where(drawn.flip[:, None], steps.flip(0), steps)
        at = _spread(start[:, None] + steps, batch, dim)
        if augment.padding == "reflect":
            at = torch.minimum(at.abs(), 2 * (size - 1) - at.abs())
        inside = at.clamp(0, size - 1)
        batch = batch.view(BITS[batch.itemsize]).gather(dim, inside.expand(shape)).view(batch.dtype)
        if augment.padding == "zeros" and augment.shift:
            batch = zeroed(batch, at != inside)
    return batch
