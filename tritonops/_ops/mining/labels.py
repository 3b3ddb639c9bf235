"""The rules by which labels and ids make a candidate a positive or a negative of a row."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritonops._core.checks import check_plain_numbers, check_storage, whole_number
from tritonops._core.dtypes import ELEMENTS, Element
from tritonops._core.host import as_tensor
from tritonops._core.layout import VECTOR_BYTES
from tritonops._runtime.call import Pointer, address
from tritonops._runtime.internals.dispatch import assert_on_device
from tritonops._runtime.library import exporting_to_onnx
from tritonops._runtime.upload import is_readable, upload

NAMES = ("labels", "candidate_labels", "ids", "candidate_ids")
# The ends of schemas, for `Labels` and for `Tags`.
LABELS = ", ".join(f"Tensor? {name}=None" for name in NAMES) + ", int? ignore_label=None"
TAGS = LABELS + ", bool own_batch=False, int diagonal=0"


class Labels(NamedTuple):
    """As a caller gives them. While planning, its tensors are layouts."""

    labels: Any
    candidate_labels: Any
    ids: Any
    candidate_ids: Any
    ignore_label: int | None

    def beside(self, device: torch.device) -> "Labels":
        """As tensors on `device`. Those from the host are checked before they go up."""
        tensors, ignored = [_beside(device, *each) for each in zip(NAMES, self)], self.ignore_label
        ignored = None if ignored is None else whole_number("ignore_label", ignored, -(2**63))
        return Labels(tensors[0], tensors[1], tensors[2], tensors[3], ignored)

    def check(self, rows: int, candidates: int | None) -> None:
        """Of layouts. `candidates` is None if the rows are compared with each other."""
        for own, other in (NAMES[:2], NAMES[2:]):
            has_own, has_other = (getattr(self, name) is not None for name in (own, other))
            if candidates is None and has_other:
                raise ValueError(f"{other} is given without candidates; give those too, or {own}")
            if candidates is not None and has_own != has_other:
                raise ValueError(f"with candidates, give both {own} and {other}, or neither")
        if self.labels is None and self.ignore_label is not None:
            raise ValueError("ignore_label is given without labels; give both")
        for name, x, count in zip(NAMES, self[:4], (rows, candidates) * 2):
            if x is not None:
                check_plain_numbers(name, x.dtype)
                if not x.shape or x.shape[0] != count or x.shape[1:] not in ((), (1,)):
                    raise ValueError(
                        f"{name} has shape {tuple(x.shape)}; give one number for each "
                        f"{'candidate' if '_' in name else 'row'}, {count} in all"
                    )

    def check_values(self) -> None:
        for name, names in zip(NAMES, self[:4]):
            check_whole(name, names)

    def tags(self, own_batch: bool) -> "Tags":
        """For the whole matrix. With `own_batch` the candidates are the rows themselves."""
        labels, others, ids, other_ids, ignored = self
        others, other_ids = (labels, ids) if own_batch else (others, other_ids)
        return Tags(labels, others, ids, other_ids, ignored, own_batch and ids is None, 0)


class Tags(NamedTuple):
    """The labels and ids of a tile's rows and columns. Without labels, all are positives."""

    labels: Any
    candidate_labels: Any
    ids: Any
    candidate_ids: Any
    ignore_label: int | None
    own_batch: bool  # there are no ids, and row i is the same item as column i + diagonal
    diagonal: int

    def part(self, rows: slice, columns: slice) -> "Tags":
        cuts = zip(self[:4], (rows, columns) * 2)
        parts = [x if x is None or cut.stop - cut.start >= len(x) else x[cut] for x, cut in cuts]
        return Tags._make([*parts, *self[4:6], self.diagonal + rows.start - columns.start])

    def roles(self, tile: Tensor) -> tuple[Tensor, Tensor]:
        """Masks of the tile's positives and negatives. An ignored row has neither."""
        if self.labels is None:
            positive = torch.ones_like(tile, dtype=torch.bool)
            negative = ~positive
        else:
            own, others = _as_int64(self.labels)[:, None], _as_int64(self.candidate_labels)
            negative = ~(positive := own == others)
            if self.ignore_label is not None:
                usable = (own != self.ignore_label) & (others != self.ignore_label)
                positive, negative = positive & usable, negative & usable
        if self.ids is not None:
            positive &= _as_int64(self.ids)[:, None] != _as_int64(self.candidate_ids)
        elif self.own_batch and not exporting_to_onnx():
            positive.diagonal(self.diagonal).fill_(False)
        elif self.own_batch:  # the exporter cannot write through a view; this takes two more passes
            rows, columns = (torch.arange(n, device=tile.device) for n in tile.shape)
            positive = positive & (rows[:, None] + self.diagonal != columns)
        return positive, negative

    def for_kernel(self) -> tuple["TagSpec", "TagVectors"]:
        """Of layouts. A launch of a kernel that reads them needs `asserts=spec.floating`."""
        specs = [
            x and VectorSpec(ELEMENTS[x.dtype], x.strides[0] == 1 and x.alignment == VECTOR_BYTES)
            for x in self[:4]
        ]
        floating = any(spec.element.floating for spec in specs if spec)
        vectors = [Vector(address(x), x.strides[0] if x else 0) for x in self[:4]]
        spec = TagSpec(*specs, *self[4:6], floating)  # type: ignore[call-arg, arg-type]
        return spec, TagVectors._make([*vectors, self.diagonal])


@dataclass(frozen=True)
class VectorSpec:
    element: Element
    dense: bool  # it has stride 1, and is aligned


@dataclass(frozen=True)
class TagSpec:
    """The compile-time half of `Tags`."""

    labels: VectorSpec | None
    candidate_labels: VectorSpec | None
    ids: VectorSpec | None
    candidate_ids: VectorSpec | None
    ignore_label: int | None
    own_batch: bool
    floating: bool


class Vector(NamedTuple):
    address: Pointer
    stride: int


class TagVectors(NamedTuple):
    labels: Vector
    candidate_labels: Vector
    ids: Vector
    candidate_ids: Vector
    diagonal: int


def _beside(device: torch.device, name: str, names: Any) -> Tensor | None:
    if names is None:
        return None
    names = names if isinstance(names, Tensor) else as_tensor(names, name)
    if not names.is_cpu or device.type == "cpu":
        return names
    if is_readable(names):
        check_storage(name, names)
        check_whole(name, names)
    return upload(names, device, name)


def _as_int64(names: Tensor) -> Tensor:
    if names.is_floating_point():
        assert_on_device(_is_whole(names).all(), "labels and ids must be whole numbers")
    return names.flatten().long()


def _is_whole(names: Tensor) -> Tensor:
    return (names.floor() == names) & (names.abs() < 2.0**63)


def check_whole(name: str, names: Tensor | None) -> None:
    """Refuse labels or ids on the CPU that int64 cannot hold."""
    if names is None or not names.is_floating_point() or names.itemsize == 1:
        return
    bad = ~_is_whole(names).flatten()
    if bad.any():
        at = int(bad.byte().argmax())
        raise ValueError(
            f"{name}[{at}] is {names.flatten()[at].item()}; give whole numbers that fit in int64"
        )
