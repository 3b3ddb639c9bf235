"""Batches of data that stays on the host: a thread gathers their rows ahead, and uploads them.

A batch has a *slot*: pinned memory, its twin on the device, and two events. The reader waits until
the slot's last upload has left the pinned memory, and its stream waits until the slot's last batch
has been read from the device. The caller's stream waits for the upload.

The reader and the finalizers run at any moment, so all their calls to CUDA are `in_background`.
"""

import mmap
import os
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache
from math import prod
from typing import Any

import torch
from torch import Tensor

from tritonops._core.layout import dense
from tritonops._runtime.streams import in_background
from tritonops._tensors.static import static_tensor
from tritonops.data._loader.order import Order
from tritonops.data._loader.sources import Source, read_rows
from tritonops.data._loader.table import Table

_HOST = torch.device("cpu")


class _Buffer:
    """Room for one tensor of a slot, on the host and on the device.

    It pins memory of its own, as torch would round the size up and never give it back.
    """

    def __init__(self, like: Source, rows: int, device: torch.device, events: Any) -> None:
        layout = dense((rows, *like.shape[1:]), like.dtype, _HOST)
        size = prod(layout.shape) * like.dtype.itemsize
        if device.type == "cuda" and size:
            self.host = torch.frombuffer(mmap.mmap(-1, size), dtype=like.dtype).view(layout.shape)
            runtime: Any = torch.cuda.cudart()
            torch.cuda.check_error(runtime.cudaHostRegister(self.host.data_ptr(), size, 0))
            weakref.finalize(self, _unpin, self.host, device, events, os.getpid()).atexit = False
        else:
            self.host = static_tensor(layout)
        self.moved = (
            self.host if device.type == "cpu" else static_tensor(layout._replace(device=device))
        )


def _unpin(host: Tensor, device: torch.device, events: Any, process: int) -> None:
    """Before either side of a buffer is freed."""
    if os.getpid() == process:  # a forked one may not use CUDA
        runtime: Any = torch.cuda.cudart()
        with in_background(device):
            try:
                for event in events:
                    event.synchronize()
            finally:
                runtime.cudaHostUnregister(host.data_ptr())


@cache
def _reader_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all epochs, since torch reuses memory only on the stream that it was allocated on.

    Torch hands out the same few streams in turn. One of high priority is seldom captured on.
    """
    return torch.cuda.Stream(device, priority=-1)


class _Slot:
    def __init__(self, device: torch.device, stream: Any) -> None:
        self._device, self._stream, self._buffers = device, stream, dict[int, _Buffer]()
        self.uploaded, self.read = (stream and torch.cuda.Event() for _ in range(2))

    def fill(self, table: Table, rows: Tensor) -> list[Tensor]:
        """In the reader: the table's tensors for just these rows, with unused rows after them."""
        taken: list[tuple[Tensor, _Buffer]] = []

        def take(source: Source, rows: Tensor, lengths: Tensor | None = None) -> Tensor:
            count = len(rows) if lengths is None else int(lengths.sum())
            buffer = self._buffers.get(len(taken))
            if buffer is None or len(buffer.host) < count:
                # Room to spare where the size varies, so that the prepared call still fits.
                room = count if lengths is None else count + count // 4 + 1
                buffer = _Buffer(source, room, self._device, (self.uploaded, self.read))
                self._buffers[len(taken)] = buffer
            read_rows(part := buffer.host[:count], source, rows, lengths)
            taken.append((part, buffer))
            return part

        def buffer_of(tensor: Tensor) -> _Buffer:
            if not any(part is tensor for part, _ in taken):
                tensor = take(tensor, torch.arange(len(tensor), device=_HOST))
            return next(buffer for part, buffer in taken if part is tensor)

        with ExitStack() as stack:
            if self._stream:
                stack.enter_context(in_background(self._device))
                stack.enter_context(torch.cuda.stream(self._stream))
                self.uploaded.synchronize()
            buffers = [buffer_of(x) for own in table.subsets(rows, take) for x in own]
            if self._stream:
                self._stream.wait_event(self.read)
            for part, buffer in taken:
                if buffer.moved is not buffer.host:
                    buffer.moved[: len(part)].copy_(part, non_blocking=bool(self._stream))
            if self._stream:
                self.uploaded.record(self._stream)
        return [buffer.moved for buffer in buffers]


class Prefetcher:
    """For one epoch. Once it is dropped its thread ends, after the batch that it has begun."""

    def __init__(self, order: Order, device: torch.device, ahead: int) -> None:
        self._order, self._device, self._process = order, device, -1
        self._count = min(ahead + 1, order.batching.batches)

    def _start(self) -> None:
        stream = _reader_stream(self._device) if self._device.type == "cuda" else None
        self._slots = [_Slot(self._device, stream) for _ in range(self._count)]
        self._reader = ThreadPoolExecutor(1, "tritonops-reader")
        weakref.finalize(self, self._reader.shutdown, wait=False, cancel_futures=True)
        self._pending: dict[int, Future[list[Tensor]]] = {}
        self._process = os.getpid()

    def _ask(self, number: int) -> None:
        """Have the reader work on this batch and those that follow it."""
        order, slots = self._order, self._slots
        wanted = range(number, min(number + self._count, order.batching.batches))
        pending = self._pending = {n: self._pending[n] for n in wanted if n in self._pending}
        for n in wanted:
            if n not in pending:
                pending[n] = self._submit(slots[n % len(slots)].fill, order.table, order.rows(n))

    def _submit(self, *work: Any) -> Future[list[Tensor]]:
        try:
            return self._reader.submit(*work)
        except RuntimeError:  # Python shuts its pools once the main thread has ended
            self._reader.shutdown()
        future = Future[list[Tensor]]()
        try:
            future.set_result(work[0](*work[1:]))
        except Exception as error:
            future.set_exception(error)
        return future

    def read(self, number: int, gather: Callable[..., Any], rest: Any) -> list[Tensor]:
        """`gather(tensors, *rest)`, where the tensors hold just the batch's rows, on the device."""
        if self._process != os.getpid():  # a fork leaves the thread behind
            self._start()
        if number not in self._pending:
            self._ask(number)
        if self._pending[number].exception():
            self._pending.pop(number).result()  # it raises, and the next call reads the batch anew
        tensors, slot = self._pending[number].result(), self._slots[number % self._count]
        if not slot.uploaded:
            batch = gather(tensors, *rest)
        else:
            stream = torch.cuda.current_stream(self._device)
            stream.wait_event(slot.uploaded)
            try:
                batch = gather(tensors, *rest)
            finally:
                slot.read.record(stream)
        # The slot is free again. Woken earlier, the reader would keep Python's lock from `gather`.
        self._ask(number + 1)
        return batch
