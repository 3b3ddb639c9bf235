"""The fast paths for drawing keys on the CPU, in NumPy."""

from typing import Any

import numpy as np
from torch import Tensor

from tritonops._core.arrays import numpy_view
from tritonops._ops.replay.draw.on_cpu import HostSampler
from tritonops._ops.replay.keys.reference import TOP_WEIGHT
from tritonops._ops.replay.on_cpu import Array
from tritonops._ops.replay.state import ADDED, MOST_WALKED, OLDEST, find, no_run
from tritonops._ops.sampling.random import TICK, signed
from tritonops._ops.sampling.sum_tree import FRACTION_BITS

_FIRST_COLUMNS, _MOST_COLUMNS = 64, 4096  # of steps that are looked at together


class HostKeys(HostSampler):
    def _ends(self, rows: Array, count: int) -> Array:
        """Which of so many steps from each row on end an episode."""
        flags, envs = self._ledger.flags, self._sizes.envs
        fitting = len(flags) - (count - 1) * envs  # rows from which they do not wrap
        runs = np.ndarray((fitting, count), np.uint8, flags, strides=(1, envs))
        ends = runs[np.minimum(rows, fitting - 1)]
        if len(late := (rows >= fitting).nonzero()[0]):
            ends[late] = flags.take(rows[late, None] + np.arange(count) * envs, mode="wrap")
        return ends.astype(bool)

    def future_keys(self, out: Tensor, state: Tensor, keys: Tensor, horizon: int) -> None:
        cursors, _, flags, _, _ = self._ledger
        envs, (number, held) = self._sizes.envs, find(cursors, numpy_view(keys))
        step, env = np.divmod(number, envs)
        choices = np.minimum((cursors[ADDED].take(env) - step) * held + ~held, horizon)
        row, start = number % len(flags), 0
        unended: Any = slice(None)  # the keys whose episode may end later
        while start < horizon and len(rows := row[unended]):
            most = 8 * MOST_WALKED // len(rows) + 1  # these are bytes
            stop = min(start + min(max(start, _FIRST_COLUMNS), _MOST_COLUMNS, most), horizon)
            ends = self._ends((rows + start * envs) % len(flags) if start else rows, stop - start)
            first = ends.argmax(1)
            limit = np.where(ends[:, 0] | (first > 0), first + (start + 1), horizon)
            choices[unended], start = np.minimum(choices[unended], limit), stop
            unended = (choices > stop).nonzero()[0]
        seed, clock, _ = (generator := numpy_view(state)).tolist()
        later = number + self._ranks.take(seed, clock, len(number)) % choices * envs + 1
        np.multiply(later, held, numpy_view(out))
        generator[1] = signed(clock + TICK)

    def whole_starts(self, out: Tensor, state: Tensor, count: int, length: int) -> None:
        """Counts the windows of each episode. Only with priorities does it list every window."""
        (cursors, _, flags, _, tree), (envs, steps, _, _, _, levels) = self._ledger, self._sizes
        oldest, held = cursors[OLDEST], cursors[ADDED] - cursors[OLDEST]
        slot, env = np.divmod(np.flatnonzero(flags != 0), envs)
        age, bases = (slot - oldest[env]) % steps, self._envs * steps
        ends = np.concatenate([(env * steps + age + 1)[age < held[env]], bases + held])
        ends.sort()  # places in the table, each just after an episode
        env = np.maximum(ends - 1, 0) // steps
        firsts = np.maximum(np.concatenate([[0], ends[:-1]]), env * steps)
        counts = np.maximum(ends - firsts - (length - 1), 0) * (firsts - env * steps < held[env])
        running = counts.cumsum()
        if not running[-1]:
            raise ValueError(no_run(length, across=False, whole=True))
        # A window's key less one is that of its episode here, plus `envs` times its own number.
        numbers = (firsts - env * steps + oldest[env] - (running - counts)) * envs + env
        if len(tree):
            numbers = numbers.repeat(counts) + np.arange(0, running[-1] * envs, envs)
            scale = TOP_WEIGHT / tree[levels[-2] : levels[-1]].max()
            weights = (tree.take(numbers % len(flags)) * scale).astype(np.int64)
            running = np.maximum(weights, 1, out=weights).cumsum()
        seed, clock, _ = (generator := numpy_view(state)).tolist()
        bits = self._ranks.take(seed, clock, count) & (2**FRACTION_BITS - 1)
        rank = (bits * 2.0**-FRACTION_BITS * running[-1]).astype(np.int64)
        rank = np.minimum(rank, running[-1] - 1)
        chosen = numbers[running.searchsorted(rank, "right")]
        numpy_view(out)[:] = chosen + 1 + (0 if len(tree) else rank * envs)
        generator[1] = signed(clock + TICK)
