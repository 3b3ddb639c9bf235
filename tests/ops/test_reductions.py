import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import (
    DEVICE,
    REAL,
    R,
    assert_same,
    far_rows,
    noise,
    small_numbers,
    tensor,
)
from tests.support.models import by_numpy
from tests.support.strategies import shapes, views
from tritonops import argmax, argmin, batch_argmax, max_abs

pytestmark = pytest.mark.usefixtures("backend")
NAN, INF = torch.nan, torch.inf


@pytest.mark.wide
@pytest.mark.parametrize("op", [argmax, argmin, max_abs])
@settings(max_examples=30)
@given(st.data())
def test_any_view_and_dims(op, data):
    shape = data.draw(shapes(1, 4, 30_000, empty=False))
    values = data.draw(st.sampled_from([noise, small_numbers]))
    x = data.draw(views(shape, data.draw(st.sampled_from(REAL)), values=values))
    some = st.lists(st.integers(-x.dim(), x.dim() - 1), min_size=1, unique_by=lambda d: d % x.dim())
    dims, keepdim = data.draw(st.one_of(some, st.none())), data.draw(st.booleans())
    result = op(x, dims, keepdim)
    assert_same(result, by_numpy(op, x, dims, keepdim), any_nan=True, strides=False)
    assert result.is_contiguous()


@pytest.mark.wide
@pytest.mark.parametrize("dtype", REAL)
def test_every_dtype_in_one_launch_and_in_two(dtype):
    x = noise(3, 17_008, dtype=dtype)
    if dtype.is_floating_point:  # one row with NaN, and two without
        x[1:] = x[1:].double().nan_to_num(1, INF, -INF).to(dtype)
    for op in (argmax, argmin, max_abs):
        assert_same(op(x, 1), by_numpy(op, x, [1]), any_nan=True)


@pytest.mark.parametrize(
    "shape, dims",
    [
        ((300, 18), [1]),
        ((9, 1000), [1]),
        ((20_003,), None),
        ((700, 72), [0]),
        ((5, 1200), [0]),
        ((5, 3, 40, 32), [0, 2, 3]),
        ((9000, 3), [0]),
        ((2, 9001), [1]),
    ],
)
def test_each_tile_shape(shape, dims, backend, launches):
    x = torch.randn(shape, device=DEVICE).round(decimals=1)
    for op in (argmax, max_abs):
        launches.clear()
        assert_same(op(x, dims), by_numpy(op, x, dims))
        assert len(launches) <= 2


@pytest.mark.parametrize("place", [0, 4095, 4096, 19_999, 20_002])
def test_winner_at_an_edge(place):
    x = torch.zeros(20_003, device=DEVICE)
    x[place] = 1
    assert (argmax(x).item(), max_abs(x).item()) == (place, 1)


def test_known_values():
    b, h = torch.arange(3).view(3, 1, 1, 1), torch.arange(5).view(5, 1)
    x = (15 * b + h + 1 - h * b).expand(3, 1, 5, 6).float().to(DEVICE)
    assert batch_argmax(x).tolist() == [24, 0, 0]
    assert max_abs(x).item() == 31


def test_nan_beats_everything():
    x = tensor([1, NAN, INF, NAN])
    assert (argmax(x).item(), argmin(x).item()) == (1, 1)
    assert max_abs(x).isnan()
    long = torch.zeros(20_003, device=DEVICE)
    long[[5, 9000, 17_000]] = tensor([INF, -NAN, NAN])
    assert argmax(long).item() == 9000


@pytest.mark.parametrize("value", [7.0, -INF, INF, NAN])
def test_first_of_equal_values_wins(value):
    x = torch.full((20_003,), value, device=DEVICE)
    assert (argmax(x).item(), argmin(x).item()) == (0, 0)


def test_zeros_are_equal():
    assert argmax(tensor([-0.0, 0.0])).item() == argmin(tensor([0.0, -0.0])).item() == 0
    assert_same(max_abs(tensor([-0.0, -0.0])), torch.tensor(0.0))


def test_index_is_logical():
    assert argmax(tensor([[1, 9], [9, 2], [10, 0]]).T).item() == 2
    x = torch.zeros(200, 150, device=DEVICE)
    x[0, 100] = x[199, 3] = 1
    assert argmax(x.T).item() == 3 * 200 + 199


def test_integer_extremes():
    assert_same(max_abs(tensor([-128, 5], torch.int8)), torch.tensor(128))
    assert max_abs(tensor([-(2**31), 5], torch.int32)).item() == 2**31
    assert max_abs(tensor([-(2**63), 5])).item() == 2**63 - 1
    assert argmax(tensor([-(2**63)] * 3)).item() == argmin(tensor([2**63 - 1] * 3)).item() == 0


def test_offsets_past_32_bits():
    far = far_rows(4, 100)
    for dims in (None, [0], [1]):
        assert_same(argmax(far, dims), by_numpy(argmax, far, dims))
    assert_same(max_abs(far), by_numpy(max_abs, far, None))


def test_scalars_and_empty_outputs():
    assert_same(argmax(tensor(3.0), 0, True), torch.tensor(0))
    assert_same(max_abs(tensor(-3.0), -1), torch.tensor(3.0))
    assert_same(argmax(R(0, 3), 1), R(0, 3).argmax(1))
    assert_same(argmax(R(2, 3), keepdim=True), R(2, 3).argmax(keepdim=True))


def test_negated_view():
    z = torch.complex(R(4), R(4))
    assert argmax(z.conj().imag).item() == 0


@pytest.mark.no_launch
@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: argmax(R(2, 3), 2), IndexError, "but got 2"),
        (lambda: argmax(R(2, 3), (1, -1)), RuntimeError, "dim 1 appears multiple times"),
        (lambda: argmin(R(0, 3), 0), IndexError, "non-zero size"),
        (lambda: argmax(R(0)), IndexError, "non-zero size"),
        (lambda: max_abs(R(0)), RuntimeError, "non-zero size"),
        (lambda: max_abs(R(2, dtype=torch.complex64)), RuntimeError, "complex"),
        (lambda: batch_argmax(R(3)), IndexError, "at least 2 dims"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
