"""A loader's data on its device, and gathering rows of it."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import index
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset

from tritonops._core.augment import Augment
from tritonops._core.convert import Convert, statistics_of
from tritonops._core.layout import layout_of
from tritonops._core.memory import allocating
from tritonops._core.ragged import MOST_PACKED
from tritonops._ops.copy.row_index import select_rows
from tritonops._ops.images.recipe import encode_recipes, statistics_on
from tritonops._ops.read.field import Dense, Field, encode_kinds
from tritonops._ops.read.gather import gather_span
from tritonops._ops.read.ragged import PackedRows
from tritonops._runtime.internals import pytree
from tritonops._runtime.upload import upload
from tritonops.data._collate import collate
from tritonops.data._fields import (
    Fields,
    builder,
    flatten,
)

_SMALLER = "store a smaller dtype, and give a Convert"
_CHUNK_BYTES = 2**24  # of a subset's rows that are gathered and moved together


class Table(Dataset[Any]):
    """A loader's `dataset`: the rows of all ranks, converted, but not augmented or transformed.

    With `indices`, an int64 vector beside the fields, it has only those rows of them.
    """

    def __init__(
        self,
        data: Fields,
        converts: Sequence[Convert | None],
        augments: Sequence[Augment | None],
        indices: Tensor | None = None,
    ) -> None:
        self.data, self.converts, self.augments, self.indices = data, converts, augments, indices
        self.fields: list[Field] = data.values
        self.tensors = [tensor for field in self.fields for tensor in field.tensors]
        self.device, self.kinds = self.tensors[0].device, encode_kinds(self.fields)
        self.text = encode_recipes(converts, augments)
        self.statistics = statistics_of(converts) or None
        self.gather = gather_span.prepared().call
        self.measures = sum(field.measures for field in self.fields)
        # Both make a batch of a gather's results. `build` is quicker, but cannot be traced.
        self.nest = partial(_nest, self.fields, data.structure.unflatten)
        self.build: Callable[..., Any] = builder(data.structure)
        if self.kinds:
            self.build = partial(_nest, self.fields, self.build)

    @staticmethod
    def of(nest: Any, *options: Any) -> "Table":
        """From `arguments()`."""
        data = flatten(nest, "data")
        fields = [x if isinstance(x, Field) else Dense([x]) for x in data.values]
        return Table(data._replace(values=fields), *options)

    def arguments(self) -> tuple[Any, ...]:
        values = [field.tensors[0] if type(field) is Dense else field for field in self.fields]
        return self.data.structure.unflatten(values), self.converts, self.augments, self.indices

    def __reduce__(self) -> tuple[Any, ...]:
        return Table.of, self.arguments()

    def measure(self, rows: Tensor, starts: Sequence[int]) -> list[list[int]]:
        """The `sizes` of the batches that start at these places in `rows`. Waits for the GPU."""
        bounds = upload(torch.tensor(starts[1:], dtype=torch.int64, device="cpu"), self.device, "")
        batch = torch.searchsorted(bounds, torch.arange(len(rows), device=self.device), right=True)
        columns = [x for field in self.fields for x in field.measure(rows, batch, len(starts))]
        sizes, column = torch.stack(columns, 1).cpu(), 0
        for name, field in zip(self.data.names, self.fields):
            if isinstance(field, PackedRows) and sizes[:, column].max() > MOST_PACKED:
                field.refuse_too_many(name, rows[batch == int(sizes[:, column].argmax())])
            column += field.measures
        return sizes.tolist()

    def _values(self, rows: Tensor) -> list[Any]:
        """Each field of a batch of these rows, not augmented."""
        text = encode_recipes(self.converts, [None] * len(self.fields))
        means = statistics_on(self.device, self.statistics or ())
        (sizes,) = self.measure(rows, [0]) if self.measures else [None]
        outs = self.gather(self.tensors, rows, 0, len(rows), text, means, None, self.kinds, sizes)
        return _values(self.fields, outs, sizes)

    def collated(self, items: Sequence[Any], device: torch.device) -> Any:
        """The batch of some of its items."""
        values, columns = [], zip(*map(self.data.structure.flatten_up_to, items))
        for field, column in zip(self.fields, columns):
            if (own := field.of_items(column)) is None:
                values.append(pytree.tree_map(lambda x: x.to(device), collate(column)))
            else:
                table = Table.of(own, [None], [None]).to(device)
                values += table._values(torch.arange(len(column), device=device))
        return self.data.structure.unflatten(values)

    def __len__(self) -> int:
        return len(self.tensors[0] if self.indices is None else self.indices)

    def __getitem__(self, row: int) -> Any:
        return self.__getitems__([row])[0]

    def __getitems__(self, rows: Sequence[int]) -> Sequence[Any]:
        """What torch's `DataLoader` calls for a batch."""
        if hasattr(rows, "items_of"):  # from the loader's `batch_sampler`, and still on the device
            return rows.items_of(self)
        length, positions = len(self), [index(row) for row in rows]
        for row in positions:
            if not -length <= row < length:
                raise IndexError(f"row {row} is out of range for a dataset of {length} rows")
        chosen = torch.tensor([p % length for p in positions], dtype=torch.int64, device="cpu")
        values = self._values(upload(self._rows_at(chosen), self.device, "an item's number"))
        columns = [field.items(value) for field, value in zip(self.fields, values)]
        return list(map(self.data.structure.unflatten, zip(*columns)))

    def describe(self) -> dict[str, str]:
        """The dtype and shape of each field, as a state gives them."""
        return {name: x.describe(len(self)) for name, x in zip(self.data.names, self.fields)}

    def subset(self, positions: Tensor) -> "Table":
        """The table of these rows, which are in range. No field is copied."""
        rows = self._rows_at(positions).to(self.device)
        return Table(self.data, self.converts, self.augments, rows)

    def to(self, device: torch.device) -> "Table":
        """The table on `device`. Only its own rows move, if that takes less memory there."""
        rows, fields = self.indices, []
        whole = sum(_bytes_to_move(tensor, device) for tensor in self.tensors)
        cut = rows is not None and sum(field.subset_bytes(rows) for field in self.fields) < whole
        for name, field in zip(self.data.names, self.fields):
            tensors = field.tensors
            if cut and rows is not None:
                tensors = field.subset(rows, partial(moved_rows, name, device=device))
            fields.append(field.of([_moved(name, x, device) for x in tensors], field.options))
        rows = None if cut or rows is None else rows.to(device)
        return Table(self.data._replace(values=fields), self.converts, self.augments, rows)

    def _rows_at(self, positions: Tensor) -> Tensor:
        return positions if self.indices is None else self.indices[positions]


def _values(fields: Sequence[Field], outs: list[Tensor], sizes: Any) -> list[Any]:
    values, out, size = [], 0, 0
    for field in fields:
        own = sizes[size : size + field.measures] if sizes else ()
        values.append(field.value(outs[out : out + field.outputs], own))
        out, size = out + field.outputs, size + len(own)
    return values


def _nest(fields: Sequence[Field], build: Any, outs: list[Tensor], sizes: Any = None) -> Any:
    """The batch that a gather's results make."""
    return build(_values(fields, outs, sizes))


def _is_on(tensor: Tensor, device: torch.device) -> bool:
    there = tensor.device == device or (tensor.is_cpu and device.type == "cpu")
    return there and not (tensor.is_conj() or tensor.is_neg())


def _bytes_to_move(tensor: Tensor, device: torch.device) -> int:
    return 0 if _is_on(tensor, device) else min(layout_of(tensor).span, tensor.nbytes)


def moved_rows(name: str, tensor: Tensor, rows: Tensor, device: torch.device) -> Tensor:
    """`tensor[rows]` on `device`, with no second copy of them all on the way."""
    with allocating(name, len(rows) * tensor[0].nbytes, device, _SMALLER):
        moved = tensor.new_empty((len(rows), *tensor.shape[1:]), device=device)
    step = max(_CHUNK_BYTES // max(tensor[0].nbytes, 1), 1)
    for target, chosen in zip(moved.split(step), rows.to(tensor.device).split(step)):
        target.copy_(select_rows(tensor, chosen))
    return moved


def _moved(name: str, tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor` on `device`. Of a view whose elements overlap, only the memory under it moves."""
    if _is_on(tensor, device):
        return tensor
    span = layout_of(tensor).span // tensor.itemsize
    source = tensor.as_strided((span,), (1,)) if span < tensor.numel() else tensor
    with allocating(name, source.nbytes, device, _SMALLER):
        moved = source.to(device).resolve_conj().resolve_neg()
    return moved if source is tensor else moved.as_strided(tensor.shape, tensor.stride())
