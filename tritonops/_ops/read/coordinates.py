"""`Boxes` and `Points`: ragged fields of coordinates that follow their image.

A loader reads them as `Coordinates`, whose tensors are `spans`, the `places` of the images and
`values`. Its recipe has the image's Augment, and the part of its Convert that moves pixels.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritonops._core.augment import Augment
from tritonops._core.checks import whole_number
from tritonops._core.fitting import fitted
from tritonops._core.layout import Layout, dense
from tritonops._core.ragged import Pad
from tritonops._ops.copy.row_index import torch_index
from tritonops._ops.images.draws import draw, draw_windows, more_bits
from tritonops._ops.images.recipe import Recipe
from tritonops._ops.read.coordinates_kernel import FORMATS, plan_coordinates
from tritonops._ops.read.job import Selection
from tritonops._ops.read.ragged import PaddedRows, Ragged, rows_field
from tritonops._ops.read.steps import padding_bits
from tritonops._ops.sampling.random import stream_key
from tritonops._runtime.call import Call

NO_IMAGE = 2**24  # the sides of the image, if there is none to follow


def _listed(rows: Any) -> Sequence[Any]:
    """The rows, if they may be torchvision's, which know their format and their canvas."""
    return rows if isinstance(rows, (list, tuple)) and rows and torch.is_tensor(rows[0]) else ()


class _Given:
    """What the two have in common."""

    _format: str
    _partners: tuple[int, ...] = ()

    def _take(self, rows: Any, least: int, dims: tuple[int, ...]) -> None:
        canvases = [getattr(x, "canvas_size", None) for x in _listed(rows)]
        ragged = rows if isinstance(rows, Ragged) else Ragged.from_rows(rows)
        values = ragged._values[:]
        values = values if len(values) or values.dim() > 1 else values.view(0, least)
        if values.dim() not in dims or values.shape[-1] < least or values.is_complex():
            raise ValueError(
                f"rows has entries of shape {tuple(values.shape[1:])}; give each image's "
                f"{type(self).__name__.lower()} in the shape (n, {least})"
            )
        self._spans, self._values = ragged._spans, values.float()
        places = [(0, *size) for size in canvases if size] if all(canvases) else []
        self._places = self._spans.new_tensor(places or [(0, NO_IMAGE, NO_IMAGE)]).expand(
            len(self), 3
        )

    def state_dict(self) -> dict[str, Tensor]:
        """What `tritonops.save` keeps.

        Returns:
            The arguments of a `Ragged` that can be given as `rows`.
        """
        return self._field().state_dict()

    def __len__(self) -> int:
        return len(self._spans)

    def _field(self) -> "Coordinates":
        options = rows_field([], Pad()).options, self._format, self._partners
        return Coordinates([self._spans, self._places, self._values], options)


class Boxes(_Given):
    """A loader field of bounding boxes, which follow their image through resizing, crops and flips.

    Its batches are float32 `Padded`. Boxes are clipped to the picture and keep their order, so a
    `Ragged` of classes lines up. `mask` is false for those that have left the picture, which
    `lengths` still counts. Reflected padding has no boxes. A stream needs `ragged=Pad(length=...)`.
    With several views, give the field the `Augment` of its image. `save` stores it as a `Ragged`:
    restore it with `Boxes(Ragged(**saved), format)`.

    Args:
        rows: For each image, an array or list of shape `(n, 4)` in its pixels. Further columns pass
            through. Torchvision's `BoundingBoxes` must have the image's size as `canvas_size`.
        format: `"xyxy"`, `"xywh"` or `"cxcywh"`, for the input and the batches. By default that of
            torchvision's `BoundingBoxes`, or else `"xyxy"`.

    Examples:
        >>> data = torch.zeros(1, 3, 50, 100), tritonops.data.Boxes([[[10, 10, 30, 20]]])
        >>> mirror = [tritonops.Augment(flip=1.0)]
        >>> next(iter(tritonops.data.DeviceDataLoader(data, augment=mirror)))[1].values
        tensor([[[70., 10., 90., 20.]]])
    """

    def __init__(self, rows: Any, format: str | None = None) -> None:
        forms = {x.format.name.lower() for x in _listed(rows) if hasattr(x, "format")}
        if len(forms := forms | {format} - {None}) > 1:
            raise ValueError(f"the boxes have the formats {sorted(forms)}; convert them to one")
        format = forms.pop() if forms else "xyxy"
        if format not in FORMATS:
            raise ValueError(f"format is {format!r}; give 'xyxy', 'xywh' or 'cxcywh'")
        self._take(rows, 4, (2,))
        self._format, corners = format, self._values[:, :2] * (format == "xyxy")
        if (inverted := (self._values[:, 2:4] < corners).any(1)).any():
            raise ValueError(
                f"the box {self._values[inverted][0, :4].tolist()} has a negative side as "
                f"{format}; give its format, which for COCO is 'xywh'"
            )


class Points(_Given):
    """A loader field of keypoints, which follow their image as `Boxes` do.

    Its batches are float32 `Padded`. `mask` has an entry for each point, and is false for those
    that have left the picture. A flip takes x to `width - 1 - x`, as in torchvision.

    Args:
        rows: For each image, `(x, y)` in its pixels, of shape `(n, 2)`, or `(n, K, 2)` for n
            objects. A third column passes through, so for COCO test that visibility as well as
            `mask`.
        flip_pairs: Pairs of points that swap in a mirrored image, as indices among the K, or else
            the n.

    Examples:
        >>> eyes = tritonops.data.Points([[[10, 5], [30, 6]]], flip_pairs=[(0, 1)])
        >>> data, mirror = (torch.zeros(1, 3, 50, 100), eyes), [tritonops.Augment(flip=1.0)]
        >>> next(iter(tritonops.data.DeviceDataLoader(data, augment=mirror)))[1].values.tolist()
        [[[69.0, 6.0], [89.0, 5.0]]]
    """

    _format = "points"

    def __init__(self, rows: Any, flip_pairs: Any = None) -> None:
        self._take(rows, 2, (2, 3))
        if (width := self._values.shape[-1]) > 3:
            raise ValueError(f"rows has {width} numbers for a point; reshape COCO's to (n, K, 3)")
        lengths = self._spans.diff()
        count = self._values.shape[1] if self._values.dim() == 3 else None
        count = count or min(lengths[lengths > 0].tolist(), default=2**16)
        pairs = [] if flip_pairs is None else [tuple(pair) for pair in flip_pairs]
        named = [whole_number("a point of flip_pairs", i, 0, count - 1) for x in pairs for i in x]
        if len(set(named)) != 2 * len(pairs) or any(len(pair) != 2 for pair in pairs):
            raise ValueError(f"flip_pairs is {pairs}; give pairs that name no point twice")
        partner = dict(zip(named[::2], named[1::2])) | dict(zip(named[1::2], named[::2]))
        self._partners = tuple(partner.get(i, i) for i in range(max(named, default=-1) + 1))


class _Axis(NamedTuple):
    """How a batch's coordinates move along x or y. Each entry is a column over the samples."""

    source: Any
    start: Any  # of what is resized
    extent: Any
    scaled: Any
    margin: Any
    size: Any
    corner: Any  # of the window
    window: Any
    flips: Any


class Coordinates(PaddedRows):
    """Its options are those of its `PaddedRows`, its format, and each point's partner in a flip."""

    @property
    def pad(self) -> tuple[Any, ...]:
        return self.options[0]

    def as_given(self) -> Any:
        return self

    def padded(self, way: Any, name: str) -> "Coordinates":
        if not isinstance(way, Pad) or way.keep != "start" or way.side != "right":
            raise ValueError(f"{name} has coordinates, which take only a Pad on the right")
        return Coordinates(self.tensors, (rows_field([], way).options, *self.options[1:]))

    def results(self, count: int, recipe: Recipe, name: str) -> list[Layout]:
        values, lead = self.tensors[2], (*self._lead(count), *self.tensors[2].shape[1:-1])
        shapes = (*lead, values.shape[-1]), lead, (count,)
        dtypes = torch.float32, torch.bool, torch.int64
        padding_bits(self.pad[0], torch.float32, name)
        return [dense(shape, dtype, values.device) for shape, dtype in zip(shapes, dtypes)]

    def jobs(self, call: Call, outs: list[Layout], rows: Selection, recipe: Recipe) -> list[Any]:
        padding = padding_bits(self.pad[0], torch.float32)
        plan_coordinates(call, outs, self.tensors, rows, recipe, padding, *self.options[1:])
        return []

    def on_cpu(self, *_: Any) -> None:
        return None

    def _axes(self, rows: Selection, recipe: Recipe) -> list[_Axis]:
        """For x and for y. Synchronises with the GPU."""
        (convert, given, *_), index = recipe, torch_index(rows.indices)
        augment, sides = given or Augment(), self.tensors[1].index_select(0, index)[:, 1:]
        sizes, zero = [tuple(size) for size in sides.tolist()], torch.zeros_like(index).long()
        key: Any = stream_key(rows.generator[0], rows.generator[1]) if given else 0
        positions = torch.arange(len(index), device=index.device) + rows.first
        spans, size, fits = [zero, zero, *sides.T], sides.T, [(n, zero) for n in sides.T]
        if augment.scale:
            spans = draw_windows(augment, sizes, more_bits(augment, key, positions, rows.stream))
            size, fits = augment.crop, [(n, zero) for n in augment.crop]
        elif convert and convert.size:
            size = convert.size
            fits = sides.new_tensor([fitted(convert, *each) for each in sizes]).permute(1, 2, 0)
        drawn = draw(augment, size, key, positions, rows.stream)
        flips = zero < 0 if drawn.upside_down is None else drawn.upside_down, drawn.flip
        window, corner = augment.crop or size, (drawn.top, drawn.left)
        numbers = [
            (sides.T[i], spans[i], spans[2 + i], *fits[i], size[i], corner[i], window[i], flips[i])
            for i in (1, 0)
        ]
        return [_Axis(*((zero + x).float()[:, None] for x in axis)) for axis in numbers]

    def read(self, rows: Selection, recipe: Recipe) -> list[Tensor]:
        (_, form, partners), axes = self.options, self._axes(rows, recipe)
        plain = PaddedRows(self.tensors[::2], self.pad)
        plain.sizes = self.sizes
        values, real, lengths = plain.read(rows, Recipe())
        if partners:
            order = torch.arange(count := values.shape[-2], device=values.device)
            order[: len(partners)] = order.new_tensor(partners[:count]).clamp(max=count - 1)
            mirrored = (axes[0].flips != axes[1].flips).view(-1, *[1] * (values.dim() - 1))
            values = values.index_select(-2, order).where(mirrored, values)
        real = real.view(*real.shape, *[1] * (values.dim() - 3)).expand(values.shape[:-1])
        flat, mask = values.flatten(1, -2).clone(), real.flatten(1).clone()
        upturned = bool(recipe.convert and recipe.convert.flip_rows)
        for i, axis in enumerate(axes):
            mask &= _follow(
                flat[..., i : 2 if form == "points" else 4 : 2], axis, form, upturned and i == 1
            )
        return [
            flat.view(values.shape).where(real[..., None], values),
            mask.view(real.shape),
            lengths,
        ]

    def subset(self, rows: Tensor, take: Callable[..., Tensor]) -> list[Tensor]:
        spans, values = PaddedRows(self.tensors[::2], self.pad).subset(rows, take)
        return [spans, self.tensors[1][rows.to(self.tensors[1].device)], values]

    def items(self, value: Any) -> Sequence[Any]:
        return [row[:length] for row, length in zip(value.values, value.lengths.tolist())]

    def of_items(self, items: Sequence[Any]) -> Any:
        return rows_field([]).of(Ragged.from_rows(items)._field().tensors, self.pad)


def _follow(pair: Tensor, axis: _Axis, form: str, upturned: bool) -> Tensor:
    """Move one axis's coordinate, or a box's two, in place. Gives what is still in the picture."""
    low, high, last = pair[..., 0], pair[..., -1], int(form == "points")
    if form in ("xywh", "cxcywh"):
        low = low - high / 2 if form == "cxcywh" else low
        high = low + high
    if upturned:
        low, high = axis.source - last - high, axis.source - last - low
    ratio, shift = axis.scaled / axis.extent, axis.margin - axis.corner
    low, high = ((x - axis.start) * ratio + shift for x in (low, high))
    begin = (axis.margin.clamp(min=0) - axis.corner).clamp(min=0)
    end = ((axis.margin + axis.scaled).minimum(axis.size) - axis.corner).minimum(axis.window)
    shown = (low >= begin) & (low < end)
    if form != "points":
        low, high = (
            x.maximum(begin).minimum(end).clamp(min=0).minimum(axis.window) for x in (low, high)
        )
        shown = high > low
    flips, edge = axis.flips > 0, axis.window - last
    low, high = torch.where(flips, edge - high, low), torch.where(flips, edge - low, high)
    pair[..., -1] = high - low if form in ("xywh", "cxcywh") else high
    pair[..., 0] = (low + high) / 2 if form == "cxcywh" else low
    return shown
