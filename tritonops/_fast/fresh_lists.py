"""Fast paths for a concat or a split whose sizes are new, as with boxes or graphs on every step.

Describing and planning a call costs microseconds for each tensor. These take only the usual case,
look at all tensors in a few loops that run in C, and return `MISS` for anything else. That includes
every bad argument, so the errors stay those of the operators.
"""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import compress
from math import gcd, prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritonops._core.checks import has_storage
from tritonops._core.dtypes import ELEMENTS
from tritonops._core.layout import dense
from tritonops._core.memory import lowest_address
from tritonops._fast import borrowed, driver
from tritonops._ops.copy.pieces import NARROW_BYTES, add_launch, launch_groups, suits, tiles_for
from tritonops._runtime import launch
from tritonops._runtime.accelerator import why_off
from tritonops._runtime.backend import uses_kernels
from tritonops._runtime.call import Call, address
from tritonops._runtime.executor import MISS
from tritonops._runtime.schema import PLAIN_TENSORS

SHORT_LIST = 4  # longer ones vary in too many ways to prepare each at first sight
_MOST_KINDS, _MOST_RECENT = 256, 512
recent_sizes: set[int] = set()  # their hashes


class _Kind(NamedTuple):
    """Tensors that are contiguous, and differ only in the size of one dim."""

    holds: Callable[[Sequence[Tensor]], bool]  # of a list
    before: tuple[int, ...]  # the sizes of the dims before that one
    after: tuple[int, ...]
    rows: int  # their products
    unit: int
    strides: tuple[int, ...]  # from that dim on

    def empty(self, length: int, like: Tensor, device: torch.device) -> Tensor:
        shape = (*self.before, length, *self.after)
        if self.before or (like.is_cuda and device.index != borrowed.current_gpu()):
            return like.new_empty(shape)
        return borrowed.EMPTY_STRIDED[device.type](shape, self.strides, like.dtype)


_kinds: dict[tuple[Any, ...], _Kind] = {}


def _kind_of(tensors: Sequence[Tensor], dim: Any) -> _Kind | None:
    """Their kind, if they have one and the kernel for dense pieces can take it."""
    first = tensors[0]
    if type(dim) is not int or first.is_nested or not -first.dim() <= dim < first.dim():
        return None
    dim, shape = dim % first.dim(), tuple(first.shape)
    before, after = shape[:dim], shape[dim + 1 :]
    kind = _kinds.get(key := (before, after, first.dtype))
    if kind is None or not kind.holds(tensors):
        rows, unit = prod(before), prod(after)
        usual = rows * unit and first.dtype in ELEMENTS and borrowed.dispatches_plainly([first])
        if not usual or why_off(first.device):
            return None
        if len(_kinds) >= _MOST_KINDS:
            _kinds.clear()
        strides = dense((2, *after), first.dtype, first.device).strides
        holds = borrowed.list_guard(first, [*before, None, *after], [*[None] * dim, *strides])
        kind = _kinds[key] = _Kind(holds, before, after, rows, unit, strides)
        if not kind.holds(tensors):
            return None
    return None if dim and not all(map(Tensor.is_contiguous, tensors)) else kind


def _has_come_before(*sizes: Any) -> bool:
    """Whether these sizes have come lately, so that they are worth a plan."""
    if (key := hash(sizes)) in recent_sizes:
        return True
    if len(recent_sizes) >= _MOST_RECENT:
        recent_sizes.clear()
    recent_sizes.add(key)
    return False


def _have_memory(tensors: Sequence[Tensor], addresses: list[int]) -> bool:
    """Whether no storage was freed, or in a short list shrunk."""
    if len(tensors) > SHORT_LIST:  # only an empty tensor may have so low an address
        lowest = lowest_address(tensors[0].device)
        return not any(map(Tensor.numel, compress(tensors, map(lowest.__gt__, addresses))))
    return all(map(has_storage, tensors))


@cache
def _launcher(
    device: torch.device, _: launch.Hardware, length: int, wide: bool, itemsize: int, splits: bool
) -> Any:
    call: Any = Call([])
    lists = (address(None),) * length, (0,) * (length + 1)
    add_launch(call, 1, wide, address(None), *lists, 0, 0, tiles_for(itemsize, splits))
    variant = call.steps[0].variant
    return variant, driver.launcher(variant, device)


def _move(whole: Tensor, addresses: list[int], widths: Any, rows: int, splits: bool) -> None:
    """Join or split now. `whole` is contiguous and not empty."""
    device, itemsize, count = whole.device, whole.itemsize, whole.numel()
    hardware, wide = launch.hardware(device), count * itemsize >= NARROW_BYTES
    for programs, offset, pieces, bounds in launch_groups(addresses, widths, rows * itemsize, 0):
        variant, start = _launcher(device, hardware, len(pieces), wide, itemsize, splits)
        first = whole.data_ptr() + offset * itemsize
        arguments = first, pieces, bounds, rows, count // rows, tiles_for(itemsize, splits)
        if launch.watchers:
            launch.announce((variant,), (programs,), device)
        if whole.is_cuda and device.index != borrowed.current_gpu():
            with launch.switched_to(device):
                start(programs, arguments)
        else:
            start(programs, arguments)


def _addresses(tensors: Sequence[Tensor]) -> list[int] | None:
    """None if a tensor has lost its memory, or came from elsewhere and is not aligned."""
    addresses, size = list(map(Tensor.data_ptr, tensors)), tensors[0].itemsize
    return addresses if gcd(size, *addresses) == size and _have_memory(tensors, addresses) else None


def _needs_gradient(first: Tensor) -> bool:
    return first.requires_grad and torch.is_grad_enabled() and not borrowed.autograd_is_bypassed()


def _by_torch(tensors: Sequence[Tensor], dim: Any) -> Any:
    first = tensors[0]
    usual = type(dim) is int and PLAIN_TENSORS.issuperset(map(type, tensors))
    if not usual or first.dtype not in ELEMENTS or torch.is_autocast_enabled(first.device.type):
        return MISS
    try:  # a tensor that is sparse or a transform's wrapper has no address
        held = _have_memory(tensors, list(map(Tensor.data_ptr, tensors)))
        return torch.cat(list(tensors), dim) if held and not first.is_nested else MISS
    except (RuntimeError, IndexError):
        return MISS


def _concat(record: Any, tensors: Any, dim: Any, dtype: Any) -> Any:
    """`record` takes over a call that needs a gradient."""
    listed = type(tensors) in (list, tuple) and tensors and type(tensors[0]) in PLAIN_TENSORS
    if not listed or dtype is not None:
        return MISS
    first = tensors[0]
    if not (first.is_cuda or first.is_cpu):
        return MISS
    if not uses_kernels(device := first.device):
        return _by_torch(tensors, dim) if len(tensors) > SHORT_LIST else MISS
    if not ((kind := _kind_of(tensors, dim)) and (addresses := _addresses(tensors))):
        return MISS
    if first.dim() in (4, 5) and first.stride(1) <= first.stride(-1):
        return MISS  # such strides may read as channels-last, which the result would then have
    rows, unit = kind.rows, kind.unit
    counts = tuple(map(Tensor.numel, tensors))
    if record and _needs_gradient(first):
        return MISS if _has_come_before("gradient", counts, unit) else record(tensors, dim, None)
    widths = counts if rows == 1 else [count // rows for count in counts]
    length = sum(widths) // unit
    if not (length and suits(rows, widths, first.itemsize)) or _has_come_before(counts, unit):
        return MISS
    out = kind.empty(length, first, device)
    _move(out, addresses, widths, rows, splits=False)
    return out


def _split(record: Any, x: Any, lengths: Any, dim: Any) -> Any:
    """The same for `split`."""
    listed = type(lengths) in (list, tuple) and set(map(type, lengths)) == {int}
    if not (listed and type(x) in PLAIN_TENSORS and (x.is_cuda or x.is_cpu)):
        return MISS
    if not (uses_kernels(device := x.device) and (kind := _kind_of([x], dim)) and _addresses([x])):
        return MISS
    rows, unit = kind.rows, kind.unit
    widths = [length * unit for length in lengths]
    if min(lengths) < 0 or not 0 < sum(lengths) == x.shape[dim]:
        return MISS
    if record and _needs_gradient(x):
        return MISS if _has_come_before("gradient", *widths, rows) else record(x, lengths, dim)
    if not suits(rows, widths, x.itemsize) or _has_come_before(*widths, rows):
        return MISS
    outs = [kind.empty(length, x, device) for length in lengths]
    _move(x, list(map(Tensor.data_ptr, outs)), widths, rows, splits=True)
    return outs


SHORT_CUTS: dict[str, Callable[..., Any]] = {"concat": _concat, "split": _split}
