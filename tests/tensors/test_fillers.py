import math

import pytest
import torch

from tests.support import DEVICE, DTYPES, R, assert_same
from tritonops import fill_

NAMES = ["constant", "uniform", "gaussian", "xavier", "msra", "positive_unitball", "bilinear"]


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device=DEVICE)


@pytest.mark.parametrize(
    ("filler", "options", "draw"),
    [
        ("constant", {}, lambda x: x.zero_()),
        ("constant", {"value": 2}, lambda x: x.fill_(2)),
        ("uniform", {}, lambda x: x.uniform_()),
        ("uniform", {"min": -2, "max": 3}, lambda x: x.uniform_(-2, 3)),
        ("gaussian", {"mean": 1, "std": 2}, lambda x: x.normal_(1, 2)),
        ("xavier", {}, lambda x: x.uniform_(-0.5, 0.5)),
        ("xavier", {"variance_norm": "FAN_OUT"}, lambda x: x.uniform_(-0.25, 0.25)),
        ("msra", {}, lambda x: x.normal_(0, math.sqrt(2 / 12))),
        ("msra", {"variance_norm": "average"}, lambda x: x.normal_(0, math.sqrt(2 / 30))),
        (torch.nn.init.orthogonal_, {"gain": 2}, lambda x: torch.nn.init.orthogonal_(x, 2)),
        (torch.rand_like, {}, torch.rand_like),
        (lambda x: x.view(-1).fill_(3), {}, lambda x: x.fill_(3)),
    ],
)
def test_formulas(filler, options, draw):
    p = torch.nn.Parameter(R(12, 3, 2, 2))
    torch.manual_seed(1)
    assert fill_(p, filler, **options) is p
    torch.manual_seed(1)
    assert_same(p, draw(empty(12, 3, 2, 2)))
    assert p.is_leaf and p._version > 0


def test_a_bias_has_a_fan_in_of_one():
    assert 1.7 < fill_(empty(1000), "xavier").abs().max() <= math.sqrt(3)


def test_sparse_gaussian():
    kept = fill_(empty(50, 2000), "gaussian", sparse=5) != 0
    assert kept.sum(0).float().mean().item() == pytest.approx(5, abs=0.2)


def test_positive_unitball(backend):
    x = fill_(empty(3, 4, 5).transpose(0, 2), "positive_unitball")
    assert (x > 0).all() and x.unique().numel() == 60
    torch.testing.assert_close(x.sum((1, 2)), x.new_ones(5))


@pytest.mark.parametrize("ramp", [[1], [0.5, 1, 0.5], [0.25, 0.75, 0.75, 0.25]])
def test_bilinear(ramp, backend):
    x = fill_(empty(2, 1, len(ramp), len(ramp)), "bilinear")
    assert x.tolist() == [[[[a * b for a in ramp] for b in ramp]]] * 2


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dtypes(dtype):
    assert_same(fill_(empty(2, dtype=dtype), "constant", value=1), torch.ones(2).to(dtype))
    if dtype.is_floating_point or dtype.is_complex:
        x = fill_(empty(50, dtype=dtype), "uniform", min=1, max=2).to(torch.complex128).real
        assert 1 <= x.min() < x.max() <= 2


@pytest.mark.parametrize("filler", NAMES)
def test_views_and_degenerate_shapes(filler):
    base = torch.full((2, 2, 2, 4), -99.0, device=DEVICE)
    fill_(base[..., ::2], filler)
    assert (base[..., ::2] != -99).all() and (base[..., 1::2] == -99).all()
    for shape in [(0, 1, 2, 2), (2, 0, 2, 2), (1, 1, 0, 0)] + [()] * (filler != "bilinear"):
        assert fill_(empty(*shape), filler).isfinite().all()


def test_refusals_write_nothing():
    x = R(2, 3)
    for kind, cause, t, filler, options in [
        (ValueError, "one of constant", x, "glorot", {}),
        (TypeError, "no option sigma; it has mean, std", x, "gaussian", {"sigma": 1}),
        (ValueError, "std is -1", x, "gaussian", {"std": -1}),
        (ValueError, "sparse is 3", x, "gaussian", {"sparse": 3}),
        (ValueError, "min is 2", x, "uniform", {"min": 2}),
        (ValueError, "variance_norm", x, "msra", {"variance_norm": "in"}),
        (ValueError, "bilinear needs", x, "bilinear", {}),
        (TypeError, "int32", x.view(torch.int32), "xavier", {}),
        (RuntimeError, "single memory", x[0].expand(2, 3), "constant", {}),
    ]:
        with pytest.raises(kind, match=cause):
            fill_(t, filler, **options)
    assert_same(x, R(2, 3))
