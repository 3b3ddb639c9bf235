"""The rows that a rank gets in an epoch, in the order in which they come."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from tritonops._ops.sampling.random import permutation, stream_key
from tritonops._runtime.backend import run_on
from tritonops._runtime.upload import upload
from tritonops.data._loader.batching import Batching
from tritonops.data._loader.rank_data import RankData
from tritonops.data._loader.samplers import DeviceSampler

# A sampler draws about this many rows at once, but no fewer batches than this.
CHUNK_ROWS, CHUNK_BATCHES = 2**16, 8

# Gets a start and a count among this rank's rows, and an optional table to look each one up in.
Stretch = Callable[[int, int, Tensor | None], Tensor]


class Chunk(NamedTuple):
    """Some whole batches that follow one another."""

    batches: range
    start: int  # among this rank's rows of the epoch
    rows: Tensor  # of the table's fields: a contiguous int64 vector on their device


class Order:
    """One epoch of one rank. Only a chunk of it need exist at a time."""

    def __init__(
        self, rank_data: RankData, batching: Batching, stretch: Stretch, step: int
    ) -> None:
        self.table, self.batching = rank_data.table, batching
        self._part, self._stretch, self._step = rank_data.part, stretch, max(step, 1)
        self._chunk: Chunk | None = None

    def chunk(self, number: int) -> Chunk:
        """The chunk that holds this batch."""
        chunk = self._chunk
        if chunk is None or number not in chunk.batches:
            first = number - number % self._step
            batches = range(first, min(first + self._step, self.batching.batches))
            start, end = self.batching.start(first), self.batching.start(batches.stop)
            rows = self._stretch(start, end - start, self.table.indices)
            chunk = self._chunk = Chunk(batches, start, rows)
        return chunk

    def rows(self, number: int) -> Tensor:
        """Those of one batch. It keeps the chunk that it has."""
        (start, count), chunk = self.batching.span(number), self._chunk
        if chunk is None or number not in chunk.batches:
            return self._stretch(start, count, self.table.indices)
        return chunk.rows[start - chunk.start : start - chunk.start + count]

    def positions(self, start: int, count: int) -> list[int]:
        """Whole batches of this rank's rows, as the loader's `dataset` counts them."""
        rows = self._stretch(start, count, None)
        return (rows if self._part is None else self._part[rows.cpu()]).tolist()


def listed_order(rank_data: RankData, batching: Batching, rows: Tensor) -> Order:
    def stretch(start: int, count: int, subset: Tensor | None) -> Tensor:
        chosen = rows[start : start + count]
        return chosen if subset is None else subset.index_select(0, chosen)

    rows = upload(rows, rank_data.table.device, "the order of rows")
    return Order(rank_data, batching, stretch, batching.batches)


def plain_order(
    rank_data: RankData, batching: Batching, shuffle: bool, seed: int, epoch: int
) -> Order:
    """Each row once."""
    length, device = len(rank_data.table), rank_data.table.device
    first, stride = batching.rank, batching.world_size
    if rank_data.part is not None:  # the table is this rank's alone
        first, stride, seed = 0, 1, stream_key(seed, batching.rank)
    if shuffle:
        rows = permutation(length, seed, epoch, device)[first::stride].contiguous()
    else:
        rows = torch.arange(first, length, stride, device=device)
    return listed_order(rank_data, batching, rows)


def drawn_order(
    rank_data: RankData, batching: Batching, sampler: DeviceSampler, seed: int, epoch: int
) -> Order:
    def stretch(start: int, count: int, subset: Tensor | None) -> Tensor:
        out = torch.empty(count, dtype=torch.int64, device=rank_data.table.device)
        args = out, rank_data.sampler_tables, subset, len(rank_data.table), key, batching, start
        if rank_data.table.upload_to:  # the host draws, whichever backend serves the device
            run_on("torch", sampler._draw, *args)
        else:
            sampler._draw(*args)
        return out

    key = sampler._key(seed, epoch)
    return Order(rank_data, batching, stretch, chunk_batches(batching))


def chunk_batches(batching: Batching) -> int:
    return max(CHUNK_ROWS // batching.batch_size, CHUNK_BATCHES)
