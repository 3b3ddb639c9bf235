"""A replay buffer's steps without the empty room around them, and the way back into a buffer.

A packed tensor lists the steps held, environment by environment and oldest first. A packed store of
shared observations lists each environment's frames in the same way. A packed ledger has the same
cursors and starts, and of the tree only the leaves and the highest priority.
"""

from functools import partial
from itertools import pairwise
from math import gcd
from typing import NamedTuple

import torch
from torch import Tensor

from tritonops._core.dtypes import BITS, indexable
from tritonops._ops.replay.state import ADDED, FRAME, OLDEST, Ledger, frame_slots
from tritonops._ops.sampling import sum_tree
from tritonops._ops.sampling.sum_tree import Writes
from tritonops.data._replay.storage import Storage

_CHUNK_BYTES = 2**22  # rows go between devices in parts, so that no second buffer has to fit


class Runs(NamedTuple):
    """For each environment, the numbers from `first` up to `end`: of its steps or of its frames."""

    first: Tensor
    end: Tensor

    def listed(self) -> tuple[Tensor, Tensor]:
        """The environment and the number of each, in packed order."""
        counts = self.end - self.first
        env = torch.repeat_interleave(counts)
        place = torch.arange(len(env), device=env.device)
        return env, place + (self.end - counts.cumsum(0))[env]


def step_rows(cursors: Tensor, steps: int) -> Tensor:
    """The row of each packed step, in a buffer with room for `steps` in each environment."""
    env, number = Runs(cursors[OLDEST], cursors[ADDED]).listed()
    return number % steps * cursors.shape[1] + env


def frames_held(packed: Ledger[Tensor]) -> Runs:
    env, _ = Runs(packed.cursors[OLDEST], packed.cursors[ADDED]).listed()
    end = packed.cursors[FRAME]
    return Runs(end.scatter_reduce(0, env, packed.starts, "amin"), end)


def store_rows(packed: Ledger[Tensor], storage: Storage, steps: int, frames: int) -> list[Tensor]:
    """For each store, where its packed rows lie in a buffer with room for `steps`."""
    rows = [step_rows(packed.cursors, steps)] * len(storage.stores)
    if frames:
        (env, number), slots = frames_held(packed).listed(), frame_slots(steps, frames)
        rows[: storage.observations] = [env * slots + number % slots] * storage.observations
    return rows


def pack_ledger(ledger: Ledger[Tensor], steps: int) -> Ledger[Tensor]:
    cursors, rewards, flags, starts, tree = ledger
    rows = step_rows(cursors, steps)
    starts = starts[rows] if len(starts) else starts
    tree = torch.cat([tree[rows], tree[-1:]]) if len(tree) else tree
    return Ledger(cursors.clone(), rewards[rows], flags[rows], starts, tree)


def from_first_slot(packed: Ledger[Tensor]) -> Ledger[Tensor]:
    """The same with frames counted from the oldest held, so that they fit any larger buffer."""
    env, _ = Runs(packed.cursors[OLDEST], packed.cursors[ADDED]).listed()
    first, cursors = frames_held(packed).first, packed.cursors.clone()
    cursors[FRAME] -= first
    return packed._replace(cursors=cursors, starts=packed.starts - first[env])


def unpack_ledger(packed: Ledger[Tensor], like: Ledger[Tensor], steps: int) -> Ledger[Tensor]:
    rows = step_rows(packed.cursors, steps)
    ledger = Ledger(packed.cursors, *(torch.zeros_like(part) for part in like[1:]))
    ledger.rewards[rows], ledger.flags[rows] = packed.rewards, packed.flags
    if len(ledger.starts):
        ledger.starts[rows] = packed.starts
    if len(ledger.tree):
        ledger.tree[rows], ledger.tree[-1] = packed.tree[:-1], packed.tree[-1]
        levels = sum_tree.families(ledger.tree, sum_tree.level_starts(len(ledger.rewards)))
        for below, above in pairwise(levels):
            above.view(-1)[: len(below)] = below.sum(1)
    return ledger


def row_writes(target: Tensor, to: Tensor, source: Tensor, rows: Tensor) -> Writes:
    """The writes of `target[to] = source[rows]`, on any two devices. None of them allocates."""
    if not (len(rows) and target.numel()):
        return []
    row_bytes, source = target.nbytes // len(target), indexable(source)
    to, rows = to.to(target.device), rows.to(source.device)
    chunk = min(len(rows), -(-_CHUNK_BYTES // row_bytes))
    taken = source.new_empty(chunk, *source.shape[1:])
    arrived = taken.to(target.device)

    def words(tensor: Tensor) -> Tensor:  # torch scatters element by element
        return tensor.view(-1).view(torch.uint8).view(BITS[gcd(row_bytes, 8)]).view(len(tensor), -1)

    writes: Writes = []
    for some_to, some_rows in zip(to.split(chunk), rows.split(chunk)):
        near, far = taken[: len(some_rows)], arrived[: len(some_rows)]
        writes.append((partial(torch.index_select, out=near), source, 0, some_rows))
        if arrived is not taken:
            writes.append((far.copy_, near))
        writes.append((words(target).index_copy_, 0, some_to, words(far)))
    return writes
