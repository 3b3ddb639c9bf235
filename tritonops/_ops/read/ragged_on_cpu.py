"""A quicker way to pad CPU tensors: NumPy copies whole windows, and then covers their ends."""

from collections.abc import Callable
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tritonops._core.arrays import NUMPY_DTYPES, dense_view, numpy_view, strided_view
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
    """A vector whose element n is the whole mask of a row of n steps."""
    line = np.arange(2 * size) >= size if left else np.arange(2 * size) < size
    return np.ndarray(size + 1, f"V{size}", line, 0 if left else size, (1 if left else -1,))


def padder(
    spans: Layout, values: Layout, dtype: torch.dtype, padding: int, left: bool, slowly: Any
) -> Callable[..., None]:
    """What fills a batch's tensors. It leaves to `slowly` a window that would pass an end of the
    values, and anything that is out of range."""
    rows, steps, width = int(spans.shape[0]), int(values.shape[0]), int(prod(values.shape[1:]))
    strides = [8 * int(stride) for stride in spans.strides]
    stored = given = bits = NUMPY_DTYPES[BITS[dtype.itemsize]]
    if dtype != values.dtype:
        stored, given = NUMPY_DTYPES[values.dtype], NUMPY_DTYPES[dtype]
    step_bytes, fill = width * stored.itemsize, np.array(padding, bits).view(given)[()]

    def pad(outs: list[Tensor], spans: Tensor, values: Tensor, index: Tensor) -> None:
        count, size = outs[1].shape
        chosen = numpy_view(index)
        if not (
            count
            and 0 < size * step_bytes < 2**31
            and 0 <= min(listed := chosen.tolist()) <= max(listed) < rows
        ):
            return slowly(outs, (spans, values), index)
        first, end = strided_view(spans, (rows, 2), "i8", strides)[chosen].T
        lengths = np.minimum(end - first, size, out=dense_view(outs[2], count, "i8"))
        start = first + lengths - size if left else first
        # On a batch's few numbers, Python's min and max are quicker than NumPy's.
        starts = start.tolist()
        low, high = min(starts + lengths.tolist()), max(starts) + size
        if low < 0 or max(high, *end.tolist()) > steps:
            return slowly(outs, (spans, values), index)
        # With a whole window as one element, NumPy copies it in one piece.
        windows = strided_view(values, steps - size + 1, f"V{size * step_bytes}", (step_bytes,))
        dense_view(outs[1], count, f"V{size}")[:] = _masks(size, left)[lengths]
        batch = dense_view(outs[0], (count * size, width), given)
        batch.fill(fill)
        mask = dense_view(outs[1], (count * size, 1), "?")
        return np.copyto(batch, windows[start].view(stored).reshape(-1, width), "unsafe", mask)

    return pad
