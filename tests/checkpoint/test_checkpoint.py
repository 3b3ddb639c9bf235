"""Every kind of value comes back from a file as it was saved."""

import struct
from collections import Counter, OrderedDict

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import tritonops
from tests.support import DEVICE, DTYPES, R, assert_same, noise
from tests.support.checkpoints import assert_equal, round_trip
from tritonops import load, save


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


@pytest.fixture(autouse=True)
def fast_backend():
    """The interpreter is slow, and a file's host side launches nothing."""
    with tritonops.backend("auto" if DEVICE.type == "cuda" else "torch"):
        yield


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_and_view(dtype, path):
    x = noise(4, 6, dtype=dtype)
    views = [x, x, x.t(), x[1:], x[::2, 1::2], x[1, 1], x[:0], x[:, :0], x[0].expand(3, 6)]
    views += [x.conj(), x.t().conj(), x[1, 1].conj(), x[:0].conj(), x[:1, :1], x[:, 1][:1]]
    round_trip(views, path)


def test_a_large_tensor_is_read_by_several_threads(path):
    torch.set_num_threads(3)
    try:
        round_trip([R(1), noise(3 * 2**22 + 5, dtype=torch.uint8)], path)
    finally:
        torch.set_num_threads(1)


def test_lazy_views_store_their_values(path):
    z = torch.tensor([1 + 2j, 3 - 4j], device=DEVICE)
    save([z.conj(), z.conj().imag, z[:1].conj().imag], path)
    assert [x.tolist() for x in load(path)] == [[1 - 2j, 3 + 4j], [-2, 4], [-2]]


def test_dense_layouts_and_device(path):
    x = R(2, 3, 4, 5)
    tensors = [x.contiguous(memory_format=torch.channels_last), x.permute(2, 0, 3, 1)]
    save(tensors, path)
    loaded = load(path, device=DEVICE)
    assert_same(loaded, tensors, strides=True)
    assert (loaded[0].device, load(path)[0].device.type) == (DEVICE, "cpu")
    assert load(path, device="meta")[0].is_meta


def test_any_key(path):
    keys = [0, "0", None, "None", (1, ("a", None)), "__metadata__", "\ud800", "\\ud800", "", 1.5]
    keys += ["\ud83d\ude00", "\U0001f600", '"[\\\0', b"\xff", 10**5000, True, np.int8(7), "a.b"]
    keys += ["a.b#19", "<key 2>", frozenset([1]), torch.float16, "k" * 10_000]
    nest = {key: R(1) + i for i, key in enumerate(keys)} | {"a": {"b": R(2)}}
    round_trip(nest, path)
    round_trip({"k" * 10_000: [R(1)] * 1000}, path)
    assert path.stat().st_size < 10**6


def test_plain_and_numpy_values(path):
    payload = struct.unpack(">d", bytes.fromhex("fff8000000000123"))[0]
    values = [None, True, 1, 1.0, -0.0, payload, float("inf"), -(10**5000), 2**53, 1e-320, 1 - 2j]
    values += ["NaN", "1", "[" * 999, ["int", "0x1"], b"", b"\0\xff", (), [], {}, {1, 2}]
    values += [torch.Size([2]), torch.bfloat16, torch.device("cuda", 3), Counter([3, 3])]
    values += [np.dtype(code).type(1) for code in "?bBhHiIlLefdFD"]
    grid = np.arange(6).reshape(2, 3)
    values += [grid.T, grid[::-1], grid[:0], np.array(1j), np.broadcast_to(np.float16(1), 3)]
    values += [np.ones(shape, code) for code in "?bBhHiIlLefdFD" for shape in (0, (2, 1))]
    values.append(np.random.default_rng(0).bit_generator.state)
    round_trip(values, path)
    for value in (None, "text", R(3), np.ones(2)):
        round_trip(value, path)
    save([grid.astype(">i4"), torch.__version__, nn.Parameter(R(2))], path)
    assert_equal(load(path), [grid.astype("i4"), "".join(torch.__version__), R(2)])


def test_a_module_is_an_ordinary_file(path):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2)).to(DEVICE)
    model[2].weight = model[0].weight
    save(model, path)
    state, plain = model.state_dict(), safetensors.torch.load_file(path)
    assert_equal(load(path), state)
    assert_equal(load(path)._metadata, state._metadata)
    assert_equal(OrderedDict((key, plain[key]) for key in state), state)


@pytest.mark.network
def test_a_real_checkpoint():
    hub = pytest.importorskip("huggingface_hub")
    file = hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    expected = safetensors.torch.load_file(file)
    assert len(expected) > 100
    assert_equal(load(file), expected)


class Keeper(nn.Module):
    """Keeps the tensors that it is given, as layers with resizable buffers do."""

    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.zeros(1))
        self.extra = torch.zeros(1)

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        destination.update(table=self.table, extra=self.extra)

    def _load_from_state_dict(self, state, *_):
        self.table, self.extra = state["table"], state["extra"]


def test_loaded_values_own_their_memory(path):
    save({"table": R(5000), "extra": R(5000)}, path)
    loaded, keeper = load(path), load(path, into=Keeper())
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert_same([*loaded.values(), keeper.table, keeper.extra], [R(5000)] * 4)
    assert loaded["table"].resize_(9000).shape == (9000,)
