"""Short cuts for a concat or a split whose sizes are new, as with boxes or graphs on every step.

Describing and planning a call costs microseconds for each tensor. These take only the usual case,
look at all tensors in a few loops that run in C, and return `MISS` for anything else. That includes
every bad argument, so the errors stay those of the operators.
"""

from collections.abc import Callable, Sequence
from math import gcd, prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritonops._core.dtypes import ELEMENTS
from tritonops._core.layout import dense
from tritonops._runtime import internals
from tritonops._runtime.backend import HAS_TRITON, uses_kernels
from tritonops._runtime.prepared import MISS, SHORT_LIST, has_come_before, have_memory
from tritonops._runtime.schema import PLAIN_TENSORS

if HAS_TRITON:
    from tritonops._ops.copy.pieces import move_pieces, suits

_MOST_KINDS = 256


class _Kind(NamedTuple):
    """Tensors that are contiguous, and differ only in the size of one dim."""

    holds: Callable[[Sequence[Tensor]], bool]  # of a list
    before: tuple[int, ...]  # the sizes of the dims before that one
    after: tuple[int, ...]
    rows: int  # their products
    unit: int
    strides: tuple[int, ...]  # from that dim on

    def empty(self, length: int, like: Tensor, device: torch.device) -> Tensor:
        shape = (*self.before, length, *self.after)
        if self.before or (like.is_cuda and device.index != internals.current_gpu()):
            return like.new_empty(shape)
        return internals.EMPTY_STRIDED[device.type](shape, self.strides, like.dtype)


_kinds: dict[tuple[Any, ...], _Kind] = {}


def _kind_of(tensors: Sequence[Tensor], dim: Any) -> _Kind | None:
    """Their kind, if they have one and the kernel for dense pieces can take it."""
    first = tensors[0]
    if type(dim) is not int or first.is_nested or not -first.dim() <= dim < first.dim():
        return None
    dim, shape = dim % first.dim(), tuple(first.shape)
    before, after = shape[:dim], shape[dim + 1 :]
    kind = _kinds.get(key := (before, after, first.dtype))
    if kind is None or not kind.holds(tensors):
        rows, unit = prod(before), prod(after)
        if not (rows * unit and first.dtype in ELEMENTS and internals.dispatches_plainly([first])):
            return None
        if len(_kinds) >= _MOST_KINDS:
            _kinds.clear()
        strides = dense((2, *after), first.dtype, first.device).strides
        holds = internals.list_guard(first, [*before, None, *after], [*[None] * dim, *strides])
        kind = _kinds[key] = _Kind(holds, before, after, rows, unit, strides)
        if not kind.holds(tensors):
            return None
    return None if dim and not all(map(Tensor.is_contiguous, tensors)) else kind


def _addresses(tensors: Sequence[Tensor]) -> list[int] | None:
    """None if a tensor has lost its memory, or came from elsewhere and is not aligned."""
    addresses, size = list(map(Tensor.data_ptr, tensors)), tensors[0].itemsize
    return addresses if gcd(size, *addresses) == size and have_memory(tensors, addresses) else None


def _needs_gradient(first: Tensor) -> bool:
    return first.requires_grad and torch.is_grad_enabled() and not internals.autograd_is_bypassed()


def _by_torch(tensors: Sequence[Tensor], dim: Any) -> Any:
    first = tensors[0]
    usual = type(dim) is int and PLAIN_TENSORS.issuperset(map(type, tensors))
    if not usual or first.dtype not in ELEMENTS or torch.is_autocast_enabled(first.device.type):
        return MISS
    try:  # a tensor that is sparse or a transform's wrapper has no address
        held = have_memory(tensors, list(map(Tensor.data_ptr, tensors)))
        return torch.cat(list(tensors), dim) if held and not first.is_nested else MISS
    except (RuntimeError, IndexError):
        return MISS


def concat_fresh(record: Any, tensors: Any, dim: Any, dtype: Any) -> Any:
    """`record` takes over a call that needs a gradient."""
    listed = type(tensors) in (list, tuple) and tensors and type(tensors[0]) in PLAIN_TENSORS
    if not listed or dtype is not None:
        return MISS
    first = tensors[0]
    if not (first.is_cuda or first.is_cpu):
        return MISS
    if not uses_kernels(device := first.device):
        return _by_torch(tensors, dim) if len(tensors) > SHORT_LIST else MISS
    if not ((kind := _kind_of(tensors, dim)) and (addresses := _addresses(tensors))):
        return MISS
    if first.dim() in (4, 5) and first.stride(1) <= first.stride(-1):
        return MISS  # such strides may read as channels-last, which the result would then have
    rows, unit = kind.rows, kind.unit
    counts = tuple(map(Tensor.numel, tensors))
    if record and _needs_gradient(first):
        return MISS if has_come_before("gradient", counts, unit) else record(tensors, dim, None)
    widths = counts if rows == 1 else [count // rows for count in counts]
    length = sum(widths) // unit
    if not (length and suits(rows, widths, first.itemsize)) or has_come_before(counts, unit):
        return MISS
    out = kind.empty(length, first, device)
    move_pieces(out, addresses, widths, rows, splits=False)
    return out


def split_fresh(record: Any, x: Any, lengths: Any, dim: Any) -> Any:
    """The same for `split`."""
    listed = type(lengths) in (list, tuple) and set(map(type, lengths)) == {int}
    if not (listed and type(x) in PLAIN_TENSORS and (x.is_cuda or x.is_cpu)):
        return MISS
    if not (uses_kernels(device := x.device) and (kind := _kind_of([x], dim)) and _addresses([x])):
        return MISS
    rows, unit = kind.rows, kind.unit
    widths = [length * unit for length in lengths]
    if min(lengths) < 0 or not 0 < sum(lengths) == x.shape[dim]:
        return MISS
    if record and _needs_gradient(x):
        return MISS if has_come_before("gradient", *widths, rows) else record(x, lengths, dim)
    if not suits(rows, widths, x.itemsize) or has_come_before(*widths, rows):
        return MISS
    outs = [kind.empty(length, x, device) for length in lengths]
    move_pieces(x, list(map(Tensor.data_ptr, outs)), widths, rows, splits=True)
    return outs
