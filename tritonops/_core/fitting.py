"""Where a resized or cropped image lands in its result."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tritonops._core.convert import Convert


def middle(size: int, window: int) -> int:
    """Where the middle window starts, as in torchvision's `CenterCrop`: a half goes to even."""
    spare = size - window
    return (spare + spare // 2 % 2) // 2 if spare >= 0 else -(-spare // 2)


def uncut_size(convert: "Convert") -> tuple[int, int]:
    """The size that an image is scaled to fit or to cover."""
    assert convert.size
    return int(convert.size[0] / convert.crop_pct), int(convert.size[1] / convert.crop_pct)


def fitted(convert: "Convert", height: int, width: int) -> list[tuple[int, int]]:
    """For each axis: the size that an image is scaled to, and where that starts in the result."""
    assert convert.size
    rows, columns = scaled = uncut_size(convert)
    excess = height * columns - width * rows  # positive for an image that is taller
    if convert.fit == "crop":  # the longer side is rounded down, as by torchvision's `Resize`
        wider, taller = (rows, width * rows // height), (height * columns // width, columns)
        scaled = wider if excess < 0 else taller
        return [(n, -middle(n, size)) for n, size in zip(scaled, convert.size)]
    if convert.fit == "letterbox" and excess >= 0:
        scaled = rows, max((2 * width * rows + height) // (2 * height), 1)
    elif convert.fit == "letterbox":
        scaled = max((2 * height * columns + width) // (2 * width), 1), columns
    return [(n, (size - n) // 2) for n, size in zip(scaled, convert.size)]
