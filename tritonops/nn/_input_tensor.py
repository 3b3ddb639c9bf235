"""`InputTensor`: a model's first layer."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from tritonops._core.augment import Augment
from tritonops._core.checks import whole_number
from tritonops._core.convert import Convert, encode, statistics_of
from tritonops._core.converted import suited
from tritonops._core.host import by_name
from tritonops._core.pixels import Planes
from tritonops._ops.images.recipe import encode_recipes, statistics_on
from tritonops._ops.read.join import join
from tritonops._ops.sampling.random import TICK, resolve_seed
from tritonops._runtime.executor import MISS
from tritonops._runtime.graphs import keep_for_graph
from tritonops._runtime.upload import upload_all
from tritonops._tensors.foreign import readable, reading
from tritonops._tensors.static import static_copy


class InputTensor(torch.nn.Module):
    """A model's first layer: stacks samples and applies `convert`, in one launch. Differentiable.

    Host items go through pinned memory to the GPU that the layer was moved to, or else to that of
    the other items. Once a CUDA graph has captured its draws, the layer refuses another `augment`
    or `convert`.

    Args:
        sample_dims: The number of dims of one sample. An item with one more holds several samples.
            For NV12 and I420 frames it may be 2 or 3.
        convert: A `Convert`, or None for a plain copy. With a `size`, items may differ in size.
        augment: An `Augment`. In training mode it draws from the buffer `generator`, which takes a
            second launch, is in the state dict, and under DDP is rank 0's. In `eval()` it takes the
            centre `crop`, or with `scale` the largest centre window of that shape.
        seed: Fixes those draws. None takes one from torch's default generator.

    Examples:
        >>> layer = tritonops.nn.InputTensor(3, tritonops.Convert(scale=1 / 255, layout="HWC"))
        >>> layer([np.zeros((48, 64, 3), np.uint8)] * 2).shape
        torch.Size([2, 3, 48, 64])
    """

    _place: Tensor
    generator: Tensor  # a seed and a clock; only with an Augment
    augment: Augment | None = None
    _captured = False  # by a CUDA graph that draws, or reads a mean or std

    def __init__(
        self,
        sample_dims: int = 3,
        convert: Convert | None = None,
        *,
        augment: Augment | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        self.sample_dims = whole_number("sample_dims", sample_dims, 0)
        encode(convert)
        self.convert = convert
        self.register_buffer("_place", torch.empty(0), persistent=False)  # follows `.to()`
        self._calls = join.prepared()
        if augment is not None:
            if not isinstance(augment, Augment):
                raise TypeError(f"augment is a {type(augment).__name__}; give an Augment or None")
            self.augment = augment
            self.register_buffer("generator", torch.tensor([resolve_seed(seed), 0]))
        elif seed is not None:
            raise ValueError("seed is given, but there is no augment to draw for")

    def forward(self, items: Any) -> Tensor:
        """Stack the items into one batch.

        Args:
            items: One item, or a list or tuple of them. An item is a tensor, a NumPy array,
                anything that `map_buffer` accepts, or `Planes` of those.

        Returns:
            A new tensor with all their samples along dim 0.

        Examples:
            >>> tritonops.nn.InputTensor(1)([torch.ones(2), np.ones((2, 2))]).shape
            torch.Size([3, 2])
        """
        lone = isinstance(items, Planes) or not isinstance(items, (list, tuple))
        items = [items] if lone else list(items)
        if self.augment is None:
            batch = self._calls.attempt(items, self.sample_dims, encode(self.convert))
            if batch is not MISS:
                return batch
        if not items:
            raise ValueError("items is empty; InputTensor needs at least one sample")
        convert = self.convert and suited(self.convert, items[0], "items[0]")
        if all(isinstance(item, Tensor) for item in items):
            return self._join(items, convert, None)
        if not any(isinstance(item, Planes) for item in items):
            items = by_name(items, "items")
        parts = [[x for x in y if x is not None] if isinstance(y, Planes) else [y] for y in items]
        tensors = [readable(x, f"items[{i}]") for i, planes in enumerate(parts) for x in planes]
        counts = [len(planes) for planes in parts] if len(tensors) > len(items) else None
        with reading([x for planes in parts for x in planes], tensors):
            return self._join(tensors, convert, counts)

    def _join(self, tensors: list[Tensor], convert: Any, planes: list[int] | None) -> Tensor:
        for tensor in (self._place, *tensors):
            if not tensor.is_cpu:
                tensors = upload_all(tensors, tensor.device, "an item")
                break
        dims, device = self.sample_dims, tensors[0].device
        if convert and convert.pixel_format in ("nv12", "i420") and dims == 3:
            dims = 2  # such a frame is stored in two, though it has three as RGB
        statistics, generator = statistics_on(device, statistics_of([convert]), tensors), None
        if self.augment and self.training:
            if not hasattr(self, "generator"):
                raise ValueError("augment was set after the layer was made; give it to InputTensor")
            if self.generator.device != device:
                self.generator = static_copy(device, self.generator)
            generator = self.generator
        holds = (generator is not None or statistics) and device.type == "cuda"
        if holds and not torch.compiler.is_compiling() and torch.cuda.is_current_stream_capturing():
            keep_for_graph((generator, statistics))
            self._captured = True
        text = encode_recipes([convert], [self.augment])
        read = generator
        if generator is not None and any(x.requires_grad for x in tensors):
            read = generator.clone()  # or backward would fail on its version, and hide the cause
        batch = self._calls.call(tensors, dims, text, statistics, read, planes)
        if generator is not None:
            generator[1:].add_(TICK)
        return batch

    def extra_repr(self) -> str:
        augment = f", augment={self.augment}" if self.augment else ""
        return f"sample_dims={self.sample_dims}, convert={self.convert}{augment}"

    def __setattr__(self, name: str, value: Any) -> None:
        if self._captured and name in ("convert", "augment"):
            raise AttributeError(
                f"a CUDA graph has captured this layer, and would keep its {name}; make a new "
                "InputTensor, and capture that"
            )
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        attributes = super().__getstate__().items()
        return {name: value for name, value in attributes if name not in ("_calls", "_captured")}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        super().__setstate__(attributes | {"_calls": join.prepared()})

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._calls = join.prepared()  # the old ones would leave items on the old device
        return super()._apply(fn, recurse)
