"""argmax, argmin and batch_argmax."""

from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from tritonops._ops.reduce import common, on_cpu
from tritonops._ops.reduce.common import Dims, dim_list, reduced_dims
from tritonops._runtime.autograd import NO_GRADIENT
from tritonops._runtime.inlining import example
from tritonops._runtime.library import Operator, alias
from tritonops._runtime.schema import stand_in_call

FEW_ROWS, LONG_ROW = 16, 100_000


def argmax(
    x: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    axis: Dims = None,
    keepdims: bool | None = None,
) -> Tensor:
    """Like `torch.argmax`. The first of equal values wins, and NaN counts as the largest.

    Args:
        x: A real tensor.
        dim: The dim to reduce, or None for all. With a tuple, the index is flat over those dims in
            ascending order.
        keepdim: Whether reduced dims stay, with size 1.
        axis: Alias of `dim`.
        keepdims: Alias of `keepdim`.

    Returns:
        An int64 tensor of indices.

    Examples:
        >>> tritonops.argmax(torch.tensor([[1, 9, 9], [7, 2, 3]]), 1)
        tensor([1, 0])
    """
    if axis is not None or keepdims is not None:
        dim, keepdim = common.aliases(dim, keepdim, axis, keepdims)
    return _argmax(x, dim_list(dim), keepdim)


def argmin(
    x: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    axis: Dims = None,
    keepdims: bool | None = None,
) -> Tensor:
    """Like `torch.argmin`. The first of equal values wins, and NaN counts as the smallest.

    `x`, `dim`, `keepdim`, `axis` and `keepdims` are as in `argmax`.

    Returns:
        An int64 tensor of indices.

    Examples:
        >>> tritonops.argmin(torch.tensor([[1, 9, 9], [7, 2, 3]]), 1)
        tensor([0, 1])
    """
    if axis is not None or keepdims is not None:
        dim, keepdim = common.aliases(dim, keepdim, axis, keepdims)
    return _argmin(x, dim_list(dim), keepdim)


def batch_argmax(x: Tensor) -> Tensor:
    """One flat index for each sample: `x.flatten(1).argmax(1)` without the copy.

    Args:
        x: A real tensor of shape (N, ...), with at least 2 dims.

    Returns:
        An int64 tensor of shape (N,).

    Examples:
        >>> tritonops.batch_argmax(torch.tensor([[[1, 2], [9, 3]]]))
        tensor([2])
    """
    if not isinstance(x, Tensor):
        return stand_in_call(batch_argmax, x)
    if x.dim() < 2:
        raise IndexError(f"x has shape {tuple(x.shape)}; batch_argmax needs at least 2 dims")
    return _argmax(x, list(range(1, x.dim())), False)


def _reference(op: str, x: Tensor, dim: Any, keepdim: bool) -> Tensor:
    dims, reduce = reduced_dims(dim, x.dim()), getattr(torch, op)
    values = common.comparable(x)
    if len(dims) < 2:
        return reduce(values, *dims, keepdim=keepdim)
    kept = x.dim() - len(dims)
    index = reduce(values.movedim(dims, tuple(range(kept, x.dim()))).flatten(kept), kept)
    return (
        index.reshape([1 if d in dims else n for d, n in enumerate(x.shape)]) if keepdim else index
    )


def _inline(op: str, x: Tensor, dim: Any, keepdim: bool) -> Any:
    """Inductor gives each row one program, however long it is, so a few leave a GPU idle."""
    dims = reduced_dims(dim, x.dim())
    rows = prod(size for d, size in enumerate(x.shape) if d not in dims)
    if example(rows) <= FEW_ROWS and example(prod(x.shape[d] for d in dims)) >= LONG_ROW:
        return NotImplemented
    narrow = x.itemsize < 4 and not x.is_floating_point()  # Inductor's CPU code gets these wrong
    return _reference(op, x.int() if narrow else x, dim, keepdim)


_argmax, _argmin = (
    Operator(
        f"{op}(Tensor x, int[1]? dim=None, bool keepdim=False) -> Tensor",
        result=partial(common.result, op),
        reference=partial(_reference, op),
        plan=partial(common.plan, op),
        on_cpu=partial(on_cpu.plan_argmax, op),
        gradient=NO_GRADIENT,
        vmap=partial(common.vmap, op),
        inline=partial(_inline, op),
    ).call
    for op in ("argmax", "argmin")
)
alias("batch_argmax(Tensor x) -> Tensor")(batch_argmax)
