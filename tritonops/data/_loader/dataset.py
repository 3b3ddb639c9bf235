"""Reading a map-style dataset into one tensor for each field."""

from math import prod
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from tritonops._core.memory import allocating
from tritonops._tensors.checks import checked_tensor
from tritonops.data._fields import Fields, describe, flatten

_CHUNK_BYTES = 2**24  # of items that are gathered on the host and move to the device together


def read_dataset(dataset: Any, device: torch.device | None, progress: bool) -> Fields:
    """The fields of an item, with all items stacked in each."""
    if isinstance(dataset, torch.utils.data.IterableDataset) or not hasattr(dataset, "__len__"):
        raise TypeError(f"dataset is a {type(dataset).__name__}; it needs a length and indexing")
    length = len(dataset)
    if not length:
        raise ValueError("dataset is empty")
    first = flatten(dataset[0], "dataset[0]")
    models = [checked_tensor(value, name) for name, value in zip(first.names, first.values)]
    fields, chunks = [], []
    rows = min(max(_CHUNK_BYTES // max(sum(model.nbytes for model in models), 1), 1), length)
    for name, model in zip(first.names, models):
        shape, place = (length, *model.shape), device or model.device
        advice = "store a smaller dtype, and give a Convert"
        with allocating(
            f"{length:,} items like {name}", prod(shape) * model.itemsize, place, advice
        ):
            fields.append(model.new_empty(shape, device=place))
        chunks.append(model.new_empty(rows, *model.shape))

    for i in tqdm(range(length), "Reading the dataset", disable=not progress, unit="item"):
        # Copied at once, since a dataset may hand out one buffer again and again.
        for chunk, value in zip(chunks, _item(dataset, i, first, models) if i else models):
            chunk[i % rows] = value
        if (i + 1) % rows == 0 or i + 1 == length:
            for field, chunk in zip(fields, chunks):
                field[i - i % rows : i + 1] = chunk[: i % rows + 1]
    return flatten(first.structure.unflatten(fields), "data")


def _item(dataset: Any, i: int, first: Any, models: list[Tensor]) -> list[Tensor]:
    item = flatten(dataset[i], f"dataset[{i}]")
    found = dict(zip(item.paths, zip(item.names, item.values)))
    if found.keys() != set(first.paths):
        raise ValueError(f"the fields {item.names} differ from {first.names}")
    tensors = []
    for path, model_name, model in zip(first.paths, first.names, models):
        name, value = found[path]
        tensors.append(checked_tensor(value, name))
        if describe(tensors[-1]) != describe(model):
            raise ValueError(
                f"{name} is {describe(tensors[-1])}, but {model_name} {describe(model)}"
            )
    return tensors
