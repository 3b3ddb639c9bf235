"""Files and borrowed memory under interrupts, other writers and freed storages."""

import copy
import itertools
import os
import random
import signal
import sys
import warnings
from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import tritonops
from tests.support import DTYPES, ROOT, R, assert_same, interrupts, noise, run_python
from tests.support.checkpoints import assert_equal, raw, refused
from tritonops import load, save
from tritonops._core.host import as_tensor
from tritonops._core.memory import allocating
from tritonops.data import DeviceDataLoader, LabelSampler, ReplayBuffer, WeightedSampler
from tritonops.nn import DataSequence


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


@pytest.fixture(autouse=True)
def ctrl_c_raises():
    """A shell starts a background job with the signal ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.fixture(autouse=True)
def no_kernels():
    with tritonops.backend("torch"):
        yield


def random_nest(rng, depth):
    if depth and (kind := rng.choice([None, dict, dict, OrderedDict, list, tuple])):
        items = [random_nest(rng, depth - 1) for _ in range(rng.randrange(4))]
        if kind in (list, tuple):
            return kind(items)
        return kind(("".join(rng.choices('k.é"', k=rng.randrange(300))), item) for item in items)
    if rng.random() < 0.2:
        array = np.arange(rng.randrange(4)).astype(rng.choice("?bHifdFD"))
        return rng.choice([None, rng.random(), rng.randbytes(3), array])
    x = noise(*(rng.randrange(4) for _ in range(rng.randrange(4))), dtype=rng.choice(DTYPES))
    return x.permute(rng.sample(range(x.dim()), x.dim()))


def blank(nest):
    if isinstance(nest, dict):
        return type(nest)((key, blank(item)) for key, item in nest.items())
    if isinstance(nest, (list, tuple)):
        return [blank(item) for item in nest]
    return noise(*nest.shape, dtype=nest.dtype) if isinstance(nest, torch.Tensor) else None


def round_trip_random_nests(path):
    torch.manual_seed(0)
    rng = random.Random(0)
    for length in range(300):  # the key's length moves every tensor, and past 256 it is cut
        x = noise(3, dtype=DTYPES[length % len(DTYPES)])
        nest = {"k" * length: noise(1, dtype=torch.complex128), 0: x, 1: random_nest(rng, 3)}
        save(nest, path)
        assert_equal(load(path), nest)
        save(load(path, into=blank(nest)), path)
        for pair in zip(*map(torch.utils._pytree.tree_leaves, (load(path), nest)), strict=True):
            assert_equal(*pair)


def load_at_every_address(path):
    """Other programs need not pad the header, nor put wide tensors first."""
    for code, dtype in [("C64", torch.complex64), ("F64", torch.double), ("BF16", torch.bfloat16)]:
        x = noise(40, dtype=dtype).cpu()
        for skip in range(16):
            header = {
                "x": {"dtype": code, "shape": [40], "data_offsets": [skip, skip + x.nbytes]},
                "pad": {"dtype": "U8", "shape": [skip], "data_offsets": [0, skip]},
            }
            path.write_bytes(raw(header, bytes(skip) + bytes(x.view(torch.uint8).tolist())))
            into = load(path, into={"x": noise(40, dtype=dtype), "pad": None})
            assert_same([load(path)["x"], into["x"]], [x, x])


def load_while_another_program_writes(path):
    def overwrite():
        path.write_bytes(bytes(path.stat().st_size))
        os.utime(path, ns=(0, 0))  # the clock may not have ticked since the save

    class Meddler:
        def state_dict(self):
            return None

        def load_state_dict(self, state):
            meddle()

    for meddle, cause in [  # noqa: B007
        (lambda: os.truncate(path, 0), "truncated while"),
        (overwrite, "written to while"),
        (lambda: save([None, R(9)], path), None),
    ]:
        save([None, R(10**5)], path)
        x = -R(10**5)
        if cause:
            with refused(path, cause):
                load(path, into=[Meddler(), x])
        else:
            load(path, into=[Meddler(), x])
        assert_same(x, -R(10**5) if cause else R(10**5))


def use_shrunk_storages(path):
    for size in (0, 8):
        good, bad, layer = R(4096), R(4096), nn.Linear(1, 4096)
        parameter, twin = nn.Parameter(R(4096)), nn.Parameter(R(4096))
        parameter.grad, twin.grad = R(4096), R(4096)
        save([good, layer], path)
        for t in (bad, parameter.grad, layer.bias):
            t.untyped_storage().resize_(size)
        for function, arguments, options in [
            (load, [path], {"into": [bad, None]}),
            (load, [path], {"into": [None, layer]}),
            (save, [bad, path], {}),
            (save, [layer, path], {}),
            (tritonops.copy_from, [bad, good], {}),
            (tritonops.copy_from, [good, bad], {}),
            (tritonops.copy_from, [twin, parameter], {"copy_grad": True}),
            (tritonops.copy_from, [parameter, twin], {"copy_grad": True}),
            (tritonops.fill_, [bad, "constant"], {}),
            (tritonops.resize_batch_, [bad, 5000], {}),
            (tritonops.resize_batch_, [parameter, 5000], {}),
            (tritonops.resize_as_, [bad, R(2)], {}),
            (tritonops.share_grad, [twin, parameter], {}),
            (tritonops.on_device(bad, "meta").__enter__, [], {}),
            (tritonops.on_device(parameter, "meta").__enter__, [], {}),
            (tritonops.map_buffer, [bad], {}),
        ]:
            with pytest.raises(ValueError, match="storage freed or shrunk"):
                function(*arguments, **options)
    save(torch._efficientzerotensor(4096), path)
    assert_same(load(path), torch.zeros(4096))


def read_shrunk_storages(_):
    bad, layer = torch.zeros(4096, dtype=torch.int64), DataSequence(cache_size=4096)
    layer(R(1), [0])
    state = copy.deepcopy(layer.state_dict())
    for t in (bad, state["cache"]):
        t.untyped_storage().resize_(0)
    for call in [
        lambda: DeviceDataLoader(bad),
        lambda: DeviceDataLoader(R(9), indices=bad),
        lambda: DeviceDataLoader.from_dataset([bad], progress=False),
        lambda: WeightedSampler(bad),
        lambda: LabelSampler(bad, 2),
        lambda: LabelSampler([bad], 2),
        lambda: layer.load_state_dict(state),
        lambda: ReplayBuffer(8).add([bad], [0], 0, [bad], False, False),
    ]:
        with pytest.raises(ValueError, match="storage freed or shrunk"):
            call()


def write_to_read_only_memory(path):
    np.save(array := path.with_suffix(".npy"), np.ones(8, np.float32))
    with warnings.catch_warnings(action="ignore"):
        frozen, layer = torch.from_numpy(np.load(array, mmap_mode="r")), nn.Linear(1, 8)
        with pytest.raises(ValueError, match="quantised"):
            tritonops.map_buffer(torch.quantize_per_tensor(frozen, 1, 0, torch.qint8), 2, torch.int)
    layer.bias = nn.Parameter(frozen)
    save([torch.zeros(8), nn.Linear(1, 8)], path)
    for call in [
        lambda: load(path, into=[frozen, None]),
        lambda: load(path, into=[None, layer]),
        lambda: tritonops.copy_from(frozen, R(8)),
        lambda: tritonops.fill_(frozen, "constant"),
    ]:
        with pytest.raises(ValueError, match="read-only memory"):
            call()
    assert tritonops.resize_batch_(tritonops.resize_batch_(frozen, 1), 2).tolist() == [1, 0]
    private = torch.from_numpy(np.load(array, mmap_mode="c"))
    assert not load(path, into=[private, None])[0].any()


def move_a_mapped_tensor(_):
    for move in (torch.Tensor.share_memory_, lambda x: x.resize_(2**23)):
        x = torch.ones(2**22)
        mapped = tritonops.map_buffer(x, (2047, 2048), offset=4)
        move(x)[1] = 2
        assert mapped.sum() == 2047 * 2048 + 1


def read_only_arrays_leave_warnings_alone(_):
    """In a new process, as torch gives its warning only once."""
    array, seen = np.frombuffer(b"abcd", np.uint8), []
    with warnings.catch_warnings(action="error"):
        filters = warnings.filters
        sys.setprofile(lambda *_: seen.append(warnings.filters is filters))
        tensors = [as_tensor(a, "a") for a in (array, *np.broadcast_arrays(np.ones(1), array))]
        sys.setprofile(None)
    assert all(seen) and not array.flags.writeable
    assert tensors[0].data_ptr() == array.ctypes.data and tensors[0].tolist() == list(b"abcd")


IN_A_CHILD = [
    read_only_arrays_leave_warnings_alone,
    round_trip_random_nests,
    load_at_every_address,
    load_while_another_program_writes,
    use_shrunk_storages,
    read_shrunk_storages,
    write_to_read_only_memory,
    move_a_mapped_tensor,
]


@pytest.mark.wide
def test_nothing_ends_the_process(path):
    code = "import pathlib, sys, tests.checkpoint.test_file_safety as t\n"
    code += "for check in t.IN_A_CHILD: check(pathlib.Path(sys.argv[1])); print(check.__name__)"
    output = run_python("-X", "faulthandler", "-c", code, path)
    assert output.split() == [check.__name__ for check in IN_A_CHILD]


def interrupted(call, line, within=str(ROOT / "tritonops")):
    return interrupts.interrupted(call, line, within, by_signal=True)


def outcomes(make, call, look, **options):
    """What `look` finds after an interrupt at each line of `call`."""
    for line in itertools.count():
        subject = make()
        if not interrupted(lambda: call(subject), line, **options):  # noqa: B023
            return
        yield look(subject)


ignore_skipped_cleanup = pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)


@ignore_skipped_cleanup
def test_an_interrupted_load_raises_the_interrupt(path):
    save({"x": R(2), "a": np.ones(1)}, path)
    assert len(list(outcomes(lambda: path, load, str, within=""))) > 100


@ignore_skipped_cleanup
def test_an_interrupted_save_leaves_the_old_file_or_the_new(path):
    def look(_):
        return load(path).tolist()

    found = outcomes(lambda: save(R(1), path), lambda _: save(R(2), path), look)
    assert [values for values, _ in itertools.groupby(found)] == [[0], [0, 1]]


@pytest.mark.wide
@ignore_skipped_cleanup
def test_an_interrupted_load_into_happens_wholly_or_not_at_all(path):
    def make(value=0.0):
        model = nn.Linear(1, 1, bias=False)
        model.weight.detach().fill_(value)
        return [R(1) + value, model, torch.optim.SGD(model.parameters(), value), value]

    def look(run):
        return run[0].item(), run[1].weight.item(), run[2].param_groups[0]["lr"], run[3]

    save(make(1.0), path)
    found = outcomes(make, lambda run: load(path, into=run), look)
    assert [values for values, _ in itertools.groupby(found)] == [(0,) * 4, (1,) * 4]


def test_a_second_interrupt_does_not_stop_the_rollback(path):
    model, interrupts = nn.Linear(2, 2), [KeyboardInterrupt] * 2
    before = copy.deepcopy(model.state_dict())

    def interrupt(*_):
        if interrupts:
            raise interrupts.pop()

    save([R(2), nn.Linear(2, 2)], path)
    model.register_load_state_dict_post_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        load(path, into=[x := -R(2), model])
    assert_equal([x, model.state_dict()], [-R(2), before])


def test_an_interrupted_resize_happens_wholly_or_not_at_all():
    def make():
        p = nn.Parameter(R(2) + 1)
        p.grad = R(2) + 3
        return p

    found = outcomes(
        make,
        lambda p: tritonops.resize_batch_(p, 3),
        lambda p: (p.tolist(), p.grad.tolist()),
        within=str(ROOT / "tritonops/_tensors"),
    )
    assert [x for x, _ in itertools.groupby(found)] == [([1, 2], [3, 4]), ([1, 2, 0], [3, 4, 0])]


def test_an_interrupt_never_parts_a_tensor_from_its_gradient():
    def make():
        pair = nn.Parameter(R(1)), nn.Parameter(R(1) + 1)
        pair[0].grad, pair[1].grad = R(1) + 2, R(1) + 3
        return pair

    def summed(pair):
        pair[1].grad = None
        (pair[0] + 2 * pair[1]).backward()
        return [p.grad.item() for p in pair]

    within = str(ROOT / "tritonops/_tensors")
    for call, look, expected in [
        (
            lambda pair: tritonops.copy_from(*pair, copy_grad=True),
            lambda pair: [pair[0].item(), pair[0].grad.item()],
            [[0, 2], [1, 3]],
        ),
        (lambda pair: tritonops.share_grad(*pair), summed, [[3, 2], [3, 3]]),
    ]:
        found = outcomes(make, call, look, within=within)
        assert [x for x, _ in itertools.groupby(found)] == expected


@pytest.mark.parametrize(
    "call",
    [
        lambda x: DeviceDataLoader(R(3), indices=list(x)),
        lambda x: LabelSampler(list(x), 1),
        lambda x: DataSequence()(R(2), list(x)),
        lambda x: tritonops.gather_rows([R(3)], list(x)),
        lambda x: tritonops.copy_from(R(1, 1, 2), [(x,)]),
        lambda x: tritonops.map_buffer(bytearray(2), x),
    ],
)
def test_tensors_inside_a_list_can_still_be_resized(call):
    call(x := torch.tensor([1, 2]))
    assert x.resize_(5000)[:2].tolist() == [1, 2]


def test_a_meta_source_is_refused():
    x, meta = R(2), torch.empty(3, device="meta")
    for source in (meta[:2], meta):
        with pytest.raises(NotImplementedError, match="src is a meta tensor"):
            tritonops.copy_from(x, source, reshape=True)
    assert_same(x, R(2))
    assert tritonops.copy_from(meta, meta) is tritonops.fill_(meta, "xavier")


def test_images_and_odd_arrays_are_read():
    Image = pytest.importorskip("PIL.Image")
    assert as_tensor(Image.new("RGB", (2, 1), (1, 2, 3)), "image").tolist() == [[[1, 2, 3]] * 2]
    assert as_tensor(Image.new("1", (2, 1), 1), "mask").view(torch.uint8).tolist() == [[1, 1]]
    grid = np.arange(24).reshape(1, 4, 6)
    for array in (grid[::-1], grid[::-1, :, ::2]):
        assert as_tensor(array, "a").data_ptr() == grid.ctypes.data
    for array in (grid[::-1, 1:], grid[:, ::-1], grid[:0], grid.astype(">i2"), grid.astype("Q")):
        assert as_tensor(array, "a").tolist() == array.tolist()


def test_allocating_tries_only_large_host_blocks():
    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments, options):
            sizes.append(arguments[0])
            return function(*arguments, **options)

    sizes = []
    for size, device in [(0, "cpu"), (100, "cpu"), (2**50, "meta"), (2**25, "cpu")]:
        with Sizes(), allocating("x", size, torch.device(device), "ask for less"):
            pass
    assert sizes == [[2**25]]
