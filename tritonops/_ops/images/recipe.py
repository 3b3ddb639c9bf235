"""All that happens to one field's samples, and how that passes through an operator's schema."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritonops._core.augment import Augment, augmented, changed, changes_colour, decode_augment
from tritonops._core.convert import (
    Convert,
    channel_axis,
    decode,
    default_channel_axis,
    encode,
    is_per_channel,
    statistics_of,
    value_count,
)
from tritonops._core.converted import converted
from tritonops._core.layout import Layout
from tritonops._runtime.upload import upload


class Recipe(NamedTuple):
    """`mean` and `std` are the Convert's, with a tensor or its layout in place of a stand-in."""

    convert: Convert | None = None
    augment: Augment | None = None
    mean: Any = 0.0
    std: Any = 1.0

    def is_plain(self, rank: int) -> bool:
        """Whether the copy kernel can do it all, for a batch of this rank."""
        if self.augment or (convert := self.convert) is None:
            return self.augment is None
        elsewhere = self.per_channel and channel_axis(convert, rank) != default_channel_axis(rank)
        beyond = convert.size or convert.pixel_format or elsewhere
        return convert.dtype.is_floating_point and not (beyond or statistics_of([convert]))

    @property
    def rounds(self) -> bool:
        """Whether integers come of arithmetic in floats, and not of a cast."""
        convert, augment = self.convert, self.augment
        if convert is None or convert.dtype.is_floating_point:
            return False
        resizes = convert.size or (augment and augment.scale)
        blends = resizes and convert.interpolation != "nearest"
        return bool(blends or convert.pixel_format or changes_colour(augment))

    @property
    def counts(self) -> tuple[int, int]:
        return value_count(self.mean), value_count(self.std)

    @property
    def per_channel(self) -> bool:
        return self.convert is not None and is_per_channel(self.convert, self.counts)

    def on(self, dtype: torch.dtype) -> "Recipe":
        """For samples of `dtype`. An Augment that computes needs a Convert, which then keeps it."""
        augment = self.augment
        if self.convert or not (augment and (augment.scale or changes_colour(augment))):
            return self
        return self._replace(convert=Convert(dtype, layout=None if augment._checks else "CHW"))

    def centred(self, dtype: torch.dtype) -> "Recipe":
        """The same size of result with nothing drawn, for evaluation."""
        convert, augment, *_ = self.on(dtype)
        if augment and augment.scale and convert and not convert.size:
            convert = replace(convert, size=augment.crop, fit="crop")
            return self._replace(convert=convert, augment=None)
        if not (augment and augment.crop):
            return self._replace(augment=None)
        still = Augment(crop=augment.crop, padding=augment.padding)
        return self._replace(augment=changed(still, _checks=augment._checks))

    def result(self, batch: Layout, name: str) -> Layout:
        """The layout of a dense `batch` afterwards, or an error that blames `name`."""
        dtype, recolours = batch.dtype, changes_colour(self.augment)
        convert, augment, *_ = self.on(dtype)
        if recolours and not (dtype.is_floating_point or dtype == torch.uint8):
            raise TypeError(f"{name} is {dtype}; colour options need uint8 or floats")
        batch = converted(convert, batch, name, self.counts) if convert else batch
        if augment is None:
            return batch
        if recolours and dtype.is_floating_point and not batch.dtype.is_floating_point:
            raise TypeError(f"{name} is {dtype}; with colour options it must stay floating")
        batch = augmented(augment, convert, self.per_channel, batch, name)
        is_photo = recolours or batch.shape[1:][-3:-2] == (3,)
        if augment.scale and dtype == torch.uint8 and not (self.convert or is_photo):
            raise TypeError(
                f"{name} is {dtype}, and its Augment has a scale, which would blend labels; give "
                'it a Convert, for a mask with interpolation="nearest"'
            )
        return batch


def recipe_of(convert: Convert | None, augment: Augment | None) -> Recipe:
    return Recipe(convert, augment, *((convert.mean, convert.std) if convert else ()))


def encode_recipes(converts: Sequence[Convert | None], augments: Sequence[Augment | None]) -> str:
    """Serialise all fields' recipes into one string; without an Augment, just their Converts."""
    return ";".join(
        encode(convert) + (f"|{augment._text}" if augment else "")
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
