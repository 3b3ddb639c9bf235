"""Where a loader's rows lie on the host, and gathering some of them."""

from collections.abc import Sequence
from itertools import accumulate
from math import gcd
from operator import length_hint
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tritonops._core.arrays import numpy_view, tensor_at
from tritonops._core.columns import (
    Lists,
    column_names,
    is_list_column,
    is_series,
    library_of,
    named_columns,
)
from tritonops._core.dtypes import indexable
from tritonops._core.host import (
    as_array_or_lists,
    as_tensor,
    in_order,
    joined_rows,
    plain_tensor,
    unboxed,
)
from tritonops._core.layout import Layout, dense, layout_of
from tritonops._core.lazy import Lazy, lazy_rows
from tritonops._core.ragged import Pad
from tritonops._ops.read.around import Around
from tritonops._ops.read.coordinates import Boxes, Points
from tritonops._ops.read.field import Dense, Field
from tritonops._ops.read.images import Images, images_of, places_of
from tritonops._ops.read.packs import PackRows
from tritonops._ops.read.ragged import PaddedRows, Ragged, rows_field
from tritonops._ops.read.steps import spans_of
from tritonops._tensors.checks import check_tensor
from tritonops._tensors.foreign import readable

GIVEN = Ragged, Images, Boxes, Points  # the public classes that stand for a kind of field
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
    """A loader field whose rows are spread over several arrays, which are never joined on the host.

    A resident loader joins them on its GPU. On the CPU it reads them as with `resident=False`.
    Parts that are overlapping windows stay views, for one more launch per batch.

    Args:
        parts: Tensors, arrays, columns, readers or `Ragged`s on the host, such as mapped files.
            They may differ only in their number of rows. Tables' columns are matched by name.
            Dicts, Hugging Face `Dataset`s and structured arrays give a dict with a `Concat` for
            each key, and `Images` give an `Images`.

    Examples:
        >>> rows = tritonops.data.Concat([np.arange(2), np.arange(10, 13)])
        >>> list(tritonops.data.DeviceDataLoader(rows, 3))
        [tensor([ 0,  1, 10]), tensor([11, 12])]
    """

    device = torch.device("cpu")
    _parts: list[Tensor | Lazy]  # private, since a write to a read-only map would end the process
    _ragged: list[PaddedRows]

    def __new__(cls, parts: Any = None) -> Any:
        if not isinstance(parts, (list, tuple)) or not parts:
            return super().__new__(cls)
        if all(isinstance(part, Images) for part in parts):
            places = places_of(torch.cat([part.sizes for part in parts]))
            joined = images_of(places, cls([part._values for part in parts]))
            joined._is_mask, joined._sizes = parts[0]._is_mask, tuple(map(len, parts))
            joined._has_palettes = parts[0]._has_palettes
            return joined
        if (first := named_columns(parts[0], "parts[0]")) is None:
            return super().__new__(cls)
        tables = [first, *(named_columns(x, f"parts[{i}]") or {} for i, x in enumerate(parts) if i)]
        for i, table in enumerate(tables):
            if table.keys() != first.keys():
                raise ValueError(f"parts[{i}] has the keys {[*table]}, but parts[0] {[*first]}")
        return {key: cls([table[key] for table in tables]) for key in first}

    def __init__(self, parts: Sequence[Any]) -> None:
        if not isinstance(parts, (list, tuple)) or not parts:
            raise TypeError("parts must be a list of tensors, arrays or Raggeds, with at least one")
        fields, self._names, self._sizes = _fields_of_parts(parts)
        sources = [field.tensors[-1] for field in fields]
        self._ragged = [field for field in fields if isinstance(field, PaddedRows)]
        self._of_lists = all(map(holds_lists, fields))
        model = next((i for i, x in enumerate(sources) if len(x)), 0)
        self.dtype, row = sources[model].dtype, sources[model].shape[1:]
        for i, x in enumerate(sources):
            if len(x) and (x.dtype, x.shape[1:]) != (self.dtype, row):
                raise ValueError(
                    f"parts[{i}] has {x.dtype} rows of shape {tuple(x.shape[1:])}, but "
                    f"parts[{model}] {self.dtype} rows of shape {tuple(row)}; make them alike"
                )
        self._parts = [
            x.resolve_conj().resolve_neg() if isinstance(x, Tensor) else x
            for x in [x for x in sources if len(x)] or sources[:1]
        ]
        self._starts = np.array([0, *accumulate(map(len, self._parts))])
        self.shape = torch.Size((self._starts[-1], *row))
        self._memory: _Memory | None = None
        self._dense_rows = all(isinstance(x, Tensor) and x[:1].is_contiguous() for x in self._parts)

    def __len__(self) -> int:
        return sum(len(x.tensors[0]) for x in self._ragged) if self._ragged else self.shape[0]

    @property
    def lengths(self) -> Tensor:
        """As `Ragged.lengths`, for parts that are `Ragged`s or columns of lists."""
        if not self._of_lists:
            raise AttributeError("only a Concat of Raggeds or of lists has lengths")
        if not self._ragged:
            return torch.full((len(self),), self.shape[1], device=self.device)
        return torch.cat([part.lengths for part in self._ragged])

    def __getitem__(self, rows: slice) -> Tensor:
        """A copy of a run of rows."""
        if not isinstance(rows, slice) or rows.step not in (None, 1) or self._ragged:
            raise TypeError(
                "only a loader reads a Concat; give it indices to choose rows, "
                "and for a Ragged, join Raggeds of the parts"
            )
        return torch.cat(self._run(*rows.indices(len(self))[:2]))

    def _run(self, start: int, stop: int) -> list[Tensor]:
        """Views of these rows, in each part that has some."""
        first, last = (self._starts[1:-1].searchsorted(row, "right") for row in (start, stop - 1))
        offsets = self._starts[first : max(last, first) + 1].tolist()
        return [
            x[max(start - at, 0) : max(stop - at, 0)]
            for x, at in zip(self._parts[first : first + len(offsets)], offsets)
        ]

    def around(self, offsets: Any) -> Field:
        """Like `Ragged.around` with these `offsets`, for ragged parts.

        Returns:
            A field with a row for each step.
        """
        field = Around(self._steps("around"), self.lengths, offsets)
        field._sizes = tuple(int(part.sum()) for part in self.lengths.split(self._sizes))
        return field

    def packed(self, length: int, *, value: float = 0, split: bool = False) -> Field:
        """Like `Ragged.packed` with this `length`, `value` and `split`, for ragged parts.

        Returns:
            A field of packs. No pack mixes rows of two parts.
        """
        values, spans = self._steps("packed"), spans_of(F.pad(self.lengths.cumsum(0), (1, 0)))
        return PackRows(spans, values, self._sizes, Pad(value, length=length), split)

    def _steps(self, method: str) -> "Concat":
        if not self._of_lists:
            raise TypeError(f"{method} needs the lengths of the rows; give Raggeds as the parts")
        return Concat([part.tensors[1] for part in self._ragged or map(_as_lists, self._parts)])

    def _fields(self) -> Sequence[Field]:
        return self._ragged or [dense_field(part, self._of_lists) for part in self._parts]

    def _field(self) -> Field:
        if not self._ragged:
            return dense_field(self, self._of_lists)
        return rows_field([spans_of(F.pad(self.lengths.cumsum(0), (1, 0))), Concat(self._parts)])

    def __getstate__(self) -> dict[str, Any]:
        kept = {"parts": self._parts, "lists": self._of_lists, "names": self._names}
        kept |= {"sizes": self._sizes}
        return kept | {"_ragged": [part.as_given() for part in self._ragged]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        lists = state.get("lists", False)
        Concat.__init__(self, state["_ragged"] or [dense_field(x, lists) for x in state["parts"]])
        self._names, self._sizes = state.get("names"), state.get("sizes", self._sizes)

    def _gather(self, out: Tensor, rows: Tensor) -> bool:
        """Gather dense rows by their addresses, in one call however many parts there are."""
        parts: list[Any] = self._parts
        numbers, memory = numpy_view(rows), self._memory
        part = self._starts[1:].searchsorted(numbers, "right")
        used = set(part.tolist())  # torch may move a storage, as for shared memory
        if memory is None or any(parts[i].data_ptr() != memory.bases[i] for i in used):
            memory = self._memory = _Memory.of(parts)
        if memory.windows is not None:
            places = memory.strides.take(part) * numbers + memory.offsets.take(part)
            target = out.view(len(out), -1).view(torch.uint8)
            torch.index_select(memory.windows, 0, torch.from_numpy(places), out=target)
        return memory.windows is not None

    def _fetch(self, rows: np.ndarray, lengths: np.ndarray | None) -> tuple[Tensor, np.ndarray]:
        """As `Lazy._fetch`. Each run lies in one part."""
        part, places = self._starts[1:].searchsorted(rows, "right"), np.empty_like(rows)
        sizes, done = np.ones_like(rows) if lengths is None else lengths, 0
        held = torch.empty(int(sizes.sum()), *self.shape[1:], dtype=self.dtype, device=self.device)
        for i in np.unique(part).tolist():
            own, runs = torch.from_numpy(rows[part == i] - self._starts[i]), sizes[part == i]
            places[part == i], target = done + runs.cumsum() - runs, held[done : done + runs.sum()]
            counts = None if lengths is None else torch.from_numpy(runs)
            read_rows(target, self._parts[i], own, counts)
            done += len(target)
        return held, places


Source = Tensor | Concat | Lazy


def dense_field(source: Source, of_lists: bool) -> Dense:
    field = Dense([source])
    field.of_lists = of_lists
    return field


def holds_lists(field: Field) -> bool:
    """Whether its rows may differ in length, even if they happen not to."""
    return isinstance(field, PaddedRows) or (isinstance(field, Dense) and field.of_lists)


def _fields_of_parts(parts: Sequence[Any]) -> tuple[list[Field], Any, tuple[int, ...]]:
    """All ragged or all dense, the names of their columns if any, and each part's rows."""
    fields, model, first, sizes = list[Field](), None, "", [0] * len(parts)
    for i, part in enumerate(parts):
        name, nested = f"parts[{i}]", isinstance(part, Concat)
        names = part._names if nested else None if is_series(part) else column_names(part)
        if model is None:
            model, first = names, name
        for field in part._fields() if nested else [as_field(part, name)]:
            if type(field) not in (Dense, PaddedRows):
                raise TypeError(
                    f"{name} is a {type(field).__name__}; give an array or a Ragged"
                    ", and call packed or around on the Concat"
                )
            if (source := field.tensors[-1]).device.type != "cpu" or not source.shape:
                raise ValueError(f"{name} is 0-dimensional or not on the host; give rows there")
            sizes[i] += len(field.tensors[0])
            fields.append(Dense([in_order(source, names, model, name, first)]) if names else field)
    widths = {x.tensors[0].shape[1:2] for x in fields if len(x.tensors[0])}
    ragged = any(isinstance(field, PaddedRows) for field in fields)
    if not all(lists := list(map(holds_lists, fields))):
        if ragged:
            raise TypeError(f"parts[{lists.index(False)}] is no Ragged; all must be, or none")
    elif ragged or len(widths) > 1:
        fields = [x if isinstance(x, PaddedRows) else _as_lists(*x.tensors) for x in fields]
    return fields, model, tuple(sizes)


def _as_lists(part: Tensor | Lazy) -> PaddedRows:
    """Empty rows do not show what a step is like."""
    return Ragged.from_rows(part if part.shape[1] else [[]] * len(part))._field()


def _checked(value: Any, name: str) -> Source:
    if isinstance(value, (Concat, Lazy)):
        return value
    check_tensor(name, tensor := plain_tensor(readable(value, name)).detach())
    return tensor


def _differ_or_are_empty(rows: list[Any]) -> bool:
    lengths = {length_hint(row, -1) for row in rows}
    return len(lengths) > 1 or lengths == {0}


def as_field(value: Any, name: str) -> Field:
    """Whatever a user gives for one field, with checked sources."""
    value = value._field() if isinstance(value, GIVEN) else value
    if isinstance(value, Field):
        field = value.of([_checked(x, name) for x in value.tensors], value.options)
        return dense_field(field.tensors[0], value.of_lists) if type(value) is Dense else field
    if isinstance(value, Concat):
        return value._field()
    if isinstance(value, Tensor) and value.is_nested:
        return Ragged(*joined_rows(value, name))._field()
    if (lazy := lazy_rows(value, name)) is not None:
        return _as_lists(lazy) if lazy.is_ragged else dense_field(lazy, lazy.of_lists)
    rows = unboxed(as_array_or_lists(value, name) if library_of(value) else value)
    if isinstance(rows, Lists):
        return Ragged(as_tensor(rows.values, name), rows.lengths)._field()
    if isinstance(rows, list) and _differ_or_are_empty(rows):
        return Ragged(*joined_rows(rows, name))._field()
    if isinstance(rows, np.ndarray) and rows is not value and rows.dtype == object:
        raise TypeError(f"{name} is a {type(value).__name__}; read it into a table or a column")
    source, lists = _checked(rows, name), type(rows) is list or is_list_column(value)
    return dense_field(source, lists and len(source.shape) > 1)


def as_ragged(source: Source, name: str) -> PaddedRows:
    """Dense rows as runs of steps. Overlapping windows keep their one series."""
    if len(source.shape) < 2:
        raise ValueError(f"{name} has shape {tuple(source.shape)}; a row needs a dim of steps")
    if isinstance(source, Concat):
        spans, values = zip(*(as_ragged(part, name).tensors for part in source._parts))
        starts = accumulate(map(len, values), initial=0)
        return rows_field([torch.cat([x + at for x, at in zip(spans, starts)]), Concat(values)])
    if isinstance(source, Tensor) and source.numel() and source[0].is_contiguous():
        (count, length), step = source.shape[:2], source[0, 0].numel()
        hop, rest = divmod(source.stride(0), step)
        if not rest and hop < length:
            first = torch.arange(count, device=source.device) * hop
            size = ((count - 1) * hop + length) * step
            series = source.as_strided((size,), (1,)).view(-1, *source.shape[2:])
            return rows_field([torch.stack([first, first + length], 1), series])
    return Ragged.from_rows(source)._field()


def shown_dtype(source: Source) -> torch.dtype:
    """The dtype in which the library that holds the rows would give them."""
    source = source._parts[0] if isinstance(source, Concat) else source
    return source.shown if isinstance(source, Lazy) else source.dtype


def layout_of_source(source: Source) -> Layout:
    if isinstance(source, Tensor):
        return layout_of(source)
    return dense(source.shape, source.dtype, source.device)


def read_rows(out: Tensor, source: Source, rows: Tensor, lengths: Tensor | None = None) -> None:
    """Fill `out` with these rows, which are in range, or with runs of `lengths` from them on."""
    if not out.numel():
        return
    if isinstance(source, Lazy) or (isinstance(source, Concat) and not source._dense_rows):
        if lengths is not None:
            rows, lengths = rows[lengths > 0], lengths[lengths > 0]
        runs = None if lengths is None else numpy_view(lengths)
        held, places = source._fetch(numpy_view(rows), runs)
        read_rows(out, held, torch.from_numpy(places), lengths)
        return
    if lengths is not None and len(out) >= _LONG_RUN * len(rows):
        run = source._run if isinstance(source, Concat) else lambda a, b: [source[a:b]]
        views = [x for a, n in zip(rows.tolist(), lengths.tolist()) for x in run(a, a + n)]
        torch.cat(list(map(indexable, views)), out=indexable(out))
        return
    if lengths is not None:
        shifts = (rows - (lengths.cumsum(0) - lengths)).repeat_interleave(lengths)
        rows = shifts.add_(torch.arange(len(out), device=rows.device))
    if isinstance(source, Tensor):
        torch.index_select(indexable(source), 0, rows, out=indexable(out))
    elif not source._gather(out, rows):
        held, places = source._fetch(numpy_view(rows), None)
        read_rows(out, held, torch.from_numpy(places))
