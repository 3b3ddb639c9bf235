"""Taking in host data: NumPy arrays, and whatever NumPy reads as one."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import chain, permutations
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided
from torch.compiler import is_dynamo_compiling

from tritonops._core.checks import check_storage
from tritonops._core.columns import (
    DatasetColumn,
    Lists,
    as_dataset_column,
    column_names,
    is_series,
    library_of,
    read_column,
    rounds,
)

# NumPy's flags for aligned and writable. Asking by name warns for a broadcast array.
_BEHAVED = 0x0100 | 0x0400
_MOST_DIMS = 64  # of a NumPy array
_NUMBERS = frozenset({bool, int, float})


class UnreadableError(TypeError, ValueError):
    """Callers catch either, as NumPy raises both."""


def as_tensor(value: Any, name: str) -> torch.Tensor:
    """`value` as a tensor, sharing its memory where torch can describe it. Only for reading.

    It takes whatever NumPy reads as an array of numbers, such as lists and PIL images.
    """
    if is_dynamo_compiling() and _is_traceable(value):
        return torch.as_tensor(np.asarray(value))
    if type(value) is np.ndarray and value.flags.num & _BEHAVED == _BEHAVED:
        try:
            return torch.from_numpy(value)
        except (TypeError, ValueError):  # a dtype or a stride that torch lacks
            pass
    elif isinstance(value, torch.Tensor):
        return value
    array = as_array(value, name)
    if array.dtype == object and array.ndim and library_of(value):
        array = as_array(array.tolist(), name)
    if array.dtype == object and array.ndim and any(nones := [x is None for x in array.flat]):
        row = np.unravel_index(nones.index(True), array.shape)[0]
        raise TypeError(f"{name} has None in row {row}; give numbers")
    if array.dtype.kind not in "biufc" or array.dtype.char in "gG":
        held = "an array" if array is value else f"a {type(value).__name__} that reads as an array"
        text = "text must be encoded or left out; for a pandas category, give .cat.codes"
        advice = text if array.dtype.kind in "US" else "up to 64 bits"
        raise TypeError(f"{name} is {held} of {array.dtype}; give numbers of one type ({advice})")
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


def plain_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """Without a subclass that only adds methods: those of torchvision refuse to meet each other."""
    wraps = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return tensor if type(tensor) is torch.Tensor or wraps else tensor.as_subclass(torch.Tensor)


def _is_traceable(value: Any) -> bool:
    """Whether it needs none of the checks, which the compiler cannot follow."""
    if type(value) in (list, tuple):
        return all(type(x) is not np.ndarray and _is_traceable(x) for x in value)
    return type(value) in (np.ndarray, bool, float) or (type(value) is int and abs(value) < 2**53)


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


def as_array(value: Any, name: str) -> np.ndarray:
    """`np.asarray`, but no value changes or goes missing, and its tensors can still be resized."""
    array = as_array_or_lists(value, name)
    if isinstance(array, Lists):
        raise TypeError(f"{name} has rows of differing length; give rows of one shape")
    return array


def as_array_or_lists(value: Any, name: str) -> np.ndarray | Lists:
    try:
        plain = _plain(value, _MOST_DIMS)
        array = plain if isinstance(plain, Lists) else np.asarray(plain)
    except (TypeError, ValueError) as error:
        raise UnreadableError(f"{name} cannot be read as an array: {error}") from error
    if isinstance(plain, (list, tuple)) and isinstance(array, np.ndarray):
        floats = array.dtype.kind in "fc" and (np.abs(array) >= 2**53).any()
        if floats and rounds(np.array(plain, object), array):
            raise TypeError(
                f"{name} has integers that {array.dtype} cannot hold, beside other numbers; give "
                "an array of one dtype"
            )
    return array


def _plain(value: Any, depth: int) -> Any:
    """What NumPy reads rightly."""
    if isinstance(value, torch.Tensor):
        check_storage("a tensor in it", value)
        return value.clone()
    if isinstance(value, (list, tuple)):
        nested = depth and not _NUMBERS.issuperset(map(type, value))
        return [_plain(item, depth - 1) for item in by_name(value, "it")] if nested else value
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        place = np.argwhere(np.ma.getmaskarray(value))[0].tolist()
        raise ValueError(f"its entry {place} is masked; fill it in, or drop the row")
    if isinstance(value, DatasetColumn):
        return _plain(value[:], depth)
    if isinstance(value, (np.ndarray, np.generic, str)) or not library_of(value):
        return value
    if (reader := as_dataset_column(value)) is not value:
        return _plain(reader, depth)
    column = read_column(value)
    if isinstance(column, Lists) and depth < _MOST_DIMS:
        raise ValueError("a column in it has rows of differing length")
    return column


def by_name(parts: Sequence[Any], name: str, stacked: bool = True) -> Sequence[Any]:
    """`parts`, with the columns of all tables among them in the order of the first's.

    If they are to be `stacked`, that also holds for rows of a pandas frame.
    """
    if not any(map(library_of, {type(part): part for part in parts}.values())):
        return parts
    names = [column_names(x) if stacked or not is_series(x) else None for x in parts]
    first = next((i for i, own in enumerate(names) if own is not None), 0)
    return [
        in_order(part, own, names[first], f"{name}[{i}]", f"{name}[{first}]")
        for i, (part, own) in enumerate(zip(parts, names))
    ]


def in_order(part: Any, names: Any, model: Any, name: str, other: str) -> Any:
    """`part`, whose `column_names` are `names`, with the `other`'s order of columns, `model`."""
    if model is None or names in (None, model):
        return part
    places = {column: i for i, column in enumerate(names)}
    if len(places) == len(names) == len(model) and places.keys() == set(model):
        return as_tensor(part, name)[..., [places[column] for column in model]]
    if is_series(part):  # its index names steps, such as days
        return part
    raise ValueError(
        f"{name} has the columns {names}, but {other} has {model}; rename them, or give arrays to "
        "match them by position"
    )


def unboxed(rows: Any) -> Any:
    """An array of objects as a list, at any depth, which is how pandas holds nested lists."""
    if not (isinstance(rows, np.ndarray) and rows.dtype == object and rows.ndim):
        return rows
    return list(map(unboxed, rows))


def joined_rows(rows: Any, name: str) -> tuple[Any, Any]:
    """The values and the lengths of rows that differ in their first dim. Empty ones fit any."""
    if isinstance(rows, torch.Tensor) and rows.is_nested:
        if rows.layout != torch.jagged or not isinstance(rows.shape[1], torch.SymInt):
            rows = rows.unbind()
        else:
            whole: Any = rows.detach().contiguous()
            offsets = whole.offsets()
            return whole.values()[int(offsets[0]) : int(offsets[-1])], offsets.diff()
    if not isinstance(rows, (list, tuple)):
        array = rows if isinstance(rows, torch.Tensor) else as_array_or_lists(rows, name)
        if isinstance(array, Lists):
            return as_tensor(array.values, name), array.lengths
        if isinstance(array, np.ndarray) and array.dtype == object and array.ndim:
            return joined_rows(unboxed(array), name)
        if (table := as_tensor(array if array.ndim else rows, name)).dim() < 2:
            raise ValueError(f"{name} has shape {tuple(table.shape)}; a row needs a dim of steps")
        return table.flatten(0, 1), np.full(len(table), table.shape[1])
    if all(type(row) is list for row in rows):
        with suppress(TypeError):  # the way below names the row
            steps = as_tensor(list(chain.from_iterable(rows)) or np.zeros(0, np.int64), name)
            return steps, np.array(list(map(len, rows)), int)
    rows = by_name(rows, name, stacked=False)
    tensors = [plain_tensor(as_tensor(unboxed(x), f"{name}[{i}]")) for i, x in enumerate(rows)]
    model = next((i for i, x in enumerate(tensors) if x.dim() and len(x)), 0)
    for i, tensor in enumerate(tensors):
        check_storage(f"{name}[{i}]", tensor)
        if not tensor.dim():
            raise ValueError(f"{name}[{i}] is one number; a row needs a dim of steps")
        alike = (tensor.dtype, tensor.shape[1:]) == (tensors[model].dtype, tensors[model].shape[1:])
        if len(tensor) and not alike:
            forms = [f"{x.dtype} of shape {tuple(x.shape)}" for x in (tensor, tensors[model])]
            raise ValueError(
                f"{name}[{i}] is {forms[0]}, and {name}[{model}] {forms[1]}; rows may differ "
                "only in their first dim"
            )
    filled = [tensor.detach() for tensor in tensors if len(tensor)] or tensors[:1]
    return torch.cat(filled), list(map(len, tensors))


def usable_strides(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> tuple[int, ...]:
    """`strides`, with 0 for each that torch would refuse although its dim has one element."""
    return tuple(
        0 if size == 1 and (step < 0 or step % itemsize) else step
        for size, step in zip(shape, strides)
    )
