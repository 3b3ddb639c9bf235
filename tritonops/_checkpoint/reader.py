"""Reading a safetensors file: its header at once, and each tensor when its place is known.

The file is mapped only for `mmap=True`. A mapped file ends the process if it is cut short, and
holds its tensors at addresses that need not be aligned.
"""

import ctypes
import json
import mmap
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from io import FileIO
from math import prod
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tritonops._core.layout import dense
from tritonops._core.memory import allocating

CPU = torch.device("cpu")
MAX_RANK = 64
MAX_HEADER_BYTES = 100_000_000  # the limit of the format
MAX_HEADER_DEPTH = 128  # likewise
_BYTES_PER_THREAD = 2**22  # the least that repays starting a thread
_HUGE_PAGE = 2**21  # bytes
_MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0  # named in Python from 3.13 on
_JSON_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?')
_DTYPES = {
    "BOOL": torch.bool,
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    "BF16": torch.bfloat16,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F4": torch.float4_e2m1fn_x2,
}


class OpenFile:
    """A file that stays the same one, even if another takes its name."""

    def __init__(self, path: Path) -> None:
        check_regular(path)
        self.path, self._file = path, FileIO(path)
        self._stamp = self._current_stamp()
        self.size = self._stamp[0]
        self.mapped: Tensor | None = None

    def map(self) -> None:
        """Copy on write, with no swap set aside, so that the file may be larger than memory."""
        flags = mmap.MAP_PRIVATE | _MAP_NORESERVE
        memory = mmap.mmap(self._file.fileno(), self.size, flags)
        self.mapped = torch.frombuffer(memory, dtype=torch.uint8)

    def close(self) -> None:
        self._file.close()

    def read(self, start: int, size: int) -> bytearray:
        data = bytearray(size)
        self.read_into(start, memoryview(data))
        return data

    def read_into(self, start: int, memory: memoryview) -> None:
        while memory:
            if hasattr(os, "preadv"):
                count = os.preadv(self._file.fileno(), [memory[: 2**30]], start)
            else:
                self._file.seek(start)
                count = self._file.readinto(memory[: 2**30])
            if not count:
                raise EOFError(f"{self.path.name} was truncated while it was being read")
            start, memory = start + count, memory[count:]

    def read_in_parallel(self, start: int, memory: memoryview) -> None:
        """Only for new memory: after an interrupt, a thread may still be writing to it."""
        threads = min(torch.get_num_threads(), len(memory) // _BYTES_PER_THREAD)
        if threads < 2 or not hasattr(os, "preadv"):
            return self.read_into(start, memory)
        step = -(-len(memory) // threads)
        with ThreadPoolExecutor(threads) as pool:
            parts = [(start + i, memory[i : i + step]) for i in range(0, len(memory), step)]
            for future in [pool.submit(self.read_into, *part) for part in parts]:
                future.result()

    def check_unchanged(self) -> None:
        if self._current_stamp() != self._stamp:
            raise ValueError(f"{self.path.name} was written to while it was being read")

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns


def check_regular(path: Path) -> None:
    if path.exists() and not path.is_file():
        raise ValueError("it is a folder, pipe or device; give the name of an ordinary file")


class View(NamedTuple):
    base: "StoredTensor"
    offset: int  # in elements
    strides: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class StoredTensor:
    """A tensor that is still in its file, in row-major order or as a view of one that is."""

    file: OpenFile
    start: int  # bytes from the start of the file
    dtype: torch.dtype
    shape: tuple[int, ...]
    order: tuple[int, ...] | None = None  # its dims in memory once read, outermost first
    view: "View | None" = None  # if its elements lie among those of another

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def as_complex(self) -> "StoredTensor":
        if self.shape[-1:] != (2,) or self.dtype not in (torch.half, torch.float, torch.double):
            raise ValueError("a complex tensor is not stored as pairs of reals")
        return replace(self, dtype=self.dtype.to_complex(), shape=self.shape[:-1])

    def read(self, device: torch.device = CPU) -> Tensor:
        if self.view:
            layout = dense(self.shape, self.dtype, CPU)._replace(strides=self.view.strides)
            start = self.start + self.view.offset * self.dtype.itemsize
            count = layout.span // self.dtype.itemsize
            under = StoredTensor(self.file, start, self.dtype, (count,))
            return under.read(device).as_strided(self.shape, self.view.strides)
        if self.file.mapped is not None and not (self.order or self.start % self.dtype.itemsize):
            stored = self.file.mapped[self.start : self.start + self.nbytes]
            return stored.view(self.dtype).view(self.shape)
        order = self.order or range(len(self.shape))
        with allocating("a tensor", self.nbytes, device, "load it on another device"):
            out = torch.empty_permuted(self.shape, tuple(order), dtype=self.dtype, device=device)
        if _takes_bytes(out):
            prefer_huge_pages(out)
            self.file.read_in_parallel(self.start, _memory_of(out))
        elif type(out) is Tensor and not out.is_meta:
            out.copy_(replace(self, order=None).read())
        return out

    def read_into(self, target: Tensor) -> None:
        """Overwrite `target`, which has this shape and whose storage was checked."""
        target = target.detach()
        if target.dtype == self.dtype and not self.view and _takes_bytes(target):
            torch.autograd.graph.increment_version(target)
            self.file.read_into(self.start, _memory_of(target))
        else:
            target.copy_(replace(self, order=None).read())

    def read_array(self) -> np.ndarray:
        array = np.empty(self.shape, torch.empty(0, dtype=self.dtype, device=CPU).numpy().dtype)
        self.file.read_into(self.start, array.reshape(-1).view(np.uint8).data)
        return array


def _takes_bytes(t: Tensor) -> bool:
    """Whether `t` lies in host memory just as it does in a file."""
    plain = type(t) is Tensor and not (t.is_conj() or t.is_neg())
    return plain and t.is_cpu and t.is_contiguous()


def prefer_huge_pages(new: Tensor) -> None:
    """Most of the time to fill new memory goes to page faults. NumPy gives Linux the same hint."""
    if new.nbytes >= 2 * _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -new.data_ptr() % _HUGE_PAGE
        start, size = new.data_ptr() + skipped, (new.nbytes - skipped) // _HUGE_PAGE * _HUGE_PAGE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)


def _memory_of(t: Tensor) -> memoryview:
    """Not through `Tensor.numpy()`, after which the storage could never be resized."""
    if not t.numel():
        return memoryview(bytearray())
    interface = {"data": (t.data_ptr(), False), "shape": (t.nbytes,), "typestr": "|u1"}
    return np.asarray(SimpleNamespace(owner=t, __array_interface__=interface | {"version": 3})).data


def parse_json(text: bytes | bytearray, max_depth: int) -> Any:
    """Raises RecursionError past `max_depth`, before Python's parser can overflow the C stack."""
    marks = np.frombuffer(_JSON_STRING.sub(b"", text), np.uint8)
    marks = marks[np.isin(marks, list(b"[]{}"))]
    steps = np.isin(marks, list(b"[{")).astype(np.int8) * 2 - 1
    if steps.cumsum(dtype=np.int32).max(initial=0) > max_depth:
        raise RecursionError(f"nested more than {max_depth} deep")
    return json.loads(text.decode())


def read_header(file: OpenFile) -> tuple[dict[str, StoredTensor], dict[str, str]]:
    """The tensors by name, in the order in which they lie, and the file's metadata."""
    first = file.read(0, min(file.size, 8))
    try:
        return _header(file, int.from_bytes(first, "little"))
    except (ValueError, RecursionError) as error:
        if first.startswith(b"PK\x03\x04"):
            raise ValueError(
                "it is a zip archive, such as torch.save writes, and not a safetensors file"
            ) from None
        raise ValueError(f"it is truncated, damaged or not a safetensors file ({error})") from error


def _header(file: OpenFile, length: int) -> tuple[dict[str, StoredTensor], dict[str, str]]:
    if length > min(file.size - 8, MAX_HEADER_BYTES):
        raise ValueError(f"it has {file.size:,} bytes, and claims a header of {length:,}")
    header = parse_json(file.read(8, length), MAX_HEADER_DEPTH)
    if not isinstance(header, dict):
        raise ValueError("its header is no JSON object")
    metadata = header.pop("__metadata__", None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(x, str) for x in metadata.values()):
        raise ValueError("its metadata are not strings")
    tensors = [(name, _entry(file, 8 + length, name, entry)) for name, entry in header.items()]
    tensors.sort(key=lambda item: (item[1].start, item[1].nbytes))
    end = 8 + length
    for name, tensor in tensors:
        if tensor.start != end:
            raise ValueError(f"{name!r:.200} does not start where the tensor before it ends")
        end += tensor.nbytes
    if end != file.size:
        raise ValueError(f"it has {file.size:,} bytes, and its header describes {end:,}")
    return dict(tensors), metadata


def _entry(file: OpenFile, data_start: int, name: str, entry: Any) -> StoredTensor:
    match entry:
        case {"dtype": str(code), "shape": list(shape), "data_offsets": [int(start), int(end)]}:
            pass
        case _:
            raise ValueError(f"{name!r:.200} lacks a dtype, a shape or offsets")
    if code not in _DTYPES:
        raise ValueError(f"{name!r:.200} has the dtype {code!r:.40}, which torch lacks")
    # Complex numbers that are stored as pairs add a dim.
    if len(shape) > MAX_RANK + 1 or not all(type(n) is int and 0 <= n < 2**63 for n in shape):
        raise ValueError(f"{name!r:.200} claims an impossible shape")
    if code == "F4":  # the file counts values, and torch counts pairs of them
        if not shape or shape[-1] % 2:
            raise ValueError(f"{name!r:.200} has 4-bit values that do not pair up")
        shape[-1] //= 2
    tensor = StoredTensor(file, data_start + start, _DTYPES[code], tuple(shape))
    if end - start != tensor.nbytes:
        raise ValueError(f"the offsets of {name!r:.200} do not fit its shape")
    return tensor
