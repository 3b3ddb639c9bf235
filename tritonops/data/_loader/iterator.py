"""One pass of a loader over an epoch."""

from typing import Any, Self
from weakref import finalize, ref

import numpy as np
import torch
from torch.compiler import is_dynamo_compiling
from torch.cuda import is_current_stream_capturing

from tritonops._ops.images.recipe import statistics_on
from tritonops._ops.sampling.random import stream_key
from tritonops._runtime.streams import SharedWithStreams
from tritonops._runtime.upload import upload
from tritonops.data._loader import accelerate
from tritonops.data._loader.cursor import Cursor, Mark, OrderSource, Peek, Start
from tritonops.data._loader.epochs import Epochs
from tritonops.data._loader.prefetch import Prefetcher

_CAPTURED = (
    "a loader's iterator counts its batches on the host, so a CUDA graph would repeat one for "
    "ever; use loader.stream(), whose position is on the device"
)


class EpochIterator:
    """The batches of one epoch.

    Its epoch is settled when the first batch is asked for, because trainers make iterators that
    they drop unread, and name the epoch after they made one. It is no generator, since one of
    those ends for good at the first exception, and so would cut its epoch short without a word.

    One that takes a single batch may be just a peek at the data. So that batch leaves the way back
    to a restored position, and to that of another iterator which is still open.
    """

    remainder = 0  # for Accelerate: no batch is padded with repeated rows

    _on_gpu = False
    _prefetcher: Prefetcher | None = None  # if the data stays on the host
    _mark = Mark()  # the iterator gets its own when it begins

    def __init__(self, loader: Epochs) -> None:
        self._loader, self._on_gpu = loader, loader.device.type == "cuda"
        self._full = 0  # batches below this number are full, and lie in `_rows`

    def __iter__(self) -> Self:
        return self

    @property
    def end_of_dataloader(self) -> bool:
        return self._mark.done == self.batching.batches

    def __next__(self) -> Any:
        if is_dynamo_compiling():  # a graph would hold the position as a constant
            return torch.compiler.disable(self.__next__)()
        if self._on_gpu and is_current_stream_capturing():
            raise RuntimeError(_CAPTURED)
        loader, mark = self._loader, self._mark
        if mark.done >= self._full or loader._cursor.mark is not mark:
            return self._next_at_an_edge()
        batch = self._read(mark.done, mark.done * self._size - self._start, self._size)
        mark.done += 1
        return batch

    def _next_at_an_edge(self) -> Any:
        """The first batch of the epoch or of a chunk, or one of the last, which may be short."""
        loader = self._loader
        before = loader._cursor, self._mark
        try:
            is_first = not self._mark.origin
            number = self.begin() if is_first else self._mark.done
            if number >= self.batching.batches:
                self.stop()
                raise StopIteration
            batch = self.take(number)
            if is_first and (before[0].start.restored or before[0].peek or before[0].reader):
                self._allow_for_a_peek(before[0])
            return batch
        except StopIteration:
            raise
        except BaseException:  # the rows that a sampler has given are kept
            cursor = before[0]._replace(listed=loader._cursor.listed)
            loader._cursor, self._mark, self._full = cursor, before[1], 0
            raise

    def _allow_for_a_peek(self, before: Cursor) -> None:
        loader, mark, restored = self._loader, self._mark, before.rewound()
        if restored.start.restored:
            # Only once, or a loop of `next(iter(loader))` would get one batch for ever.
            is_midway = mark.epoch == restored.start.epoch and mark.done < self.batching.batches
            peek = Peek(restored, mark.done, is_midway and not before.peeked)
            loader._cursor = loader._cursor._replace(peek=peek)
        if before.is_open:
            finalize(self, _forget_peek, ref(loader), before, mark, mark.done).atexit = False

    def stop(self) -> None:
        """The epoch has no batch left."""
        loader, self._prefetcher = self._loader, None
        if (cursor := loader._cursor).mark is self._mark:
            vars(loader)["_cursor"] = Cursor(cursor.start, cursor.mark, cursor.listed)
        if loader._accelerated:
            accelerate.leave(self)

    def begin(self) -> int:
        """Claim the loader's next epoch. Gives the number of the first batch that is due."""
        loader, start = self._loader, self._loader._upcoming()
        if loader._cursor.is_open and not start.restored:  # each peek gets another batch
            start = Start(start.epoch + loader._peeks, 0, start.following + loader._peeks)
        self.order = order = loader._order(start.epoch)
        self.batching, self._table = order.batching, order.table
        self._device = self._table.upload_to or self._table.device
        self._prefetcher = None
        self._size, listed = order.batching.batch_size, loader._cursor.listed
        # The clock's sign keeps this key apart from those of the epochs' orders.
        self._key = stream_key(stream_key(loader.seed, -2 - start.epoch), loader.rank)
        self._chunk: range | None = None  # the batches that `_generator` draws for
        mark = Mark(start.epoch, start.batch, OrderSource(loader.seed, listed, order.batching))
        vars(loader)["_cursor"], self._mark = Cursor(start.after(), mark, listed), mark
        if loader._accelerated:
            accelerate.join(self)
        return start.batch

    def take(self, number: int) -> Any:
        """Any batch of this epoch, which becomes the one last yielded."""
        if self._on_gpu and is_current_stream_capturing():
            raise RuntimeError(_CAPTURED)
        if self._table.upload_to and not self._prefetcher:
            self._prefetcher = Prefetcher(self.order, self._device, self._loader.prefetch)
        loader, table, (start, count) = self._loader, self._table, self.batching.span(number)
        batches, first, rows = self.order.chunk(number)
        if batches != self._chunk:
            self._chunk, self._generator = None, None
            if any(table.augments):
                rng_state = torch.tensor([self._key, first], device="cpu")
                self._generator = upload(rng_state, self._device, "the seed")
            if table.measures or table.upload_to:
                starts = [self.batching.start(each) - first for each in batches]
            self._sizes = table.measure(rows, starts) if table.measures else None
            if table.upload_to:  # each batch's rows come by themselves, and in order
                places = np.arange(len(rows)) - np.repeat(starts, np.diff([*starts, len(rows)]))
                rows = upload(torch.from_numpy(places), self._device, "the order of rows")
            self._shared = SharedWithStreams(rows, self._generator) if self._on_gpu else None
            self._start, self._rows, self._first, self._chunk = first, rows, batches.start, batches
        self._full = min(batches.stop, self.batching.full_batches)
        batch = self._read(number, start - self._start, count)
        mark = Mark(self._mark.epoch, number + 1, self._mark.origin)
        cursor = Cursor(loader._cursor.start, mark, loader._cursor.listed, ref(self))
        vars(loader)["_cursor"], self._mark = cursor, mark
        return batch

    def _read(self, number: int, start: int, count: int) -> Any:
        table, transform = self._table, self._loader.transform
        if self._shared:
            self._shared.before_reading()
        means = table.statistics and statistics_on(self._device, table.statistics)
        sizes = self._sizes and self._sizes[number - self._first]
        if self._prefetcher:
            rest = self._rows, start, count, table.text, means, self._generator, table.kinds, sizes
            outs = self._prefetcher.read(number, table.gather, rest)
        else:
            outs = table.gather(
                table.tensors, self._rows, start, count,
                table.text, means, self._generator, table.kinds, sizes,
            )  # fmt: skip
        batch = table.build(outs, sizes) if sizes else table.build(outs)
        return transformed(transform, batch) if transform else batch


def _forget_peek(owner: ref[Epochs], before: Cursor, mark: Mark, done: int) -> None:
    """Once an iterator is dropped: put the loader back, if nothing has moved it since."""
    loader = owner()
    if loader is not None and loader._cursor.mark is mark and mark.done == done:
        vars(loader).update(_cursor=before, _peeks=loader._peeks + 1)


def transformed(transform: Any, batch: Any) -> Any:
    try:
        return transform(batch)
    except StopIteration as error:  # the caller would take it for the end of the epoch
        raise RuntimeError("transform raised StopIteration") from error
