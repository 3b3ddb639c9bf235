"""Reading and checking what a loader is given: its data, and the options for each field."""

from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset, TensorDataset

from tritonops._core.augment import Augment
from tritonops._core.columns import library_of
from tritonops._core.converted import is_mask
from tritonops._core.dtypes import element
from tritonops._ops.images.recipe import recipe_of
from tritonops._ops.read.packs import PackRows
from tritonops._runtime.internals.trees import pytree
from tritonops.data._fields import Fields, flatten, lists_of_rows, option_per_field
from tritonops.data._loader.indices import read_indices
from tritonops.data._loader.make_fields import converts_of, fields_of, with_ways
from tritonops.data._loader.photos import convert_of_images, in_views
from tritonops.data._loader.sources import Concat, holds_lists, layout_of_source
from tritonops.data._loader.table import Table

_MOST_ALIKE_FIELDS = 4  # a longer list of arrays of one shape is more likely a list of samples
_FOR_SAMPLES = "if its entries are samples, use DeviceDataLoader.from_dataset"


def make_table(
    data: Any, convert: Any, augment: Any, indices: Any, ragged: Any, may_move: bool
) -> Table:
    """Check these arguments of a loader. The data stays where it is."""
    subsets = [] if indices is None else [("indices", indices)]
    path = "data"
    while isinstance(data, Subset):
        _check_plain(data, Subset, "")
        subsets.append((f"{path}.indices", data.indices))
        data, path = data.dataset, f"{path}.dataset"
    fields = fields_of(data) if isinstance(data, Fields) else _read(_columns(data, path))
    _check_pandas_labels(fields, indices)
    converts, augments = converts_of(fields, convert), option_per_field(augment, fields, Augment)
    converts = list(
        map(convert_of_images, fields.names, fields.values, fields.given, converts, augments)
    )
    parts = {x._sizes for x in fields.given if getattr(x, "_sizes", None)}
    masks = list(map(is_mask, fields.given))
    fields = with_ways(fields, ragged)._replace(given=())
    table, recipes = Table(fields, converts, augments), map(recipe_of, converts, augments)
    for name, field, recipe in zip(fields.names, table.fields, recipes):
        for tensor in field.tensors:
            element(tensor.dtype, f"the dtype of {name}")
            if not may_move and tensor.device != table.device:
                raise ValueError(
                    f"{name} is on {tensor.device} and {fields.names[0]} on {table.device}; "
                    "give device"
                )
        planned = field.of(list(map(layout_of_source, field.tensors)), field.options)
        planned.sizes = [1] * field.measures
        planned.results(1, recipe, name)
        field.check(name)
    table = in_views(fields, converts, augments, masks)
    for name, given in reversed(subsets):
        table = table.subset(read_indices(name, given, len(table)))
        if not len(table):
            raise ValueError(f"{name} is empty; a loader needs at least one row")
    table.parts = parts
    return table


def _check_pandas_labels(fields: Fields, indices: Any) -> None:
    """Rows go by position. Refuse where pandas labels would choose or pair them otherwise."""
    by_label = library_of(indices) == "pandas" and not hasattr(indices, "index")
    seen: dict[str, Any] = {}  # each distinct index, under the first field that has it
    for name, x in zip(fields.names, fields.given):
        labels = getattr(x, "index", None) if library_of(x) == "pandas" else None
        if labels is None or any(map(labels.equals, seen.values())):
            continue
        if by_label and not np.array_equal(labels, np.arange(len(labels))):
            raise ValueError(
                f"indices is a pandas Index, but the labels of {name} are not its row numbers; "
                "give frame.index.get_indexer(indices), or reset_index first"
            )
        for other, theirs in seen.items():
            alike = labels.nlevels == theirs.nlevels
            if alike and labels.symmetric_difference(theirs, sort=False).empty:
                raise ValueError(
                    f"{name} has the pandas labels of {other} in another order; to pair rows by "
                    "label give .loc[other.index], or by position .to_numpy()"
                )
        seen[name] = labels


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
    if isinstance(data, TensorDataset):
        _check_plain(data, TensorDataset, f", or give {name}.tensors")
        return data.tensors
    if isinstance(data, ConcatDataset):
        _check_plain(data, ConcatDataset, "")
        parts = [_columns(each, f"{name}.datasets[{i}]") for i, each in enumerate(data.datasets)]
        for i, part in enumerate(parts):
            if not isinstance(part, tuple) or len(part) != len(parts[0]):
                raise TypeError(
                    f"{name}.datasets[{i}] is no TensorDataset with the fields of the first; "
                    "give a Concat of the parts, or use DeviceDataLoader.from_dataset"
                )
        return tuple(Concat(column) for column in zip(*parts))
    if isinstance(data, IterableDataset):
        raise TypeError(f"{name} is streamed, but a loader reads rows by number; store them first")
    # In a Subset, a list holds samples and not fields.
    if isinstance(data, Dataset) or (name != "data" and not hasattr(data, "shape")):
        raise TypeError(f"{name} is a {type(data).__name__}; use DeviceDataLoader.from_dataset")
    return data


def _read(data: Any) -> Fields:
    fields = fields_of(flatten(data, "data"))
    _check_packs(fields)
    _check_lengths(fields.names, [x.tensors[0] for x in fields.values], isinstance(data, list))
    many = range(_MOST_ALIKE_FIELDS + 1, 2**63)
    for path, entries in lists_of_rows(data, many) or [((), data)] * _is_images(data, many):
        raise ValueError(
            f"data{pytree.keystr(path)} is a list of {len(entries)} alike entries; {_FOR_SAMPLES} "
            "or stack them or use Images.from_rows, and if they are fields, give a tuple"
        )
    return fields


def _check_packs(fields: Fields) -> None:
    """A pack is no sample, so whatever lies beside one must be packed alike."""
    packed = [i for i, field in enumerate(fields.values) if isinstance(field, PackRows)]
    for name, field in zip(fields.names, fields.values) if packed else ():
        ours, theirs = field.tensors, fields.values[packed[0]].tensors
        if isinstance(field, PackRows):
            fits = ours[1].cpu().equal(theirs[1].cpu())
        else:
            fits = not holds_lists(field) and ours[0].shape[:1] == theirs[0].shape[:1]
        if not fits:
            raise ValueError(
                f"{name} is not packed as {fields.names[packed[0]]} is; give fields with the same "
                "lengths and parts, and call packed on each with the same length and split. "
                "A number for each row, such as its prompt's length, must become one for each step"
            )


def _is_images(data: Any, counts: range) -> bool:
    """Whether it is a list of images, which may differ in size."""
    is_list = isinstance(data, list) and len(data) in counts
    return is_list and all(len(getattr(entry, "shape", ())) >= 3 for entry in data)


def _check_lengths(names: list[str], tensors: list[Tensor], is_list: bool) -> None:
    hint = f". data is a list of fields; {_FOR_SAMPLES}" * is_list
    for name, tensor in zip(names, tensors):
        if not tensor.shape:
            raise ValueError(f"{name} is 0-dimensional; a field needs a row for each sample{hint}")
        if len(tensor) != len(tensors[0]):
            raise ValueError(
                f"{name} has {len(tensor)} rows, but {names[0]} has {len(tensors[0])}{hint}"
                + ", or Ragged.from_rows if they differ in length" * is_list
            )
