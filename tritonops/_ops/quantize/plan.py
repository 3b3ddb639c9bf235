"""Cutting a tensor into tiles for the quantising kernel, whose launch is one of these stages:

whole       Every block fits in a tile, which finds its scale and casts it.
measure     Larger blocks: each tile raises its block's peak with an atomic maximum,
cast        and another launch casts by those peaks. That of a whole tensor is `max_abs`.
given       Cast by scales that the user gave.
dequantize  Multiply by them.
"""

from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple

import torch

from tritonops._core.dtypes import ELEMENTS
from tritonops._core.layout import VECTOR_BYTES, Dim, Layout, dense, dims_of, gcd, merged
from tritonops._ops.copy.spec import Constants, Operand
from tritonops._ops.indexing import NARROW_LIMIT, ceil_div, divisors, power_of_two
from tritonops._ops.quantize.kernel import CLEARED, clear_kernel, quantize_kernel
from tritonops._ops.quantize.reference import LARGEST, Block
from tritonops._ops.reduce.plan import plan_reduction
from tritonops._runtime.call import Call, Pointer, address, pointer

# In elements: a tile's usual area, the most that a program's registers hold, and a thread's share.
AREA, MOST_AREA, THREAD_AREA = 8192, 16384, 64
EDGE = 64  # elements, along an axis in which some tensor is contiguous


class Orientation(NamedTuple):
    """One result. Its layouts and its block have the input's order of dims."""

    out: Layout
    scale: Layout | None  # to write
    known: Layout | None  # scales or peaks to read
    block: Block

    def transposed(self) -> "Orientation":
        out, scale, known = (each and transposed(each) for each in self[:3])
        return Orientation(out, scale, known, self.block and self.block[::-1])  # type: ignore[arg-type]


def transposed(x: Layout) -> Layout:
    return x.permute([*range(len(x.shape) - 2), -1, -2]) if x.shape else x


@dataclass(frozen=True)
class OrientationSpec:
    out: Operand
    scale: Operand
    known: Operand
    block: Constants  # as far as it lies in one tile


@dataclass(frozen=True)
class Spec:
    stage: str
    tile: Constants
    parts: int  # a program's tiles, side by side, where a block's width is no power of two
    fold: int  # neighbouring rows that a thread holds
    one_scale: bool
    power_of_two: bool
    largest: float = 0
    batch_dims: int = 0
    factors: Constants | None = None  # divide where tiles start and end, along each axis
    x: Operand | None = None
    ways: Constants | None = None


class Strided(NamedTuple):
    address: Pointer
    strides: tuple[int, ...]


class OrientationArgs(NamedTuple):
    out: Strided
    scale: Strided
    known: Strided
    block: tuple[int, ...]


class Axis(NamedTuple):
    size: int
    period: int  # tiles start anew at its multiples: the block, unless that is a power of two


def plan_orientations(
    call: Call, x: Layout, ways: list[Orientation], rounds_up: bool = False
) -> None:
    """Fill the results of one way or two from an `x` that is not empty."""
    first, one_scale = ways[0], ways[0].block is None
    stage = "dequantize" if first.scale is None else "given" if first.known else "whole"
    if one_scale and stage == "whole" and (x.numel > MOST_AREA or prod(x.shape[:-2]) > 1):
        stage, peak = "cast", call.allocate(dense((), x.dtype, x.device))
        plan_reduction(call, "max_abs", peak, x, tuple(range(len(x.shape))))
        ways = [way._replace(known=peak) for way in ways]
    if one_scale:
        x, ways = _as_matrices(x, ways)
    if x.strides[-2] == 1 and x.strides[-1] != 1:
        x, ways = transposed(x), [way.transposed() for way in ways]
    sizes = x.shape[-2:]
    blocks = [[n if b == -1 or b >= n else b for b, n in zip(w.block or (), sizes)] for w in ways]
    periods = [
        next((b for b in along if b != size and b != power_of_two(b)), size)
        for size, *along in zip(sizes, *blocks)
    ]
    if len(ways) > 1 and blocks[0] != blocks[1] and periods != list(sizes):  # no tiles suit both
        for way in ways:
            plan_orientations(call, x, [way], rounds_up)
        return
    turns = sizes[0] > 1 and any(way.out.strides[-1] != 1 for way in ways)
    tile = [power_of_two(min(n, most)) for n, most in zip(periods, (EDGE if turns else 1, EDGE))]
    holding = [max(n, *map(power_of_two, along)) for n, *along in zip(tile, *blocks)]
    if stage == "whole" and prod(holding) <= MOST_AREA:
        tile = holding
    elif stage == "whole":
        stage, ways = "measure", _with_peaks(call, ways)
    area = MOST_AREA if stage == "measure" else AREA
    for axis, most in ((1, 2 * EDGE), (0, area), (1, area)):
        while prod(tile) < area and tile[axis] < min(periods[axis], most):
            tile[axis] *= 2
    parts = 1
    spans = stage == "whole" and len(ways) == 1 and not turns and blocks[0][1] == periods[1]
    if spans and 4 * EDGE < periods[1] <= tile[1] * 7 // 8:  # idle lanes would cost instructions
        tile = [min(MOST_AREA // tile[1], power_of_two(periods[0])), tile[1] // 8]
        parts = int(ceil_div(periods[1], tile[1]))
    fold = min(tile[0], 8, *(power_of_two(b) for b, _ in blocks if b > 1)) if turns else 1
    spec = Spec(stage, Constants(tuple(tile)), parts, fold, one_scale, rounds_up)
    _launch(call, x, ways, blocks, tuple(map(Axis, sizes, periods)), spec)


def _as_matrices(x: Layout, ways: list[Orientation]) -> tuple[Layout, list[Orientation]]:
    """For one scale: the same with at least two dims, and a block that spans the last two."""
    outs = [way.out for way in ways]
    if len(ways) == 1:
        dims = [Dim(1, (0, 0)), Dim(1, (0, 0)), *merged(dims_of(outs[0], x))]
        shape, strides = tuple(dim.size for dim in dims), zip(*(dim.strides for dim in dims))
        outs[0], x = (a._replace(shape=shape, strides=s) for a, s in zip((outs[0], x), strides))
    shared: dict[str, Any] = {"shape": x.shape, "strides": (0,) * len(x.shape)}
    scales = [[each and each._replace(**shared) for each in way[1:3]] for way in ways]
    return x, [
        Orientation(out, scale, known, (-1, -1)) for out, (scale, known) in zip(outs, scales)
    ]


def _with_peaks(call: Call, ways: list[Orientation]) -> list[Orientation]:
    """Gives each way zeroed memory that is laid out as its scales are."""
    scales = [way.scale for way in ways if way.scale]
    count = sum(scale.numel for scale in scales)
    peaks = call.allocate(dense((count,), torch.float32, scales[0].device))
    programs = ceil_div(count, CLEARED.value)
    call.launch(clear_kernel, programs, wide=count >= NARROW_LIMIT, out=pointer(peaks), count=count)
    return [
        way._replace(known=scale._replace(tensor=peaks.tensor, offset=4 * start))
        for way, scale, start in zip(ways, scales, (0, scales[0].numel))
    ]


def _launch(
    call: Call, x: Layout, ways: list[Orientation], blocks: Any, axes: Any, spec: Spec
) -> None:
    tile, factors = spec.tile.members, [1, 1]
    most = 8 if spec.fold > 1 or spec.stage == "dequantize" else 16  # in a vector
    sides: list[Any] = [x]
    for way in ways:
        sides += way.out, way.scale or way.known, way.known or way.scale
    batch = merged(dims_of(*sides)[:-2])
    strided = [
        Strided(address(side), (*(dim.strides[i] for dim in batch), *side.strides[-2:]))
        for i, side in enumerate(sides)
    ]

    def operand(i: int) -> Operand:
        """One of the tensors that have the shape of `x`."""
        side, strides, size = sides[i], list(strided[i].strides), sides[i].dtype.itemsize
        axis = next((a for a in (1, 0) if side.strides[a - 2] == 1 and axes[a].size > 1), None)
        if axis is None:
            return Operand(ELEMENTS[side.dtype])
        del strides[axis - 2]
        whole = min(VECTOR_BYTES, side.alignment) // size
        factor = gcd(whole, most if axis else 16, tile[axis], *axes[axis], *strides)
        factors[axis] = max(factors[axis], factor)
        return Operand(ELEMENTS[side.dtype], len(batch) + axis, factor)

    specs, arguments = [], []
    for i, block in zip((1, 4), blocks):
        held = Constants(tuple(int(min(power_of_two(b), n)) for b, n in zip(block, tile)))
        scales = (Operand(ELEMENTS[side.dtype]) for side in sides[i + 1 : i + 3])
        specs.append(OrientationSpec(operand(i), next(scales), next(scales), held))
        arguments.append(OrientationArgs(strided[i], strided[i + 1], strided[i + 2], tuple(block)))
    spec = replace(spec, largest=LARGEST.get(ways[0].out.dtype, 0), batch_dims=len(batch))
    spec = replace(
        spec, x=operand(0), factors=Constants(tuple(factors)), ways=Constants(tuple(specs))
    )
    grid = [dim.size for dim in batch]
    for (size, period), edge in zip(axes, (tile[0], tile[1] * spec.parts)):
        grid += ceil_div(size, period), ceil_div(period, edge)
    warps = max(prod(tile) // (32 * THREAD_AREA), 4)
    reach = [*(side.span // side.dtype.itemsize for side in sides), *x.strides]
    for each in ("measure", "cast") if spec.stage == "measure" else (spec.stage,):
        call.launch(
            quantize_kernel,
            prod(grid),
            warps=4 if each == "measure" else warps,  # which need not keep its values
            wide=any(n >= NARROW_LIMIT for n in reach),
            loads_first=each not in ("whole", "measure"),  # these load scales too
            x=strided[0],
            ways=tuple(arguments),
            grid=divisors(grid),
            axes=axes,
            SPEC=replace(spec, stage=each),
        )
