"""`InputTensor`: a model's first layer."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from tritonops._core.checks import whole_number
from tritonops._core.convert import Convert, encode, statistics_of
from tritonops._ops.images.recipe import statistics_on
from tritonops._ops.read.join import join
from tritonops._runtime.prepared import MISS
from tritonops._runtime.upload import upload_all
from tritonops._tensors.foreign import readable, reading


class InputTensor(torch.nn.Module):
    """Joins samples into one batch and applies `convert`, in one launch. Differentiable.

    Items on the host go to the GPU that the layer was moved to, or else to that of the other items.

    Args:
        sample_dims: The dims of one sample. An item with one more holds several samples.
        convert: What happens to each sample on the way, or None for a plain copy. With a `size`,
            the items may differ in theirs.

    Example:
        >>> layer = tritonops.nn.InputTensor(3, tritonops.Convert(scale=1 / 255, layout="HWC"))
        >>> layer([np.zeros((48, 64, 3), np.uint8)] * 2).shape
        torch.Size([2, 3, 48, 64])
    """

    _place: Tensor

    def __init__(self, sample_dims: int = 3, convert: Convert | None = None) -> None:
        super().__init__()
        self.sample_dims = whole_number("sample_dims", sample_dims, 0)
        encode(convert)
        self.convert = convert
        self.register_buffer("_place", torch.empty(0), persistent=False)  # follows `.to()`
        self._calls = join.prepared()

    def forward(self, items: Any) -> Tensor:
        """Join the items.

        Args:
            items: One item, or a list or tuple of them. An item is a tensor, a NumPy array or
                anything that `map_buffer` accepts.

        Returns:
            A new tensor with all their samples along dim 0.

        Example:
            >>> tritonops.nn.InputTensor(1)([torch.ones(2), np.ones((2, 2))]).shape
            torch.Size([3, 2])
        """
        items = list(items) if isinstance(items, (list, tuple)) else [items]
        batch = self._calls.attempt(items, self.sample_dims, encode(self.convert))
        if batch is not MISS:
            return batch
        if not items:
            raise ValueError("items is empty; InputTensor needs at least one sample")
        if all(isinstance(item, Tensor) for item in items):
            return self._join(items)
        tensors = [readable(item, f"items[{i}]") for i, item in enumerate(items)]
        with reading(items, tensors):
            return self._join(tensors)

    def _join(self, tensors: list[Tensor]) -> Tensor:
        for tensor in (self._place, *tensors):
            if not tensor.is_cpu:
                tensors = upload_all(tensors, tensor.device, "an item")
                break
        statistics = statistics_on(tensors[0].device, statistics_of([self.convert]), tensors)
        return self._calls.call(tensors, self.sample_dims, encode(self.convert), statistics)

    def extra_repr(self) -> str:
        return f"sample_dims={self.sample_dims}, convert={self.convert}"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_calls"}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        super().__setstate__(attributes | {"_calls": join.prepared()})

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._calls = join.prepared()  # the old ones would leave items on the old device
        return super()._apply(fn, recurse)
