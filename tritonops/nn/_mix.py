"""`Mix`: Mixup and CutMix, drawn on the device."""

from typing import Any

import torch
from torch import Tensor

from tritonops._core.checks import bounded, whole_number
from tritonops._ops.mixing.op import check_batch, mix, one_hot
from tritonops._ops.sampling.random import resolve_seed
from tritonops._runtime.graphs import keep_for_graph
from tritonops._runtime.internals.dispatch import mark_static
from tritonops._runtime.upload import upload
from tritonops._tensors.static import static_copy


class Mix(torch.nn.Module):
    """Mixup and CutMix in one launch, with soft targets.

    Each sample has its own draw, as in timm's "elem" mode. The random state is a buffer, so it is
    in the state dict, and each replay of a CUDA graph draws afresh. In `eval()` nothing is mixed.

    Args:
        num_classes: The number of classes.
        mixup: The alpha of Mixup's Beta distribution, or 0 for no Mixup.
        cutmix: The alpha for CutMix, or 0 for none. With both, each has a probability of 0.5.
        smoothing: The amount of label smoothing.
        seed: Fixes the draws. None takes one from torch's default generator.

    Examples:
        >>> mix = tritonops.nn.Mix(10, mixup=0.8, cutmix=1.0, smoothing=0.1)
        >>> images, targets = mix(torch.rand(4, 3, 8, 8), torch.tensor([1, 5, 2, 5]))
        >>> targets.shape, targets.sum(1).round()
        (torch.Size([4, 10]), tensor([1., 1., 1., 1.]))
    """

    generator: Tensor  # a seed and a clock

    def __init__(
        self,
        num_classes: int,
        *,
        mixup: float = 0,
        cutmix: float = 0,
        smoothing: float = 0,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        self.num_classes = whole_number("num_classes", num_classes, 1, 2**30)
        self.mixup, self.cutmix = bounded("mixup", mixup, 1e6), bounded("cutmix", cutmix, 1e6)
        self.smoothing = bounded("smoothing", smoothing, 1)
        self.register_buffer("generator", torch.tensor([resolve_seed(seed), 0]))

    def forward(self, images: Any, labels: Any = None) -> tuple[Tensor, Tensor]:
        """Mix a batch. Sample i is paired with sample `B - 1 - i`.

        Args:
            images: Floats or uint8 of shape `(B, ..., H, W)` that do not require grad. It may also
                be the pair `(images, labels)`, so that the layer can be a loader's `transform`.
            labels: B integers from 0 to `num_classes - 1`.

        Returns:
            The mixed images, and float32 targets of shape `(B, num_classes)` for `F.cross_entropy`.
        """
        if labels is None:
            if not isinstance(images, (tuple, list)) or len(images) != 2:
                raise TypeError("labels is missing; give images and labels, or the pair of them")
            images, labels = images
        if self.cutmix and images.dim() > 3 and images.shape[-1] <= 4 < images.shape[-3]:
            raise ValueError(
                f"images has shape {tuple(images.shape)}, which seems to end in its channels; "
                "permute it to (B, C, H, W)"
            )
        labels = upload(
            labels if isinstance(labels, Tensor) else torch.as_tensor(labels),
            images.device,
            "labels",
        )
        if not (self.training and (self.mixup or self.cutmix)):
            check_batch(images, labels)
            return images, one_hot(labels, self.num_classes, self.smoothing)
        if self.generator.device != images.device:
            self.generator = static_copy(images.device, self.generator)
        if not torch.compiler.is_compiling():
            mark_static(self.generator)
            if images.is_cuda and torch.cuda.is_current_stream_capturing():
                keep_for_graph(self.generator)
        numbers = map(float, (self.mixup, self.cutmix, self.smoothing))
        return mix(self.generator, images, labels, self.num_classes, *numbers)

    def extra_repr(self) -> str:
        options = ", ".join(f"{x}={getattr(self, x)}" for x in ("mixup", "cutmix", "smoothing"))
        return f"{self.num_classes}, {options}"
