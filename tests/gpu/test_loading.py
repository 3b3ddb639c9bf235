"""`load(into=)` of objects on a GPU that have loading code of their own."""

import copy

import pytest
import torch
from torch.utils._pytree import tree_leaves

import tritonops
from tests.support import DEVICE, R, assert_same
from tests.support.replay_log import filled

pytestmark = pytest.mark.cuda


class Scaled(torch.nn.Linear):
    """Its loading code computes with the saved values and its own."""

    def __init__(self):
        super().__init__(2, 2, device=DEVICE)
        self.gain = torch.rand(2, device=DEVICE)

    def get_extra_state(self):
        return {"gain": self.gain}

    def set_extra_state(self, state):
        self.gain = state["gain"] + 0 * self.gain


def renaming(module, state, *_):
    if "old" in state:
        state["weight"] = state.pop("old") + 0 * module.weight.detach()
    state["bias"].add_(module.bias.detach())


def values(module):
    return [t.detach().clone() for t in (module.weight, module.bias, module.gain)]


@pytest.fixture
def saved(tmp_path):
    source, path = Scaled(), tmp_path / "file"
    state = source.state_dict()
    state["old"] = state.pop("weight")
    tritonops.save([state, R(3)], path)
    target = Scaled()
    target.register_load_state_dict_pre_hook(renaming)
    return source, target, path


def test_loading_code_gets_values_where_torch_would_give_them(saved):
    source, target, path = saved
    expected = [source.weight, source.bias + target.bias, source.gain]
    tritonops.load(path, into=[target, R(3)])
    assert_same(values(target), expected)


class Refusing:
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        if isinstance(state, torch.Tensor):
            raise KeyError("refused")


def test_a_rollback_goes_through_the_same_code(saved):
    _, target, path = saved
    before = values(target)
    with pytest.raises(ValueError, match="refused") as caught:
        tritonops.load(path, into=[target, Refusing()])
    assert "earlier state" not in str(caught.value)
    assert_same(values(target), before)


@pytest.mark.parametrize("steps", [2, 40])
def test_our_own_objects_roll_back_and_need_no_second_copy(tmp_path, steps):
    def make(count):
        layer = tritonops.nn.DataSequence(1, 2**16, num_labels=4)
        layer(R(2, 4) + count, R(2))
        return [torch.nn.Sequential(layer), filled(count, frame_stack=2, priority_alpha=1)[0]]

    tritonops.save([*make(steps + 1), R(3)], tmp_path / "file")
    model, buffer = make(steps)
    twin, cache = copy.deepcopy(buffer), model[0].cache.clone()
    torch.cuda.reset_peak_memory_stats()
    with pytest.raises(ValueError, match="refused"):
        tritonops.load(tmp_path / "file", into=[model, buffer, Refusing()])
    assert torch.cuda.max_memory_allocated() < torch.cuda.memory_allocated() + cache.nbytes
    assert len(buffer) == len(twin) and model[0].cache.equal(cache)
    assert_same(*(tree_leaves(each.sample(200)) for each in (buffer, twin)))


def test_an_optimizers_hook_gets_moments_beside_their_parameters(tmp_path):
    weight = R(3).requires_grad_()
    optimizer, seen = torch.optim.Adam([weight]), []
    weight.grad = R(3)
    optimizer.step()
    tritonops.save(optimizer, tmp_path / "file")
    optimizer.register_load_state_dict_pre_hook(lambda _, state: seen.append(state["state"][0]))
    tritonops.load(tmp_path / "file", into=optimizer)
    assert seen[0]["exp_avg"].device == DEVICE and optimizer.state[weight]["step"].is_cpu
