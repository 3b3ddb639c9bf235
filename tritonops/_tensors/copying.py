"""Copying a tensor together with its gradient, into another or to another device."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from tritonops._core.host import as_tensor
from tritonops._ops.copy.strided import strided_copy_
from tritonops._runtime.atomic import uninterrupted
from tritonops._runtime.upload import upload
from tritonops._tensors.checks import check_target, check_tensor
from tritonops._tensors.resizing import adopt, check_resizable, reshaped, sized, untracked
from tritonops._tensors.shared_gradients import checked_grad, grad_of, set_grad


def copy_from(dst: Tensor, src: Any, *, copy_grad: bool = False, reshape: bool = False) -> Tensor:
    """Copy the values of `src` into `dst`, outside autograd.

    Args:
        dst: The tensor or parameter to overwrite. It keeps its dtype and device.
        src: A tensor on any device, or an array.
        copy_grad: Also give `dst` a copy of the gradient of `src`, or none if that has none.
        reshape: Resize `dst` and its gradient if the shapes differ, instead of raising.

    Returns:
        `dst`.

    Examples:
        >>> tritonops.copy_from(torch.empty(0), np.arange(3), reshape=True)
        tensor([0., 1., 2.])
    """
    check_tensor("dst", dst)
    src = as_tensor(src, "src")
    check_tensor("src", src)
    if src.is_meta and not dst.is_meta:
        raise NotImplementedError("src is a meta tensor, so it has no values to copy")
    resizes = dst.shape != src.shape
    if resizes and not reshape:
        raise ValueError(
            f"dst has shape {tuple(dst.shape)} and src {tuple(src.shape)}; "
            "give equal shapes, or reshape=True"
        )
    if resizes:
        check_resizable("dst", dst)
    else:
        check_target("dst", dst)
    new_grad = checked_grad("src", src) if copy_grad else None
    if new_grad is not None and not (dst.is_floating_point() or dst.is_complex()):
        raise TypeError(f"dst is {dst.dtype}, which cannot hold the gradient of src")
    if new_grad is not None and not (dst.is_leaf or dst.retains_grad):
        raise ValueError("dst is the result of an operation, so it keeps no gradient; give a leaf")
    grad = grad_of(dst) if new_grad is None else checked_grad("dst", dst)
    several_writes = resizes or copy_grad
    with untracked(dst), uninterrupted() if several_writes else nullcontext():
        source = src.detach()
        if resizes:
            resized = sized(dst, src.shape)
            resized_grad = None if grad is None else reshaped(grad, src.shape)
            strided_copy_(resized, source)
            adopt(dst, resized, resized_grad)
        if new_grad is not None:
            if grad is None or grad.layout != torch.strided:
                grad = torch.empty_like(dst)
            strided_copy_(grad.detach(), new_grad.detach().to_dense())
        if not resizes:
            strided_copy_(dst.detach(), source)
        if copy_grad and (dst.is_leaf or dst.retains_grad):
            set_grad(dst, None if new_grad is None else grad)
    return dst


@contextmanager
def on_device(t: Tensor, device: torch.device | str | int) -> Iterator[Tensor]:
    """Borrow a tensor and its gradient on another device, and write them back after the block.

    Nothing is written back if the block raises.

    Args:
        t: The tensor or parameter to borrow.
        device: Where the block needs it. A copy to the host synchronises with the GPU.

    Returns:
        A context manager that gives the copy. If `t` is already there it gives `t` itself, and
        writes are immediate.

    Examples:
        >>> t = torch.zeros(2)
        >>> with tritonops.on_device(t, "cpu") as borrowed:
        ...     borrowed += 1
        >>> t
        tensor([1., 1.])
    """
    check_tensor("t", t)
    if torch.empty(0, device=device).device == t.device:
        yield t
        return
    check_target("t", t)
    view = _moved(t, torch.device(device))
    yield view.requires_grad_(t.requires_grad)
    copy_from(t, _moved(view, t.device), copy_grad=t.is_leaf or t.retains_grad, reshape=True)


def _moved(t: Tensor, device: torch.device) -> Tensor:
    moved = upload(t.detach(), device, "t")
    if moved.device != t.device and (grad := checked_grad("t", t)) is not None:
        moved.grad = upload(grad.detach().to_dense(), device, "t.grad")
    return moved
