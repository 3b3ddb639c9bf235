"""What the second release saved loads, and goes on with the same draws."""

import pickle

import pytest
import torch

from tests.compat import released_0_2 as release
from tests.compat.released_0_1 import ramp
from tests.support import DEVICE, assert_same

pytestmark = pytest.mark.skipif(DEVICE.type != "cpu", reason="the files hold CPU tensors")


def expected(name):
    return torch.load(release.FOLDER / "expected.pt")[name]


def unpickled(name):
    return pickle.loads((release.FOLDER / f"{name}.pickle").read_bytes())


def assert_goes_on(objects, name):
    actual, wanted = release.go_on(objects), expected(name)
    assert actual.keys() == wanted.keys()
    for key in wanted:
        assert_same(actual[key], wanted[key])


def test_pickles(backend):
    objects, fresh = unpickled("objects"), release.make_stateless()
    assert all(objects[name] == fresh[name] for name in ("augment", "letterbox"))
    assert_same(objects["input"](ramp(3, 2, 4, 4)), expected("input"))
    assert_goes_on(objects, "after_pickle")
    assert_same(release.read_parts(unpickled("parts")), expected("parts"))


def test_a_seed_keeps_its_draws(backend):
    assert_goes_on(release.advance(release.make_objects()), "after_pickle")


@pytest.mark.parametrize("name", ["states.pt", "whole_states.pt"])
def test_state_dicts(backend, name):
    assert_goes_on(release.restored(name), "after_state")


def test_states_keep_their_keys():
    objects = release.restored()
    for name, state in torch.load(release.FOLDER / "states.pt").items():
        assert objects[name].state_dict().keys() == state.keys(), name


def test_file(backend):
    assert_goes_on(release.loaded(), "after_state")


def test_exported_program(backend):
    program = torch.export.load(release.FOLDER / "program.pt2").module()
    assert_same(program(*expected("inputs")), expected("outputs"))
