"""Pickles, state dicts and exported programs of a release load, and go on with the same draws."""

import pickle

import pytest
import torch
import torch.distributed.checkpoint as distributed_checkpoint
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.utils._pytree import tree_leaves

from tests.compat.released_0_1 import FOLDER, go_on, make_objects, restored
from tests.support import DEVICE, assert_same

pytestmark = pytest.mark.skipif(DEVICE.type != "cpu", reason="the files hold CPU tensors")


def expected(name):
    return torch.load(FOLDER / "expected.pt")[name]


def test_pickles(backend):
    objects = pickle.loads((FOLDER / "objects.pickle").read_bytes())
    tuples = {name: objects[name] for name in ("Sequences", "Windows", "Transitions")}
    assert all(type(value).__name__ == name for name, value in tuples.items())
    assert_same(tree_leaves(tuples), expected("tuples"))
    assert objects["convert"] == make_objects()["convert"]
    assert_same(go_on(objects), expected("after_pickle"))


def test_state_dicts(backend):
    assert_same(go_on(restored()), expected("after_state"))


def test_exported_program(backend):
    program = torch.export.load(FOLDER / "program.pt2").module()
    assert_same(program(*expected("inputs")), expected("outputs"))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_states_that_went_through_torchs_distributed_checkpoint(backend, tmp_path):
    distributed_checkpoint.save(torch.load(FOLDER / "states.pt"), checkpoint_id=tmp_path)
    dcp_to_torch_save(tmp_path, tmp_path / "states.pt")
    objects = make_objects(seed=9)
    for name, state in torch.load(tmp_path / "states.pt").items():
        objects[name].load_state_dict(state)
    assert_same(go_on(objects), expected("after_state"))
