"""A loader's data on its device, and gathering rows of it."""

import warnings
from collections.abc import Sequence
from functools import partial
from itertools import islice
from operator import index
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset, Subset, TensorDataset

from tritonops._core.augment import Augment
from tritonops._core.columns import dataset_columns, is_hugging_face_dataset
from tritonops._core.convert import Convert, statistics_of
from tritonops._core.dtypes import element
from tritonops._core.layout import layout_of
from tritonops._core.memory import allocating
from tritonops._ops.copy.row_index import select_rows
from tritonops._ops.images.recipe import check_augments, encode_recipes, recipe_of, statistics_on
from tritonops._ops.read.field import Dense, Field, encode_kinds
from tritonops._ops.read.gather import gather_span
from tritonops._runtime.internals import pytree
from tritonops._runtime.upload import upload
from tritonops._tensors.checks import check_tensor
from tritonops._tensors.foreign import readable
from tritonops.data._collate import collate
from tritonops.data._fields import (
    Fields,
    builder,
    flatten,
    lists_of_rows,
    option_per_field,
)
from tritonops.data._loader.indices import read_indices

_MOST_ALIKE_FIELDS = 4  # a longer list of arrays of one shape is more likely a list of samples
_FOR_SAMPLES = "if its entries are samples, use DeviceDataLoader.from_dataset"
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
        self.nest = partial(_nest, data)
        self.build = self.nest if self.kinds else builder(data.structure)  # quicker, but not traced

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

    def collated(self, items: Sequence[Any], device: torch.device) -> Any:
        """The batch of some of its items."""
        values = collate([self.data.structure.flatten_up_to(item) for item in items])
        return self.data.structure.unflatten(pytree.tree_map(lambda x: x.to(device), values))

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
        chosen = upload(self._rows_at(chosen), self.device, "an item's number")
        text = encode_recipes(self.converts, [None] * len(self.fields))
        means = statistics_on(self.device, self.statistics or ())
        outs = self.gather(self.tensors, chosen, 0, len(chosen), text, means, None, self.kinds)
        return [self.build(list(item)) for item in zip(*map(Tensor.unbind, outs))]

    def describe(self) -> dict[str, str]:
        """The dtype and shape of each field, as a state gives them."""
        return {name: x.describe(len(self)) for name, x in zip(self.data.names, self.fields)}

    def subset(self, positions: Tensor) -> "Table":
        """The table of these rows, which are in range. No field is copied."""
        rows = self._rows_at(positions).to(self.device)
        return Table(self.data, self.converts, self.augments, rows)

    def to(self, device: torch.device) -> "Table":
        """The table on `device`. Only its own rows move, if that takes less memory there."""
        firsts, rows, fields = [field.tensors[0] for field in self.fields], self.indices, []
        whole = sum(_bytes_to_move(first, device) for first in firsts)
        cut = rows is not None and len(rows) * sum(first[0].nbytes for first in firsts) < whole
        for name, field in zip(self.data.names, self.fields):
            first, *rest = field.tensors
            tensors = [moved_rows(name, first, rows, device)] if cut and rows is not None else []
            tensors += [_moved(name, x, device) for x in (rest if cut else field.tensors)]
            fields.append(field.of(tensors, field.options))
        rows = None if cut or rows is None else rows.to(device)
        return Table(self.data._replace(values=fields), self.converts, self.augments, rows)

    def _rows_at(self, positions: Tensor) -> Tensor:
        return positions if self.indices is None else self.indices[positions]


def _nest(data: Fields, outs: list[Tensor]) -> Any:
    """The batch that a gather's results make."""
    left = iter(outs)
    return data.structure.unflatten([x.value(*islice(left, x.outputs)) for x in data.values])


def make_table(data: Any, convert: Any, augment: Any, indices: Any, may_move: bool) -> Table:
    """Check a loader's `data`, `convert`, `augment` and `indices`. The data stays where it is."""
    subsets = [] if indices is None else [("indices", indices)]
    path = "data"
    while isinstance(data, Subset):
        _check_plain(data, Subset, "")
        subsets.append((f"{path}.indices", data.indices))
        data, path = data.dataset, f"{path}.dataset"
    fields = _fields_of(data) if isinstance(data, Fields) else _read(_columns(data, path))
    converts = option_per_field(convert, fields)
    table = Table(fields, converts, option_per_field(augment, fields, Augment))
    recipes = list(map(recipe_of, converts, table.augments))
    for name, field, recipe in zip(fields.names, table.fields, recipes):
        for tensor in field.tensors:
            element(tensor.dtype, f"the dtype of {name}")
            if not may_move and tensor.device != table.device:
                raise ValueError(
                    f"{name} is on {tensor.device} and {fields.names[0]} on {table.device}; "
                    "give device"
                )
        planned = field.of(list(map(layout_of, field.tensors)), field.options)
        planned.results(1, recipe, name)
        field.check(name)
    check_augments(fields.names, [layout_of(x.tensors[-1]) for x in table.fields], recipes)
    for name, given in reversed(subsets):
        table = table.subset(read_indices(name, given, len(table)))
        if not len(table):
            raise ValueError(f"{name} is empty; a loader needs at least one row")
    return table


def _check_plain(data: Any, base: type, advice: str) -> None:
    """Refuse a subclass whose items may differ from those of `base`."""
    for method in ("__getitem__", "__getitems__", "__len__"):
        if getattr(type(data), method, None) is not getattr(base, method, None):
            raise TypeError(
                f"data is a {type(data).__name__}, which has its own {method}; use "
                f"DeviceDataLoader.from_dataset for its items{advice}"
            )


def _columns(data: Any, name: str) -> Any:
    """`data` as a nest of arrays."""
    kind = type(data)
    if isinstance(data, TensorDataset):
        _check_plain(data, TensorDataset, f", or give {name}.tensors")
        return data.tensors
    if is_hugging_face_dataset(data):
        return dataset_columns(data, name)
    # In a Subset, a list holds samples and not fields.
    if isinstance(data, Dataset) or (name != "data" and not hasattr(data, "shape")):
        raise TypeError(f"{name} is a {kind.__name__}; use DeviceDataLoader.from_dataset")
    return data


def _fields_of(data: Fields) -> Fields:
    """With a `Field` of checked tensors for each value."""
    fields = []
    for name, value in zip(data.names, data.values):
        field = value if isinstance(value, Field) else Dense([value])
        tensors = [readable(each, name).detach() for each in field.tensors]
        for tensor in tensors:
            check_tensor(name, tensor)
        fields.append(field.of(tensors, field.options))
    return data._replace(values=fields)


def _read(data: Any) -> Fields:
    fields = _fields_of(flatten(data, "data"))
    _check_lengths(fields.names, [x.tensors[0] for x in fields.values], isinstance(data, list))
    for path, entries in lists_of_rows(data, range(_MOST_ALIKE_FIELDS + 1, 2**63)):
        warnings.warn(
            f"data{pytree.keystr(path)} is a list, and is read as {len(entries)} fields; "
            f"{_FOR_SAMPLES} or stack them, and if they are fields, give a tuple",
            stacklevel=4,
        )
    return fields


def _check_lengths(names: list[str], tensors: list[Tensor], is_list: bool) -> None:
    hint = f". data is a list of fields; {_FOR_SAMPLES}" * is_list
    for name, tensor in zip(names, tensors):
        if tensor.dim() == 0:
            raise ValueError(f"{name} is 0-dimensional; a field needs a row for each sample{hint}")
        if len(tensor) != len(tensors[0]):
            raise ValueError(
                f"{name} has {len(tensor)} rows, but {names[0]} has {len(tensors[0])}{hint}"
            )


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
