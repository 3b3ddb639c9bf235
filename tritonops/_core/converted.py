"""What a `Convert` makes of a batch's shape, and the errors that come of the two."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from tritonops._core.columns import column_names
from tritonops._core.convert import Convert, axis_order, channel_axis, is_per_channel
from tritonops._core.layout import Layout, dense
from tritonops._core.pixels import as_rgb

LAYOUT_HINT = 'give layout="HWC" if the last axis holds the channels, and layout="CHW" if not'
_MOST_INTERLEAVED = 16  # channels, as of a few stacked frames


def converted(convert: Convert, batch: Layout, name: str, counts: Sequence[int]) -> Layout:
    """The layout of `batch` after `convert`, or an error that blames `name`.

    `counts` has the number of values in the mean and the std, for which `convert` has stand-ins.
    """
    per_channel = is_per_channel(convert, counts)
    batch = as_rgb(batch, convert.pixel_format, name) if convert.pixel_format else batch
    rank, sample = len(batch.shape), tuple(batch.shape[1:])

    def misfit(need: str) -> ValueError:
        return ValueError(f"{name} has samples of shape {sample}, but its Convert {need}")

    if batch.dtype.is_complex:
        raise TypeError(f"{name} is {batch.dtype}; Convert needs real input")
    if convert.fill and not convert.dtype.is_floating_point:
        limits = torch.iinfo(convert.dtype)
        if convert.fill % 1 or not limits.min <= convert.fill <= limits.max:
            raise misfit(f"gives {convert.dtype}, which cannot hold fill={convert.fill}")
    if convert.layout == "HWC" and rank < 4:
        raise misfit("has layout='HWC', which needs at least 3 dims; for grey images leave it out")
    if convert.flip_rows and rank < 3:
        raise misfit("has flip_rows=True, which needs at least 2 dims")
    needed = {torch.channels_last: 4, torch.channels_last_3d: 5}.get(convert.memory_format, rank)
    if rank != needed:
        raise misfit(f"has memory_format={convert.memory_format}, which needs {needed - 1} dims")
    shape = [batch.shape[dim] for dim in axis_order(convert, rank)]
    if convert.channel_dim is not None and not 1 - rank <= convert.channel_dim < rank - 1:
        raise misfit(
            f"has channel_dim={convert.channel_dim}, as given or from the shape of its mean or "
            "std; give one that counts without the batch's dim"
        )
    if doubt := _doubt(convert, sample, max(counts)):
        raise misfit(doubt)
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
                hint = "; channel_dim chooses their axis, and so do kept dims of the mean or std"
                if convert.layout != "HWC" and looks_interleaved(sample):
                    hint = '; if the last axis holds them, give layout="HWC"'
                elif count == sample[-1]:
                    hint = "; for the last axis, give channel_dim=-1"
                raise misfit(f"has {count} values of {option} for {shape[dim]} channels{hint}")
    return dense(shape, convert.dtype, batch.device, convert.memory_format)


def _doubt(convert: Convert, sample: tuple[Any, ...], count: int) -> str | None:
    """Why the axes that `convert`, with `count` values in its mean or std, acts on are a guess."""
    picks, rank = convert.channels or (), len(sample)
    if (convert.size or convert.flip_rows) and may_end_in_channels(convert, sample):
        return f"would take the last two axes for the image; {LAYOUT_HINT}"
    if not (guesses_channels(convert, sample) and rank > 1 and (picks or count > 1)):
        return None
    if picks and looks_interleaved(sample) and max(picks) < sample[-1]:
        return f"would take axis -3 for the channels; {LAYOUT_HINT}"
    if rank == 2 and len(picks) > len(set(picks)) == 1 and sample[0] > 4:
        return (
            "would take the rows for channels; for grey images add an axis, as in x[:, None], and "
            "otherwise give channel_dim=0"
        )
    axis = max(rank - 3, 0)
    size = sample[axis]
    if picks or size == count:
        for other in (*range(axis), rank - 1):
            if sample[other] == size or (picks and other < axis and sample[other] == 3):
                return f"may mean axis {axis} or axis {other} for the channels; give channel_dim"
    return None


def guesses_channels(convert: Convert | None, sample: Sequence[Any]) -> bool:
    """Whether nothing says where the channels are. A compiled call is looked at when it runs."""
    told = convert and (
        (convert.layout and len(sample) > 2)
        or convert.channel_dim is not None
        or convert.pixel_format
        or not convert._checks
    )
    return not (told or any(isinstance(size, torch.SymInt) for size in sample))


def may_end_in_channels(convert: Convert | None, sample: Sequence[Any]) -> bool:
    """Whether the last two axes, which are taken for the image, may hold the channels."""
    rank = len(sample)
    if convert and convert.channel_dim is not None and not convert.layout:
        return rank > 2 and convert.channel_dim % rank >= rank - 2
    return guesses_channels(convert, sample) and looks_interleaved(sample)


def looks_interleaved(sample: Sequence[Any]) -> bool:
    """Whether the last axis is more like the channels than the third from last is."""
    if len(sample) < 3:
        return False
    first, second, last = sample[-3:]
    return bool(first > 4 and last <= _MOST_INTERLEAVED and last < first and last < second)


def is_mask(data: Any) -> bool:
    return type(data).__name__ == "Mask" or getattr(data, "_is_mask", False) is True


def suited(convert: Convert, data: Any, name: str, columns: Any = None) -> Convert:
    """`convert` for what the type of `data` says of it: the names of its columns, or that it is
    torchvision's `Mask`, whose labels must not be blended."""
    changes: dict[str, Any] = {}
    if is_mask(data) and convert.interpolation != "nearest":
        changes["interpolation"] = "nearest"
    if convert._columns and (columns := columns or column_names(data)):
        if convert.channels and max(convert.channels) < len(columns):
            columns = [columns[channel] for channel in convert.channels]
        for option, own in convert._columns:
            if missing := [column for column in columns if column not in own]:
                raise ValueError(
                    f"{name} has the column {missing[0]!r}, but the Convert's {option} has {own}; "
                    "rename them, or give an array to match them by position"
                )
            if own != columns and len(own) > 1:
                changes[option] = [getattr(convert, option)[own.index(x)] for x in columns]
    return replace(convert, **changes) if changes else convert
