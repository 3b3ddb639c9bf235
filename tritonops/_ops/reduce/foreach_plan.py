"""Cutting many tensors into chunks of one size, so that every program has the same work."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple, TypeVar

from tritonops._core.dtypes import ELEMENTS
from tritonops._core.layout import VECTOR_BYTES, Dim, Layout, dense, dims_of, merged
from tritonops._ops.indexing import NARROW_LIMIT, Divisor, ceil_div, divisors
from tritonops._ops.reduce.foreach_kernel import chunk_peaks_kernel, tensor_peaks_kernel
from tritonops._ops.reduce.tiles import (
    WORD_BYTES,
    WORD_THREADS,
    Scoring,
    WordTile,
    as_bits,
    element_scoring,
    word_scoring,
)
from tritonops._runtime.call import Call, address, pointer

Item = TypeVar("Item")

CHUNK_BYTES = 65536  # of the narrowest tensor in a program, which pay for finding that tensor
TILE = WordTile(WORD_THREADS, WORD_THREADS, VECTOR_BYTES // WORD_BYTES, loads=4, unaligned=True)
PEAKS_BLOCK = 256
LENGTHS = (4, 16, 64, 256)  # that tuple arguments are padded to, since each is a compilation
OTHER_PARAMETER_BYTES = 512  # kept for what does not grow with the number of tensors


@dataclass(frozen=True)
class Format:
    """What the kernel must know of a tensor at compile time."""

    strided: bool  # its elements are not one run of memory, in any order
    elements: Scoring
    words: Scoring


@dataclass(frozen=True)
class Formats:
    items: tuple[Format, ...]

    def __getitem__(self, index: int) -> Format:
        return self.items[index]


class Strides(NamedTuple):
    size: int
    inner: tuple[Divisor, ...]
    strides: tuple[int, ...]


class Source(NamedTuple):
    """A tensor that is not empty."""

    number: int  # its place in the result
    layout: Layout
    dims: list[Dim]  # in memory order, without those that repeat the same elements
    size: int
    strided: bool

    @property
    def format(self) -> Format:
        dtype = self.layout.dtype
        scorings = element_scoring("max_abs", dtype), word_scoring("max_abs", dtype)
        return Format(self.strided, *scorings)


def plan_foreach_max_abs(call: Call, out: Layout, tensors: Sequence[Layout]) -> None:
    sources = [_source(number, x) for number, x in enumerate(tensors) if x.numel]
    sources.sort(key=lambda source: (not source.strided, str(source.layout.dtype)))
    chunk = CHUNK_BYTES // min(x.dtype.itemsize for x in tensors)
    spans, chunks = [(0, 0)] * len(tensors), 0
    for source in sources:
        spans[source.number] = chunks, chunks + ceil_div(source.size, chunk)
        chunks = spans[source.number][1]
    in_order = [source.number for source in sources] == list(range(len(tensors)))
    finished = in_order and chunks == len(tensors)  # each chunk's peak is a result
    peaks = out if finished else call.allocate(dense([chunks + 1], out.dtype, out.device))

    wide = chunks * chunk >= NARROW_LIMIT
    wide |= any(s.layout.span >= NARROW_LIMIT for s in sources if s.strided)
    while sources:
        count = _how_many_fit(call, sources, wide)
        group, sources = sources[:count], sources[count:]
        _launch_chunks(call, peaks.narrow(0, spans[group[0].number][0], 1), group, chunk, wide)
    for start in range(0, 0 if finished else len(tensors), LENGTHS[-1]):
        some = spans[start : start + LENGTHS[-1]]
        call.launch(
            tensor_peaks_kernel,
            len(some),
            warps=1,
            out=pointer(out.narrow(0, start, len(some)), as_bits(out.dtype)),
            peaks=pointer(peaks, as_bits(out.dtype)),
            spans=_padded(some, (0, 0)),
            SCORING=element_scoring("max_abs", out.dtype),
            BLOCK=PEAKS_BLOCK,
        )


def _source(number: int, x: Layout) -> Source:
    dims = merged(dim for dim in dims_of(x) if dim.strides[0]) or [Dim(1, (1,))]
    size = prod(dim.size for dim in dims)
    return Source(number, x, dims, size, len(dims) > 1 or dims[0].strides[0] != 1)


def _padded(items: list[Item], filler: Item) -> tuple[Item, ...]:
    return (*items, *[filler] * (_padded_length(len(items)) - len(items)))


def _padded_length(count: int) -> int:
    return next(length for length in LENGTHS if length >= count)


def _rank(sources: list[Source]) -> int:
    return max([2, *(len(source.dims) for source in sources)])


def _how_many_fit(call: Call, sources: list[Source], wide: bool) -> int:
    """Of the first `sources`, in the device's kernel parameters."""
    integer, room = 8 if wide else 4, call.hardware.parameter_bytes - OTHER_PARAMETER_BYTES
    for length in reversed(LENGTHS):
        group = sources[:length]
        walks = _padded_length(sum(source.strided for source in group)) * (4 * _rank(group) - 2)
        if _padded_length(len(group)) * (8 + integer) + walks * integer <= room:
            break
    return len(group)


def _launch_chunks(
    call: Call, peaks: Layout, sources: list[Source], chunk: int, wide: bool
) -> None:
    ends, formats, firsts = [0], [], []
    for i, source in enumerate(sources):
        ends.append(ceil_div(ends[-1], chunk) * chunk + source.size)
        if source.format not in formats:
            formats.append(source.format)
            firsts.append(i)
    rank, walks = _rank(sources), []
    for source in (source for source in sources if source.strided):
        dims = [Dim(1, (0,))] * (rank - len(source.dims)) + source.dims
        strides = tuple(dim.strides[0] for dim in dims)
        walks.append(Strides(source.size, divisors(dim.size for dim in dims), strides))
    call.launch(
        chunk_peaks_kernel,
        ceil_div(ends[-1], chunk),
        warps=TILE.warps,
        wide=wide,
        loads_first=True,
        out=pointer(peaks, as_bits(peaks.dtype)),
        addresses=_padded([address(source.layout) for source in sources], address(None)),
        ends=(0, *_padded(ends[1:], ends[-1])),
        walks=_padded(walks, walks[0]) if walks else (0,),
        firsts=(*firsts, len(sources)),
        chunk=chunk,
        FORMATS=Formats(tuple(formats)),
        RESULT=ELEMENTS[peaks.dtype],
        TILE=TILE,
    )
