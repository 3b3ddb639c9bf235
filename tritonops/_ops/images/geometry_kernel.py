"""Where a thread's image lies and how it is fitted, for fields whose images differ in size."""

from typing import NamedTuple

from tritonops._ops.images import draws
from tritonops._ops.images.draws_kernel import draw_window
from tritonops._ops.indexing import typed
from tritonops._runtime.kernels import tl, triton

ONE = tl.constexpr(draws.RATIO_ONE)


class Axis(NamedTuple):
    """As the plan's. Each is one number for all images, or one for each thread."""

    source: tl.tensor
    scaled: tl.tensor
    margin: tl.tensor
    size: tl.tensor
    src_stride: tl.tensor


class View(NamedTuple):
    """The part of a job's arguments that depends on an image's size."""

    y: Axis
    x: Axis
    chromas: tl.tuple
    middle: tl.tuple


@triton.jit
def geometry(image: tl.tuple, row: tl.tensor, exists: tl.tensor, SPEC: tl.constexpr) -> tl.tuple:
    """The row from which an image is read, the numbers of its two `Axis`es, and its `middle`."""
    y, x, middle = image.y, image.x, image.middle
    down = (y.source, y.scaled, y.margin, y.size, y.src_stride)
    across = (x.source, x.scaled, x.margin, x.size, x.src_stride)
    if SPEC.fit != "":
        place = typed(image.places[0], "int64", 8) + row * image.places[1]
        row = tl.load(place, exists, other=0)
        height = tl.load(place + 1, exists, other=1)
        width = tl.load(place + 2, exists, other=1)
        if SPEC.fit == "window":
            middle = _middle_window(height, width, y.size.dtype, SPEC)
        own = (height.to(y.size.dtype), width.to(y.size.dtype))
        if SPEC.fit == "none":
            fits = ((own[0], y.margin, own[0]), (own[1], x.margin, own[1]))
        elif SPEC.fit == "crop" or SPEC.fit == "letterbox":
            fits = (_fitted(height, width, y, x, SPEC), _fitted(width, height, x, y, SPEC))
        else:
            fits = (down[1:4], across[1:4])
        down = (own[0],) + fits[0] + (own[1] * x.src_stride,)
        across = (own[1],) + fits[1] + (x.src_stride,)
    return row, down, across, middle


@triton.jit
def _fitted(
    side: tl.tensor, other: tl.tensor, axis: tl.tuple, across: tl.tuple, SPEC: tl.constexpr
) -> tl.tuple:
    """As `fitting.fitted`, for one axis. Both sides are int64."""
    if SPEC.fit == "crop":
        scaled = tl.maximum(side * across.scaled // other, axis.scaled).to(axis.size.dtype)
        spare = scaled - axis.size
        margin = -((spare + spare // 2 % 2) // 2)
    else:
        scaled = tl.maximum((2 * side * across.scaled + other) // (2 * other), 1)
        scaled = tl.minimum(scaled, axis.scaled).to(axis.size.dtype)
        margin = (axis.size - scaled) // 2
    return scaled, margin, axis.size


@triton.jit
def _middle_window(
    height: tl.tensor, width: tl.tensor, DTYPE: tl.constexpr, SPEC: tl.constexpr
) -> tl.tuple:
    """As `draws.middle_window`."""
    least, most = SPEC.ratios[0], SPEC.ratios[1]
    height, width = height // SPEC.window_grid, width // SPEC.window_grid
    tall = tl.maximum((width * (2 * ONE) + least) // (2 * least), 1)
    wide = tl.maximum((2 * height * most + ONE) // (2 * ONE), 1)
    tall = tl.where(width * ONE < height * least, tall, height)
    return tall.to(DTYPE), tl.where(width * ONE > height * most, wide, width).to(DTYPE)


@triton.jit
def spans_of(view: tl.tuple, more: tl.tensor, SPEC: tl.constexpr) -> tl.tuple:
    """The start and the extent of what is resized, for the rows and for the columns."""
    if SPEC.window is not None:
        spans = draw_window(view, more, SPEC)
    else:
        spans = (view.y.source * 0, view.y.source), (view.x.source * 0, view.x.source)
    return spans
