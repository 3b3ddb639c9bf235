"""Hypothesis strategies for tensors with awkward layouts."""

import math

import torch
from hypothesis import strategies as st

from tests.support import noise

# Around the edges of vectors, tiles and blocks.
SIZES = st.sampled_from([1, 2, 3, 4, 5, 8, 16, 17, 33, 64, 70, 130])


@st.composite
def shapes(draw, min_rank=0, max_rank=5, most=6000, empty=True):
    shape = draw(st.lists(SIZES, min_size=min_rank, max_size=max_rank))
    while math.prod(shape) > most:
        shape[shape.index(max(shape))] = 2
    if shape and empty and draw(st.integers(0, 15)) == 15:
        shape[draw(st.integers(0, len(shape) - 1))] = 0
    return tuple(shape)


@st.composite
def views(draw, shape, dtype, writable=False, values=noise):
    """A view of this shape: permuted, padded, stepped and offset, and if only read, overlapping."""
    strides, step = [0] * len(shape), draw(st.sampled_from([1, 1, 1, 2]))
    order = range(len(shape) - 1, -1, -1)
    for dim in draw(st.one_of(st.just(order), st.permutations(order))):
        strides[dim] = step
        step *= max(shape[dim], 1) + draw(st.sampled_from([0, 0, 0, 1, 16]))
    if shape and not writable and draw(st.integers(0, 3)) == 3:
        strides[draw(st.integers(0, len(shape) - 1))] = draw(st.sampled_from([0, 0, 1, 3]))
    offset = draw(st.sampled_from([0, 0, 16, 1, 2, 7]))
    reach = sum(max(n - 1, 0) * stride for n, stride in zip(shape, strides))
    return values(offset + reach + 17, dtype=dtype).as_strided(shape, strides, offset)


def whole_storage(view):
    """All the memory under a view, flat."""
    return torch.empty(0, dtype=view.dtype, device=view.device).set_(view.untyped_storage())


def twin(view):
    """The same view of a copy of the storage."""
    return whole_storage(view).clone().as_strided(view.shape, view.stride(), view.storage_offset())
