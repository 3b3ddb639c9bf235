import gc
import weakref

import numpy as np
import pytest
import torch
from torch.nn import Parameter

from tests.support import DEVICE, DTYPES, R, assert_same, noise, tensor
from tritonops import copy_from, on_device, resize_as_, resize_batch_, share_grad


def parameter(*shape):
    p = Parameter(R(*shape) + 1)
    p.grad = -p.detach()
    return p


def padded(x, n):
    return torch.cat([x.detach(), x.new_zeros(n - len(x), *x.shape[1:])])


def test_copy_from(backend):
    dst, src = Parameter(R(2, 3) * 0), parameter(2, 3)
    assert copy_from(dst, src) is dst
    assert dst.grad is None and dst.is_leaf and dst._version > 0
    copy_from(dst, src, copy_grad=True)
    assert_same([dst, dst.grad], [src, src.grad])
    assert dst.grad.data_ptr() != src.grad.data_ptr()
    copy_from(dst, np.arange(6).reshape(2, 3)[::-1], copy_grad=True)
    assert_same(dst, R(2, 3).flip(0))
    assert dst.grad is None


def test_copy_from_reshapes_and_overlaps(backend):
    dst, src = parameter(2), parameter(2, 3)
    grad = dst.grad
    copy_from(dst, src, copy_grad=True, reshape=True)
    assert_same([dst, grad], [src, src.grad])
    copy_from(dst, dst.t(), reshape=True)
    assert_same([dst, dst.grad], [src.t(), src.grad.view(3, 2)])
    x = R(2, 4)
    copy_from(x[:, 1:], x[:, :-1])
    assert x.tolist() == [[0, 0, 1, 2], [4, 4, 5, 6]]


def test_refusals_write_nothing():
    dst, whole = parameter(2), R(2, dtype=torch.int32)
    for kind, cause, call in [
        (ValueError, "reshape=True", lambda: copy_from(dst, R(1))),
        (TypeError, "src is a str", lambda: copy_from(dst, "12")),
        (TypeError, "dst is a ndarray", lambda: copy_from(np.ones(2), dst)),
        (TypeError, "cannot hold", lambda: copy_from(whole, dst, copy_grad=True)),
        (RuntimeError, "single memory", lambda: copy_from(R(1).expand(2), dst)),
        (ValueError, "n is -1", lambda: resize_batch_(dst, -1)),
        (ValueError, "0-dimensional", lambda: resize_batch_(R(), 1)),
        (ValueError, "result of an operation", lambda: resize_batch_(dst * 2, 1)),
        (torch.OutOfMemoryError, "GiB", lambda: resize_batch_(dst, 2**58)),
        (ValueError, "must fit both", lambda: share_grad(dst, parameter(3))),
        (ValueError, "src accumulates no", lambda: share_grad(dst, R(2))),
    ]:
        with pytest.raises(kind, match=cause):
            call()
    assert_same([dst, dst.grad, whole], [R(2) + 1, -R(2) - 1, R(2, dtype=torch.int32)])


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_resize_batch_keeps_samples_and_storage(layout, backend):
    values = (R(4, 2, 2, 3) + 1).contiguous(memory_format=layout)
    p = Parameter(values.clone())
    p.grad = grad = values * 2
    addresses = p.data_ptr(), grad.data_ptr()
    for n in (1, 3, 4, 6):
        assert resize_batch_(p, n) is p and p.grad is grad
        assert_same([p, grad], [padded(values[:1], n), padded(values[:1] * 2, n)])
        assert ((p.data_ptr(), grad.data_ptr()) == addresses) == (n <= 4)
        assert p.is_contiguous(memory_format=layout)
    assert_same(resize_batch_(resize_batch_(p, 0), 2), torch.zeros_like(values[:2]))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_resize_every_dtype(dtype):
    x = noise(3, 2, dtype=dtype).t().conj()
    grown = resize_batch_(x.detach(), 3)
    assert_same([grown[:2], grown[2]], [x, torch.zeros(3, dtype=dtype)])


def test_growing_a_view_spares_its_neighbours(backend):
    base = R(6, 2)
    for view in (base[:2], Parameter(base[2:4]), base[::2], base[0].expand(2, 2)):
        expected = padded(view, 5)
        assert_same(resize_batch_(view, 5), expected)
    assert_same(base, R(6, 2))


def test_resize_as(backend):
    p = parameter(2, 3)
    address = p.data_ptr()
    assert_same(resize_as_(p, np.empty((2, 2))), R(2, 2) + 1)
    assert_same(resize_as_(p, R(5)), tensor([1.0, 2, 3, 4, 0]))
    assert p.data_ptr() == address
    assert resize_as_(p, R(1, 7)).grad.tolist() == [[-1, -2, -3, -4, 0, 0, 0]]
    assert resize_as_(R(2, 3).t(), R(4)).tolist() == [0, 3, 1, 4]
    assert resize_as_(p, R()).item() == 1


@pytest.mark.parametrize("inference", [False, True])
def test_training_goes_on_after_a_resize(inference):
    p = Parameter(R(2))
    loss = p.square().sum()
    loss.backward(retain_graph=True)
    with torch.inference_mode(inference):
        resize_batch_(p, 3)
    (p * p + p).sum().backward()
    assert p.grad.tolist() == [1, 5, 1]
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("cleared", [[0], [1], [0, 1, 2]])
def test_share_grad_survives_zero_grad(cleared, set_to_none):
    a, b, c = members = [parameter(2) for _ in range(3)]
    first = b.grad
    share_grad(a, b)
    share_grad(c, a)
    share_grad(c, b)
    assert a.grad is c.grad is first
    for _ in range(3):
        torch.nn.ParameterList(members[i] for i in cleared).zero_grad(set_to_none)
        (a + 2 * b + 4 * c).sum().backward()
        (8 * a).sum().backward()
        assert a.grad is b.grad is c.grad and a.grad.tolist() == [15, 15]


@pytest.mark.filterwarnings("ignore:Using backward")
def test_shared_gradients_and_the_rest_of_autograd():
    a, b, other = Parameter(R(2)), Parameter(R(2)), parameter(2)
    share_grad(a, b)
    assert torch.autograd.grad((3 * a).sum(), a)[0].tolist() == [3, 3] and b.grad is None
    (a * b).sum().backward(create_graph=True)
    assert a.grad is b.grad and a.grad.tolist() == [0, 2]
    a.grad = b.grad = None
    copy_from(a, other, copy_grad=True)
    assert b.grad.tolist() == [-1, -2]
    with pytest.raises(ValueError, match="shares its gradient"):
        resize_batch_(a, 3)
    reference = weakref.ref(b)
    del b
    gc.collect()
    assert reference() is None
    resize_batch_(a, 3).sum().backward()
    assert a.grad.tolist() == [0, -1, 1]


def test_on_device_lends_the_tensor_itself():
    p = parameter(2)
    for device in (DEVICE, DEVICE.type, f"{DEVICE.type}:0"):
        with on_device(p, device) as view:
            assert view is p


@pytest.fixture(scope="module")
def elsewhere():
    """A second device. Without a GPU, torch's lazy device is one that holds values."""
    if DEVICE.type == "cuda":
        return "cpu"
    import torch._lazy.ts_backend

    torch._lazy.ts_backend.init()
    return "lazy"


def test_on_device_writes_back_only_on_a_clean_exit(elsewhere):
    p = parameter(2)
    with pytest.raises(KeyError), on_device(p, elsewhere) as view:
        view.grad.zero_()
        view.detach().zero_()
        raise KeyError
    assert (p.tolist(), p.grad.tolist()) == ([1, 2], [-1, -2])
    with on_device(p, elsewhere) as view:
        assert view.device.type == view.grad.device.type == elsewhere
        (3 * view).sum().backward()
        with torch.no_grad():
            view += 10
    assert (p.tolist(), p.grad.tolist(), p.grad.device) == ([11, 12], [2, 1], DEVICE)
