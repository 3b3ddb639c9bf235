"""A prepared call must never serve a call that it does not fit."""

import itertools
import weakref

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import tritonops
from tests.support import DEVICE, R, assert_same, on_host_paths, tensor

INDEX = tensor([2, 0, 2])

# Ours and torch's, for a matrix of at least 3 rows.
CALLS = {
    "strided_copy": (tritonops.strided_copy, torch.clone),
    "concat": (lambda x: tritonops.concat([x, x[:1]]), lambda x: torch.cat([x, x[:1]])),
    "stack": (lambda x: tritonops.stack([x, x], 1), lambda x: torch.stack([x, x], 1)),
    "split": (lambda x: tritonops.split(x, 2)[1], lambda x: x[2:4]),
    "argmax": (lambda x: tritonops.argmax(x, 1), lambda x: x.argmax(1)),
    "max_abs": (lambda x: tritonops.max_abs(x, 0), lambda x: x.abs().amax(0)),
    "gather_rows": (lambda x: tritonops.gather_rows([x], INDEX)[0], lambda x: x[INDEX]),
}
each_call = pytest.mark.parametrize("name", CALLS)


def matrix(dtype=torch.float32, offset=0):
    return torch.randn(offset + 32, device=DEVICE).to(dtype)[offset:].view(4, 8)


@each_call
def test_inputs_that_differ_in_one_way_take_turns(backend, name):
    """All have 32 elements, so they meet among the recent calls, and only guards part them."""
    ours, theirs = CALLS[name]
    for _ in range(2):
        for x in (
            matrix(),
            matrix(offset=1),
            matrix(offset=2),
            matrix().view(8, 4),
            matrix().view(8, 4).T,
            matrix()[:1].expand(4, 8),
            matrix(torch.float64),
            matrix(torch.float16),
            torch.nn.Parameter(matrix(), requires_grad=False),
            torch._neg_view(matrix()),
        ):
            assert_same(ours(x), theirs(x))


def test_a_call_that_repeats_a_tensor_guards_every_place(backend):
    x, y, turned = matrix(), matrix(), matrix().view(8, 4).T
    for inputs in itertools.product((x, y, turned), repeat=3):
        tritonops.concat([x, y, x])
        assert_same(tritonops.concat(list(inputs)), torch.cat(inputs))


@each_call
def test_a_tensor_that_changes_in_place_is_seen_anew(backend, name):
    (ours, theirs), x = CALLS[name], matrix()
    for change in (
        x.t_,
        lambda: x.resize_(5, 3).normal_(),
        lambda: x.set_(matrix(offset=3)),
        lambda: setattr(x, "data", matrix(torch.float64)),
    ):
        ours(x)
        change()
        assert_same(ours(x), theirs(x))


def test_options_and_lists_that_differ_take_turns(backend):
    x, y, sizes = matrix(), matrix(), [1, 3]
    for _ in range(2):
        for inputs, dim in itertools.product(([x, y], (y, x), [x, x], [x, y, x]), (0, 1)):
            assert_same(tritonops.concat(inputs, dim), torch.cat(inputs, dim))
        for dim, keepdim in itertools.product((0, 1, None), (False, True)):
            assert_same(tritonops.argmax(x, dim, keepdim), x.argmax(dim, keepdim))
        sizes.reverse()
        assert_same(torch.ops.tritonops.split(x, sizes), x.split(sizes))
    for wrong in ((x.view(2, 2, 8), 0), (iter([x, y]), 0), ([x, y], 0.0), ([x, None], 0)):
        tritonops.concat([x[:2], y[:2]], 0), tritonops.concat([x, y], 0)
        with pytest.raises(TypeError):
            tritonops.concat(*wrong)


def test_overlap_is_judged_on_every_call(backend):
    for shift in (64, 4, 64, -4, 0, 64):
        x = R(256)
        expected = x.clone()
        expected[96:160] = x[96 + shift : 160 + shift]
        tritonops.strided_copy_(x[96:160], x[96 + shift : 160 + shift])
        assert_same(x, expected)
    for source in (None, 11, None, 0):  # enough fields for the sorted search
        fields = [R(3, 4) + i for i in range(12)]
        rows = [fields[i] if i == source else -R(3, 4) for i in reversed(range(12))]
        expected = [row.flip(0) for row in rows]
        tritonops.scatter_rows_(fields, tensor([2, 1, 0]), rows)
        assert_same(fields, expected)


@each_call
def test_another_device_or_a_freed_storage_is_not_launched(backend, name):
    ours, x = CALLS[name][0], matrix(offset=4)
    ours(x)
    if name != "gather_rows":
        assert ours(x.to("meta")).is_meta
    x.untyped_storage().resize_(0)
    with pytest.raises((ValueError, RuntimeError), match="storage"):
        ours(x)


def test_a_freed_or_missing_source_changes_nothing(backend):
    dst, src = R(4), -R(4)
    tritonops.strided_copy_(R(4), src)
    src.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"src has had its storage freed"):
        tritonops.strided_copy_(dst, src)
    with pytest.raises(NotImplementedError, match="meta"):
        tritonops.strided_copy_(dst, dst.to("meta"))
    assert_same(dst, R(4))


@each_call
def test_inputs_and_outputs_can_still_be_resized(backend, name):
    for dtype in (torch.float32, torch.bfloat16):
        x, index, row = matrix(dtype), tensor([0]), matrix(dtype)[:1].clone()
        tritonops.scatter_rows_([x], index, [row])
        for each in (CALLS[name][0](x), x, index, row):
            assert each.untyped_storage().resizable()


@each_call
def test_modes_subclasses_and_tracers_see_a_call_that_was_prepared(backend, name):
    (ours, theirs), x, seen = CALLS[name], matrix(), []

    class Functions(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(str(func))
            return func(*args, **kwargs or {})

    class Operators(TorchDispatchMode):
        __torch_dispatch__ = Functions.__torch_function__

    class Marked(torch.Tensor):
        pass

    for mode in (Functions(), Operators()):
        ours(x), seen.clear()
        with mode:
            result = ours(x)
        assert f"tritonops.{name}.default" in seen
        assert_same(result, theirs(x))
    assert type(ours(x.as_subclass(Marked))) is Marked
    with torch.profiler.profile() as profile:
        ours(x)
    assert f"tritonops::{name}" in [event.name for event in profile.events()]
    for tracing_mode in ("real", "fake"):
        traced = make_fx(lambda x: ours(x), tracing_mode=tracing_mode, _allow_non_fake_inputs=True)(
            x
        )
        assert f"tritonops.{name}" in traced.code
    assert_same(torch.vmap(ours)(x[None]), theirs(x)[None])


@each_call
def test_gradient_modes_take_turns(backend, name):
    (ours, theirs), x = CALLS[name], matrix()
    contexts = (torch.no_grad, torch.enable_grad, torch.inference_mode, torch.enable_grad)
    for wanted, context in itertools.product((False, True, False), contexts):
        x.requires_grad_(wanted)
        with context():
            actual, expected = ours(x), theirs(x).clone()
        assert actual.requires_grad == expected.requires_grad
        assert actual.is_inference() == expected.is_inference()
    if name != "argmax":
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(x, matrix())
            tangents = [forward_ad.unpack_dual(f(dual)).tangent for f in (ours, theirs)]
        torch.testing.assert_close(*tangents)


def test_an_inference_tensor_is_written_only_in_inference_mode(backend):
    """Inside that mode, ordinary tensors have the dispatch keys that such a tensor has outside."""
    ordinary = [R(3)], tensor([1]), [R(1)]
    with torch.inference_mode():
        frozen = [R(3)], tensor([1]), [R(1)]
        tritonops.scatter_rows_(*ordinary)
    with pytest.raises(RuntimeError, match="inference"):
        tritonops.scatter_rows_(*frozen)
    assert_same(frozen[0], [R(3)])


def test_nothing_is_recorded_below_autograd(backend):
    """That is where the kernel of another operator runs."""
    leaf = R(3).requires_grad_()
    for _ in range(2):
        with torch._C._AutoDispatchBelowAutograd():
            assert not tritonops.strided_copy(leaf).requires_grad
            assert_same(tritonops.strided_copy_(-R(3), leaf), R(3))
        assert tritonops.strided_copy(leaf).requires_grad


@on_host_paths
@pytest.mark.no_launch
def test_a_refused_write_leaves_a_saved_tensor_usable(backend):
    x, weight = R(4), R(4).requires_grad_()
    loss = (x * weight).sum()
    for rows in (R(1), R(1).double()):
        with pytest.raises(IndexError):
            tritonops.scatter_rows_([x], [4], [rows])
    with pytest.raises(RuntimeError, match="share memory"):
        tritonops.concat([x], out=x)
    loss.backward()
    assert_same(weight.grad, R(4))


def test_a_host_index_may_be_a_transform_s_wrapper():
    """Meta fields stand for a GPU's. Such an index has no values at its address."""
    field, index = torch.empty(3, device="meta"), torch.tensor([1, 0])

    def gather(field, index):
        return tritonops.gather_rows([field], index)[0]

    assert torch.func.functionalize(lambda i: gather(field, i + 1))(index).shape == (2,)
    assert torch.vmap(gather, (None, 0))(field, index[:, None]).shape == (2, 1)
    assert torch.func.grad(lambda x: gather(x, [1]).sum())(field).shape == (3,)
    with pytest.raises(IndexError, match="out of range"):
        gather(field, index + 2)


@pytest.mark.simulator
def test_the_index_of_rows_that_hold_nothing_is_checked():
    fields = [R(9, 2), R(3, 0)]
    assert_same(tritonops.gather_rows(fields, tensor([2])), [R(9, 2)[2:3], R(1, 0)])
    with pytest.raises(RuntimeError, match="range"):
        tritonops.gather_rows(fields, tensor([3]))
    with pytest.raises(RuntimeError, match="range"):
        tritonops.scatter_rows_(fields[1:], tensor([3]), [R(1, 0)])


def test_no_tensor_is_kept_alive(backend):
    for count in (2, 6, 6):
        inputs, index = [matrix().requires_grad_() for _ in range(count)], tensor([1])
        outs = tritonops.gather_rows(inputs, index)
        tritonops.concat([x.detach() for x in outs], out=R(count, 8))
        held = list(map(weakref.ref, (*inputs, index, *outs)))
        del inputs, index, outs
        assert all(ref() is None for ref in held)


def test_backends_take_turns(launches):
    x = matrix()
    for name in ("triton", "torch", "triton", "reference", "triton"):
        launches.clear()
        with tritonops.backend(name):
            tritonops.strided_copy(x), torch.ops.tritonops.strided_copy(x)
        assert len(launches) == 2 * (name == "triton")
