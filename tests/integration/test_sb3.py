"""The Stable-Baselines3 adapter gives what that library's own buffers give."""

import pytest

pytest.importorskip("stable_baselines3")
pytest.importorskip("ale_py")

import pickle
import subprocess
import sys

import ale_py
import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3 import DQN, SAC, TD3
from stable_baselines3.common import buffers
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize
from torch.utils._pytree import tree_leaves, tree_map

import tritonops
from tests.support import DEVICE, ROOT, assert_same
from tritonops.integrations.sb3 import ReplayBuffer

gymnasium.register_envs(ale_py)


class InParts(gymnasium.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        state = env.observation_space
        self.observation_space = spaces.Dict(state=state, side=spaces.Discrete(2))

    def observation(self, state):
        return {"state": state, "side": int(state[0] > 0)}


def short(name, envs=2, parts=False):
    """Episodes end by the time limit, and CartPole's also by falling."""
    wrapper = InParts if parts else None
    return make_vec_env(name, envs, 0, env_kwargs={"max_episode_steps": 14}, wrapper_class=wrapper)


def model_with_twin(algorithm, env, twin_class, twin_options=None, **options):
    """A model that trains through the adapter, and a buffer of theirs that gets every step too."""
    policy = "MultiInputPolicy" if isinstance(env.observation_space, spaces.Dict) else "MlpPolicy"
    options = {"learning_starts": 20, "batch_size": 8, "train_freq": 8, "seed": 0} | options
    options |= {"buffer_size": 400, "policy_kwargs": {"net_arch": [8]}, "device": DEVICE}
    model = algorithm(policy, env, replay_buffer_class=ReplayBuffer, **options)
    kinds = model.observation_space, model.action_space
    twin = twin_class(400, *kinds, DEVICE, model.n_envs, **(twin_options or {}))
    add = model.replay_buffer.add
    model.replay_buffer.add = lambda *step: (add(*step), twin.add(*step))
    return model, twin


def assert_among(ours, twin, env=None):
    """Each of our transitions is one of the twin's, in its shapes and dtypes, and most come."""
    count = twin.size() * twin.n_envs
    theirs, ours = twin.sample(20 * count, env), ours.sample(3 * count, env)
    assert type(ours) is type(theirs) and (ours.discounts is None) == (theirs.discounts is None)
    tables = []
    for batch in (ours, theirs):
        discounts = 1 if batch.discounts is None else batch.discounts
        tables.append(tuple(batch._replace(discounts=(1 - batch.dones) * discounts)))
    kinds = [tree_map(lambda t: (t.dtype, t.shape[1:], t.device), table) for table in tables]
    assert kinds[0] == kinds[1]
    ours, theirs = (
        torch.cat([t.flatten(1).float() for t in tree_leaves(table)], 1).unique(dim=0)
        for table in tables
    )
    assert torch.cdist(ours, theirs, p=float("inf")).amin(1).max() < 1e-5
    assert len(ours) > 0.8 * len(theirs)


@pytest.mark.parametrize(
    "algorithm, name, parts",
    [
        (DQN, "CartPole-v1", False),
        (DQN, "CartPole-v1", True),
        (DQN, "FrozenLake-v1", False),
        (SAC, "Pendulum-v1", True),
        (TD3, "Pendulum-v1", False),
    ],
)
def test_transitions_are_those_of_their_buffer(backend, algorithm, name, parts):
    theirs = buffers.DictReplayBuffer if parts else buffers.ReplayBuffer
    model, twin = model_with_twin(algorithm, short(name, parts=parts), theirs)
    model.learn(48).learn(32)
    assert model.replay_buffer.size() == twin.size() == 40
    assert_among(model.replay_buffer, twin)


@pytest.mark.parametrize("n_steps, parts", [(1, False), (1, True), (3, False)])
@pytest.mark.parametrize("normalise", [False, True])
def test_normalised_and_longer_transitions(backend, n_steps, parts, normalise):
    options = {"n_steps": n_steps, "gamma": 0.9} if n_steps > 1 else {}
    theirs = buffers.DictReplayBuffer if parts else buffers.ReplayBuffer
    env = short("CartPole-v1", parts=parts)
    if normalise:
        keys = ["state"] if parts else None
        env = VecNormalize(env, clip_obs=1.5, clip_reward=0.2, norm_obs_keys=keys)
    model, twin = model_with_twin(
        DQN,
        env,
        buffers.NStepReplayBuffer if options else theirs,
        options,
        replay_buffer_kwargs=options,
    )
    model.learn(80)
    assert_among(model.replay_buffer, twin, env if normalise else None)


def test_a_time_limit_may_count_as_done(backend):
    options = {"handle_timeout_termination": False}
    model, twin = model_with_twin(
        SAC, short("Pendulum-v1"), buffers.ReplayBuffer, options, replay_buffer_kwargs=options
    )
    assert model.learn(48).replay_buffer.sample(200).dones.any()
    assert_among(model.replay_buffer, twin)


@pytest.mark.filterwarnings("ignore:The last trajectory")
@pytest.mark.parametrize("memory", [False, True])
def test_no_transition_runs_over_the_reset_of_a_second_learn(backend, memory):
    options = {"n_steps": 3, "gamma": 0.9}
    model, twin = model_with_twin(
        DQN,
        short("CartPole-v1", 1),
        buffers.NStepReplayBuffer,
        options,
        replay_buffer_kwargs=options,
        optimize_memory_usage=memory,
    )
    model.learn(24)
    assert not twin.dones[23]
    twin.timeouts[23] = 1  # theirs has to be told
    assert_among(model.learn(16).replay_buffer, twin)


@pytest.mark.integration
def test_atari_steps_are_the_same_in_an_eighth_of_the_memory(backend):
    env = VecFrameStack(make_atari_env("BreakoutNoFrameskip-v4", 2, seed=0), 4)
    options = {"replay_buffer_kwargs": {"frame_stack": 4}, "learning_starts": 1000}
    model, twin = model_with_twin(DQN, env, buffers.ReplayBuffer, **options)
    model.learn(32).learn(16)
    batch = model.replay_buffer.buffer.sample(64)
    steps, envs = divmod(batch.key.cpu().numpy() - 1, 2)
    assert twin.dones.any()
    assert np.array_equal(batch.obs.cpu(), twin.observations[steps, envs])
    assert np.array_equal(batch.next_obs.cpu(), twin.next_observations[steps, envs])
    per_step = twin.observations[0, 0].nbytes + twin.next_observations[0, 0].nbytes
    assert model.replay_buffer.buffer.nbytes < 1.05 * 400 * per_step / 8


def test_only_some_keys_may_be_stored_as_stacks(backend):
    def in_halves(env):
        half = spaces.Box(-np.inf, np.inf, (2,))
        return gymnasium.wrappers.TransformObservation(
            env, lambda x: {"cart": x[:2], "pole": x[2:]}, spaces.Dict(cart=half, pole=half)
        )

    env = VecFrameStack(make_vec_env("CartPole-v1", 2, 0, wrapper_class=in_halves), 3)
    options = {"replay_buffer_kwargs": {"frame_stack": {"pole": 3}}}
    model, twin = model_with_twin(DQN, env, buffers.DictReplayBuffer, **options)
    assert_among(model.learn(64).replay_buffer, twin)
    stores = model.replay_buffer.buffer.state_dict(whole=True)["stores"]
    assert twin.dones.any() and [store.shape[1] for store in stores[:2]] == [6, 2]


def test_saving_loading_and_resetting(backend, tmp_path):
    options = {"replay_buffer_class": ReplayBuffer, "learning_starts": 99, "device": DEVICE}
    model = DQN("MlpPolicy", short("CartPole-v1"), buffer_size=100_000, **options).learn(16)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer.pkl")
    assert (tmp_path / "buffer.pkl").stat().st_size < 20_000
    resumed = DQN.load(tmp_path / "model", short("CartPole-v1"), DEVICE)
    assert type(resumed.replay_buffer) is ReplayBuffer
    resumed.load_replay_buffer(tmp_path / "buffer.pkl")
    again = pickle.loads(pickle.dumps(resumed.replay_buffer))  # before it has been used
    expected = list(model.replay_buffer.sample(9)[:5])
    for each in (resumed.replay_buffer, again):
        assert_same(list(each.sample(9)[:5]), expected)
    assert len(resumed.learn(8).replay_buffer.buffer) == 24
    again.reset()
    assert again.size() == len(again.buffer) == 0


def test_the_steps_follow_the_device():
    """The meta device stands for another one."""
    buffer = ReplayBuffer(9, spaces.Box(0, 1, (3,)), spaces.Discrete(2), "cpu")
    buffer.device = torch.device("meta")
    with tritonops.backend("torch"):
        buffer.add(np.zeros(3), np.zeros(3), np.zeros(1), np.zeros(1), np.zeros(1), [{}])
        assert buffer.sample(2).observations.is_meta


def test_longer_transitions_need_gamma():
    with pytest.raises(ValueError, match="gamma"):
        ReplayBuffer(9, spaces.Discrete(2), spaces.Discrete(2), n_steps=3)


@pytest.mark.integration
def test_only_the_adapter_needs_the_library():
    code = "import sys, tritonops.integrations; sys.exit('stable_baselines3' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0
