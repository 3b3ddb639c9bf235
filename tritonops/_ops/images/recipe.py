"""All that happens to one field's samples, and how that passes through an operator's schema."""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritonops._core.augment import (
    Augment,
    augmented,
    decode_augment,
    encode_augment,
    warn_of_interleaved,
)
from tritonops._core.convert import (
    Convert,
    converted,
    decode,
    encode,
    is_per_channel,
    statistics_of,
    value_count,
)
from tritonops._core.layout import Layout
from tritonops._runtime.upload import upload

# A sample has a word of random bits for each of these. The flip is the lowest bit of the shift's.
CROP, SHIFT, CUTOUT, WORDS = 0, 1, 2, 4
STREAM_BITS = 48  # stream s starts at counter (s + 1) << 48, clear of the counters that draw rows


class Recipe(NamedTuple):
    """`mean` and `std` are the Convert's, with a tensor or its layout in place of a stand-in."""

    convert: Convert | None = None
    augment: Augment | None = None
    mean: Any = 0.0
    std: Any = 1.0

    @property
    def is_plain(self) -> bool:
        """Whether the copy kernel can do it all."""
        if self.augment or (convert := self.convert) is None:
            return self.augment is None
        beyond = convert.size or convert.channel_dim is not None or statistics_of([convert])
        return convert.dtype.is_floating_point and not beyond

    @property
    def counts(self) -> tuple[int, int]:
        return value_count(self.mean), value_count(self.std)

    @property
    def per_channel(self) -> bool:
        return self.convert is not None and is_per_channel(self.convert, self.counts)

    def result(self, batch: Layout, name: str) -> Layout:
        """The layout of a dense `batch` afterwards, or an error that blames `name`."""
        if self.convert:
            batch = converted(self.convert, batch, name, self.counts)
        if self.augment:
            batch = augmented(self.augment, self.convert, self.per_channel, batch, name)
        return batch


def recipe_of(convert: Convert | None, augment: Augment | None) -> Recipe:
    return Recipe(convert, augment, *((convert.mean, convert.std) if convert else ()))


def check_augments(
    names: Sequence[str], batches: Sequence[Layout], recipes: Sequence[Recipe]
) -> None:
    """Warn of Augments that may not do what was meant to these fields of a loader or a buffer."""
    cropped: dict[Any, tuple[str, Any]] = {}
    for name, batch, (convert, augment, *_) in zip(names, batches, recipes):
        if augment:
            warn_of_interleaved(convert, batch.shape[1:], name)
        if augment and augment.crop:
            turned = convert is not None and convert.layout == "HWC"
            image = (convert and convert.size) or tuple(batch.shape[-2 - turned :][:2])
            first, size = cropped.setdefault(augment.crop, (name, image))
            if size != image:
                warnings.warn(
                    f"{first} and {name} have one crop, but images of {size} and {image}, so their "
                    "windows show different places; give their Converts one size",
                    stacklevel=2,
                )


def encode_recipes(converts: Sequence[Convert | None], augments: Sequence[Augment | None]) -> str:
    """One text for all fields. Without an Augment it is that of their Converts."""
    return ";".join(
        encode(convert) + (f"|{encode_augment(augment)}" if augment else "")
        for convert, augment in zip(converts, augments)
    )


def decode_recipes(text: str, statistics: Sequence[Any] | None, count: int) -> list[Recipe]:
    """The recipes of `count` fields, which take their tensors from `statistics` in turn."""
    left = iter(statistics or ())
    recipes = [_decode(part, left) for part in text.split(";")] if text else [Recipe()] * count
    if len(recipes) != count:
        raise ValueError(f"convert has {len(recipes)} entries for {count} fields")
    return recipes


def _decode(text: str, statistics: Iterator[Any]) -> Recipe:
    convert, _, augment = text.partition("|")
    recipe = recipe_of(decode(convert), decode_augment(augment))
    mean, std = [next(statistics, None) if isinstance(x, Tensor) else x for x in recipe[2:]]
    if mean is None or std is None:
        raise ValueError("statistics lacks a tensor for a Convert's mean or std")
    return recipe._replace(mean=mean, std=std)


def statistics_on(
    device: torch.device, statistics: Sequence[Tensor], inputs: Sequence[Tensor] = ()
) -> list[Tensor] | None:
    """The present values of a Convert's tensors, where the samples are. They get no gradient.

    If `inputs` need one, these are copies: running statistics change before the backward pass.
    """
    if not statistics:
        return None
    values = [each.detach() if each.requires_grad else each for each in statistics]
    values = [upload(each, device, "a Convert's mean or std") for each in values]
    return [each.clone() for each in values] if any(x.requires_grad for x in inputs) else values


def fitted(convert: Convert, height: int, width: int) -> list[tuple[int, int]]:
    """For each axis: the size that an image is scaled to, and where that starts in the result."""
    assert convert.size
    rows, columns = scaled = convert.size
    if convert.fit != "stretch":
        excess = height * columns - width * rows  # positive for an image that is taller
        if excess >= 0 if convert.fit == "letterbox" else excess < 0:
            scaled = rows, max((2 * width * rows + height) // (2 * height), 1)
        else:
            scaled = max((2 * height * columns + width) // (2 * width), 1), columns
    if convert.fit == "crop":
        return [(n, -((n - size) // 2)) for n, size in zip(scaled, convert.size)]
    return [(n, (size - n) // 2) for n, size in zip(scaled, convert.size)]
