"""Samplers that draw a loader's rows on its device.

A sampler holds only its arguments, on the host, so loaders may share one. The loader supplies the
seed and the epoch, and keeps the tables that the draws read.
"""

from abc import ABC, abstractmethod
from collections.abc import Set
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tritonops._core.checks import whole_number
from tritonops._core.host import as_array
from tritonops._ops.sampling.draws import draw_by_label_, draw_rows_
from tritonops._ops.sampling.random import stream_key
from tritonops._ops.sampling.shuffle import MOST_SHUFFLED, WEIGHT_BITS
from tritonops._tensors.checks import checked_tensor
from tritonops.data._loader.batching import Batching
from tritonops.data._loader.table import Table

Array = np.ndarray[Any, Any]
_MOST_SHARD_IMBALANCE = 0.05  # of a rank's share of the weight
_ONLY_AT_FIRST = {
    *("weights", "labels", "per_label", "lengths", "max_tokens", "num_samples"),
    *("replacement", "generator"),  # of torch's samplers
}


class DeviceSampler(ABC):
    """What a loader asks of our samplers."""

    _way: str  # of a stream's `StreamOrder`, if it can serve one

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "num_samples" and getattr(self, "_way", "") in ("uniform", "weighted"):
            value = whole_number(name, value, 1)
        elif name in _ONLY_AT_FIRST:
            raise AttributeError(
                f"{name} cannot be set on a {type(self).__name__}; make a new sampler, and a new "
                "loader with it, which does not copy data that is on the device"
            )
        super().__setattr__(name, value)

    @abstractmethod
    def _batching(self, plain: Batching) -> Batching:
        """An epoch's batches, from those of the loader without a sampler. Raises on a misfit."""

    @abstractmethod
    def _describe(self) -> str:
        """What a saved state must agree on."""

    def _for(self, table: Table, shard: bool) -> "DeviceSampler":
        """Itself, or a copy that knows what it needs of a loader's data."""
        return self

    def _key(self, seed: int, epoch: int) -> Any:
        """What `_draw` gets for an epoch."""
        return stream_key(seed, epoch)

    def _tables(self, part: Array | slice) -> list[Array]:
        """What `_draw` reads to draw from this part of the rows."""
        return []

    def _split(self, shuffled: Array, batching: Batching) -> Array:
        """For `shard`: this rank's rows, given all rows in a random order."""
        return shuffled[batching.rank :: batching.world_size]

    def _draw(
        self,
        out: Tensor,
        tables: list[Tensor],
        subset: Tensor | None,
        length: int,
        key: int,
        batching: Batching,
        start: int,
    ) -> None:
        """Fill `out` with whole batches, from this rank's draw `start` on, out of `length` rows."""
        first, ends = start * batching.world_size + batching.rank, tables[0] if tables else None
        draw_rows_.call(out, ends, subset, length, key, first, batching.world_size)


class UniformSampler(DeviceSampler):
    """Draws rows uniformly with replacement, in time and memory that do not grow with the data.

    Args:
        num_samples: The number of rows in an epoch, over all ranks.

    Examples:
        >>> windows = torch.arange(1000).unfold(0, 9, 1)
        >>> sampler = tritonops.data.UniformSampler(8)
        >>> [batch.shape for batch in tritonops.data.DeviceDataLoader(windows, 4, sampler=sampler)]
        [torch.Size([4, 9]), torch.Size([4, 9])]
    """

    _way = "uniform"

    def __init__(self, num_samples: int) -> None:
        self.num_samples = num_samples

    def _batching(self, plain: Batching) -> Batching:
        return with_replacement(plain, self.num_samples)

    def _describe(self) -> str:
        return f"UniformSampler(num_samples={self.num_samples})"


class WeightedSampler(DeviceSampler):
    """Draws rows with replacement, in proportion to their weights.

    It takes 8 bytes per row on the device, and is not limited to 2^24 rows.

    Args:
        weights: A finite, non-negative number for each of the loader's rows, as a tensor, array or
            list. They are copied. A row of weight 0 is never drawn.
        num_samples: The number of rows in an epoch, over all ranks. By default `len(weights)`.

    Examples:
        >>> sampler = tritonops.data.WeightedSampler([0, 0, 2.5], num_samples=4)
        >>> list(tritonops.data.DeviceDataLoader(torch.tensor([5, 6, 7]), 4, sampler=sampler))
        [tensor([7, 7, 7, 7])]
    """

    _way = "weighted"

    def __init__(self, weights: Any, num_samples: int | None = None) -> None:
        self._weights = values = read_weights(weights)
        self.num_samples = len(values) if num_samples is None else num_samples

    def _batching(self, plain: Batching) -> Batching:
        check_length("weights", len(self._weights), plain.rows)
        return with_replacement(plain, self.num_samples)

    def _describe(self) -> str:
        return f"WeightedSampler(num_samples={self.num_samples})"

    def _tables(self, part: Array | slice) -> list[Array]:
        """Running sums of whole weights, which are exact however many there are."""
        weights = self._weights[part]
        shares = weights / weights.max()  # their sum cannot overflow
        shares *= 2**WEIGHT_BITS / shares.sum()
        whole = np.rint(shares, out=shares).astype(np.int64)
        np.maximum(whole, weights > 0, out=whole)
        whole[whole.argmax()] += 2**WEIGHT_BITS - whole.sum()
        return [whole.cumsum(out=whole)]

    def _split(self, shuffled: Array, batching: Batching) -> Array:
        """Ranks draw equally often, so each needs an equal share of the weight."""
        ranks, weights = batching.world_size, self._weights / self._weights.max()
        heaviest_first = shuffled[np.argsort(-weights[shuffled], kind="stable")]
        there_and_back = np.r_[:ranks, ranks - 1 : -1 : -1]
        owners = np.resize(there_and_back, len(shuffled))
        shares = np.bincount(owners, weights[heaviest_first]) / weights.sum()
        if not shares.all():
            raise ValueError(
                f"weights has fewer positive entries than the {ranks} ranks that share the rows; "
                "leave out shard"
            )
        if abs(shares * ranks - 1).max() > _MOST_SHARD_IMBALANCE:
            raise ValueError(
                f"with shard, ranks would hold from {shares.min():.1%} to {shares.max():.1%} of "
                "the weights but draw equally often, so rows would not come in proportion to "
                "them; leave out shard"
            )
        return heaviest_first[owners == batching.rank]


class LabelSampler(DeviceSampler):
    """Fills each batch with `batch_size // per_label` different labels, all equally likely.

    The rows of a label are adjacent in the batch. They differ if the label has that many, and
    otherwise repeat in turn. Ranks get different labels while there are enough. Batches are drawn
    independently, so an epoch does not visit every row; it has as many batches as with `drop_last`.
    It takes 8 bytes per row and per label on the device, and a batch's cost does not grow with the
    number of labels.

    Args:
        labels: One for each of the loader's rows, as a tensor, array or list. They may be sparse,
            negative, strings or sets.
        per_label: The number of rows of each label in a batch. It must divide the batch size.

    Examples:
        >>> labels = torch.tensor([7, -1, 900, 7, -1, 900])
        >>> sampler = tritonops.data.LabelSampler(labels, per_label=2)
        >>> (batch,) = tritonops.data.DeviceDataLoader(labels, 4, sampler=sampler)
        >>> batch.unique_consecutive(return_counts=True)[1]
        tensor([2, 2])
    """

    _way = "by label"
    per_label: int

    def __init__(self, labels: Any, per_label: int) -> None:
        vars(self)["per_label"] = whole_number("per_label", per_label, 1)
        if isinstance(labels, Tensor):
            dtype = torch.float64 if labels.is_floating_point() else labels.dtype
            labels = checked_tensor(labels, "labels").to("cpu", dtype, copy=True).numpy()
        values = as_array(labels, "labels")
        if values.dtype.kind in "US" and isinstance(labels, (list, tuple)):
            _refuse_nan(np.array(labels, object))  # among strings it would become "nan"
        check_vector("labels", values)
        whole_number("the length of labels", len(values), 1, MOST_SHUFFLED)
        try:
            _refuse_nan(values)
            values = _orderable(values)
            _, self._labels, self._counts = np.unique(
                values, return_inverse=True, return_counts=True
            )
        except TypeError as error:
            raise TypeError(
                f"labels must be all numbers, all strings or all sets: {error}"
            ) from None

    def _batching(self, plain: Batching) -> Batching:
        check_length("labels", len(self._labels), plain.rows)
        size, known = plain.batch_size, len(self._counts)
        if size % self.per_label:
            raise ValueError(f"batch_size is {size}, which per_label={self.per_label} must divide")
        if known < size // self.per_label:
            raise ValueError(
                f"labels has {known} different values, but a batch of {size} with "
                f"per_label={self.per_label} needs {size // self.per_label}"
            )
        return plain._replace(rows=plain.rows - plain.rows % (size * plain.world_size))

    def _describe(self) -> str:
        return f"LabelSampler(per_label={self.per_label}) of {len(self._counts)} labels"

    def _tables(self, part: Array | slice) -> list[Array]:
        """Where each label starts, and the rows in the order of their labels."""
        labels = self._labels[part]
        counts = np.bincount(labels)
        return [np.r_[0, counts[counts > 0].cumsum()], labels.argsort(kind="stable")]

    def _split(self, shuffled: Array, batching: Batching) -> Array:
        """Every rank gets a share of each label if all have rows enough, and else whole labels."""
        rank, ranks, labels = batching.rank, batching.world_size, self._labels[shuffled]
        if self._counts.min() >= ranks * self.per_label:
            return shuffled[labels.argsort(kind="stable")][rank::ranks]
        needed = batching.batch_size // self.per_label
        if len(self._counts) < ranks * needed:
            raise ValueError(
                f"labels has {len(self._counts)} different values; with shard, {ranks} ranks need "
                f"{ranks * needed}, or {ranks * self.per_label} rows of each"
            )
        first_seen = np.unique(labels, return_index=True)[1]
        by_size = np.lexsort((first_seen, self._counts))
        return shuffled[np.isin(labels, by_size[rank::ranks])]

    def _draw(
        self,
        out: Tensor,
        tables: list[Tensor],
        subset: Tensor | None,
        length: int,
        key: int,
        batching: Batching,
        start: int,
    ) -> None:
        slots, step = batching.batch_size // self.per_label, start // batching.batch_size
        batches = out.view(-1, slots, self.per_label)
        draw_by_label_.call(batches, *tables, subset, key, step, batching.rank * slots)


def read_weights(weights: Any) -> Array:
    given = checked_tensor(weights, "weights")
    if given.is_complex():
        raise TypeError(f"weights is {given.dtype}; give real numbers")
    values = given.to("cpu", torch.float64, copy=True).numpy()
    check_vector("weights", values)
    bad = ~((values >= 0) & (values < np.inf))
    if bad.any():
        row = bad.argmax()
        raise ValueError(f"weights[{row}] is {values[row]}; it must be finite and 0 or more")
    if not values.any():
        raise ValueError("weights are all zero; at least one must be positive")
    return values


def with_replacement(plain: Batching, num_samples: int) -> Batching:
    if num_samples < plain.world_size:
        raise ValueError(f"num_samples is {num_samples}, too few for {plain.world_size} ranks")
    return plain._replace(rows=num_samples)


def _orderable(labels: Array) -> Array:
    """`np.unique` sorts, and `<` does not order sets. They are numbered as they first come."""
    if labels.dtype != object or not any(map(_holds_set, labels)):
        return labels
    numbers: dict[Any, int] = {}
    keys = (frozenset(x) if isinstance(x, set) else x for x in labels)
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys])


def _holds_set(label: Any) -> bool:
    return isinstance(label, Set) or (isinstance(label, tuple) and any(map(_holds_set, label)))


def _refuse_nan(labels: Array) -> None:
    if (missing := labels != labels).any():
        raise ValueError(f"labels[{missing.argmax()}] is NaN; every row needs a label")


def check_vector(name: str, values: Array) -> None:
    if values.ndim != 1 or not values.size:
        raise ValueError(f"{name} has shape {values.shape}; give a vector, with an entry a row")


def check_length(name: str, length: int, rows: int) -> None:
    if length != rows:
        raise ValueError(
            f"{name} has {length} entries, but the loader has {rows} rows; "
            "give one for each row, not for each class, and with indices or a Subset, those of "
            "the subset"
        )
