"""`MixtureSampler`: the parts of a `Concat`, in proportion to their weights."""

import copy
from typing import Any

import numpy as np
from torch import Tensor

from tritonops._core.checks import whole_number
from tritonops._ops.sampling.mixture import draw_mixed_, parts_table
from tritonops._ops.sampling.random import stream_key
from tritonops.data._loader.batching import Batching
from tritonops.data._loader.samplers import Array, DeviceSampler, read_weights, with_replacement
from tritonops.data._loader.table import Table


class MixtureSampler(DeviceSampler):
    """Draws from the parts of a `Concat` in proportion to their weights.

    Each part has its own shuffle, and gives every row once before any repeats. An epoch continues
    where the last one ended. It takes no memory per row, or 8 bytes with `indices`. It excludes
    `shard`, and a state with other weights is refused.

    Args:
        weights: A finite, non-negative number for each part: its relative share of the rows drawn.
        num_samples: The number of rows in an epoch, over all ranks. By default the data's length.

    Examples:
        >>> corpora = tritonops.data.Concat([np.zeros(5), np.ones(1000)])
        >>> sampler = tritonops.data.MixtureSampler([3, 1], num_samples=64)
        >>> next(iter(tritonops.data.DeviceDataLoader(corpora, 64, sampler=sampler))).sum()
        tensor(16., dtype=torch.float64)
    """

    _way = "mixture"
    num_samples: int | None
    _members: Array | None = None  # with `indices`: the rows in the order of their parts

    def __init__(self, weights: Any, num_samples: int | None = None) -> None:
        self._weights, self._sizes = read_weights(weights), [0]
        if num_samples is not None:
            num_samples = whole_number("num_samples", num_samples, 1)
        vars(self)["num_samples"] = num_samples  # fixed, since it decides where each epoch starts

    def _for(self, table: Table, shard: bool) -> "MixtureSampler":
        if shard:
            raise ValueError("a MixtureSampler draws from all rows on every rank; leave out shard")
        if len(table.parts) != 1:
            raise ValueError(
                "a MixtureSampler needs data that is a Concat of its parts, and fields whose parts "
                f"have the same sizes; this has {len(table.parts)} such ways to part its rows"
            )
        made, (sizes,) = copy.copy(self), table.parts
        if len(sizes) != len(self._weights):
            raise ValueError(
                f"weights has {len(self._weights)} entries, but the Concat has {len(sizes)} parts; "
                "give one for each, and make a corpus of several files a Concat of its own"
            )
        if table.indices is not None:
            part = np.cumsum(sizes).searchsorted(table.indices.cpu().numpy(), "right")
            made._members = part.argsort(kind="stable")
            sizes = tuple(np.bincount(part, minlength=len(sizes)).tolist())
        if (empty := (np.array(sizes) == 0) & (self._weights > 0)).any():
            raise ValueError(
                f"part {empty.argmax()} has a weight, but no rows; keep some, or give it 0"
            )
        made._sizes = list(sizes)
        return made

    def _batching(self, plain: Batching) -> Batching:
        return with_replacement(plain, self.num_samples or plain.rows)

    def _describe(self) -> str:
        parts = ", ".join(f"{x} for {size} rows" for x, size in zip(self._weights, self._sizes))
        return f"MixtureSampler(num_samples={self.num_samples}) with weights {parts}"

    def _tables(self, part: Array | slice) -> list[Array]:
        members = [] if self._members is None else [self._members]
        return [parts_table(self._weights, self._sizes), *members]

    def _key(self, seed: int, epoch: int) -> Any:
        return stream_key(seed, 0), epoch

    def _draw(
        self,
        out: Tensor,
        tables: list[Tensor],
        subset: Tensor | None,
        length: int,
        key: Any,
        batching: Batching,
        start: int,
    ) -> None:
        rows, size, drop_last, rank, ranks, _ = batching
        first = key[1] * (rows - drop_last * rows % (size * ranks)) + start * ranks + rank
        draw_mixed_.call(out, *[*tables, None][:2], subset, key[0], first, ranks)
