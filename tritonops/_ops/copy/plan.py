"""Packing many moves into few launches of the copy kernel."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from tritonops._core.layout import Layout
from tritonops._ops.copy.kernel import copy_kernel
from tritonops._ops.copy.planes import plan_planes
from tritonops._ops.copy.spec import DST, SRC, Constants, TileSpec, Tiling
from tritonops._ops.copy.tiles import WARPS, Move, spread_out, tile
from tritonops._runtime.call import Call, address
from tritonops._runtime.launch import leaves

# Tuple arguments are padded to one of these lengths, since each length is a compilation.
LENGTHS = (1, 4, 16, 64, 256)
MIXED_GROUP = 64  # moves in a launch
ALIKE_GROUP = 256  # moves in a launch if they have one layout: then only addresses are passed
RESERVED_BYTES = 1024  # of kernel parameters, kept for all that is not an address


class IndexArgs(NamedTuple):
    """The index of a move."""

    positions: int
    stride: int
    rows: int  # in the field that it indexes


class Repeat(NamedTuple):
    """How many moves share one `MoveArgs`, and the bytes between them."""

    moves: int
    dst_step: int = 0
    src_step: int = 0


def plan_moves(call: Call, moves: Sequence[Move], winners: Layout | None = None) -> None:
    """Add the launches that carry out `moves`. `winners` is the table of the "vote" mode."""
    work = [move for move in moves if _has_work(move)]
    if not work:
        return
    if repeat := _alike(work):
        if plan_planes(call, work, (repeat.dst_step, repeat.src_step)):
            return
        alignments = (min(m.dst.alignment for m in work), min(m.src.alignment for m in work))
        lists = sum(len(addresses) > 1 for addresses in _addresses(work))
        room = call.hardware.parameter_bytes - RESERVED_BYTES
        group = min(ALIKE_GROUP, room // (8 * max(lists, 1)))
        for start in range(0, len(work), group):
            part = work[start : start + group]
            repeat = repeat._replace(moves=len(part))
            _launch(call, part, [tile(part[0], alignments)], repeat, group, winners)
    else:
        tilings = [tile(move, coarse=move.rows is None) for move in work]
        group = _mixed_group(call, work[0], tilings)
        for start in range(0, len(work), group):
            chosen = slice(start, start + group)
            _launch(call, work[chosen], tilings[chosen], Repeat(1), group, winners)


def _addresses(moves: list[Move]) -> list[list[Layout | None]]:
    """The moves' destination, source and index tensors. A list of one is shared by all moves."""
    sides: list[list[Any]] = [
        [move.dst._replace(offset=0) for move in moves],  # their offsets are in `MoveArgs`
        [move.src._replace(offset=0) for move in moves],
        [move.rows and move.rows.index for move in moves],
    ]
    shared = [
        side[0] is None
        or all((x.tensor, x.offset) == (side[0].tensor, side[0].offset) for x in side)
        for side in sides
    ]
    shared[SRC] &= not shared[DST]  # the kernel knows that there are several moves by these two
    return [side[:1] if one else side for side, one in zip(sides, shared)]


def _launch(
    call: Call,
    moves: list[Move],
    tilings: list[Tiling],
    repeat: Repeat,
    longest: int,
    winners: Layout | None,
) -> None:
    """One launch. There is a tiling for each move, or one that all of them repeat."""
    if sum(tiling.tiles for tiling in tilings) * repeat.moves < call.hardware.multiprocessors:
        tilings = list(map(spread_out, tilings))
    length = min(next(length for length in LENGTHS if length >= len(moves)), longest)

    def padded(items: list[Any], filler: Any = None) -> tuple[Any, ...]:
        return tuple(items + [filler or items[-1]] * (length - len(items)) * (len(items) > 1))

    specs = sorted({tiling.spec for tiling in tilings}, key=repr)
    rank = max(spec.rank for spec in specs)
    move_args = padded([tiling.args(specs.index(tiling.spec), rank) for tiling in tilings])
    starts = [0, *accumulate(tiling.tiles for tiling in tilings)]
    dsts, srcs, indices = (padded(list(map(address, x)), address(None)) for x in _addresses(moves))
    rows = moves[0].rows
    call.launch(
        copy_kernel,
        starts[-1] * repeat.moves,
        warps=WARPS,
        wide=any(tiling.wide for tiling in tilings) or any(abs(n) >= 2**31 for n in repeat),
        asserts=rows is not None and rows.strict,
        loads_first=any(map(_loads_first, specs)),
        dsts=dsts,
        srcs=srcs,
        indices=indices,
        winners=address(winners),
        move_args=move_args,
        index_args=padded(list(map(_index_args, moves[: len(tilings)])))
        if rows
        else (IndexArgs(0, 0, 0),),
        starts=padded(starts[:-1], starts[-1]),
        repeat=repeat,
        SPECS=Constants(tuple(specs)),
    )


def _loads_first(spec: TileSpec) -> bool:
    """For the tiles whose machine code gains more in loads together than it loses in threads."""
    return spec.family == "transposed" or (spec.family, spec.rows) == ("unaligned", "gather")


def _has_work(move: Move) -> bool:
    """A gather from an empty field still has an index to refuse, and so has a scatter into one."""
    scatters = move.rows is not None and move.rows.side == DST
    return (move.src if scatters else move.dst).numel > 0


def _alike(moves: list[Move]) -> Repeat | None:
    """How the moves repeat, if they differ only in their addresses and by even offsets."""

    def form(move: Move) -> tuple[Any, ...]:
        layouts = (move.dst, move.src, *([move.rows.index] if move.rows else []))
        described = [(layout.shape, layout.strides, layout.dtype) for layout in layouts]
        return described, move.rows and move.rows.mode, move.convert

    first = form(moves[0])
    if any(form(move) != first for move in moves[1:]):
        return None
    steps = [(b.dst.offset - a.dst.offset, b.src.offset - a.src.offset) for a, b in pairwise(moves)]
    if any(step != steps[0] for step in steps):
        return None
    return Repeat(len(moves), *(steps[0] if steps else (0, 0)))


def _mixed_group(call: Call, first: Move, tilings: list[Tiling]) -> int:
    """MIXED_GROUP, or as many moves as fit in the device's kernel parameters."""
    args = tilings[0].args(0, max(tiling.spec.rank for tiling in tilings))
    integers = len(list(leaves(args))) + 1 + (len(IndexArgs._fields) if first.rows else 0)
    size = integers * (8 if any(tiling.wide for tiling in tilings) else 4) + 3 * 8
    return min(MIXED_GROUP, call.hardware.parameter_bytes // size - 1)


def _index_args(move: Move) -> IndexArgs:
    assert move.rows
    field = move.src if move.rows.side == SRC else move.dst
    return IndexArgs(move.rows.index.shape[0], move.rows.index.strides[0], field.shape[0])
