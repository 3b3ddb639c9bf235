"""What a `Convert` makes of a batch's shape, and the errors and doubts that come of the two."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch

from tritonops._core.convert import (
    Convert,
    axis_order,
    channel_axis,
    default_channel_axis,
    is_per_channel,
    value_count,
)
from tritonops._core.layout import Layout, dense
from tritonops._core.pixels import as_rgb
from tritonops._core.symbols import value_of

_HWC_HINT = 'if the last axis holds the channels, give layout="HWC"'
_warned: set[str] = set()


def converted(
    convert: Convert, batch: Layout, name: str, counts: Sequence[int] | None = None
) -> Layout:
    """The layout of `batch` after `convert`, or an error that blames `name`.

    `counts` has the number of values in the mean and the std, where `convert` has stand-ins.
    """
    counts = counts or (value_count(convert.mean), value_count(convert.std))
    per_channel = is_per_channel(convert, counts)
    batch = as_rgb(batch, convert.pixel_format, name) if convert.pixel_format else batch
    rank, sample = len(batch.shape), tuple(batch.shape[1:])

    def misfit(need: str) -> ValueError:
        hint = f"; {_HWC_HINT}" if _looks_interleaved(convert, sample) else ""
        return ValueError(f"{name} has samples of shape {sample}, but its Convert {need}{hint}")

    if batch.dtype.is_complex:
        raise TypeError(f"{name} is {batch.dtype}; Convert needs real input")
    if convert.fill and not convert.dtype.is_floating_point:
        limits = torch.iinfo(convert.dtype)
        if convert.fill % 1 or not limits.min <= convert.fill <= limits.max:
            raise ValueError(
                f"{name} comes as {convert.dtype}, which cannot hold fill={convert.fill}"
            )
    if convert.layout == "HWC" and rank < 4:
        raise misfit("has layout='HWC', which needs at least 3 dims")
    if convert.flip_rows and rank < 3:
        raise misfit("has flip_rows=True, which needs at least 2 dims")
    needed = {torch.channels_last: 4, torch.channels_last_3d: 5}.get(convert.memory_format, rank)
    if rank != needed:
        raise misfit(f"has memory_format={convert.memory_format}, which needs {needed - 1} dims")
    shape = [batch.shape[dim] for dim in axis_order(convert, rank)]
    if convert.channel_dim is not None and not 1 - rank <= convert.channel_dim < rank - 1:
        raise misfit(f"has channel_dim={convert.channel_dim}, which counts without the batch's dim")
    if convert.size is not None:
        if rank < 3 or 0 in shape[-2:]:
            raise misfit("has a size, which needs two image axes that are not empty")
        if per_channel and channel_axis(convert, rank) >= rank - 2:
            raise misfit("has a size, and per-channel values along an axis that it resizes")
        shape[-2:] = convert.size
    if per_channel:
        if rank < 2:
            raise misfit("has per-channel values, which need a channel dim")
        dim = channel_axis(convert, rank)
        if convert.channels is not None:
            if max(convert.channels) >= shape[dim]:
                raise misfit(f"reads channel {max(convert.channels)} of {shape[dim]}")
            shape[dim] = len(convert.channels)
        for option, count in zip(("mean", "std"), counts):
            if count != 1 and count != shape[dim]:
                last = count == sample[-1] and not _looks_interleaved(convert, sample)
                hint = "; for the last axis, give channel_dim=-1" if last else ""
                raise misfit(f"has {count} values of {option} for {shape[dim]} channels{hint}")
    if convert._text not in _warned and (doubt := _doubt(convert, sample, max(counts))):
        warnings.warn(f"{name} has samples of shape {sample}, {doubt}", stacklevel=2)
        _warned.add(convert._text)
    return dense(shape, convert.dtype, batch.device, convert.memory_format)


def _doubt(convert: Convert, sample: tuple[Any, ...], count: int) -> str | None:
    """Why `convert`, with `count` values in its mean or std, may not do what was meant."""
    if _looks_interleaved(convert, sample):
        return f"which Convert reads as (C, H, W); {_HWC_HINT}"
    if convert.channel_dim is not None or any(isinstance(n, torch.SymInt) for n in sample):
        return None
    sizes, axis = list(map(value_of, sample)), convert._axis
    used = {default_channel_axis(len(sizes) + 1) - len(sizes) - 1}
    used |= {-1} if convert.layout == "HWC" else set()
    if axis is not None and axis not in used and -axis <= len(sizes) and sizes[axis] == count:
        return (
            f"whose axis {min(used)} gets the mean and std, though their shape names axis {axis}; "
            "give channel_dim"
        )
    picks = convert.channels or ()
    if len(sizes) == 2 and min(sizes) > 4 and len(picks) > len(set(picks)) == 1:
        return "whose rows Convert takes for channels; for a grey image add an axis, as x[:, None]"
    return None


def _looks_interleaved(convert: Convert, sample: tuple[Any, ...]) -> bool:
    """Whether `convert` takes for the width what seems to be the channels, and that matters."""
    matters = is_per_channel(convert) or convert.flip_rows
    if convert.layout == "HWC" or convert.channel_dim is not None or not (matters or convert.size):
        return False
    if len(sample) < 3 or any(isinstance(size, torch.SymInt) for size in sample):
        return False  # a compiled call is looked at when it runs
    first, second, last = map(value_of, sample[-3:])
    if convert.channels is not None:
        fits = max(convert.channels) < last
    else:
        fits = all(value_count(x) in (1, last) for x in (convert.mean, convert.std))
    return fits and last in (1, 3, 4) and min(first, second) > 4
