"""`pad_rows` and `pack_rows`: a loader's reading of a `Ragged`, as operators with gradients."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tritonops._core.host import as_tensor
from tritonops._core.layout import Layout
from tritonops._core.ragged import Packed, Padded
from tritonops._ops.copy.row_index import check_index, take_index
from tritonops._ops.copy.strided import cast_gradient
from tritonops._ops.images.recipe import Recipe
from tritonops._ops.read.gather import sum_rows
from tritonops._ops.read.job import Selection
from tritonops._ops.read.plan import Read, reading_operator
from tritonops._ops.read.ragged import PackedRows, PaddedRows
from tritonops._ops.read.steps import spans_of
from tritonops._runtime.autograd import LINEAR, Gradient
from tritonops._runtime.library import batch_first
from tritonops._runtime.upload import upload


def pad_rows(
    values: Tensor, offsets: Any, index: Any, length: int, *, value: float = 0, side: str = "right"
) -> Padded:
    """Gather the rows `values[offsets[i] : offsets[i + 1]]` for `i` in `index`, and pad them.

    Args:
        values: The elements of all rows, end to end. The result is differentiable in them.
        offsets: int64: the start of each row, followed by the end of the last.
        index: Row numbers, as in `gather_rows`.
        length: The padded length. A longer row is truncated at its end.
        value: The padding value.
        side: Where the padding goes: `"right"` or `"left"`.

    Returns:
        A `Padded`.

    Examples:
        >>> tritonops.pad_rows(torch.tensor([5, 6, 7]), [0, 1, 3], [1, 0], 3).values.tolist()
        [[6, 7, 0], [5, 0, 0]]
    """
    if isinstance(value, np.generic):
        value = value.item()
    batch, mask, lengths = _pad(values, *_taken(values, offsets, index), length, value, side)
    return Padded(batch, mask, lengths)


def pack_rows(values: Tensor, offsets: Any, index: Any, total: int) -> Packed:
    """Gather rows of differing length, and put them end to end.

    `values`, `offsets` and `index` are as in `pad_rows`.

    Args:
        total: The sum of the chosen rows' lengths.

    Returns:
        A `Packed`, whose `max_length` is `total`.

    Examples:
        >>> tritonops.pack_rows(torch.tensor([5, 6, 7]), [0, 1, 3], [1, 0], 3).values
        tensor([6, 7, 5])
    """
    batch, positions, starts = _pack(values, *_taken(values, offsets, index), total)
    return Packed(batch, positions, starts, total)


def _taken(values: Tensor, offsets: Any, index: Any) -> tuple[Tensor, Tensor]:
    if isinstance(values, torch.fx.Proxy):
        return offsets, index
    if not isinstance(values, Tensor):
        raise TypeError(f"values is a {type(values).__name__}; give a tensor")
    offsets = upload(as_tensor(offsets, "offsets"), values.device, "offsets")
    if isinstance(index, Tensor) and index.device == values.device:
        return offsets, index
    return offsets, take_index([offsets.flatten()[1:]], index)


def _reads(field: PaddedRows, index: Any, size: int) -> list[Read]:
    field.sizes = size, size
    return [Read(field, Selection(index), Recipe(), "values")]


def _tensors(values: Any, offsets: Any, index: Any) -> list[Any]:
    check_index([offsets], index)
    if offsets.dtype != torch.int64 or len(offsets.shape) != 1 or offsets.shape[0] == 0:
        raise ValueError("offsets must be an int64 vector, with one entry more than there are rows")
    if not values.shape or 0 in values.shape[1:]:
        raise ValueError(f"values has shape {tuple(values.shape)}; give steps along its first dim")
    return [spans_of(offsets), values]


def _padded(
    values: Any, offsets: Any, index: Any, length: int, value: Any, side: str
) -> list[Read]:
    if length < 0 or side not in ("right", "left"):
        raise ValueError(
            f"length is {length} and side {side!r}; give 0 or more, and 'right' or 'left'"
        )
    options = repr(value + 0), None, 1, side
    return _reads(PaddedRows(_tensors(values, offsets, index), options), index, length)


def _packed(values: Any, offsets: Any, index: Any, total: int) -> list[Read]:
    return _reads(PackedRows(_tensors(values, offsets, index)), index, total)


def _operator(schema: str, reads_of: Callable[..., list[Read]], forward: Any, size: str) -> Any:
    """`options` are what the schema has after its three tensors, of which `size` is the first."""

    def backward(
        grads: list[Tensor], values: Layout, offsets: Tensor, index: Tensor, *options: float | str
    ) -> Tensor:
        field: Any
        ((field, rows, _, _),) = reads_of(values, offsets, index, *options)
        (at, marks, _), grad = field._places(rows), grads[0]
        if marks.dtype == torch.bool:
            grad = grad.where(marks.view(*marks.shape, *[1] * (grad.dim() - 2)), 0).flatten(0, 1)
        totals = sum_rows(grad, at.flatten(), max(values.shape[0], 1))  # padding names step 0
        return cast_gradient(totals[: values.shape[0]], values.dtype)

    def vmap(
        count: int, dims: Any, values: Tensor, offsets: Tensor, index: Tensor, *options: float | str
    ) -> list[Tensor]:
        batches = (batch_first(x, dim, count) for x, dim in zip((values, offsets, index), dims))
        return list(map(torch.stack, zip(*(call(*each, *options) for each in zip(*batches)))))

    gradient = Gradient(backward, forward, constants=("offsets", "index"))
    call = reading_operator(schema, reads_of, gradient=gradient, vmap=vmap, per_call=[size]).call
    return call


def _pad_tangent(
    tangent: Tensor, _: Layout, offsets: Tensor, index: Tensor, length: int, value: float, side: str
) -> list[Tensor]:
    return _pad(tangent, offsets, index, length, 0, side)


_pad = _operator(
    "pad_rows(Tensor values, Tensor offsets, Tensor index, SymInt length, Scalar value=0, "
    'str side="right") -> Tensor[]',
    _padded,
    _pad_tangent,
    "length",
)
_pack = _operator(
    "pack_rows(Tensor values, Tensor offsets, Tensor index, SymInt total) -> Tensor[]",
    _packed,
    LINEAR,
    "total",
)
