"""split."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from tritonops._core.checks import wrap_dim
from tritonops._core.layout import Layout, dense, is_contiguous
from tritonops._ops.copy.concat import concat
from tritonops._ops.copy.pieces import plan_pieces
from tritonops._ops.copy.plan import plan_moves
from tritonops._ops.copy.tiles import Move
from tritonops._runtime.autograd import LINEAR, Gradient
from tritonops._runtime.call import Call
from tritonops._runtime.library import Operator, alias, batch_first
from tritonops._runtime.schema import stand_in_call


def split(
    x: Tensor, sizes: int | Sequence[int] | None = None, dim: int = 0, *, pieces: int | None = None
) -> tuple[Tensor, ...]:
    """Like `torch.split`, but the pieces are contiguous copies. Differentiable.

    Args:
        x: A tensor with at least one dim.
        sizes: The length of every piece but the last, or a list with the length of each.
        dim: The dim to split.
        pieces: Instead of `sizes`, a number of equal pieces.

    Returns:
        A tuple of new tensors.

    Examples:
        >>> tritonops.split(torch.arange(5), [2, 3])
        (tensor([0, 1]), tensor([2, 3, 4]))
    """
    if not isinstance(x, Tensor):
        return stand_in_call(split, x, sizes, dim, pieces=pieces)
    if (sizes is None) == (pieces is None):
        raise TypeError("split needs either sizes or pieces, and not both")
    length = x.shape[_split_dim(dim, x.dim())]
    lengths: Any = sizes
    if pieces is not None:
        if pieces < 1 or length % pieces:
            raise ValueError(f"pieces is {pieces}, which does not divide {length}, the size of dim")
        lengths = [length // pieces] * pieces
    elif isinstance(sizes, (int, torch.SymInt)) or getattr(sizes, "ndim", None) == 0:
        lengths = _chunks(length, sizes)
    return tuple(_split(x, list(lengths), dim))


def _split_dim(dim: int, rank: int) -> int:
    if rank == 0:
        raise RuntimeError("x has no dims; split expects at least a 1-dimensional tensor")
    return wrap_dim(dim, rank)


def _chunks(length: int, size: Any) -> list[int]:
    if size < 0 or (size == 0 and length != 0):
        raise RuntimeError(f"sizes is {size}; a dim of size {length} needs a positive one")
    whole = 0 if length == 0 else (length - 1) // size
    return [size] * whole + [length - whole * size]


def _results(x: Layout, sizes: Sequence[int], dim: int) -> list[Layout]:
    dim = _split_dim(dim, len(x.shape))
    if any(size < 0 for size in sizes):
        raise RuntimeError(f"sizes is {list(sizes)}; split expects only non-negative entries")
    if sum(sizes) != x.shape[dim]:
        raise RuntimeError(
            f"sizes is {list(sizes)}; split expects it to sum exactly to {x.shape[dim]}, "
            f"the size of x in dim {dim}"
        )
    before, after = x.shape[:dim], x.shape[dim + 1 :]
    return [dense((*before, size, *after), x.dtype, x.device) for size in sizes]


def _reference(x: Tensor, sizes: list[int], dim: int) -> list[Tensor]:
    views = x.split_with_sizes(sizes, dim)
    return [view.clone(memory_format=torch.contiguous_format) for view in views]


def _on_cpu(call: Call, outs: list[Layout], x: Layout, sizes: list[int], dim: int) -> Any:
    usual = is_contiguous(x) and min(x.shape, default=0) > 1 and all(size > 1 for size in sizes)
    return (
        call.torch(list, call.torch(torch.split_with_sizes_copy, x, sizes, dim)) if usual else None
    )


def _plan(call: Call, outs: list[Layout], x: Layout, sizes: list[int], dim: int) -> None:
    dim %= len(x.shape)
    if plan_pieces(call, x, outs, dim, splits=True):
        return
    parts = zip(outs, accumulate(sizes, initial=0), sizes)
    plan_moves(call, [Move(out, x.narrow(dim, *part)) for out, *part in parts])


def _vmap(size: int, dims: Any, x: Tensor, sizes: list[int], dim: int) -> list[Tensor]:
    return _split(batch_first(x, dims[0], size), sizes, _split_dim(dim, x.dim() - 1) + 1)


_split = Operator(
    "split(Tensor x, SymInt[] sizes, int dim=0) -> Tensor[]",
    result=_results,
    reference=_reference,
    plan=_plan,
    on_cpu=_on_cpu,
    gradient=Gradient(lambda grads, x, sizes, dim: concat(grads, dim), LINEAR),
    vmap=_vmap,
    inline=_reference,
).call
alias("split.size(Tensor x, SymInt size, int dim=0) -> Tensor[]")(split)
