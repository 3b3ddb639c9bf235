"""A loader's options, ranks and position, and the order of rows that follows from them."""

import warnings
from collections.abc import Callable, Iterator, Sized
from dataclasses import replace
from typing import Any, Generic, Self, TypeVar

import torch

from tritonops._core.checks import whole_number
from tritonops.data._loader.batching import Batching, recounted
from tritonops.data._loader.cursor import Cursor, Listed, Start
from tritonops.data._loader.indices import (
    can_repeat,
    check_epoch,
    check_ranks,
    epoch_of,
    read_sampler,
)
from tritonops.data._loader.lengths import LengthSampler, order_by_length
from tritonops.data._loader.order import Order, drawn_order, listed_order, plain_order
from tritonops.data._loader.ranks import first_ranks_seed, in_group, place_in_world
from tritonops.data._loader.samplers import DeviceSampler
from tritonops.data._loader.share import Share, own_share, whole_share
from tritonops.data._loader.table import Table

T = TypeVar("T")


class assignable(Generic[T]):
    """A property that gives way to an attribute of the same name, so that it can be assigned."""

    def __init__(self, getter: Callable[[Any], T]) -> None:
        self._getter, self.__doc__ = getter, getter.__doc__

    def __get__(self, instance: Any, owner: Any = None) -> T:
        return self if instance is None else self._getter(instance)  # type: ignore[return-value]


class Epochs:
    """The base of `DeviceDataLoader`: all that its iterators, streams and samplers work on.

    Attributes that change together are set through `vars`, so that no interrupt comes between them.
    """

    shuffle: bool
    drop_last: bool
    transform: Callable[[Any], Any] | None
    device: torch.device
    seed: int
    _table: Table
    _sampler: Any
    _shard: bool
    _made_early: bool  # before the process group, and with no rank given
    _place: tuple[int, int] | None  # the rank and the world size, once they are known
    _seed_is_local: bool  # it was drawn here, and the ranks have yet to agree on one
    _sampler_epoch: int | None  # of a sampler that is not ours, as this loader left it
    _cursor = Cursor.at(Start())
    _trainer: tuple[int, ...] | None = None  # belongs to `trainers.py`
    _share: Share | None = None
    _resident = True
    prefetch = 2

    def __len__(self) -> int:
        return self._batching().batches

    def __copy__(self) -> Self:
        """It shares the data on the device, and has a position of its own."""
        other, cursor = object.__new__(type(self)), self._cursor
        vars(other).update(vars(self), _cursor=cursor._replace(mark=replace(cursor.mark)))
        return other

    @property
    def batch_size(self) -> int:
        """The most rows in a batch. A new value holds from the next iteration on."""
        return vars(self)["batch_size"]

    @batch_size.setter
    def batch_size(self, value: int) -> None:
        size = whole_number("batch_size", value, 1)
        if self._cursor.start.restored:
            batching, start = self._batching(), self._cursor.start
            start = start._replace(batch=self._recounted(start.batch, batching, size))
            vars(self).update(batch_size=size, _cursor=Cursor.at(start, self._cursor.listed))
        vars(self)["batch_size"] = size

    @assignable
    def rank(self) -> int:
        """This process among those that share the rows."""
        return self._place_in_world()[0]

    @assignable
    def world_size(self) -> int:
        """The number of processes that share the rows."""
        return self._place_in_world()[1]

    @property
    def _lists_rows(self) -> bool:
        """Whether the sampler is an iterable, whose rows are all this rank's."""
        return self._sampler is not None and not isinstance(self._sampler, DeviceSampler)

    def _batching(self) -> Batching:
        if not self._lists_rows:
            return self._batching_for(self.rank, self.world_size)
        # A sampler's length may depend on its epoch, which it is told only when it is read.
        start, _, listed = self._cursor
        exact = start.restored and (listed or can_repeat(self._sampler))
        if isinstance(self._sampler, Sized) and not exact:
            rows = len(self._sampler)
        else:
            rows = len((listed or self._read_sampler(start.epoch)).rows)
        return Batching(rows, self.batch_size, self.drop_last, 0, 1)

    def _batching_for(self, rank: int, world_size: int) -> Batching:
        plain = Batching(len(self._table), self.batch_size, self.drop_last, rank, world_size)
        return plain if self._sampler is None else self._sampler._batching(plain)

    def _recounted(self, batch: int, old: Batching, size: int) -> int:
        """A count of batches as that for another batch size."""
        new = old._replace(batch_size=size, drop_last=self.drop_last)
        if old.starts is not None:
            new = self._sampler._batching(new._replace(rows=len(self._table), starts=None))
        return recounted(batch, old, new)

    def _upcoming(self) -> Start:
        batches = len(self)  # first, since joining the process group moves the cursor
        return self._cursor.start.upcoming(batches)

    def _order(self, epoch: int) -> Order:
        seed, share = self._agreed_seed(), self._own_share()
        if self._sampler is None:
            return plain_order(share, self._batching(), self.shuffle, seed, epoch)
        if isinstance(self._sampler, LengthSampler):
            return order_by_length(share, self._batching(), self._sampler, seed, epoch)
        if not self._lists_rows:
            if not len(self):
                warnings.warn(
                    f"the epoch is empty: sampler has too few rows for {self.world_size} batch(es) "
                    f"of {self.batch_size}; lower batch_size, or use stream()",
                    stacklevel=2,
                )
            return drawn_order(share, self._batching(), self._sampler, seed, epoch)
        rows = self._read_sampler(epoch).rows
        return listed_order(share, Batching(len(rows), self.batch_size, self.drop_last, 0, 1), rows)

    def _read_sampler(self, epoch: int) -> Listed:
        """Once for an epoch, even if its first batch fails or a trainer looks at its rows."""
        start, _, listed = self._cursor
        if listed is None or listed.epoch != epoch:
            due = start.following if start.restored else epoch
            check_epoch(self._sampler, epoch, expected=(due, self._sampler_epoch))
            listed = Listed(epoch, read_sampler(self._sampler, epoch, len(self._table)))
            check_ranks(self._sampler, len(listed.rows), len(self._table), self.world_size)
            cursor = self._cursor._replace(listed=listed)
            vars(self).update(_cursor=cursor, _sampler_epoch=epoch_of(self._sampler))
        return listed

    def _own_share(self) -> Share:
        """With `shard`, it is made anew when a state brings another seed or the ranks appear."""
        split = (self.seed, self.rank, self.world_size)
        sharded = self._shard and self.world_size > 1
        if self._share is None or self._share.split != (split if sharded else None):
            self._share = None  # the device may not hold two
            source = self._table, self._sampler, self.device, self._resident
            self._share = (
                own_share(*source, self._batching(), self.seed) if sharded else whole_share(*source)
            )
        return self._share

    def _place_in_world(self) -> tuple[int, int]:
        """A loader that was made before the process group joins it at the first chance."""
        if self._place is None and in_group():
            place, cursor = place_in_world(None, None, len(self._table)), self._cursor
            if not self._lists_rows:
                alone, ours = self._batching_for(0, 1), self._batching_for(*place)
                counts = cursor.start.batch, cursor.mark.done
                cursor = cursor.recounted(*(recounted(n, alone, ours) for n in counts))
            vars(self).update(_place=place, _cursor=cursor)
        return self._place or (0, 1)

    def _agreed_seed(self) -> int:
        if self._seed_is_local and self.world_size > 1:
            seed = first_ranks_seed(self.seed, self.world_size, self.device)
            vars(self).update(seed=seed, _seed_is_local=False)
        return self.seed

    def _go_to(self, start: Start, trainer: tuple[int, ...] | None) -> None:
        keeps_rows = start.restored or isinstance(self._sampler, Iterator)
        cursor = Cursor.at(start, self._cursor.listed if keeps_rows else None)
        vars(self).update(_cursor=cursor, _trainer=trainer)

    def _setup(self) -> dict[str, Any]:
        options = ("batch_size", "shuffle", "drop_last", "world_size")
        setup = self._table.describe() | {name: getattr(self, name) for name in options}
        if self._sampler is not None:
            setup["sampler"] = "an iterable" if self._lists_rows else self._sampler._describe()
        return setup | {"shard": True} if self._shard else setup
