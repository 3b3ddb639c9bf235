"""One pass of a loader over an epoch."""

from typing import TYPE_CHECKING, Any, Self

import torch
from torch.compiler import is_dynamo_compiling
from torch.cuda import is_current_stream_capturing

from tritonops._ops.sampling.random import stream_key

if TYPE_CHECKING:
    from tritonops.data._loader import DeviceDataLoader

_CAPTURED = (
    "a loader's iterator counts its batches on the host, so a CUDA graph would repeat one for "
    "ever; take the batch before each replay, and copy it into the graph's inputs"
)


class EpochIterator:
    """The batches of one epoch.

    Its epoch is settled when the first batch is asked for, because trainers make iterators that
    they drop unread, and name the epoch after they made one. It is no generator, since one of
    those ends for good at the first exception, and so would cut its epoch short without a word.
    """

    def __init__(self, loader: "DeviceDataLoader") -> None:
        self._loader = loader
        self._on_gpu = loader.device.type == "cuda"
        self._begun = False
        self._number = 0  # of the next batch
        self._full = 0  # batches below this number are full, and lie in `_rows`

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if is_dynamo_compiling():  # a graph would hold the position as a constant
            return torch.compiler.disable(self.__next__)()
        if self._on_gpu and is_current_stream_capturing():
            raise RuntimeError(_CAPTURED)
        number = self._number
        if number >= self._full:
            return self._next_at_an_edge()
        loader, table, size = self._loader, self._table, self._size
        start = number * size - self._start
        rows = self._gather(table.fields, self._rows, start, size, table.text)
        batch = table.build(rows)
        if loader.transform:
            batch = self._transformed(batch)
        last = self._epoch, number + 1, self._origin
        # One line without a call, so that no interrupt can part the step from its batch.
        self._number, loader._last = number + 1, last; return batch  # fmt: skip  # noqa: E702

    def _next_at_an_edge(self) -> Any:
        """The first batch of the epoch or of a chunk, or one of the last, which may be short."""
        loader = self._loader
        before = loader._progress, loader._last, self._begun, self._number
        try:
            number = self._number if self._begun else self.begin()
            if number >= self.batching.batches:
                raise StopIteration
            return self.take(number)
        except StopIteration:
            raise
        except BaseException:
            self._full = 0
            loader._progress, loader._last, self._begun, self._number = before
            raise

    def begin(self) -> int:
        """Claim the loader's next epoch. Gives the number of the first batch that is due."""
        loader = self._loader
        progress = loader._upcoming()
        self.order = order = loader._order(progress.epoch)
        self.batching, self._table = order.batching, order.table
        self._epoch, self._size = progress.epoch, order.batching.batch_size
        self._origin = origin = loader._origin()._replace(batching=order.batching)
        # The clock's sign keeps this key apart from those of the epochs' orders.
        self._key = stream_key(stream_key(origin.seed, -2 - self._epoch), loader.rank)
        self._chunk: range | None = None  # the batches that `_gather` draws for
        loader._progress, loader._last = progress.begun(), (self._epoch, progress.batch, origin)
        self._begun, self._number = True, progress.batch
        return progress.batch

    def take(self, number: int) -> Any:
        """Any batch of this epoch, which becomes the one last yielded."""
        if self._on_gpu and is_current_stream_capturing():
            raise RuntimeError(_CAPTURED)
        table, (start, count) = self._table, self.batching.span(number)
        batches, self._start, self._rows = self.order.chunk(number)
        if batches != self._chunk:
            self._gather, self._chunk = table.gatherer(self._key, self._start), batches
        self._full = min(batches.stop, self.batching.full_batches)
        start -= self._start
        batch = table.build(self._gather(table.fields, self._rows, start, count, table.text))
        if self._loader.transform:
            batch = self._transformed(batch)
        self._number, self._loader._last = number + 1, (self._epoch, number + 1, self._origin)
        return batch

    def _transformed(self, batch: Any) -> Any:
        transform: Any = self._loader.transform
        try:
            return transform(batch)
        except StopIteration as error:  # the caller would take it for the end of the epoch
            raise RuntimeError("transform raised StopIteration") from error
