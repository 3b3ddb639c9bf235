"""What all fields made of runs of steps share: their spans, their pad value and their Convert."""

from functools import lru_cache
from math import inf
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tritonops._core.arrays import NUMPY_DTYPES
from tritonops._core.convert import Convert
from tritonops._core.dtypes import BITS, ELEMENTS
from tritonops._core.layout import Layout, dense
from tritonops._ops.copy.row_index import select_rows
from tritonops._ops.images.recipe import Recipe
from tritonops._ops.images.reference import apply_recipe, zeroed
from tritonops._runtime.library import exporting_to_onnx

_FOR_IMAGES = ("channels", "flip_rows", "memory_format", "size", "pixel_format")


def steps_layout(values: Layout, lead: tuple[int, ...], recipe: Recipe, name: str) -> Layout:
    """Of a batch whose `lead` dims count steps."""
    convert = recipe.convert
    unfit = [f"{x}=" for x in _FOR_IMAGES if convert and getattr(convert, x) != getattr(Convert, x)]
    unfit += ["layout="] * bool(convert and convert.layout == "HWC")
    unfit += ["an Augment"] * bool(recipe.augment)
    unfit += [str(values.dtype)] * (values.dtype.itemsize not in BITS)
    if unfit:
        raise ValueError(
            f"{name} has rows of differing length, which cannot have {unfit[0]}"
            + "; if they are images, give Images.from_rows of them" * (len(values.shape) == 3)
        )
    step = recipe.result(dense((1, *values.shape[1:]), values.dtype, values.device), name)
    return dense((*lead, *step.shape[1:]), step.dtype, step.device)


def read_steps(values: Tensor, at: Tensor, mask: Tensor | None, recipe: Recipe, pad: str) -> Tensor:
    """`recipe(values[at])`, with the value `pad` where `mask` is false."""
    values = values if values.shape[0] else values.new_zeros(1, *values.shape[1:])
    batch, ones = select_rows(values, at.flatten()), [1] * (values.dim() - 1)
    if mask is not None and recipe.convert:  # which may refuse the padding's values
        batch = zeroed(batch, ~mask.view(-1, *ones))
    batch = apply_recipe(batch, recipe)
    batch = batch.view(*at.shape, *batch.shape[1:])
    if mask is not None:
        outside = ~mask.view(*mask.shape, *ones)
        if exporting_to_onnx():  # it cannot view floats as bits
            return batch.masked_fill(outside, _number(pad))
        batch.view(BITS[batch.itemsize]).masked_fill_(outside, padding_bits(pad, batch.dtype))
    return batch


def spans_of(offsets: Any) -> Any:
    """Each offset beside the next, as a view of a tensor or a layout."""
    shape = offsets.shape[0] - 1, 2
    if isinstance(offsets, Layout):
        return offsets._replace(shape=shape, strides=offsets.strides * 2)
    return offsets.as_strided(shape, offsets.stride() * 2)


def _number(text: str) -> float:
    return (int(text) if text.lstrip("-").isdigit() else float(text)) + 0


@lru_cache(maxsize=256)
def padding_bits(text: str, dtype: torch.dtype, name: str = "values") -> int:
    """The integer whose bits are those of the pad value in `dtype`. A float may be rounded."""
    value = _number(text)
    family, size = ELEMENTS[dtype].family, dtype.itemsize
    if family == "fp8" or dtype == torch.complex32:  # NumPy has neither
        fits = value == 0 and dtype != torch.float8_e8m0fnu
    elif dtype.is_floating_point or dtype.is_complex:
        fits = not abs(value) < inf or abs(value) <= torch.finfo(dtype).max
    else:
        limits = (0, 1) if family == "bool" else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        fits = limits[0] <= value <= limits[1] and value == int(value)
    if not fits:
        raise ValueError(
            f"{name} comes as {dtype}, which cannot hold the pad value {text}; give another, or a "
            "Convert to a wider dtype"
        )
    if family == "bfloat":  # the upper half of a float32, rounded to even
        bits = int(np.float32(value).view(np.int32))
        return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return int(np.array(value, NUMPY_DTYPES[dtype]).view(NUMPY_DTYPES[BITS[size]]))
