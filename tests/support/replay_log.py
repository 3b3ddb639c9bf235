"""A plain Python log of what a replay buffer was told, and what it should answer."""

import random
from dataclasses import dataclass

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map

from tests.support import DEVICE
from tritonops.data import ReplayBuffer


@dataclass
class Step:
    env: int
    place: int  # in its environment's log
    frames: list  # serial numbers: those of obs, and then the newest of next_obs
    reward: float
    terminated: bool
    truncated: bool
    priority: float
    twice: float | None = None  # its extra, once that is overwritten

    @property
    def ends(self):
        return self.terminated or self.truncated


def pixels(frames, stacked):
    """Frames of 2 x 3 int32, each of which shows its serial number."""
    array = np.array(frames, np.int32)[:, None, None] * 8 + np.arange(6, dtype=np.int32).reshape(
        2, 3
    )
    return array if stacked else array[0]


def snapshot(buffer):
    leaves = tree_leaves(buffer.state_dict(whole=True))
    return [leaf.tolist() if torch.is_tensor(leaf) else leaf for leaf in leaves]


def stacked(adds):
    """The arguments of several adds as those of one `extend`."""

    def stack(*rows):
        if rows[0] is None:
            return None
        return np.array([row.tolist() if torch.is_tensor(row) else row for row in rows])

    return tree_map(stack, *adds, is_leaf=lambda value: type(value) is list)


# For a nested log: two stacks of different depths, of which the image's has no axis of its own.
PER_FIELD = {"image": 3, "shadow": 2}


class Log:
    """Plays made-up episodes into a buffer. A step's action is its index in `steps`."""

    def __init__(self, buffer, frame_stack=None, nested=False, seed=0):
        self.buffer, self.random = buffer, random.Random(seed)
        self.per_field, self.stacked = frame_stack == PER_FIELD, frame_stack is not None
        self.depth = PER_FIELD["image"] if self.per_field else frame_stack or 1
        self.nested = nested or self.per_field
        self.steps, self.by_env, self.highest = [], [[] for _ in range(buffer.num_envs)], 1.0
        self.serial = iter(range(1, 10**9))
        self.current = [self.fresh(self.depth) for _ in self.by_env]

    def fresh(self, count):
        return [next(self.serial) for _ in range(count)]

    def fields(self, frames):
        """One observation, as a dict."""
        image = pixels(frames, self.stacked)
        shadow = -image[..., 0].astype(np.float64)
        if self.per_field:
            return {"state": image[-1, 1], "image": np.concatenate(image), "shadow": shadow[1:]}
        return {"image": image, "shadow": shadow} if self.nested else {"image": image}

    def observation(self, stacks):
        rows = list(map(self.fields, stacks))
        fields = {name: np.stack([row[name] for row in rows]) for name in rows[0]}
        return fields if self.nested else fields["image"]

    def end_episodes(self, mask=None):
        self.buffer.end_episodes(mask)
        for env, log in enumerate(self.by_env):
            if log and (mask is None or mask[env]):
                self.steps[log[-1]].truncated = True

    def clear(self):
        self.buffer.clear()
        self.by_env, self.highest = [[] for _ in self.by_env], 1.0

    def add(self, *chances, **more):
        self.buffer.add(**self.play(*chances, **more))

    def extend(self, count, *chances):
        self.buffer.extend(**stacked([self.play(*chances) for _ in range(count)]))

    def play(self, ending=0.2, skipping=0.0, resetting=0.0):
        """The arguments of the next `add`.

        Each option is a chance. A buffer can only notice `resetting` if it shares observations.
        """
        rows, keep = [], []
        for env, log in enumerate(self.by_env):
            keep.append(self.random.random() >= skipping)
            if resetting and keep[-1] and log and self.random.random() < resetting:
                self.current[env] = self.fresh(self.depth)
                self.steps[log[-1]].truncated |= not self.steps[log[-1]].terminated
            frames = self.current[env] + self.fresh(1) if keep[-1] else self.fresh(self.depth + 1)
            flags = [self.random.random() < ending / 2, self.random.random() < ending / 2]
            flags[0] |= ending == 1 and not flags[1]
            step = Step(env, len(log), frames, self.random.uniform(-1, 1), *flags, self.highest)
            rows.append((len(self.steps) if keep[-1] else -1, step))
            if keep[-1]:
                self.steps.append(step)
                log.append(len(self.steps) - 1)
                self.current[env] = self.fresh(self.depth) if any(flags) else frames[1:]
        numbers, steps = zip(*rows)
        action = torch.tensor(numbers, device=DEVICE) if len(self.steps) % 3 else np.array(numbers)
        return dict(
            obs=self.observation([step.frames[:-1] for step in steps]),
            action=action,
            reward=np.array([step.reward for step in steps]),
            next_obs=self.observation([step.frames[1:] for step in steps]),
            terminated=np.array([step.terminated for step in steps]),
            truncated=[step.truncated for step in steps],
            keep=np.array(keep) if skipping else None,
            extras={"twice": np.array(numbers, np.float32) * 2} if self.nested else None,
        )

    def run(self, number, most, across=False):
        """The step `number` and its successors, up to the episode's end or the newest step."""
        first, numbers = self.steps[number], []
        for each in self.by_env[first.env][first.place : first.place + most]:
            numbers.append(each)
            if self.steps[each].ends and not across:
                break
        return numbers

    def check(self, batch, place, numbers, forms=lambda image: [image]):
        """`batch` at `place` is the transition over the steps `numbers`.

        `forms` lists what a sampled image may become. Returns which one each observation is.
        """
        steps, gamma = [self.steps[number] for number in numbers], self.buffer.gamma
        chosen = []
        for got, frames in (
            (batch.obs, steps[0].frames[:-1]),
            (batch.next_obs, steps[-1].frames[1:]),
        ):
            if got is None:
                continue
            got, fields = got if self.nested else {"image": got}, self.fields(frames)
            assert got.keys() == fields.keys()
            image = got["image"][place].tolist()
            chosen.append([form.tolist() for form in forms(fields.pop("image"))].index(image))
            assert all(got[name][place].tolist() == fields[name].tolist() for name in fields)
        assert batch.action[place] == numbers[0]
        twice = steps[0].twice or 2 * numbers[0]
        assert batch.extras["twice"][place] == twice if self.nested else batch.extras == {}
        assert batch.terminated[place] == steps[-1].terminated
        assert batch.truncated[place] == steps[-1].truncated
        reward = sum(gamma**i * step.reward for i, step in enumerate(steps))
        assert abs(batch.reward[place] - reward) < 1e-6
        assert abs(batch.discount[place] - (not steps[-1].terminated) * gamma ** len(steps)) < 1e-6
        return tuple(chosen)

    def held(self, steps, shared):
        """The numbers that the buffer must hold, and those that it may.

        With shared frames each start of an episode may cost a stack, and the wrap one more.
        """
        must, may = [], []
        for log in self.by_env:
            may += log[-steps:]
            room = steps - self.depth * shared
            for number, before in zip(log[::-1], [*log[-2::-1], None]):
                room -= 1
                if room < 0:
                    break
                must.append(number)
                if shared and (before is None or len(self.run(before, 2)) == 1):
                    room -= self.depth
        return set(must), set(may)


def filled(adds, envs=3, steps=20, ending=0.2, skipping=0.2, resetting=0.0, **options):
    buffer = ReplayBuffer(envs * steps, num_envs=envs, device=DEVICE, seed=0, **options)
    log = Log(buffer, options.get("frame_stack"))
    for _ in range(adds):
        log.add(ending, skipping, resetting)
    return buffer, log
