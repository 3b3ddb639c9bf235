"""`PackRows`: a field whose rows are packs of one length, each made of some ragged rows.

Its tensors are the `spans` of each pack's segments, the `segments` of `packing.py` and `values`.
Its options are the pad value, the length, the most segments in a pack, and the longest segment.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tritonops._core.arrays import numpy_view
from tritonops._core.layout import Layout, dense
from tritonops._core.ragged import MOST_PACKED, Packs, Pad
from tritonops._ops.copy.row_index import torch_index
from tritonops._ops.images.recipe import Recipe
from tritonops._ops.read.field import Field, row_bytes
from tritonops._ops.read.job import RaggedJob, Selection
from tritonops._ops.read.packing import Array, lay_out, runs
from tritonops._ops.read.steps import padding_bits, read_steps, spans_of, steps_layout
from tritonops._runtime.call import Call

_LONGEST = 2**28  # so that the kernel finds a pack's segments in 32 bits


class PackRows(Field, kind="Packs"):
    outputs = 4

    def __init__(
        self, spans: Tensor, values: Any, parts: Sequence[int], pad: Pad, split: bool
    ) -> None:
        """`parts` count rows. No pack has rows of two."""
        size, bounds = pad.length or 0, spans.cpu().numpy()
        if not 0 < size <= _LONGEST:
            raise ValueError(f"length is {pad.length}; give 1 to {_LONGEST:,}")
        lengths = bounds[:, 1] - bounds[:, 0]
        if not lengths.any():
            raise ValueError("all rows are empty, so there is nothing to pack")
        if lengths.max() > size and not split:
            raise ValueError(
                f"row {lengths.argmax()} has {lengths.max():,} steps, and is one of "
                f"{(lengths > size).sum():,} over length={size}; shorten them, or give split=True"
            )
        cuts = np.cumsum(parts[:-1], dtype=np.int64)
        rows = zip(np.split(bounds[:, 0], cuts), np.split(lengths, cuts))
        counts, segments = zip(*(lay_out(at[n > 0], n[n > 0], size, split) for at, n in rows))
        self._sizes, sizes, laid = tuple(map(len, counts)), *map(np.concatenate, (counts, segments))
        options = repr(pad.value), size, int(sizes.max()), int(_lengths(laid[:, 1], size).max())
        super().__init__([*_tables(sizes, laid, spans.device), values], options)

    def __len__(self) -> int:
        return len(self.tensors[0])

    def results(self, count: int, recipe: Recipe, name: str) -> list[Layout]:
        value, size, most, _ = self.options
        if count * size > MOST_PACKED:
            raise ValueError(f"{count} packs of {name} have over {MOST_PACKED:,} steps; give fewer")
        values = steps_layout(self.tensors[2], (count, size), recipe, name)
        padding_bits(value, values.dtype, name)
        marks = [dense((count, size), dtype, values.device) for dtype in (torch.bool, torch.int64)]
        return [values, *marks, dense((count * most + 1,), torch.int32, values.device)]

    def jobs(self, call: Call, outs: list[Layout], rows: Selection, recipe: Recipe) -> list[Any]:
        (spans, segments, values), (value, _, most, _) = self.tensors, self.options
        padding = padding_bits(value, outs[0].dtype)
        job = RaggedJob(outs, spans, values, rows.indices, recipe, padding)
        return [job._replace(segments=segments, most=most)]

    def read(self, rows: Selection, recipe: Recipe) -> list[Tensor]:
        at, mask, *rest = (self._places_on_host if rows.on_host else self._places)(rows.indices)
        return [read_steps(self.tensors[2], at, mask, recipe, self.options[0]), mask, *rest]

    def _places(self, index: Tensor) -> Sequence[Tensor]:
        """The step of `values` for each of a batch's, and its mask, positions and offsets."""
        (spans, segments, _), (_, size, most, _) = self.tensors, self.options
        begin, end = spans.index_select(0, torch_index(index)).split(1, 1)
        slots, steps, packs = (torch.arange(n, device=index.device) for n in (most, size, len(end)))
        first, ends = segments[(begin + slots).clamp(max=end - 1)].unbind(2)
        own = torch.searchsorted(ends.contiguous(), steps.repeat(len(end), 1), right=True)
        first, positions = first.gather(1, own), steps - F.pad(ends, (1, 0)).gather(1, own)
        offsets = (ends + packs[:, None] * size).where(begin + slots < end, len(end) * size)
        offsets = F.pad(offsets.flatten().sort().values, (1, 0)).int()
        return (first + positions).where(first >= 0, 0), first >= 0, positions, offsets

    def _places_on_host(self, index: Tensor) -> Sequence[Tensor]:
        (_, size, most, _), (_, first, ends) = self.options, self._chosen(index)
        lengths = _lengths(ends, size)
        offsets = np.full(len(index) * most + 1, len(index) * size, np.int32)
        offsets[: len(lengths)] = lengths.cumsum() - lengths
        positions, mask = runs(first * 0, lengths), np.repeat(first >= 0, lengths)
        at = np.add(steps := np.repeat(first, lengths), positions, steps)
        grids = [x.reshape(-1, size) for x in (np.multiply(at, mask, at), mask, positions)]
        return list(map(torch.from_numpy, (*grids, offsets)))

    def _chosen(self, index: Tensor) -> tuple[Array, ...]:
        """How many segments these packs have, and those. Synchronises with the GPU."""
        spans, segments, _ = self.tensors
        if spans.is_cpu and index.is_cpu:
            begin, end = numpy_view(spans)[numpy_view(torch_index(index))].T
            return end - begin, *numpy_view(segments)[runs(begin, end - begin)].T
        begin, end = spans[index.to(spans.device)].cpu().numpy().T
        chosen = torch.from_numpy(runs(begin, end - begin)).to(spans.device)
        return end - begin, *segments[chosen].cpu().numpy().T

    def value(self, outs: Sequence[Tensor], sizes: Sequence[int]) -> Packs:
        return Packs(outs[0], outs[1], outs[2], outs[3], self.options[3])

    def describe(self, count: int) -> str:
        x = self.tensors[2]
        return f"{count} packs of {self.options[1]} {x.dtype} steps of shape {tuple(x.shape[1:])}"

    def subset(self, rows: Tensor, take: Callable[..., Tensor]) -> list[Tensor]:
        counts, first, ends = self._chosen(rows)
        lengths, real = _lengths(ends, self.options[1]) * (first >= 0), first >= 0
        values = take(self.tensors[2], *(torch.from_numpy(x[real]) for x in (first, lengths)))
        segments = np.stack([np.where(real, lengths.cumsum() - lengths, -1), ends], 1)
        return [*_tables(counts, segments, torch.device("cpu")), values]

    def subset_bytes(self, rows: Tensor) -> int:
        return len(rows) * (24 + self.options[1] * row_bytes(self.tensors[2]))

    def items(self, value: Any) -> Sequence[Any]:
        """Each pack as the list of its rows."""
        starts = (value.positions == 0) & value.mask
        cuts = (each.nonzero()[1:, 0].tolist() for each in starts)
        return [list(x[on].tensor_split(at)) for x, on, at in zip(value.values, value.mask, cuts)]

    def of_items(self, items: Sequence[Any]) -> Any:
        size, counts, segments, done = self.options[1], [], [], 0
        for rows in items:
            ends = np.cumsum([0, *map(len, rows)]).tolist()
            own = [(done + a, b) for a, b in pairwise(ends)] + [(-1, size)] * (ends[-1] < size)
            if ends[-1] > size or len(own) > self.options[2] or len(set(ends)) < len(ends):
                raise ValueError("an item is none of the loader's packs; give those of its dataset")
            counts.append(len(own))
            segments += own
            done += ends[-1]
        values = torch.cat([row for rows in items for row in rows])
        tables = _tables(np.array(counts), np.array(segments), values.device)
        return self.of([*tables, values], self.options)


def _lengths(ends: Array, size: int) -> Array:
    """Of the segments of whole packs."""
    lengths = ends.copy()
    lengths[1:] -= ends[:-1] % size
    return lengths


def _tables(counts: Array, segments: Array, device: torch.device) -> list[Tensor]:
    offsets = torch.from_numpy(np.append(0, counts.cumsum())).to(device)
    return [spans_of(offsets), torch.from_numpy(segments).to(device)]
