import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import (
    DEVICE,
    DTYPES,
    R,
    assert_same,
    far_rows,
    noise,
    on_host_paths,
    tensor,
)
from tests.support.strategies import shapes, twin, views, whole_storage
from tritonops import gather_rows, scatter_rows_

pytestmark = pytest.mark.usefixtures("backend")


@st.composite
def fields_and_index(draw, writable):
    length = draw(st.integers(1, 9))
    fields = [
        draw(views((length, *draw(shapes(0, 3, 400))), draw(st.sampled_from(DTYPES)), writable))
        for _ in range(draw(st.integers(1, 3)))
    ]
    values = torch.randint(length, (2 * draw(st.sampled_from([3, 1, 20, 70, 0])),), device=DEVICE)
    return fields, values.to(draw(st.sampled_from([torch.int64, torch.int32])))[::2]


@pytest.mark.wide
@settings(max_examples=25)
@given(fields_and_index(writable=False))
def test_gather_from_any_views(case):
    fields, index = case
    gathered = gather_rows(fields, index)
    for rows, field in zip(gathered, fields, strict=True):
        assert rows.is_contiguous() and rows.shape == (len(index), *field.shape[1:])
        assert_same(list(rows), [field[i] for i in index.tolist()])


@pytest.mark.wide
@settings(max_examples=20)
@given(fields_and_index(writable=True), st.data())
def test_scatter_into_any_views_touches_nothing_else(case, data):
    fields, index = case
    rows = [data.draw(views((len(index), *f.shape[1:]), f.dtype)) for f in fields]
    expected = [twin(field) for field in fields]
    for field, new in zip(expected, rows):
        for position, i in enumerate(index.tolist()):
            field[i].copy_(new[position])
    scatter_rows_(fields, index, rows)
    assert_same(list(map(whole_storage, fields)), list(map(whole_storage, expected)))


def test_64_fields_take_one_launch(backend, launches):
    dtypes = [torch.uint8, torch.float32, torch.int64]
    fields = [noise(6, 16 * (1 + n % 5), dtype=dtypes[n % 3]) for n in range(64)]
    index = tensor([5, 0, 3])
    rows = gather_rows(fields, index)
    assert_same(rows, [field[index] for field in fields])
    scatter_rows_(fields, tensor([0, 1, 2]), rows, unique=True)
    assert_same([field[:3] for field in fields], rows)
    assert len(launches) == 2 * (backend == "triton")


@pytest.mark.parametrize(
    "positions, unique, count", [(64, False, 1), (700, True, 1), (700, False, 1), (1100, False, 3)]
)
def test_launches_of_a_scatter(positions, unique, count, backend, launches):
    index = torch.randperm(positions) if unique else torch.randint(40, (positions,))
    field, rows = torch.zeros(700, 8, device=DEVICE), R(positions, 8)
    expected = np.zeros((700, 8), np.float32)
    expected[index.numpy()] = rows.cpu().numpy()  # NumPy's last assignment wins too
    scatter_rows_([field], index.to(DEVICE), [rows], unique=unique)
    assert_same(field, torch.from_numpy(expected))
    assert len(launches) == count * (backend == "triton")


def test_channels_last_rows():
    images = noise(5, 3, 12, 12).contiguous(memory_format=torch.channels_last)
    index = tensor([4, 1, 4])
    (rows,) = gather_rows([images], index)
    assert_same(rows, images[index].contiguous(), strides=True)
    scatter_rows_([images], tensor([0, 2, 0]), [rows])
    assert_same([images[0], images[2]], [rows[2], rows[1]])


def test_scatter_broadcasts_and_casts():
    field = R(4, 3)
    scatter_rows_([field], tensor([3, 0]), [tensor([7, 8, 9], torch.uint8)])
    assert field.tolist() == [[7, 8, 9], [3, 4, 5], [6, 7, 8], [7, 8, 9]]


def test_a_broadcast_row_is_not_multiplied_in_memory():
    field, index = R(2, 256), torch.zeros(2000, dtype=torch.int64, device=DEVICE)
    with torch.profiler.profile(profile_memory=True) as profile:
        scatter_rows_([field], index, [-R(256)])
    assert max(event.cpu_memory_usage for event in profile.events()) < 2000 * 256
    assert_same(field[0], -R(256))


def test_scatter_reads_before_it_writes():
    a, b = R(3, 600), -R(3, 600)
    scatter_rows_([a, b], tensor([1, 2, 0]), [b, a])
    assert_same([a, b], [-R(3, 600).roll(1, 0), R(3, 600).roll(1, 0)])
    order = tensor([1, 2, 0])
    scatter_rows_([order], order, [tensor([7, 8, 9])])
    assert order.tolist() == [9, 7, 8]


def test_lazy_views():
    z = torch.complex(R(3), R(3) + 1)
    assert_same(gather_rows([z.conj()], tensor([2]))[0], z[2:].conj_physical())
    scatter_rows_([z.conj()], tensor([0]), [tensor([5j])])
    assert z.tolist() == [-5j, 1 + 2j, 2 + 3j]


@pytest.mark.parametrize(
    "index", [[2, 0], np.array([0, 2], np.uint16)[::-1], torch.tensor([2, 0], dtype=torch.int8)]
)
def test_index_as_users_bring_it(index):
    assert gather_rows([R(3)], index)[0].tolist() == [2, 0]


def test_offsets_past_32_bits():
    far, index = far_rows(4, 64), tensor([3, 0, 2], torch.int32)
    assert_same(gather_rows([far], index)[0], far[index])
    rows = noise(3, 64, dtype=torch.uint8)
    scatter_rows_([far], index, [rows])
    assert_same(far[index], rows)
    assert_same(gather_rows([far.T], tensor([63]))[0], far.T[63:])


def test_70_000_rows():
    field, index = noise(100, 4), torch.randint(100, (70_000,), device=DEVICE)
    assert_same(gather_rows([field], index)[0], field[index])


@on_host_paths
@pytest.mark.no_launch
@pytest.mark.parametrize("bad", [-1, 3, 2**40])
@pytest.mark.parametrize("shape", [(3,), (3, 2), (3, 0)])
def test_index_out_of_range(backend, bad, shape):
    fields = [R(5), R(*shape)]
    with pytest.raises(IndexError, match=rf"index\[1\] is {bad}.* 3 rows"):
        gather_rows(fields, tensor([0, bad]))
    with pytest.raises(IndexError, match=rf"index\[1\] is {bad}"):
        scatter_rows_(fields, tensor([0, bad]), [tensor(9.0)] * 2)
    assert_same(fields, [R(5), R(*shape)])


@pytest.mark.simulator
@pytest.mark.parametrize("bad", [-1, 3, 2**40])
@pytest.mark.parametrize("shape", [(3,), (3, 2)])
@pytest.mark.parametrize("backend", ["triton"], indirect=True)
def test_index_out_of_range_trips_the_kernels_assertion(bad, shape):
    fields = [R(5), R(*shape)]
    with pytest.raises(RuntimeError, match=r"device-side assert.*index"):
        gather_rows(fields, tensor([0, bad]))
    with pytest.raises(RuntimeError, match=r"device-side assert.*index"):
        scatter_rows_(fields, tensor([0, bad]), [tensor(9.0)] * 2)


@pytest.mark.no_launch
@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: gather_rows([R(3)], tensor([0.0])), IndexError, "integer dtype"),
        (lambda: gather_rows([R(3)], tensor([True])), IndexError, "integer dtype"),
        (lambda: gather_rows([R(3)], tensor([[0]])), IndexError, r"shape \(1, 1\)"),
        (lambda: gather_rows([R(3), R()], tensor([0])), IndexError, r"fields\[1\] is 0-dim"),
        (lambda: gather_rows([np.ones(3)], [0]), TypeError, "fields holds a ndarray"),
        (lambda: scatter_rows_([R(3)], [0], [0.0]), TypeError, "rows holds a float"),
        (lambda: gather_rows(R(3), tensor([0])), TypeError, "list of tensors"),
        (lambda: gather_rows([R(3)], tensor([0]), convert=[]), ValueError, "each of 1 fields"),
        (lambda: scatter_rows_([R(3)], tensor([0]), []), ValueError, "0 tensors for 1 fields"),
        (lambda: scatter_rows_([R(3, 2)], tensor([0]), [R(3)]), RuntimeError, r"rows\[0\] has"),
        (lambda: scatter_rows_([R(1).expand(3)], tensor([0]), [R(1)]), RuntimeError, "more than"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
