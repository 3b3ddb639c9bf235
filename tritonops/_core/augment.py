"""`Augment`: the random changes that each image gets inside the launch that gathers it."""

import ast
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import lru_cache
from numbers import Integral, Real
from operator import ge
from typing import Any

import numpy as np

from tritonops._core.checks import bounded, whole_number
from tritonops._core.convert import (
    RESIZING_HINT,
    Convert,
    can_resize,
    channel_axis,
    height_and_width,
)
from tritonops._core.converted import LAYOUT_HINT, guesses_channels, may_end_in_channels
from tritonops._core.fitting import fitted, middle
from tritonops._core.layout import Layout, dense

# For each: the value that changes nothing, the least and the greatest.
JITTERS = {
    "brightness": (1, 0, 101),
    "contrast": (1, 0, 101),
    "saturation": (1, 0, 101),
    "hue": (0, -0.5, 0.5),
}


@dataclass(frozen=True, kw_only=True)
class Augment:
    """Random image augmentation, for the `augment` of a loader, replay buffer or `InputTensor`.

    The image axes are the last two after the field's `Convert`, so channels-last images need
    `Convert(layout="HWC")`. Without a `Convert` the dtype is kept. All channels and frames of a
    sample share one draw, which is the same on every backend and device. There is no gradient.

    The colour options need uint8 or floats, with one channel or three in RGB order. They act along
    the Convert's `channel_dim`, and do not recolour its `fill`.

    Args:
        crop: The side or the `(height, width)` of a random window, or None for the whole image. A
            smaller image is placed at random inside the window, on `padding`.
        shift: Moves the window by up to this many pixels each way on each axis, uniformly. It must
            be less than the image's sides.
        flip: The probability of a horizontal flip. True means 0.5.
        flip_vertical: The probability of a vertical flip. True means 0.5.
        cutout: The side of one square inside the image that is zeroed after normalising.
        cutout_p: The probability of the cutout.
        padding: What lies outside the image: `"zeros"` for the Convert's `fill`, or `"reflect"` or
            `"replicate"` as in `F.pad`.
        scale: The `(min, max)` fraction of the image's area in a random window, which is resized to
            `crop`, as in torchvision's `RandomResizedCrop`. It excludes the Convert's `size`.
            Integer images need a `Convert`, unless they are uint8 that is RGB or has a colour
            option.
        ratio: The `(min, max)` width over height of that window.
        brightness: As in torchvision's `ColorJitter`: a factor drawn uniformly from `max(0, 1 - x)`
            to `1 + x`, or from a `(min, max)` pair.
        contrast: A factor, given like `brightness`.
        saturation: A factor, given like `brightness`.
        hue: A shift of the HSV hue, from `-x` to `x` of the circle, or from a `(min, max)` pair.
        color_p: The probability that those four colour options apply.
        grayscale: The probability that a sample becomes grey.
        view: Fields with the same number share each sample's draw, and so stay aligned. Fields with
            different numbers draw independently.

    Examples:
        >>> images, augment = torch.ones(8, 3, 32, 32), tritonops.Augment(crop=28, cutout=4)
        >>> (batch,) = tritonops.data.DeviceDataLoader(images, 8, augment=augment)
        >>> batch.shape, int((batch[0, 0] == 0).sum())
        (torch.Size([8, 3, 28, 28]), 16)
    """

    crop: Any = None  # kept as (height, width)
    shift: int = 0
    flip: bool | float = field(default=False, compare=False)
    flip_vertical: bool | float = field(default=False, compare=False)
    cutout: int = 0
    cutout_p: float = 1.0
    padding: str = "zeros"
    scale: tuple[float, float] | None = None
    ratio: tuple[float, float] = (3 / 4, 4 / 3)
    brightness: float | tuple[float, float] = 0
    contrast: float | tuple[float, float] = 0
    saturation: float | tuple[float, float] = 0
    hue: float | tuple[float, float] = 0
    color_p: float = 1.0
    grayscale: float = 0
    view: int = 0
    _text: str = field(init=False, repr=False, compare=False)
    _flips: tuple[str, ...] = field(init=False, repr=False)  # compared, since True equals 1.0
    # Windows lie on a grid of so many pixels: those of `scale`, and all others. See `views.py`.
    _grids: tuple[int, int] = field(default=(1, 1), init=False, repr=False, compare=False)
    # False if a release that refused no doubtful axes or views stored it. It keeps its meaning.
    _checks: bool = field(default=False, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.padding not in ("zeros", "reflect", "replicate"):
            raise ValueError(
                f"padding is {self.padding!r}; choose 'zeros', 'reflect' or 'replicate', and give "
                "its width as shift"
            )
        crop = (self.crop, self.crop) if isinstance(self.crop, Integral) else self.crop
        vars(self).update(
            crop=None if crop is None else height_and_width("crop", crop, " or one side"),
            shift=whole_number("shift", self.shift, 0, 2**24),
            **{name: _flip(name, getattr(self, name)) for name in ("flip", "flip_vertical")},
            **{name: bounded(name, getattr(self, name), 1) for name in ("color_p", "cutout_p")},
            cutout=whole_number("cutout", self.cutout, 0),
            scale=None if self.scale is None else _range("scale", self.scale, 0, 1),
            ratio=_range("ratio", self.ratio, 1e-4, 1e4),
            view=whole_number("view", self.view, 0, 1000),
            grayscale=bounded("grayscale", self.grayscale, 1),
            **{name: _jitter(name, getattr(self, name)) for name in JITTERS},
            _grids=(1, 1),
            _checks=True,
        )
        if self.scale and not self.crop:
            raise ValueError("scale needs crop, the size to which its window is resized; give one")
        if not self.scale and self.ratio != Augment.ratio:
            raise ValueError("ratio is that of scale's window; give scale too")
        self.__setstate__(vars(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The text is made ahead, since torch 2.11 cannot trace its making."""
        options = {name: value for name, value in state.items() if name not in ("_text", "_flips")}
        flips = tuple(repr(options.get(name, False)) for name in ("flip", "flip_vertical"))
        vars(self).update(options, _text=repr(options), _flips=flips)


def _flip(name: str, value: Any) -> bool | float:
    return bool(value) if isinstance(value, (bool, np.bool_)) else bounded(name, value, 1) or False


def _range(name: str, value: Any, least: float, most: float) -> tuple[float, float]:
    is_pair = isinstance(value, (tuple, list)) and len(value) == 2
    if not (is_pair and all(isinstance(each, Real) for each in value)):
        raise TypeError(f"{name} is {value!r}; give (least, greatest)")
    low, high = map(float, value)
    if not (least <= low <= high <= most and (high or name in JITTERS)):
        raise ValueError(f"{name} is {value}; give (least, greatest), from {least} to {most}")
    return low, high


def _jitter(name: str, value: Any) -> float | tuple[float, float]:
    idle, least, most = JITTERS[name]
    if isinstance(value, (tuple, list)):
        return _range(name, value, least, most)
    return bounded(name, value, most - idle)


def jitter_range(augment: Augment, name: str) -> tuple[float, float]:
    """The least and the greatest value that one of the JITTERS draws."""
    (idle, least, _), reach = JITTERS[name], getattr(augment, name)
    return reach if isinstance(reach, tuple) else (max(least, idle - reach), idle + reach)


def changes_colour(augment: Augment | None) -> bool:
    return augment is not None and any(getattr(augment, name) for name in (*JITTERS, "grayscale"))


def moves_pixels(augment: Augment) -> bool:
    return bool(augment.crop or augment.shift or augment.flip or augment.flip_vertical)


def changed(augment: Augment, **attributes: Any) -> Augment:
    """As `dataclasses.replace`, but it keeps and can set the private attributes."""
    other = copy(augment)
    other.__setstate__(vars(augment) | attributes)
    return other


def overhangs(augment: Augment, image: Sequence[int]) -> list[int]:
    """For each axis, how far a window can reach past the image."""
    window = augment.crop if augment.crop and not augment.scale else image
    return [augment.shift + (n - size if n > size else 0) for n, size in zip(window, image)]


def middle_corner(augment: Augment, convert: Convert | None, source: Sequence[int]) -> list[int]:
    """Where the middle `crop` starts. After `fit="crop"` it is the middle of the uncut image."""
    axes = [(size, 0) for size in (convert and convert.size) or source]
    if convert and convert.size and convert.fit == "crop":
        cuts = zip(augment.crop, convert.size, fitted(convert, *source))
        axes = [fit if window < size else (size, 0) for window, size, fit in cuts]
    return [middle(size, window) + start for (size, start), window in zip(axes, augment.crop)]


@lru_cache(maxsize=1024)
def decode_augment(text: str) -> Augment | None:
    """From its `_text`, the form in which it passes through an operator's schema."""
    if not text:
        return None
    options = ast.literal_eval(text)
    private = {name: options.pop(name, getattr(Augment, name)) for name in ("_grids", "_checks")}
    return changed(Augment(**options), **private)


def augmented(
    augment: Augment, convert: Convert | None, per_channel: bool, batch: Layout, name: str
) -> Layout:
    """The layout of a converted `batch` after `augment`, or an error that blames `name`."""
    rank, sample, image = len(batch.shape), tuple(batch.shape[1:]), tuple(batch.shape[-2:])
    if batch.dtype.is_complex:
        raise TypeError(f"{name} is {batch.dtype}; Augment needs real input")
    if rank < 3 or 0 in image:
        raise ValueError(
            f"{name} has samples of shape {sample}, but its Augment needs two image axes that are "
            "not empty"
        )

    def misfit(cause: str) -> ValueError:
        return ValueError(f"{name} has images of {image[0]} x {image[1]}, but its Augment {cause}")

    if augment._checks and not (convert and convert.size) and may_end_in_channels(convert, sample):
        raise ValueError(
            f"{name} has samples of shape {sample}, and its Augment would take the last two axes "
            f"for the image; in its Convert, {LAYOUT_HINT}"
        )
    window = augment.crop or image
    if convert and augment.scale:
        if convert.size:
            raise misfit("has a scale, which excludes its Convert's size")
        if not can_resize(convert):
            raise misfit(f"would blend {batch.dtype} with its scale; in a Convert, {RESIZING_HINT}")
        image = window
    if convert and changes_colour(augment) and (fault := _colour_fault(augment, convert, sample)):
        raise ValueError(f"{name} has samples of shape {sample}, but colour options {fault}")
    if augment.cutout > min(window):
        raise misfit(f"has cutout={augment.cutout}, which does not fit {window[0]} x {window[1]}")
    if augment.shift >= min(image):
        raise misfit(f"has shift={augment.shift}, which must be less than both sides")
    if augment.padding == "reflect" and any(map(ge, overhangs(augment, image), image)):
        raise misfit(f"has crop={augment.crop}, which is too large for padding='reflect'")
    if convert and per_channel and channel_axis(convert, rank) >= rank - 2:
        raise misfit("would move the axis along which its Convert has per-channel values")
    formats = [convert.memory_format] if convert else []
    return dense((*batch.shape[:-2], *window), batch.dtype, batch.device, *formats)


def _colour_fault(augment: Augment, convert: Convert, sample: Sequence[int]) -> str | None:
    """Why the colours of a converted `sample` cannot be changed."""
    rank = len(sample)
    if rank == 2 and convert.channel_dim is None:
        return None  # a grey image
    axis = channel_axis(convert, rank + 1) - 1
    if axis >= rank - 2 or sample[axis] not in (1, 3):
        return (
            f"need 1 or 3 channels before the image's axes, and axis {axis} has {sample[axis]}; "
            "give a Convert with channel_dim, layout or channels, or give grey frames an axis of 1"
        )
    if augment._checks and guesses_channels(convert, sample) and 3 in sample[:axis]:
        axes = f"axis {axis} or axis {sample.index(3)}"
        return f"may mean {axes} for the channels; give a Convert with channel_dim"
    return None
