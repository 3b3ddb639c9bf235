"""Which store holds which value of a step, and in what layout.

A step's values are `observations` tensors of `obs`, as many of `next_obs`, and then the rest.
`stores` has a tensor for each value, but if `frames > 0`, `next_obs` shares those of `obs`, which
then hold a frame in each row. `frames` is the most that any field has, and `stacks` tells of each.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from tritonops._core.layout import Layout, dense

OBS, NEXT_OBS, REST = 0, 1, 2  # a value's role, and its line in an index of rows


class StoreSlot(NamedTuple):
    """Where a value is kept."""

    store: int
    role: int


def store_slots(stores: int, frames: int, observations: int) -> list[StoreSlot]:
    shared = observations if frames else 0
    return [
        StoreSlot(value - shared * (value >= observations), min(value // observations, REST))
        for value in range(stores + shared)
    ]


class Stack(NamedTuple):
    """How a field of shared observations is made of frames. One that is no stack has 1."""

    frames: int
    joined: bool = False  # along their own first axis, as by `cat`; otherwise along a new one

    def frame_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """From the shape of one observation."""
        if self.joined:
            return (shape[0] // self.frames, *shape[1:])
        return tuple(shape[self.frames > 1 :])

    def rows(self, store: Layout) -> Layout:
        """The overlapping view of a store of frames in which each row is a whole observation."""
        if self.frames < 2:
            return store
        count, frame = store.shape[0] - self.frames + 1, store.shape[1:]
        if self.joined:
            return store._replace(shape=(count, self.frames * frame[0], *frame[1:]))
        strides = (store.strides[0], *store.strides)
        return store._replace(shape=(count, self.frames, *frame), strides=strides)

    def newest(self, values: Layout) -> Layout:
        """The last frame of each observation."""
        if self.joined:
            length = values.shape[1] // self.frames
            return values.narrow(1, values.shape[1] - length, length)
        return values.select(1, self.frames - 1) if self.frames > 1 else values


def encode_stacks(stacks: Sequence[Stack]) -> str:
    return ";".join(f"{frames}{'j' * joined}" for frames, joined in stacks)


def decode_stacks(text: str, frames: int, observations: int) -> list[Stack]:
    """A `Stack` for each shared field. Without a text, as from release 0.1, each has `frames`."""
    if not text:
        return [Stack(frames)] * (observations if frames else 0)
    return [Stack(int(part.rstrip("j")), part.endswith("j")) for part in text.split(";")]


_INFINITIES = {
    torch.float16: 0x7C00,
    torch.bfloat16: 0x7F80,
    torch.float32: 0x7F80 << 16,
    torch.float64: 0x7FF0 << 48,
}


def infinity_bits(dtype: torch.dtype) -> int:
    """Above this magnitude, the bits of a real number or of a complex one's part are a NaN.

    It is 0 for a dtype whose observations are compared by their bits alone.
    """
    return _INFINITIES.get(dtype.to_real(), 0)


class Source(NamedTuple):
    """How a value is read."""

    store: int  # for `obs` and `next_obs`, modulo `observations` it is the number of the field
    role: int
    rows: Layout  # a view of the store with a whole value in each row
    frames: int  # rows of the store in a value

    def raw(self, count: int) -> Layout:
        return dense((count, *self.rows.shape[1:]), self.rows.dtype, self.rows.device)


def sources(
    stores: Sequence[Layout], frames: int, observations: int, next_obs: bool, stacks: str
) -> list[Source]:
    shared = decode_stacks(stacks, frames, observations)

    def source(store: int, role: int) -> Source:
        stack = shared[store] if store < len(shared) else Stack(1)
        return Source(store, role, stack.rows(stores[store]), stack.frames)

    places = store_slots(len(stores), frames, observations)
    return [source(*home) for home in places if next_obs or home.role != NEXT_OBS]
