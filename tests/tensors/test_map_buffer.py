import array
import ctypes
import gc
import mmap
import weakref

import numpy as np
import pytest
import torch

from tests.support.foreign import OnlyDLPack
from tritonops import map_buffer


@pytest.mark.parametrize("wrap", [lambda a: a, memoryview, OnlyDLPack, torch.from_numpy])
def test_shares_memory_and_layout(wrap):
    owner = np.arange(24, dtype=np.int16).reshape(4, 6)
    mapped = map_buffer(wrap(owner[1:, ::2]))
    mapped[0, 1] = -1
    assert mapped.stride() == (6, 2) and mapped.tolist() == owner[1:, ::2].tolist()
    assert owner[1, 2] == -1


@pytest.mark.parametrize("wrap", [lambda a: a, memoryview, OnlyDLPack])
@pytest.mark.parametrize("step", [1, 2])
def test_a_flipped_dim_of_one(wrap, step):
    owner = np.arange(24.0).reshape(1, 4, 6)[::-1, :, ::step]
    mapped = map_buffer(wrap(owner))
    assert mapped.tolist() == owner.tolist() and mapped.data_ptr() == owner.ctypes.data


class Plane(bytearray):
    """As PyAV's: DLPack shows its pixels, for some formats, and the buffer its padded rows."""

    has_dlpack = True

    def __dlpack_device__(self):
        return 1, 0

    def __dlpack__(self, **options):
        if not self.has_dlpack:
            raise NotImplementedError("unsupported format")
        return np.frombuffer(self, np.uint8).reshape(2, 4)[:, :3].__dlpack__(**options)


def test_a_padded_video_plane():
    plane, pixels = Plane(range(8)), [[0, 1, 2], [4, 5, 6]]
    assert map_buffer(plane).tolist() == pixels
    for plane.has_dlpack in (True, False):
        assert map_buffer(plane, (2, 3), strides=(4, 1)).tolist() == pixels
    map_buffer(plane, offset=7)[0] = 9
    assert plane[7] == 9


def test_a_mapped_tensor_is_a_view():
    x = torch.arange(8, dtype=torch.int16)
    mapped = map_buffer(x[1:], 2, torch.int32, offset=2)
    assert mapped.tolist() == x[2:6].view(torch.int32).tolist()
    assert mapped.untyped_storage() is x.untyped_storage()


def test_typed_buffers():
    assert map_buffer(array.array("d", [1, 2])).dtype == torch.float64
    assert map_buffer(ctypes.create_string_buffer(b"ab", 2)).tolist() == [97, 98]


def test_pitched_frame_after_a_header():
    raw = bytearray(3) + np.arange(12, dtype=np.int16).tobytes()
    frame = map_buffer(memoryview(raw)[1:], (2, 3), torch.uint8, offset=2, strides=(8, 2))
    assert frame.tolist() == [[0, 1, 2], [4, 5, 6]]
    raw = bytearray(4) + np.arange(3, dtype=np.float32).tobytes()
    assert map_buffer(memoryview(raw)[1:], dtype=torch.float32, offset=3).tolist() == [0, 1, 2]


@pytest.mark.parametrize("options", [{}, {"shape": 2, "dtype": torch.int32, "offset": 8}])
def test_keeps_its_owner_alive_and_no_longer(options):
    owner = np.arange(4)
    alive, view = weakref.ref(owner), map_buffer(owner, **options)[1:]
    del owner
    gc.collect()
    assert alive() is not None
    del view
    gc.collect()
    assert alive() is None


def test_a_mapped_file_cannot_be_closed_under_it():
    memory = mmap.mmap(-1, 16)
    mapped = map_buffer(memory, (2, 2), torch.float32)
    with pytest.raises(BufferError):
        memory.close()
    assert not mapped.any()


def test_read_only_warns():
    frozen = np.frombuffer(b"abcd", np.uint8)
    for buffer in (b"abcd", frozen, OnlyDLPack(frozen)):
        with pytest.warns(UserWarning, match="read-only"):
            assert map_buffer(buffer).tolist() == [97, 98, 99, 100]


@pytest.mark.parametrize(
    "arguments, options, error, message",
    [
        ((None,), {}, ValueError, "None"),
        ((bytearray(),), {}, ValueError, "empty"),
        (("text",), {}, TypeError, "is a str"),
        ((bytearray(8), (3,), torch.float32), {}, ValueError, "needs 12 bytes .* has 8"),
        ((bytearray(8), (2, 2)), {"strides": (7, 1)}, ValueError, "too short"),
        ((bytearray(8), (2,)), {"strides": (-1,)}, ValueError, "negative stride"),
        ((bytearray(9), None, torch.float32), {}, ValueError, "shape is needed"),
        ((bytearray(9), 2, torch.float32), {"offset": 1}, ValueError, "misaligned"),
        ((bytearray(8),), {"offset": 8}, ValueError, "offset is 8"),
        ((np.arange(4)[::-1],), {}, ValueError, "negative stride"),
        ((OnlyDLPack(np.arange(4)[::-1]),), {}, ValueError, "negative stride"),
        ((np.zeros(2, ">f4"),), {}, ValueError, "byte order"),
        ((np.zeros(9, np.uint8)[1:].view(np.float32),), {}, ValueError, "misaligned"),
        ((torch.empty(2, device="meta"),), {}, ValueError, "meta"),
        ((torch.tensor([1j]).conj(), 1), {}, ValueError, "conjugate"),
        ((bytearray(8), 2), {"strides": (1.5,)}, TypeError, "a stride in strides"),
        ((np.zeros((2, 2))[:, 0], 2), {}, ValueError, "not contiguous"),
    ],
)
def test_refusals(arguments, options, error, message):
    with pytest.raises(error, match=message):
        map_buffer(*arguments, **options)


def test_a_default_device_makes_no_copy():
    values = np.arange(3)
    with torch.device("meta"):
        for buffer in (values, OnlyDLPack(values)):
            assert map_buffer(buffer).data_ptr() == values.ctypes.data
            assert map_buffer(buffer, offset=8).data_ptr() == values.ctypes.data + 8
