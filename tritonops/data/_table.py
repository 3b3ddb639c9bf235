"""A loader's data on its device, and gathering rows of it."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from operator import index
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset, Subset, TensorDataset

from tritonops._core.augment import Augment
from tritonops._core.convert import Convert, needs_image_kernel, statistics_of
from tritonops._core.dtypes import element
from tritonops._core.layout import layout_of
from tritonops._core.memory import allocating
from tritonops._ops.copy.gather_steps import select_rows
from tritonops._ops.images.op import gather_images
from tritonops._ops.images.recipe import encode_recipes, recipe_of, statistics_on
from tritonops._ops.rows.gather import gather_rows
from tritonops._ops.rows.gather_span import gather_span
from tritonops._runtime.internals import pytree
from tritonops._runtime.upload import upload
from tritonops._tensors.checks import check_tensor
from tritonops._tensors.foreign import readable
from tritonops.data._fields import (
    Fields,
    builder,
    describe,
    flatten,
    lists_of_rows,
    option_per_field,
)
from tritonops.data._indices import read_indices
from tritonops.data._trainer_parts import BatchIndices, BatchItems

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
        names: list[str],
        structure: Any,
        fields: list[Tensor],
        converts: Any,
        indices: Tensor | None = None,
        augments: list[Augment | None] | None = None,
    ) -> None:
        self.indices, self.device = indices, fields[0].device
        self.names, self.structure, self.fields = names, structure, fields
        self.converts: list[Convert | None] | None = converts
        self.build = builder(structure)
        self.augments, nothing = augments, [None] * len(fields)
        given = converts or augments
        self.text = encode_recipes(converts or nothing, augments or nothing) if given else ""
        self._statistics = statistics_of(converts or ())
        operator = gather_images if needs_image_kernel(self.text) else gather_span
        self._gather = operator.prepared().call

    def __reduce__(self) -> tuple[Any, ...]:
        given = self.names, self.structure, self.fields, self.converts, self.indices, self.augments
        return Table, given

    def gatherer(self, seed: int, clock: int) -> Callable[..., list[Tensor]]:
        """What gathers `(fields, rows, start, count, text)`. The two numbers fix its draws."""
        if not needs_image_kernel(self.text):
            return self._gather
        generator = None
        if self.augments:
            generator = upload(torch.tensor([seed, clock], device="cpu"), self.device, "the seed")
        return partial(self._gather_images, generator)

    def _gather_images(
        self, generator: Any, fields: Any, rows: Tensor, start: int, count: int, text: str
    ) -> list[Tensor]:
        statistics = self._statistics and statistics_on(self.device, self._statistics)
        return self._gather(fields, rows, start, count, statistics, generator, text)

    def __len__(self) -> int:
        return len(self.fields[0] if self.indices is None else self.indices)

    def __getitem__(self, row: int) -> Any:
        return self.__getitems__([row])[0]

    def __getitems__(self, rows: Sequence[int]) -> Sequence[Any]:
        """What torch's `DataLoader` calls for a batch."""
        if isinstance(rows, BatchIndices):
            return BatchItems(self, rows)
        length, positions = len(self), [index(row) for row in rows]
        for row in positions:
            if not -length <= row < length:
                raise IndexError(f"row {row} is out of range for a dataset of {length} rows")
        chosen = torch.tensor([p % length for p in positions], dtype=torch.int64, device="cpu")
        fields = gather_rows(self.fields, self._rows_at(chosen), convert=self.converts)
        return [self.build(list(item)) for item in zip(*map(Tensor.unbind, fields))]

    def describe(self) -> dict[str, str]:
        """The dtype and shape of each field, as a state gives them."""
        return {
            name: describe(field[:1].expand(len(self), *field.shape[1:]))
            for name, field in zip(self.names, self.fields)
        }

    def subset(self, positions: Tensor) -> "Table":
        """The table of these rows, which are in range. No field is copied."""
        return self._with(self.fields, self._rows_at(positions).to(self.device))

    def to(self, device: torch.device) -> "Table":
        """The table on `device`. Only its own rows move, if that takes less memory there."""
        named, rows = list(zip(self.names, self.fields)), self.indices
        if rows is not None:
            whole = sum(_bytes_to_move(field, device) for field in self.fields)
            if len(rows) * sum(field[0].nbytes for field in self.fields) < whole:
                return self._with([moved_rows(*each, rows, device) for each in named], None)
        fields = [_moved(*each, device) for each in named]
        return self._with(fields, None if rows is None else rows.to(device))

    def _rows_at(self, positions: Tensor) -> Tensor:
        return positions if self.indices is None else self.indices[positions]

    def _with(self, fields: list[Tensor], indices: Tensor | None) -> "Table":
        return Table(self.names, self.structure, fields, self.converts, indices, self.augments)


def make_table(data: Any, convert: Any, augment: Any, indices: Any, may_move: bool) -> Table:
    """Check a loader's `data`, `convert`, `augment` and `indices`. The data stays where it is."""
    subsets = [] if indices is None else [("indices", indices)]
    path = "data"
    while isinstance(data, Subset):
        _check_plain(data, Subset, "")
        subsets.append((f"{path}.indices", data.indices))
        data, path = data.dataset, f"{path}.dataset"
    fields = data if isinstance(data, Fields) else _fields_of(_columns(data, path))
    tensors = fields.values
    converts, augments = (
        option_per_field(convert, fields),
        option_per_field(augment, fields, Augment),
    )
    for name, tensor, recipe in zip(fields.names, tensors, map(recipe_of, converts, augments)):
        element(tensor.dtype, f"the dtype of {name}")
        recipe.check(layout_of(tensor), name)
        if not may_move and tensor.device != tensors[0].device:
            raise ValueError(
                f"{name} is on {tensor.device} and {fields.names[0]} on {tensors[0].device}; "
                "give device"
            )
    table = Table(
        fields.names,
        fields.structure,
        tensors,
        converts if any(converts) else None,
        augments=augments if any(augments) else None,
    )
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
    if hasattr(kind, "with_format"):
        raise TypeError(
            f"{name} is a Hugging Face {kind.__name__}; give the numeric columns of one split, as "
            "data.with_format('numpy', columns=[...])[:], or use DeviceDataLoader.from_dataset"
        )
    # In a Subset, a list holds samples and not fields.
    if isinstance(data, Dataset) or (name != "data" and not hasattr(data, "shape")):
        raise TypeError(f"{name} is a {kind.__name__}; use DeviceDataLoader.from_dataset")
    return data


def _fields_of(data: Any) -> Fields:
    fields = flatten(data, "data")
    tensors = [readable(value, name).detach() for name, value in zip(fields.names, fields.values)]
    for name, tensor in zip(fields.names, tensors):
        check_tensor(name, tensor)
    _check_lengths(fields.names, tensors, isinstance(data, list))
    for path, entries in lists_of_rows(data, range(_MOST_ALIKE_FIELDS + 1, 2**63)):
        warnings.warn(
            f"data{pytree.keystr(path)} is a list, and is read as {len(entries)} fields; "
            f"{_FOR_SAMPLES} or stack them, and if they are fields, give a tuple",
            stacklevel=4,
        )
    return fields._replace(values=tensors)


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
