"""strided_copy and strided_copy_."""

from typing import Any

import torch
from torch import Tensor

from tritonops._core.checks import check_broadcast
from tritonops._core.dtypes import element, kernels_can_cast
from tritonops._core.layout import Layout, dense
from tritonops._ops.copy.plan import plan_moves
from tritonops._ops.copy.stochastic import check_rounding, key_and_seed, plan_rounding, rounded
from tritonops._ops.copy.tiles import Move
from tritonops._runtime.autograd import LINEAR, Gradient
from tritonops._runtime.call import Call, TorchStep
from tritonops._runtime.internals.inductor import reads_target
from tritonops._runtime.library import Operator, batch_first
from tritonops._runtime.upload import upload

_CONTIGUOUS = torch.contiguous_format


def strided_copy(
    src: Tensor,
    *,
    dtype: torch.dtype | None = None,
    memory_format: torch.memory_format = torch.contiguous_format,
    stochastic: int | Tensor | None = None,
) -> Tensor:
    """A new dense copy of a tensor, cast in the same pass. Differentiable.

    Args:
        src: A tensor with any strides.
        dtype: The dtype of the copy. By default that of `src`.
        memory_format: The memory format of the copy, as in `Tensor.clone`.
        stochastic: A key for unbiased stochastic rounding of float32 to bfloat16; other dtypes are
            refused. It is an int or a 0-d int64 tensor on the device, and only a tensor can be
            captured in a CUDA graph. The random bits depend only on the key and each element's
            logical index, so use a new key at every step. NaN and infinity are kept. Under `vmap`
            all samples get the same bits.

    Returns:
        A tensor of the shape of `src`.

    Examples:
        >>> tritonops.strided_copy(torch.ones(2, 3).T, dtype=torch.float16).stride()
        (2, 1)
    """
    if stochastic is not None:
        return _round(src, dtype, memory_format, *key_and_seed(stochastic, src), None)
    return _copy(src, dtype, None if memory_format is _CONTIGUOUS else memory_format)


def strided_copy_(dst: Tensor, src: Tensor, *, stochastic: int | Tensor | None = None) -> Tensor:
    """Like `dst.copy_(src)`, but safe if the two overlap: `src` is then read first.

    Args:
        dst: The tensor to write. No two of its elements may share memory.
        src: The values, which are broadcast and cast. They may be on another device.
        stochastic: As in `strided_copy`.

    Returns:
        `dst`.

    Examples:
        >>> x = torch.arange(4)
        >>> tritonops.strided_copy_(x[1:], x[:-1])
        tensor([0, 1, 2])
    """
    if stochastic is None:
        _copy_into(dst, src)
    else:
        _round_into(dst, src, *key_and_seed(stochastic, src), None)
    return dst


def plan_copy(call: Call, dst: Layout, src: Layout) -> None:
    """Copy between two whole tensors that do not overlap. Complex casts are torch's."""
    if kernels_can_cast(src.dtype, dst.dtype):
        plan_moves(call, [Move(dst, src.expand(dst.shape))])
    else:
        call.torch(Tensor.copy_, dst, src)


def plan_clone(call: Call, src: Layout, dtype: torch.dtype | None = None) -> Layout:
    """A contiguous copy of a whole tensor."""
    clone = call.allocate(dense(src.shape, dtype or src.dtype, src.device))
    plan_copy(call, clone, src)
    return clone


def castable(call: Call, src: Layout, dtype: torch.dtype) -> Layout:
    """A whole tensor, or torch's cast of it if the kernels cannot cast it to `dtype`."""
    return src if kernels_can_cast(src.dtype, dtype) else plan_clone(call, src, dtype)


def cast_gradient(grad: Tensor, dtype: torch.dtype) -> Tensor:
    """The gradient for an input of `dtype`, from that of its cast."""
    if grad.dtype == dtype:
        return grad
    grad = grad.real if grad.is_complex() and not dtype.is_complex else grad
    return grad if grad.dtype == dtype else strided_copy(grad, dtype=dtype)


def _result(src: Layout, dtype: torch.dtype | None, memory_format: Any) -> Layout:
    dtype = dtype or src.dtype
    element(dtype)
    if memory_format != torch.preserve_format:
        return dense(src.shape, dtype, src.device, memory_format or _CONTIGUOUS)
    shape, strides = (
        [n if isinstance(n, torch.SymInt) else int(n) for n in sizes] for sizes in src[:2]
    )
    like = torch.empty_like(torch.empty_strided(shape, strides, device="meta"))
    return Layout(src.shape, like.stride(), dtype, src.device)


def _reference(src: Tensor, dtype: torch.dtype | None, memory_format: Any) -> Tensor:
    return src.to(dtype or src.dtype, copy=True, memory_format=memory_format or _CONTIGUOUS)


def _vmap(size: int, dims: Any, src: Tensor, dtype: Any, memory_format: Any) -> Tensor:
    if memory_format not in (None, torch.contiguous_format, torch.preserve_format):
        raise RuntimeError(f"memory_format is {memory_format}, which vmap cannot give a batch")
    return _copy(batch_first(src, dims[0], size), dtype, memory_format)


_copy = Operator(
    "strided_copy(Tensor src, ScalarType? dtype=None, MemoryFormat? memory_format=None) -> Tensor",
    result=_result,
    reference=_reference,
    plan=lambda call, out, src, *_: plan_copy(call, out, src),
    on_cpu=lambda call, out, src, *_: call.torch(Tensor.copy_, out, src),
    gradient=Gradient(lambda grad, src, *_: cast_gradient(grad, src.dtype), LINEAR),
    vmap=_vmap,
    inline=_reference,
).call


def _check_into(dst: Layout, src: Layout) -> None:
    check_broadcast("src", src.shape, "the shape of dst", dst.shape)
    if src.device.type == "meta" and dst.device.type != "meta":
        raise NotImplementedError("Cannot copy out of meta tensor; src has no data")


def _reference_into(dst: Tensor, src: Tensor) -> None:
    dst.copy_(src.clone() if src.device == dst.device else upload(src, dst.device, "src"))


def _plan_into(call: Call, _: None, dst: Layout, src: Layout) -> None:
    if dst.device != src.device:
        call.torch(_reference_into, dst, src)
    else:
        plan_copy(call, dst, plan_clone(call, src) if call.overlaps([src], [dst]) else src)


def _into_on_cpu(call: Call, _: None, dst: Layout, src: Layout) -> TorchStep | None:
    return None if call.overlaps([src], [dst]) else call.torch(Tensor.copy_, dst, src)


_copy_into = Operator(
    "strided_copy_(Tensor(a!) dst, Tensor src) -> ()",
    result=_check_into,
    reference=_reference_into,
    plan=_plan_into,
    on_cpu=_into_on_cpu,
    inline=lambda dst, src: NotImplemented if reads_target(dst, [src], True) else dst.copy_(src),
    across_devices=True,
).call


def _rounded_result(src: Layout, dtype: Any, memory_format: Any, key: Any, *_: Any) -> Layout:
    check_rounding(src, dtype or src.dtype, key)
    return _result(src, dtype, memory_format)


def _plan_round(call: Call, _: None, dst: Layout, src: Layout, *rounding: Any) -> None:
    plan_rounding(
        call, dst, plan_clone(call, src) if call.overlaps([src], [dst]) else src, *rounding
    )


def _check_round(dst: Layout, src: Layout, key: Any, *_: Any) -> None:
    _check_into(dst, src)
    check_rounding(src, dst.dtype, key)


_ROUNDING = "Tensor? stochastic, SymInt seed, SymInt[]? place"
_round = Operator(
    f"_round(Tensor src, ScalarType? dtype, MemoryFormat memory_format, {_ROUNDING}) -> Tensor",
    result=_rounded_result,
    reference=lambda src, _, __, *rounding: rounded(src, *rounding),
    plan=lambda call, out, src, _, __, *rounding: plan_rounding(call, out, src, *rounding),
    gradient=Gradient(
        lambda grad, src, *_: cast_gradient(grad, src.dtype),
        lambda tangent, src, dtype, memory_format, *_: _copy(tangent, dtype, memory_format),
        constants=("stochastic",),
    ),
    per_call=["seed"],
).call
_round_into = Operator(
    f"_round_(Tensor(a!) dst, Tensor src, {_ROUNDING}) -> ()",
    result=_check_round,
    reference=lambda dst, src, *rounding: dst.copy_(rounded(src.expand(dst.shape), *rounding)),
    plan=_plan_round,
    per_call=["seed"],
    writes_for_users=True,
).call
