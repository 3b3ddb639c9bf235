"""Workloads of the input layer and the loader, with their hand-written rivals."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset, default_collate

import tritonops
from perf.case import Case, random_data
from tritonops.data import DeviceDataLoader

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def _normalise(images: Tensor, mean: Tensor, std: Tensor, dtype: torch.dtype) -> Tensor:
    return (
        ((images / 255 - mean) / std).to(dtype, memory_format=torch.contiguous_format).contiguous()
    )


def _statistics(channels: int, device: torch.device) -> list[Tensor]:
    return [torch.tensor(values[:channels], device=device).view(-1, 1, 1) for values in (MEAN, STD)]


def frames(
    height: int,
    width: int,
    n: int,
    device: torch.device,
    wrap: Callable[..., Any] | None = None,
    held: int = 4,
    dtype: torch.dtype = torch.float16,
) -> Case:
    pitch = -(-width // 256) * 256
    views = [random_data(device, torch.uint8, height, pitch, held)[:, :width] for _ in range(n)]
    items = list(map(wrap, views)) if wrap else views
    options: dict[str, Any] = {"layout": "HWC", "channels": (2, 1, 0), "flip_rows": True}
    convert = tritonops.Convert(dtype, scale=1 / 255, mean=MEAN, std=STD, **options)
    layer, statistics = tritonops.nn.InputTensor(3, convert), _statistics(3, device)

    def plain() -> Tensor:
        images = torch.stack(views)[..., :3].flip(1, 3).permute(0, 3, 1, 2)
        return _normalise(images, *statistics, dtype)

    return Case(lambda: layer(items), plain, views, exact=False)


def cupy_frames(n: int, device: torch.device) -> Case:
    import cupy

    return frames(224, 224, n, device, cupy.from_dlpack)


def collate(n: int, device: torch.device) -> Case:
    items = [
        (random_data(device, torch.uint8, 4, 84, 84), random_data(device, torch.int64))
        for _ in range(n)
    ]
    regions = [tensor for item in items for tensor in item]
    return Case(lambda: tritonops.data.collate(items), lambda: default_collate(items), regions)


def loader_batch(shape: tuple[int, ...], layout: str, n: int, device: torch.device) -> Case:
    """The loader's work for one batch, on an index of ours so that the results can be compared."""
    images = random_data(device, torch.uint8, 4 * n, *shape)
    labels = random_data(device, torch.int64, 4 * n)
    channels, index = shape[layout.index("C")], torch.randperm(4 * n, device=device)[:n]
    convert = tritonops.Convert(
        scale=1 / 255, mean=MEAN[:channels], std=STD[:channels], layout=layout
    )
    statistics = _statistics(channels, device)

    def plain() -> tuple[Tensor, Tensor]:
        rows = images.index_select(0, index)
        rows = rows.permute(0, 3, 1, 2) if layout == "HWC" else rows
        return _normalise(rows, *statistics, torch.float32), labels.index_select(0, index)

    ours = partial(tritonops.gather_rows, [images, labels], index, convert=[convert, None])
    return Case(ours, plain, [(images, index), (labels, index), index], exact=False)


def loader_epoch(n: int, device: torch.device) -> Case:
    data = (random_data(device, torch.uint8, n, 1, 28, 28), torch.arange(n, device=device))
    loader = DeviceDataLoader(data, 256, shuffle=True)

    def epoch(batches: Any) -> list[Tensor]:
        return [labels for _, labels in batches]

    def bare() -> Iterator[list[Tensor]]:
        for index in torch.randperm(n, device=device).split(256):
            yield [field.index_select(0, index) for field in data]

    return Case(
        lambda: epoch(loader),
        lambda: epoch(bare()),
        [data[0]] * 2,
        {"DataLoader": lambda: partial(epoch, DataLoader(TensorDataset(*data), 256, shuffle=True))},
        verify=lambda labels: assert_close(torch.cat(labels).sort().values, data[1]),
        compiles=False,
        captures=False,
    )
