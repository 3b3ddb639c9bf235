"""Whole training steps, in which our operators are a small part."""

from itertools import chain, repeat
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import tritonops
from examples.triplet_step import BATCH_SIZE, CLASSES, MARGIN, Trainer
from perf.case import Case, Sizes, Workload, random_data

LAYERS, GROWTH = 12, 12


def densenet_step(n: int, device: torch.device) -> Case:
    """Forward and backward through one dense block, whose layers each join all earlier maps."""
    block = [
        nn.Sequential(nn.BatchNorm2d(width), nn.ReLU(), nn.Conv2d(width, GROWTH, 1)).to(device)
        for width in range(2 * GROWTH, (2 + LAYERS) * GROWTH, GROWTH)
    ]
    weights = [layer[2].weight for layer in block]
    x = random_data(device, torch.float32, n, 2 * GROWTH, 8, 8)

    def step(cat: Any) -> tuple[Tensor, ...]:
        maps = [x]
        for layer in block:
            maps.append(layer(cat(maps, 1)))
        return torch.autograd.grad(cat(maps, 1).square().mean(), weights)

    return Case(
        lambda: step(tritonops.cat),
        lambda: step(torch.cat),
        [x],
        exact=False,
        compiles=False,
        captures=False,
    )


def triplet_step(n: int, device: torch.device) -> Case:
    """The demo's step on n images. Its rival is the same step, fed by torch's `DataLoader`."""
    cpu = torch.device("cpu")
    data = random_data(cpu, torch.uint8, n, 1, 28, 28), torch.arange(n) % CLASSES
    ours, fed = (Trainer(data, device, 10**6, 0, 0) for _ in range(2))
    pinned = device.type == "cuda"
    loader = DataLoader(TensorDataset(*data), BATCH_SIZE, True, drop_last=True, pin_memory=pinned)
    batches = chain.from_iterable(repeat(loader))

    def usual() -> Tensor:
        return fed.learn(*(field.to(device, non_blocking=True) for field in next(batches)))

    def verify(loss: Tensor) -> None:
        assert 0 < loss < 2 + MARGIN and ours.batches.step == 1

    return Case(ours.step, usual, [data[0][:BATCH_SIZE]], verify=verify, compiles=False)


WORKLOADS = [
    Workload(
        "triplet-step", "64 of n MNIST images", Sizes(64, 64, 600, 60_000), triplet_step, launches=0
    ),
    Workload(
        "densenet-step",
        f"{LAYERS} layers on (n, {2 * GROWTH}, 8, 8) f32",
        Sizes(2, 2, 8, 64),
        densenet_step,
        launches=0,
    ),
]
