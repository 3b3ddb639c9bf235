"""A replay buffer and the plain log of `replay_log.py`, taken through every call together."""

import numpy as np
import torch
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule
from torch.utils._pytree import tree_leaves

from tests.support import DEVICE, tensor
from tests.support.replay_log import PER_FIELD, Log
from tritonops import Augment, Convert
from tritonops.data import ReplayBuffer

SHARING = [{}, {"share_next_obs": True}, {"frame_stack": 3}, {"frame_stack": PER_FIELD}]
STEPS = 6  # for each environment, so that they wrap often


class Machine(RuleBasedStateMachine):
    def __init__(self, envs, n_step, sharing, alpha, nested, converts, augments, seed):
        super().__init__()
        convert = Convert(torch.float64, scale=2, mean=1, flip_rows=True) if converts else None
        augment = Augment(flip=True) if augments else None
        self.converts, self.augments = converts, augments
        self.options = dict(num_envs=envs, device=DEVICE, n_step=n_step, gamma=0.9, **sharing)
        self.options["priority_alpha"] = alpha
        for name, option in (("convert", convert), ("augment", augment)):
            self.options[name] = {"image": option} if nested else option
        buffer = ReplayBuffer(STEPS * envs, seed=seed, **self.options)
        self.log = Log(buffer, sharing.get("frame_stack"), nested, seed)
        self.alpha, self.shared, self.keys = alpha, bool(sharing), {}
        self.add(1, 0.2, 0.0)

    def forms(self, image):
        image = image[..., ::-1, :] * 2.0 - 1 if self.converts else image
        return [image, image[..., ::-1]] if self.augments else [image]

    def check_window(self, windows, place, numbers):
        """Its steps share one draw of the Augment."""
        checks = (
            self.log.check(windows, (place, i), [n], self.forms) for i, n in enumerate(numbers)
        )
        assert len(set(checks)) == 1

    def check_starts(self, numbers, keys, weights):
        must, may = self.log.held(STEPS, self.shared)
        assert set(numbers) <= may and len(must) <= len(self.log.buffer) <= len(may)
        for key, number in zip(keys.tolist(), numbers):
            assert self.keys.setdefault(key, number) == number
        chances = np.array([self.log.steps[n].priority ** (self.alpha or 0) for n in numbers])
        np.testing.assert_allclose(weights.cpu(), chances**-0.5 / (chances**-0.5).max(), 1e-5)

    @rule(
        count=st.sampled_from([3, 1, 8]),
        ending=st.sampled_from([0.3, 0.0, 1.0]),
        skipping=st.sampled_from([0.3, 0.0]),
    )
    def add(self, count, ending, skipping):
        for _ in range(count):
            self.log.add(ending, skipping, resetting=0.15 * self.shared)

    @rule(
        count=st.sampled_from([3, 8]),
        ending=st.sampled_from([0.3, 0.0, 1.0]),
        skipping=st.sampled_from([0.3, 0.0]),
    )
    def extend(self, count, ending, skipping):
        self.log.extend(count, ending, skipping, 0.15 * self.shared)

    @rule(everywhere=st.booleans())
    def end_episodes(self, everywhere):
        mask = [self.log.random.random() < 0.5 for _ in self.log.by_env]
        self.log.end_episodes(None if everywhere else mask)

    @rule()
    def sample(self):
        batch = self.log.buffer.sample(24, beta=0.5)
        numbers = batch.action.tolist()
        self.check_starts(numbers, batch.key, batch.weight)
        runs = [self.log.run(number, self.log.buffer.n_step) for number in numbers]
        forms = {self.log.check(batch, place, run, self.forms) for place, run in enumerate(runs)}
        assert any(obs != next_obs for obs, next_obs in forms) == self.augments

    @rule(length=st.sampled_from([4, 1, 18, 70]))
    def sample_windows(self, length):
        windows = self.log.buffer.sample_windows(5, length, beta=0.5)
        self.check_starts(windows.action[:, 0].tolist(), windows.key[:, 0], windows.weight[:, 0])
        for place, first in enumerate(windows.action[:, 0].tolist()):
            numbers = self.log.run(first, length)
            assert windows.valid[place].tolist() == [i < len(numbers) for i in range(length)]
            self.check_window(windows, place, numbers)
        assert not any(field[~windows.valid].any() for field in tree_leaves(tuple(windows)))

    @rule(length=st.sampled_from([3, 1, 2, 5]), next_obs=st.booleans())
    def sample_across_episodes(self, length, next_obs):
        must, _ = self.log.held(STEPS, self.shared)
        if not any(len(self.log.run(number, length, True)) == length for number in must):
            return
        options = {"beta": 0.5, "across_episodes": True, "next_obs": next_obs}
        windows = self.log.buffer.sample_windows(5, length, **options)
        assert windows.valid.all() and (windows.next_obs is not None) == next_obs
        self.check_starts(windows.action[:, 0].tolist(), windows.key[:, 0], windows.weight[:, 0])
        for place, first in enumerate(windows.action[:, 0].tolist()):
            numbers = self.log.run(first, length, True)
            ends = [self.log.steps[number].ends for number in numbers]
            assert windows.first[place].tolist() == [True, *ends[:-1]]
            self.check_window(windows, place, numbers)

    @precondition(lambda self: self.alpha is not None and self.keys)
    @rule()
    def update_priorities(self):
        """With duplicates, and with keys that are long gone."""
        must, may = self.log.held(STEPS, self.shared)
        known = [key for key, number in self.keys.items() if number in must or number not in may]
        keys = self.log.random.choices(known or [0], k=9)
        priorities = [self.log.random.choice([0.5, 1.5, 3.0, 4.0]) for _ in keys]
        self.log.buffer.update_priorities(tensor(keys), tensor(priorities))
        for key, priority in zip(keys, priorities):
            if self.keys.get(key) in must:
                self.log.steps[self.keys[key]].priority = priority
                self.log.highest = max(self.log.highest, priority)

    def held_keys(self):
        """The number in the log of each key that the buffer lists."""
        keys = self.log.buffer.keys().tolist()
        numbers = self.log.buffer.read(keys).action.tolist()
        must, may = self.log.held(STEPS, self.shared)
        assert must <= set(numbers) <= may and len(numbers) == len(self.log.buffer)
        assert numbers == [n for log in self.log.by_env for n in log if n in numbers]
        assert all(self.keys.setdefault(key, n) == n for key, n in zip(keys, numbers))
        return dict(zip(keys, numbers))

    def some_keys(self, held):
        """Held ones, ones that are gone, and ones that never were."""
        never = [0, -1, max(self.keys) + 99, 2**63 - 1, -(2**63)]
        return [*held, *self.log.random.choices([*self.keys, *never], k=30 - len(held))]

    @rule(n_step=st.sampled_from([None, 1, 5]))
    def read(self, n_step):
        keys = self.some_keys(held := self.held_keys())
        batch = self.log.buffer.read(tensor(keys), n_step=n_step)
        for place, key in enumerate(keys):
            if key in held:
                run = self.log.run(held[key], n_step or self.log.buffer.n_step)
                assert self.log.check(batch, place, run, self.forms) == (0, 0)
                assert batch.key[place] == key and batch.weight[place] == 1
            else:
                assert not any(field[place].any() for field in tree_leaves(tuple(batch)))

    @rule(horizon=st.sampled_from([3, 1, 10**12]))
    def future_keys(self, horizon):
        keys = self.some_keys(held := self.held_keys())
        for key, later in zip(keys, self.log.buffer.future_keys(keys, horizon).tolist()):
            assert held[later] in self.log.run(held[key], horizon) if key in held else later == 0

    @rule(rewards=st.booleans())
    def update(self, rewards):
        keys = self.some_keys(held := self.held_keys())
        new = [self.log.random.uniform(1, 2) // 2**-8 / 2**8 for _ in keys]
        rewards |= not self.log.nested
        extras = {"twice": np.array(new)} if self.log.nested else None
        self.log.buffer.update(keys, reward=new if rewards else None, extras=extras)
        for step, value in ((self.log.steps[held[k]], x) for k, x in zip(keys, new) if k in held):
            step.reward, step.twice = value if rewards else step.reward, value

    @rule(length=st.sampled_from([2, 4]))
    def sample_whole_windows(self, length):
        if not any(len(self.log.run(n, length)) == length for n in self.held_keys().values()):
            return
        windows = self.log.buffer.sample_windows(5, length, beta=0.5, whole=True)
        assert windows.valid.all()
        self.check_starts(windows.action[:, 0].tolist(), windows.key[:, 0], windows.weight[:, 0])
        for place, first in enumerate(windows.action[:, 0].tolist()):
            numbers = self.log.run(first, length)
            assert len(numbers) == length
            self.check_window(windows, place, numbers)

    @rule(at_once=st.booleans(), resumes=st.booleans())
    def clear(self, at_once, resumes):
        self.log.clear()
        if resumes:
            self.resume()
        assert not len(self.log.buffer) and not len(self.log.buffer.keys())
        if at_once:
            self.extend(3, 0.3, 0.0)
        else:
            self.add(1, 0.3, 0.0)

    @rule()
    def resume(self):
        fresh = ReplayBuffer(self.log.buffer.capacity, **self.options)
        fresh.load_state_dict(self.log.buffer.state_dict())
        self.log.buffer = fresh

    def teardown(self):
        """Whatever was drawn, end with a wrapped buffer and every kind of read."""
        self.sample()
        self.resume()
        self.extend(STEPS + 2, 0.3, 0.2)
        self.end_episodes(False)
        self.add(2, 0.0, 0.2)
        self.sample()
        if self.alpha is not None:
            self.update_priorities()
        self.sample_windows(4)
        self.sample_across_episodes(2, self.log.nested)
        self.update(False)
        self.read(None)
        self.future_keys(3)
        self.sample_whole_windows(2)
        self.clear(self.converts, self.augments)
        self.read(1)
