"""The kernel that gathers, resizes, crops, pads, flips, normalises and cuts out in one pass.

A thread takes a few neighbouring columns of a few planes, and walks down a band of rows. So it
draws, and works out where its columns come from, only once.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from tritonops._core.dtypes import Element
from tritonops._ops.casts import to_number, to_stored
from tritonops._ops.copy.access import pack, pick, table_entry
from tritonops._ops.copy.kernel import copy_kernel
from tritonops._ops.copy.spec import Constants
from tritonops._ops.images import recipe
from tritonops._ops.indexing import dot, multiple, triton_type, typed, unravel
from tritonops._ops.sampling.random_kernel import random_bits, stream_key

CROP, SHIFT, CUTOUT, WORDS, STREAM_BITS = map(
    tl.constexpr, (recipe.CROP, recipe.SHIFT, recipe.CUTOUT, recipe.WORDS, recipe.STREAM_BITS)
)
THREADS = tl.constexpr(256)  # of a tile; a program of 128 threads takes two each
# Rows for a thread, over which the cost of its draws is spread. Each is a bit of an int32.
LONGEST_BAND = tl.constexpr(30)


@dataclass(frozen=True)
class Statistic:
    """A mean or std: compiled in, or a tensor of these elements."""

    values: Constants | None
    element: Element | None


@dataclass(frozen=True)
class ImageSpec:
    """The compile-time part of one field's work."""

    dst: Element
    src: Element
    rank: int  # the samples' dim and the others that lie outside the planes
    planes: int  # that a thread takes
    columns: int  # the same, and the elements in a vector that it stores
    interleaved: bool  # in the result, a thread's planes are the channels of whole pixels
    index: str  # its type, if the samples come through one
    strict: bool  # a row that is out of range is an error, and not zeros
    resizes: bool
    augments: bool
    crops: bool
    padding: str  # empty if no window can leave the image
    flips: bool
    cuts: bool
    working: str | None  # the type of the arithmetic, if there is any
    column_channels: bool  # the channels run along the columns, and not the planes
    channels: Constants | None
    scale: float
    mean: Statistic
    std: Statistic


@triton.jit
def image_kernel(
    images: tl.tuple,
    starts: tl.tuple,
    generator: tl.tensor,
    first: tl.tensor,
    copies: tl.tuple,
    SPECS: tl.constexpr,
    COPY_SPECS: tl.constexpr,
) -> None:
    """One program writes a tile of one field: each thread, a few columns down a band of rows.

    The programs of `images[i]` start at `starts[i]`. Earlier ones run the copy kernel's code.
    """
    tile = tl.program_id(0).to(first.dtype)
    if tile >= starts[0]:
        start, image = pick((starts, images), tile)
        if SPECS.count == 1:
            _move_bands(image, tile - start, generator, first, SPECS[0])
        else:
            for spec in tl.static_range(SPECS.count):
                if image.spec == spec:
                    _move_bands(image, tile - start, generator, first, SPECS[spec])
    elif COPY_SPECS is not None:
        dsts, srcs, indices, winners, move_args, index_args, firsts, repeat = copies
        copy_kernel(dsts, srcs, indices, winners, move_args, index_args, firsts, repeat, COPY_SPECS)


@triton.jit
def _move_bands(
    image: tl.tuple, tile: tl.tensor, generator: tl.tensor, first: tl.tensor, SPEC: tl.constexpr
) -> None:
    thread = tl.arange(0, THREADS)[:, None]
    number = tile * image.tile_threads + thread
    active = (thread < image.tile_threads) & (number < image.threads)
    at = unravel(number, image.inner, SPEC.rank + 3)
    plane, y = at[SPEC.rank] * SPEC.planes, at[SPEC.rank + 1] * image.band
    x = at[SPEC.rank + 2] * SPEC.columns
    row, exists = _source_row(image, at[0], active, SPEC)
    top, left, flip, cut_top, cut_left = _draw(image, generator, first, at[0], SPEC)
    src = typed(image.src, SPEC.src.stored, SPEC.src.size)
    src += dot((row,) + at[1 : SPEC.rank], image.src_strides)
    dst = typed(image.dst, SPEC.dst.stored, SPEC.dst.size * SPEC.columns)
    dst_offset = dot(at[: SPEC.rank], image.dst_strides) + plane * image.dst_plane
    dst += multiple(dst_offset + x * image.x.dst_stride + y * image.y.dst_stride, SPEC.columns)

    # Sets of the band's lines are bits, so that the loop makes a single test for each column.
    written = tl.where(active, _lines(0, image.y.window - y), 0)
    sourced = written
    if SPEC.padding == "zeros":
        sourced &= _lines(-top - y, image.y.size - top - y)
    cut_lines = _lines(cut_top - y, cut_top - y + image.cutout) if SPEC.cuts else 0
    columns: tl.tuple = ()
    kept: tl.tuple = ()
    read: tl.tuple = ()
    for i in tl.static_range(SPEC.columns):
        column = x + i
        if SPEC.flips:
            column = tl.where(flip, image.x.window - 1 - column, column)
        if SPEC.column_channels:
            column = _source_channel(column, SPEC)
        columns += (_locate(column + left, image.x, SPEC),)
        cut = tl.where(within(x + i - cut_left, image.cutout), cut_lines, 0)
        kept += (tl.where(exists, ~cut, 0),)
        read += (tl.where(columns[i][0], kept[i] & sourced, 0),)
    planes: tl.tuple = ()
    for p in tl.static_range(SPEC.planes):
        channel = plane + p
        if not SPEC.column_channels:
            channel = _source_channel(channel, SPEC)
        planes += (src + channel * image.src_plane,)
    statistics: tl.tuple = ()
    for i in tl.static_range(SPEC.columns if SPEC.column_channels else SPEC.planes):
        statistics += (channel_statistics(image, (x if SPEC.column_channels else plane) + i, SPEC),)

    line, bit = y + top, tl.full((), 1, tl.int32)
    while bit < 1 << image.band:
        source = _locate(line, image.y, SPEC)
        read_bit = tl.where(source[0], bit, 0) if SPEC.resizes else bit  # a letterbox has bars
        values: tl.tuple = ()  # all loads come before the first store, to be in flight together
        for p in tl.static_range(SPEC.planes):
            for i in tl.static_range(SPEC.columns):
                value = _read(planes[p], source, columns[i], (read[i] & read_bit) != 0, SPEC)
                pair = statistics[i if SPEC.column_channels else p]
                values += (finished(value, pair, (kept[i] & bit) != 0, SPEC),)
        _write(dst, values, (written & bit) != 0, image, SPEC)
        dst += multiple(image.y.dst_stride, SPEC.columns)
        line, bit = line + 1, bit << 1


@triton.jit
def _lines(start: tl.tensor, stop: tl.tensor) -> tl.tensor:
    """The bits of a band's lines from `start` up to `stop`, which may lie outside it."""
    start = tl.minimum(tl.maximum(start, 0), LONGEST_BAND).to(tl.int32)
    stop = tl.minimum(tl.maximum(stop, 0), LONGEST_BAND).to(tl.int32)
    return (1 << stop) - (1 << start)


@triton.jit
def _write(
    dst: tl.tensor, values: tl.tuple, writes: tl.tensor, image: tl.tuple, SPEC: tl.constexpr
) -> None:
    """Store a thread's pixels of one line, which come plane by plane, as a vector a plane."""
    stride = multiple(image.dst_plane, SPEC.columns)
    if SPEC.interleaved:
        run: tl.tuple = ()
        for i in tl.static_range(SPEC.columns):
            run += values[i :: SPEC.columns]
        values, stride = run, SPEC.columns
    for p in tl.static_range(SPEC.planes):
        vector = pack(values[p * SPEC.columns : (p + 1) * SPEC.columns])
        tl.store(dst + p * stride + tl.arange(0, SPEC.columns)[None, :], vector, writes)


@triton.jit
def _source_row(
    image: tl.tuple, sample: tl.tensor, active: tl.tensor, SPEC: tl.constexpr
) -> tl.tuple:
    """The row of the field that a sample comes from, and whether there is one."""
    row, exists = sample.to(tl.int64), active
    if SPEC.index != "":
        index = image.row_index.to(tl.pointer_type(triton_type(SPEC.index)))
        row = tl.load(index + row * image.index_stride, active, other=0).to(tl.int64)
        exists = row.to(tl.uint64) < image.rows.to(tl.uint64)
        if SPEC.strict:
            tl.device_assert(exists | ~active, "tritonops: index out of range")
    return row, exists


@triton.jit
def _draw(
    image: tl.tuple, generator: tl.tensor, first: tl.tensor, sample: tl.tensor, SPEC: tl.constexpr
) -> tl.tuple:
    """As `reference.draw`."""
    top, left, flip, cut_top, cut_left = sample * 0, sample * 0, sample < 0, sample * 0, sample * 0
    if SPEC.augments:
        words = typed(generator, "int64", 8)
        key = stream_key(tl.load(words), tl.load(words + 1))
        position = unravel(sample, image.sharing, 2)[0].to(tl.int64) + first
        counter = position * WORDS + ((image.stream + 1).to(tl.int64) << STREAM_BITS)
        if SPEC.flips or SPEC.padding != "":
            bits = random_bits(key, counter + SHIFT)
            top, left = _below(bits, 2 * image.shift + 1, 2 * image.shift + 1)
            top, left, flip = top - image.shift, left - image.shift, (bits & 1) == 1
        if SPEC.crops:
            rows, columns = image.y.size - image.y.window + 1, image.x.size - image.x.window + 1
            down, across = _below(random_bits(key, counter + CROP), rows, columns)
            top, left = top + down, left + across
        if SPEC.cuts:
            rows, columns = image.y.window - image.cutout + 1, image.x.window - image.cutout + 1
            cut_top, cut_left = _below(random_bits(key, counter + CUTOUT), rows, columns)
    return top, left, flip, cut_top, cut_left


@triton.jit
def _below(bits: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tuple:
    down = ((bits >> 33) & 0x7FFFFFFF) * rows >> 31
    across = ((bits >> 1) & 0x7FFFFFFF) * columns >> 31
    return down.to(rows.dtype), across.to(rows.dtype)


@triton.jit
def within(at: tl.tensor, size: tl.tensor) -> tl.tensor:
    """`0 <= at < size`, in one comparison."""
    unsigned: tl.constexpr = tl.uint64 if size.dtype == tl.int64 else tl.uint32
    return at.to(unsigned) < size.to(unsigned)


@triton.jit
def _locate(at: tl.tensor, axis: tl.tuple, SPEC: tl.constexpr) -> tl.tuple:
    """Whether a row or column of the resized image has a source, and the offset of that.

    Resizing adds the offset of the neighbour, and the neighbour's weight.
    """
    inside = at == at
    if SPEC.padding == "zeros":
        inside = within(at, axis.size)
    elif SPEC.padding == "replicate":
        at = tl.minimum(tl.maximum(at, 0), axis.size - 1)
    elif SPEC.padding == "reflect":
        at = tl.minimum(tl.abs(at), 2 * (axis.size - 1) - tl.abs(at))
    if SPEC.resizes:
        working: tl.constexpr = triton_type(SPEC.working)
        at -= axis.margin
        inside &= within(at, axis.scaled)
        ratio = (axis.source.to(tl.float64) / axis.scaled.to(tl.float64)).to(working)
        exact = tl.maximum(ratio * (at.to(working) + 0.5) - 0.5, 0.0)
        low = tl.minimum(exact.to(at.dtype), axis.source - 1)
        # An axis that keeps its size has no neighbour, whose NaN would get past a weight of 0.
        high = tl.minimum(low + tl.where(axis.source == axis.scaled, 0, 1), axis.source - 1)
        place: tl.tuple = (inside, low * axis.src_stride, high * axis.src_stride)
        place += (exact - low.to(working),)
    else:
        place = (inside, at * axis.src_stride)
    return place


@triton.jit
def _source_channel(channel: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    if SPEC.channels is not None:
        channel = table_entry(channel, SPEC.channels, channel.dtype)
    return channel


@triton.jit
def channel_statistics(image: tl.tuple, channel: tl.tensor, SPEC: tl.constexpr) -> tl.tuple:
    """A channel's mean, and the inverse of its std."""
    if SPEC.working is None:
        pair = (channel, channel)  # never read
    else:
        working: tl.constexpr = triton_type(SPEC.working)
        mean = _statistic(image.mean, channel * image.mean_stride, channel, SPEC.mean, working)
        gain = _statistic(image.std, channel * image.std_stride, channel, SPEC.std, working)
        if SPEC.std.element is not None:  # a constant is inverted already
            gain = 1 / gain
        pair = (mean, gain)
    return pair


@triton.jit
def _statistic(
    base: tl.tensor, offset: tl.tensor, channel: tl.tensor, OF: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """Even a thread without work has a channel that exists, so the load needs no mask."""
    if OF.element is None:
        value = table_entry(channel, OF.values, DTYPE)
    else:
        stored = tl.load(typed(base, OF.element.stored, OF.element.size) + offset)
        value = to_number(stored, OF.element).to(DTYPE)
    return value


@triton.jit
def _read(
    plane: tl.tensor, line: tl.tuple, column: tl.tuple, reads: tl.tensor, SPEC: tl.constexpr
) -> tl.tensor:
    """One pixel: as it is stored, or as a number if there is arithmetic to come."""
    value = load_pixel(plane + line[1] + column[1], reads, SPEC)
    if SPEC.resizes:
        _, y, next_y, y_weight = line
        _, x, next_x, x_weight = column
        right = load_pixel(plane + y + next_x, reads, SPEC)
        below = load_pixel(plane + next_y + x, reads, SPEC)
        corner = load_pixel(plane + next_y + next_x, reads, SPEC)
        upper = value * (1 - x_weight) + right * x_weight
        lower = below * (1 - x_weight) + corner * x_weight
        value = upper * (1 - y_weight) + lower * y_weight
    return value


@triton.jit
def load_pixel(pointers: tl.tensor, reads: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    value = tl.load(pointers, reads, other=0)
    if SPEC.working is not None:
        value = to_number(value, SPEC.src).to(triton_type(SPEC.working))
    return value


@triton.jit
def finished(value: tl.tensor, pair: tl.tuple, keep: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """A pixel as it is stored. Without arithmetic, one that is not kept was read as zero."""
    if SPEC.working is not None:
        value = (value * tl.full((), SPEC.scale, value.dtype) - pair[0]) * pair[1]
        if SPEC.cuts or not SPEC.strict:
            value = tl.where(keep, value, 0.0)
        value = to_stored(value, SPEC.dst)
    elif SPEC.src != SPEC.dst:
        value = to_stored(to_number(value, SPEC.src), SPEC.dst)
    return value
