"""scatter_rows_."""

from collections.abc import Sequence
from operator import setitem
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tritonops._core.arrays import numpy_view
from tritonops._core.checks import check_broadcast
from tritonops._core.dtypes import indexable
from tritonops._core.layout import Layout, is_contiguous, unexpanded
from tritonops._ops.copy.row_index import (
    can_inline,
    check_index,
    check_range,
    plan_check_of_empty_rows,
    select_rows,
    take_index,
    unwrapped,
)
from tritonops._ops.copy.strided import castable, plan_clone
from tritonops._ops.scatter.kernel import plan_scatter
from tritonops._runtime.atomic import commit
from tritonops._runtime.call import Call, TorchStep
from tritonops._runtime.executor import MISS
from tritonops._runtime.internals.inductor import reads_target
from tritonops._runtime.library import Operator

Layouts = Sequence[Layout]


def scatter_rows_(
    fields: Sequence[Tensor], index: Any, rows: Sequence[Tensor], *, unique: bool = False
) -> Sequence[Tensor]:
    """`field[index] = row` for each pair. Of duplicate indices, the last one's whole row wins.

    Args:
        fields: A list of tensors to write along their first dim. They must not share elements.
        index: Row numbers, as in `gather_rows`.
        rows: A tensor for each field. They are broadcast and cast, and read before any write.
        unique: Promises that `index` has no duplicates, so that any length takes one launch.
            Otherwise over 64 indices can take three, and 8 bytes for each row of the longest field.

    Returns:
        `fields`.

    Examples:
        >>> x = torch.zeros(3)
        >>> tritonops.scatter_rows_([x], [2, 0, 2], [torch.tensor([1.0, 2.0, 3.0])])
        [tensor([2., 0., 3.])]
    """
    if _scatter.attempt(fields, index, rows, unique) is MISS:
        _scatter.call(fields, take_index(fields, index), rows, unique)
    return fields


def _shape(field: Any, index: Any) -> tuple[int, ...]:
    """The shape of `field[index]`."""
    return index.shape[0], *field.shape[1:]


def _check(fields: Layouts, index: Layout, rows: Layouts, unique: bool) -> None:
    check_index(fields, index)
    if len(rows) != len(fields):
        raise ValueError(f"rows has {len(rows)} tensors for {len(fields)} fields")
    for i, (field, row) in enumerate(zip(fields, rows)):
        target = f"the shape of fields[{i}][index]"
        check_broadcast(f"rows[{i}]", row.shape, target, _shape(field, index))


def _last_positions(index: Tensor) -> Tensor:
    """For each position, the last one with the same index."""
    ordered, positions = index.sort(stable=True)
    return positions[torch.searchsorted(ordered, index, right=True) - 1]


def _reference(fields: list[Tensor], index: Tensor, rows: list[Tensor], unique: bool) -> None:
    index = index.to(torch.int64, copy=True, memory_format=torch.contiguous_format)
    # If duplicates all write the winning row, the order of writes no longer matters.
    winners = torch.arange(len(index), device=index.device) if unique else _last_positions(index)
    writes = []
    for field, row in zip(fields, rows):
        varies = row.dim() == field.dim() and len(row) > 1 and row.stride(0) != 0
        if varies:
            row = select_rows(row.to(field.dtype), winners)
        else:
            row = unexpanded(row).to(field.dtype, copy=True)
        row = row.expand(_shape(field, index))
        # Unlike assignment, `index_copy_` refuses a negative index.
        writes.append((indexable(field).index_copy_, 0, index, indexable(row)))
    commit(writes)


def _assign_in_numpy(fields: list[Tensor], index: Tensor, rows: list[Tensor]) -> None:
    """NumPy writes rows in the order of the index, so the last of duplicates wins."""
    positions = numpy_view(index).astype(np.int64)
    commit([(setitem, numpy_view(f), positions, numpy_view(row)) for f, row in zip(fields, rows)])


def _on_cpu(
    call: Call, _: None, fields: Layouts, index: Layout, rows: Layouts, unique: bool
) -> TorchStep | None:
    if any(f.dtype != row.dtype for f, row in zip(fields, rows)) or call.overlaps(rows, fields):
        return None
    if not all(is_contiguous(row) for row in rows):  # NumPy may then walk them in another order
        return None
    call.check(check_range, fields, index)
    return call.torch(_assign_in_numpy, fields, index, rows)


def _plan(call: Call, _: None, fields: Layouts, index: Layout, rows: Layouts, unique: bool) -> None:
    if call.overlaps([index, *rows], fields):
        index, *rows = (plan_clone(call, layout) for layout in (index, *rows))
    rows = [castable(call, row, f.dtype).expand(_shape(f, index)) for f, row in zip(fields, rows)]
    plan_check_of_empty_rows(call, fields, index)
    if fields:
        plan_scatter(call, fields, index, rows, unique)


def _inline(fields: list[Tensor], index: Tensor, rows: list[Tensor], unique: bool) -> Any:
    if not (unique and can_inline(fields, index)):
        return NotImplemented
    if any(reads_target(field, [index, *rows]) for field in fields):
        return NotImplemented
    rows = [row.to(f.dtype).expand(_shape(f, index)) for f, row in zip(fields, rows)]
    places = [unwrapped(index, field.shape[0]) for field in fields]
    return list(map(Tensor.index_put_, fields, zip(places), rows))


_scatter = Operator(
    "scatter_rows_(Tensor(a!)[] fields, Tensor index, Tensor[] rows, bool unique=False) -> ()",
    result=_check,
    reference=_reference,
    plan=_plan,
    on_cpu=_on_cpu,
    check_values=check_range,
    inline=_inline,
)
