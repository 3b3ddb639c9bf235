"""The gradient of max_abs: count each peak's ties, then share its gradient among them."""

from dataclasses import replace

import torch

from tritonops._core.dtypes import ELEMENTS
from tritonops._core.layout import VECTOR_BYTES, Dim, Layout, dense, dims_of, merged
from tritonops._ops.casts import quotient, to_number, to_stored
from tritonops._ops.indexing import NARROW_LIMIT, ceil_div, dot, multiple, unravel
from tritonops._ops.reduce.kernel import offsets
from tritonops._ops.reduce.plan import is_large, plan_reduction, strided_dims
from tritonops._ops.reduce.tiles import as_bits, general_tile
from tritonops._runtime.call import Call, pointer, raw_pointer
from tritonops._runtime.kernels import tl, triton

PROGRAMS_PER_MULTIPROCESSOR = 8  # with more, each would do too little to pay for its divisions


@triton.jit
def max_abs_grad_kernel(
    out: tl.tensor,
    x: tl.tensor,
    grad: tl.tensor,
    peaks: tl.tensor,
    ties: tl.tensor,
    kept: tl.tuple,
    reduced: tl.tuple,
    grad_strides: tl.tuple,
    peak_strides: tl.tuple,
    share: tl.tensor,
    splits: tl.tensor,
    ELEMENT: tl.constexpr,
    TILE: tl.constexpr,
    X_TILE: tl.constexpr,
) -> None:
    """One program writes `share` positions for each of `TILE.kept.block` peaks.

    In `StridedDims`, `strides` address `out` and `weights` address `x`. Both are handled as bits:
    an element gets one of its peak's two gradients, with its own sign.
    """
    program = tl.program_id(0).to(share.dtype)
    output = program // splits * TILE.kept.block + tl.arange(0, TILE.kept.block)
    live = output < multiple(kept.size, TILE.kept.vector)
    at = unravel(output, kept.inner, TILE.kept.rank)
    out += offsets(output, at, kept.strides, TILE.kept)[:, None]
    x += offsets(output, at, kept.weights, X_TILE.kept)[:, None]

    peak = tl.load(peaks + dot(at, peak_strides), live)
    number = to_number(peak, ELEMENT)
    part = to_number(tl.load(grad + dot(at, grad_strides), live), ELEMENT)
    part = quotient(part, tl.load(ties + dot(at, peak_strides), live).to(part.dtype))
    # As torch's products: a NaN peak or gradient spreads to all, and the sign of 0 is 0.
    part = tl.where(number == number, part, number)
    bits: tl.constexpr = x.dtype.element_ty
    untied = to_stored(part * 0, ELEMENT).to(bits, bitcast=True)
    tied = tl.where(number == 0, untied, to_stored(part, ELEMENT).to(bits, bitcast=True))
    values = (peak.to(bits, bitcast=True)[:, None], tied[:, None], untied[:, None])

    whole = multiple(reduced.size, TILE.reduced.vector)
    start = multiple(program % splits * share, TILE.reduced.block)
    end = multiple(tl.minimum(start + share, whole), TILE.reduced.vector)
    while start < end:
        _write_tile(out, x, live, values, reduced, start, end, TILE, X_TILE)
        start += TILE.reduced.block
    if TILE.partial:
        if program % splits == splits - 1:  # the positions after the last whole vector
            _write_tile(out, x, live, values, reduced, whole, reduced.size, TILE, X_TILE)


@triton.jit
def _write_tile(
    out: tl.tensor,
    x: tl.tensor,
    live: tl.tensor,
    values: tl.tuple,
    reduced: tl.tuple,
    start: tl.tensor,
    end: tl.tensor,
    TILE: tl.constexpr,
    X_TILE: tl.constexpr,
) -> None:
    peak, tied, untied = values
    position = start + tl.arange(0, TILE.reduced.block)
    at = unravel(position, reduced.inner, TILE.reduced.rank)
    inside = live[:, None] & (position < end)[None, :]
    value = tl.load(x + offsets(position, at, reduced.weights, X_TILE.reduced)[None, :], inside)
    size = value & (2 ** (value.dtype.primitive_bitwidth - 1) - 1)
    result = tl.where(size == peak, tied, untied) ^ value ^ size
    tl.store(out + offsets(position, at, reduced.strides, TILE.reduced)[None, :], result, inside)


def plan_max_abs_gradient(
    call: Call, out: Layout, grad: Layout, x: Layout, peaks: Layout, dims: tuple[int, ...]
) -> None:
    """Write a contiguous gradient for `x`. `grad` and the dense `peaks` keep the reduced dims."""
    ties = call.allocate(dense(grad.shape, torch.int64, x.device))
    plan_reduction(call, "ties", ties, x, dims, peaks)

    walk = dims_of(out, x, grad.expand(x.shape), ties.expand(x.shape))
    kept, reduced = (
        merged(dim for d, dim in enumerate(walk) if (d in dims) == chosen) or [Dim(1, (0,) * 4)]
        for chosen in (False, True)
    )
    large = is_large(call, x)
    tile = x_tile = general_tile(out, kept, reduced, indexed=False, large=large, second=False)
    vector = tile.kept.vector * tile.reduced.vector
    (*outer, inner), across = (kept, reduced) if tile.kept.dense else (reduced, kept)
    aligned = x.alignment == VECTOR_BYTES and inner.strides[1] == 1
    aligned = aligned and all(dim.strides[1] % vector == 0 for dim in outer + across)
    if not aligned:
        down, along = (replace(axis, dense=False, factor=1) for axis in (tile.kept, tile.reduced))
        x_tile = replace(tile, kept=down, reduced=along)

    outputs, positions = strided_dims(kept), strided_dims(reduced)
    groups = ceil_div(outputs.size, tile.kept.block)
    wanted = ceil_div(call.hardware.multiprocessors * PROGRAMS_PER_MULTIPROCESSOR, groups)
    share = ceil_div(positions.size, wanted * tile.reduced.block) * tile.reduced.block
    splits = ceil_div(positions.size, share)
    call.launch(
        max_abs_grad_kernel,
        groups * splits,
        warps=tile.warps,
        wide=any(extent >= NARROW_LIMIT for extent in (x.numel, x.span, grad.span)),
        loads_first=True,
        out=pointer(out, as_bits(x.dtype), aligned=True),
        x=pointer(x, as_bits(x.dtype), aligned),
        grad=raw_pointer(grad),
        peaks=raw_pointer(peaks),
        ties=pointer(ties),
        kept=outputs,
        reduced=positions,
        grad_strides=tuple(dim.strides[2] for dim in kept),
        peak_strides=tuple(dim.strides[3] for dim in kept),
        share=share,
        splits=splits,
        ELEMENT=ELEMENTS[x.dtype],
        TILE=tile,
        X_TILE=x_tile,
    )
