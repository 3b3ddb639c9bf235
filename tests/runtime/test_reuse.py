"""Prepared calls are used again: for new sizes, by other threads, and in bounded memory."""

import gc
import random
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton

import simulator
import tritonops
from tests.support import DEVICE, R, assert_same, noise, planning_only, tensor
from tritonops._core.convert import encode
from tritonops._runtime.launch import H100
from tritonops._runtime.library import OPERATORS
from tritonops._runtime.prepared import MISS, MOST_BYTES, forget_all, planning_for

INDEX = tensor([2, 0, 2])


def python_calls(function, *args):
    """The names of the Python functions that run during a call."""
    names = []
    gc.disable()  # a collection would run the finalizers of earlier tests
    sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_code.co_name))
    try:
        function(*args)
    finally:
        sys.setprofile(None)
        gc.enable()
    return names


@pytest.mark.simulator
def test_a_repeated_call_skips_the_dispatcher_and_a_new_size_the_plan():
    forget_all()  # a family that has often missed gets code only for a call that comes twice
    with simulator.idle():
        for context in (torch.enable_grad(), torch.inference_mode(), torch.autocast("cpu")):
            with context:
                x = torch.randn(4, 8, device=DEVICE)
                tritonops.argmax(x, 1)
                assert len(python_calls(tritonops.argmax, x, 1)) < 10
        new = R(2, 4, 1, 16)
        calls = [python_calls(tritonops.concat, [R(2, 4, n, 16), new], 2) for n in range(2, 300)]
    assert sum("plan_moves" in names for names in calls) <= 4


def random_view(draw):
    shape = [draw.choice((1, 2, 3, 4, 8, 16, 17, 40)) for _ in range(3)]
    order, (start, gap) = draw.sample(range(3), 3), draw.choices((0, 0, 0, 1, 4), k=2)
    whole = noise(shape[0], shape[1], start + shape[2] + gap, dtype=torch.int32)
    return whole[..., start : start + shape[2]].permute(order)


@pytest.mark.wide
def test_a_plan_for_many_sizes_gives_each_its_own_result(backend):
    draw = random.Random(0)
    for _ in range(60):
        x = random_view(draw)
        rows = torch.randint(len(x), (draw.randrange(1, 70),), device=DEVICE)
        more = x[:, : draw.randrange(1, 4)]
        assert_same(tritonops.strided_copy(x), x)
        assert_same(tritonops.concat([x, more], 1), torch.cat([x, more], 1))
        assert_same(tritonops.gather_rows([x], rows), [x[rows]])
        assert_same(tritonops.argmax(x, 2), x.argmax(2))


def test_a_plan_for_many_sizes_is_left_when_offsets_outgrow_32_bits(backend):
    memory = torch.empty(2**32 + 64, dtype=torch.uint8, device=DEVICE)
    for stride in (32, 48, 64, 2**30 - 2**20, 2**30, 2**31 - 16, 2**31, 80):
        x = memory.as_strided((3, 16), (stride, 1)).copy_(noise(3, 16, dtype=torch.uint8))
        assert_same(tritonops.strided_copy(x), x)
        assert_same(tritonops.gather_rows([x], INDEX), [x[INDEX]])


def test_long_lists_give_the_same_before_and_after_they_are_prepared(backend):
    draw = random.Random(0)
    for _ in range(6):
        sizes = [draw.randrange(1, 9) for _ in range(6)]
        for _ in range(3):
            x = torch.randn(sum(sizes), 4, device=DEVICE, requires_grad=True)
            joined = tritonops.concat(tritonops.split(x, sizes)[::-1])
            expected, grad = torch.cat(x.split(sizes)[::-1]), torch.randn_like(x)
            assert_same(joined, expected)
            assert_same(*(torch.autograd.grad(y, x, grad) for y in (joined, expected)))
            fields = [R(size, 4) for size in sizes]
            tritonops.scatter_rows_(fields, tensor([0]), [grad[:1]] * 6)
            assert all(field[0].equal(grad[0]) and field._version for field in fields)


def test_code_is_written_only_for_calls_that_come_again(backend):
    draw, table = random.Random(0), R(100, 3)
    forget_all()
    ragged = [[R(draw.randrange(1, 9), 4) for _ in range(12)] for _ in range(40)]
    calls = [python_calls(tritonops.concat, inputs) for inputs in ragged]
    assert sum("generate" in names for names in calls) <= 3
    for _ in range(2):
        tritonops.concat(ragged[-1])
    assert "build" not in python_calls(tritonops.concat, ragged[-1])
    choices = [[table[draw.randrange(100)] for _ in range(32)] for _ in range(20)]  # of any phase
    calls = [python_calls(tritonops.stack, rows) for rows in choices]
    assert sum("build" in names for names in calls) <= 2
    for rows in (list(table[::4][:16]) * 2, *choices[:3]):
        assert_same(tritonops.stack(rows), torch.stack(rows))


@pytest.mark.simulator
def test_tritons_launcher_hands_the_driver_the_same_launches():
    """ROCm has no other way."""

    def work():
        torch.manual_seed(0)
        x, fields = torch.randn(2, 40_000), [R(5, 4), R(5)]
        tritonops.scatter_rows_(fields, torch.randint(5, (70,)), [R(70, 4), R(70)])
        converts = [tritonops.Convert(scale=0.5), None]
        results = [*tritonops.gather_rows(fields, INDEX, convert=converts), tritonops.argmax(x)]
        return results + [tritonops.concat([x[:, :n], x[:, :4].half()], 1) for n in (8, 12, 16)]

    results, launches = [], []
    for direct in (True, False):
        with planning_for(H100._replace(cuda_driver=direct)):
            with simulator.recording() as runs:
                results.append(work())
            assert ("runner" in python_calls(work)) != direct
        launches.append([(r.kernel, r.grid, r.threads, r.shared_bytes, r.stream) for r in runs])
    assert_same(*results)
    assert launches[0] == launches[1]


@pytest.mark.simulator
def test_direct_launches_build_no_launcher(monkeypatch):
    """On Triton 3.6 each one is a run of the C compiler."""
    monkeypatch.setattr(triton.runtime.driver.active, "launcher_cls", None)
    convert = tritonops.Convert(scale=0.8125)  # which no other test has compiled
    for count in (1, 6):  # a long list is first carried out without code
        rows = tritonops.gather_rows([R(4)] * count, INDEX, convert=[convert] * count)
        assert_same(rows, [R(4)[INDEX] * 0.8125] * count)


def test_threads_share_prepared_calls_but_no_parameters(backend):
    def work(seed):
        with tritonops.backend(backend):
            for size in (8, 8, 9 + seed % 3, 8):
                x = R(6, size) + seed
                assert_same(tritonops.concat([x, -x], 1), torch.cat([x, -x], 1))
                assert_same(tritonops.max_abs(x, 0), x[-1])

    work(0)  # so that new threads begin with a launch, before they have a CUDA context
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(40)))
    finally:
        sys.setswitchinterval(interval)


def test_held_calls_answer_only_for_what_they_have_taken():
    x, calls = torch.randn(4, 8, device=DEVICE), OPERATORS["strided_copy"].prepared()
    tritonops.strided_copy(x)
    assert calls.attempt(x, None, None) is MISS
    calls.call(x, None, None)
    assert_same(calls.attempt(-x, None, None), -x)
    for other in (x.T, x.tolist(), None, "x", x.to_sparse()):
        assert calls.attempt(other, None, None) is MISS


def test_held_calls_are_found_again_with_an_empty_list():
    arguments = [R(1, 2, 2)], 3, encode(tritonops.Convert(size=(2, 2))), []
    calls = OPERATORS["_batch_samples"].prepared()
    with tritonops.backend("torch"):
        calls.call(*arguments)
        assert_same(calls.attempt(*arguments), R(1, 1, 2, 2))


@pytest.mark.wide
def test_ever_new_calls_hold_bounded_memory():
    """Each list is of another length, and comes just often enough to be prepared."""
    inputs, sizes = [R(3) for _ in range(1200)], []
    with planning_only() as launches:
        tritonops.concat(inputs)
        forget_all()
        tracemalloc.start()
        try:
            for n in range(1000, 1014):
                for _ in range(3):
                    tritonops.concat(inputs[:n])
                launches.clear()
                sizes.append(OPERATORS["concat"].calls.nbytes)
                if n % 4 == 0:
                    gc.collect()
                    assert tracemalloc.get_traced_memory()[0] < sizes[-1] + 2**20
        finally:
            tracemalloc.stop()
    assert max(sizes) <= MOST_BYTES and sizes != sorted(sizes)
