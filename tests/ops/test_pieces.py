"""Concats and splits of dense pieces, whose sizes the kernel learns at run time."""

import random

import pytest
import torch

import tritonops
from tests.support import DEVICE, R, assert_same, noise, planning_only
from tests.support.small_kernels import divide_by_any

SIZES = (0, 1, 1, 2, 3, 4, 5, 8, 16, 17, 33, 64, 100, 700)


def random_pieces(draw, count, dtype, rank):
    """Dense, at any alignment, each in memory of just its own size."""
    shape, dim = [draw.choice((1, 2, 4, 7, 12)) for _ in range(rank)], draw.randrange(rank)
    pieces = []
    for _ in range(count):
        shape[dim], skipped = draw.choice(SIZES), draw.choice((0, 0, 0, 1, 3))
        flat = noise(skipped + torch.Size(shape).numel(), dtype=dtype)
        pieces.append(flat[skipped:].view(shape))
    return pieces, dim


@pytest.mark.wide
@pytest.mark.parametrize(
    "dtype", [torch.uint8, torch.half, torch.float32, torch.complex128], ids=str
)
def test_new_sizes_and_repeated_ones(backend, dtype):
    draw = random.Random(0)
    for _ in range(25):
        pieces, dim = random_pieces(draw, draw.randrange(5, 17), dtype, draw.randrange(1, 5))
        joined, lengths = torch.cat(pieces, dim), [piece.shape[dim] for piece in pieces]
        for _ in range(draw.choice((1, 4))):  # a call that comes again gets a plan, and then code
            assert_same(tritonops.concat(pieces, dim - joined.dim()), joined, strides=True)
            assert_same(tritonops.split(joined, lengths, dim), pieces)


@pytest.mark.wide
def test_more_pieces_than_a_launch_takes(backend, launches):
    pieces = [noise(3, n % 7, dtype=torch.int32) for n in range(300)]
    for _ in range(3):
        launches.clear()
        assert_same(tritonops.concat(pieces, 1), torch.cat(pieces, 1))
        assert len(launches) == 2 * (backend == "triton")


def test_new_sizes_have_gradients(backend):
    draw = random.Random(0)
    for _ in range(4):
        pieces = [R(draw.randrange(9), 3).requires_grad_(i % 2 > 0) for i in range(6)]
        joined = torch.cat(pieces)
        parts = tritonops.split(tritonops.concat(pieces) * joined, list(map(len, pieces)))
        grads = torch.autograd.grad(sum(part.sum() for part in parts), pieces[1::2])
        assert_same(grads, [2 * piece for piece in pieces[1::2]])


ODD = {
    "another dtype": lambda x: x.double(),
    "strided": lambda x: x.repeat(1, 2)[:, ::2],
    "negated": lambda x: torch._neg_view(x),
    "skipped": lambda x: x.new_empty(0),
    "a parameter": lambda x: torch.nn.Parameter(x, requires_grad=False),
}


@pytest.mark.parametrize("name", ODD)
@pytest.mark.parametrize("place", [0, 4])
def test_one_odd_piece_among_new_sizes(backend, name, place):
    pieces = [R(n + len(name), 4) for n in range(6)]
    pieces[place] = ODD[name](pieces[place])
    assert_same(tritonops.concat(pieces), torch.cat(pieces))


def freed(x):
    x.untyped_storage().resize_(0)
    return x


@pytest.mark.no_launch
@pytest.mark.parametrize(
    "change, error, message",
    [
        (lambda x: x[:, :3].clone(), RuntimeError, "Sizes of tensors must match"),
        (lambda x: x[None], RuntimeError, "same number of dimensions"),
        (lambda x: x.tolist(), TypeError, "holds a list"),
        (freed, ValueError, "freed or shrunk"),
    ],
)
def test_one_bad_piece_among_new_sizes(backend, change, error, message):
    pieces = [R(n + 2, 4) for n in range(6)]
    with pytest.raises(error, match=message):
        tritonops.concat([*pieces[:5], change(pieces[5])])


@pytest.mark.parametrize("dtype", [torch.half, torch.float32], ids=str)
@pytest.mark.parametrize("join", [True, False])
def test_3000_calls_with_random_sizes_need_few_kernels(join, dtype):
    draw, memory = random.Random(0), torch.empty(2**20, dtype=dtype, device=DEVICE)
    with planning_only() as launches:
        for _ in range(3000):
            dim, other = draw.randrange(2), draw.choice((1, 3, 64, draw.randrange(1, 100)))
            lengths = [draw.randrange(41) for _ in range(draw.choice((1, 2, 6, 8, 12)))]
            shapes = [(other, n) if dim else (n, other) for n in (sum(lengths), *lengths)]
            whole, *pieces = (memory[: a * b].view(a, b) for a, b in shapes)
            tritonops.concat(pieces, dim) if join else tritonops.split(whole, lengths, dim)
    assert len(launches) > 2900 and len({launch.variant for launch in launches}) == 2


def test_the_kernels_own_division_is_exact_below_2_to_the_30():
    draw = random.Random(0)
    edges = [2**n + step for n in range(1, 30) for step in (-1, 0, 1)] + [2**30 - 1]
    for size in edges + [draw.randrange(1, 2**30) >> draw.randrange(28) or 1 for _ in range(100)]:
        positions = 2**30 - 1 - torch.randint(2**20, (256,), dtype=torch.int32, device=DEVICE)
        positions[100:] = positions[100:] // size * size
        positions[150:] = (positions[150:] - 1).clamp(min=0)
        out = torch.empty_like(positions)
        divide_by_any[1,](out, positions, size)
        assert out.equal(positions // size), size
