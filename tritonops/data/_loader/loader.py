"""`DeviceDataLoader`: batches from a data set that lives on the device."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import torch
from torch.utils.data import DataLoader

from tritonops._core.checks import whole_number
from tritonops._ops.sampling.random import resolve_seed
from tritonops.data._loader.arguments import make_table
from tritonops.data._loader.checksums import checksums_of
from tritonops.data._loader.dataset import read_dataset
from tritonops.data._loader.indices import check_sampler, epoch_of
from tritonops.data._loader.iterator import EpochIterator
from tritonops.data._loader.lengths import LengthSampler
from tritonops.data._loader.options import Options, checked_option
from tritonops.data._loader.ranks import in_group, place_in_world
from tritonops.data._loader.samplers import DeviceSampler
from tritonops.data._loader.state import (
    from_pickle,
    is_ranks_own,
    read_state,
    to_pickle,
    write_state,
)
from tritonops.data._loader.stream import Stream
from tritonops.data._loader.table import Table
from tritonops.data._loader.trainers import (
    BatchItems,
    BatchSampler,
    RowSampler,
    SequentialRowSampler,
)


class _Default(int):
    """An argument that was left out."""


_DEFAULT_1 = _Default(1)


class DeviceDataLoader(Options):
    """Keeps a data set on the device, and gathers, converts and augments each batch in one launch.

    Batches have the structure of `data`, and are yours to keep or modify. Each iteration is the
    next epoch, whose order depends only on `seed` and the epoch. A call that fails or is
    interrupted changes nothing. Each batch is read on the current CUDA stream.

    Some options can be set later. `transform` takes effect at once; `batch_size`, `drop_last`,
    `seed`, `prefetch` and the `num_samples` of a uniform or weighted sampler from the next
    iteration; and `shuffle`, `rank` and `world_size` only between epochs. Setting any other raises
    `AttributeError`: make a new loader, which does not copy data that is already on the device.

    Args:
        data: A tensor, array, table or column with one row per sample, or a field such as `Ragged`;
            tuples, lists and dicts of those at any depth; a `TensorDataset`, a `ConcatDataset` of
            those, or a `Subset` of either. A list is a list of fields: for samples use
            `from_dataset`. A list of five or more similar arrays is refused as ambiguous, so give a
            tuple.
        batch_size: The batch size of one rank. If it is omitted it is 1, but a `LengthSampler` then
            fills its `max_tokens`.
        shuffle: Whether each epoch has a new random order.
        drop_last: Whether to drop the rows that do not fill a batch.
        device: Where the data moves, once, in its own dtype. Data that is already there is not
            copied, so on the CPU a memmap may be larger than memory. Overlapping views stay views,
            and memory that several fields share moves once.
        convert: `Convert`s in the structure of `data`. Fields may be left out.
        transform: A function of each batch, whose result is yielded.
        seed: Fixes the order and all draws, and must be the same on all ranks. None takes one from
            torch's default generator on rank 0, or is 0 if the loader draws nothing.
        rank: This process's rank. By default that of `torch.distributed`, whose process group may
            start after the loader is made.
        world_size: The number of ranks, with the same default. 1 gives this process every row.
        indices: Use only the rows at these positions; they may repeat or be negative. A sampler's
            weights, labels and rows then refer to this subset. Only the subset moves to the device,
            unless the whole is smaller. A 0 or 1 for every row is refused as a likely mask: give
            `np.flatnonzero(mask)`. If they really are row numbers, count them from the end:
            `rows - len(data)`.
        sampler: Chooses the rows, and excludes `shuffle=True`. One of those in `tritonops.data`, or
            any finite iterable of this rank's row numbers, such as a torch `Sampler`.
        augment: `Augment`s in the structure of `data`. Their draws depend on the seed, the epoch,
            the rank and the sample's position, so a resumed run repeats them.
        shard: Whether each rank moves only its own part of the rows to `device`. The seed fixes the
            split, and rows never change rank.
        ragged: How rows of differing length are batched. One `Pad` or `Pack` holds for every
            `Ragged` and every column of lists; or give them in the structure of `data`, for tensors
            too. By default rows that differ get `Pad()`, and a column of equally long lists is one
            tensor.
        resident: False leaves the data on the host, in memory or in mapped files. A thread then
            gathers and uploads each batch. Batches and states are the same, bit for bit.
        prefetch: The number of batches that this thread reads ahead, up to 10,000.

    Examples:
        >>> data = {"x": torch.arange(5.0), "y": np.arange(5) % 2}
        >>> [batch["x"].tolist() for batch in tritonops.data.DeviceDataLoader(data, 2)]
        [[0.0, 1.0], [2.0, 3.0], [4.0]]
    """

    # Trainers read these.
    remainder = 0  # no batch is padded with repeated rows
    num_workers = 0
    prefetch_factor = None

    def __init__(
        self,
        data: Any,
        batch_size: int = _DEFAULT_1,
        shuffle: bool = False,
        *,
        drop_last: bool = False,
        device: torch.device | str | int | None = None,
        convert: Any = None,
        transform: Callable[[Any], Any] | None = None,
        seed: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        indices: Any = None,
        sampler: Any = None,
        augment: Any = None,
        shard: bool = False,
        ragged: Any = None,
        resident: bool = True,
        prefetch: int = 2,
    ) -> None:
        if batch_size is _DEFAULT_1 and isinstance(sampler, LengthSampler):
            batch_size = sampler._max_tokens or 1
        options = {"batch_size": batch_size, "shuffle": shuffle, "drop_last": drop_last}
        for name, value in (options | {"transform": transform, "prefetch": prefetch}).items():
            setattr(self, name, checked_option(name, value, sampler))
        self._shard, self._resident = bool(shard), bool(resident)
        self._table = table = make_table(
            data, convert, augment, indices, ragged, device is not None
        )
        self._sampler = (
            sampler._for(table, shard) if isinstance(sampler, DeviceSampler) else sampler
        )
        if check := getattr(transform, "_check_fields", None):
            check(dict(zip(table.data.names, table.fields)))
        self.device = table.device if device is None else torch.empty(0, device=device).device
        place = place_in_world(rank, world_size, len(table))
        self._made_early = rank is None and world_size is None and not in_group()
        self._place = None if self._made_early else place
        draws = self.shuffle or isinstance(sampler, DeviceSampler) or any(table.augments)
        self._seed_is_local = seed is None and draws
        self.seed = resolve_seed(None if self._seed_is_local else seed or 0)
        self._sampler_epoch = epoch_of(sampler)
        if self._lists_rows:
            check_sampler(sampler, self._shard)
        else:
            self._batching()
        self._checksums, self._is_made = checksums_of(table, sampler), True
        self._agreed_seed()
        if not shard:
            self._table = self._own_rank_data().table
            return
        if table.in_parts or not resident:  # the rows of all ranks, for `dataset`
            self._table = table.to(self.device, resident=False)
        if not self._made_early:  # else the ranks are not known yet
            self._own_rank_data()

    @classmethod
    def from_dataset(
        cls,
        dataset: Any,
        batch_size: int = _DEFAULT_1,
        shuffle: bool = False,
        *,
        progress: bool = True,
        workers: int = 0,
        **options: Any,
    ) -> Self:
        """Make a loader by reading each item of a map-style dataset once.

        Random transforms in the dataset are therefore frozen; use `augment` instead. `batch_size`,
        `shuffle` and `options` go to the constructor.

        Args:
            dataset: Items with the same fields, shapes and dtypes. A field whose first dim varies
                becomes a `Ragged`, and images that differ in size become `Images`. Torchvision's
                `BoundingBoxes` and `KeyPoints` become `Boxes` and `Points`.
            progress: Whether to show a progress bar.
            workers: The number of `DataLoader` processes that read and decode the items.

        Returns:
            A loader whose batches have the structure of an item.

        Examples:
            >>> items = [(np.zeros(3), label) for label in range(4)]
            >>> loader = tritonops.data.DeviceDataLoader.from_dataset(items, 2, progress=False)
            >>> [labels.tolist() for _, labels in loader]
            [[0, 1], [2, 3]]
        """
        device = options.get("device")
        stays = options.get("shard") or not options.get("resident", True)
        if device is not None and (stays or options.get("indices") is not None):
            device = "cpu"  # only some of the rows will move
        data = read_dataset(
            dataset, None if device is None else torch.device(device), progress, workers
        )
        return cls(data, batch_size, shuffle, **options)

    def __iter__(self) -> Iterator[Any]:
        return EpochIterator(self)

    @property
    def epoch(self) -> int:
        """The epoch of the batch last yielded, or the one that was set or restored since."""
        restored = self._cursor.rewound()
        is_midway = restored is not self._cursor and restored.start.batch < len(self)
        return (restored if is_midway else self._cursor).mark.epoch

    @property
    def end_of_dataloader(self) -> bool:
        """Whether the batch last yielded was the last of its epoch."""
        return self._cursor.mark.done == len(self)

    def stream(self) -> Stream:
        """Endless full batches, for a step that is compiled whole or captured in a CUDA graph.

        All streams of a loader share one position, which is separate from that of its epochs.
        `copy.copy(loader).stream()` has its own.

        Returns:
            A `Stream`, which continues after the last batch that any of them gave.

        Examples:
            >>> batches = tritonops.data.DeviceDataLoader(torch.arange(4), 3).stream()
            >>> [next(batches).tolist() for _ in range(2)]
            [[0, 1, 2], [3, 0, 1]]
        """
        return Stream(self)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next iteration. Naming a just-restored epoch keeps its position.

        Args:
            epoch: The epoch, counted from 0.

        Examples:
            >>> loader = tritonops.data.DeviceDataLoader(torch.arange(9), 9, shuffle=True)
            >>> (first,) = loader
            >>> loader.set_epoch(0)
            >>> next(iter(loader)).equal(first)
            True
        """
        self._name_epoch(whole_number("epoch", epoch, 0))

    def state_dict(self) -> dict[str, Any]:
        """The position after the batch last yielded, and that of the streams.

        It is the same on all ranks that share the rows. With another library's sampler that cannot
        repeat an epoch, it also holds this rank's rows. After `stream()` it synchronises with the
        GPU.

        Returns:
            A small dict of plain values, for `load_state_dict`.

        Examples:
            >>> loader = tritonops.data.DeviceDataLoader(torch.arange(6), 2)
            >>> _ = next(iter(loader))
            >>> loader.state_dict()["batch"]
            1
        """
        return write_state(self, self._stream_position())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration continue with the batch after the saved one.

        Checksums cover `indices`, row lengths, the sizes of a `Concat`'s parts and, with one rank,
        the rows of a list or a `SubsetRandomSampler`. They do not cover values, labels or a
        `WeightedSampler`'s weights. To continue with other rows on purpose, set `seed` and call
        `set_epoch` instead.

        Args:
            state: From a loader with the same fields, `indices`, `shuffle`, `drop_last`, `sampler`,
                `shard` and `batch_size * world_size`. Its seed replaces this loader's.

        Examples:
            >>> loader, resumed = (tritonops.data.DeviceDataLoader(np.arange(4), 2) for _ in "ab")
            >>> _ = next(iter(loader))
            >>> resumed.load_state_dict(loader.state_dict())
            >>> list(resumed)
            [tensor([2, 3])]
        """
        self._change(*read_state(self, state))

    @property
    def data(self) -> Any:
        """The fields as the loader holds them, to be saved or given to another loader."""
        return self._table.arguments()[0]

    @property
    def dataset(self) -> Table:
        """The rows of all ranks as a map-style dataset: converted, not augmented or transformed."""
        return self._table

    @property
    def sampler(self) -> RowSampler:
        """This rank's row numbers in the next epoch. It has a length and `set_epoch`."""
        in_order = not self.shuffle and self._sampler is None
        return SequentialRowSampler(self) if in_order else RowSampler(self)

    @property
    def batch_sampler(self) -> BatchSampler:
        """The row numbers of each batch. Iterating it counts as an epoch."""
        return BatchSampler(self)

    def collate_fn(self, items: Sequence[Any]) -> Any:
        """Join items of `dataset` into a batch as this loader would, `transform` included.

        Args:
            items: What `dataset` gave.

        Returns:
            The batch.

        Examples:
            >>> loader = tritonops.data.DeviceDataLoader(torch.arange(6), transform=torch.neg)
            >>> loader.collate_fn([loader.dataset[4], loader.dataset[1]])
            tensor([-4, -1])
        """
        if isinstance(items, BatchItems):
            return items.indices.epoch.take(items.indices.number)
        batch = self._table.collated(items, self.device)
        return self.transform(batch) if self.transform else batch

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """A `DataLoader` to Accelerate alone, whose `prepare` passes over anything else.

        Lightning would build a real one anew, with a sampler that deals the rows out once more.
        """
        asker = sys._getframe(1).f_globals.get("__name__")
        return DataLoader if asker == "accelerate.accelerator" else type(self)

    @property
    def _is_accelerate_prepared(self) -> bool:
        """Accelerate asks this as it prepares a loader, and then keeps the loader as it is."""
        self._accelerated = True
        return True

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, value: bool) -> None:
        self._accelerated = value

    @property
    def use_stateful_dataloader(self) -> bool:
        """Whether Accelerate's `save_state` and `load_state` keep this loader's state."""
        if not is_ranks_own(self):
            return True
        if self.shuffle or self._sampler is not None or any(self._table.augments):
            raise RuntimeError(
                "Accelerate keeps one state for all ranks, but this loader's is each rank's own; "
                "leave it out of prepare, and save its state_dict() on each rank"
            )
        return False

    def __getstate__(self) -> dict[str, Any]:
        return to_pickle(self, self._stream_position())

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        vars(self).update(from_pickle(pickled), _is_made=True)
