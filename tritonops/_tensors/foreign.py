"""Tensors over memory that another library owns."""

import ctypes
import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tritonops._core.checks import check_storage, whole_number
from tritonops._core.columns import library_of
from tritonops._core.dtypes import element
from tritonops._core.host import as_array, as_tensor, usable_strides
from tritonops._core.layout import dense
from tritonops._core.memory import mark_read_only
from tritonops._runtime.internals.dispatch import no_function_modes


def map_buffer(
    buffer: Any,
    shape: int | Sequence[int] | None = None,
    dtype: torch.dtype | None = None,
    *,
    offset: int = 0,
    strides: Sequence[int] | None = None,
) -> Tensor:
    """A tensor over memory that another library owns. It copies nothing, and keeps `buffer` alive.

    With only `buffer`, or with its own shape and dtype, the tensor has its strides too. Otherwise
    the buffer must be one block of bytes. Empty, short or misaligned buffers and negative strides
    are refused. If the buffer names a CUDA stream, the current stream waits for it.

    A read-only buffer maps with a warning, and tritonops refuses to write to the tensor or its
    views. Torch does not check: writing to a file that is mapped for reading ends the process.

    Args:
        buffer: A tensor, or an object with the buffer protocol, DLPack or
            `__cuda_array_interface__`.
        shape: By default one dim, with all the bytes from `offset` on.
        dtype: How to read the bytes, in native byte order. By default the buffer's own dtype.
        offset: The number of bytes to skip.
        strides: The stride of each dim, in elements. By default row-major, with no gaps.

    Returns:
        A tensor that shares the memory. For a tensor, a view of it outside autograd.

    Examples:
        >>> padded_rows = bytearray([1, 2, 0, 0, 3, 4, 0, 0])
        >>> tritonops.map_buffer(padded_rows, (2, 2), strides=(4, 1)).tolist()
        [[1, 2], [3, 4]]
    """
    tensor, writable = _view(buffer, "buffer")
    as_it_is = (
        dtype is None if shape is None else np.array_equal(as_array(shape, "shape"), tensor.shape)
    )
    if not (as_it_is and dtype in (None, tensor.dtype) and strides is None and offset == 0):
        dtype = dtype or tensor.dtype
        if not tensor.is_contiguous() and _has_buffer_protocol(buffer):
            # A video plane shows its pixels through DLPack, and its padding too as a buffer.
            tensor, writable = _from_host(buffer, "buffer")
        tensor = _reinterpret(tensor, shape, dtype, offset, strides, isinstance(buffer, Tensor))
    _check_aligned("buffer", tensor.data_ptr(), tensor.dtype.itemsize)
    if not writable:
        mark_read_only(tensor)
        message = "buffer is read-only, which torch's operators do not check; clone the tensor"
        warnings.warn(f"{message} before writing to it", stacklevel=2)
    return tensor


def _view(buffer: Any, name: str) -> tuple[Tensor, bool]:
    """The buffer as it describes itself, and whether it may be written."""
    if buffer is None:
        raise ValueError(f"{name} is None; there is no memory to map")
    if isinstance(buffer, Tensor):
        if buffer.is_meta or buffer.layout != torch.strided or buffer.is_nested:
            raise ValueError(f"{name} is a meta, sparse or nested tensor; give a dense one")
        if buffer.is_quantized:
            raise ValueError(f"{name} is a quantised tensor; give its int_repr()")
        check_storage(name, buffer)
        tensor, writable = buffer.detach(), True
    elif hasattr(buffer, "__cuda_array_interface__"):
        tensor, writable = _from_cuda_interface(buffer, name)
    elif hasattr(buffer, "__dlpack__") and not isinstance(buffer, np.ndarray):
        tensor, writable = _from_dlpack(buffer, name)
    else:
        tensor, writable = _from_host(buffer, name)
    if not tensor.numel():
        raise ValueError(f"{name} is empty; there is no memory to map")
    return tensor, writable


def _check_aligned(name: str, address: int, itemsize: int) -> None:
    if address % itemsize:
        raise ValueError(f"{name} is misaligned: its address is no multiple of {itemsize} bytes")


def _element_strides(
    name: str, shape: Sequence[int], strides: Sequence[int], itemsize: int
) -> tuple[int, ...]:
    strides = usable_strides(shape, strides, itemsize)
    if any(step < 0 or step % itemsize for step in strides):
        raise ValueError(
            f"{name} has strides {tuple(strides)}; a tensor cannot have a negative stride or one "
            "that splits an element. Copy it, or for bottom-up frames use Convert(flip_rows=True)"
        )
    return tuple(stride // itemsize for stride in strides)


def _torch_dtype(name: str, dtype: np.dtype) -> torch.dtype:
    if dtype.kind not in "biufc" or not dtype.isnative:
        raise ValueError(f"{name} holds {dtype}; only numbers in this machine's byte order map")
    return torch.from_numpy(np.empty(0, dtype)).dtype


def _has_buffer_protocol(buffer: Any) -> bool:
    try:
        memoryview(buffer).release()
    except (TypeError, ValueError, BufferError):
        return False
    return True


def _from_dlpack(buffer: Any, name: str) -> tuple[Tensor, bool]:
    producer = _CheckedProducer(buffer, name)
    try:
        return torch.from_dlpack(producer), not producer.read_only
    except (BufferError, NotImplementedError):  # such as a pixel format that DLPack cannot describe
        if not _has_buffer_protocol(buffer):
            raise
    return _from_host(buffer, name)


def _from_host(buffer: Any, name: str) -> tuple[Tensor, bool]:
    try:  # the memoryview also stops an mmap or a bytearray from closing or moving under us
        array = buffer if isinstance(buffer, np.ndarray) else np.asarray(memoryview(buffer))
    except TypeError:
        raise TypeError(
            f"{name} is a {type(buffer).__name__}; give an object with the buffer protocol, DLPack "
            "or __cuda_array_interface__"
        ) from None
    if array.dtype == "S1":  # C's `char`
        array = array.view(np.uint8)
    _torch_dtype(name, array.dtype)
    _element_strides(name, array.shape, array.strides, array.itemsize)
    _check_aligned(name, array.ctypes.data, array.dtype.alignment)
    _, read_only = array.__array_interface__["data"]
    return as_tensor(array, name), not read_only


def _from_cuda_interface(buffer: Any, name: str) -> tuple[Tensor, bool]:
    interface = buffer.__cuda_array_interface__
    (address, read_only), shape = interface["data"], tuple(interface["shape"])
    dtype = _torch_dtype(name, np.dtype(interface["typestr"]))
    if interface.get("mask") is not None:
        raise ValueError(f"{name} is a masked array; a tensor has no mask")
    if not address or 0 in shape:
        raise ValueError(f"{name} is empty; there is no memory to map")
    _check_aligned(name, address, dtype.itemsize)
    layout = dense(shape, dtype, torch.device("cuda"))
    if interface.get("strides") is not None:
        layout = layout._replace(
            strides=_element_strides(name, shape, interface["strides"], dtype.itemsize)
        )
    # Torch refuses read-only memory and ignores `stream`, so it is shown plain bytes.
    plain = {"data": (address, False), "shape": (layout.span,), "typestr": "|u1", "version": 2}
    with no_function_modes():  # a default device is such a mode, and would have it copied there
        raw = torch.as_tensor(SimpleNamespace(owner=buffer, __cuda_array_interface__=plain))
    producer = _named_stream(buffer, raw.device)
    if producer and not torch.cuda.is_current_stream_capturing():  # a graph cannot wait outside
        torch.cuda.current_stream(raw.device).wait_stream(producer)
    return raw.view(dtype).as_strided(shape, layout.strides), not read_only


def _named_stream(buffer: Any, device: torch.device) -> Any:
    handle = getattr(buffer, "__cuda_array_interface__", {}).get("stream")
    if handle is None:
        return None
    if handle in (0, 1):  # 1 is the interface's name for the legacy default stream
        return torch.cuda.default_stream(device)
    return torch.cuda.ExternalStream(handle, device)


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("dtype", ctypes.c_uint32),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
    )


class _DLVersioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p * 2),
        ("flags", ctypes.c_uint64),
        ("tensor", _DLTensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _CheckedProducer:
    """Looks into a DLPack capsule before torch does: a negative stride would abort the process."""

    def __init__(self, buffer: Any, name: str) -> None:
        self._buffer, self._name, self.read_only = buffer, name, False

    def __dlpack_device__(self) -> Any:
        return self._buffer.__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._buffer.__dlpack__(**options)
        kind = _capsule_name(capsule)
        address = _capsule_pointer(capsule, kind)
        tensor = _DLTensor.from_address(address)
        if kind == b"dltensor_versioned":
            versioned = _DLVersioned.from_address(address)
            tensor, self.read_only = versioned.tensor, bool(versioned.flags & 1)
        if tensor.strides:
            shape, strides = tensor.shape[: tensor.ndim], tensor.strides[: tensor.ndim]
            for dim, step in enumerate(_element_strides(self._name, shape, strides, 1)):
                if step != strides[dim]:  # of a dim of size 1, so the capsule means the same
                    tensor.strides[dim] = step
        return capsule


def _reinterpret(
    source: Tensor, shape: Any, dtype: torch.dtype, offset: int, strides: Any, is_users: bool
) -> Tensor:
    size = element(dtype).size
    if not source.is_contiguous():
        raise ValueError("buffer is not contiguous, so it cannot take another shape or dtype")
    if source.is_conj() or source.is_neg():
        raise ValueError("buffer is a conjugate or negated view, so its bytes are not its values")
    offset = whole_number("offset", offset, 0, source.nbytes - 1)
    available = source.nbytes - offset
    if shape is None:
        if strides is not None or available % size:
            raise ValueError(f"shape is needed to read {available} bytes as {dtype} like this")
        shape = available // size
    shape = tuple(
        whole_number("a size in shape", n, 1) for n in np.ravel(as_array(shape, "shape")).tolist()
    )
    layout = dense(shape, dtype, source.device)
    if strides is not None:
        if len(strides) != len(shape):
            raise ValueError(f"strides is {tuple(strides)}; give one for each dim of {shape}")
        strides = [whole_number("a stride in strides", step, -(2**63)) for step in strides]
        layout = layout._replace(strides=_element_strides("the tensor", shape, strides, 1))
    if layout.span > available:
        raise ValueError(
            f"buffer is too short: shape {shape} of {dtype} needs {layout.span} bytes after offset "
            f"{offset}, and it has {available}"
        )
    start = int(source.storage_offset()) * source.itemsize + offset
    if start % size == 0:
        raw = source.as_strided((source.numel(),), (1,)).view(torch.uint8)
        return raw[offset : offset + layout.span].view(dtype).as_strided(shape, layout.strides)
    # A slice of a storage is a bare address, which is safe only if nobody can move that storage.
    if is_users:
        raise ValueError(
            f"buffer is misaligned: byte {start} of its storage is no multiple of {size} bytes"
        )
    storage = source.untyped_storage()[start : start + layout.span]
    return source.new_empty(0, dtype=dtype).set_(storage, 0, shape, layout.strides)


def is_foreign(item: Any) -> bool:
    """Whether `item` shares its memory through one of the protocols of `map_buffer`."""
    if isinstance(item, (Tensor, np.ndarray)):
        return False
    shares = hasattr(item, "__cuda_array_interface__") or hasattr(item, "__dlpack__")
    return shares and not library_of(item)  # a column's nulls lie apart from its memory


def readable(item: Any, name: str) -> Tensor:
    """A tensor, an array or foreign memory as a tensor that will only be read."""
    if isinstance(item, Tensor):
        return item
    return (
        _view(item, name)[0] if is_foreign(item) or type(item) is bytes else as_tensor(item, name)
    )


# Foreign tensors that a GPU may still be reading, each with the event that ends the read.
_in_flight: deque[tuple[Any, Tensor]] = deque()


@contextmanager
def reading(items: Sequence[Any], tensors: Sequence[Tensor]) -> Iterator[None]:
    """Keep the owners of foreign GPU memory from reusing it under the work queued in the block."""
    yield
    for item, tensor in zip(items, tensors):
        if tensor.is_cuda and is_foreign(item) and not torch.cuda.is_current_stream_capturing():
            ours = torch.cuda.current_stream(tensor.device)
            if producer := _named_stream(item, tensor.device):
                producer.wait_stream(ours)
            _in_flight.append((ours.record_event(), tensor))
            _release_finished()


def _release_finished() -> None:
    with suppress(IndexError):  # empty, perhaps by another thread's doing
        while (oldest := _in_flight.popleft())[0].query():
            pass
        _in_flight.appendleft(oldest)
