"""Kernels that the audit must refuse. One program takes one row of 256 floats."""

import triton
import triton.language as tl


@triton.jit
def naive_transpose(out, x, rows):
    row, column = tl.program_id(0), tl.arange(0, 256)
    tl.store(out + column * rows + row, tl.load(x + row * 256 + column))


@triton.jit
def racy_copy(out, x, rows):
    """Also reads the row before, which another program writes."""
    place = tl.program_id(0) * 256 + tl.arange(0, 256)
    before = tl.load(out + place - 256, place >= 256, other=0)
    tl.store(out + place, tl.load(x + place) + before * 0)
