"""`Convert` in plain torch, and its gradient."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tritonops._core import convert as _convert
from tritonops._core.convert import Convert
from tritonops._core.dtypes import ELEMENTS
from tritonops._core.layout import Layout
from tritonops._runtime.call import Call, TorchStep
from tritonops._runtime.upload import upload_constant


def _per_channel(
    value: Any, convert: Convert, rank: int, dtype: torch.dtype, device: torch.device
) -> Any:
    """A mean or std in the form that broadcasts against a converted batch."""
    if isinstance(value, Sequence):
        value = upload_constant(torch.tensor(value, dtype=dtype, device="cpu"), device)
    if not isinstance(value, Tensor):
        return value
    return value.to(dtype).reshape(-1, *[1] * (rank - 1 - _convert.channel_axis(convert, rank)))


def _arithmetic(convert: Convert, mean: Any, std: Any, *values_like: Any) -> list[tuple[Any, Any]]:
    """The in-place methods that normalise a batch, each with its argument."""
    steps = [(Tensor.mul_, convert.scale, 1), (Tensor.sub_, mean, 0), (Tensor.div_, std, 1)]
    return [
        (method, _per_channel(value, convert, *values_like))
        for method, value, idle in steps
        if isinstance(value, Tensor) or value != idle
    ]


def can_rearrange(dtype: torch.dtype) -> bool:
    """Torch neither flips nor stacks fp8 and the wider unsigned integers."""
    return dtype == torch.uint8 or ELEMENTS[dtype].family not in ("fp8", "uint")


def only_widens(convert: Convert, source: torch.dtype) -> bool:
    """Whether it is just a cast to an integer type that holds every value, as for labels."""
    if convert.dtype.is_floating_point or convert != Convert(convert.dtype):
        return False
    return not _convert.narrows(ELEMENTS[source], ELEMENTS[convert.dtype])


def rearranged(batch: Tensor, convert: Convert, working: torch.dtype) -> Tensor:
    """`batch` with its axes, channels and rows in their converted order. It may be a view."""
    rank = batch.dim()
    batch = batch.permute(_convert.axis_order(convert, rank))
    batch = batch if can_rearrange(batch.dtype) else batch.to(working)
    batch = batch.flip(-2) if convert.flip_rows else batch
    if convert.channels is not None:
        dim = _convert.channel_axis(convert, rank)
        with torch.autocast(batch.device.type, enabled=False):
            batch = torch.stack([batch.select(dim, channel) for channel in convert.channels], dim)
    return batch


def normalised(batch: Tensor, convert: Convert, mean: Any, std: Any) -> Tensor:
    """The arithmetic and the cast of `convert` on a rearranged batch, in new memory."""
    if not convert.dtype.is_floating_point:
        return batch.to(convert.dtype, copy=True, memory_format=convert.memory_format)
    rank, working = batch.dim(), _convert.working_dtype(convert, batch.dtype)
    values = batch.to(working, copy=True, memory_format=convert.memory_format)
    for method, argument in _arithmetic(convert, mean, std, rank, working, batch.device):
        method(values, argument)
    return values.to(convert.dtype)


def convert_on_cpu(
    call: Call, out: Layout, batch: Layout | TorchStep, source: torch.dtype, convert: Convert
) -> None:
    """`rearranged` and `normalised` as prepared steps, for a `batch` of the dtype `source`."""
    rank, working = len(out.shape), _convert.working_dtype(convert, source)
    values = out if out.dtype == working else call.allocate(out._replace(dtype=working))
    if convert.layout == "HWC":
        batch = call.torch(Tensor.permute, batch, tuple(_convert.axis_order(convert, rank)))
    if convert.flip_rows:
        batch = call.torch(Tensor.flip, batch, -2)
    if convert.channels is None:
        call.torch(Tensor.copy_, values, batch)
    else:
        call.torch(
            _copy_channels, values, batch, _convert.default_channel_axis(rank), convert.channels
        )
    steps = _arithmetic(convert, convert.mean, convert.std, rank, working, out.device)
    for method, argument in steps:
        call.torch(method, values, argument)
    if values is not out:
        call.torch(Tensor.copy_, out, values)


def _copy_channels(out: Tensor, batch: Tensor, dim: int, channels: Sequence[int]) -> None:
    for plane, channel in zip(out.unbind(dim), channels):
        plane.copy_(batch.select(dim, channel))


def convert_gradient(grad: Tensor, source: Layout, convert: Convert, std: Any) -> Tensor:
    """The gradient for rows of `source`, from that of their conversion, in the working dtype.

    `std` is that of the recipe, as `convert` may have a stand-in.
    """
    grad = grad.to(_convert.working_dtype(convert, source.dtype))
    std = _per_channel(std, convert, grad.dim(), grad.dtype, grad.device)
    grad = grad * convert.scale / std
    order = _convert.axis_order(convert, grad.dim())
    if convert.channels is not None:
        dim = _convert.channel_axis(convert, grad.dim())
        planes = [torch.zeros_like(grad.select(dim, 0))] * source.shape[order[dim]]
        for plane, channel in zip(grad.unbind(dim), convert.channels):
            planes[channel] = planes[channel] + plane
        grad = torch.stack(planes, dim)
    if convert.flip_rows:
        grad = grad.flip(-2)
    return grad.permute([order.index(dim) for dim in range(len(order))])
