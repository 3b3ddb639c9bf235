"""Windows that go on across the ends of episodes."""

import copy
from collections import Counter

import pytest
import torch
from torch.utils._pytree import tree_leaves

import tritonops
from tests.support import (
    BACKENDS,
    assert_distributed,
    assert_same,
    on_device_paths,
    on_host_paths,
)
from tests.support.replay_log import filled
from tritonops import Augment


def keys_held(buffer):
    with tritonops.backend("torch"):
        batch = buffer.sample(30 * len(buffer))
    keys = dict(zip(batch.action.tolist(), batch.key.tolist()))
    assert len(keys) == len(buffer)
    return keys


# Trees of one, two and three levels. With so many skipped, some environments hold too few steps.
@pytest.mark.parametrize("envs, steps, adds", [(1, 9, 40), (5, 12, 12), (37, 8, 11)])
@pytest.mark.parametrize("alpha", [None, 1])
def test_each_whole_run_comes_by_its_first_step(backend, alpha, envs, steps, adds):
    with tritonops.backend("torch"):
        buffer, log = filled(adds, envs, steps, skipping=0.5, priority_alpha=alpha)
    keys = keys_held(buffer)
    mass = {n: 1 + n % 3 * bool(alpha) for n in keys if len(log.run(n, 5, True)) == 5}
    if alpha:  # no subtraction or rejection would get past the newest steps
        buffer.update_priorities(list(keys.values()), [mass.get(n, 1e30) for n in keys])
    before = copy.deepcopy(buffer.state_dict(whole=True)["ring"])
    windows = buffer.sample_windows(2000, 5, beta=1.0, across_episodes=True)
    torch.testing.assert_close(buffer.state_dict(whole=True)["ring"], before, rtol=0, atol=0)

    firsts = windows.action[:, 0].tolist()
    assert windows.valid.all()
    assert windows.action.tolist() == [log.run(n, 5, True) for n in firsts]
    assert_distributed(Counter(firsts), {n: x / sum(mass.values()) for n, x in mass.items()})
    weights = [min(mass.values()) / mass[n] for n in firsts for _ in range(5)]
    assert windows.weight.flatten().tolist() == pytest.approx(weights)


@pytest.mark.parametrize("options", [{}, {"frame_stack": 2, "priority_alpha": 1}])
def test_backends_draw_the_same_long_windows(options):
    results = []
    with tritonops.backend("torch"):
        buffer, _ = filled(130, steps=100, ending=0.05, **options)
    for name in BACKENDS:
        with tritonops.backend(name):
            windows = copy.deepcopy(buffer).sample_windows(9, 70, across_episodes=True)
        assert windows.valid.all() and windows.first[:, 1:].any()
        results.append(tree_leaves(tuple(windows)))
    for other in results[1:]:
        assert_same(other, results[0])


@pytest.mark.parametrize("options", [{}, {"augment": Augment(shift=1)}])
def test_leaving_out_next_obs_changes_nothing_else(backend, options):
    buffer, _ = filled(9, **options)
    whole = copy.deepcopy(buffer).sample_windows(6, 3)
    lean = buffer.sample_windows(6, 3, next_obs=False)
    assert lean.next_obs is None
    assert_same(*(tree_leaves(tuple(x._replace(next_obs=()))) for x in (lean, whole)))


@on_host_paths
@pytest.mark.parametrize("alpha", [None, 1])
def test_too_few_steps_raise(backend, alpha):
    buffer, log = filled(3, skipping=0, priority_alpha=alpha)
    with pytest.raises(ValueError, match="no environment holds 4 steps"):
        buffer.sample_windows(2, 4, across_episodes=True)
    log.add()
    assert buffer.sample_windows(2, 4, across_episodes=True).valid.all()


@on_device_paths
@pytest.mark.parametrize("alpha", [None, 1])
def test_too_few_steps_on_a_gpu_give_zeros_and_are_recorded(backend, alpha):
    buffer, log = filled(3, skipping=0, priority_alpha=alpha)
    windows = buffer.sample_windows(2, 4, across_episodes=True)
    assert not any(field.any() for field in tree_leaves(tuple(windows)))
    with pytest.raises(ValueError, match="no environment holds as many steps"):
        buffer.check()
    log.add()
    assert buffer.sample_windows(2, 4, across_episodes=True).valid.all()
    buffer.check()


def test_a_length_that_can_never_fit_raises_everywhere(backend):
    with pytest.raises(ValueError, match="length is 21, but an environment holds at most 20"):
        filled(1)[0].sample_windows(2, 21, across_episodes=True)


def test_compiled_windows_are_the_eager_ones(backend):
    buffer, _ = filled(9, priority_alpha=1)

    def draw(buffer):
        windows = buffer.sample_windows(4, 3, across_episodes=True, next_obs=False)
        return windows.obs, windows.action, windows.weight, windows.first

    torch.compiler.reset()
    expected = draw(copy.deepcopy(buffer))
    assert_same(torch.compile(draw, backend="aot_eager", fullgraph=True)(buffer), expected)
