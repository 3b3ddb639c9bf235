"""A replay buffer's ring without kernels: the same steps and draws as `kernels/ring_*.py`.

This is a few dozen operations on short vectors. On the CPU they run on NumPy views of the tensors,
at a third of torch's cost for each; `xp` is whichever library is in use. Elsewhere nothing reads a
value on the host.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tritonops import _ring
from tritonops._random import next_key, random_bits
from tritonops._ring import ADDED, FAN, OLDEST, TERMINATED, TOTAL, TRUNCATED, Draws, Ring


def _arrays(tensors: Sequence[Tensor]) -> tuple[Any, list[Any]]:
    return (np, [t.numpy() for t in tensors]) if tensors[0].is_cpu else (torch, list(tensors))


def _arange(xp: Any, length: int, like: Any) -> Any:
    return np.arange(length) if xp is np else torch.arange(length, device=like.device)


def _cast(array: Any, dtype: str) -> Any:
    return array.astype(dtype) if isinstance(array, np.ndarray) else array.to(getattr(torch, dtype))


def _tensor(array: Any) -> Tensor:
    return torch.from_numpy(array) if isinstance(array, np.ndarray) else array


def _refresh(tree: Any, rows: int, leaves: Any) -> None:
    levels = _ring.level_starts(rows)
    for below, level in zip(levels, levels[1:-1]):  # noqa: RUF007
        leaves = leaves // FAN
        tree[level + leaves] = tree[below:level].reshape(-1, FAN)[leaves].sum(1)


def append(tensors: Ring[Tensor], frames: int, step: Sequence[Tensor]) -> list[Tensor]:
    """Move the cursors on. Returns the targets of `obs`, of the newest frame and of the rest."""
    reward, terminated, truncated, *keep = step
    kept = keep[0].bool() if keep else torch.ones_like(reward, dtype=torch.bool)
    xp, arrays = _arrays([*tensors, reward.float(), terminated.bool(), truncated.bool(), kept])
    cursors, rewards, flags, starts, tree, reward, terminated, truncated, kept = arrays
    added, oldest, frame, running, total = cursors
    envs, steps = len(added), len(rewards) // len(added)
    env = _arange(xp, envs, added)
    row = added % steps * envs + env
    targets, touched = [row, row, row], [row]

    def write(array: Any, place: Any, value: Any) -> None:
        array[place] = xp.where(kept, value, array[place])

    oldest[:] = xp.maximum(oldest, added + kept - steps)
    if frames:
        length = _ring.frame_ring(steps, frames)
        place = frame % length
        restarts = (running == 0) | (place == 0)
        start = xp.where(restarts & (place + frames >= length), frame - place + length, frame)
        start = xp.where(restarts, start, frame - frames)
        write(frame, ..., start + frames + 1)
        first = env * length + start % length
        targets[:2] = xp.where(restarts, first, -1), first + frames
        old = oldest + _arange(xp, min(_ring.most_dropped(frames), steps), added)[:, None]
        old_rows = old % steps * envs + env
        drops = kept & (old < added) & (starts[old_rows] < frame - length)
        oldest += drops.sum(0)
        write(starts, row, start)
        if len(tree):
            tree[old_rows] = xp.where(drops, 0, tree[old_rows])
            touched.append(old_rows.reshape(-1))

    flag = _cast(terminated * TERMINATED + truncated * TRUNCATED, "uint8")
    write(rewards, row, reward)
    write(flags, row, flag)
    write(running, ..., _cast(flag == 0, "int64"))
    added += kept
    total[:] = (added - oldest).cumsum(0)
    if len(tree):
        write(tree, row, tree[-1])
        _refresh(tree, len(rewards), xp.concatenate(touched))
    return [_tensor(xp.where(kept, target, -1)) for target in targets]


def update(
    tensors: Ring[Tensor], state: Tensor, keys: Tensor, priorities: Tensor, alpha: float
) -> None:
    xp, arrays = _arrays([*tensors, state, keys, priorities.double()])
    cursors, rewards, _, _, tree, faults, number, priority = arrays
    envs, rows = cursors.shape[1], len(rewards)
    good = (priority >= 0) & (priority <= _ring.GREATEST_PRIORITY)
    faults[_ring.FAULTS :] |= ~good.all() * _ring.BAD_PRIORITY
    step, env, row = (number - 1) // envs, (number - 1) % envs, (number - 1) % rows
    good &= (step >= cursors[OLDEST][env]) & (step < cursors[ADDED][env])
    leaf = xp.where(good, priority.clip(min=_ring.LEAST_PRIORITY) ** alpha, 0)
    tree[-1:] = xp.maximum(tree[-1:], leaf.max())
    # All updates of a row write the value of its last good one, so their order cannot matter.
    order = xp.argsort(row * 2 + good, stable=True)
    last = order[xp.searchsorted(row[order], row, side="right") - 1]
    tree[row] = xp.where(good[last], leaf[last], tree[row])
    _refresh(tree, rows, row)


def _descend(xp: Any, tree: Any, rows: int, key: Any, draw: Any) -> Any:
    levels = _ring.level_starts(rows)
    counter = draw * len(levels) + _arange(xp, len(levels) - 1, draw)[:, None]
    fractions = _cast(random_bits(key, counter) & (2**52 - 1), "float64") * 2.0**-52
    node = draw * 0
    for level in reversed(range(len(levels) - 1)):
        weight = tree[levels[level] : levels[level + 1]].reshape(-1, FAN)[node]
        running = weight.cumsum(1)
        above = (running > (fractions[level] * running[:, -1])[:, None]) & (weight > 0)
        node = node * FAN + _cast(above, "uint8").argmax(1)
    return node


def draw(
    tensors: Ring[Tensor],
    state: Tensor,
    frames: int,
    count: int,
    reach: int,
    windows: bool,
    gamma: float,
    beta: Any,
) -> Draws[Tensor]:
    xp, (cursors, rewards, flags, starts, tree) = _arrays(tensors)
    envs, steps = cursors.shape[1], len(rewards) // cursors.shape[1]
    key, totals, each = next_key(state), cursors[TOTAL], _arange(xp, count, cursors)
    held, valid = totals[-1], None  # None where all are known to be valid
    if xp is torch:
        state[_ring.FAULTS :] |= (held == 0) * _ring.EMPTY_SAMPLE
        held, valid = held.clip(min=1), (held > 0).repeat(count)
    if len(tree):
        row = _descend(xp, tree, len(rewards), key, each)
        env, chance = row % envs, tree[row]
        added = cursors[ADDED][env]
        first = added - 1 - (added - 1 - row // envs) % steps
        weight = _cast((chance.min() / chance) ** beta, "float32")
    else:
        rank = (random_bits(key, each) & (2**63 - 1)) % held
        env = xp.searchsorted(totals[:-1], rank, side="right") if envs > 1 else 0
        added = cursors[ADDED][env]
        first = added - totals[env] + rank
        weight = xp.ones_like(each, dtype=xp.float32)

    number = first * envs + env  # the key, less one
    if windows or reach > 1:
        column = _arange(xp, reach, cursors)
        numbers = number[:, None] + column * envs
        ahead = numbers % len(rewards)
        ends = flags[ahead] != 0
        within = (column < (added - first)[:, None]) & (ends.cumsum(1) == ends)
    if windows:
        valid = within if valid is None else within & valid[:, None]
        number, weight, env = numbers, weight[:, None], numbers % envs
    row = last = number % len(rewards)
    if windows or reach == 1:
        reward = rewards[row]
        discount = xp.full_like(reward, gamma)
    else:
        powers = gamma ** _cast(_arange(xp, reach + 1, cursors), "float64")
        taken = within.sum(1)
        reward = _cast((xp.where(within, rewards[ahead], 0) * powers[:-1]).sum(1), "float32")
        discount, last = _cast(powers[taken], "float32"), ahead[each, taken - 1]

    flag, rows = flags[last], [row, last, row]
    if frames:
        length = _ring.frame_ring(steps, frames)
        rows[:2] = env * length + starts[row] % length, env * length + starts[last] % length + 1
    terminated, truncated = (flag & TERMINATED) != 0, flag >= TRUNCATED
    values = [number + 1, reward, discount * ~terminated, weight, terminated, truncated]
    if valid is None:
        valid = number >= 0
    else:
        rows = [xp.where(valid, line, -1).reshape(-1) for line in rows]
        values = [xp.where(valid, value, xp.zeros_like(value)) for value in values]
    return Draws(*map(_tensor, (xp.concatenate(rows).reshape(3, -1), *values, valid)))
