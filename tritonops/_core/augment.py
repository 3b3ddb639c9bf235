"""`Augment`: the random changes that each image gets inside the launch that gathers it."""

import ast
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from tritonops._core.checks import bounded, whole_number
from tritonops._core.convert import Convert, channel_axis, height_and_width
from tritonops._core.layout import Layout, dense

_COLOURS = {"brightness": 100, "contrast": 100, "saturation": 100, "hue": 0.5, "grayscale": 1}


@dataclass(frozen=True, kw_only=True)
class Augment:
    """Random changes to each image, for the `augment` of a loader, a buffer or an `InputTensor`.

    The field's `Convert` says where its image axes are, and resizes first. Without one they are the
    last two, and the dtype is kept. All channels and frames of a sample share one draw.

    Args:
        crop: The `(height, width)` of a random window, or None for the whole image.
        shift: The window moves by up to this many pixels either way on each axis, uniformly.
        flip: Whether to mirror half of the samples left to right.
        cutout: The side of one square that lies wholly inside, and is zeroed after normalising.
        padding: What lies outside the image: `"zeros"` for the Convert's `fill`, or `"reflect"`
            or `"replicate"` as in `F.pad`.
        scale: The least and the greatest share of the image's area in a random window, which is
            resized to `crop`, as by torchvision's `RandomResizedCrop`.
        ratio: The least and the greatest width over height of that window.
        brightness, contrast, saturation: Factors are uniform from `max(0, 1 - x)` to `1 + x`.
        hue: Colours turn about the grey axis, uniformly by up to this share of a circle either way.
        grayscale: The share of samples that become grey.
        view: Fields with the same number share a sample's draw, and others draw apart.

    Example:
        >>> images, augment = torch.ones(8, 3, 32, 32), tritonops.Augment(crop=(28, 28), cutout=4)
        >>> (batch,) = tritonops.data.DeviceDataLoader(images, 8, augment=augment)
        >>> batch.shape, int((batch[0, 0] == 0).sum())
        (torch.Size([8, 3, 28, 28]), 16)
    """

    crop: tuple[int, int] | None = None
    shift: int = 0
    flip: bool = False
    cutout: int = 0
    padding: str = "zeros"
    scale: tuple[float, float] | None = None
    ratio: tuple[float, float] = (3 / 4, 4 / 3)
    brightness: float = 0
    contrast: float = 0
    saturation: float = 0
    hue: float = 0
    grayscale: float = 0
    view: int = 0
    _text: str = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.padding not in ("zeros", "reflect", "replicate"):
            raise ValueError(
                f"padding is {self.padding!r}; choose 'zeros', 'reflect' or 'replicate'"
            )
        if self.flip not in (False, True):
            raise TypeError(f"flip is {self.flip!r}; give True to mirror half of the samples")
        vars(self).update(
            crop=None if self.crop is None else height_and_width("crop", self.crop),
            shift=whole_number("shift", self.shift, 0, 2**24),
            flip=bool(self.flip),
            cutout=whole_number("cutout", self.cutout, 0),
            scale=None if self.scale is None else _range("scale", self.scale, 0, 1),
            ratio=_range("ratio", self.ratio, 1e-4, 1e4),
            view=whole_number("view", self.view, 0, 1000),
            **{name: bounded(name, getattr(self, name), most) for name, most in _COLOURS.items()},
        )
        if self.scale and not self.crop:
            raise ValueError("scale needs crop, the size to which its window is resized; give one")
        if not self.scale and self.ratio != Augment.ratio:
            raise ValueError("ratio is that of scale's window; give scale too")
        if self.padding != "zeros" and not self.shift:
            warnings.warn(f"padding={self.padding!r} has no effect without a shift", stacklevel=3)
        self.__setstate__(vars(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The text is made ahead, since torch 2.11 cannot trace its making."""
        options = {name: value for name, value in state.items() if name != "_text"}
        vars(self).update(options, _text=repr(options))


def _range(name: str, value: Any, least: float, most: float) -> tuple[float, float]:
    if not isinstance(value, (tuple, list)) or len(value) != 2:
        raise TypeError(f"{name} is {value!r}; give (least, greatest)")
    low, high = (bounded(f"{name}[{i}]", value[i], most) for i in range(2))
    if not (least <= low <= high and high):
        raise ValueError(f"{name} is {value}; give (least, greatest), from {least} to {most}")
    return low, high


def changes_colour(augment: Augment | None) -> bool:
    return augment is not None and any(getattr(augment, name) for name in _COLOURS)


def encode_augment(augment: Augment | None) -> str:
    """`augment` as text, the form in which it passes through an operator's schema."""
    return "" if augment is None else augment._text


@lru_cache(maxsize=1024)
def decode_augment(text: str) -> Augment | None:
    return Augment(**ast.literal_eval(text)) if text else None


def augmented(
    augment: Augment, convert: Convert | None, per_channel: bool, batch: Layout, name: str
) -> Layout:
    """The layout of a converted `batch` after `augment`, or an error that blames `name`."""
    rank, image = len(batch.shape), tuple(batch.shape[-2:])
    if batch.dtype.is_complex:
        raise TypeError(f"{name} is {batch.dtype}; Augment needs real input")
    if rank < 3 or 0 in image:
        raise ValueError(
            f"{name} has samples of shape {tuple(batch.shape[1:])}, but its Augment needs two "
            "image axes that are not empty"
        )

    def misfit(cause: str) -> ValueError:
        interleaved = rank > 3 and image[1] <= 4 and not (convert and convert.layout == "HWC")
        hint = '; if the last axis holds the channels, give a Convert with layout="HWC"'
        return ValueError(
            f"{name} has images of {image[0]} x {image[1]}, but its Augment {cause}"
            + (hint if interleaved else "")
        )

    window = augment.crop or image
    if augment.scale:
        assert convert, "`Recipe.on` gives one"
        if convert.size:
            raise misfit("has a scale, which excludes its Convert's size")
        if not (batch.dtype.is_floating_point or convert.interpolation == "nearest"):
            raise misfit(
                f"has a scale, and {batch.dtype} cannot be blended; give a Convert to a floating "
                'dtype, or for a mask one with interpolation="nearest"'
            )
        image = window
    if changes_colour(augment):
        elsewhere = convert and per_channel and channel_axis(convert, rank) != rank - 3
        if rank < 4 or batch.shape[-3] != 3 or elsewhere:
            raise misfit("has colour options, which need 3 channels on the axis before those")
    if window[0] > image[0] or window[1] > image[1]:
        raise misfit(f"has crop={augment.crop}, which is larger")
    if augment.cutout > min(window):
        raise misfit(f"has cutout={augment.cutout}, which does not fit {window[0]} x {window[1]}")
    if augment.shift >= min(image):
        raise misfit(f"has shift={augment.shift}, which must be less than both sides")
    if convert and per_channel and channel_axis(convert, rank) >= rank - 2:
        raise misfit("would move the axis along which its Convert has per-channel values")
    formats = [convert.memory_format] if convert else []
    return dense((*batch.shape[:-2], *window), batch.dtype, batch.device, *formats)


def warn_of_interleaved(convert: Convert | None, sample: Sequence[int], name: str) -> None:
    """Warn if an Augment would take for the width what seems to be the channels."""
    told = convert and (
        convert.layout == "HWC" or convert.channel_dim is not None or convert.pixel_format
    )
    if not told and len(sample) > 2 and sample[-1] in (1, 3, 4) and min(sample[-3:-1]) > 4:
        warnings.warn(
            f"{name} has samples of shape {tuple(sample)}, and its Augment moves the last two "
            'axes; if the last holds the channels, give a Convert with layout="HWC"',
            stacklevel=2,
        )
