"""A whole training step of a triplet network that needs nothing from the host.

Its batch, triplets, distortions and learning rate all follow from state on the device, so the step
can be captured in one CUDA graph.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

import tritonops
from tritonops.data import DeviceDataLoader
from tritonops.nn import DataSequence

CLASSES, BATCH_SIZE, CACHE_SIZE, MARGIN, LEARNING_RATE = 10, 64, 64, 0.5, 3e-3
DISTORTIONS = 2**16


class Embedding(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(
            *(nn.Conv2d(1, 8, 5), nn.MaxPool2d(2), nn.ReLU()),
            *(nn.Conv2d(8, 16, 5), nn.MaxPool2d(2), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 32)),
        )

    def forward(self, images: Tensor) -> Tensor:
        return F.normalize(super().forward(images))


def to_unit(images: Tensor) -> Tensor:
    return tritonops.strided_copy(images, dtype=torch.float32).div_(255)


def random_distortions(seed: int) -> Tensor:
    """Matrices that turn, stretch, shear and shift an image."""
    noise = torch.rand(6, DISTORTIONS, generator=torch.Generator().manual_seed(seed)) * 2 - 1
    angle, shear, width, height = 0.25 * noise[0], 0.2 * noise[1], *(1 + 0.17 * noise[2:4])
    cos, sin = angle.cos(), angle.sin()
    rows = [width * cos, shear - sin, 0.15 * noise[4], sin, height * cos, 0.15 * noise[5]]
    return torch.stack(rows, 1).view(-1, 2, 3)


class Trainer:
    """Images stay uint8 in the loader and the cache: a quarter of the bytes to move."""

    def __init__(
        self, data: tuple[Tensor, Tensor], device: torch.device, steps: int, seed: int, rank: int
    ) -> None:
        self.device, self.steps, self.model = device, steps, Embedding().to(device)
        parallel = nn.parallel.DistributedDataParallel
        self.network = parallel(self.model) if dist.is_initialized() else self.model
        self.optimizer = torch.optim.Adam(self.model.parameters(), fused=True, capturable=True)
        self.sequence = DataSequence(1, CACHE_SIZE, num_labels=CLASSES, seed=seed + rank).to(device)
        self.batches, self.distortions = (
            DeviceDataLoader(rows, size, shuffle=True, device=device, seed=seed).stream()
            for rows, size in [(data, BATCH_SIZE), (random_distortions(seed), 3 * BATCH_SIZE)]
        )

    def parts(self) -> dict[str, Any]:
        """All that a checkpoint holds."""
        names = ("model", "optimizer", "sequence", "batches", "distortions")
        return {name: getattr(self, name) for name in names}

    def step(self) -> Tensor:
        return self.learn(*next(self.batches))

    def learn(self, images: Tensor, labels: Tensor) -> Tensor:
        """One update, whose loss it gives."""
        cosine = torch.cos(self.distortions.step * (math.pi / self.steps))
        self.optimizer.param_groups[0]["lr"] = (1 + cosine) * (LEARNING_RATE / 2)
        triplets = self.sequence(images, labels)
        images = to_unit(triplets.data.flatten(0, 1))
        grid = F.affine_grid(next(self.distortions), list(images.shape), align_corners=False)
        points = self.network(F.grid_sample(images, grid, align_corners=False))
        anchor, positive, negative = points.unflatten(0, (3, -1))
        losses = F.triplet_margin_loss(anchor, positive, negative, MARGIN, reduction="none")
        loss = (losses * triplets.valid).mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.detach()


def replays(step: Callable[[], Tensor]) -> Iterator[Tensor]:
    """Runs `step` once, which compiles kernels and makes state, and from then on as a graph."""
    yield step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        loss = step()
    while True:
        graph.replay()
        yield loss
