"""All that happens to one field's samples, and how that passes through an operator's schema."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritonops._core.augment import (
    Augment,
    augmented,
    changes_colour,
    decode_augment,
    encode_augment,
    warn_of_interleaved,
)
from tritonops._core.convert import (
    Convert,
    decode,
    encode,
    is_per_channel,
    statistics_of,
    value_count,
)
from tritonops._core.converted import converted
from tritonops._core.layout import Layout
from tritonops._core.pixels import as_rgb
from tritonops._runtime.upload import upload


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
        beyond = convert.size or convert.pixel_format or convert.channel_dim is not None
        return convert.dtype.is_floating_point and not (beyond or statistics_of([convert]))

    @property
    def counts(self) -> tuple[int, int]:
        return value_count(self.mean), value_count(self.std)

    @property
    def per_channel(self) -> bool:
        return self.convert is not None and is_per_channel(self.convert, self.counts)

    def on(self, dtype: torch.dtype) -> "Recipe":
        """For samples of `dtype`. An Augment that computes needs a Convert, which then keeps it."""
        computes = self.augment and (self.augment.scale or changes_colour(self.augment))
        return self._replace(convert=Convert(dtype)) if computes and not self.convert else self

    def centred(self, dtype: torch.dtype) -> "Recipe":
        """The same size of result with nothing drawn, for evaluation."""
        convert, augment, *_ = self.on(dtype)
        if augment and augment.scale and convert and not convert.size:
            return self._replace(
                convert=replace(convert, size=augment.crop, fit="crop"), augment=None
            )
        return self._replace(
            augment=Augment(crop=augment.crop) if augment and augment.crop else None
        )

    def result(self, batch: Layout, name: str) -> Layout:
        """The layout of a dense `batch` afterwards, or an error that blames `name`."""
        real = batch.dtype.is_floating_point
        if changes_colour(self.augment) and not (real or batch.dtype == torch.uint8):
            raise TypeError(f"{name} is {batch.dtype}; colour options need uint8 or floats")
        if (
            changes_colour(self.augment)
            and real
            and not (self.convert or batch).dtype.is_floating_point
        ):
            raise TypeError(f"{name} is {batch.dtype}; with colour options it must stay floating")
        if self.augment and self.augment.scale and not (self.convert or real):
            raise TypeError(
                f"{name} is {batch.dtype}, and its Augment has a scale; give a Convert to a "
                'floating dtype, or for a mask one with interpolation="nearest"'
            )
        self = self.on(batch.dtype)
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
            if convert and convert.pixel_format:
                batch = as_rgb(batch, convert.pixel_format, name)
            image = (convert and convert.size) or tuple(batch.shape[-2 - turned :][:2])
            first, size = cropped.setdefault((augment.crop, augment.view), (name, image))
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
