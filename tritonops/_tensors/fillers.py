"""`fill_`: Caffe's weight fillers."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import init

from tritonops._core.checks import whole_number
from tritonops._core.dtypes import ELEMENTS
from tritonops._ops.copy.strided import strided_copy_
from tritonops._tensors.checks import check_target
from tritonops._tensors.copying import copy_from


def fill_(t: Tensor, filler: str | Callable[..., Any], **options: Any) -> Tensor:
    """Fill a tensor in place, outside autograd, with one of Caffe's fillers or a callable.

    | filler | options | values |
    |---|---|---|
    | `"constant"` | `value=0` | that value; the only filler for integers and bool |
    | `"uniform"` | `min=0`, `max=1` | uniform between them |
    | `"gaussian"` | `mean=0`, `std=1`, `sparse=-1` | normal |
    | `"xavier"` | `variance_norm="fan_in"` | uniform within `sqrt(3 / n)` of zero |
    | `"msra"` | `variance_norm="fan_in"` | normal with deviation `sqrt(2 / n)` |
    | `"positive_unitball"` | | positive, and each `t[i]` sums to 1 |
    | `"bilinear"` | | the upsampling kernel in each plane of `(out, in, size, size)` |

    With `sparse >= 0`, each value is kept with probability `sparse / len(t)`, and is otherwise
    zero. `n` is `t.numel() / t.shape[0]` for `"fan_in"`, `t.numel() / t.shape[1]` for `"fan_out"`,
    and their mean for `"average"`; a missing dim counts as 1. Draws use torch's default generator.

    Args:
        t: The tensor or parameter to overwrite.
        filler: A name, or a callable `filler(t, **options)` that writes in place or returns values.
        **options: The filler's options.

    Returns:
        `t`.

    Examples:
        >>> tritonops.fill_(torch.empty(2), "constant", value=3)
        tensor([3., 3.])
    """
    check_target("t", t)
    if callable(filler):
        with torch.no_grad():
            values = filler(t, **options)
        in_place = isinstance(values, Tensor) and values.untyped_storage() is t.untyped_storage()
        return t if values is None or in_place else copy_from(t, values)
    if not isinstance(filler, str) or filler not in _FILLERS:
        raise ValueError(f"filler is {filler!r}; give a callable or one of {', '.join(_FILLERS)}")
    fill = _FILLERS[filler]
    known = list(inspect.signature(fill).parameters)[1:]
    if unknown := sorted(options.keys() - known):
        raise TypeError(f"{filler} has no option {unknown[0]}; it has {', '.join(known) or 'none'}")
    if fill is not _constant and not (t.is_floating_point() or t.is_complex()):
        raise TypeError(f"t is {t.dtype}; {filler} needs a floating or complex dtype")
    if ELEMENTS[t.dtype].family == "fp8" or t.dtype == torch.complex32:  # torch cannot draw these
        wide = torch.complex64 if t.is_complex() else torch.float32
        return copy_from(t, fill_(torch.empty_like(t, dtype=wide), filler, **options))
    fill(t.detach(), **options)
    return t


def _constant(t: Tensor, value: Any = 0) -> None:
    init.constant_(t, value)


def _uniform(t: Tensor, min: float = 0.0, max: float = 1.0) -> None:
    if not -math.inf < min <= max < math.inf:
        raise ValueError(f"min is {min} and max is {max}; give finite bounds, in order")
    init.uniform_(t, min, max)


def _gaussian(t: Tensor, mean: float = 0.0, std: float = 1.0, sparse: int = -1) -> None:
    if not (math.isfinite(mean) and 0 <= std < math.inf):
        raise ValueError(f"mean is {mean} and std is {std}; give finite numbers, and std >= 0")
    rows = len(t) if t.dim() else 1
    sparse = whole_number("sparse", sparse, -1, rows)
    init.normal_(t, mean, std)
    if sparse >= 0 and rows:
        t.masked_fill_(torch.rand(t.shape, device=t.device) >= sparse / rows, 0)


def _fan(t: Tensor, variance_norm: str) -> float:
    """Caffe's count, which unlike torch's is defined for any rank."""
    rows, columns = (*t.shape, 1, 1)[:2]
    fan_in, fan_out = (t.numel() / rows, t.numel() / columns) if t.numel() else (1, 1)
    fans = {"fan_in": fan_in, "fan_out": fan_out, "average": (fan_in + fan_out) / 2}
    if (name := str(variance_norm).lower()) not in fans:
        raise ValueError(f"variance_norm is {variance_norm!r}; give one of {', '.join(fans)}")
    return fans[name]


def _xavier(t: Tensor, variance_norm: str = "fan_in") -> None:
    bound = math.sqrt(3 / _fan(t, variance_norm))
    init.uniform_(t, -bound, bound)


def _msra(t: Tensor, variance_norm: str = "fan_in") -> None:
    init.normal_(t, 0.0, math.sqrt(2 / _fan(t, variance_norm)))


def _positive_unitball(t: Tensor) -> None:
    wide = torch.promote_types(t.dtype.to_real(), torch.float32)
    draws = init.uniform_(t.new_empty(len(t) if t.dim() else 1, math.prod(t.shape[1:]), dtype=wide))
    draws.clamp_(min=torch.finfo(wide).tiny)  # a row of one element may have drawn zero
    strided_copy_(t, draws.div_(draws.sum(1, keepdim=True)).view(t.shape))


def _bilinear(t: Tensor) -> None:
    if t.dim() != 4 or t.shape[2] != t.shape[3]:
        raise ValueError(f"t has shape {tuple(t.shape)}; bilinear needs (out, in, size, size)")
    size, wide = t.shape[3], torch.promote_types(t.dtype.to_real(), torch.float32)
    offsets = torch.arange(size, dtype=wide, device=t.device) - (size - 1) / 2
    ramp = 1 - offsets.abs() / math.ceil(size / 2)
    strided_copy_(t, ramp.outer(ramp))


_FILLERS: dict[str, Callable[..., None]] = {
    "constant": _constant,
    "uniform": _uniform,
    "gaussian": _gaussian,
    "xavier": _xavier,
    "msra": _msra,
    "positive_unitball": _positive_unitball,
    "bilinear": _bilinear,
}
