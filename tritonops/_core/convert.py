"""`Convert`: what happens to each sample inside the copy that moves it."""

import ast
import warnings
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import lru_cache
from math import isfinite
from operator import index
from typing import Any

import torch

from tritonops._core.checks import whole_number
from tritonops._core.dtypes import ELEMENTS
from tritonops._core.host import as_array
from tritonops._core.layout import Layout, dense
from tritonops._core.symbols import value_of

MAX_CHANNELS = 256  # per-channel values are compiled into the kernel
_HWC_HINT = 'if the last axis holds the channels, give layout="HWC"'
_warned: set[str] = set()
_TENSOR = "tensor"  # in a text, stands for a mean or std that an operator gets beside it
_ANY_TENSOR = torch.empty(1, device="meta")  # and in the Convert that is decoded from that


def _listed(value: Any) -> Any:
    """The values of a tensor, an array or anything like one."""
    return (value if isinstance(value, torch.Tensor) else as_array(value, "it")).flatten().tolist()


def _floats(name: str, value: Any) -> tuple[float, ...]:
    try:  # in plain Python, since a Convert is also made while torch is tracing
        plain = value if isinstance(value, (int, float, list, tuple)) else _listed(value)
        values = [float(each) for each in (plain if isinstance(plain, Sequence) else [plain])]
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} is {value!r}; give a number, or one for each channel") from error
    if not 0 < len(values) <= MAX_CHANNELS:
        raise ValueError(f"{name} has {len(values)} values; give 1 to {MAX_CHANNELS}")
    _check_values(name, values)
    return tuple(values)


def _check_values(name: str, values: Sequence[float]) -> None:
    for i, value in enumerate(values):
        if not isfinite(value) or (name == "std" and value == 0):
            rule = "cannot be zero" if value == 0 else "must be finite"
            raise ValueError(f"{name}{f'[{i}]' * (len(values) > 1)} is {value}; it {rule}")


def _named_axis(statistics: Sequence[Any]) -> int | None:
    """The axis, from the end, along which a mean or std with kept dims would broadcast."""
    for shape in (getattr(each, "shape", ()) for each in statistics):
        axes = [axis - len(shape) for axis, size in enumerate(shape) if size != 1]
        if len(shape) > 1 and len(axes) == 1:
            return axes[0]
    return None


def _statistic(name: str, value: Any) -> Any:
    """A mean or std as it is kept: a number, a tuple or the caller's own tensor."""
    if not isinstance(value, torch.Tensor):
        values = _floats(name, value)
        return values if len(values) > 1 else values[0]
    if value.dtype not in ELEMENTS or ELEMENTS[value.dtype].family in ("complex", "fp8"):
        raise TypeError(f"{name} is {value.dtype}; give real numbers, and not as fp8")
    if not value.numel():
        raise ValueError(f"{name} has 0 values; give one, or one for each channel")
    if not (torch.compiler.is_compiling() or value.is_meta):
        _check_values(name, _listed(value))
    return value


def height_and_width(name: str, value: Any) -> tuple[int, int]:
    if not isinstance(value, (tuple, list)) or len(value) != 2:
        raise TypeError(f"{name} is {value!r}; give (height, width)")
    height, width = (whole_number(f"{name}[{i}]", value[i], 1, 2**24) for i in range(2))
    return height, width


@dataclass(frozen=True, eq=False)
class Convert:
    """`out[c] = (sample[channels[c]] * scale - mean[c]) / std[c]`, stored as `dtype`.

    It acts inside the copy that moves the samples. The arithmetic is float32, or float64 if the
    input or `dtype` is. The channel axis of the result is its third from last, or the first of a
    sample with fewer axes. Each distinct `Convert` compiles its own kernel, so make it once.

    Args:
        dtype: The result's. It may be an integer type if nothing is scaled or resized.
        scale: One factor for all values. It is read once, even from a tensor.
        mean: A number, or one for each channel of the result. A tensor is read at each call.
        std: The same.
        layout: The input's. `"HWC"` moves its last axis to third from last; `"CHW"` moves none.
        channels: The input's channel for each of the result's, or None for all in order.
        flip_rows: Whether to reverse the axis second from last, after `layout` and before all else.
        memory_format: The batch's order in memory.
        size: The `(height, width)` to which the result's last two axes are resized, bilinearly.
        fit: `"stretch"`, or to keep the aspect, `"letterbox"` on zeros or `"crop"` to the middle.
        channel_dim: The axis of an input sample that holds the channels, such as -1 for a table.

    Example:
        >>> bgr = tritonops.Convert(scale=0.5, layout="HWC", channels=(2, 1, 0))
        >>> tritonops.nn.InputTensor(3, bgr)(torch.tensor([[[2, 4, 6]]])).flatten()
        tensor([3., 2., 1.])
    """

    dtype: torch.dtype = torch.float32
    _: KW_ONLY
    scale: float = 1.0
    mean: float | Sequence[float] | torch.Tensor = 0.0
    std: float | Sequence[float] | torch.Tensor = 1.0
    layout: str = "CHW"
    channels: Sequence[int] | None = None
    flip_rows: bool = False
    memory_format: torch.memory_format = torch.contiguous_format
    size: tuple[int, int] | None = None
    fit: str = "stretch"
    channel_dim: int | None = None
    _text: str = field(init=False, repr=False, compare=False)
    _axis: int | None = field(default=None, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.dtype not in ELEMENTS or ELEMENTS[self.dtype].family in ("bool", "complex"):
            raise TypeError(f"dtype is {self.dtype}; Convert needs an integer or floating dtype")
        if self.layout not in ("CHW", "HWC"):
            raise ValueError(f"layout is {self.layout!r}; choose 'CHW' or 'HWC'")
        formats = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
        if self.memory_format not in formats:
            raise ValueError(f"memory_format is {self.memory_format}; choose one of {formats}")
        scale = _floats("scale", self.scale)
        if len(scale) != 1:
            raise ValueError(f"scale has {len(scale)} values; give one, and the rest through std")
        try:
            channels = None if self.channels is None else tuple(map(index, self.channels))
        except TypeError:
            raise TypeError(f"channels is {self.channels!r}; give a tuple of indices") from None
        if channels is not None and not (0 < len(channels) <= MAX_CHANNELS and min(channels) >= 0):
            raise ValueError(f"channels is {channels}; give 1 to {MAX_CHANNELS} indices from 0 up")
        plain: dict[str, Any] = {
            "scale": scale[0],
            "mean": _statistic("mean", self.mean),
            "std": _statistic("std", self.std),
            "layout": self.layout,
            "channels": channels,
            "flip_rows": bool(self.flip_rows),
        }
        extra, axis = self._image_options(), _named_axis((self.mean, self.std))
        hint = {} if axis is None else {"_axis": axis}
        for name, value in (plain | extra | hint).items():
            object.__setattr__(self, name, value)
        for name in ("mean", "std"):
            if isinstance(plain[name], torch.Tensor):
                extra[name] = _TENSOR
        integer = not ELEMENTS[self.dtype].floating
        if integer and (extra.keys() - {"channel_dim"} or _scales(self)):
            raise TypeError(
                f"dtype is {self.dtype}; scale, mean, std and size need a floating dtype"
            )
        named = {"dtype": str(self.dtype), "memory_format": str(self.memory_format)}
        object.__setattr__(self, "_text", repr(plain | named | extra | hint))

    def _image_options(self) -> dict[str, Any]:
        """Those of `size`, `fit` and `channel_dim` that are set, checked."""
        options: dict[str, Any] = {}
        if self.fit not in ("stretch", "letterbox", "crop"):
            raise ValueError(f"fit is {self.fit!r}; choose 'stretch', 'letterbox' or 'crop'")
        if self.size is not None:
            options = {"size": height_and_width("size", self.size), "fit": self.fit}
        elif self.fit != "stretch":
            raise ValueError(f"fit is {self.fit!r}, but there is no size to fit; give one")
        if self.channel_dim is not None:
            options["channel_dim"] = whole_number("channel_dim", self.channel_dim, -64, 63)
        return options

    def __eq__(self, other: object) -> bool:
        """A tensor counts by its present values."""
        if not isinstance(other, Convert):
            return NotImplemented
        pairs = (self.mean, other.mean), (self.std, other.std)
        return self._fixed() == other._fixed() and all(
            ours is theirs or _values(ours) == _values(theirs) for ours, theirs in pairs
        )

    def __hash__(self) -> int:
        return hash(self._fixed())

    def _fixed(self) -> tuple[Any, ...]:
        """The options that cannot change."""
        order = self.layout, self.channels, self.flip_rows, self.memory_format, self.channel_dim
        return self.dtype, self.scale, self.size, self.fit, *order

    def __getstate__(self) -> dict[str, Any]:
        """Pickle's older protocols, which `torch.save` uses, cannot hold a memory format."""
        return vars(self) | {"memory_format": str(self.memory_format)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, memory_format=_named_in_torch(str(state["memory_format"])))
        vars(self).update(_text=self._text.removeprefix("@"))  # release 0.2 marked some


def _values(statistic: Any) -> tuple[float, ...]:
    is_tensor = isinstance(statistic, torch.Tensor)
    return tuple(_listed(statistic)) if is_tensor else each_channel(statistic)


def _scales(convert: Convert) -> bool:
    return (convert.scale, convert.mean, convert.std) != (1, 0, 1)


def statistics_of(converts: Sequence[Convert | None]) -> list[torch.Tensor]:
    """The means and stds that are tensors, in the order in which operators take them."""
    values = [value for each in converts if each is not None for value in (each.mean, each.std)]
    return [value for value in values if isinstance(value, torch.Tensor)]


def _named_in_torch(name: str) -> Any:
    return getattr(torch, name.removeprefix("torch."))


def encode(convert: Convert | None, name: str = "convert") -> str:
    """`convert` as text, the form in which it passes through an operator's schema."""
    if convert is None:
        return ""
    if not isinstance(convert, Convert):
        raise TypeError(f"{name} is a {type(convert).__name__}; give a Convert or None")
    return convert._text


@lru_cache(maxsize=1024)
def decode(text: str) -> Convert | None:
    """The inverse of `encode`, but that a tensor comes back as a stand-in."""
    if not text:
        return None
    options = ast.literal_eval(text)
    options |= {name: _ANY_TENSOR for name in ("mean", "std") if options[name] == _TENSOR}
    for name in ("dtype", "memory_format"):
        options[name] = _named_in_torch(options[name])
    axis, convert = options.pop("_axis", None), Convert(**options)
    vars(convert).update(_axis=axis, _text=text)
    return convert


def each_channel(value: Any) -> tuple[float, ...]:
    """A mean or std as a tuple: one value for all channels, or one for each."""
    return tuple(value) if isinstance(value, Sequence) else (value,)


def is_per_channel(convert: Convert, counts: Sequence[int] | None = None) -> bool:
    """Whether it treats the channels differently. `counts` is as for `converted`."""
    counts = counts or (value_count(convert.mean), value_count(convert.std))
    return convert.channels is not None or any(count != 1 for count in counts)


def value_count(statistic: Any) -> int:
    """The number of values in a mean or a std."""
    if isinstance(statistic, Layout):
        return statistic.numel
    if isinstance(statistic, torch.Tensor):
        return statistic.numel()
    return len(each_channel(statistic))


def default_channel_axis(rank: int) -> int:
    """Where the channels are in a converted batch of this rank."""
    return max(rank - 3, 1)


def channel_axis(convert: Convert, rank: int) -> int:
    """The same for a Convert that may name the axis."""
    if convert.channel_dim is None:
        return default_channel_axis(rank)
    return axis_order(convert, rank).index(1 + convert.channel_dim % (rank - 1))


def axis_order(convert: Convert, rank: int) -> list[int]:
    """The permutation that puts the axes of a batch in their converted order."""
    order = list(range(rank))
    if convert.layout == "HWC":
        order.insert(rank - 3, order.pop())
    return order


def converted(
    convert: Convert, batch: Layout, name: str, counts: Sequence[int] | None = None
) -> Layout:
    """The layout of `batch` after `convert`, or an error that blames `name`.

    `counts` has the number of values in the mean and the std, where `convert` has stand-ins.
    """
    counts = counts or (value_count(convert.mean), value_count(convert.std))
    per_channel = is_per_channel(convert, counts)
    rank, sample = len(batch.shape), tuple(batch.shape[1:])

    def misfit(need: str) -> ValueError:
        hint = f"; {_HWC_HINT}" if _looks_interleaved(convert, sample) else ""
        return ValueError(f"{name} has samples of shape {sample}, but its Convert {need}{hint}")

    if batch.dtype.is_complex:
        raise TypeError(f"{name} is {batch.dtype}; Convert needs real input")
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


def working_dtype(convert: Convert, source: torch.dtype) -> torch.dtype:
    return torch.float64 if torch.float64 in (source, convert.dtype) else torch.float32
