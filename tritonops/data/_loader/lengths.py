"""`LengthSampler`: batches of rows that are about equally long.

Rows are sorted, longest first, and cut into steps, whose rows the ranks deal between them. A row's
*room* is how many of its length fit in a batch. An epoch only mixes rows of equal room, so the
cuts, and with them the number of batches, are the same in every epoch.
"""

import copy
from typing import Any

import numpy as np
import torch

from tritonops._core.checks import whole_number
from tritonops._ops.read.ragged import PackedRows, PaddedRows
from tritonops._ops.sampling.random import permutation, random_bits, stream_key
from tritonops._tensors.checks import checked_tensor
from tritonops.data._loader.batching import Batching
from tritonops.data._loader.order import Order, listed_order
from tritonops.data._loader.rank_data import RankData
from tritonops.data._loader.samplers import Array, DeviceSampler, check_length, check_vector
from tritonops.data._loader.table import Table

_CPU = torch.device("cpu")


class LengthSampler(DeviceSampler):
    """Yields each row once per epoch, in shuffled batches of rows of similar length.

    The batches differ between epochs, but their number does not. All ranks get equally many, of
    similar size at each step. After a new `batch_size` in mid-epoch, a resumed run starts that
    epoch again.

    Args:
        lengths: One for each of the loader's rows, such as `Ragged.lengths`. Count special tokens,
            and no padding.
        max_tokens: The most elements in a batch after padding. The loader's `batch_size`, if given,
            also limits a batch. A longer row is refused, and so is `drop_last`.

    Examples:
        >>> lengths = torch.tensor([8, 2, 2, 8, 2, 2])
        >>> sampler = tritonops.data.LengthSampler(lengths, max_tokens=16)
        >>> sorted(x.tolist() for x in tritonops.data.DeviceDataLoader(lengths, sampler=sampler))
        [[2, 2, 2, 2], [8, 8]]
    """

    _unpadded: "LengthSampler | None" = None  # the sampler that `_padded` made this one of

    def __init__(self, lengths: Any, max_tokens: int | None = None) -> None:
        given = checked_tensor(lengths, "lengths").to("cpu", torch.float64, copy=True).numpy()
        check_vector("lengths", given)
        if max_tokens is not None:
            max_tokens = whole_number("max_tokens", max_tokens, 1)
        most = max_tokens or 2**53
        if (bad := ~((given >= 0) & (given <= most) & (given == np.floor(given)))).any():
            limit = (
                f"max_tokens={max_tokens}; cut the row, or raise that" if max_tokens else "2**53"
            )
            row = bad.argmax()
            raise ValueError(
                f"lengths[{row}] is {given[row]:.16g}; give a whole number from 0 to {limit}"
            )
        self._lengths, self._max_tokens = given.astype(np.int64), max_tokens
        self._cuts: dict[tuple[int, ...], Array] = {}

    def _describe(self) -> str:
        return f"LengthSampler(max_tokens={self._max_tokens})"

    def _for(self, table: Table, shard: bool) -> "LengthSampler":
        """The sampler whose lengths are those that the rows take up in a batch of `table`."""
        ragged = [x for x in table.fields if isinstance(x, PaddedRows)]
        ragged = [x for x in ragged if type(x) in (PaddedRows, PackedRows)]
        if self._max_tokens is None or not ragged or len(self._lengths) != len(table):
            return self
        # The budget is for the fields that have these lengths, or else for all whose batches vary.
        meant = [x for x in ragged if self._has_lengths_of(x, table)]
        lengths = self._lengths
        for field in meant or [x for x in ragged if x.measures] or ragged:
            fixed, multiple = field.pad[1:3] or (None, 1)
            taken = -(-self._lengths // multiple) * multiple
            lengths = np.maximum(lengths, taken if fixed is None else fixed)
        if lengths.max() > self._max_tokens:
            raise ValueError(
                f"lengths[{lengths.argmax()}] is padded to {lengths.max()}, which is over "
                f"max_tokens={self._max_tokens}; raise that, or pad less"
            )
        if np.array_equal(lengths, self._lengths):
            return self
        padded = copy.copy(self)
        padded._lengths, padded._cuts, padded._unpadded = lengths, {}, self
        return padded

    def _has_lengths_of(self, field: PaddedRows, table: Table) -> bool:
        theirs = field.lengths if table.indices is None else field.lengths[table.indices]
        return np.array_equal(theirs.cpu().numpy(), self._lengths)

    def _room(self, lengths: Array, batch_size: int) -> Array:
        if self._max_tokens is None:
            return np.full(len(lengths), batch_size)
        return np.minimum(self._max_tokens // np.maximum(lengths, 1), batch_size)

    def _batching(self, plain: Batching) -> Batching:
        check_length("lengths", len(self._lengths), plain.rows)
        rows, size, drop_last, rank, ranks, _ = plain
        if drop_last and self._max_tokens:
            raise ValueError("drop_last and max_tokens exclude each other; give one of them")
        rows -= rows % (size * ranks) * drop_last
        if (rows, size, rank, ranks) not in self._cuts:
            self._cuts[rows, size, rank, ranks] = -(
                (rank - self._steps(rows, size, ranks)) // ranks
            )
        return plain._replace(rows=rows, starts=self._cuts[rows, size, rank, ranks])

    def _steps(self, rows: int, size: int, ranks: int) -> Array:
        """Where each starts among the sorted rows, and where the last ends."""
        lengths = -np.sort(-self._lengths)[:rows]
        room, starts, start = self._room(lengths, size), [], 0
        while start < rows:
            step = int(room[start]) * ranks
            starts.append(np.arange(start, room.searchsorted(room[start], "right"), step))
            start = int(starts[-1][-1]) + step
        cuts = np.concatenate([*starts, [rows]])
        if rows and rows - cuts[-2] < ranks:  # every rank needs a row in the last step
            if cuts[-2] - cuts[-3] > ranks:
                cuts[-2] = rows - ranks
            elif self._max_tokens and 2 * lengths[cuts[-3]] > self._max_tokens:
                raise ValueError(
                    f"max_tokens={self._max_tokens} holds one row at a time, so {ranks} ranks "
                    f"cannot have equally many batches of {rows} rows; raise it"
                )
            else:
                cuts = np.delete(cuts, -2)
        return cuts

    def _split(self, shuffled: Array, batching: Batching) -> Array:
        """Ranks deal the sorted rows, so that each has rows of all lengths."""
        return self._sorted(shuffled, self._lengths)[batching.rank :: batching.world_size]

    @staticmethod
    def _sorted(rows: Array, lengths: Array) -> Array:
        return rows[np.argsort(-lengths[rows], kind="stable")]


def order_by_length(
    rank_data: RankData, batching: Batching, sampler: LengthSampler, seed: int, epoch: int
) -> Order:
    key, sharded = stream_key(seed, epoch), rank_data.part is not None
    lengths = (
        sampler._lengths if rank_data.part is None else sampler._lengths[rank_data.part.numpy()]
    )
    shuffled = permutation(len(lengths), key, sharded * (1 + batching.rank), _CPU).numpy()
    rows = sampler._sorted(shuffled[: batching.own_rows if sharded else batching.rows], lengths)
    # Each row moves back by up to half a batch, so that even rows of unique lengths change company.
    room, places = sampler._room(lengths[rows], batching.batch_size), np.arange(len(rows))
    reach = room * (1 if sharded else batching.world_size) // 2 + 2
    if batching.world_size > 1:  # the last step may give a rank two rows, which must fit together
        room = sampler._room(lengths[rows], max(batching.batch_size, 2))
    rows = rows[np.lexsort((places + (random_bits(key, places) >> 33) % reach, room))]
    rows = rows if sharded else rows[batching.rank :: batching.world_size]

    steps = permutation(batching.batches, key, -1, _CPU).numpy()
    sizes = np.diff(batching.starts)[steps]
    starts = np.concatenate([[0], sizes.cumsum()])
    rows = rows[np.arange(len(rows)) + np.repeat(batching.starts[steps] - starts[:-1], sizes)]
    return listed_order(rank_data, batching._replace(starts=starts), torch.from_numpy(rows))
