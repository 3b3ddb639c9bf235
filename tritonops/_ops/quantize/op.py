"""quantize, quantize_both and dequantize."""

from typing import Any

import torch
from torch import Tensor

from tritonops._core.layout import Layout, dense
from tritonops._ops.quantize import reference
from tritonops._ops.quantize.plan import Orientation, plan_orientations, transposed
from tritonops._ops.quantize.reference import LARGEST, Block, scale_layout
from tritonops._runtime.autograd import NO_GRADIENT
from tritonops._runtime.call import Call
from tritonops._runtime.library import Operator


def quantize(
    x: Tensor,
    dtype: torch.dtype,
    *,
    block: Block = None,
    scale: Tensor | None = None,
    power_of_two: bool = False,
) -> tuple[Tensor, Tensor]:
    """Cast to 8 bits with a scale for each block, so that `q * scale` is about `x`. No gradient.

    With M the largest value of `dtype` (127 for int8), a block's scale is `max(max_abs(block),
    1e-12) / M`. Then `q` is `x * (1 / scale)` in float32, clamped to ±M and rounded to nearest
    even. Both divisions are IEEE's, so all backends agree bit for bit. A block with a NaN or an
    infinity gets such a scale, and dequantises to no finite number.

    Args:
        x: A floating tensor with any strides, so `quantize(x.T, ...)` is the transposed cast.
        dtype: `float8_e4m3fn`, `float8_e5m2`, their `fnuz` forms, or `int8`.
        block: The `(rows, columns)` of the last two dims that share a scale; -1 means the whole
            dim. Blocks at the edges may be partial. None gives one scale for the whole tensor.
        scale: Your own scales, as in delayed scaling. A float32 copy is returned. Infinite values
            of `x` are then clamped, and NaN becomes 0 in int8.
        power_of_two: Round each computed scale up to a power of two, like torchao's `RCEIL`.

    Returns:
        A contiguous `q` of the shape of `x`, and float32 scales as `scaled_mm` takes them. Those of
        blocks such as `(1, 128)` are column-major, so safetensors needs `.contiguous()`.

    Examples:
        >>> tritonops.quantize(torch.tensor([[6.0, -254.0]]), torch.int8, block=(1, -1))
        (tensor([[   3, -127]], dtype=torch.int8), tensor([[2.]]))
    """
    return _quantize(x, dtype, block, scale, power_of_two)


def quantize_both(
    x: Tensor, dtype: torch.dtype, *, block: Block = None, power_of_two: bool = False
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`quantize(x)` and `quantize(x.mT)` sharing their reads, for a layer's backward pass.

    `x` has at least 2 dims. `dtype`, `block` and `power_of_two` are as in `quantize`, and hold for
    both results.

    Returns:
        `(q, scale, q_t, scale_t)`.

    Examples:
        >>> both = tritonops.quantize_both(torch.ones(2, 8), torch.float8_e4m3fn, block=(1, 4))
        >>> [tuple(each.shape) for each in both]
        [(2, 8), (2, 2), (8, 2), (8, 1)]
    """
    return _quantize_both(x, dtype, block, power_of_two)


def dequantize(
    q: Tensor, scale: Tensor, dtype: torch.dtype = torch.float32, *, block: Block = None
) -> Tensor:
    """Multiply each block of `q` by its scale in float32, and cast the result. No gradient.

    It also opens block-scaled checkpoints, whose scales are often named `weight_scale_inv`.

    Args:
        q: An fp8 or int8 tensor with any strides.
        scale: One entry for each block, in any floating dtype. View uint8 exponents as
            `float8_e8m0fnu`.
        dtype: The floating dtype of the result.
        block: As given to `quantize`.

    Returns:
        A contiguous tensor of the shape of `q`.

    Examples:
        >>> tritonops.dequantize(torch.tensor([2, -4], dtype=torch.int8), torch.tensor(0.5))
        tensor([ 1., -2.])
    """
    return _dequantize(q, scale, dtype, block)


def _scales(x: Layout, block: Block, given: Layout | None) -> Layout:
    if block is not None and (len(block) != 2 or any(b < 1 and b != -1 for b in block)):
        raise ValueError(f"block is {tuple(block)}; give (rows, columns), each positive or -1")
    if block is not None and len(x.shape) < 2:
        raise ValueError(f"block needs a tensor of at least 2 dims, not of shape {tuple(x.shape)}")
    scales = scale_layout(x, block)
    if given and not given.dtype.is_floating_point:
        hint = ", or view exponents as torch.float8_e8m0fnu" * (given.dtype == torch.uint8)
        raise TypeError(f"scale is {given.dtype}; give a floating tensor{hint}")
    if given and (given.numel != 1 if block is None else tuple(given.shape) != scales.shape):
        raise ValueError(
            f"scale has shape {tuple(given.shape)}, but with block={block and tuple(block)} the "
            f"shape {tuple(x.shape)} needs {scales.shape}; give the block that it was made for"
        )
    return scales


def _results(x: Layout, dtype: Any, block: Block, scale: Any, power_of_two: bool) -> Any:
    if not x.dtype.is_floating_point:
        raise TypeError(f"x is {x.dtype}; give a floating tensor")
    if dtype not in LARGEST:
        raise TypeError(f"dtype is {dtype}; choose one of {', '.join(map(str, LARGEST))}")
    if scale and power_of_two:
        raise ValueError("a scale that is given is used as it is; leave out power_of_two")
    return dense(x.shape, dtype, x.device), _scales(x, block, scale)


def _both_results(x: Layout, dtype: Any, block: Block, power_of_two: bool) -> Any:
    if len(x.shape) < 2:
        raise ValueError(f"x has shape {tuple(x.shape)}; quantize_both needs at least 2 dims")
    return tuple(y for way in (x, transposed(x)) for y in _results(way, dtype, block, None, False))


def _plan(
    call: Call, outs: Any, x: Layout, dtype: Any, block: Block, scale: Any, rounds_up: bool
) -> None:
    ways = [Orientation(outs[0], outs[1], scale, block)]
    if len(outs) > 2:
        ways.append(Orientation(outs[2], outs[3], None, block).transposed())
    if x.numel:
        plan_orientations(call, x, ways, rounds_up)
    else:  # a block that spans an empty dim still has a scale
        for out in outs[1::2]:
            call.torch(_fill_empty, out, dtype, scale, rounds_up)


def _fill_empty(out: Tensor, dtype: Any, scale: Tensor | None, rounds_up: bool) -> None:
    least = reference.scale_of(out.new_zeros(()), dtype, rounds_up)
    out.copy_(least if scale is None else scale.view(out.shape))


def _dequantized(q: Layout, scale: Layout, dtype: Any, block: Block) -> Layout:
    if q.dtype not in LARGEST:
        raise TypeError(f"q is {q.dtype}; give one of {', '.join(map(str, LARGEST))}")
    if dtype is not None and not dtype.is_floating_point:
        raise TypeError(f"dtype is {dtype}; give a floating dtype")
    _scales(q, block, scale)
    return dense(q.shape, dtype or torch.float32, q.device)


def _plan_back(call: Call, out: Layout, q: Layout, scale: Layout, _: Any, block: Block) -> None:
    if q.numel:
        plan_orientations(call, q, [Orientation(out, None, scale, block)])


def _inlined(x: Tensor, dtype: Any, block: Block, *rest: Any) -> Any:
    """Inductor reads `x` more than once for a transposed cast, or for blocks of several rows."""
    straight = (block is None or block[0] == 1) and x.stride()[-1:] in ((), (1,))
    return reference.quantized(x, dtype, block, *rest) if straight else NotImplemented


_quantize = Operator(
    "quantize(Tensor x, ScalarType dtype, int[]? block=None, Tensor? scale=None, "
    "bool power_of_two=False) -> (Tensor, Tensor)",
    result=_results,
    reference=reference.quantized,
    plan=_plan,
    gradient=NO_GRADIENT,
    inline=_inlined,
).call
_quantize_both = Operator(
    "quantize_both(Tensor x, ScalarType dtype, int[]? block=None, bool power_of_two=False) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    result=_both_results,
    reference=reference.quantized_both,
    plan=lambda call, outs, x, dtype, block, up: _plan(call, outs, x, dtype, block, None, up),
    gradient=NO_GRADIENT,
).call
_dequantize = Operator(
    "dequantize(Tensor q, Tensor scale, ScalarType? dtype=None, int[]? block=None) -> Tensor",
    result=_dequantized,
    reference=reference.dequantized,
    plan=_plan_back,
    gradient=NO_GRADIENT,
    inline=reference.dequantized,
).call
