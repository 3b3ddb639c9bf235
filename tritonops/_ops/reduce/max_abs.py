"""max_abs and its gradient."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from tritonops._core.dtypes import BITS, ELEMENTS
from tritonops._core.layout import Layout, dense, is_contiguous
from tritonops._ops.copy.strided import plan_clone, plan_copy
from tritonops._ops.reduce import common, on_cpu
from tritonops._ops.reduce.common import Dims, dim_list, reduced_dims
from tritonops._ops.reduce.gradient_kernel import plan_max_abs_gradient
from tritonops._runtime.autograd import LINEAR, Gradient
from tritonops._runtime.call import Call
from tritonops._runtime.library import Operator, batch_first


def max_abs(
    x: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    axis: Dims = None,
    keepdims: bool | None = None,
) -> Tensor:
    """`x.abs().amax(dim, keepdim)` in one pass. Differentiable: ties share the gradient.

    `x`, `dim`, `keepdim`, `axis` and `keepdims` are as in `argmax`.

    Returns:
        The largest magnitudes, in the dtype of a floating `x`. Integers and bool give int64, so
        int8 -128 gives 128. A magnitude that int64 cannot hold becomes its maximum.

    Examples:
        >>> tritonops.max_abs(torch.tensor([1.0, -3.0, 2.0]))
        tensor(3.)
    """
    if axis is not None or keepdims is not None:
        dim, keepdim = common.aliases(dim, keepdim, axis, keepdims)
    return _max_abs(x, dim_list(dim), keepdim)


def peaks_in_torch(x: Tensor, dim: Any, keepdim: bool) -> Tensor:
    values, dims = common.comparable(x), reduced_dims(dim, x.dim())
    low, high = values.amin(dims, keepdim), values.amax(dims, keepdim)
    if x.is_floating_point():
        return torch.maximum(-low, high).abs().to(x.dtype)  # `abs` for the sign of zero
    if x.dtype == torch.uint64:  # `comparable` has moved it down by 2**63
        return high.clamp(max=-1) ^ -(2**63)
    return torch.maximum(-low.long().clamp(min=1 - 2**63), high.long())


def _with_dims(tensor: Tensor, shape: Any, dims: tuple[int, ...]) -> Tensor:
    return tensor.reshape([1 if d in dims else n for d, n in enumerate(shape)])


def _backward(grad: Tensor, x: Tensor, dim: Any, keepdim: bool, peaks: Tensor) -> Tensor:
    dims = reduced_dims(dim, x.dim())
    grad, peaks = (_with_dims(tensor, x.shape, dims) for tensor in (grad, peaks.detach()))
    return _spread(grad, x.detach(), peaks, list(dims))


def _collect(tangent: Tensor, x: Tensor, peaks: Tensor, dims: Any) -> Tensor:
    """The transpose of `_spread`."""
    weighted = tangent * _spread(torch.ones_like(peaks), x, peaks, dims)
    return weighted.sum(dims, keepdim=True) if dims else weighted


def _forward(tangent: Tensor, x: Tensor, dim: Any, keepdim: bool, peaks: Tensor) -> Tensor:
    dims = reduced_dims(dim, x.dim())
    kept = _with_dims(peaks.detach(), x.shape, dims)
    return _collect(tangent, x.detach(), kept, dims).reshape(peaks.shape)


def _inline(x: Tensor, dim: Any, keepdim: bool) -> Tensor:
    if not x.is_floating_point():
        return peaks_in_torch(x, dim, keepdim)
    return common.comparable(x).abs().amax(reduced_dims(dim, x.dim()), keepdim).to(x.dtype)


_max_abs = Operator(
    "max_abs(Tensor x, int[1]? dim=None, bool keepdim=False) -> Tensor",
    result=partial(common.result, "max_abs"),
    reference=peaks_in_torch,
    plan=partial(common.plan, "max_abs"),
    on_cpu=on_cpu.plan_max_abs,
    gradient=Gradient(_backward, _forward, keeps_values=True),
    vmap=partial(common.vmap, "max_abs"),
    inline=_inline,
).call


def _spread_result(grad: Layout, x: Layout, peaks: Layout, dims: Any) -> Layout:
    expected = common.result("max_abs", x, dims, True)
    for name, given in (("grad", grad), ("peaks", peaks)):
        if (tuple(given.shape), given.dtype) != (expected.shape, x.dtype):
            raise RuntimeError(f"{name} must be {expected.shape} and {x.dtype}")
    return dense(x.shape, x.dtype, x.device)


def spread_in_torch(grad: Tensor, x: Tensor, peaks: Tensor, dims: Any) -> Tensor:
    dtype = x.dtype
    if ELEMENTS[dtype].family == "fp8":
        x, peaks = x.float(), peaks.float()
    # By their bits, since Inductor may hold one side in more precision than its dtype has.
    bits = BITS[x.itemsize]
    tied = ((x.view(bits) & torch.iinfo(bits).max) == peaks.view(bits)) & (peaks == peaks)
    share = (grad if dtype == torch.float64 else grad.float()) / tied.sum(dims, keepdim=True)
    return (share.to(x.dtype) * tied).mul_(x.sign()).to(dtype)


def _spread_plan(
    call: Call, out: Layout, grad: Layout, x: Layout, peaks: Layout, dims: Any
) -> None:
    if ELEMENTS[x.dtype].family == "fp8":
        wide = call.allocate(out._replace(dtype=torch.float32))
        grad, x, peaks = (plan_clone(call, each, torch.float32) for each in (grad, x, peaks))
        _spread_plan(call, wide, grad, x, peaks, dims)
        plan_copy(call, out, wide)
    elif out.numel:
        peaks = peaks if is_contiguous(peaks) else plan_clone(call, peaks)  # under vmap
        plan_max_abs_gradient(call, out, grad, x, peaks, tuple(dims))


def _spread_vmap(
    size: int, batch_dims: Any, grad: Tensor, x: Tensor, peaks: Tensor, dims: Any
) -> Tensor:
    tensors = [batch_first(tensor, d, size) for tensor, d in zip((grad, x, peaks), batch_dims)]
    if not dims:  # 0-d samples
        return _spread(*(tensor.unsqueeze(1) for tensor in tensors), [1]).squeeze(1)
    return _spread(*tensors, [d + 1 for d in dims])


_spread = Operator(
    "_max_abs_backward(Tensor grad, Tensor x, Tensor peaks, int[] dims) -> Tensor",
    result=_spread_result,
    reference=spread_in_torch,
    plan=_spread_plan,
    gradient=Gradient(
        lambda second, _, x, peaks, dims: _collect(second, x, peaks, dims),
        LINEAR,
        constants=("x", "peaks"),
    ),
    vmap=_spread_vmap,
    inline=spread_in_torch,
).call
