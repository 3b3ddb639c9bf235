"""`Images`: a field of images that differ in size, which the image kernel brings to one.

A loader reads it as `ImageRows`. Its tensors are `places`, with each image's first pixel, height
and width, and `values`, with the pixels. Its options are the least height and the least width.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from tritonops._core.host import as_tensor, plain_tensor
from tritonops._core.layout import Layout, dense
from tritonops._core.pictures import joined_pictures, picture
from tritonops._ops.copy.row_index import torch_index
from tritonops._ops.images.on_cpu import crops_bytes
from tritonops._ops.images.recipe import Recipe
from tritonops._ops.read.field import Dense, Field, row_bytes
from tritonops._ops.read.job import Job, Selection
from tritonops._runtime.call import Call

MOST_SIDE, MOST_RESIZED = 2**16 - 1, 2**15  # so that the kernel's offsets stay in 32 bits


class Images:
    """A loader field of images that differ in size. It takes 24 bytes per image beside the pixels.

    It needs a `Convert` with a `size` or an `Augment` with a `crop`, and excludes `flip_rows` and
    `pixel_format`. Batches are `(B, C, H, W)`. Fields of one view must have the same sizes.
    `tritonops.save` stores it, and `Images(**tritonops.load(path, mmap=True))` maps it again.

    Args:
        values: The pixels of all images, row by row, of shape `(pixels, C)`. With the shape
            `(pixels,)`, as for masks, batches are `(B, H, W)`.
        sizes: The `(height, width)` of each image, at most 65,535 each.

    Examples:
        >>> photos = tritonops.data.Images(torch.zeros(26, 3), [(4, 5), (3, 2)])
        >>> resize = tritonops.Convert(size=(8, 8))
        >>> next(iter(tritonops.data.DeviceDataLoader(photos, 2, convert=resize))).shape
        torch.Size([2, 3, 8, 8])
    """

    _is_mask = False  # its rows were torchvision's `Mask`s
    _has_palettes = False  # its pixels are indices into them
    _sizes: tuple[int, ...] = ()  # the rows of each part, if it comes of a `Concat`

    def __init__(self, values: Any, sizes: Any) -> None:
        values, sizes = (
            plain_tensor(as_tensor(values, "values")).detach(),
            as_tensor(sizes, "sizes"),
        )
        if values.dim() not in (1, 2) or 0 in values.shape:
            raise ValueError(f"values has shape {tuple(values.shape)}; give (pixels, channels)")
        if sizes.shape[1:] != (2,) or sizes.is_floating_point():
            raise ValueError(
                f"sizes is {sizes.dtype} of shape {tuple(sizes.shape)}; give integers of (N, 2)"
            )
        sizes = sizes.to("cpu", torch.int64)
        bad = ((sizes < 1) | (sizes > MOST_SIDE)).any(1) | (
            sizes.prod(1) * values[0].numel() > 2**30
        )
        if bad.any():
            row = int(bad.byte().argmax())
            raise ValueError(
                f"sizes[{row}] is {sizes[row].tolist()}; give sides of 1 to {MOST_SIDE:,}, and at "
                "most 2**30 numbers in an image"
            )
        if (total := int(sizes.prod(1).sum())) != len(values):
            raise ValueError(f"sizes add up to {total} pixels, but values has {len(values)}")
        self._places, self._values = places_of(sizes).to(values.device), values.contiguous()

    @classmethod
    def from_rows(cls, images: Iterable[Any], layout: str | None = None) -> "Images":
        """Make the field from separate images.

        Args:
            images: PIL images, arrays or tensors. If their channels differ, grey and palette images
                become RGB, and a fourth channel is dropped. If all have palettes they keep their
                indices, which need `interpolation="nearest"`.
            layout: `"HWC"` or `"CHW"`, for arrays whose shapes are ambiguous.

        Returns:
            The field.

        Examples:
            >>> tritonops.data.Images.from_rows([torch.ones(50, 7, 3), torch.ones(9, 6)]).sizes[1]
            tensor([9, 6])
        """
        pictures = [picture(x, f"images[{i}]") for i, x in enumerate(images)]
        is_mask = bool(pictures) and pictures[0].kind == "Mask"
        has_palettes = all(x.palette is not None for x in pictures)
        made = cls(*joined_pictures(pictures, "images", layout))
        made._is_mask, made._has_palettes = is_mask, has_palettes
        return made

    def __len__(self) -> int:
        return len(self._places)

    @property
    def sizes(self) -> Tensor:
        """The height and the width of each image."""
        return self._places[:, 1:]

    def state_dict(self) -> dict[str, Tensor]:
        """What `tritonops.save` keeps.

        Returns:
            The arguments that make it again, with no copy of the pixels.
        """
        return {"values": self._values, "sizes": self.sizes}

    def _field(self) -> "ImageRows":
        return ImageRows([self._places, self._values], tuple(self.sizes.amin(0).tolist()))


def places_of(sizes: Tensor) -> Tensor:
    areas = sizes.prod(1, keepdim=True)
    return torch.cat([areas.cumsum(0) - areas, sizes], 1)


def images_of(places: Tensor, values: Any) -> Images:
    """Of parts that are checked."""
    images = object.__new__(Images)
    images._places, images._values = places, values
    return images


class ImageRows(Field, kind="Images"):
    def as_given(self) -> Images:
        return images_of(self.tensors[0], self.tensors[1])

    def _least(self, count: int) -> Layout:
        """As if all images had the least sides. A sample's stride is that of a pixel."""
        values = self.tensors[1]
        layout = dense((count, *self.options, *values.shape[1:]), values.dtype, values.device)
        return values._replace(shape=layout.shape, strides=(layout.strides[2], *layout.strides[1:]))

    def results(self, count: int, recipe: Recipe, name: str) -> list[Layout]:
        convert, augment, *_ = recipe
        if not (size := (convert and convert.size) or (augment and augment.crop)):
            raise ValueError(
                f"{name} has images of differing sizes; give its Convert a size or its Augment a "
                "crop. If they are sequences, put the dim that varies first, for a Ragged"
            )
        if max(size) > MOST_RESIZED * (convert.crop_pct if convert else 1):
            raise ValueError(f"{name} would be resized to {size}; give at most {MOST_RESIZED:,}")
        if convert and (convert.flip_rows or convert.pixel_format):
            raise ValueError(f"{name} is an Images, which cannot have flip_rows or a pixel_format")
        return Dense([self._least(count)]).results(count, recipe, name)

    def jobs(self, call: Call, outs: list[Layout], rows: Selection, recipe: Recipe) -> list[Job]:
        places = self.tensors[0]
        return [Job(outs[0], self._least(places.shape[0]), rows, recipe, places=places)]

    def images(self, index: Tensor) -> list[Tensor]:
        """Views of these, each of shape (H, W, ...). Synchronises with the GPU."""
        places, values = self.tensors
        chosen = places.index_select(0, torch_index(index)).tolist()
        return [values[at : at + h * w].unflatten(0, (h, w)) for at, h, w in chosen]

    def read(self, rows: Selection, recipe: Recipe) -> list[Tensor]:
        images, alone = self.images(rows.indices), rows._replace(indices=None)
        if rows.on_host and crops_bytes(images[0].dtype, images[0].dim() + 1, recipe):
            return [rows.cropped(images, recipe)]
        return [torch.cat([alone.finish(x[None], recipe, i) for i, x in enumerate(images)])]

    def describe(self, count: int) -> str:
        values = self.tensors[1]
        return f"{count} images of {values.dtype} pixels of shape {tuple(values.shape[1:])}"

    def subset(self, rows: Tensor, take: Callable[..., Tensor]) -> list[Tensor]:
        chosen = self.tensors[0][rows.to(self.tensors[0].device)]
        return [
            places_of(chosen[:, 1:]),
            take(self.tensors[1], chosen[:, 0], chosen[:, 1:].prod(1)),
        ]

    def subset_bytes(self, rows: Tensor) -> int:
        sizes = self.tensors[0][rows.to(self.tensors[0].device), 1:]
        return 24 * len(rows) + int(sizes.prod(1).sum()) * row_bytes(self.tensors[1])
