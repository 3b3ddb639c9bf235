"""Where a loader stands among its epochs."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple
from weakref import ref

from torch import Tensor

from tritonops.data._loader.batching import Batching


class Start(NamedTuple):
    """Where a loader's next iteration begins."""

    epoch: int = 0
    batch: int = 0
    following: int = 1  # the epoch of the iteration after it
    restored: bool = False  # all this comes from a state, and no iteration has begun since
    named: bool = False  # the restored epoch was asked for, be it finished or not
    over: bool = False  # iterations are empty until another epoch is named

    def after(self) -> "Start":
        return self if self.over else Start(self.following, 0, self.following + 1)

    def upcoming(self, batches: int) -> "Start":
        """Past a restored epoch that has no batch left."""
        if self.over:
            return self._replace(batch=batches)
        finished = self.restored and not self.named and self.batch >= batches
        return self.after() if finished else self


class SamplerRows(NamedTuple):
    """The rows that a sampler which is not ours gave for an epoch."""

    epoch: int
    rows: Tensor  # on the host


class OrderSource(NamedTuple):
    """What an epoch's order came from."""

    seed: int
    listed: SamplerRows | None
    batching: Batching  # that its batches are counted in


@dataclass(slots=True)
class Mark:
    """The place after `done` batches of `epoch`. Only the iterator that made it moves it on."""

    epoch: int = 0
    done: int = 0
    origin: OrderSource | None = None  # once an iteration has begun


class Peek(NamedTuple):
    """Since a state was loaded, no iterator has taken more than one batch."""

    restored: "Cursor"
    done: int  # of the cursor's mark, which an iterator's second batch moves on
    repeats: bool  # the next iteration starts at the restored position again


class Cursor(NamedTuple):
    """A loader's whole position. It is replaced in one assignment, so Ctrl-C cannot split it."""

    start: Start
    mark: Mark  # after the batch last yielded, or where the loader was put since
    listed: SamplerRows | None = None  # the latest
    reader: ref[Any] | None = None  # the iterator that has the mark, until it stops
    peek: Peek | None = None

    @property
    def is_open(self) -> bool:
        """Whether the iterator of the batch last yielded can be asked again."""
        return self.reader is not None and self.reader() is not None

    @property
    def peeked(self) -> Peek | None:
        return self.peek if self.peek and self.peek.done == self.mark.done else None

    def rewound(self) -> "Cursor":
        """As it was before any peeks at a restored loader."""
        return self.peeked.restored if self.peeked else self

    @staticmethod
    def at(start: Start, listed: SamplerRows | None = None) -> "Cursor":
        return Cursor(start, Mark(start.epoch, start.batch), listed)

    def recounted(self, batch: int, done: int) -> "Cursor":
        """The same position in batches of another size."""
        start, mark = self.start._replace(batch=batch), replace(self.mark, done=done)
        return Cursor(start, mark, self.listed)
