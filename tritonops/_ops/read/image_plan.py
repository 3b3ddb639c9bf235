"""Packing a batch's images, and its plain fields with them, into one launch of the image kernel."""

from collections.abc import Sequence
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple

from tritonops._core import convert as _convert
from tritonops._core.augment import JITTERS, Augment, changes_colour, middle_corner, overhangs
from tritonops._core.convert import Convert
from tritonops._core.dtypes import ELEMENTS
from tritonops._core.fitting import fitted, uncut_size
from tritonops._core.layout import (
    VECTOR_BYTES,
    Dim,
    Layout,
    dense,
    dims_of,
    gcd,
    is_contiguous,
    merged,
)
from tritonops._core.pixels import planes_of, rgb_weights
from tritonops._ops.copy.kernel import copy_kernel
from tritonops._ops.copy.plan import LENGTHS, MIXED_GROUP, plan_moves
from tritonops._ops.copy.spec import DST, SRC, Constants
from tritonops._ops.copy.tiles import WARPS, Move, Rows
from tritonops._ops.images import draws
from tritonops._ops.images.colours import turns_far
from tritonops._ops.images.kernel import LONGEST_BAND, THREADS, image_kernel
from tritonops._ops.images.spec import Colours, ImageSpec, Statistic
from tritonops._ops.indexing import NARROW_LIMIT, Divisor, ceil_div, divisors
from tritonops._ops.read.job import Job, Selection
from tritonops._runtime.call import Call, Launch, Pointer, address
from tritonops._runtime.launch import leaves

LEAST_PROGRAMS = 2  # bands grow only while each multiprocessor keeps this many
MOST_PLANES, MOST_COLUMNS = 4, 4  # for a thread, which needs an address for each pixel
MOST_BYTE_PLANES = 9  # for 8-bit output, where fewer than 3 would share a row's address arithmetic
_UNIT = Dim(1, (0, 0))


class Axis(NamedTuple):
    """The rows or the columns on their way from the source to the result."""

    source: int
    scaled: int  # what the source is resized to
    margin: int  # where that starts in the image; negative if it is cut
    size: int  # of the image, from which the window is taken
    window: int
    dst_stride: int
    src_stride: int


class Chroma(NamedTuple):
    """The plane of U or of V."""

    address: Pointer
    row_stride: int
    strides: tuple[int, ...]  # down and across


_NO_CHROMAS = (Chroma(address(None), 0, (0, 0)),) * 2


class ImageArgs(NamedTuple):
    """The run-time part of a job."""

    spec: int  # its place among the launch's specs
    dst: Pointer
    src: Pointer
    row_index: Pointer
    mean: Pointer
    std: Pointer
    index_stride: int
    mean_stride: int
    std_stride: int
    rows: int  # in the field
    threads: int
    tile_threads: int
    band: int
    inner: tuple[Divisor, ...]  # of the outer dims, the groups of planes, bands, groups of columns
    dst_strides: tuple[int, ...]  # of the samples' dim and the outer ones
    src_strides: tuple[int, ...]
    dst_plane: int
    src_plane: int
    y: Axis
    x: Axis
    shift: int
    cutout: int
    stream: int
    sharing: tuple[Divisor, ...]
    lead: int  # positions between the launch's first draw and this job's
    middle: tuple[int, ...]  # the window's size if no drawn one fits; its corner if none is drawn
    chromas: tuple[Any, ...]  # or a lone 0, if no job of the launch has any
    places: tuple[Any, ...]  # the address and the stride of a `Job`'s; the same


class _Tiled(NamedTuple):
    spec: ImageSpec
    args: ImageArgs
    tiles: int
    wide: bool


def plan_jobs(call: Call, jobs: Sequence[Job]) -> None:
    """Add the launches that carry out `jobs`: of the copy kernel alone, if that can do them all."""
    moves = [_as_move(job) for job in jobs]
    images = (job for job, move in zip(jobs, moves) if not move and job.dst.numel)
    tiled = [tiled_job(call, job, jobs[0].rows.first) for job in images]
    before = len(call.steps)  # after any copies that the jobs need first
    plan_moves(call, [move for move in moves if move])
    if not tiled:
        return
    if not any(each.spec.weights for each in tiled):
        tiled = [each._replace(args=each.args._replace(chromas=(0,))) for each in tiled]
    if not any(each.spec.fit for each in tiled):
        tiled = [each._replace(args=each.args._replace(places=(0,))) for each in tiled]
    rank = max(each.spec.rank for each in tiled)
    size = 8 * (len(list(leaves(_padded(tiled[0].args, 0, rank)))) + 1)  # at most
    room = call.hardware.parameter_bytes - 64
    group = min(MIXED_GROUP, room // size)
    for start in range(0, len(tiled), group):
        part = tiled[start : start + group]
        length = min(next(length for length in LENGTHS if length >= len(part)), group)
        copies = take_launch(call, before, room - length * size, copy_kernel)
        _launch(call, part, length, rank, copies, jobs[0].rows)


def _as_move(job: Job) -> Move | None:
    """The job for the copy kernel, if that can do it."""
    convert, rows = job.recipe.convert, None
    if job.rows.indices:
        rows = Rows("fill" if job.rows.lenient else "gather", job.rows.indices)
    if job.recipe.is_plain(len(job.src.shape)):
        return Move(job.dst, job.src, rows, convert)
    if convert and not convert.dtype.is_floating_point and not job.recipe.augment:
        checks = _convert.narrows(ELEMENTS[job.src.dtype], ELEMENTS[convert.dtype])
        if not checks and convert == Convert(convert.dtype):
            return Move(job.dst, job.src, rows)
    return None


def take_launch(call: Call, first: int, room: int, *kernels: Any) -> Launch | None:
    """Remove the last launch, for another kernel to run its programs too.

    It must be from step `first` on, be of one of `kernels`, and have `room` for its parameters.
    """
    last = call.steps[-1] if len(call.steps) > first else None
    if not isinstance(last, Launch) or last.variant.kernel not in kernels:
        return None
    if sum(4 if kind == "i32" else 8 for kind in leaves(last.variant.types)) > room:
        return None
    call.steps.pop()
    return last


def is_wide(launch: Launch | None) -> bool:
    """Whether a launch of the copy kernel or the image kernel has 64-bit numbers."""
    if launch is None:
        return False
    number = "repeat" if launch.variant.kernel is copy_kernel else "first"
    return "i64" in leaves(launch.variant.types[launch.variant.kernel.arg_names.index(number)])


def _launch(
    call: Call, tiled: list[_Tiled], length: int, rank: int, copies: Launch | None, rows: Selection
) -> None:
    """`copies` is a launch of the copy kernel, whose programs come first in this one."""
    specs = sorted({each.spec for each in tiled}, key=repr)
    images = [_padded(each.args, specs.index(each.spec), rank) for each in tiled]
    starts = list(accumulate((x.tiles for x in tiled), initial=copies.programs if copies else 0))
    spare = length - len(tiled)
    call.launch(
        image_kernel,
        starts[-1],
        warps=WARPS,
        wide=is_wide(copies) or any(each.wide for each in tiled) or rows.first >= NARROW_LIMIT,
        asserts=any((x.strict and x.index) or _convert.narrows(x.src, x.dst) for x in specs)
        or (copies is not None and copies.variant.asserts),
        loads_first=not any(x.interpolation in ("antialias", "bicubic") for x in specs),
        images=(*images, *images[-1:] * spare),
        starts=(*starts[:-1], *starts[-1:] * spare),
        generator=address(rows.generator),
        first=rows.first,
        copies=copies.arguments[:-1] if copies else (0,),
        SPECS=Constants(tuple(specs)),
        COPY_SPECS=copies.arguments[-1] if copies else None,
    )


def _padded(args: ImageArgs, spec: int, rank: int) -> ImageArgs:
    """For a launch whose jobs have at most `rank` dims outside their planes."""
    spare = rank - len(args.dst_strides)
    return args._replace(
        spec=spec,
        inner=args.inner + divisors([1, 1]) * spare,
        dst_strides=args.dst_strides + (0,) * spare,
        src_strides=args.src_strides + (0,) * spare,
    )


def _roles(job: Job, src: Layout) -> tuple[list[Dim], Dim, Dim, Dim, bool]:
    """The outer dims, the planes, rows and columns, and whether the columns are the channels."""
    convert, rank = job.recipe.convert, len(src.shape)
    dims = dims_of(job.dst, src)
    recolours, channel = changes_colour(job.recipe.augment) and rank > 3, None
    if convert and (job.recipe.per_channel or convert.pixel_format or recolours):
        channel = _convert.channel_axis(convert, rank)
    in_columns = channel == rank - 1
    plane = None if channel is None or in_columns else dims.pop(channel)
    sample, *rest = dims
    x = rest.pop() if rest else _UNIT
    y = rest.pop() if rest else _UNIT
    rest = merged(rest)
    plane = plane or (rest.pop() if rest else _UNIT)
    return [sample, *rest], plane, y, x, in_columns


def plan_statistic(call: Call, value: Any, inverted: bool) -> tuple[Statistic, Pointer, int]:
    if not isinstance(value, Layout):
        values = tuple(1 / x if inverted else x for x in _convert.each_channel(value))
        return Statistic(Constants(values), None), address(None), 0
    dims = [Dim(size, (stride,)) for size, stride in zip(value.shape, value.strides) if size != 1]
    stride = dims[0].strides[0] if dims else 0
    if len(dims) > 1:
        stride = 1
        if not is_contiguous(value):
            flat = call.allocate(dense(value.shape, value.dtype, value.device))
            plan_moves(call, [Move(flat, value)])
            value = flat
    return Statistic(None, ELEMENTS[value.dtype]), address(value), stride


def _sources(call: Call, job: Job) -> list[Layout]:
    """The source with its axes as in the result, or the planes of Y, U and V."""
    convert, sources = job.recipe.convert, [job.src, *job.chromas]
    if convert is None:
        return sources
    if convert.pixel_format and not job.chromas:
        src = job.src
        if convert.pixel_format == "i420" and src.strides[-2] != src.shape[-1] * src.strides[-1]:
            src = call.allocate(dense(src.shape, src.dtype, src.device))  # U has halves of its rows
            plan_moves(call, [Move(src, job.src)])
        sources = planes_of(src, convert.pixel_format)
    if convert.pixel_format:
        *lead, height, width = sources[0].shape
        sources[0] = sources[0].unsqueeze(len(lead)).expand((*lead, 3, height, width))
    sources[0] = sources[0].permute(_convert.axis_order(convert, len(sources[0].shape)))
    return [x.flip(len(x.shape) - 2) for x in sources] if convert.flip_rows else sources


def _largest_divisor(number: int, most: int) -> int:
    return next(n for n in range(most, 0, -1) if number % n == 0)


def _colours(augment: Augment) -> Colours:
    chosen = {name: bool(getattr(augment, name)) for name in (*JITTERS, "grayscale")}
    return Colours(Constants(draws.colour_numbers(augment)), **chosen, turns_far=turns_far(augment))


def _middle(job: Job, image: Sequence[int]) -> tuple[int, ...]:
    augment = job.recipe.augment
    if augment and augment.scale:
        return draws.middle_window(augment, *image)
    if augment and augment.crop and job.rows.generator is None:
        return tuple(middle_corner(augment, job.recipe.convert, image))
    return 0, 0


def tiled_job(call: Call, job: Job, first: int) -> _Tiled:
    (convert, augment, mean, std), dst, (src, *chromas) = job.recipe, job.dst, _sources(call, job)
    outer, plane, y, x, in_columns = _roles(job, src)
    chosen, recolours = augment or Augment(), changes_colour(augment)
    size = chosen.crop if chosen.scale else convert.size if convert else None
    image = src.shape[-2:] if size or augment or chromas else (y.size, x.size)
    fits = [(n, 0) for n in size or image]
    if convert and convert.size:  # with sizes of their own, each thread fits its image to this
        uncut = [(n, 0) for n in uncut_size(convert)]
        fits = uncut if job.places else fitted(convert, *image)
    fit = "window" if chosen.scale else convert.fit if convert and size else "none"
    axes = [
        Axis(source, *fit, whole, dim.size, *dim.strides)
        for source, fit, whole, dim in zip(image, fits, size or image, (y, x))
    ]

    columns, itemsize = 1, dst.dtype.itemsize
    planes = _largest_divisor(plane.size, MOST_PLANES)
    if itemsize == 1 and (planes < 3 or plane.strides[DST] == 1):
        planes = _largest_divisor(plane.size, MOST_BYTE_PLANES)
    interleaved = (plane.size, plane.strides[DST], x.strides[DST]) == (planes, 1, planes)
    if interleaved or x.strides[DST] == 1:
        strides = [dim.strides[DST] for dim in (*outer, y, *[plane] * (not interleaved))]
        most = min(VECTOR_BYTES // itemsize, MOST_COLUMNS // 2 if size or chromas else MOST_COLUMNS)
        if interleaved and (planes, itemsize) == (3, 1) and not (size or chromas or recolours):
            most *= 2  # which halves what dealing out the runs costs a byte
        columns = gcd(most, max(dst.alignment // itemsize, 1), x.size, *strides)
    walk, line = [*(dim.size for dim in outer), plane.size // planes], x.size // columns
    # Tiles of whole lines share no sectors, which is worth leaving a few threads idle.
    idle = THREADS.value % line
    tile_threads = THREADS.value - (idle if 32 * idle * planes**interleaved <= THREADS.value else 0)
    enough = LEAST_PROGRAMS * call.hardware.multiprocessors * THREADS.value
    band = min(max(prod(walk) * y.size * line // enough, 1), LONGEST_BAND.value)
    bands = ceil_div(y.size, band)
    threads = prod(walk) * bands * line

    computes = convert is not None and (convert.dtype.is_floating_point or job.recipe.rounds)
    working = _convert.working_dtype(convert, src.dtype) if convert and computes else None
    mean_spec, mean_address, mean_stride = plan_statistic(call, mean, False)
    std_spec, std_address, std_stride = plan_statistic(call, std, True)
    index, fill, weights = job.rows.indices, convert.fill if convert else 0, None
    if convert and chromas:
        weights = Constants(tuple(map(Constants, zip(*rgb_weights(convert.color)))))
    paired = convert is not None and convert.pixel_format in ("nv12", "i420")
    boxed = convert is not None and convert.fit == "letterbox"
    pads = bool(augment and any(overhangs(augment, size or image)))
    fills = (boxed or pads) and (fill or recolours or weights)
    spec = ImageSpec(
        dst=ELEMENTS[dst.dtype],
        src=ELEMENTS[src.dtype],
        rank=len(outer),
        planes=planes,
        columns=columns,
        interleaved=interleaved,
        index=ELEMENTS[index.dtype].stored if index else "",
        strict=not job.rows.lenient,
        interpolation=convert.interpolation if convert and size else "",
        boxed=boxed and working is not None and not pads,
        whole=bool((size or chromas) and plane.size == planes),
        adjacent=not chromas and (plane.size, plane.strides[SRC]) == (planes, 1),
        weights=weights,
        chroma_shift=int(paired),
        chroma_lead=1 if paired and convert and convert.flip_rows and image[0] % 2 else 0,
        window=Constants(draws.window_numbers(chosen)) if chosen.scale else None,
        window_grid=chosen._grids[0],
        grid=chosen._grids[1],
        colours=_colours(chosen) if recolours else None,
        fill=(fill if working else int(fill)) if fills else None,
        augments=augment is not None and job.rows.generator is not None,
        crops=chosen.crop is not None and not chosen.scale,
        padding=chosen.padding if pads else "",
        flips=bool(chosen.flip),
        fair=type(chosen.flip) is bool,
        coins=Constants(draws.coin_limits(chosen)),
        fit=fit if job.places else "",
        ratios=Constants(draws.whole_ratios(chosen)) if job.places and chosen.scale else None,
        cuts=chosen.cutout > 0,
        working=ELEMENTS[working].stored if working else None,
        column_channels=in_columns,
        channels=Constants(tuple(convert.channels)) if convert and convert.channels else None,
        scale=convert.scale if convert else 1.0,
        mean=mean_spec,
        std=std_spec,
    )
    args = ImageArgs(
        spec=0,
        dst=address(dst),
        src=address(src),
        row_index=address(index),
        mean=mean_address,
        std=std_address,
        index_stride=index.strides[0] if index else 0,
        mean_stride=mean_stride,
        std_stride=std_stride,
        rows=src.shape[0],
        threads=threads,
        tile_threads=tile_threads,
        band=ceil_div(y.size, bands),
        inner=divisors([*walk, bands, line]),
        dst_strides=tuple(dim.strides[DST] for dim in outer),
        src_strides=tuple(dim.strides[SRC] for dim in outer),
        dst_plane=plane.strides[DST],
        src_plane=plane.strides[SRC],
        y=axes[0],
        x=axes[1],
        shift=chosen.shift,
        cutout=chosen.cutout,
        stream=draws.stream_of(chosen, job.rows.stream),
        sharing=divisors([1, job.rows.sharing]),
        lead=0 if job.rows.first is first else job.rows.first - first,
        middle=_middle(job, image),
        chromas=tuple(Chroma(address(x), x.strides[0], x.strides[-2:]) for x in chromas)
        or _NO_CHROMAS,
        places=(address(job.places), job.places.strides[0] if job.places else 0),
    )
    # A row's own offset always has 64 bits, so a huge field alone does not count.
    extents = [dst.span // itemsize, src.narrow(0, 0, 1).span, src.shape[0]]
    extents += [*map(abs, src.strides), args.index_stride]  # a span leaves out dims of one element
    extents += [number for x in chromas for number in (x.narrow(0, 0, 1).span, x.strides[0])]
    extents += [each.span for each in (mean, std) if isinstance(each, Layout)]
    wide = any(extent >= NARROW_LIMIT for extent in (*extents, axes[0].scaled, axes[1].scaled))
    return _Tiled(spec, args, ceil_div(threads, tile_threads), wide)
