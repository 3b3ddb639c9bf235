"""The fast paths for a replay buffer on the CPU: `reference.py` again, on NumPy views.

A call is a few dozen operations on short vectors, each at a third of torch's cost. Values are read
freely, so bad ones raise. As there, a call computes first and then makes one `commit`.
"""

import struct
from collections.abc import Sequence
from operator import setitem
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tritonops._core.arrays import numpy_view
from tritonops._core.layout import Layout
from tritonops._ops.replay.fields import decode_stacks, infinity_bits, store_slots
from tritonops._ops.replay.state import (
    ADDED,
    CURSORS,
    GREATEST_PRIORITY,
    KEEP,
    LEAST_PRIORITY,
    NO_FRACTIONS,
    OLDEST,
    PRIORITY_RANGE,
    TERMINATED,
    TOTAL,
    TRUNCATED,
    Ledger,
    NotAStackError,
    find,
    sizes_of,
)
from tritonops._ops.sampling.sum_tree import Writes
from tritonops._ops.sampling.sum_tree_on_cpu import HostTree
from tritonops._runtime.atomic import commit
from tritonops._runtime.call import Call, TorchStep

Array = Any
Arrays = Sequence[Array]
Tensors = Sequence[Tensor]

_ONE_ENV = struct.Struct(f"{CURSORS}q")
_address = Tensor.data_ptr


def differs(a: Array, b: Array, dtype: torch.dtype) -> Array:
    """As the reference's, for views of tensors of `dtype`."""
    if a.dtype.kind == "c":
        return differs(a.real, b.real, dtype) | differs(a.imag, b.imag, dtype)
    infinity = infinity_bits(dtype)
    word = f"u{dtype.to_real().itemsize}"
    if dtype == torch.complex32:  # NumPy sees both halves as one integer
        a, b = a[..., None], b[..., None]
    a, b = a.view(word), b.view(word)
    unequal = a != b
    if infinity and unequal.any():
        magnitude = 2 ** (8 * a.itemsize - 1) - 1
        unequal &= np.minimum(a & magnitude, b & magnitude) <= infinity
    return unequal.reshape(len(a), a[0].size).any(1)


def _one_differs(a: Array, b: Array, dtype: torch.dtype) -> bool:
    return a.tobytes() != b.tobytes() and bool(differs(a, b.reshape(a.shape), dtype)[0])


def _numbers(tensor: Tensor) -> Array:
    """Real numbers as a vector, which is valid while `tensor` lives."""
    if tensor.dtype == torch.bfloat16:
        return tensor.float().numpy().reshape(-1)
    return numpy_view(tensor).reshape(-1)


def check_priorities(priorities: Tensor) -> Array:
    """CPU priorities as a float64 vector, unless one is bad."""
    values = _numbers(priorities).astype(np.float64)
    if values.size and not (values.min() >= 0 and values.max() <= GREATEST_PRIORITY):
        bad = ((values >= 0) & (values <= GREATEST_PRIORITY)).argmin()
        raise ValueError(f"priorities[{bad}] is {values[bad]}; {PRIORITY_RANGE}")
    return values


class HostBuffer:
    """Views of a buffer's tensors. They keep no memory alive: ask `views` before each use."""

    def __init__(
        self, ledger: Tensors, stores: Tensors, frames: int, observations: int, stacks: str
    ) -> None:
        self._addresses = [*map(_address, ledger), *map(_address, stores)]
        self._ledger = Ledger(*map(numpy_view, ledger[: len(Ledger._fields)]))
        self._stores, self._dtypes = list(map(numpy_view, stores)), [s.dtype for s in stores]
        self._sizes = sizes = sizes_of(self._ledger, frames)
        self._tree = HostTree(self._ledger.tree, sizes.levels) if len(self._ledger.tree) else None
        self._store_slots = store_slots(len(stores), frames, observations)
        self._stacks = decode_stacks(stacks, frames, observations)
        self._depths = [stack.frames for stack in self._stacks]
        self._cells = Ledger(*(array.data for array in self._ledger))  # quicker for one number
        self._envs, self._ranges = np.arange(sizes.envs), list(map(np.arange, self._depths))
        # Takes arrays: values in their stores' dtypes, and the reward, both flags and any `keep`.
        self.add = self._add_one if sizes.envs == 1 else self._add_many
        self._joined = [i for i, stack in enumerate(self._stacks) if stack.joined]

    def views(self, tensors: Tensors) -> bool:
        """Whether the ledger and the stores, in one list, still lie where they did."""
        return list(map(_address, tensors)) == self._addresses

    def add_tensors(self, values: Tensors, step: Tensors) -> None:
        cast = [
            value.to(self._dtypes[home.store]) for value, home in zip(values, self._store_slots)
        ]
        self.add(list(map(numpy_view, cast)), list(map(_numbers, step)))

    def _slots(self, field: int, first: Array) -> Array:
        """Those of a shared field's observations that start in these."""
        return first[:, None] + self._ranges[field] if self._depths[field] > 1 else first

    def _unjoined(self, values: Arrays) -> Arrays:
        """With an axis for the frames of each stack."""
        values, count = list(values), len(self._depths)
        for i in self._joined:
            shape = (len(values[i]), self._depths[i], *self._stores[i].shape[1:])
            for j in (i, count + i):
                values[j] = values[j].reshape(shape)
        return values

    def _add_one(self, values: Arrays, step: Arrays) -> None:
        """One environment's cursors are quickest as Python numbers."""
        if len(step) > KEEP and not step[KEEP].item():
            return
        cursors, rewards, flags, starts, tree = self._cells
        _, steps, frames, slots, _, _ = self._sizes
        added, oldest, frame, running, _ = _ONE_ENV.unpack_from(cursors)
        row = added % steps
        if oldest + steps == added:
            oldest += 1
        writes: Writes = [(setitem, rewards, row, step[0].item())]
        stores, leaves = self._stores, {}
        if frames:
            values, depths = self._unjoined(values) if self._joined else values, self._depths
            count, slot = len(depths), frame % slots
            before = (slot or slots) - frames
            for field, depth in enumerate(depths):
                obs, dtype = values[field], self._dtypes[field]
                if depth > 1 and _one_differs(obs[:, 1:], values[count + field][:, :-1], dtype):
                    raise NotAStackError(field, 0)
                if running and _one_differs(obs, stores[field][before : before + depth], dtype):
                    writes.append((setitem, flags, (added - 1) % steps, TRUNCATED))
                    running = 0
            start, restarts = frame - frames, not (running and slot)
            if restarts:
                start = frame - slot + slots if slot + frames >= slots else frame
            frame, first = start + frames + 1, start % slots
            for depth, store, obs, next_obs in zip(depths, stores, values, values[count:]):
                newest = first + depth
                if restarts:
                    writes.append((setitem, store, slice(first, newest), obs))
                latest = next_obs[:, -1] if depth > 1 else next_obs
                writes.append((setitem, store, slice(newest, newest + 1), latest))
            while oldest < added and starts[oldest % steps] < frame - slots:
                leaves[oldest % steps] = 0.0
                oldest += 1
            writes.append((setitem, starts, row, start))
            stores, values = stores[count:], values[2 * count :]
        place = slice(row, row + 1)
        for store, value in zip(stores, values):
            writes.append((setitem, store, place, value))
        terminated, truncated = step[1].item(), step[2].item()
        if 0 < terminated < 1 or 0 < truncated < 1:
            raise ValueError(NO_FRACTIONS)
        flag = (TERMINATED if terminated else 0) | (TRUNCATED if truncated else 0)
        added += 1
        writes += (
            (setitem, flags, row, flag),
            (_ONE_ENV.pack_into, cursors, 0, added, oldest, frame, not flag, added - oldest),
        )
        if self._tree:
            leaves[row] = tree[-1]
            writes += self._tree.assign_few(leaves)
        commit(writes)

    def _add_many(self, values: Arrays, step: Arrays) -> None:
        cursors, rewards, flags, starts, tree = self._ledger
        envs, steps, frames, slots, most_dropped, _ = self._sizes
        env, kept, stores = self._envs, slice(None), self._stores
        if len(step) > KEEP and not step[KEEP].all():
            env = kept = step[KEEP].nonzero()[0]
            values, step = ([x[kept] for x in each] for each in (values, step))
            if not len(env):
                return
        reward, terminated, truncated = (vector.reshape(-1) for vector in step[:KEEP])
        for flag in (terminated, truncated):
            numbers = flag.dtype.kind == "f" and np.count_nonzero(flag)
            if numbers and ((flag > 0) & (flag < 1)).any():
                raise ValueError(NO_FRACTIONS)
        added, oldest, frame, running, _ = cursors[:, kept]
        row = leaves = added % steps * envs + env
        oldest = np.maximum(oldest, added + (1 - steps))
        writes: Writes = []
        if frames:
            values, depths = self._unjoined(values) if self._joined else values, self._depths
            count, resets = len(depths), False
            before = env * slots + np.maximum(frame - frames, 0) % slots
            for field, depth in enumerate(depths):
                obs, dtype = values[field], self._dtypes[field]
                if depth > 1:
                    bad = differs(obs[:, 1:], values[count + field][:, :-1], dtype)
                    if bad.any():
                        raise NotAStackError(field, int(env[bad.argmax()]))
                last = stores[field].take(self._slots(field, before), 0)
                resets = resets | differs(obs, last, dtype)
            slot = frame % slots
            restarts = (running * slot == 0) | resets
            start = frame - frames
            if some := restarts.any():
                cut = ((added - 1) % steps * envs + env)[resets & (running != 0)]
                writes.append((setitem, flags, cut, TRUNCATED))
                fresh = np.where(slot + frames >= slots, frame - slot + slots, frame)
                start = np.where(restarts, fresh, start)
            frame, first = start + (frames + 1), env * slots + start % slots
            for field, depth in enumerate(depths):
                store, obs, next_obs = stores[field], values[field], values[count + field]
                if some:
                    place = self._slots(field, first[restarts])
                    writes.append((setitem, store, place, obs[restarts]))
                latest = next_obs[:, -1] if depth > 1 else next_obs
                writes.append((setitem, store, first + depth, latest))
            old = oldest + np.arange(most_dropped)[:, None]
            old_rows = old % steps * envs + env
            drops = (old < added) & (starts[old_rows] < frame - slots)
            oldest = oldest + drops.sum(0)
            leaves = np.concatenate([row, old_rows[drops]]) if self._tree else row
            writes.append((setitem, starts, row, start))
            stores, values = stores[count:], values[2 * count :]
        writes += [(setitem, store, row, value) for store, value in zip(stores, values)]
        flag = terminated.astype(bool) + truncated.astype(bool) * TRUNCATED
        moved = cursors.copy()
        moved[:TOTAL, kept] = added + 1, oldest, frame, flag == 0
        (moved[ADDED] - moved[OLDEST]).cumsum(out=moved[TOTAL])
        writes += (
            (setitem, rewards, row, reward.astype(np.float32)),
            (setitem, flags, row, flag),
            (setitem, cursors, ..., moved),
        )
        if self._tree:
            priorities = np.zeros(len(leaves))
            priorities[: len(row)] = tree[-1]
            writes += self._tree.assign(leaves, priorities)
        commit(writes)

    def update(self, keys: Tensor, priorities: Tensor, alpha: float) -> None:
        assert self._tree
        cursors, tree, (envs, steps, *_) = self._ledger.cursors, self._ledger.tree, self._sizes
        values, (number, held) = check_priorities(priorities), find(cursors, _numbers(keys))
        if not held.all():
            number, values = number[held], values[held]
        if len(number):
            leaf = np.maximum(values, LEAST_PRIORITY) ** alpha
            writes = self._tree.assign(number % (envs * steps), leaf)
            commit([*writes, (setitem, tree, -1, max(tree[-1], leaf.max()))])


def kept_views(
    call: Call,
    kind: type[HostBuffer],
    ledger: Sequence[Layout],
    stores: Sequence[Layout] = (),
    frames: int = 0,
    observations: int = 1,
    stacks: str = "",
) -> TorchStep:
    """A step that gives a `kind`, which a prepared call keeps while the tensors stay in place."""
    for layout in (*ledger, *stores):
        # Taking each size as an int ties the call to it, so equal addresses mean equal views.
        list(map(int, (*layout.shape, *layout.strides)))
    kept: HostBuffer | None = None

    def views(ledger: Tensors, stores: Tensors) -> HostBuffer:
        nonlocal kept
        buffer = kept
        if buffer is None or not buffer.views([*ledger, *stores]):
            buffer = kept = kind(ledger, stores, frames, observations, stacks)
        return buffer

    return call.torch(views, ledger, stores)
