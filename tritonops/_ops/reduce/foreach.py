"""max_abs of many tensors at once."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from tritonops._core.dtypes import ELEMENTS
from tritonops._core.layout import Layout, dense
from tritonops._ops.reduce.foreach_plan import plan_foreach_max_abs
from tritonops._ops.reduce.max_abs import peaks_in_torch
from tritonops._runtime.autograd import NO_GRADIENT
from tritonops._runtime.library import Operator, batch_first


def foreach_max_abs(tensors: Sequence[Tensor]) -> Tensor:
    """The `max_abs` of each tensor, in at most two launches for 256 tensors. No gradient.

    On ROCm, tensors that are strided or have over 2^31 elements may take more launches.

    Args:
        tensors: A list of real tensors on one device, of any shapes, strides and dtypes. fp8 cannot
            be mixed with another dtype.

    Returns:
        A 1-D tensor in the promoted dtype of the results, which is int64 for integers. An empty
        tensor gives 0, and one that holds a NaN gives NaN.

    Examples:
        >>> tritonops.foreach_max_abs([torch.tensor([1.0, -3.0]), torch.ones(2, 2), torch.ones(0)])
        tensor([3., 1., 0.])
    """
    return _foreach_max_abs(tensors)


def _promoted(tensors: Sequence[Any]) -> torch.dtype:
    each = (x.dtype if x.dtype.is_floating_point else torch.int64 for x in tensors)
    dtypes = list(dict.fromkeys(each))
    if len(dtypes) > 1 and any(ELEMENTS[dtype].family == "fp8" for dtype in dtypes):
        raise RuntimeError(
            f"tensors give {dtypes}, and fp8 is not promoted; make a call for each dtype"
        )
    return reduce(torch.promote_types, dtypes)


def _result(tensors: Sequence[Layout]) -> Layout:
    if not tensors:
        raise ValueError("tensors is empty; give at least one tensor")
    for i, x in enumerate(tensors):
        if x.dtype.is_complex:
            raise RuntimeError(f"tensors[{i}] is {x.dtype}; max_abs does not support complex input")
    return dense([len(tensors)], _promoted(tensors), tensors[0].device)


def _reference(tensors: Sequence[Tensor]) -> Tensor:
    dtype = _promoted(tensors)
    peaks = (peaks_in_torch(x, None, False) if x.numel() else x.new_zeros(()) for x in tensors)
    return torch.stack([peak.to(dtype) for peak in peaks])


def _vmap(size: int, batch_dims: Any, tensors: Sequence[Tensor]) -> Tensor:
    batched = [batch_first(x, dim, size) for x, dim in zip(tensors, batch_dims[0])]
    samples = [x[i] for i in range(size) for x in batched]
    return _foreach_max_abs(samples).view(size, len(tensors))


_foreach_max_abs = Operator(
    "foreach_max_abs(Tensor[] tensors) -> Tensor",
    result=_result,
    reference=_reference,
    plan=plan_foreach_max_abs,
    gradient=NO_GRADIENT,
    vmap=_vmap,
).call
