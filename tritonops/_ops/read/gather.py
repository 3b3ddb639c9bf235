"""`gather_rows`, the sum over rows that is its gradient, and the loader's gather."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tritonops._core.convert import Convert, encode, statistics_of
from tritonops._core.layout import Layout, dense, layout_of
from tritonops._ops.copy.plan import plan_moves
from tritonops._ops.copy.row_index import (
    can_inline,
    check_below,
    check_index,
    take_index,
    torch_index,
    unwrapped,
)
from tritonops._ops.copy.strided import cast_gradient
from tritonops._ops.copy.tiles import Move, Rows
from tritonops._ops.images.gradient import for_tangents, recipe_gradient
from tritonops._ops.images.recipe import decode_recipes, statistics_on
from tritonops._ops.read.field import decode_fields
from tritonops._ops.read.job import Selection
from tritonops._ops.read.plan import Read, reading_operator
from tritonops._runtime.autograd import LINEAR, NO_GRADIENT, Gradient, ListedInput
from tritonops._runtime.call import Call
from tritonops._runtime.executor import MISS
from tritonops._runtime.library import Operator, batch_first, refuse_batched

Tensors = list[Tensor]


def gather_rows(
    fields: Sequence[Tensor], index: Any, *, convert: Sequence[Convert | None] | None = None
) -> list[Tensor]:
    """`[field[index] for field in fields]`, in one launch per 64 fields. Differentiable.

    Args:
        fields: A list of tensors on one device, indexed along their first dim.
        index: Row numbers, as a 1-D tensor, array or list of any integer dtype. Negative ones do
            not wrap. One that is out of range touches no memory: it raises `IndexError` on the CPU,
            and trips a device-side assertion on a GPU.
        convert: A `Convert` or None for each field.

    Returns:
        A list with the chosen rows of each field.

    Examples:
        >>> tritonops.gather_rows([torch.tensor([10, 20, 30]), torch.arange(3)], [2, 0])
        [tensor([30, 10]), tensor([2, 0])]
    """
    text = "" if convert is None else _encoded(convert, fields)
    rows = _attempt(fields, index, text)
    if rows is not MISS:
        return rows
    index, statistics = take_index(fields, index), statistics_of(convert or ())
    return _gather(fields, index, text, statistics_on(index.device, statistics, fields))


def _encoded(convert: Any, fields: Any) -> str:
    if not isinstance(convert, (list, tuple)) or len(convert) != len(fields):
        raise ValueError(f"convert must list a Convert or None for each of {len(fields)} fields")
    return ";".join([encode(each) for each in convert])


def reads_of(
    tensors: Any, rows: Selection, text: str, statistics: Any, kinds: str, sizes: Any = None
) -> list[Read]:
    """The same `rows` of each field."""
    fields = decode_fields(tensors, kinds, sizes)
    pairs = enumerate(zip(fields, decode_recipes(text, statistics, len(fields))))
    return [Read(field, rows, recipe, f"fields[{i}]") for i, (field, recipe) in pairs]


def _indexed(fields: Any, index: Any, text: str, statistics: Any) -> list[Read]:
    check_index(fields, index)
    return reads_of(fields, Selection(index), text, statistics, "")


def _spanned(
    tensors: Any,
    order: Any,
    start: int,
    count: int,
    text: str,
    statistics: Any,
    generator: Any,
    kinds: str,
    sizes: Any,
) -> list[Read]:
    check_index(tensors, order)
    length = order.shape[0]
    if count < 0 or start < 0 or start > length - count:
        raise IndexError(f"start={start} and count={count} do not fit an index of {length} entries")
    rows = Selection(order.narrow(0, start, count), generator, start)
    return reads_of(tensors, rows, text, statistics, kinds, sizes)


def _backward(
    grads: Tensors, fields: list[ListedInput], index: Tensor, text: str, statistics: Any
) -> list[Tensor | None]:
    gradients: list[Tensor | None] = []
    recipes = decode_recipes(text, statistics, len(fields))
    for grad, (field, needed), recipe in zip(grads, fields, recipes):
        if needed and (recipe.convert is None or recipe.convert.dtype.is_floating_point):
            totals = sum_rows(recipe_gradient(grad, field, recipe), index, field.shape[0])
            gradients.append(cast_gradient(totals, field.dtype))
        else:
            gradients.append(None)
    return gradients


def _forward(tangents: Tensors, _: Any, index: Tensor, text: str, statistics: Any) -> Tensors:
    return _gather(tangents, index, *for_tangents(decode_recipes(text, statistics, len(tangents))))


def _flat_index(index: Tensor, dim: int | None, size: int, length: int) -> Tensor:
    """A batch of indices as one, into `size` fields of `length` rows that lie end to end."""
    index = batch_first(index, dim, size).long()
    starts = torch.arange(size, device=index.device)[:, None] * length
    return torch.where((index >= 0) & (index < length), index + starts, -1).flatten()


def _vmap(
    size: int, dims: Any, fields: Tensors, index: Tensor, text: str, statistics: Any
) -> Tensors:
    refuse_batched("a Convert's mean or std", dims[3:])
    positions = batch_first(index, dims[1], size)
    if positions.dim() != 2:
        raise IndexError(f"index has shape {tuple(positions.shape[1:])}; it must be a vector")
    outs, recipes = [], decode_recipes(text, statistics, len(fields))
    for field, dim, recipe in zip(fields, dims[0], recipes):
        flat = positions.flatten()
        if dim is not None:
            field = field.movedim(dim, 0)
            field, flat = field.flatten(0, 1), _flat_index(index, dims[1], size, field.shape[1])
        own = [each for each in (recipe.mean, recipe.std) if isinstance(each, Tensor)]
        (rows,) = _gather([field], flat, encode(recipe.convert), own or None)
        outs.append(rows.unflatten(0, positions.shape))
    return outs


def _inline(fields: Tensors, index: Tensor, text: str, statistics: Any) -> Any:
    if text.strip(";") or not can_inline(fields, index):
        return NotImplemented
    return [field.index_select(0, unwrapped(index, field.shape[0])) for field in fields]


_calls = reading_operator(
    'gather_rows(Tensor[] fields, Tensor index, str convert="", Tensor[]? statistics=None)'
    " -> Tensor[]",
    _indexed,
    gradient=Gradient(_backward, _forward, constants=("index", "statistics")),
    vmap=_vmap,
    inline=_inline,
).calls
_gather, _attempt = _calls.call, _calls.attempt

# For a stretch of a longer index, so that a loader slices no tensor for a batch.
gather_span = reading_operator(
    '_gather_span(Tensor[] fields, Tensor order, SymInt start, SymInt count, str convert="", '
    'Tensor[]? statistics=None, Tensor? generator=None, str kinds="", '
    "SymInt[]? sizes=None) -> Tensor[]",
    _spanned,
    gradient=NO_GRADIENT,
    per_call=["start", "sizes"],
)


def _totals(rows: Layout, index: Layout, length: int) -> Layout:
    """Sums of narrow floats are kept in float32, and the caller rounds them once."""
    check_index([rows], index)
    if rows.shape[0] != index.shape[0]:
        raise IndexError(f"there are {rows.shape[0]} rows for {index.shape[0]} indices")
    dtype = rows.dtype
    if dtype.itemsize < (8 if dtype.is_complex else 4):
        dtype = torch.complex64 if dtype.is_complex else torch.float32
    return dense((length, *rows.shape[1:]), dtype, rows.device)


def _sum_reference(rows: Tensor, index: Tensor, length: int) -> Tensor:
    dtype = _totals(layout_of(rows), layout_of(index), length).dtype
    totals = rows.new_zeros((length, *rows.shape[1:]), dtype=dtype)
    return totals.index_add_(0, torch_index(index), rows.to(dtype))


def _as_reals(layout: Layout) -> Layout:
    """As `torch.view_as_real`."""
    strides = (*(2 * stride for stride in layout.strides), 1)
    return layout._replace(shape=(*layout.shape, 2), strides=strides, dtype=layout.dtype.to_real())


def _sum_plan(call: Call, totals: Layout, rows: Layout, index: Layout, length: int) -> None:
    if call.holds(torch.are_deterministic_algorithms_enabled):  # atomic sums round by arrival
        call.torch(Tensor.copy_, totals, call.torch(_sum_reference, rows, index, length))
        return
    call.torch(Tensor.zero_, totals)
    if rows.dtype.is_complex:
        totals, rows = _as_reals(totals), _as_reals(rows)
    plan_moves(call, [Move(totals, rows, Rows("add", index))])


def _sum_vmap(size: int, dims: Any, rows: Tensor, index: Tensor, length: int) -> Tensor:
    rows = batch_first(rows, dims[0], size).flatten(0, 1)
    totals = sum_rows(rows, _flat_index(index, dims[1], size, length), size * length)
    return totals.unflatten(0, (size, length))


sum_rows = Operator(
    "_sum_rows(Tensor rows, Tensor index, SymInt length) -> Tensor",
    result=_totals,
    reference=_sum_reference,
    plan=_sum_plan,
    check_values=lambda rows, index, length: check_below(index, length),
    gradient=Gradient(
        lambda grad, rows, index, _: cast_gradient(_gather([grad], index, "")[0], rows.dtype),
        LINEAR,
        constants=("index",),
    ),
    vmap=_sum_vmap,
    inline=_sum_reference,
).call
