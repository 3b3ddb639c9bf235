"""Steps of real Atari games equal a plain log, in each of Gymnasium's autoreset modes."""

import pytest

pytest.importorskip("gymnasium")
pytest.importorskip("ale_py")
pytest.importorskip("cv2")

import ale_py
import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation, TimeLimit

from tests.support import DEVICE
from tritonops.data import ReplayBuffer

gymnasium.register_envs(ale_py)
GAMES = {"Breakout": 40, "Pong": 13}  # and their time limits; Breakout also ends with a lost life


def game(name):
    env = gymnasium.make(f"ALE/{name}-v5", frameskip=1, full_action_space=True)
    env = AtariPreprocessing(env, noop_max=3, terminal_on_life_loss=True)
    return FrameStackObservation(TimeLimit(env, GAMES[name]), 4)


def play(mode, count):
    """The arguments of each `add`, as the manual makes them."""
    envs = SyncVectorEnv([lambda name=name: game(name) for name in GAMES], autoreset_mode=mode)
    envs.action_space.seed(0)
    obs, resetting, steps = envs.reset(seed=0)[0], np.zeros(2, bool), []
    for _ in range(count):
        action = envs.action_space.sample()
        after, reward, terminated, truncated, info = envs.step(action)
        next_obs, done = after.copy(), terminated | truncated
        if mode is AutoresetMode.SAME_STEP and done.any():
            next_obs[done] = np.stack(info["final_obs"][done])
        if mode is AutoresetMode.DISABLED and done.any():
            after = envs.reset(options={"reset_mask": done})[0]
        steps.append((obs, action, reward, next_obs, terminated, truncated, ~resetting))
        obs, resetting = after, done & (mode is AutoresetMode.NEXT_STEP)
    return steps


@pytest.fixture(scope="module", params=list(AutoresetMode))
def steps(request):
    return play(request.param, 70)


@pytest.mark.wide
def test_every_step_held_equals_the_log(backend, steps):
    buffer = ReplayBuffer(2 * 60, num_envs=2, device=DEVICE, frame_stack=4, seed=0)
    for *step, keep in steps:
        buffer.add(*step, keep=keep)
    buffer.check()
    logs = [
        [[value[env] for value in step] for *step, keep in steps if keep[env]] for env in (0, 1)
    ]
    assert any(step[4] for step in logs[0]) and any(step[5] for step in logs[1])
    batch, seen = buffer.sample(1200), set()
    fields = [field.cpu().numpy() for field in batch[:6]]
    for place, key in enumerate(batch.key.tolist()):
        number, env = divmod(key - 1, 2)
        assert all(np.array_equal(got[place], x) for got, x in zip(fields, logs[env][number]))
        seen.add(key)
    assert len(seen) == len(buffer) > 80
    held = buffer.read(keys := buffer.keys())
    counts = ((keys - 1) % 2).bincount().tolist()
    for got, logged in zip(held[:6], zip(*logs[0][-counts[0] :], *logs[1][-counts[1] :])):
        assert np.array_equal(got.cpu(), logged)
