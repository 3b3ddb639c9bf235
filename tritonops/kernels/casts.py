"""Casts that give torch's bits, between the `Element`s of the dtype table."""

import triton
import triton.language as tl

from tritonops.kernels.indexing import triton_type


@triton.jit
def to_number(stored: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    """A loaded value in a type that arithmetic understands. 16-bit floats become float32."""
    if ELEMENT.family == "bfloat":
        number = (stored.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    elif ELEMENT.stored == "fp16":
        number = stored.to(tl.float32)
    elif ELEMENT.family == "bool":
        number = (stored != 0).to(tl.uint8)
    else:
        number = stored
    return number


@triton.jit
def to_stored(number: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    """A number as `ELEMENT` stores it. As in torch, 16-bit floats round by way of float32."""
    if ELEMENT.family == "bfloat":
        single = number.to(tl.float32)
        bits = single.to(tl.uint32, bitcast=True)
        nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        stored = tl.where(single == single, nearest_even, 0x7FC0).to(tl.uint16)
    elif ELEMENT.stored == "fp16":
        stored = number.to(tl.float32).to(tl.float16)
    elif ELEMENT.family == "bool":
        stored = tl.where(number == 0, 0, 1).to(tl.uint8)  # Triton's `!=` is false for NaN
    else:
        stored = number.to(triton_type(ELEMENT.stored))
    return stored
