"""How many rows a rank gets in an epoch, and where its batches start."""

from typing import NamedTuple


class Batching(NamedTuple):
    """How the rows of an epoch are dealt to ranks, and cut into batches."""

    rows: int  # of all ranks together
    batch_size: int
    drop_last: bool
    rank: int
    world_size: int

    @property
    def own_rows(self) -> int:
        return len(range(self.rank, self.rows, self.world_size))

    @property
    def batches(self) -> int:
        """The same number on every rank."""
        step = self.world_size * self.batch_size
        if self.drop_last:
            return self.rows // step
        return min(-(-self.rows // step), self.rows // self.world_size)

    @property
    def full_batches(self) -> int:
        """At least this many leading batches have `batch_size` rows."""
        return self.batches if self.drop_last else max(self.batches - 2, 0)

    def span(self, number: int) -> tuple[int, int]:
        """Where a batch starts among this rank's rows, and how many it has."""
        start = self.start(number)
        return start, self.start(number + 1) - start

    def start(self, number: int) -> int:
        """Where a batch starts, or for `batches` where the last one ends."""
        start, rows = number * self.batch_size, self.own_rows
        if self.drop_last or start + self.batch_size < rows:
            return start
        if number == self.batches:
            return rows
        # Another rank has a row more, and so a batch more: this one halves its last batch.
        return start - self.batch_size // 2 if start == rows else start


def done_per_rank(batch: int, alone: Batching, batching: Batching) -> int:
    """A lone rank's count of batches as that of each of several, so that no row is left out."""
    return batching.batches if batch == alone.batches else batch // batching.world_size


def recounted(batch: int, old: Batching, batch_size: int) -> int:
    """A count of batches as that for another batch size, so that no row is left out."""
    new = old._replace(batch_size=batch_size)
    return new.batches if batch >= old.batches else batch * old.batch_size // batch_size
