"""Taking in host data: NumPy arrays, and whatever NumPy reads as one."""

from collections.abc import Sequence
from itertools import permutations
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided

from tritonops._core.checks import check_storage

# NumPy's flags for aligned and writable. Asking by name warns for a broadcast array.
_BEHAVED = 0x0100 | 0x0400
_MOST_DIMS = 64  # of a NumPy array
_NUMBERS = frozenset({bool, int, float})


def as_tensor(value: Any, name: str) -> torch.Tensor:
    """`value` as a tensor, sharing its memory where torch can describe it. Only for reading.

    It takes whatever NumPy reads as an array of numbers, such as lists and PIL images.
    """
    if type(value) is np.ndarray and value.flags.num & _BEHAVED == _BEHAVED:
        try:
            return torch.from_numpy(value)
        except (TypeError, ValueError):  # a dtype or a stride that torch lacks
            pass
    elif isinstance(value, torch.Tensor):
        return value
    try:
        array = as_array(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} cannot be read as an array: {error}") from error
    if array.dtype.kind not in "biufc" or array.dtype.char in "gG":
        held = "an array" if array is value else f"a {type(value).__name__} that reads as an array"
        raise TypeError(
            f"{name} is {held} of {array.dtype}; give numbers of one type, of up to 64 bits"
        )
    if array.dtype.kind == "b" and not isinstance(value, np.ndarray):
        array = np.asarray(array.view(np.uint8) != 0)  # PIL stores True as 255, and torch needs 1
    if array.dtype.char == "Q":  # torch knows only one of NumPy's two names for uint64
        array = array.view(array.dtype.str)
    strides = array.strides
    odd = any(step < 0 or step % array.itemsize for step in strides)
    if odd:
        strides = usable_strides(array.shape, strides, array.itemsize)
    unusable = odd and any(step < 0 or step % array.itemsize for step in strides)
    if unusable or not (array.dtype.isnative and array.flags.aligned):
        return _copied(array)
    if not odd and array.flags.num & _BEHAVED == _BEHAVED:
        return torch.from_numpy(array)
    # Torch warns of a read-only array, and silencing that would change the filters of all threads.
    # So it gets a second array over the same memory, which claims to be writable.
    interface = array.__array_interface__
    interface["data"], interface["strides"] = (interface["data"][0], False), strides
    return torch.from_numpy(np.asarray(SimpleNamespace(owner=array, __array_interface__=interface)))


def _copied(array: np.ndarray) -> torch.Tensor:
    """A copy that torch can describe. Of overlapping windows it copies only their series."""
    for outer, inner in permutations(range(array.ndim), 2):
        if not array.strides[inner] or array.shape[outer] < 2:
            continue
        step, rest = divmod(array.strides[outer], array.strides[inner])
        if not rest and 0 < step < array.shape[inner]:
            shape = list(array.shape)
            shape[inner] += step * (shape[outer] - 1)
            shape[outer] = 1
            series = _copied(as_strided(array, shape, array.strides))
            strides = list(series.stride())
            strides[outer] = step * strides[inner]
            return series.as_strided(array.shape, strides)
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("=").str, order="C"))


def as_array(value: Any) -> np.ndarray:
    """`np.asarray`, but the tensors in `value` can still be resized afterwards."""
    return np.asarray(_with_copied_tensors(value, _MOST_DIMS))


def _with_copied_tensors(value: Any, depth: int) -> Any:
    if isinstance(value, torch.Tensor):
        check_storage("a tensor in it", value)
        return value.clone()
    if depth and isinstance(value, (list, tuple)) and not _NUMBERS.issuperset(map(type, value)):
        return [_with_copied_tensors(item, depth - 1) for item in value]
    return value


def usable_strides(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> tuple[int, ...]:
    """`strides`, with 0 for each that torch would refuse although its dim has one element."""
    return tuple(
        0 if size == 1 and (step < 0 or step % itemsize) else step
        for size, step in zip(shape, strides)
    )
