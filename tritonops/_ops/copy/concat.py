"""concat and stack."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from tritonops._core.checks import aliased, wrap_dim
from tritonops._core.dtypes import element
from tritonops._core.layout import Layout, at_least_one, dense, layout_of, suggested_format
from tritonops._ops.copy.pieces import plan_pieces
from tritonops._ops.copy.plan import plan_moves
from tritonops._ops.copy.strided import (
    cast_gradient,
    castable,
    plan_clone,
    strided_copy,
    strided_copy_,
)
from tritonops._ops.copy.tiles import Move
from tritonops._runtime.autograd import LINEAR, Gradient, ListedInput
from tritonops._runtime.call import Call, TorchStep
from tritonops._runtime.executor import MISS
from tritonops._runtime.library import Operator, alias, batch_first
from tritonops._runtime.schema import check_tensor_list

Layouts = Sequence[Layout]


def concat(
    tensors: Sequence[Tensor],
    dim: int = 0,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    axis: int | None = None,
) -> Tensor:
    """Like `torch.cat`, with its type promotion and memory format. Differentiable. Alias: `cat`.

    Args:
        tensors: A list or tuple of tensors on one device, with any strides and dtypes.
        dim: The dim to join along.
        dtype: Cast each input directly to this dtype, instead of promoting.
        out: A tensor of the result's shape to fill. Outside `torch.compile` it may also have no
            elements, and is then resized. As in torch, it may not share memory with a dense input.
        axis: Alias of `dim`.

    Returns:
        The joined tensor, or `out`.

    Examples:
        >>> tritonops.concat([torch.ones(2, 1), torch.ones(2, 3)], 1).shape
        torch.Size([2, 4])
    """
    if axis is not None:
        dim = aliased("dim", dim, 0, axis)
    if out is None:
        return _concat(tensors, dim, dtype)
    return _join_out(out, tensors, dim, dtype, False)


def stack(
    tensors: Sequence[Tensor],
    dim: int = 0,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    axis: int | None = None,
) -> Tensor:
    """Like `torch.stack`: join `tensors` of one shape along a new `dim`. Differentiable.

    `dtype`, `out` and `axis` are as in `concat`.

    Returns:
        The stacked tensor, or `out`.

    Examples:
        >>> tritonops.stack([torch.ones(3), torch.zeros(3)], 1).shape
        torch.Size([3, 2])
    """
    if axis is not None:
        dim = aliased("dim", dim, 0, axis)
    if out is None:
        return _stack(tensors, dim, dtype)
    return _join_out(out, tensors, dim, dtype, True)


def _is_skipped(layout: Layout) -> bool:
    """`torch.cat` lets a tensor of shape (0,) join tensors of any shape."""
    return len(layout.shape) == 1 and layout.shape[0] == 0


def _concat_shape(inputs: Layouts, dim: int) -> list[int]:
    for i, layout in enumerate(inputs):
        if not layout.shape:
            raise RuntimeError(f"zero-dimensional tensor (at position {i}) cannot be concatenated")
    joined = [(i, layout.shape) for i, layout in enumerate(inputs) if not _is_skipped(layout)]
    if not joined:
        return [0]
    leader, first = joined[0]
    dim = wrap_dim(dim, len(first))
    for i, shape in joined:
        if len(shape) != len(first):
            rule = "Tensors must have same number of dimensions"
        elif any(a != b for d, (a, b) in enumerate(zip(shape, first)) if d != dim):
            rule = f"Sizes of tensors must match except in dimension {dim}"
        else:
            continue
        raise RuntimeError(
            f"{rule}: tensors[{leader}] has shape {tuple(first)} and tensors[{i}] {tuple(shape)}"
        )
    return [*first[:dim], sum(shape[dim] for _, shape in joined), *first[dim + 1 :]]


def _joined(stacked: bool, inputs: Layouts, dim: int, dtype: Any) -> Layout:
    if not inputs:
        error = RuntimeError if stacked else ValueError
        raise error("tensors is empty; expected a non-empty list of tensors")
    first = inputs[0]
    dtype = dtype or reduce(torch.promote_types, (layout.dtype for layout in inputs))
    element(dtype)
    if stacked:
        dim = wrap_dim(dim, len(first.shape) + 1)
        for i, layout in enumerate(inputs):
            if layout.shape != first.shape:
                raise RuntimeError(
                    "stack expects each tensor to be equal size, but got "
                    f"{list(first.shape)} at entry 0 and {list(layout.shape)} at entry {i}"
                )
        if dim == len(first.shape):
            return _joined(False, [layout.unsqueeze(dim) for layout in inputs], dim, dtype)
        shape = list(first.shape)
        shape[dim] = shape[dim] * len(inputs)
    else:
        shape = _concat_shape(inputs, dim)
    formats = {suggested_format(layout) for layout in inputs}
    memory_format = formats.pop() if len(formats) == 1 else torch.contiguous_format
    out = dense(shape, dtype, first.device, memory_format)
    if stacked:  # torch concatenates along `dim`, and then views that dim as two
        strides: list[Any] = list(out.strides)
        strides.insert(dim, strides[dim] * at_least_one(first.shape[dim]))
        shape[dim : dim + 1] = len(inputs), first.shape[dim]
        out = out._replace(shape=tuple(shape), strides=tuple(strides))
    return out


def _reference(stacked: bool, tensors: list[Tensor], dim: int, dtype: Any) -> Tensor:
    dtype = dtype or reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
    with torch.autocast(tensors[0].device.type, enabled=False):
        return (torch.stack if stacked else torch.cat)([x.to(dtype) for x in tensors], dim)


def _on_cpu(stacked: bool, call: Call, out: Layout, inputs: Layouts, dim: int, dtype: Any) -> Any:
    if dtype is not None and any(layout.dtype != dtype for layout in inputs):
        return None
    return call.torch(torch.stack if stacked else torch.cat, inputs, dim, differentiable=True)


def _plan(stacked: bool, call: Call, out: Layout, inputs: Layouts, dim: int, dtype: Any) -> None:
    dim %= len(out.shape)
    joined = [layout for layout in inputs if not _is_skipped(layout)]
    if not stacked and plan_pieces(call, out, joined, dim, splits=False):
        return
    moves, start = [], 0
    for layout in inputs if stacked else joined:
        source = castable(call, layout, out.dtype)
        source = source.unsqueeze(dim) if stacked else source
        moves.append(Move(out.narrow(dim, start, source.shape[dim]), source))
        start = start + source.shape[dim]
    plan_moves(call, moves)


def _backward(stacked: bool, grad: Tensor, inputs: list[ListedInput], dim: int, _: Any) -> Any:
    """Views of `grad`, as torch gives, wherever no cast is needed."""
    dim %= grad.dim()
    if stacked:
        pieces = grad.unbind(dim)
    else:
        lengths = [0 if _is_skipped(x.layout) else x.layout.shape[dim] for x in inputs]
        pieces = grad.split_with_sizes(lengths, dim)
    return [
        cast_gradient(piece.reshape(0) if _is_skipped(x) else piece, x.dtype) if needed else None
        for piece, (x, needed) in zip(pieces, inputs)
    ]


def _vmap(stacked: bool, size: int, dims: Any, tensors: Any, dim: int, dtype: Any) -> Tensor:
    batches = [batch_first(tensor, d, size) for tensor, d in zip(tensors, dims[0])]
    samples = [layout_of(batch).select(0, 0) for batch in batches]
    out = _joined(stacked, samples, dim, dtype)
    if not stacked:
        batches = [x for x, sample in zip(batches, samples) if not _is_skipped(sample)] or batches
    return (_stack if stacked else _concat)(batches, dim % len(out.shape) + 1, out.dtype)


_concat, _stack = (
    Operator(
        f"{name}(Tensor[] tensors, int dim=0, ScalarType? dtype=None) -> Tensor",
        result=partial(_joined, stacked),
        reference=partial(_reference, stacked),
        plan=partial(_plan, stacked),
        on_cpu=partial(_on_cpu, stacked),
        gradient=Gradient(partial(_backward, stacked), LINEAR),
        vmap=partial(_vmap, stacked),
        inline=partial(_reference, stacked),
    ).call
    for name, stacked in (("concat", False), ("stack", True))
)
alias("cat(Tensor[] tensors, int dim=0, ScalarType? dtype=None) -> Tensor")(_concat)


def _check_out(out: Layout, inputs: Layouts, dim: int, dtype: Any, stacked: bool) -> Layout:
    """All checks of `out` but that of its shape. Returns the layout that it would be given."""
    result = _joined(stacked, inputs, dim, dtype)
    if dtype not in (None, out.dtype):
        raise TypeError(f"dtype is {dtype} but out is {out.dtype}; leave dtype out, or match them")
    if not torch.can_cast(result.dtype, out.dtype):
        raise TypeError(f"input types can't be cast to out: {result.dtype} to {out.dtype}")
    return result


def _check_into(out: Layout, inputs: Layouts, dim: int, dtype: Any, stacked: bool) -> None:
    result = _check_out(out, inputs, dim, dtype, stacked)
    if tuple(out.shape) != result.shape:
        raise RuntimeError(
            f"out has shape {tuple(out.shape)}, but the result {result.shape}; give it that shape, "
            "or no elements, as after out.resize_(0)"
        )


def _refuse_shared(out: Tensor, tensors: Sequence[Tensor]) -> None:
    """As in torch, a dense input may not overlap a dense `out`. Interleaved ones are copied."""
    for i, tensor in enumerate(tensors):
        ends = [x.data_ptr() + x.nbytes for x in (out, tensor) if layout_of(x).span == x.nbytes]
        start = max(out.data_ptr(), tensor.data_ptr())
        if tensor is out or (len(ends) == 2 and start < min(ends)):
            raise RuntimeError(
                f"unsupported operation: tensors[{i}] and out share memory; clone the input"
            )


def _reference_into(out: Tensor, tensors: Any, dim: int, dtype: Any, stacked: bool) -> None:
    _refuse_shared(out, tensors)
    out.copy_(_reference(stacked, tensors, dim, out.dtype))


def _join_apart(out: Tensor, tensors: Any, dim: int, stacked: bool) -> None:
    (torch.stack if stacked else torch.cat)(tensors, dim, out=out)


def _into_on_cpu(
    call: Call, _: None, out: Layout, inputs: Layouts, dim: int, dtype: Any, stacked: bool
) -> TorchStep | None:
    if call.overlaps(inputs, [out]):
        call.check(_refuse_shared, out, inputs)
        return None
    if any(layout.dtype != out.dtype for layout in inputs):
        return None
    return call.torch(_join_apart, out, inputs, dim, stacked)


def _plan_into(
    call: Call, _: None, out: Layout, inputs: Layouts, dim: int, dtype: Any, stacked: bool
) -> None:
    if call.overlaps(inputs, [out]):
        call.check(_refuse_shared, out, inputs)
        inputs = [plan_clone(call, layout) for layout in inputs]
    _plan(stacked, call, out, inputs, dim, dtype)


def _inline_into(out: Tensor, tensors: Any, dim: int, dtype: Any, stacked: bool) -> Any:
    return strided_copy_(out, _reference(stacked, tensors, dim, out.dtype))


_into = Operator(
    "_join_(Tensor(a!) out, Tensor[] tensors, int dim, ScalarType? dtype, bool stacked) -> ()",
    result=_check_into,
    reference=_reference_into,
    plan=_plan_into,
    on_cpu=_into_on_cpu,
    inline=_inline_into,
    writes_for_users=True,
)


def _join_out(out: Tensor, tensors: Any, dim: int, dtype: Any, stacked: bool) -> Tensor:
    """Fill `out`. An operator cannot resize its argument, so that happens here.

    Only an empty one is resized: a view of the wrong shape would overwrite the rest of its base.
    """
    if _into.attempt(out, tensors, dim, dtype, stacked) is not MISS:
        return out
    if not torch.compiler.is_compiling() and isinstance(out, Tensor) and not out.numel():
        check_tensor_list("tensors", tensors)
        layouts = layout_of(out), list(map(layout_of, tensors))
        _into.check(layouts)
        result = _check_out(*layouts, dim, dtype, stacked)
        refused = torch.is_grad_enabled() and any(t.requires_grad for t in (out, *tensors))
        if tuple(out.shape) != result.shape and not refused:
            _refuse_shared(out, tensors)
            storage = out.untyped_storage()
            tensors = [strided_copy(x) if x.untyped_storage() is storage else x for x in tensors]
            _resize(out, result)
    _into.call(out, tensors, dim, dtype, stacked)
    return out


def _resize(out: Tensor, result: Layout) -> None:
    before = (out.shape, out.stride())
    try:
        out.resize_(result.shape, memory_format=suggested_format(result))
    except RuntimeError:  # `resize_` sets the shape first, and leaves it without memory
        out.as_strided_(*before)
        raise
