"""How rows of differing length come in a batch."""

from dataclasses import KW_ONLY, dataclass
from numbers import Integral, Real
from typing import NamedTuple

from torch import Tensor

from tritonops._core.checks import whole_number

MOST_PACKED = 2**31 - 1  # steps in a batch, which int32 offsets must count


@dataclass(frozen=True)
class Pad:
    """For a loader's `ragged`: pad the rows of each batch, giving a `Padded`.

    Args:
        value: The padding value. It is written as it is, after any `Convert`.
        length: A fixed length for every batch; longer rows are truncated. With None it is that of
            the batch's longest row, and the loader synchronises with the GPU once per epoch, or per
            chunk that a sampler draws.
        multiple_of: Round the batch's longest row up to a multiple of this.
        side: Where the padding goes: `"right"` or `"left"`.
        keep: Which part of a truncated row is kept: its `"start"` or its `"end"`.

    Examples:
        >>> rows = tritonops.data.Ragged.from_rows([[1, 2], [3]])
        >>> pad = tritonops.data.Pad(-100, side="left")
        >>> next(iter(tritonops.data.DeviceDataLoader(rows, 2, ragged=pad))).values.tolist()
        [[1, 2], [-100, 3]]
    """

    value: float = 0
    _: KW_ONLY
    length: int | None = None
    multiple_of: int = 1
    side: str = "right"
    keep: str = "start"

    def __post_init__(self) -> None:
        if not isinstance(self.value, Real):
            raise TypeError(f"value is {self.value!r}; give a number")
        if self.side not in ("right", "left"):
            raise ValueError(f"side is {self.side!r}; choose 'right' or 'left'")
        if self.keep not in ("start", "end"):
            raise ValueError(f"keep is {self.keep!r}; choose 'start' or 'end'")
        vars(self).update(
            value=int(self.value) if isinstance(self.value, Integral) else float(self.value),
            length=None if self.length is None else whole_number("length", self.length, 1),
            multiple_of=whole_number("multiple_of", self.multiple_of, 1),
        )
        if self.length and self.length % self.multiple_of:
            raise ValueError(f"length is {self.length}, which is no multiple_of={self.multiple_of}")


@dataclass(frozen=True)
class Pack:
    """For a loader's `ragged`: put the rows of each batch end to end, giving a `Packed`.

    Batches differ in shape, and have at most 2^31 - 1 steps. For one shape use `Ragged.packed`.

    Examples:
        >>> rows, pack = tritonops.data.Ragged.from_rows([[1, 2], [3]]), tritonops.data.Pack()
        >>> next(iter(tritonops.data.DeviceDataLoader(rows, 2, ragged=pack))).positions
        tensor([0, 1, 0])
    """


class Padded(NamedTuple):
    """A batch of B rows, padded to L steps.

    Attributes:
        values: `(B, L, ...)`.
        mask: `(B, L)` bool, false on padding.
        lengths: `(B,)` int64, the number of real steps in each row.

    Examples:
        >>> tritonops.pad_rows(torch.arange(3), [0, 2, 3], [0, 1], 2).mask.tolist()
        [[True, True], [True, False]]
    """

    values: Tensor
    mask: Tensor
    lengths: Tensor


class Packed(NamedTuple):
    """A batch of B rows, end to end.

    Attributes:
        values: `(steps, ...)`.
        positions: `(steps,)` int64, each step's position in its row.
        offsets: `(B + 1,)` int32, the start of each row: FlashAttention's `cu_seqlens`.
        max_length: An int that no row's length exceeds. From a loader it is the longest row's.

    Examples:
        >>> tritonops.pack_rows(torch.arange(3), [0, 2, 3], [1, 0], 3).offsets.tolist()
        [0, 1, 3]
    """

    values: Tensor
    positions: Tensor
    offsets: Tensor
    max_length: int


class Packs(NamedTuple):
    """A batch of B packs of L steps, from `Ragged.packed`. Every full batch has the same shapes.

    Attributes:
        values: `(B, L, ...)`.
        mask: `(B, L)` bool, false on padding.
        positions: `(B, L)` int64. They restart from 0 with each row and each pack.
        offsets: int32, the start of each row in the flattened batch: FlashAttention's `cu_seqlens`.
            A pack's padding counts as a row, and the last entry repeats.
        max_length: An int that no such row's length exceeds, the same in every batch.

    Examples:
        >>> packs = tritonops.data.Ragged(torch.arange(3), [2, 1]).packed(5)
        >>> next(iter(tritonops.data.DeviceDataLoader(packs))).offsets.tolist()
        [0, 2, 3, 5]
    """

    values: Tensor
    mask: Tensor
    positions: Tensor
    offsets: Tensor
    max_length: int
