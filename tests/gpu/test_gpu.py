"""CUDA graphs, streams, waits and very large tensors, which are small on the simulator."""

import re

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

import simulator
import tritonops
from tests.support import (
    DEVICE,
    ON_KERNELS,
    REAL_GPU,
    ROOT,
    R,
    assert_same,
    captured,
    no_waiting,
    run_python,
    tensor,
)
from tests.support.calls import use_every_kernel
from tritonops import Augment, Convert
from tritonops.data import (
    DeviceDataLoader,
    LabelSampler,
    ReplayBuffer,
    UniformSampler,
    WeightedSampler,
)
from tritonops.nn import DataSequence, InputTensor

pytestmark = pytest.mark.cuda
AUGMENT = Augment(shift=1, flip=True, cutout=1)


def stateless(x, index, scratch, labels, images, resize):
    long_rows = x.view(2, -1), labels[:2], labels
    tritonops.strided_copy_(scratch, x[0])
    tritonops.scatter_rows_([scratch], index, [x[1]])
    return [
        tritonops.strided_copy(x.T),
        tritonops.concat([x, x[:, :3], scratch], 1),
        tritonops.stack([x, scratch]),
        *tritonops.split(x, [1, 7]),
        *tritonops.gather_rows([x, x], index[:5], convert=[Convert(scale=2), None]),
        tritonops.argmax(x),
        tritonops.argmin(x, 1),
        tritonops.max_abs(x, 0),
        tritonops.foreach_max_abs([x, x[:, :3], x[:0]]),
        *tritonops.mine_triplets(x[:, :8], labels[:8]),
        *tritonops.mine_triplets(*long_rows, mode="semihard"),
        InputTensor(1)([x, x[0]]),
        InputTensor(3, resize)([images, images[0, :, :2]]),
        *tritonops.gather_rows([images], index[:5], convert=[resize]),
    ]


def inputs():
    """Halving the images is exact in float32, so that all backends give the same bits."""
    index, labels, images, mean = (
        torch.randint(7, shape, device=DEVICE) for shape in ((70,), (8400,), (8, 3, 4, 8), (3,))
    )
    x, resize = torch.randn(8, 2100, device=DEVICE), Convert(mean=mean, size=(2, 4))
    return x, index, R(8, 2100), labels, images.byte(), resize


def loaders():
    """One for each sampler. They augment, and have one batch an epoch."""
    data, options = (R(8, 4, 4), np.arange(8) % 2), {"augment": (AUGMENT,), "device": DEVICE}
    samplers = UniformSampler(8), WeightedSampler(range(8)), LabelSampler(data[1], 4)
    return [DeviceDataLoader(data, 8, sampler=each, seed=0, **options) for each in samplers]


def test_operators_in_a_graph():
    held = inputs()
    graph, outputs = captured(lambda: stateless(*held))
    fresh = inputs()
    for old, new in zip((*held[:-1], held[-1].mean), (*fresh[:-1], fresh[-1].mean)):
        old.copy_(new)
    graph.replay()
    with tritonops.backend("torch"):
        assert_same(outputs, stateless(*fresh))


@pytest.mark.parametrize("with_ids", [False, True])
def test_each_replay_of_a_data_sequence_draws_afresh(with_ids):
    batch = R(16, 4), R(16) % 2, R(16) % 12 if with_ids else None
    layer, twin = (DataSequence(1, 32, num_labels=2, seed=0) for _ in range(2))
    graph, outputs = captured(lambda: layer(*batch))
    twin(*batch)
    seen = []
    for _ in range(2):
        graph.replay()
        seen.append(outputs.data.clone())
        with tritonops.backend("torch"):
            assert_same(outputs, twin(*batch))
    assert not seen[0].equal(seen[1])


@pytest.mark.parametrize("augment", [None, AUGMENT])
def test_replay_buffer_in_a_graph(augment):
    options = {"num_envs": 4, "n_step": 2, "frame_stack": 2, "priority_alpha": 0.6, "seed": 0}
    film, flags, beta, priorities = R(4, 3, 2, 4), R(4) > 2, tensor(0.5), R(8)
    obs, next_obs = film[:, :2], film[:, 1:]

    def step(buffer):
        buffer.add(obs, flags, priorities[:4], next_obs, flags, flags)
        buffer.extend(*(x.expand(3, *x.shape) for x in (obs, flags, flags, next_obs, flags, flags)))
        buffer.end_episodes(flags)
        batch = buffer.sample(8, beta=beta)
        buffer.update_priorities(batch.key, priorities)
        return tree_leaves((*batch, *buffer.sample_windows(4, 3)))

    buffer, twin = (ReplayBuffer(24, augment=augment, **options) for _ in range(2))
    graph, outputs = captured(lambda: step(buffer))
    step(twin)
    for _ in range(3):
        film += 1
        beta += 0.1
        graph.replay()
        assert_same(outputs, step(twin))


def test_work_follows_the_current_stream():
    def work(loaders):
        return stateless(*held) + [list(loader) for loader in loaders]

    held, ours, theirs = inputs(), loaders(), loaders()
    work(ours), work(theirs)
    side, fresh = torch.cuda.Stream(), -held[0]
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side), simulator.recording() as runs:
        torch.cuda._sleep(10**8)  # a launch on any other stream would read too early
        held[0].copy_(fresh)
        outputs = work(ours)
    torch.cuda.synchronize()
    assert REAL_GPU or {run.stream for run in runs} == {side.cuda_stream}
    with tritonops.backend("torch"):
        assert_same(outputs, work(theirs))


def test_nothing_waits_and_host_inputs_are_free_on_return():
    loader = DeviceDataLoader((R(9, 4), np.arange(9) % 2), 4, True, device=DEVICE)
    layer, join = DataSequence(1, num_labels=2), InputTensor(1).to(DEVICE)
    with_ids, sampled = DataSequence(1, num_labels=2), loaders()
    buffer = ReplayBuffer(8, num_envs=2, device=DEVICE, priority_alpha=1)
    host, held = np.zeros((2, 4), np.float32), inputs()

    def everything():
        stateless(*held), [list(each) for each in sampled]
        tritonops.mine_triplets(held[0][:2, :2], host[:, 0])
        for batch in loader:
            layer(*batch), with_ids(*batch, batch[1])
        buffer.add(host, host, host[:, 0], host, [False] * 2, [False] * 2)
        buffer.update_priorities(buffer.sample(2).key, np.ones(2))
        buffer.sample_windows(2, 2)
        return join([host, host[0]])

    everything()
    torch.cuda._sleep(10**9)
    with no_waiting():
        joined = everything()
    host += 1
    assert not joined.any() and not buffer.sample(16).obs.any()


def test_more_than_2_to_the_31_elements():
    rows, columns = (2**16 + 8, 2**15) if REAL_GPU else (24, 32)
    x = torch.empty(rows, columns, dtype=torch.int8, device=DEVICE).random_(100)
    x[-1, -3] = -128
    assert tritonops.argmin(x).item() == x.numel() - 3 and tritonops.max_abs(x).item() == 128
    assert tritonops.argmin(x.T).item() == (columns - 2) * rows - 1
    assert tritonops.argmax(x, 1).equal(x.argmax(1))
    assert tritonops.strided_copy(x).equal(x) and tritonops.strided_copy(x.T).equal(x.T)
    assert tritonops.concat([x[:, :5], x[:, 5:]], 1).equal(x)
    assert tritonops.gather_rows([x], R(rows, dtype=torch.int32).flip(0))[0].equal(x.flip(0))
    assert tritonops.foreach_max_abs([x, x[:, :-1]]).tolist() == [128, 128]
    (batch,) = DeviceDataLoader(x.view(-1, 8, columns), rows, augment=Augment(cutout=1))
    changed = batch != x.view_as(batch)
    assert changed.any(2).sum(1).max() == 1 and changed[-1].sum() <= 1
    del batch, changed
    distances, labels = x.half(), R(columns, dtype=torch.int64) % 2
    mined = tritonops.mine_triplets(distances, labels[:1].expand(rows), labels)
    assert mined[1][-1] == columns - 3 and mined[0].equal(2 * distances[:, ::2].argmax(1))


def test_just_under_2_to_the_31_elements():
    rows = 480_000 if REAL_GPU else 3
    x = torch.empty(rows, 4352, dtype=torch.int8, device=DEVICE).random_(100)[:, :4097]
    x[-1, -3] = 101
    assert tritonops.strided_copy(x).equal(x) and tritonops.argmax(x).item() == x.numel() - 3


def test_the_calls_for_the_sanitizer_reach_every_kernel(launches):
    use_every_kernel()
    torch.cuda.synchronize()
    defined = {
        (".".join(path.relative_to(ROOT).with_suffix("").parts), name)
        for path in ROOT.glob("tritonops/_ops/**/*.py")
        for name in re.findall(r"@triton.jit\ndef (\w+_kernel)\(", path.read_text())
    }
    kernels = (launch.variant.kernel.fn for launch in launches)
    reached = {(kernel.__module__, kernel.__name__) for kernel in kernels}
    assert reached == defined, "add a call to use_every_kernel in tests/support/calls.py"


def test_a_bad_index_trips_an_assertion():
    script = """
import torch, tritonops
try:
    tritonops.gather_rows([torch.ones(3, 4).cuda()], torch.tensor([0, 3]).cuda())
    torch.cuda.synchronize()
except RuntimeError as error:
    print(error)
"""
    assert "device-side assert" in run_python(*ON_KERNELS, "-c", script)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_another_gpu_than_the_current():
    x = torch.randn(70, 80, device="cuda:1")
    assert_same(tritonops.strided_copy(x.T), x.T)
    assert torch.cuda.current_device() == 0
