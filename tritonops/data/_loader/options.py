"""Changing a loader that exists: each option takes effect, on its streams too, or is refused."""

from dataclasses import replace
from typing import Any, Self

import torch

from tritonops._core.checks import whole_number
from tritonops._ops.sampling.random import resolve_seed
from tritonops._runtime.atomic import commit
from tritonops.data._loader.cursor import Cursor
from tritonops.data._loader.epochs import Epochs
from tritonops.data._loader.ranks import place_in_world
from tritonops.data._loader.stream_reader import StreamPosition, StreamReader

MOST_PREFETCH = 10_000  # each batch ahead holds pinned and device memory
_ANY_TIME = {"batch_size", "drop_last", "transform", "seed", "prefetch"}
_BETWEEN_EPOCHS = {"shuffle", "rank", "world_size"}
_ONLY_AT_FIRST = {
    *("data", "device", "convert", "augment", "indices", "shard", "sampler", "ragged", "resident"),
    *("dataset", "batch_sampler", "collate_fn", "generator"),  # these and the next are torch's
    *("num_workers", "prefetch_factor", "persistent_workers", "worker_init_fn", "pin_memory"),
}


class Options(Epochs):
    """The base of `DeviceDataLoader` that keeps its options and its streams in agreement."""

    _is_made = False
    _stream_reader: StreamReader | None = None  # from the first `stream()` on

    def __setattr__(self, name: str, value: Any) -> None:
        if name[0] == "_" or not self._is_made:
            super().__setattr__(name, value)
        elif name in _ANY_TIME or name in _BETWEEN_EPOCHS:
            self._set_option(name, checked_option(name, value, self._sampler))
        elif name not in _ONLY_AT_FIRST:
            super().__setattr__(name, value)
        elif name != "device" or torch.empty(0, device=value).device != self.device:
            raise AttributeError(
                f"{name} cannot be set on a {type(self).__name__} that exists; make a new one, "
                "which does not copy data that is on the device"
            )

    def __copy__(self) -> Self:
        """It shares the data on the device, and has positions of its own."""
        cursor = Cursor(self._cursor.start, replace(self._cursor.mark), self._cursor.listed)
        stream = self._stream_position()
        return self._with({"_cursor": cursor, "_stream_reader": None, "_stream_at": stream})

    def _with(self, changes: dict[str, Any]) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self), **changes)
        return other

    def _set_option(self, name: str, value: Any) -> None:
        changes, stream = {name: value}, None
        if name in ("rank", "world_size"):
            rank, world_size = self._place or self._place_in_world()
            if name == "rank":
                changes = {"_place": (value, world_size)}
            else:
                changes = {"_place": (rank, place_in_world(0, value, len(self._table))[1])}
        if name in _BETWEEN_EPOCHS and self._is_midway() and value != getattr(self, name):
            raise RuntimeError(
                f"{name} cannot change in mid-epoch, where a state would name other rows; finish "
                "the epoch, or call set_epoch with the next one first"
            )
        if name == "seed":
            changes["_seed_is_local"] = False
            if stream := self._stream_position():
                stream = stream._replace(seed=value)
        elif name in ("drop_last", "world_size") and self._cursor.start.restored:
            start = self._cursor.start
            if start.batch >= len(self) and not self._lists_rows:  # a finished epoch stays so
                changed = self._with(changes)
                batches = changed._batching_for(0, (changed._place or (0, 1))[1]).batches
                changes["_cursor"] = Cursor.at(start._replace(batch=batches))
        elif name == "batch_size":
            if not self._lists_rows:
                self._with(changes)._batching()  # a sampler may refuse the size
            cursor = self._cursor._replace(peek=None)
            if (start := cursor.start).restored:
                start = start._replace(batch=self._recounted(start.batch, self._batching(), value))
                cursor = Cursor.at(start, self._cursor.listed)
            changes["_cursor"] = cursor
            if self._stream_at and not self._stream_reader:
                seed, step = self._stream_at
                stream = StreamPosition(seed, step * self.batch_size // value)
        self._change(changes, stream)

    def _is_midway(self) -> bool:
        start, mark = self._cursor.start, self._cursor.mark
        if self._cursor.is_open and mark.origin:
            return mark.done < mark.origin.batching.batches
        return start.restored and 0 < start.batch < len(self)

    def _change(self, changes: dict[str, Any], stream: StreamPosition | None) -> None:
        """Set attributes and the streams' position, all or none."""
        writes: list[tuple[Any, ...]] = []
        if self._stream_reader:
            changed = self._with(changes)
            changed._agreed_seed()
            writes, changes = self._stream_reader.following(changed, stream), vars(changed)
        elif stream:
            changes = changes | {"_stream_at": stream}
        commit([*writes, (vars(self).update, changes)])

    def _own_stream_reader(self) -> StreamReader:
        if self._stream_reader is None:
            self._stream_reader = StreamReader(self, self._stream_position())
        elif (
            self._stream_reader.options.world_size != self.world_size
        ):  # the process group has started
            position = self._stream_reader.position()._replace(seed=self._agreed_seed())
            self._change({}, position._replace(step=position.step // self.world_size))
        return self._stream_reader

    def _stream_position(self) -> StreamPosition | None:
        """Synchronises with the GPU if there has been a stream."""
        if self._stream_reader:
            return self._stream_reader.position()
        return StreamPosition(*self._stream_at) if self._stream_at else None


def checked_option(name: str, value: Any, sampler: Any) -> Any:
    if name == "shuffle" and value and sampler is not None:
        raise ValueError("sampler and shuffle=True exclude each other; give one of them")
    if name in ("shuffle", "drop_last"):
        return bool(value)
    if name == "transform":
        if value is not None and not callable(value):
            raise TypeError(f"transform is a {type(value).__name__}; give a function of a batch")
        return value
    if name == "seed":
        return resolve_seed(whole_number(name, value, -(2**63), 2**64))
    most = MOST_PREFETCH if name == "prefetch" else 2**63 - 1
    return whole_number(name, value, int(name != "rank"), most)
