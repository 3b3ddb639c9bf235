"""The fast path for drawing and reading steps on the CPU, as `replay/on_cpu.py` is for writing."""

from collections.abc import Sequence
from functools import cached_property
from itertools import repeat

import numpy as np
from torch import Tensor

from tritonops._core.arrays import dense_view, numpy_view
from tritonops._ops.replay.draw.runs_on_cpu import descend_to_old
from tritonops._ops.replay.fields import NEXT_OBS, OBS, Source
from tritonops._ops.replay.on_cpu import Array, Arrays, HostBuffer, Tensors
from tritonops._ops.replay.state import (
    ADDED,
    EMPTY,
    MOST_WALKED,
    OLDEST,
    TERMINATED,
    TOTAL,
    TRUNCATED,
    Request,
    find,
    no_run,
)
from tritonops._ops.sampling.random import TICK, random_bits, signed, stream_key

_IS_TERMINATED, _IS_TRUNCATED = (np.arange(4) & bit != 0 for bit in (TERMINATED, TRUNCATED))
_DRAWN_DTYPES = list(map(np.dtype, ["i8", "f4", "f4", "f4", "?", "?", "?"]))  # from `key` on
_CALLS_AHEAD, _MOST_DRAWS_AHEAD = 16, 1024


class _Ranks:
    """Random numbers of 63 bits for uniform draws.

    Short vectors cost by the operation and not by the element, so calls that repeat one batch size
    have theirs made together.
    """

    def __init__(self) -> None:
        self._count = 0
        self._ahead: dict[tuple[int, int, int], Array] = {}

    def take(self, seed: int, clock: int, count: int) -> Array:
        bits = self._ahead.pop((seed, clock, count), None)
        if bits is not None:
            return bits
        calls = _CALLS_AHEAD if count == self._count and count <= _MOST_DRAWS_AHEAD else 1
        clocks = range(clock, clock + calls * TICK, TICK)
        keys = np.array([[stream_key(seed, each)] for each in clocks])
        bits = random_bits(keys, np.arange(count)[None].repeat(calls, 0)) & (2**63 - 1)
        self._count = count
        self._ahead = {(seed, each, count): line for each, line in zip(clocks[1:], bits[1:])}
        return bits[0]


class HostSampler(HostBuffer):
    @cached_property
    def _ranks(self) -> _Ranks:
        return _Ranks()

    def _weights(self, row: Array, request: Request) -> Array:
        chance = self._ledger.tree.take(row)
        beta = request.beta if request.beta_tensor is None else request.beta_tensor.item()
        return (chance.min() / chance) ** beta

    def _first_steps(self, seed: int, clock: int, request: Request) -> tuple[Array, Array, Array]:
        """The keys less one, the rows and the weights of the steps at which draws start."""
        cursors, envs, steps = self._ledger.cursors, self._sizes.envs, self._sizes.steps
        held = self._cells.cursors[TOTAL, envs - 1]
        if request.across:
            late = request.reach - 1  # so many steps of each environment start no window
            totals = np.maximum(cursors[ADDED] - cursors[OLDEST] - late, 0).cumsum()
            held = totals[-1]
        if not held:
            raise ValueError(no_run(request.reach) if request.across else EMPTY)
        if self._tree:
            key = stream_key(seed, clock)
            if request.across:
                row = descend_to_old(self._ledger, self._sizes, key, request.count, late)
            else:
                row = self._tree.descend(key, request.count)
            newest = (cursors[ADDED] - 1) * envs + self._envs
            newest = newest.take(row % envs) if envs > 1 else newest
            number = newest - (newest - row) % (envs * steps)
            return number, row, self._weights(row, request)
        rank = self._ranks.take(seed, clock, request.count) % held
        if envs == 1:
            number = rank + self._cells.cursors[OLDEST, 0]
        elif request.across:
            env = totals.searchsorted(rank, "right")
            number = (rank + (cursors[ADDED] - late - totals).take(env)) * envs + env
        else:
            if held == envs * steps:
                env, rank = np.divmod(rank, steps)
                rank += cursors[OLDEST].take(env)
            else:
                env = cursors[TOTAL].searchsorted(rank, "right")
                rank += (cursors[ADDED] - cursors[TOTAL]).take(env)
            number = rank * envs + env
        return number, number % (envs * steps), 1

    def _walk(self, number: Array, reach: int, across: bool) -> tuple[Array, Array, Array]:
        """A line for each step from these on: keys less one, rows, and which are in the episode."""
        (cursors, _, flags, _, _), envs = self._ledger, self._sizes.envs
        numbers = number + np.arange(0, reach * envs, envs)[:, None]
        ahead = numbers % len(flags)
        if across:
            return numbers, ahead, None
        within = numbers < (cursors[ADDED] * envs).take(number % envs)
        within[1:] &= np.logical_and.accumulate(flags.take(ahead[:-1]) == 0)
        return numbers, ahead, within

    def draw(self, drawn: Tensors, state: Tensor, request: Request) -> tuple[Arrays, Array]:
        """Fill new tensors for `Draws` from `key` on, with or without `valid`.

        Returns the rows of each role, and where no step is, or None.
        """
        cursors, rewards, flags, starts, _ = self._ledger
        envs, _, frames, slots, _, _ = self._sizes
        _, count, reach, windows, gamma, _, _, across, keys, _ = request
        shape = (count, reach) if windows else count
        outs = list(map(dense_view, drawn, repeat(shape), _DRAWN_DTYPES))
        key, reward, discounts, weights, terminated, truncated = outs[:6]
        generator = numpy_view(state)
        seed, clock, _ = generator.tolist()
        missing = None
        if keys is None:
            number, row, weight = self._first_steps(seed, clock, request)
        else:
            number, held = find(cursors, numpy_view(keys))
            row, missing = number % len(rewards), None if held.all() else ~held
            weight = self._weights(row, request) if windows and self._tree else 1
        last = row
        discount: Array = gamma
        if windows:
            numbers, ahead, within = self._walk(number, reach, across)
            if missing is not None:
                within[:, missing] = False
            number, row, missing = numbers.T, ahead.T, None if across else ~within.T
            last = row
            weight = np.reshape(weight, (-1, 1))
        if reach > 1 and not windows:
            powers, taken = gamma ** np.arange(reach + 1.0), np.empty(count, np.int64)
            for start in range(0, count, most := max(MOST_WALKED // reach, 1)):
                part = slice(start, start + most)
                _, ahead, within = self._walk(number[part], reach, False)
                reward[part] = (np.where(within, rewards.take(ahead), 0) * powers[:-1, None]).sum(0)
                taken[part] = within.sum(0)
            discount, last = powers.take(taken), (row + (taken - 1) * envs) % len(rewards)
        else:
            rewards.take(row, 0, reward, "clip")
        flag = flags.take(last).astype(np.int64)
        np.add(number, 1, key)
        _IS_TERMINATED.take(flag, 0, terminated, "clip")
        _IS_TRUNCATED.take(flag, 0, truncated, "clip")
        discounts[:] = discount
        discounts[terminated] = 0
        weights[:] = weight
        rows = [row, last, row]
        if frames:
            base = row % envs * slots
            rows[OBS] = first = base + starts.take(row) % slots
            rows[NEXT_OBS] = (first if last is row else base + starts.take(last) % slots) + 1
        for valid in outs[6:]:
            valid.fill(True)
        if missing is not None:
            for out in outs:
                out[missing] = 0
            missing = missing.reshape(-1)
        if windows:
            rows = [line.reshape(-1) for line in rows]
        if keys is None:
            generator[1] = signed(clock + TICK)
        return rows, missing

    def read(self, outs: Tensors, sources: Sequence[Source], rows: Arrays) -> None:
        """Fill `outs` with rows as they are stored."""
        for out, source in zip(outs, sources):
            store, index = self._stores[source.store], rows[source.role]
            if source.frames > 1:  # frame by frame: `take` would copy an overlapping view
                index = self._slots(source.store, index)
            store.take(
                index, 0, dense_view(out, index.shape + store.shape[1:], store.dtype), "clip"
            )
