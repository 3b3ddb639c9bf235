"""`collate`: `default_collate` with one launch for each field."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from tritonops._core.columns import column_names
from tritonops._core.host import as_tensor, by_name, plain_tensor
from tritonops._core.memory import check_memory
from tritonops._ops.copy.concat import stack
from tritonops._runtime.backend import uses_kernels
from tritonops._runtime.internals.trees import torch_collate
from tritonops._runtime.upload import upload_all
from tritonops._tensors.foreign import is_foreign, readable, reading


class _HasArrayInterface(type):
    def __instancecheck__(cls, item: Any) -> bool:
        if type(item) in (tuple, list, dict):  # most items are
            return False
        # Asked of the type, since a PIL image makes a copy of itself to answer.
        return (
            hasattr(type(item), "__array_interface__")
            or is_foreign(item)
            or hasattr(item, "__dlpack__")
            or column_names(item) is not None
        )


class _OtherArray(metaclass=_HasArrayInterface):
    """Stands for the arrays, images and tables of other libraries in torch's table of types."""


def _stack(items: Sequence[Any], **_: Any) -> torch.Tensor:
    items = by_name(items, "batch")
    tensors = [plain_tensor(readable(x, f"item {i} of the batch")) for i, x in enumerate(items)]
    check_memory("batch", tensors)
    device = next((tensor.device for tensor in tensors if not tensor.is_cpu), None)
    if device is None and get_worker_info():  # torch stacks straight into shared memory
        return torch_collate.collate_tensor_fn(tensors)
    with reading(items, tensors):
        return stack(upload_all(tensors, device, "an item") if device else tensors)


def _stack_tensors(items: Sequence[Any], **_: Any) -> torch.Tensor:
    """Tensors that are all on one device need none of the work that `_stack` does for each."""
    try:
        if items[0].is_cpu and (get_worker_info() or not uses_kernels(items[0].device)):
            check_memory("batch", items)
            return torch_collate.collate_tensor_fn(items)
        return stack(items)
    except (TypeError, RuntimeError):
        return _stack(items)  # it takes mixed items, and names one that is at fault


def _stack_arrays(items: Sequence[Any], **_: Any) -> Any:
    if names := items[0].dtype.names:
        return {name: collate([item[name] for item in items]) for name in names}
    if set(map(type, items)) == {np.ndarray}:
        with suppress(TypeError):  # `_stack` names the item
            return _stack_tensors([as_tensor(item, "an item") for item in items])
    return _stack(items)


_RULES: dict[Any, Any] = {
    **torch_collate.default_collate_fn_map,
    torch.Tensor: _stack_tensors,
    np.ndarray: _stack_arrays,
    np.void: _stack_arrays,
    _OtherArray: _stack,
}


def collate(batch: Sequence[Any]) -> Any:
    """A `collate_fn` that gives what `default_collate` gives, in one launch per field.

    It also takes any NumPy array, PIL images, and the GPU memory that `map_buffer` accepts. Data
    frames and their rows are matched by column name, and structured arrays become dicts.

    Args:
        batch: The items: arrays, numbers or strings, or tuples, lists and dicts of them.

    Returns:
        The structure of one item, with each field stacked along a new first dim.

    Examples:
        >>> images, labels = tritonops.data.collate([(np.zeros((2, 3)), i) for i in range(4)])
        >>> images.shape, labels
        (torch.Size([4, 2, 3]), tensor([0, 1, 2, 3]))
    """
    return torch_collate.collate(batch, collate_fn_map=_RULES)
