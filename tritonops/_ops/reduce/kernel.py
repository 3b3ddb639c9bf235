"""The reduction kernel for any layout: argmax, argmin, max_abs, and the ties of its gradient."""

from tritonops._ops.indexing import dot, multiple, triton_type, unravel
from tritonops._ops.reduce.scores import beats, saturated, score_of, winner
from tritonops._runtime.kernels import tl, triton


@triton.jit
def reduce_kernel(
    x: tl.tensor,
    beside: tl.tensor,
    out: tl.tensor,
    out_keys: tl.tensor,
    kept: tl.tuple,
    reduced: tl.tuple,
    share: tl.tensor,
    splits: tl.tensor,
    SCORING: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """One program reduces `share` positions for each of `TILE.kept.block` outputs.

    Each lane keeps its own best score through the loop, so threads talk only once, at the end.
    In `StridedDims`, `strides` address `x`, and `weights` give an output's place in `out` or a
    logical index. With several `splits`, a second launch reduces what the first leaves.
    """
    program = tl.program_id(0).to(share.dtype)
    split = program % splits
    output = program // splits * TILE.kept.block + tl.arange(0, TILE.kept.block)
    live = output < multiple(kept.size, TILE.kept.vector)
    base, place = _locate(output, kept, TILE.kept)
    if SCORING.op == "ties":
        peak = score_of(tl.load(beside + place, live), SCORING)[:, None]
    else:
        peak = beside + base[:, None]

    shape: tl.constexpr = (TILE.kept.block, TILE.reduced.block)
    best = tl.full(shape, SCORING.lowest, triton_type(SCORING.running))
    # If nothing beats the lowest score then all values are equal, and index 0 is right.
    where = tl.zeros(shape, share.dtype)
    whole = multiple(reduced.size, TILE.reduced.vector)
    start = multiple(split * share, TILE.reduced.block)
    end = multiple(tl.minimum(start + share, whole), TILE.reduced.vector)
    while start < end:
        best, where = _step(x, base, live, peak, reduced, start, end, best, where, SCORING, TILE)
        start += TILE.reduced.block
    if TILE.partial:
        if split == splits - 1:  # the positions after the last whole vector
            best, where = _step(
                x, base, live, peak, reduced, whole, reduced.size, best, where, SCORING, TILE
            )

    place += split * kept.size
    if SCORING.op == "ties":
        tl.store(out + place, tl.sum(best.to(share.dtype), 1), live)
    elif SCORING.op == "sum":
        tl.store(out + place, tl.sum(best, 1), live)
    elif SCORING.op == "max_abs":
        tl.store(out + place, saturated(tl.max(best, 1)), live)
    else:
        key, index = winner(best, where, 1)
        tl.store(out + place, index.reshape(TILE.kept.block), live)
        tl.store(out_keys + place, key.reshape(TILE.kept.block), live & (splits > 1))


@triton.jit
def offsets(position: tl.tensor, at: tl.tuple, strides: tl.tuple, AXIS: tl.constexpr) -> tl.tensor:
    """For flat positions along one axis of the tile, whose coordinates are `at`."""
    if AXIS.rank == 1 and AXIS.dense:
        offset = position
    elif AXIS.dense:
        offset = at[AXIS.rank - 1]
        for dim in tl.static_range(AXIS.rank - 1):
            offset += at[dim] * strides[dim]
        offset = tl.max_contiguous(tl.multiple_of(offset, AXIS.vector), AXIS.vector)
    else:
        offset = at[0] * multiple(strides[0], AXIS.factor)
        for dim in tl.static_range(1, AXIS.rank):
            offset += at[dim] * multiple(strides[dim], AXIS.factor)
    return offset


@triton.jit
def _locate(position: tl.tensor, walk: tl.tuple, AXIS: tl.constexpr) -> tl.tuple:
    """The offsets in `x` and the weighted indices of flat positions along one axis of the tile."""
    at = unravel(position, walk.inner, AXIS.rank)
    index = position if AXIS.ordered else dot(at, walk.weights)
    return offsets(position, at, walk.strides, AXIS), index


@triton.jit
def _step(
    x: tl.tensor,
    base: tl.tensor,
    live: tl.tensor,
    peak: tl.tensor,
    reduced: tl.tuple,
    start: tl.tensor,
    end: tl.tensor,
    best: tl.tensor,
    where: tl.tensor,
    SCORING: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """Fold one tile into each lane's `best` and `where`."""
    position = start + tl.arange(0, TILE.reduced.block)
    offset, index = _locate(position, reduced, TILE.reduced)
    inside = live[:, None] & (position < end)[None, :]
    other: tl.constexpr = 2 ** (8 * SCORING.input.size - 1) - 1 if SCORING.op == "ties" else 0
    value = tl.load(x + (base[:, None] + offset[None, :]), inside, other=other)
    if SCORING.op == "ties":
        # `other` is a NaN, and the ties of a NaN do not matter.
        best += (score_of(value, SCORING) == peak).to(best.dtype)
    elif SCORING.op == "sum":
        best += value
    elif SCORING.op == "max_abs":
        best = tl.maximum(best, score_of(value, SCORING))
    else:
        if TILE.resumes:
            index = tl.load(peak + offset[None, :], inside).to(where.dtype)
        else:
            index = index[None, :]
        score = score_of(value, SCORING)
        better = beats(score, best)
        if TILE.resumes or not TILE.reduced.ordered:  # a lane may meet a lower index later
            better |= ~beats(best, score) & (index < where)
        best = tl.where(inside & better, score, best)
        where = tl.where(inside & better, index, where)
    return best, where
