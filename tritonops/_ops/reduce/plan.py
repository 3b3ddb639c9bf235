"""Choosing the kernel of a reduction, and how many programs share each output."""

from math import prod
from typing import Any, NamedTuple

import torch

from tritonops._core.layout import Dim, Layout, dense, merged
from tritonops._ops.indexing import NARROW_LIMIT, Divisor, ceil_div, divisors
from tritonops._ops.reduce import tiles
from tritonops._ops.reduce.column_kernel import reduce_columns_kernel
from tritonops._ops.reduce.kernel import reduce_kernel
from tritonops._ops.reduce.row_kernel import reduce_rows_kernel
from tritonops._ops.reduce.tiles import WORD_BYTES, Op, Scoring, WordTile, as_bits
from tritonops._runtime.call import Call, pointer

# Input for each multiprocessor, so 1 MB in all on an H100. Below it the launch costs more than the
# instructions do, and the general kernel is used.
LARGE_BYTES = 8192
# Enough loads under way on each multiprocessor to keep its share of the memory system busy.
BYTES_IN_FLIGHT = 32768
MOST_LOADS = 8  # that a thread has the registers to keep in flight
# Once a second launch is needed anyway, so many times that are aimed at.
SPLIT_MARGIN = 2
# Each step of a program's loop waits for memory. So many cost about as much as a second launch.
UNSPLIT_STEPS = 8
# Partial results, one for each row, are a small part of rows as long as this.
PARTIAL_ROW_BYTES = 256


class StridedDims(NamedTuple):
    """Some dims as a kernel gets them. `weights` give a place in the output, or a logical index."""

    size: int
    inner: tuple[Divisor, ...]
    strides: tuple[int, ...]
    weights: tuple[int, ...]


class Pass(NamedTuple):
    """One launch, before its outputs are shared among programs."""

    kernel: Any
    scoring: Scoring
    warps: int
    groups: int  # of outputs: the programs that are needed if none is shared
    length: int  # positions to reduce for each output,
    step: int  # of which a program takes so many at a time,
    step_bytes: int  # and loads this much
    arguments: dict[str, Any]
    aligned: bool = False
    loads_first: bool = True


def plan_reduction(
    call: Call, op: Op, out: Layout, x: Layout, dims: tuple[int, ...], beside: Layout | None = None
) -> None:
    """Reduce `dims` of a non-empty `x` into the dense `out`, in one launch or two.

    "ties" counts, as int64, the elements whose absolute value has the bits of the dense `beside`.
    """
    kept = _axis_dims(x, [dim for dim in range(len(x.shape)) if dim not in dims], True)
    reduced = _axis_dims(x, list(dims), op in ("argmax", "argmin"))
    large = is_large(call, x)
    first, parts = None, 1
    if large and op != "ties":
        first, parts = _word_pass(call, op, x, kept, reduced)
    first = first or _general_pass(op, x, kept, reduced, beside, large)

    steps, splits = ceil_div(first.length, first.step), 1
    enough = ceil_div(call.hardware.multiprocessors * BYTES_IN_FLIGHT, first.step_bytes)  # programs
    if steps > UNSPLIT_STEPS and 8 * first.groups < 7 * enough:
        most = max(x.numel // out.numel * x.dtype.itemsize // PARTIAL_ROW_BYTES, 1)
        splits = min(SPLIT_MARGIN * enough // first.groups, steps, most)
    share = ceil_div(steps, splits) * first.step
    splits = ceil_div(first.length, share)
    # A column's last step may compute offsets past its end.
    reach = x.span // x.dtype.itemsize + first.step * first.arguments.get("stride", 0)
    wide = x.numel + share >= NARROW_LIMIT or reach >= NARROW_LIMIT
    if splits * parts == 1:
        _launch(call, first, x, out, None, share, 1, wide)
        return

    results = call.allocate(dense((parts * splits, out.numel), out.dtype, x.device))
    keys = None
    if op in ("argmax", "argmin"):
        keys = call.allocate(dense(results.shape, first.scoring.key_dtype, x.device))
    _launch(call, first, x, results, keys, share, splits, wide)
    then: Op = "sum" if op == "ties" else "max_abs" if op == "max_abs" else "argmax"
    x = keys or results
    kept, reduced = _axis_dims(x, [1], True), _axis_dims(x, [0], True)
    second = _general_pass(then, x, kept, reduced, results, large=False, second=True)
    _launch(call, second, x, out, None, ceil_div(second.length, second.step) * second.step, 1, wide)


def is_large(call: Call, x: Layout) -> bool:
    return x.numel * x.dtype.itemsize >= LARGE_BYTES * call.hardware.multiprocessors


def _launch(
    call: Call,
    work: Pass,
    x: Layout,
    out: Layout,
    keys: Layout | None,
    share: int,
    splits: int,
    wide: bool,
) -> None:
    call.launch(
        work.kernel,
        work.groups * splits,
        warps=work.warps,
        wide=wide,
        loads_first=work.loads_first,
        x=pointer(x, work.scoring.loaded, work.aligned),
        out=pointer(out, as_bits(out.dtype)),
        out_keys=pointer(keys, as_bits(work.scoring.key_dtype)),
        share=share,
        splits=splits,
        SCORING=work.scoring,
        **work.arguments,
    )


def _word_pass(
    call: Call, op: Op, x: Layout, kept: list[Dim], reduced: list[Dim]
) -> tuple[Pass | None, int]:
    """The row or the column kernel if one fits, and the partial results it leaves for an output."""
    *outer, inner = reduced
    size, scoring = x.dtype.itemsize, tiles.word_scoring(op, x.dtype)

    def work(kernel: Any, tile: WordTile, groups: int, length: int, **arguments: Any) -> Pass:
        step, loaded = tile.lanes * tile.loads, min(tile.loads, MOST_LOADS) * tile.words
        step_bytes = tile.threads * loaded * WORD_BYTES
        arguments |= {"kept": strided_dims(kept), "length": inner.size, "TILE": tile}
        return Pass(kernel, scoring, tile.warps, groups, length, step, step_bytes, arguments)

    if not tiles.runs_along_rows(kept, reduced):
        if outer or not (tile := tiles.column_tile(x, kept, inner, op != "max_abs")):
            return None, 1
        strip = tile.threads // tile.lanes * tile.words * WORD_BYTES // size
        groups = ceil_div(prod(dim.size for dim in kept), strip)
        columns = work(reduce_columns_kernel, tile, groups, inner.size, stride=inner.strides[0])
        # A thread that takes 16 whole columns of bytes has no registers to spare.
        return columns._replace(loads_first=size > 1 or tile.lanes > 1), 1

    if outer and (op != "max_abs" or inner.size * size < PARTIAL_ROW_BYTES):
        return None, 1
    outputs, parts = prod(dim.size for dim in kept), 1
    for dim in reversed(outer):  # the second launch reduces these
        kept = merged([*kept, Dim(dim.size, (dim.strides[0], outputs * parts))])
        parts *= dim.size
    if not (tile := tiles.row_tile(x, kept, inner, call.hardware.multiprocessors)):
        return None, 1
    groups = ceil_div(prod(dim.size for dim in kept), tile.threads // tile.lanes)
    vectors = inner.size * size // (tile.words * WORD_BYTES)
    return work(reduce_rows_kernel, tile, groups, vectors), parts


def _general_pass(
    op: Op,
    x: Layout,
    kept: list[Dim],
    reduced: list[Dim],
    beside: Layout | None,
    large: bool,
    second: bool = False,
) -> Pass:
    scoring = tiles.element_scoring(op, x.dtype)
    tile = tiles.general_tile(x, kept, reduced, op in ("argmax", "argmin"), large, second)
    outputs, positions = strided_dims(kept), strided_dims(reduced)
    other = pointer(beside, scoring.loaded if op == "ties" else as_bits(torch.int64))
    return Pass(
        reduce_kernel,
        scoring,
        tile.warps,
        groups=ceil_div(outputs.size, tile.kept.block),
        length=positions.size,
        step=tile.reduced.block if positions.size > tiles.THREAD_ROW else tiles.THREAD_ROW,
        step_bytes=BYTES_IN_FLIGHT // 4,
        arguments={"beside": other, "kept": outputs, "reduced": positions, "TILE": tile},
        aligned=tile.kept.vector * tile.reduced.vector > 1,
    )


def _axis_dims(x: Layout, chosen: list[int], weighted: bool) -> list[Dim]:
    """Some dims of `x` in memory order, with strides and the weights of their logical order."""
    weights = dense([x.shape[dim] for dim in chosen], x.dtype, x.device).strides
    dims = (Dim(x.shape[d], (x.strides[d], w * weighted)) for d, w in zip(chosen, weights))
    return merged(dims) or [Dim(1, (0, 1))]


def strided_dims(dims: list[Dim]) -> StridedDims:
    sizes = [dim.size for dim in dims]
    strides, weights = zip(*(dim.strides[:2] for dim in dims))
    return StridedDims(prod(sizes), divisors(sizes), strides, weights)
