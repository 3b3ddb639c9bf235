"""Resizing a tensor in place, together with its gradient."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from tritonops._core.checks import whole_number
from tritonops._core.host import as_tensor
from tritonops._core.layout import dense
from tritonops._core.memory import allocating, is_read_only
from tritonops._ops.copy.strided import strided_copy, strided_copy_
from tritonops._tensors.checks import check_tensor, memory_order
from tritonops._tensors.shared_gradients import shares_grad

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
# For each tensor that has shrunk: where it lay, and how many elements it had there. The rest of a
# storage may belong to other tensors, so only this much is room to grow back into.
_rooms = WeakIdKeyDictionary()


def resize_as_(t: Tensor, other: Any) -> Tensor:
    """Give `t` and its gradient the shape of `other`, in place.

    The leading elements, in row-major order, are kept, and new ones are zero.

    Args:
        t: A leaf tensor or a parameter.
        other: A tensor or array. Only its shape is read.

    Returns:
        `t`.

    Examples:
        >>> tritonops.resize_as_(torch.tensor([1, 2, 3]), torch.empty(2, 2)).tolist()
        [[1, 2], [3, 0]]
    """
    check_tensor("t", t)
    shape = as_tensor(other, "other").shape
    return t if shape == t.shape else _resize(t, lambda x: reshaped(x, shape))


def resize_batch_(t: Tensor, n: int) -> Tensor:
    """Resize the first dim of a tensor and its gradient in place. New samples are zero.

    A channels-last tensor stays so. A tensor that has shrunk grows back into its own memory; beyond
    that it gets new memory, so growing a view never overwrites its base. An optimizer's state is
    not resized with its parameter.

    Args:
        t: A leaf tensor or a parameter.
        n: The new size of its first dim.

    Returns:
        `t`.

    Examples:
        >>> tritonops.resize_batch_(torch.tensor([[1, 2]]), 2).tolist()
        [[1, 2], [0, 0]]
    """
    check_tensor("t", t)
    n = whole_number("n", n, 0)
    if t.dim() == 0:
        raise ValueError("t is 0-dimensional; give a batch of shape (N, ...)")
    return t if n == len(t) else _resize(t, lambda x: _rebatched(x, n))


@contextmanager
def untracked(t: Tensor) -> Iterator[None]:
    """No autograd, and new tensors are inference tensors only if `t` is one."""
    with torch.inference_mode(t.is_inference()), torch.no_grad():
        yield


def check_resizable(name: str, t: Tensor) -> None:
    if not t.is_leaf:
        raise ValueError(f"{name} is the result of an operation; resize a leaf, or detach it")
    if shares_grad(t):
        raise ValueError(f"{name} shares its gradient, so it must keep its shape")
    if t.grad is not None:
        check_tensor(f"{name}.grad", t.grad)


def _resize(t: Tensor, resized: Callable[[Tensor], Tensor]) -> Tensor:
    check_resizable("t", t)
    with untracked(t):
        adopt(t, resized(t), None if t.grad is None else resized(t.grad))
    return t


def _place(t: Tensor) -> tuple[int, int, int]:
    storage = t.untyped_storage()
    return storage.data_ptr(), storage.nbytes(), int(t.storage_offset())


def _room(t: Tensor) -> int:
    """How many consecutive elements, from its first on, belong to `t`."""
    place, room = _rooms.get(t, (None, 0))
    gapless = memory_order(t) is not None
    return max(room if place == _place(t) else 0, t.numel() * gapless)


def sized(t: Tensor, shape: Sequence[int], strides: Sequence[int] | None = None) -> Tensor:
    """A dense tensor for `t` to become: over its memory if that fits and is laid out alike."""
    alike = t.is_contiguous() or strides == t.stride()
    strides = strides or dense(tuple(shape), t.dtype, t.device).strides
    if alike and prod(shape) <= _room(t) and not is_read_only(t):
        return t.detach().as_strided(shape, strides)
    size = prod(shape) * t.itemsize
    with allocating(f"a tensor of shape {tuple(shape)}", size, t.device, "ask for a smaller one"):
        return t.new_empty_strided(shape, strides)


def _keep(out: Tensor, kept: Tensor) -> None:
    """Fill `out` with the rows of `kept`, unless they are already in place, and then zeros."""
    if _place(out) != _place(kept):
        strided_copy_(out[: len(kept)], kept)
    if len(out) > len(kept):
        strided_copy_(out[len(kept) :], out.new_zeros(()))


def reshaped(t: Tensor, shape: Sequence[int]) -> Tensor:
    out = sized(t, shape)
    rows = t.detach() if t.is_contiguous() else strided_copy(t.detach())
    _keep(out.view(-1), rows.view(-1)[: out.numel()])
    return out


def _rebatched(t: Tensor, n: int) -> Tensor:
    if n <= len(t):
        return t.detach()[:n]
    shape, strides = (n, *t.shape[1:]), None
    if t.dim() in _CHANNELS_LAST:
        last = dense(shape, t.dtype, t.device, _CHANNELS_LAST[t.dim()]).strides
        strides = last if last == t.stride() else None
    out = sized(t, shape, strides)
    _keep(out, t.detach())
    return out


def adopt(t: Tensor, data: Tensor, grad: Tensor | None) -> None:
    """Make `t` become `data`, and its gradient `grad`, while both stay the same objects."""
    changes = [(t, data)] if t.grad is None or grad is None else [(t.grad, grad), (t, data)]
    for old, _ in changes:
        _rooms[old] = _place(old), _room(old)
    try:
        _swap_in(changes)
    except KeyboardInterrupt:  # half way, `t` is empty or does not fit its gradient
        _swap_in(changes)
        raise


def _swap_in(changes: list[tuple[Tensor, Tensor]]) -> None:
    for t, data in changes:
        if t.requires_grad:
            # A live graph keeps the node that accumulates into `t`, which expects the old shape.
            # Torch drops that node only when the dtype or device changes.
            other = torch.float64 if data.dtype == torch.float32 else torch.float32
            t.data = t.new_empty(0, dtype=other)
        t.data = data
        torch.autograd.graph.increment_version(t)
