"""`Convert`: what happens to each sample inside the copy that moves it."""

import ast
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import lru_cache
from math import isfinite
from operator import index
from typing import Any

import torch

from tritonops._core.checks import bounded, whole_number
from tritonops._core.columns import column_names
from tritonops._core.dtypes import ELEMENTS, Element
from tritonops._core.fitting import fitted
from tritonops._core.host import as_array
from tritonops._core.layout import Layout

MAX_CHANNELS = 256  # per-channel values are compiled into the kernel
_CHOICES = {  # the default first
    "fit": ("stretch", "letterbox", "crop"),
    "interpolation": ("bilinear", "antialias", "bicubic", "nearest"),
    "pixel_format": (None, "nv12", "i420", "yuyv"),
    "color": ("bt601", "bt709", "jpeg"),
}
RESIZING_HINT = 'give uint8 or a floating dtype, or for a mask interpolation="nearest"'
_TENSOR = "tensor"  # when serialised, stands for a mean or std that is passed as a tensor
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
            rule = (
                "cannot be zero; give 1 for a constant column" if value == 0 else "must be finite"
            )
            raise ValueError(f"{name}{f'[{i}]' * (len(values) > 1)} is {value}; it {rule}")


def _named_axis(convert: "Convert") -> int | None:
    """The input's axis, from the end, along which a mean or std with kept dims broadcasts."""
    named = []
    for shape in (getattr(each, "shape", ()) for each in (convert.mean, convert.std)):
        axes = [axis - len(shape) for axis, size in enumerate(shape) if size != 1]
        named += axes if len(shape) > 1 and len(axes) == 1 else []
    if convert.layout == "HWC":  # the shape may be the input's or the result's
        named = [-1 if axis == -3 else axis for axis in named]
    if named and (named[0] != named[-1] or (convert.layout == "HWC" and named[0] == -2)):
        raise ValueError("the shapes of mean and std do not name one axis; give channel_dim")
    return named[0] if named else None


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


def height_and_width(name: str, value: Any, hint: str = "") -> tuple[int, int]:
    if not isinstance(value, (tuple, list)) or len(value) != 2:
        raise TypeError(f"{name} is {value!r}; give (height, width){hint}")
    height, width = (whole_number(f"{name}[{i}]", value[i], 1, 2**24) for i in range(2))
    return height, width


@dataclass(frozen=True, eq=False)
class Convert:
    """Casts, normalises and resizes samples inside the launch that copies them.

    `out[c] = (sample[channels[c]] * scale - mean[c]) / std[c]`, computed in float32, or in float64
    if the input or `dtype` is. A sample goes through these steps in order: `pixel_format` or
    `layout`, `flip_rows`, `channels`, resizing, an Augment's colours, window and flips,
    normalising, and the cutout.

    Each distinct `Convert` compiles its own kernel, so create it once, outside compiled functions.

    Args:
        dtype: The dtype of the result. An integer type excludes `scale`, `mean` and `std`. Floats
            are then truncated, interpolated values are rounded, and a value that does not fit is an
            error. Integer types other than uint8 can only be resized with `"nearest"`.
        scale: One factor for all values. It is read once, even from a tensor.
        mean: A number, or one for each channel of the result: up to 256 in a list or an array, or
            any number in a tensor. A list or array is read once. A tensor is read at each call and
            gets no gradient; keep it on the data's device, or it is uploaded each time. A shape
            with kept dims, such as `(1, 8)`, sets `channel_dim`; with `"HWC"`, `(3, 1, 1)` and
            `(1, 1, 3)` both name the channels. A table row such as `frame.mean()` is matched to the
            columns by name.
        std: The divisor, given like `mean`.
        layout: The layout of the input. `"HWC"` moves the last axis to third from last, and `"CHW"`
            moves nothing. None is like `"CHW"`, but with `size`, `channels`, `flip_rows` or an
            `Augment` it refuses samples that look channels-last.
        channels: The input channel of each output channel: `(2, 1, 0)` turns BGRA into RGB.
        flip_rows: Reverses the rows, for bottom-up frames.
        memory_format: The memory format of the batch.
        size: The `(height, width)` to which the last two axes of the result are resized.
        fit: `"stretch"` ignores the aspect ratio. `"letterbox"` keeps it, and centres the image on
            `fill`. `"crop"` keeps it and takes the centre, like torchvision's `Resize` and
            `CenterCrop`.
        crop_pct: With `fit="crop"`, the fraction of the shorter side that is kept, as in timm.
        channel_dim: The axis of an input sample that holds the channels, such as -1 for a table. By
            default it is third from last in the result, or the first axis if there are fewer than
            three.
        interpolation: For `size` and an Augment's `scale`. `"bilinear"` and `"antialias"` are
            `F.interpolate(mode="bilinear")` without and with `antialias`; use the second to shrink
            by more than 2. `"bicubic"` antialiases too, and differs from PIL, which clamps each
            pass, at sharp edges. `"nearest"` is `"nearest-exact"`, for masks and depth.
        fill: The value outside the image, before normalising, in a letterbox or an Augment's
            window.
        pixel_format: `"nv12"` or `"i420"` for bytes of shape `(3 * H // 2, W)`, or `"yuyv"` for
            `(H, W, 2)`, as in OpenCV. They become 3 RGB planes; neighbouring pixels share their
            chroma.
        color: The YUV standard of those bytes: `"bt601"`, `"bt709"`, or `"jpeg"` for full range.

    Examples:
        >>> bgr = tritonops.Convert(scale=0.5, layout="HWC", channels=(2, 1, 0))
        >>> tritonops.nn.InputTensor(3, bgr)(torch.tensor([[[2, 4, 6]]])).flatten()
        tensor([3., 2., 1.])
    """

    dtype: torch.dtype = torch.float32
    _: KW_ONLY
    scale: float = 1.0
    mean: float | Sequence[float] | torch.Tensor = 0.0
    std: float | Sequence[float] | torch.Tensor = 1.0
    layout: str | None = None
    channels: Sequence[int] | None = None
    flip_rows: bool = False
    memory_format: torch.memory_format = torch.contiguous_format
    size: tuple[int, int] | None = None
    fit: str = "stretch"
    crop_pct: float = 1.0
    channel_dim: int | None = None
    interpolation: str = "bilinear"
    fill: float = 0
    pixel_format: str | None = None
    color: str = "bt601"
    _text: str = field(init=False, repr=False, compare=False)
    # False if a release that refused no doubtful axes stored it. It keeps its meaning.
    _checks: bool = field(default=False, init=False, repr=False, compare=False)
    _tensors: tuple[str, ...] = field(init=False, repr=False, compare=False)  # of mean and std
    # For a mean or std that came as a row of a table: its name, and those of its columns.
    _columns: tuple[Any, ...] = field(default=(), init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.dtype not in ELEMENTS or ELEMENTS[self.dtype].family in ("bool", "complex"):
            raise TypeError(f"dtype is {self.dtype}; Convert needs an integer or floating dtype")
        if self.layout not in (None, "CHW", "HWC"):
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
        rows = {"mean": self.mean, "std": self.std}.items()
        names = [(name, column_names(x)) for name, x in rows if hasattr(x, "to_numpy")]
        object.__setattr__(self, "_columns", tuple(each for each in names if each[1]))
        extra = self._image_options() | {"_checks": True}
        for name, value in (plain | extra).items():
            object.__setattr__(self, name, value)
        object.__setattr__(self, "_tensors", _given_as_tensors(plain))
        extra |= dict.fromkeys(self._tensors, _TENSOR)
        integer = not ELEMENTS[self.dtype].floating
        if integer and (self._tensors or (self.scale, self.mean, self.std) != (1, 0, 1)):
            raise TypeError(f"dtype is {self.dtype}; scale, mean and std need a floating dtype")
        if self.size and not can_resize(self):
            raise TypeError(f"dtype is {self.dtype}, and there is a size; {RESIZING_HINT}")
        named = {"dtype": str(self.dtype), "memory_format": str(self.memory_format)}
        object.__setattr__(self, "_text", repr(plain | named | extra))

    def _image_options(self) -> dict[str, Any]:
        """Those from `size` on that are set, checked."""
        options: dict[str, Any] = {}
        for name, (default, *others) in _CHOICES.items():
            if (value := getattr(self, name)) not in (default, *others):
                listed = ", ".join(map(repr, [default, *others[:-1]]))
                raise ValueError(f"{name} is {value!r}; choose {listed} or {others[-1]!r}")
            options |= {} if value == default else {name: value}
        if self.pixel_format and (self.layout == "HWC" or self.channel_dim is not None):
            raise ValueError(
                "pixel_format says where the channels are; give no layout or channel_dim"
            )
        if "color" in options and not self.pixel_format:
            raise ValueError(f"color is {self.color!r}, but there is no pixel_format; give one")
        if len(fill := _floats("fill", self.fill)) != 1:
            raise ValueError(f"fill has {len(fill)} values; give one")
        options |= {"fill": fill[0]} if fill[0] else {}
        if self.size is not None:
            hint = ', and fit="crop" to scale the shorter side and keep the middle'
            options |= {"size": height_and_width("size", self.size, hint), "fit": self.fit}
        elif self.fit != "stretch":
            raise ValueError(f"fit is {self.fit!r}, but there is no size to fit; give one")
        if self.crop_pct != 1:
            if self.fit != "crop" or bounded("crop_pct", self.crop_pct, 1) < 0.01:
                raise ValueError(f"crop_pct is {self.crop_pct}; give 0.01 to 1, and fit='crop'")
            options["crop_pct"] = float(self.crop_pct)
        if self.channel_dim is not None:
            options["channel_dim"] = whole_number("channel_dim", self.channel_dim, -64, 63)
        elif not self.pixel_format and (axis := _named_axis(self)) is not None:
            options["channel_dim"] = axis
        return options

    def placement(self, height: int, width: int) -> tuple[int, int, int, int]:
        """Where an image lands in the result, for mapping boxes back to it.

        Args:
            height: The image's height in pixels.
            width: The image's width in pixels.

        Returns:
            Its `(top, left, height, width)` in the result. With `fit="crop"` it extends past the
            edges.

        Examples:
            >>> tritonops.Convert(size=(640, 640), fit="letterbox").placement(1080, 1920)
            (140, 0, 360, 640)
        """
        height, width = height_and_width("the image's size", (height, width))
        fits = fitted(self, height, width) if self.size else [(height, 0), (width, 0)]
        return fits[0][1], fits[1][1], fits[0][0], fits[1][0]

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
        turned = self.layout == "HWC"
        order = turned, self.channels, self.flip_rows, self.memory_format, self.channel_dim
        choices = (getattr(self, name) for name in _CHOICES)
        return self.dtype, self.scale, self.size, self.crop_pct, self.fill, *order, *choices

    def __getstate__(self) -> dict[str, Any]:
        """Pickle's older protocols, which `torch.save` uses, cannot hold a memory format."""
        return vars(self) | {"memory_format": str(self.memory_format)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, memory_format=_named_in_torch(str(state["memory_format"])))
        vars(self).update(_tensors=_given_as_tensors(state))


def _given_as_tensors(options: dict[str, Any]) -> tuple[str, ...]:
    """Known ahead, since `torch.compile` starts again after traced code has looked at a float."""
    return tuple(name for name in ("mean", "std") if isinstance(options[name], torch.Tensor))


def _values(statistic: Any) -> tuple[float, ...]:
    return each_channel(_listed(statistic) if isinstance(statistic, torch.Tensor) else statistic)


def can_resize(convert: Convert) -> bool:
    """Wider integers are labels, which a blend would invent."""
    blendable = convert.dtype.is_floating_point or convert.dtype == torch.uint8
    return blendable or convert.interpolation == "nearest"


def narrows(source: Element, target: Element) -> bool:
    """Whether `target` is an integer type that cannot hold every value of `source`."""
    if target.family not in ("int", "uint") or source.family == "bool":
        return False
    if source.family == target.family:
        return source.size > target.size
    return source.family != "uint" or source.size >= target.size


def statistics_of(converts: Sequence[Convert | None]) -> list[torch.Tensor]:
    """The means and stds that are tensors, in the order in which operators take them."""
    return [getattr(each, name) for each in converts if each is not None for name in each._tensors]


def _named_in_torch(name: str) -> Any:
    return getattr(torch, name.removeprefix("torch."))


def encode(convert: Convert | None, name: str = "convert") -> str:
    """Serialise `convert` into a string, since a schema holds only tensors and plain values."""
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
    options.pop("_axis", None)  # earlier releases noted it for a warning
    checks, convert = options.pop("_checks", False), Convert(**options)
    vars(convert).update(_checks=checks, _text=text)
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


def working_dtype(convert: Convert, source: torch.dtype) -> torch.dtype:
    return torch.float64 if torch.float64 in (source, convert.dtype) else torch.float32
