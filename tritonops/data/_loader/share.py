"""What one rank keeps on its device: all of a loader's rows, or with `shard` its own part."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tritonops._ops.sampling.random import permutation
from tritonops.data._loader.batching import Batching
from tritonops.data._loader.samplers import DeviceSampler
from tritonops.data._loader.table import Table

_SPLIT_EPOCH = -1  # no epoch has this order


class Share(NamedTuple):
    table: Table
    sampler_tables: list[Tensor]
    part: Tensor | None = None  # on the host: which of the loader's rows `table` has, if not all
    split: tuple[int, int, int] | None = None  # the seed, rank and world size that chose them


def whole_share(table: Table, sampler: object, device: torch.device, resident: bool) -> Share:
    table = table.to(device, resident)
    return Share(table, _sampler_tables(sampler, slice(None), table.device))


def own_share(
    table: Table,
    sampler: object,
    device: torch.device,
    resident: bool,
    batching: Batching,
    seed: int,
) -> Share:
    """Every rank works out the same split, and moves its part."""
    shuffled = permutation(len(table), seed, _SPLIT_EPOCH, torch.device("cpu")).numpy()
    if isinstance(sampler, DeviceSampler):
        own = sampler._split(shuffled, batching)
    else:
        own = shuffled[batching.rank :: batching.world_size]
    own = np.sort(own)  # a file is read from front to back
    part, split = torch.from_numpy(own), (seed, batching.rank, batching.world_size)
    table = table.subset(part).to(device, resident)
    return Share(table, _sampler_tables(sampler, own, table.device), part, split)


def _sampler_tables(
    sampler: object, part: np.ndarray | slice, device: torch.device
) -> list[Tensor]:
    tables = sampler._tables(part) if isinstance(sampler, DeviceSampler) else []
    return [torch.from_numpy(table).to(device) for table in tables]
