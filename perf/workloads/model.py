"""Whole training steps, in which our operators are a small part."""

from typing import Any

import torch
from torch import Tensor, nn

import tritonops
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


WORKLOADS = [
    Workload(
        "densenet-step",
        f"{LAYERS} layers on (n, {2 * GROWTH}, 8, 8) f32",
        Sizes(2, 2, 8, 64),
        densenet_step,
        launches=0,
    )
]
