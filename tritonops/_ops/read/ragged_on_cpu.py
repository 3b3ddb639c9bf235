"""A quicker way to pad CPU tensors: NumPy copies whole windows, and then covers their ends."""

from collections.abc import Callable
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tritonops._core.arrays import NUMPY_DTYPES, dense_view, strided_view
from tritonops._core.convert import Convert
from tritonops._core.dtypes import BITS, ELEMENTS
from tritonops._core.layout import Layout
from tritonops._ops.images.recipe import Recipe


def can_pad(dtype: torch.dtype, recipe: Recipe) -> bool:
    """Whether the recipe is at most a cast between integers."""
    convert = recipe.convert
    integers = convert and not (ELEMENTS[dtype].floating or ELEMENTS[convert.dtype].floating)
    return convert is None or bool(integers and convert == Convert(convert.dtype))


@lru_cache(maxsize=512)
def _masks(size: int, left: bool) -> Any:
    """A view whose row n is the mask of a row of n steps."""
    line = np.arange(2 * size) >= size if left else np.arange(2 * size) < size
    windows = np.lib.stride_tricks.sliding_window_view(line, size)
    return windows if left else windows[::-1]


def padder(
    spans: Layout, values: Layout, dtype: torch.dtype, padding: int, left: bool, slowly: Any
) -> Callable[..., None]:
    """What fills a batch's tensors. It leaves to `slowly` a window that would pass the end of the
    values, and anything that is out of range."""
    rows, steps, width = int(spans.shape[0]), int(values.shape[0]), int(prod(values.shape[1:]))
    strides = [8 * int(stride) for stride in spans.strides]
    bits = NUMPY_DTYPES[BITS[dtype.itemsize]]
    kinds = (
        (bits, bits) if dtype == values.dtype else (NUMPY_DTYPES[values.dtype], NUMPY_DTYPES[dtype])
    )
    step_strides = (width * kinds[0].itemsize, width * kinds[0].itemsize, kinds[0].itemsize)
    fill = np.array(padding, bits).view(kinds[1])

    def pad(outs: list[Tensor], spans: Tensor, values: Tensor, index: Tensor) -> None:
        count, size = outs[1].shape
        if not (count and 0 < size <= steps and index.is_contiguous()):
            return slowly(outs, (spans, values), index)
        chosen = dense_view(index, count, NUMPY_DTYPES[index.dtype])
        try:
            first, end = strided_view(spans, (rows, 2), "i8", strides)[_checked(chosen, rows)].T
            lengths = np.minimum(_checked(_checked(end, steps + 1) - first, steps + 1), size)
            start = _checked(first + lengths - size if left else first, steps - size + 1)
        except IndexError:
            start = None
        if start is None:
            return slowly(outs, (spans, values), index)
        batch = dense_view(outs[0], (count, size, width), kinds[1])
        batch[...] = strided_view(values, (steps - size + 1, size, width), kinds[0], step_strides)[
            start
        ]
        dense_view(outs[1], (count, size), "?")[...] = mask = _masks(size, left)[lengths]
        dense_view(outs[2], count, "i8")[...] = lengths
        np.copyto(batch, fill, where=~mask[..., None])

    return pad


def _checked(numbers: Any, bound: int) -> Any:
    """`numbers`, if all are from 0 up to `bound`. As unsigned, a negative one is too large."""
    if np.maximum.reduce(numbers.view(f"u{numbers.itemsize}")) >= bound:
        raise IndexError
    return numbers
