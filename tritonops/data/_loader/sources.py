"""Where a loader's rows lie on the host, and gathering or moving some of them."""

from collections.abc import Sequence
from itertools import accumulate
from math import gcd, prod
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tritonops._core.arrays import numpy_view, tensor_at
from tritonops._core.dtypes import indexable
from tritonops._core.layout import Layout, dense, layout_of
from tritonops._core.memory import allocating
from tritonops._ops.read.around import Around
from tritonops._ops.read.field import Field
from tritonops._ops.read.ragged import Ragged, spans_of
from tritonops._tensors.checks import checked_tensor

_SMALLER = "give resident=False, or store a smaller dtype and give a Convert"
_CHUNK_BYTES = 2**24  # of a subset's rows that are gathered and moved together
_LONG_RUN = 256  # rows; shorter runs are quicker to gather row by row than to copy one by one


class _Memory(NamedTuple):
    """One view that has every dense row of some parts among its own, and much else between them.

    Row `n` of them all, if it lies in part `i`, is `windows[strides[i] * n + offsets[i]]`.
    """

    bases: list[int]  # the parts' addresses
    windows: Tensor | None  # None if torch could not count its elements
    strides: np.ndarray
    offsets: np.ndarray

    @staticmethod
    def of(parts: Sequence[Tensor]) -> "_Memory":
        bases, size = [x.data_ptr() for x in parts], parts[0][0].nbytes
        lengths, strides = np.array([(len(x), x.stride(0) * x.itemsize) for x in parts]).T
        firsts = np.array(bases) - min(bases)
        step = gcd(size, *firsts.tolist(), *strides.tolist())
        firsts, strides = firsts // step, strides // step
        count, windows = int((firsts + (lengths - 1) * strides).max()) + 1, None
        if count * size < 2**63:
            memory = tensor_at(min(bases), (count - 1) * step + size)
            windows = memory.as_strided((count, size), (step, 1))
        return _Memory(bases, windows, strides, firsts - (lengths.cumsum() - lengths) * strides)


class Concat:
    """A loader's field whose rows lie in several arrays, which are never joined on the host.

    Args:
        parts: Tensors, arrays or `Ragged`s on the host, such as the mapped files of a folder. They
            may differ only in how many rows they have.

    Example:
        >>> rows = tritonops.data.Concat([np.arange(2), np.arange(10, 13)])
        >>> list(tritonops.data.DeviceDataLoader(rows, 3))
        [tensor([ 0,  1, 10]), tensor([11, 12])]
    """

    device = torch.device("cpu")
    parts: list[Tensor]
    _ragged: list[Ragged]

    def __init__(self, parts: Sequence[Any]) -> None:
        if not isinstance(parts, (list, tuple)) or not parts:
            raise TypeError("parts must be a list of tensors, arrays or Raggeds, with at least one")
        parts = [
            x
            for part in parts
            for x in ((part._ragged or part.parts) if isinstance(part, Concat) else [part])
        ]
        ragged = isinstance(parts[0], Ragged)
        self._ragged = [part for part in parts if isinstance(part, Ragged)]
        tensors: list[Tensor] = []
        for i, part in enumerate(parts):
            if isinstance(part, Ragged) != ragged:
                raise TypeError(f"parts[{i}] and parts[0] must both be Ragged, or neither")
            tensors.append(x := checked_tensor(part.tensors[1] if ragged else part, f"parts[{i}]"))
            if not x.is_cpu or not x.dim():
                raise ValueError(f"parts[{i}] is 0-dimensional or not on the host; give rows there")
            if (x.dtype, x.shape[1:]) != (tensors[0].dtype, tensors[0].shape[1:]):
                raise ValueError(
                    f"parts[{i}] has {x.dtype} rows of shape {tuple(x.shape[1:])}, but parts[0] "
                    f"{tensors[0].dtype} rows of shape {tuple(tensors[0].shape[1:])}"
                )
        self.parts = [x.resolve_conj().resolve_neg() for x in tensors if len(x)] or tensors[:1]
        self._starts = np.array([0, *accumulate(map(len, self.parts))])
        self.dtype, self.shape = x.dtype, torch.Size((self._starts[-1], *x.shape[1:]))
        self._memory: _Memory | None = None
        self._dense_rows = all(x[:1].is_contiguous() for x in self.parts)

    def __len__(self) -> int:
        return sum(map(len, self._ragged)) if self._ragged else self.shape[0]

    @property
    def lengths(self) -> Tensor:
        """As `Ragged.lengths`, for parts that are `Ragged`s."""
        if not self._ragged:
            raise AttributeError("only a Concat of Raggeds has lengths")
        return torch.cat([part.lengths for part in self._ragged])

    def __getitem__(self, rows: slice) -> Tensor:
        """A run of rows, which is a view if it lies in one part."""
        if not isinstance(rows, slice) or rows.step not in (None, 1) or self._ragged:
            raise TypeError(
                "only a loader reads a Concat; give it indices to choose rows, "
                "and for a Ragged, join Raggeds of the parts"
            )
        start, stop, _ = rows.indices(len(self))
        first, last = (self._starts[1:-1].searchsorted(row, "right") for row in (start, stop - 1))
        offsets = self._starts[first : max(last, first) + 1].tolist()
        runs = [
            x[max(start - at, 0) : stop - at]
            for x, at in zip(self.parts[first : first + len(offsets)], offsets)
        ]
        return runs[0] if len(runs) == 1 else torch.cat(runs)

    def around(self, offsets: Any) -> Field:
        """As `Ragged.around`, for parts that are `Ragged`s.

        Args:
            offsets: Whole numbers.

        Returns:
            A field with a row for each step.
        """
        if not self._ragged:
            raise TypeError("around needs the lengths of episodes; give Raggeds as the parts")
        return Around(Concat(self.parts), self.lengths, offsets)

    def _field(self) -> Field | None:
        """If its parts are ragged: the field whose values it holds."""
        if not self._ragged:
            return None
        offsets = F.pad(self.lengths.cumsum(0), (1, 0))
        return Ragged.of([spans_of(offsets), Concat(self.parts)], Ragged.from_rows([]).options)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_memory": None}

    def _gather(self, out: Tensor, rows: Tensor) -> None:
        """Dense rows are gathered by their addresses, in one call however many parts there are."""
        numbers, memory = numpy_view(rows), self._memory
        part = self._starts[1:].searchsorted(numbers, "right")
        if self._dense_rows:
            used = set(part.tolist())  # torch may move a storage, as for shared memory
            if memory is None or any(self.parts[i].data_ptr() != memory.bases[i] for i in used):
                memory = self._memory = _Memory.of(self.parts)
            if memory.windows is not None:
                places = memory.strides.take(part) * numbers + memory.offsets.take(part)
                target = out.view(len(out), -1).view(torch.uint8)
                torch.index_select(memory.windows, 0, torch.from_numpy(places), out=target)
                return
        numbers = numbers - self._starts[part]
        for i in np.unique(part).tolist():
            places, chosen = map(torch.from_numpy, (np.flatnonzero(part == i), numbers[part == i]))
            indexable(out)[places] = indexable(self.parts[i]).index_select(0, chosen)


Source = Tensor | Concat


def layout_of_source(source: Source) -> Layout:
    if isinstance(source, Tensor):
        return layout_of(source)
    return dense(source.shape, source.dtype, source.device)


def read_rows(out: Tensor, source: Source, rows: Tensor, lengths: Tensor | None = None) -> None:
    """Fill `out` with these rows, which are in range, or with runs of `lengths` from them on."""
    if not out.numel():
        return
    if lengths is not None and len(out) >= _LONG_RUN * len(rows):
        runs = zip(rows.tolist(), lengths.tolist())
        torch.cat([indexable(source[start : start + n]) for start, n in runs], out=indexable(out))
        return
    if lengths is not None:
        shifts = (rows - (lengths.cumsum(0) - lengths)).repeat_interleave(lengths)
        rows = shifts.add_(torch.arange(len(out), device=rows.device))
    if isinstance(source, Concat):
        source._gather(out, rows)
    else:
        torch.index_select(indexable(source), 0, rows, out=indexable(out))


def moved_rows(
    name: str, source: Source, rows: Tensor, device: torch.device, lengths: Tensor | None = None
) -> Tensor:
    """The same rows on `device`, with no second copy of them all on the way."""
    count, shape = len(rows) if lengths is None else int(lengths.sum()), source.shape[1:]
    size = count * prod(shape) * source.dtype.itemsize
    with allocating(name, size, device, _SMALLER):
        moved = torch.empty(count, *shape, dtype=source.dtype, device=device)
    step, done = max(_CHUNK_BYTES * len(rows) // max(size, 8 * count, 1), 1), 0
    for start in range(0, len(rows), step):
        chosen = rows[start : start + step].to(source.device)
        runs = None if lengths is None else lengths[start : start + step].to(source.device)
        count = len(chosen) if runs is None else int(runs.sum())
        target, done = moved[done : done + count], done + count
        part = torch.empty_like(target, device=source.device)
        read_rows(part, source, chosen, runs)
        target.copy_(part)
    return moved


def _is_on(tensor: Tensor, device: torch.device) -> bool:
    there = tensor.device == device or (tensor.is_cpu and device.type == "cpu")
    return there and not (tensor.is_conj() or tensor.is_neg())


def bytes_to_move(source: Source, device: torch.device) -> int:
    if isinstance(source, Concat):
        return sum(part.nbytes for part in source.parts)
    return 0 if _is_on(source, device) else min(layout_of(source).span, source.nbytes)


def moved(name: str, source: Source, device: torch.device) -> Tensor:
    """`source` on `device`. Of a view whose elements overlap, only the memory under it moves."""
    if isinstance(source, Concat):
        with allocating(name, bytes_to_move(source, device), device, _SMALLER):
            whole = torch.empty(source.shape, dtype=source.dtype, device=device)
        for target, part in zip(whole.split(list(map(len, source.parts))), source.parts):
            target.copy_(part)
        return whole
    if _is_on(source, device):
        return source
    span = layout_of(source).span // source.itemsize
    under = source.as_strided((span,), (1,)) if span < source.numel() else source
    with allocating(name, under.nbytes, device, _SMALLER):
        whole = under.to(device).resolve_conj().resolve_neg()
    return whole if under is source else whole.as_strided(source.shape, source.stride())
