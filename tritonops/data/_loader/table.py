"""A loader's data on its device, and gathering rows of it."""

from collections.abc import Callable, Sequence, Set
from functools import cached_property, partial
from operator import index
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset

from tritonops._core.augment import Augment
from tritonops._core.convert import Convert, statistics_of
from tritonops._core.ragged import MOST_PACKED
from tritonops._ops.images.recipe import encode_recipes, statistics_on
from tritonops._ops.read.field import Dense, Field, encode_kinds
from tritonops._ops.read.gather import gather_span
from tritonops._ops.read.images import ImageRows
from tritonops._ops.read.ragged import PackedRows
from tritonops._runtime.internals.trees import pytree
from tritonops._runtime.upload import upload
from tritonops.data._collate import collate
from tritonops.data._fields import Fields, builder, flatten
from tritonops.data._loader.moving import Move, field_identity, identity, moved_rows
from tritonops.data._loader.sources import GIVEN, Concat


class Table(Dataset[Any]):
    """A loader's `dataset`: the rows of all ranks, converted, but not augmented or transformed.

    With `indices`, an int64 vector beside the fields, it has only those rows of them. With a
    `upload_to`, the fields stay on the host, and each batch's rows go there.
    """

    parts: Set[tuple[int, ...]] = frozenset()  # while a loader is made: its `Concat`s' sizes

    def __init__(
        self,
        data: Fields,
        converts: Sequence[Convert | None],
        augments: Sequence[Augment | None],
        indices: Tensor | None = None,
        upload_to: torch.device | None = None,
    ) -> None:
        self.upload_to = upload_to
        self.data, self.converts, self.augments, self.indices = data, converts, augments, indices
        self.fields: list[Field] = data.values
        self.tensors = [tensor for field in self.fields for tensor in field.tensors]
        self.device, self.kinds = self.tensors[0].device, encode_kinds(self.fields)
        self.text = encode_recipes(converts, augments)
        self.statistics = statistics_of(converts) or None
        self.gather = gather_span.prepared().call
        self.in_parts = not all(isinstance(x, Tensor) for x in self.tensors)  # or in a reader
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
        given = (x._field() if isinstance(x, GIVEN) else x for x in data.values)
        fields = [x if isinstance(x, Field) else Dense([x]) for x in given]
        return Table(data._replace(values=fields), *options)

    def arguments(self) -> tuple[Any, ...]:
        once = {identity(x): x for x in self.tensors}  # pickle shares objects, and not storages
        fields = [x.of([once[identity(y)] for y in x.tensors], x.options) for x in self.fields]
        nest = self.data.structure.unflatten([field.as_given() for field in fields])
        return nest, self.converts, self.augments, self.indices, self.upload_to

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("transform", "transforms", "target_transform"):  # as on torchvision's datasets
            raise AttributeError(f"a loader's dataset has no {name}; set loader.transform")
        super().__setattr__(name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return Table.of, self.arguments()

    def measure(self, rows: Tensor, starts: Sequence[int]) -> list[list[int]]:
        """The `sizes` of the batches at these places in `rows`. Synchronises with the GPU."""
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
        if self.upload_to:
            return self._cut(rows, self.upload_to)._values(
                torch.arange(len(rows), device=self.upload_to)
            )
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
        if any(isinstance(field, ImageRows) for field in self.fields):
            return [self._with_whole_images(row) for row in self._rows_at(chosen).split(1)]
        values = self._values(upload(self._rows_at(chosen), self.device, "an item's number"))
        columns = [field.items(value) for field, value in zip(self.fields, values)]
        return list(map(self.data.structure.unflatten, zip(*columns)))

    def _with_whole_images(self, row: Tensor) -> Any:
        """An item, whose images keep their size unless a Convert has one."""
        one = self._cut(row, self.upload_to or self.device)
        zero = torch.zeros(1, dtype=torch.int64, device=one.device)
        fields = [
            Dense([x.images(zero)[0][None]]) if isinstance(x, ImageRows) else x for x in one.fields
        ]
        return Table(one.data._replace(values=fields), self.converts, self.augments)[0]

    def describe(self) -> dict[str, str]:
        """The dtype and shape of each field, as a state gives them."""
        return {name: x.describe(len(self)) for name, x in zip(self.data.names, self.fields)}

    def subset(self, positions: Tensor) -> "Table":
        """The table of these rows, which are in range. No field is copied."""
        rows = self._rows_at(positions).to(self.device)
        return Table(self.data, self.converts, self.augments, rows, self.upload_to)

    def to(self, device: torch.device, resident: bool = True) -> "Table":
        """The table for batches on `device`. Only its own rows move, if that takes less memory."""
        joins = any(isinstance(each, Concat) for each in self.tensors)
        if not resident or (joins and device.type == "cpu"):
            for name, field in zip(self.data.names, self.fields):
                if (place := field.tensors[-1].device).type != "cpu":
                    raise ValueError(
                        f"{name} is on {place}; with resident=False, give it on the host"
                    )
            return Table(self.data, self.converts, self.augments, self.indices, device)
        rows, move = self.indices, Move(self.data.names, self.fields, device)
        distinct = [self.fields[i] for i in set(self._firsts)]
        if rows is not None and sum(field.subset_bytes(rows) for field in distinct) < move.nbytes:
            return self._cut(rows, device)
        data = self.data._replace(values=move.run())
        return Table(data, self.converts, self.augments, None if rows is None else rows.to(device))

    def subsets(self, rows: Tensor, take: Callable[..., Tensor]) -> list[list[Tensor]]:
        """`Field.subset` of each field. That of a field which is given again is taken once."""
        made = {i: self.fields[i].subset(rows, take) for i in dict.fromkeys(self._firsts)}
        return [made[i] for i in self._firsts]

    @cached_property
    def _firsts(self) -> list[int]:
        """For each field, the place of the first that is the same."""
        places: dict[Any, int] = {}
        return [places.setdefault(field_identity(x), i) for i, x in enumerate(self.fields)]

    def _cut(self, rows: Tensor, device: torch.device) -> "Table":
        """The table of these rows of the fields, on `device`."""
        named = zip(self.data.names, self.fields)
        names = {id(source): name for name, field in named for source in field.tensors}

        def take(source: Any, rows: Tensor, lengths: Any = None) -> Tensor:
            return moved_rows(names.get(id(source), "data"), source, rows, device, lengths)

        fields = [x.of(own, x.options) for x, own in zip(self.fields, self.subsets(rows, take))]
        data = self.data._replace(values=Move(self.data.names, fields, device).run())
        return Table(data, self.converts, self.augments)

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
