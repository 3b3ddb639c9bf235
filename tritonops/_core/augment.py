"""`Augment`: the random changes that each image gets inside the launch that gathers it."""

import ast
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from tritonops._core.checks import whole_number
from tritonops._core.convert import Convert, channel_axis, height_and_width
from tritonops._core.layout import Layout, dense


@dataclass(frozen=True, kw_only=True)
class Augment:
    """A random crop, shift, flip and cutout, for the `augment` of a loader or a replay buffer.

    The field's `Convert` says where its image axes are, and resizes first. Without one they are the
    last two, and the dtype is kept. All channels and frames of a sample share one draw.

    Args:
        crop: The `(height, width)` of a random window, or None for the whole image.
        shift: The window moves by up to this many pixels either way on each axis, uniformly.
        flip: Whether to mirror half of the samples left to right.
        cutout: The side of one square that lies wholly inside, and is zeroed after normalising.
        padding: What lies outside the image: `"zeros"` before normalising, or `"reflect"` or
            `"replicate"` as in `F.pad`.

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
        )
        if self.padding != "zeros" and not self.shift:
            warnings.warn(f"padding={self.padding!r} has no effect without a shift", stacklevel=3)


def encode_augment(augment: Augment | None) -> str:
    """`augment` as text, the form in which it passes through an operator's schema."""
    return "" if augment is None else repr(vars(augment))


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
    told = convert and (convert.layout == "HWC" or convert.channel_dim is not None)
    if not told and len(sample) > 2 and sample[-1] in (1, 3, 4) and min(sample[-3:-1]) > 4:
        warnings.warn(
            f"{name} has samples of shape {tuple(sample)}, and its Augment moves the last two "
            'axes; if the last holds the channels, give a Convert with layout="HWC"',
            stacklevel=2,
        )
