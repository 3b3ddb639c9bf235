"""A loader's options, ranks and position, and the order of rows that follows from them."""

from collections.abc import Callable, Iterator, Sized
from typing import Any

import torch

from tritonops.data._loader.batching import Batching, recounted
from tritonops.data._loader.checksums import sample_checksum, with_checksums
from tritonops.data._loader.cursor import Cursor, SamplerRows, Start
from tritonops.data._loader.indices import can_repeat, check_ranks, epoch_of, read_sampler
from tritonops.data._loader.lengths import LengthSampler, order_by_length
from tritonops.data._loader.order import Order, drawn_order, listed_order, plain_order
from tritonops.data._loader.rank_data import RankData, make_rank_data
from tritonops.data._loader.ranks import first_ranks_seed, in_group, place_in_world
from tritonops.data._loader.samplers import DeviceSampler
from tritonops.data._loader.table import Table


class Epochs:
    """The base of `DeviceDataLoader`: all that its iterators, streams and samplers work on.

    Attributes that change together are set through `vars`, so that no interrupt comes between them.
    """

    batch_size: int
    shuffle: bool
    drop_last: bool
    transform: Callable[[Any], Any] | None
    device: torch.device
    seed: int
    _table: Table
    _sampler: Any
    _shard: bool
    _resident: bool
    _made_early: bool  # before the process group, and with no rank given
    _place: tuple[int, int] | None  # the rank and the world size, once they are known
    _seed_is_local: bool  # it was drawn here, and the ranks have yet to agree on one
    _sampler_epoch: int | None  # of a sampler that is not ours, as this loader left it
    _cursor = Cursor.at(Start())
    _trainer: tuple[int, ...] | None = None  # belongs to `trainers.py`
    _rank_data: RankData | None = None
    _checksums: dict[str, str] | None = None  # older pickles have none
    _peeks = 0  # batches that were peeked at while an epoch was open
    _accelerated = False  # Accelerate has prepared it
    _stream_at: tuple[int, int] | None = None  # the streams' seed and step, until there is one
    prefetch = 2

    def __len__(self) -> int:
        return self._batching().batches

    @property
    def rank(self) -> int:
        """This process among those that share the rows."""
        return self._place_in_world()[0]

    @property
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
        start, listed = self._cursor.start, self._cursor.listed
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
        self._follow_sampler()
        batches = len(self)  # first, since joining the process group moves the cursor
        cursor = self._cursor
        repeats = cursor.peeked and cursor.peeked.repeats
        return (cursor.rewound() if repeats else cursor).start.upcoming(batches)

    def _follow_sampler(self) -> None:
        """An epoch that the user gave to a sampler which is not ours becomes the loader's."""
        told, start = epoch_of(self._sampler), self._cursor.start
        if told is None or told == self._sampler_epoch:
            return
        if start.restored and told not in (start.epoch, start.following):
            raise ValueError(
                f"sampler was set to epoch {told}, but the loader was restored to epoch "
                f"{start.epoch}; call set_epoch on the loader to say which is meant"
            )
        self._name_epoch(told)

    def _name_epoch(self, epoch: int) -> None:
        start = self._cursor.rewound().start
        if start.restored and epoch == start.epoch:
            self._go_to(start._replace(named=True), self._trainer)
        else:
            self._go_to(Start(epoch, 0, epoch + 1), None)

    def _order(self, epoch: int) -> Order:
        seed, rank_data = self._agreed_seed(), self._own_rank_data()
        if self._sampler is None:
            return plain_order(rank_data, self._batching(), self.shuffle, seed, epoch)
        if isinstance(self._sampler, LengthSampler):
            return order_by_length(rank_data, self._batching(), self._sampler, seed, epoch)
        if not self._lists_rows:
            if not len(self):
                raise ValueError(
                    f"the epoch is empty: sampler has too few rows for {self.world_size} batch(es) "
                    f"of {self.batch_size}; lower batch_size, or use stream()"
                )
            return drawn_order(rank_data, self._batching(), self._sampler, seed, epoch)
        rows = self._read_sampler(epoch).rows
        return listed_order(
            rank_data, Batching(len(rows), self.batch_size, self.drop_last, 0, 1), rows
        )

    def _read_sampler(self, epoch: int) -> SamplerRows:
        """Once for an epoch, even if its first batch fails or a trainer looks at its rows."""
        listed = self._cursor.listed
        if listed is None or listed.epoch != epoch:
            try:
                listed = SamplerRows(epoch, read_sampler(self._sampler, epoch, len(self._table)))
            finally:
                self._sampler_epoch = epoch_of(self._sampler)
            check_ranks(self._sampler, len(listed.rows), len(self._table), self.world_size)
            self._cursor = self._cursor._replace(listed=listed)
        return listed

    def _own_rank_data(self) -> RankData:
        """With `shard`, it is made anew when a state brings another seed or the ranks appear."""
        split = (self.seed, self.rank, self.world_size)
        sharded = self._shard and self.world_size > 1
        if self._rank_data is None or self._rank_data.split != (split if sharded else None):
            self._rank_data = None  # the device may not hold two
            by = (self._batching(), self.seed) if sharded else None
            self._rank_data = make_rank_data(
                self._table, self._sampler, self.device, self._resident, by
            )
        return self._rank_data

    def _place_in_world(self) -> tuple[int, int]:
        """A loader that was made before the process group joins it at the first chance."""
        if self._place is None and in_group():
            place, cursor = place_in_world(None, None, len(self._table)), self._cursor
            if not self._lists_rows:
                alone, ours = self._batching_for(0, 1), self._batching_for(*place)
                counts = cursor.start.batch, cursor.mark.done
                cursor = cursor.recounted(*(recounted(n, alone, ours) for n in counts))
            vars(self).update(_place=place, _cursor=cursor)
        rank, world_size = self._place or (0, 1)
        if rank >= world_size:  # they are set one by one
            raise ValueError(f"rank is {rank}; it must be below world_size, which is {world_size}")
        return rank, world_size

    def _agreed_seed(self) -> int:
        if self._seed_is_local and self.world_size > 1:
            seed = first_ranks_seed(self.seed, self.world_size, self.device, self._shared_data)
            vars(self).update(seed=seed, _seed_is_local=False)
        return self.seed

    def _shared_data(self) -> Any:
        """What ranks must have alike, if the loader deals the rows to them."""
        if self._lists_rows:
            return None
        return self._table.describe(), self._checksums, sample_checksum(self._table)

    def _go_to(self, start: Start, trainer: tuple[int, ...] | None) -> None:
        keeps_rows = start.restored or isinstance(self._sampler, Iterator)
        cursor = Cursor.at(start, self._cursor.rewound().listed if keeps_rows else None)
        vars(self).update(_cursor=cursor, _trainer=trainer, _sampler_epoch=epoch_of(self._sampler))

    def _setup(self) -> dict[str, Any]:
        setup: dict[str, Any] = self._table.describe()
        if self._sampler is not None:
            setup["sampler"] = "an iterable" if self._lists_rows else self._sampler._describe()
        setup = with_checksums(setup, self._checksums)
        if self._lists_rows and self.world_size > 1:  # each rank has other rows, and one state
            setup["sampler"] = "an iterable"
        setup |= {x: getattr(self, x) for x in ("batch_size", "shuffle", "drop_last", "world_size")}
        return setup | {"shard": True} if self._shard else setup
