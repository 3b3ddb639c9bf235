"""`Ragged`: a field whose rows differ in length, padded or packed as they are read.

Users give a `Ragged`, and a loader reads it as `PaddedRows` or `PackedRows`. Their tensors are
`spans`, with the first step and the end of each row, and `values`, with the steps.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from tritonops._core.checks import check_storage
from tritonops._core.host import as_tensor, joined_rows, plain_tensor
from tritonops._core.layout import Layout, dense, is_contiguous
from tritonops._core.lazy import lazy_rows
from tritonops._core.ragged import MOST_PACKED, Pack, Packed, Pad, Padded
from tritonops._ops.copy.row_index import check_below, torch_index
from tritonops._ops.images.recipe import Recipe
from tritonops._ops.read.around import Around
from tritonops._ops.read.field import Field, row_bytes
from tritonops._ops.read.job import RaggedJob, Selection
from tritonops._ops.read.packs import PackRows
from tritonops._ops.read.ragged_on_cpu import can_pad, padder
from tritonops._ops.read.steps import padding_bits, read_steps, spans_of, steps_layout
from tritonops._runtime.call import Call, TorchStep
from tritonops._runtime.internals.dispatch import assert_on_device

_PAD = Pad()


class Ragged:
    """A loader field whose rows differ in length. It takes 8 bytes per row beside its values.

    A step is one element of a row, such as a token or an audio frame. A `Convert` acts on each
    step, and can only set `dtype`, `scale`, `mean`, `std` and `channel_dim`. An `Augment` and
    complex128 are refused.

    Args:
        values: The rows end to end, of shape `(sum of lengths, ...)`: a tensor, array or reader.
        lengths: The number of steps in each row, which may be 0.

    Examples:
        >>> rows = tritonops.data.Ragged(torch.tensor([5, 6, 7]), [1, 2])
        >>> next(iter(tritonops.data.DeviceDataLoader(rows, 2))).values.tolist()
        [[5, 0], [6, 7]]
    """

    def __init__(self, values: Any, lengths: Any) -> None:
        lazy = lazy_rows(values, "values", contiguous=True)
        if lazy is None:
            check_storage("values", values := plain_tensor(as_tensor(values, "values")).detach())
        elif lazy.is_ragged:
            raise TypeError("values has rows of differing length; use Ragged.from_rows")
        values = values.contiguous() if lazy is None else lazy
        if not values.shape or 0 in values.shape[1:]:
            raise ValueError(
                f"values has shape {tuple(values.shape)}; give one step after another along its "
                "first dim, each of at least one number"
            )
        offsets = _offsets(as_tensor(lengths, "lengths"), len(values)).to(values.device)
        self._spans, self._values = spans_of(offsets), values

    @classmethod
    def from_rows(cls, rows: Any) -> "Ragged":
        """Make the field from separate rows.

        Args:
            rows: Tensors, arrays or lists that differ only in their first dim, or a column of
                lists. A column of h5py or Hugging Face stays in its file until a loader reads it.

        Returns:
            The field.

        Examples:
            >>> tritonops.data.Ragged.from_rows([[1, 2], [], [3]]).lengths
            tensor([2, 0, 1])
        """
        lazy = lazy_rows(rows, "rows")
        return Ragged(*(lazy.steps() if lazy else joined_rows(rows, "rows")))

    def __len__(self) -> int:
        return len(self._spans)

    @property
    def lengths(self) -> Tensor:
        """The steps in each row, as a `LengthSampler` takes them."""
        return self._spans.diff()[:, 0]

    def state_dict(self) -> dict[str, Tensor]:
        """What `tritonops.save` keeps.

        Returns:
            The arguments that make it again.
        """
        return self._field().state_dict()

    def around(self, offsets: Any) -> Field:
        """A field with one row per step, which holds the steps at the given offsets from that step.

        It copies no values, and takes 12 bytes per step. `Convert` and `Augment` treat each step as
        a sample, and the steps of a row share one draw. With `resident=False`, up to two steps are
        uploaded per offset.

        Args:
            offsets: Up to 2^20 integers, such as `range(16)` for a chunk of actions.

        Returns:
            A field whose batches are `Padded`. Where an offset leaves the step's episode (its row
            of this `Ragged`), the nearest step repeats and `mask` is false. `lengths` counts the
            true entries.

        Examples:
            >>> chunks = tritonops.data.Ragged(torch.tensor([5, 6, 7]), [2, 1]).around([0, 1])
            >>> next(iter(tritonops.data.DeviceDataLoader(chunks, 3))).values.tolist()
            [[5, 6], [6, 6], [7, 7]]
        """
        return Around(self._values, self.lengths, offsets)

    def packed(self, length: int, *, value: float = 0, split: bool = False) -> Field:
        """A field whose rows are packs of `length` steps, each made of several of these rows.

        The layout is computed once from the lengths, so every epoch has the same packs, and fields
        that belong together must have the same lengths and `Concat` parts. Empty rows are left out.
        It copies no values, and takes 16 bytes per row and up to 24 per pack.

        Args:
            length: The number of steps in a pack.
            value: The padding value, written after any `Convert`.
            split: True puts the rows end to end, and cuts them where a pack ends. False fits whole
                rows, longest first, and refuses one that is longer than a pack.

        Returns:
            A field whose batches are `Packs`.

        Examples:
            >>> packs = tritonops.data.Ragged(torch.arange(1, 7), [1, 3, 2]).packed(4)
            >>> next(iter(tritonops.data.DeviceDataLoader(packs, 2))).values.tolist()
            [[2, 3, 4, 1], [5, 6, 0, 0]]
        """
        return PackRows(self._spans, self._values, [len(self)], Pad(value, length=length), split)

    def _field(self) -> "PaddedRows":
        return rows_field([self._spans, self._values])


class PaddedRows(Field, kind="Ragged"):
    """Its options are those of a `Pad`."""

    outputs = 3

    @property
    def pad(self) -> tuple[Any, ...]:
        """The value, length, multiple and side, and then "end" if rows keep that."""
        return self.options

    @property
    def lengths(self) -> Tensor:
        return self.tensors[0].diff()[:, 0]

    def state_dict(self) -> dict[str, Tensor]:
        (first, end), values = self.tensors[0].unbind(1), self.tensors[-1][:]
        if not F.pad(end, (1, 0)).equal(F.pad(first, (0, 1), value=len(values))):
            raise ValueError("rows that overlap cannot be saved; save what they are windows of")
        return {"values": values, "lengths": end - first}

    def padded(self, way: Pad | Pack, name: str) -> "PaddedRows":
        return rows_field(self.tensors, way)

    def _cut(self, first: Tensor, lengths: Tensor, size: int) -> tuple[Tensor, Tensor]:
        kept = lengths.clamp(max=size)
        return first + lengths - kept if self.pad[4:] else first, kept

    def as_given(self) -> Any:
        if self.options != rows_field(self.tensors).options:
            return self
        given = object.__new__(Ragged)
        given._spans, given._values = self.tensors
        return given

    @property
    def measures(self) -> int:
        return int(self.pad[1] is None)

    def measure(self, rows: Tensor, batch: Tensor, batches: int) -> list[Tensor]:
        if not self.measures:
            return []
        longest, multiple = self._reduced(rows, batch, batches, "amax"), self.pad[2]
        return [(longest + multiple - 1) // multiple * multiple]

    def _reduced(self, rows: Tensor, batch: Tensor, batches: int, how: str) -> Tensor:
        return rows.new_zeros(batches).scatter_reduce_(0, batch, self._chosen(rows)[1], how)

    def _chosen(self, index: Tensor) -> tuple[Tensor, Tensor]:
        """The first steps and the lengths of these rows."""
        index = torch_index(index).to(self.tensors[0].device)
        first, end = (x.index_select(0, index) for x in self.tensors[0].unbind(1))
        return first, end - first

    def _lead(self, count: int) -> tuple[int, ...]:
        """The dims of a batch that count steps."""
        return count, self.sizes[0] if self.measures else self.pad[1]

    def results(self, count: int, recipe: Recipe, name: str) -> list[Layout]:
        values = steps_layout(self.tensors[-1], lead := self._lead(count), recipe, name)
        padding_bits(self.pad[0], values.dtype, name)
        device = values.device
        return [values, dense(lead, torch.bool, device), dense((count,), torch.int64, device)]

    def jobs(self, call: Call, outs: list[Layout], rows: Selection, recipe: Recipe) -> list[Any]:
        spans, values = self.tensors
        padding, left = padding_bits(self.pad[0], outs[0].dtype), self.pad[3] == "left"
        return [
            RaggedJob(outs, spans, values, rows.indices, recipe, padding, left, bool(self.pad[4:]))
        ]

    def _places(self, rows: Selection) -> tuple[Tensor, ...]:
        """The step of `values` for each of a batch's, and the batch's other two tensors."""
        first, lengths = self._cut(*self._sound(rows), size := self._lead(0)[1])
        steps = torch.arange(size, device=first.device)
        steps = steps - (size - lengths[:, None]) if self.pad[3] == "left" else steps
        mask = (steps >= 0) & (steps < lengths[:, None])
        return (first[:, None] + steps).where(mask, 0), mask, lengths

    def _sound(self, rows: Selection) -> tuple[Tensor, Tensor]:
        first, lengths = self._chosen(rows.indices)
        sound = (first >= 0) & (lengths >= 0) & (lengths <= self.tensors[-1].shape[0] - first)
        if rows.on_host and not sound.all():
            row = int(rows.indices[sound.byte().argmin()])
            raise ValueError(f"offsets of row {row} fall, or lie outside values")
        assert_on_device(sound.all(), "offsets fall, or lie outside values")
        return first, lengths

    def read(self, rows: Selection, recipe: Recipe) -> list[Tensor]:
        at, marks, counts = self._places(rows)
        mask, pad = (marks, self.pad[0]) if marks.dtype == torch.bool else (None, "")
        return [read_steps(self.tensors[-1], at, mask, recipe, pad), marks, counts]

    def on_cpu(
        self, call: Call, outs: list[Layout], index: Any, recipe: Recipe
    ) -> list[Layout | TorchStep] | None:
        spans, values = self.tensors
        if not (len(self.options) == 4 and is_contiguous(values) and can_pad(values.dtype, recipe)):
            return None
        padding, left = padding_bits(self.pad[0], outs[0].dtype), self.pad[3] == "left"
        slowly = partial(_read_into, self.options, recipe)
        pad = padder(spans, values, outs[0].dtype, padding, left, slowly)
        call.torch(pad, outs, call.view(spans), values, index)
        return list(outs)

    def value(self, outs: Sequence[Tensor], sizes: Sequence[int]) -> Any:
        return Padded(*outs)

    def describe(self, count: int) -> str:
        values = self.tensors[-1]
        return f"{count} rows of {values.dtype} steps of shape {tuple(values.shape[1:])}"

    def _kept(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """As `_chosen`, without the steps that a fixed length cuts off."""
        first, lengths = self._chosen(rows)
        return (first, lengths) if self.measures else self._cut(first, lengths, self.pad[1])

    def subset(self, rows: Tensor, take: Callable[..., Tensor]) -> list[Tensor]:
        first, lengths = self._kept(rows)
        return [spans_of(F.pad(lengths.cumsum(0), (1, 0))), take(self.tensors[-1], first, lengths)]

    def subset_bytes(self, rows: Tensor) -> int:
        return 8 * len(rows) + int(self._kept(rows)[1].sum()) * row_bytes(self.tensors[-1])

    def items(self, value: Any) -> Sequence[Any]:
        return [row[mask] for row, mask in zip(value.values, value.mask)]

    def of_items(self, items: Sequence[Any]) -> Self:
        return self.of(Ragged.from_rows(items)._field().tensors, self.options)


class PackedRows(PaddedRows):
    """Its `sizes` are the steps of a batch, and those of its longest row."""

    @property
    def measures(self) -> int:
        return 2

    def measure(self, rows: Tensor, batch: Tensor, batches: int) -> list[Tensor]:
        return [self._reduced(rows, batch, batches, how) for how in ("sum", "amax")]

    def _lead(self, count: int) -> tuple[int, ...]:
        return (self.sizes[0],)

    def results(self, count: int, recipe: Recipe, name: str) -> list[Layout]:
        if not 0 <= self.sizes[0] <= MOST_PACKED:
            raise ValueError(f"total is {self.sizes[0]}; int32 offsets count 0 to {MOST_PACKED}")
        values = steps_layout(self.tensors[1], self._lead(count), recipe, name)
        device = values.device
        positions = dense(self._lead(count), torch.int64, device)
        return [values, positions, dense((count + 1,), torch.int32, device)]

    def jobs(self, call: Call, outs: list[Layout], rows: Selection, recipe: Recipe) -> list[Any]:
        return [RaggedJob(outs, self.tensors[0], self.tensors[1], rows.indices, recipe, None)]

    def _places(self, rows: Selection) -> tuple[Tensor, ...]:
        (first, lengths), total = self._sound(rows), self.sizes[0]
        offsets = F.pad(lengths.cumsum(0), (1, 0))
        if rows.on_host and offsets[-1] != total:
            raise ValueError(f"total is {total}, but the rows have {int(offsets[-1])} steps")
        assert_on_device(offsets[-1] == total, "total is not the sum of the rows' lengths")
        steps = torch.arange(total, device=first.device)
        sample = torch.searchsorted(offsets[1:], steps, right=True)
        positions = steps - offsets[sample]
        return first[sample] + positions, positions, offsets.int()

    def value(self, outs: Sequence[Tensor], sizes: Sequence[int]) -> Any:
        return Packed(outs[0], outs[1], outs[2], sizes[1])

    def items(self, value: Any) -> Sequence[Any]:
        return value.values.split(value.offsets.diff().tolist())

    def refuse_too_many(self, name: str, rows: Tensor) -> None:
        """Raise for a batch of these rows, which has more than MOST_PACKED steps."""
        row = int(rows[(self._chosen(rows)[1].cumsum(0) > MOST_PACKED).byte().argmax()])
        raise ValueError(
            f"with row {row}, a packed batch of {name} has over {MOST_PACKED:,} steps, which int32 "
            "offsets cannot count; lower batch_size, or cut the rows"
        )


def rows_field(tensors: Sequence[Any], way: Pad | Pack = _PAD) -> PaddedRows:
    """The pad value is kept as a string, since a literal cannot be NaN or infinite."""
    if isinstance(way, Pack):
        return PackedRows(tensors)
    options = repr(way.value), way.length, way.multiple_of, way.side
    return PaddedRows(tensors, (*options, "end") if way.keep == "end" else options)


def _read_into(
    options: tuple[Any, ...], recipe: Recipe, outs: list[Tensor], tensors: Any, index: Tensor
) -> None:
    field = PaddedRows(tensors, options)
    field.sizes = outs[1].shape[1:]
    check_below(index, len(tensors[0]))
    for out, value in zip(outs, field.read(Selection(index, on_host=True), recipe)):
        out.copy_(value)


def _offsets(lengths: Tensor, steps: int) -> Tensor:
    """Checked, on the host."""
    if lengths.dim() != 1 or lengths.is_complex() or lengths.dtype == torch.bool:
        raise ValueError(
            f"lengths is {lengths.dtype} of shape {tuple(lengths.shape)}; give a whole "
            "number for each row"
        )
    check_storage("lengths", lengths)
    given = lengths.detach().cpu()
    offsets = torch.zeros(len(given) + 1, dtype=torch.int64, device="cpu")
    whole = offsets[1:].copy_(given)
    bad = (whole < 0) | (whole > steps) | (given.is_floating_point() and whole != given)
    if bad.any():
        row = int(bad.byte().argmax())
        raise ValueError(
            f"lengths[{row}] is {given[row].item()}; give a whole number from 0 to {steps}, the "
            "steps in values"
        )
    if (total := int(whole.cumsum_(0)[-1:].sum())) != steps:
        row = min(int(torch.searchsorted(whole, steps, right=True)), len(whole) - 1)
        raise ValueError(f"lengths add up to {total}, but values has {steps} steps; see row {row}")
    return offsets
