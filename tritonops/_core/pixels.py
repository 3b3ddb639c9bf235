"""The formats of cameras and video decoders: a byte of luma a pixel, and shared bytes of chroma."""

from typing import Any, NamedTuple

import torch

from tritonops._core.convert import Convert, axis_order
from tritonops._core.layout import Layout, dense

# No format packs a frame with an odd side, so torch gets its `Planes` as bytes of shape (3, H, W).
FULL_PLANES = "full planes"
_LUMA_WEIGHTS = {"bt601": (0.299, 0.114), "bt709": (0.2126, 0.0722), "jpeg": (0.299, 0.114)}


class Planes(NamedTuple):
    """A YUV frame whose planes each have their own address and pitch, as an item for `InputTensor`.

    Frames with an odd height or width must come in this form. Their chroma sizes are rounded up.

    Attributes:
        y: `(H, W)` bytes, or `(N, H, W)` for several frames.
        u: For `"i420"`, `(H // 2, W // 2)`. For `"nv12"`, both chroma channels: `(H // 2, W)` or
            `(H // 2, W // 2, 2)`.
        v: For `"i420"`, shaped like `u`.

    Examples:
        >>> y, uv = torch.full((4, 6), 235).byte(), torch.full((2, 6), 128).byte()
        >>> layer = tritonops.nn.InputTensor(3, tritonops.Convert(torch.uint8, pixel_format="nv12"))
        >>> layer(tritonops.Planes(y, uv)).unique()
        tensor([255], dtype=torch.uint8)
    """

    y: Any
    u: Any
    v: Any = None


def as_rgb(batch: Layout, pixel_format: str, name: str) -> Layout:
    """The shape of these frames as RGB planes, or an error that blames `name`."""
    if pixel_format == FULL_PLANES:
        return batch
    sample, packed = tuple(batch.shape[1:]), pixel_format == "yuyv"
    if packed:
        fits = len(sample) >= 3 and sample[-1] == 2 and sample[-2] % 2 == 0
    else:
        fits = len(sample) >= 2 and sample[-2] % 3 == 0 and sample[-1] % 2 == 0
    if batch.dtype != torch.uint8 or not fits:
        shape = "(H, W, 2), with W even" if packed else "(3 * H // 2, W), with H and W even"
        shape += "" if packed else "; give an InputTensor other sizes as Planes"
        raise ValueError(
            f"{name} has {batch.dtype} samples of shape {sample}, but {pixel_format} is uint8 of "
            f"shape {shape}"
        )
    *lead, rows, width = batch.shape[:-1] if packed else batch.shape
    return dense((*lead, 3, rows if packed else rows // 3 * 2, width), batch.dtype, batch.device)


def image_size(batch: Layout, convert: Convert | None) -> list[int]:
    """The height and the width of the images in `batch`, before `convert` resizes them."""
    if convert is None:
        return list(batch.shape[-2:])
    batch = as_rgb(batch, convert.pixel_format, "") if convert.pixel_format else batch
    return [batch.shape[dim] for dim in axis_order(convert, len(batch.shape))[-2:]]


def planes_of(batch: Layout, pixel_format: str) -> list[Layout]:
    """Views of Y, U and V. For `"i420"` a frame's rows must lie end to end."""
    last = len(batch.shape) - 1
    if pixel_format == "yuyv":
        return [batch.select(last, 0), *chromas_of(batch.select(last, 1))]
    height, width = batch.shape[-2] // 3 * 2, batch.shape[-1]
    y, rest = batch.narrow(last - 1, 0, height), batch.narrow(last - 1, height, height // 2)
    if pixel_format == "nv12":
        return [y, *chromas_of(rest)]
    strides = (*rest.strides[:-2], width // 2 * rest.strides[-1], rest.strides[-1])
    both = rest._replace(shape=(*rest.shape[:-2], height, width // 2), strides=strides)
    return [y, *(both.narrow(last - 1, start, height // 2) for start in (0, height // 2))]


def chromas_of(lines: Layout) -> list[Layout]:
    """Views of U and V, where they take turns along the last dim."""
    shape = (*lines.shape[:-1], lines.shape[-1] // 2)
    strides = (*lines.strides[:-1], 2 * lines.strides[-1])
    starts = (lines.narrow(len(shape) - 1, start, 1) for start in (0, 1))
    return [start._replace(shape=shape, strides=strides) for start in starts]


def rgb_weights(color: str) -> list[tuple[float, float, float, float]]:
    """For red, green and blue: the factors of Y, U and V, and what is added."""
    red, blue = _LUMA_WEIGHTS[color]
    black, luma, chroma = (0, 1.0, 1.0) if color == "jpeg" else (16, 255 / 219, 255 / 224)
    u, v, green = 2 * (1 - blue) * chroma, 2 * (1 - red) * chroma, 1 - red - blue
    rows = [(0.0, v), (-u * blue / green, -v * red / green), (u, 0.0)]
    return [(luma, a, b, -black * luma - 128 * (a + b)) for a, b in rows]
