"""A loader's `sampler`, `batch_sampler` and `collate_fn`: the parts that trainers ask it for.

Trainers name the epoch through the samplers, and skip ahead by building a torch `DataLoader` from
the parts. Its batches are still one launch each, and move the loader's position.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

from torch.utils.data import Sampler, SequentialSampler

from tritonops._core.checks import whole_number
from tritonops.data._loader.cursor import Start
from tritonops.data._loader.epochs import Epochs
from tritonops.data._loader.iterator import EpochIterator
from tritonops.data._loader.order import chunk_batches


class TrainerEpoch(NamedTuple):
    """The epoch that a trainer last gave to the loader's sampler."""

    number: int  # as the trainer counts
    epoch: int  # the loader's own, with which it began
    limit: int  # how many batches the trainer took from the epoch before; 0 if unknown


def _follow(loader: Epochs, number: int) -> None:
    """Go to the start of a trainer's epoch `number`.

    The two counts of epochs can part. A trainer may pass over a short loader several times in one
    epoch, and Lightning skips a number when it resumes a run that `max_steps` ended.
    """
    number, batches = whole_number("epoch", number, 0), len(loader)
    start, mark, _ = loader._cursor
    last = TrainerEpoch(*loader._trainer or (start.epoch, start.epoch, 0))
    epoch = max(last.epoch + number - last.number, 0)
    if start.restored and number == last.number:
        return loader._go_to(start._replace(named=True), last)
    if start.awaited:  # only a trainer that resumes makes its iterator before it names the epoch
        if start.batch < batches and not 0 < last.limit == start.batch:
            return loader._go_to(start, last._replace(number=number))
        epoch = last.epoch + 1
    trainer = TrainerEpoch(number, epoch, (mark.done or last.limit) if loader._trainer else 0)
    loader._go_to(Start(epoch, 0, epoch + 1, awaited=start.awaited), trainer)


class RowSampler(Sampler[int]):
    """This rank's rows in the order of the loader's next iteration, which it does not begin."""

    def __init__(self, loader: Epochs) -> None:
        self._loader = loader

    def __len__(self) -> int:
        return self._loader._batching().own_rows

    def __iter__(self) -> Iterator[int]:
        order = self._loader._order(self._loader._upcoming().epoch)
        rows = order.batching.own_rows
        step = chunk_batches(order.batching) * order.batching.batch_size
        return chain.from_iterable(
            order.positions(start, min(step, rows - start)) for start in range(0, rows, step)
        )

    def set_epoch(self, epoch: int) -> None:
        _follow(self._loader, epoch)


class SequentialRowSampler(RowSampler, SequentialSampler):
    """Trainers tell by this base class that a loader does not shuffle."""


class BatchSampler(Sampler["BatchIndices"]):
    """The rows of each batch. Iterating it begins the loader's next epoch.

    It starts at the epoch's first batch even in a restored loader: whoever skips ahead counts from
    there. It has no `batch_size`, for lack of which Accelerate refuses to deal it out once more.
    """

    def __init__(self, loader: Epochs) -> None:
        self._loader = loader

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator["BatchIndices"]:
        epoch = EpochIterator(self._loader)
        epoch.begin()
        for number in range(epoch.batching.batches):
            yield BatchIndices(epoch, number)

    def set_epoch(self, epoch: int) -> None:
        _follow(self._loader, epoch)


class BatchIndices(Sequence[int]):
    """The rows of one batch. They leave the device only if someone looks at them."""

    def __init__(self, epoch: EpochIterator, number: int) -> None:
        self.epoch, self.number = epoch, number

    @cached_property
    def _rows(self) -> list[int]:
        return self.epoch.order.positions(*self.epoch.batching.span(self.number))

    def __len__(self) -> int:
        return self.epoch.batching.span(self.number)[1]

    def __getitem__(self, i: Any) -> Any:
        return self._rows[i]

    def items_of(self, dataset: Any) -> "BatchItems":
        return BatchItems(dataset, self)


class BatchItems(Sequence[Any]):
    """The items of one batch. They are read one by one only if someone looks at them."""

    def __init__(self, dataset: Any, indices: BatchIndices) -> None:
        self._dataset, self.indices = dataset, indices

    @cached_property
    def _items(self) -> Sequence[Any]:
        return self._dataset.__getitems__(list(self.indices))

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, i: Any) -> Any:
        return self._items[i]
