"""A replay buffer for Stable-Baselines3's off-policy algorithms that keeps its steps on the GPU."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize
from torch import Tensor

from tritonops import data
from tritonops._checkpoint.borrowing import borrowing
from tritonops._runtime.internals.trees import pytree
from tritonops._runtime.upload import upload

__all__ = ["ReplayBuffer"]

Observations = Any  # an array or a tensor, or a dict of them


class ReplayBuffer(buffers.ReplayBuffer):
    """A `replay_buffer_class` for DQN, SAC, TD3 and DDPG that keeps its steps on the device.

    The algorithm passes `buffer_size`, `observation_space`, `action_space`, `device`, `n_envs` and
    `optimize_memory_usage`. Give the rest in its `replay_buffer_kwargs`.

    Dict observations, several environments, `VecNormalize`, further calls of `learn()`,
    `save_replay_buffer` and `load_replay_buffer` work as usual, and a saved buffer also loads
    without a GPU. There are no priorities, no hindsight replay, and no arrays such as
    `observations`.

    Args:
        optimize_memory_usage: Store each observation once. `n_steps` above 1 does so too, which
            lets the buffer notice the reset at the start of a further `learn()`.
        handle_timeout_termination: Do not treat a time limit as termination. It also works with
            `optimize_memory_usage`.
        n_steps: The most steps that a transition spans. The algorithm does not pass its own on.
        gamma: The algorithm's discount, needed if `n_steps` is above 1.
        frame_stack: The `n_stack` of a `VecFrameStack`, or a dict of it for the keys that are
            stacks. Each frame is then stored once. Two cases break the sliding of frames, and
            raise: an episode's end if `VecNormalize` normalises the stack, and
            `reset_num_timesteps=False` after a callback stopped training.
        augment: An `Augment`, or a dict of them that matches the observations.
        seed: Fixes the draws. By default it is derived from the algorithm's seed.

    Examples:
        >>> from stable_baselines3 import DQN
        >>> from tritonops.integrations.sb3 import ReplayBuffer
        >>> model = DQN("MlpPolicy", "CartPole-v1", replay_buffer_class=ReplayBuffer).learn(8)
        >>> len(model.replay_buffer.buffer)
        8
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        n_steps: int = 1,
        gamma: float | None = None,
        frame_stack: Any = None,
        augment: Any = None,
        seed: int | None = None,
    ) -> None:
        if n_steps != 1 and gamma is None:
            raise ValueError(f"n_steps is {n_steps}; give the algorithm's gamma beside it")
        steps = max(buffer_size // n_envs, 1)
        # The parent's own __init__ would allocate every step in host memory.
        buffers.BaseBuffer.__init__(self, steps, observation_space, action_space, device, n_envs)
        self.optimize_memory_usage = optimize_memory_usage
        self.handle_timeout_termination = handle_timeout_termination
        # learn() marks the step before its reset here. A buffer that shares sees that by itself.
        self.dones = np.zeros(steps if optimize_memory_usage else 0, bool)
        self._options: dict[str, Any] = {
            "capacity": steps * n_envs,
            "num_envs": n_envs,
            "n_step": n_steps,
            "gamma": 1.0 if gamma is None else gamma,
            "share_next_obs": optimize_memory_usage or n_steps > 1,
            "frame_stack": frame_stack,
            "augment": augment,
        }
        self._placed: torch.device | None = None
        self._state = data.ReplayBuffer(**self._options, seed=seed).state_dict()

    def __getstate__(self) -> dict[str, Any]:
        """With the steps in host memory, so that the pickle also loads where there is no GPU."""
        with borrowing():  # a buffer on the host is pickled with no copy
            state = pytree.tree_map_only(Tensor, Tensor.cpu, self._current_state())
        return vars(self) | {"_buffer": None, "_placed": None, "_state": state}

    @property
    def buffer(self) -> data.ReplayBuffer:
        """The `tritonops.data.ReplayBuffer` underneath, moved to `device` if that changed."""
        if self._placed != self.device:
            self._restart(self._current_state())
        return self._buffer

    def add(
        self,
        obs: Observations,
        next_obs: Observations,
        action: np.ndarray,
        reward: np.ndarray,
        done: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        """Store a `VecEnv` step: `obs`, `next_obs`, `action`, `reward`, `done` and `infos`."""
        dtype = self._maybe_cast_dtype(self.action_space.dtype)
        action = np.asarray(action, dtype).reshape(self.n_envs, self.action_dim)
        done = np.asarray(done, bool)
        timeout = np.zeros_like(done)
        if self.handle_timeout_termination and done.any():
            timeout = done & [bool(info.get("TimeLimit.truncated")) for info in infos]
        self.buffer.add(
            self._shaped(obs), action, reward, self._shaped(next_obs), done ^ timeout, timeout
        )
        self.pos = (self.pos + 1) % self.buffer_size
        self.full |= self.pos == 0

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        """Draw transitions uniformly, on the device.

        Args:
            batch_size: The number of transitions.
            env: A `VecNormalize`, whose current statistics normalise them.

        Returns:
            Stable-Baselines3's `ReplayBufferSamples` or `DictReplayBufferSamples`.
        """
        buffer = self.buffer
        if env is not None and env.norm_reward and buffer.n_step > 1:
            batch = _summed(buffer, batch_size, lambda reward: _normal_reward(env, reward))
        else:
            batch = buffer.sample(batch_size)
            if env is not None and env.norm_reward:
                batch = batch._replace(reward=_normal_reward(env, batch.reward))
        obs, next_obs = batch.obs, batch.next_obs
        if env is not None and env.norm_obs:
            obs, next_obs = _normal_obs(env, obs), _normal_obs(env, next_obs)
        samples = DictReplayBufferSamples if isinstance(obs, dict) else ReplayBufferSamples
        discounts = batch.discount[:, None] if buffer.n_step > 1 else None
        dones, rewards = batch.terminated[:, None].float(), batch.reward[:, None]
        fields: list[Any] = [obs, batch.action, next_obs, dones, rewards, discounts]
        return samples(*fields)

    def reset(self) -> None:
        """Forget all steps."""
        super().reset()
        self.buffer.clear()

    def _current_state(self) -> dict[str, Any]:
        return self._state if self._placed is None else self._buffer.state_dict()

    def _restart(self, state: dict[str, Any]) -> None:
        buffer = data.ReplayBuffer(**self._options, device=self.device, seed=0)
        buffer.load_state_dict(state)
        self._buffer, self._placed, self._state = buffer, self.device, {}

    def _shaped(self, obs: Observations) -> Observations:
        """In the shapes and dtypes of the space, where a `Discrete` has a dim of one."""
        space, shape = self.observation_space, self.obs_shape
        if isinstance(space, spaces.Dict) and isinstance(shape, dict):
            return {
                key: np.asarray(obs[key], space[key].dtype).reshape(self.n_envs, *shape[key])
                for key in shape
            }
        return np.asarray(obs, space.dtype).reshape(self.n_envs, *shape)


def _summed(
    buffer: data.ReplayBuffer, count: int, normalise: Callable[[Tensor], Tensor]
) -> data.Transitions:
    """As `buffer.sample`, but each reward is normalised, and so clipped, before it is summed."""
    window = buffer.sample_windows(count, buffer.n_step)
    steps, device = window.valid.sum(1), window.valid.device
    powers = buffer.gamma ** torch.arange(buffer.n_step, device=device)
    each = torch.arange(count, device=device)
    first = pytree.tree_map(lambda field: field[:, 0], data.Transitions(*window[:-1]))
    return first._replace(
        reward=(normalise(window.reward) * powers).sum(1),
        next_obs=pytree.tree_map(lambda field: field[each, steps - 1], window.next_obs),
        terminated=window.terminated.any(1),
        discount=buffer.gamma**steps,
    )


def _normal_reward(env: VecNormalize, reward: Tensor) -> Tensor:
    deviation = float(np.sqrt(env.ret_rms.var + env.epsilon))
    return (reward / deviation).clamp_(-env.clip_reward, env.clip_reward)


def _normal_obs(env: VecNormalize, obs: Observations) -> Observations:
    def normal(value: Tensor, statistics: Any) -> Tensor:
        both = np.stack([statistics.mean, np.sqrt(statistics.var + env.epsilon)])
        # They are float64, as theirs are.
        mean, deviation = upload(torch.from_numpy(both), value.device, "VecNormalize's state")
        return ((value - mean) / deviation).clamp_(-env.clip_obs, env.clip_obs).float()

    if isinstance(env.obs_rms, dict):
        return obs | {key: normal(obs[key], each) for key, each in env.obs_rms.items()}
    return normal(obs, env.obs_rms)
