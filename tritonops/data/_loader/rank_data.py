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


class RankData(NamedTuple):
    table: Table
    sampler_tables: list[Tensor]
    part: Tensor | None = None  # on the host: which of the loader's rows `table` has, if not all
    split: tuple[int, int, int] | None = None  # the seed, rank and world size that chose them


def make_rank_data(
    table: Table,
    sampler: object,
    device: torch.device,
    resident: bool,
    split: tuple[Batching, int] | None,
) -> RankData:
    """Move all rows, or with a batching and a seed this rank's part. All ranks split alike."""
    own: np.ndarray | slice = slice(None)
    part = chosen_by = None
    if split:
        batching, seed = split
        rows = permutation(len(table), seed, _SPLIT_EPOCH, torch.device("cpu")).numpy()
        if isinstance(sampler, DeviceSampler):
            rows = sampler._split(rows, batching)
        else:
            rows = rows[batching.rank :: batching.world_size]
        own = np.sort(rows)  # a file is read from front to back
        part, chosen_by = torch.from_numpy(own), (seed, batching.rank, batching.world_size)
        table = table.subset(part)
    table = table.to(device, resident)
    tables = sampler._tables(own) if isinstance(sampler, DeviceSampler) else []
    return RankData(table, [torch.from_numpy(x).to(table.device) for x in tables], part, chosen_by)
