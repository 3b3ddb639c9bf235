"""GPU memory that another library owns, and the order of its stream and ours."""

import gc
import weakref

import pytest
import torch

import tritonops
from tests.support import DEVICE, R, assert_same
from tests.support.foreign import CudaArray
from tritonops import map_buffer
from tritonops.nn import InputTensor

pytestmark = pytest.mark.cuda


def streams(name):
    """The producer's stream, the interface's number for it, and a stream for the reader."""
    if name == "default":
        return torch.cuda.default_stream(), 1, torch.cuda.Stream()
    own = torch.cuda.Stream()
    return own, own.cuda_stream, torch.cuda.default_stream()


@pytest.mark.parametrize("name", ["default", "its own"])
@pytest.mark.parametrize("read", [InputTensor(), lambda item: tritonops.data.collate([item])])
def test_it_is_read_between_the_producers_writes(name, read):
    producer, number, reader = streams(name)
    frame, ones, twos = (torch.full((3, 8, 8), float(n), device=DEVICE) for n in range(3))
    foreign = CudaArray(frame, stream=number)
    read(foreign)
    torch.cuda.synchronize()
    with torch.cuda.stream(producer):
        torch.cuda._sleep(10**8)
        frame.copy_(ones)
    with torch.cuda.stream(reader):
        batch = read(foreign)
    with torch.cuda.stream(producer):
        frame.copy_(twos)
    producer.synchronize(), reader.synchronize()
    assert_same(batch[0], ones)


@pytest.mark.parametrize("name", ["default", "its own"])
def test_mapping_waits_for_the_named_stream(name):
    producer, number, reader = streams(name)
    memory, values = torch.zeros(3, 4, device=DEVICE), R(3, 4)
    torch.cuda.synchronize()
    with torch.cuda.stream(producer):
        torch.cuda._sleep(10**8)
        memory.copy_(values)
    with torch.cuda.stream(reader):
        assert map_buffer(CudaArray(memory[:, 1:3], stream=number)).equal(values[:, 1:3])


def test_a_default_device_makes_no_copy():
    values = R(3, dtype=torch.int64)
    with torch.device("meta"):
        assert map_buffer(CudaArray(values)).data_ptr() == values.data_ptr()
        assert map_buffer(CudaArray(values), offset=8).data_ptr() == values.data_ptr() + 8


def test_a_capture_waits_for_no_other_stream():
    frame, layer = R(3, 2, 2), InputTensor()
    foreign = CudaArray(frame, stream=torch.cuda.Stream().cuda_stream)
    layer(foreign)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        batch = layer(foreign)
    frame += 1
    graph.replay()
    assert_same(batch[0], frame)


@pytest.mark.parametrize("change", [{"strides": (-4,)}, {"data": (0, False)}])
def test_refusals(change):
    with pytest.raises(ValueError):
        map_buffer(CudaArray(R(3), **change))


def test_the_owner_outlives_our_read():
    def read():
        item = CudaArray(R(3, 2, 2))
        torch.cuda._sleep(10**9)
        InputTensor()(item)
        return weakref.ref(item)

    read()
    torch.cuda.synchronize()
    owner = read()
    gc.collect()
    assert owner() is not None
    torch.cuda.synchronize()
    read()
    gc.collect()
    assert owner() is None


@pytest.mark.gpu
def test_cupy_arrays():
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        array = cupy.arange(24, dtype=cupy.float32).reshape(2, 3, 4)
        assert_same(tritonops.data.collate([array, array]), R(2, 3, 4).expand(2, 2, 3, 4))
