"""topk: its checks, its torch references and its registration."""

from typing import Any

import torch
from torch import Tensor

from tritonops._core.checks import wrap_dim
from tritonops._core.layout import Layout, dense
from tritonops._ops.topk.plan import MOST_K, plan_topk
from tritonops._runtime.autograd import Gradient
from tritonops._runtime.call import Call
from tritonops._runtime.library import Operator, batch_first, exporting_to_onnx

DTYPES = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
DTYPES |= {torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}


def topk(
    x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> torch.return_types.topk:
    """Like `torch.topk`, but stable: of equal values the lowest index comes first. Differentiable.

    Args:
        x: Floats of 16 bits or more, signed integers or uint8. NaN counts as the largest value.
        k: The number of values to take. Above 1,024, torch's stable sort does the work.
        dim: The dim to take them along.
        largest: Whether to take the largest values, or the smallest.
        sorted: Ignored, since the result is always sorted.

    Returns:
        `(values, indices)`, best first, with size `k` in `dim`.

    Examples:
        >>> tritonops.topk(torch.tensor([3.0, 9.0, 3.0, 9.0]), 3).indices
        tensor([1, 3, 0])
    """
    results = _topk(x, k, dim, largest)
    return torch.return_types.topk((results[0], results[1]))  # torch.fx cannot unpack it


def _results(x: Layout, k: int, dim: int, largest: bool) -> tuple[Layout, ...]:
    if x.dtype not in DTYPES:
        raise TypeError(f"x is {x.dtype}; give floats of 16 bits or more, signed integers or uint8")
    dim, shape = wrap_dim(dim, len(x.shape)), list(x.shape)
    if (size := shape[dim] if shape else 1) < k or k < 0:
        raise RuntimeError(f"selected index k out of range: k is {k}, and dim {dim} has {size}")
    shape = [k if d == dim else size for d, size in enumerate(shape)]
    return tuple(dense(shape, dtype, x.device) for dtype in (x.dtype, torch.int64))


def _reference(x: Tensor, k: int, dim: int, largest: bool) -> tuple[Tensor, Tensor]:
    if exporting_to_onnx():  # it has no stable sort, but its TopK is stable
        return x.topk(k, dim, largest)
    indices = x.argsort(dim=dim, descending=largest, stable=True)
    indices = indices.narrow(dim, 0, k).clone() if x.dim() else indices
    return x.gather(dim, indices), indices


def _quickly(x: Tensor, k: int, dim: int, largest: bool) -> tuple[Tensor, Tensor]:
    """Torch's topk of a few more than k, in a stable order, unless a tie reaches past those."""
    values, indices = x.topk(2 * k + 8, dim, largest)
    last, edge = values.select(dim, -1), values.select(dim, k - 1)
    if not (edge > last if largest else edge < last).all():
        return _reference(x, k, dim, largest)
    indices = indices.sort(dim).values
    values, order = _reference(x.gather(dim, indices), k, dim, largest)
    return values, indices.gather(dim, order)


def _on_cpu(call: Call, outs: Any, x: Layout, k: int, dim: int, largest: bool) -> Any:
    if not (k and x.shape and x.shape[dim] > 4 * k + 16):
        return None
    return call.torch(_quickly, x, k, dim, largest)


def _plan(call: Call, outs: Any, x: Layout, k: int, dim: int, largest: bool) -> None:
    if k <= MOST_K:
        plan_topk(call, outs, x, k, wrap_dim(dim, len(x.shape)), largest)
    else:
        call.torch(_sort_into, list(outs), x, k, dim, largest)


def _sort_into(outs: list[Tensor], *args: Any) -> None:
    for out, result in zip(outs, _reference(*args)):
        out.copy_(result)


def _backward(grad: Tensor, x: Layout, k: int, dim: int, largest: bool, indices: Tensor) -> Tensor:
    return grad.new_zeros(x.shape).scatter(dim, indices, grad)


def _forward(tangent: Tensor, x: Any, k: int, dim: int, largest: bool, indices: Tensor) -> Tensor:
    return tangent.gather(dim, indices)


def _vmap(size: int, dims: Any, x: Tensor, k: int, dim: int, largest: bool) -> Any:
    x = batch_first(x, dims[0], size)
    if x.dim() == 1:
        return x.clone(), torch.zeros_like(x, dtype=torch.int64)
    return _topk(x, k, wrap_dim(dim, x.dim() - 1) + 1, largest)


_topk = Operator(
    "topk(Tensor x, SymInt k, int dim=-1, bool largest=True) -> (Tensor, Tensor)",
    result=_results,
    reference=_reference,
    plan=_plan,
    on_cpu=_on_cpu,
    gradient=Gradient(_backward, _forward, extras=True),
    vmap=_vmap,
).call
