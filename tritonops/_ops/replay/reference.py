"""A replay buffer in plain torch, with the steps and draws of the kernels.

Only the functions named `check_` read a value on the host. The others compute first, and then make
all their writes in one `commit`.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritonops._core.dtypes import BITS, indexable
from tritonops._ops.replay.fields import NEXT_OBS, OBS, decode_stacks
from tritonops._ops.replay.state import (
    ADDED,
    BAD_PRIORITY,
    EMPTY,
    EMPTY_SAMPLE,
    FAULTS,
    FRACTION,
    GREATEST_PRIORITY,
    KEEP,
    LEAST_PRIORITY,
    MOST_WALKED,
    NO_FRACTIONS,
    NO_RUN,
    OLDEST,
    RUNNING,
    TERMINATED,
    TOTAL,
    TRUNCATED,
    AddArguments,
    DrawArguments,
    Draws,
    Ledger,
    NotAStackError,
    Request,
    find,
    no_run,
    sizes_of,
    stack_fault,
    upper_levels,
)
from tritonops._ops.sampling import sum_tree
from tritonops._ops.sampling.random import TICK, random_bits, stream_key
from tritonops._ops.sampling.sum_tree import FAN, Writes
from tritonops._runtime.atomic import commit
from tritonops._runtime.internals.dispatch import assert_on_device

Tensors = Sequence[Tensor]

_LONGER_THAN_CAPTURED = "tritonops: on the torch backend, capture again after raising n_step"


def differs(a: Tensor, b: Tensor) -> Tensor:
    """For each row, whether it differs in any bit. All NaNs of 16 bits or more count as one."""
    if a.is_complex():
        a, b = torch.view_as_real(a), torch.view_as_real(b)
    unequal = a.view(BITS[a.itemsize]) != b.view(BITS[a.itemsize])
    if a.is_floating_point() and a.itemsize > 1:
        unequal &= ~(a.isnan() & b.isnan())
    return unequal[..., None].flatten(1).any(1)


def kept_of(step: Tensors) -> Tensor:
    return (step[KEEP] if len(step) > KEEP else torch.ones_like(step[0])).reshape(-1).bool()


class Shared(NamedTuple):
    """A field of shared observations in its store's dtype, with the frames along dim 1."""

    store: Tensor
    obs: Tensor
    next_obs: Tensor

    @property
    def frames(self) -> int:
        return self.obs.shape[1]

    def not_stacks(self) -> Tensor:
        """The rows in which `next_obs` is not `obs` slid by a frame."""
        return differs(self.obs[:, 1:], self.next_obs[:, :-1])

    def slots(self, first: Tensor) -> Tensor:
        """Those of observations that start in these."""
        return first[:, None] + torch.arange(self.frames, device=first.device)


def shared_fields(args: AddArguments) -> list[Shared]:
    _, stores, values, _, frames, observations, stacks = args
    fields = []
    for i, (stack, store) in enumerate(zip(decode_stacks(stacks, frames, observations), stores)):
        shape = (values[i].shape[0], stack.frames, *store.shape[1:])
        pair = (values[i], values[i + observations])
        fields.append(Shared(store, *(x.to(store.dtype).reshape(shape) for x in pair)))
    return fields


def check_stacks(args: AddArguments) -> None:
    for number, field in enumerate(shared_fields(args) * (args.frames > 1)):
        if envs := (field.not_stacks() & kept_of(args.step)).nonzero().tolist():
            raise NotAStackError(number, envs[0][0])


def _fractions(step: Tensors) -> list[Tensor]:
    """For each floating flag, whether a step that is kept has a probability in it."""
    floats = filter(torch.is_floating_point, step[1:KEEP])
    return [(((flag > 0) & (flag < 1)).reshape(-1) & kept_of(step)).any() for flag in floats]


def check_flags(step: Tensors) -> None:
    if any(_fractions(step)):
        raise ValueError(NO_FRACTIONS)


def without_faults(args: AddArguments, fields: Sequence[Shared]) -> tuple[Tensor, Writes]:
    """The rows that are kept and whose stacks slide, and the writes that record bad values."""
    (_, state), kept = args.ledger_and_state(), kept_of(args.step)
    if state is None:
        return kept, []
    faults, good = [found * FRACTION for found in _fractions(args.step)], kept
    for number, field in enumerate(fields if args.frames > 1 else ()):
        bad = field.not_stacks()
        faults.append((bad & kept).any() * stack_fault(number))
        good = good & ~bad
    return good, [(state[FAULTS].bitwise_or_, fault) for fault in faults]


def flags_of(step: Tensors) -> Tensor:
    terminated, truncated = (numbers.reshape(-1).bool().byte() for numbers in step[1:KEEP])
    return terminated * TERMINATED + truncated * TRUNCATED


def put(target: Tensor, index: Tensor, new: Tensor, chosen: Tensor) -> Writes:
    """`target[index[chosen]] = new[chosen]`. All of `index` must be distinct and in range."""
    target = indexable(target)
    rows = target.new_empty(*index.shape, *target.shape[1:])
    chosen = chosen.reshape(*chosen.shape, *[1] * (rows.dim() - chosen.dim()))
    listed, index = rows.flatten(0, index.dim() - 1), index.reshape(-1)
    return [
        (partial(torch.index_select, out=listed), target, 0, index),
        (partial(torch.where, out=rows), chosen, indexable(new).expand_as(rows), rows),
        (target.index_put_, (index,), listed),
    ]


def take(store: Tensor, index: Any) -> Tensor:
    rows = indexable(store)[index]
    return rows if rows.dtype == store.dtype else rows.view(store.dtype)


def add(args: AddArguments) -> None:
    _, stores, values, step, frames, _, _ = args
    (ledger, _), shared = args.ledger_and_state(), shared_fields(args)
    cursors, rewards, flags, starts, tree = ledger
    envs, steps, _, slots, most_dropped, levels = sizes_of(ledger, frames)
    kept, writes = without_faults(args, shared)

    added, oldest, frame, running, _ = cursors
    env = torch.arange(envs, device=cursors.device)
    row = added % steps * envs + env
    oldest = oldest.maximum(added + kept - steps)
    touched = row
    if frames:
        before = env * slots + (frame - frames).clamp(min=0) % slots
        resets = torch.zeros_like(kept)
        for field in shared:
            resets |= differs(field.obs, take(field.store, field.slots(before)))
        resets &= kept & (running != 0)
        writes += put(
            flags, (added - 1) % steps * envs + env, flags.new_full((), TRUNCATED), resets
        )

        slot = frame % slots
        restarts = (running == 0) | (slot == 0) | resets
        start = torch.where(slot + frames >= slots, frame - slot + slots, frame)
        start = torch.where(restarts, start, frame - frames)
        frame = torch.where(kept, start + frames + 1, frame)
        first = env * slots + start % slots
        for field in shared:
            writes += put(field.store, field.slots(first), field.obs, kept & restarts)
            writes += put(field.store, first + field.frames, field.next_obs[:, -1], kept)
        writes += put(starts, row, start, kept)

        old = oldest + torch.arange(most_dropped, device=env.device)[:, None]
        old_rows = old % steps * envs + env
        drops = kept & (old < added) & (starts[old_rows] < frame - slots)
        oldest = oldest + drops.sum(0)
        if len(tree):
            writes += put(tree, old_rows, tree.new_zeros(()), drops)
            touched = torch.cat([row, old_rows.view(-1)])

    for store, value in zip(stores[len(shared) :], values[2 * len(shared) :]):
        writes += put(store, row, value.to(store.dtype), kept)
    reward, flag = step[0].reshape(-1), flags_of(step)
    writes += put(rewards, row, reward.float(), kept) + put(flags, row, flag, kept)
    if len(tree):
        writes += put(tree, row, tree[-1], kept) + sum_tree.refresh(tree, levels, touched)
    added, running = added + kept, torch.where(kept, flag == 0, running)
    moved = torch.stack([added, oldest, frame, running, (added - oldest).cumsum(0)])
    commit([*writes, (cursors.copy_, moved)])


def end_episodes(tensors: Tensors, mask: Tensor | None) -> None:
    ledger = Ledger(*tensors)
    cursors, (envs, steps, *_) = ledger.cursors, sizes_of(ledger)
    ends = cursors[ADDED] > cursors[OLDEST]
    ends = ends if mask is None else ends & mask.reshape(-1).bool()
    row = (cursors[ADDED] - 1) % steps * envs + torch.arange(envs, device=cursors.device)
    writes = put(ledger.flags, row, ledger.flags[row] | TRUNCATED, ends)
    commit([*writes, (cursors[RUNNING].masked_fill_, ends, 0)])


def update(tensors: Tensors, state: Tensor, keys: Tensor, priorities: Tensor, alpha: float) -> None:
    if not keys.numel():
        return
    ledger = Ledger(*tensors)
    cursors, tree, sizes = ledger.cursors, ledger.tree, sizes_of(ledger)
    (number, held), priority = find(cursors, keys.reshape(-1)), priorities.reshape(-1).double()
    good = (priority >= 0) & (priority <= GREATEST_PRIORITY)
    faults = state[FAULTS] | ~good.all() * BAD_PRIORITY
    good &= held
    leaf = torch.where(good, priority.clamp(min=LEAST_PRIORITY) ** alpha, 0)
    writes = sum_tree.assign(tree, sizes.levels, number % len(ledger.rewards), leaf, good)
    highest = tree[-1].maximum(leaf.max())
    commit([*writes, (tree[-1].copy_, highest), (state[FAULTS].copy_, faults)])


def check_enough(tensors: Tensors, request: Request) -> None:
    cursors = Ledger(*tensors).cursors
    if request.keys is not None:
        return
    if request.across and (cursors[ADDED] - cursors[OLDEST]).max() < request.reach:
        raise ValueError(no_run(request.reach))
    if not cursors[TOTAL, -1]:
        raise ValueError(EMPTY)


def _descend_to_old(ledger: Ledger[Tensor], key: Tensor, draws: Tensor, newest: int) -> Tensor:
    """Rows by priority, but none of so many `newest` steps of each environment."""
    envs, steps, _, _, _, levels = sizes_of(ledger)
    tree, device = ledger.tree.clone(), draws.device
    late = ledger.cursors[ADDED] - 1 - torch.arange(newest, device=device)[:, None]
    rows = (late % steps * envs + torch.arange(envs, device=device)).view(-1)
    commit([(tree.index_fill_, 0, rows, 0), *sum_tree.refresh(tree, levels, rows)])
    upper = upper_levels(levels)
    family = sum_tree.descend(tree[levels[1] :], upper, key, draws)
    leaves = tree[: levels[1]].view(-1, FAN)[family]
    return family * FAN + sum_tree.child(leaves, key, (draws + 1) * len(upper) - 1)


def _walk(
    ledger: Ledger[Tensor],
    first: Tensor,
    env: Tensor,
    added: Tensor,
    alive: Tensor,
    reach: int,
    across: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """For `reach` steps from each `first` on: their keys less one, their rows, and which count."""
    column = torch.arange(reach, device=first.device)
    numbers = (first[:, None] + column) * ledger.cursors.shape[1] + env[:, None]
    ahead = numbers % len(ledger.flags)
    ends = (ledger.flags[ahead] != 0) & (not across)
    return numbers, ahead, alive & (column < (added - first)[:, None]) & (ends.cumsum(1) == ends)


def draw(args: DrawArguments) -> Draws[Tensor]:
    ring, state, request = args
    cursors, rewards, flags, starts, tree = ledger = Ledger(*ring)
    frames, count, reach, windows, gamma, beta_tensor, beta, across, keys, settings = request
    envs, steps, _, slots, _, levels = sizes_of(ledger, frames)
    newest = reach - 1 if across else 0  # so many steps of each environment start no draw
    totals = (cursors[ADDED] - cursors[OLDEST] - newest).clamp(min=0).cumsum(0)
    key = stream_key(state[0], state[1])
    held, each = totals[-1], torch.arange(count, device=state.device)
    power = beta if beta_tensor is None else beta_tensor.reshape(())
    alive, weight = held > 0, rewards.new_ones(count)
    if keys is not None:
        number, alive = find(cursors, keys)
        first, env, alive = number // envs, number % envs, alive[:, None]
        added = cursors[ADDED][env]
        if len(tree) and windows:
            chance = tree[number % len(rewards)]
            weight = ((chance.min() / chance) ** power).float()
    elif len(tree):
        if across:
            row = _descend_to_old(ledger, key, each, newest)
        else:
            row = sum_tree.descend(tree, levels, key, each)
        env, chance = row % envs, tree[row]
        added = cursors[ADDED][env]
        first = added - 1 - (added - 1 - row // envs) % steps
        weight = ((chance.min() / chance) ** power).float()
    else:
        rank = (random_bits(key, each) & (2**63 - 1)) % held.clamp(min=1)
        env = torch.searchsorted(totals[:-1], rank, side="right")
        added = cursors[ADDED][env]
        first = added - newest - totals[env] + rank

    walk = partial(_walk, ledger, reach=reach, across=across)
    discounting = gamma if settings is None else settings[0]
    if windows:
        number, row, valid = walk(first, env, added, alive)
        last, reward, weight = row, rewards[row], weight[:, None]
        discount = rewards.new_full((), gamma) if settings is None else settings[0].float()
    else:
        column, sums, counts = torch.arange(reach, device=state.device), [], []
        wanted = column >= 0
        if settings is not None and len(settings) > 1:
            assert_on_device(settings[1] <= reach, _LONGER_THAN_CAPTURED)
            wanted = column < settings[1]
        starting = first, env, added, alive.expand(count, 1)
        for part in zip(*(x.split(max(MOST_WALKED // reach, 1)) for x in starting)):
            _, ahead, within = walk(*part)
            within &= wanted
            sums.append((rewards[ahead].where(within, 0) * discounting ** column.double()).sum(1))
            counts.append(within.sum(1))
        taken, number = torch.cat(counts), first * envs + env
        valid, reward = taken > 0, torch.cat(sums).float()
        row, last = number % len(rewards), (number + (taken - 1) * envs) % len(rewards)
        discount = (discounting ** taken.double()).float()

    rows = [row, last, row]
    if frames:
        base = number % envs * slots
        rows[OBS], rows[NEXT_OBS] = base + starts[row] % slots, base + starts[last] % slots + 1
    terminated, truncated = flags[last] & TERMINATED != 0, flags[last] & TRUNCATED != 0
    values = (number + 1, reward, ~terminated * discount, weight, terminated, truncated)
    outs = [value.where(valid, value.new_zeros(())) for value in values] + [valid.clone()]
    drawn = Draws(torch.stack(rows).where(valid, -1).flatten(1), *outs)
    if keys is None:
        advance(state, (held == 0) * (NO_RUN if across else EMPTY_SAMPLE))
    return drawn


def advance(state: Tensor, faults: Tensor | int = 0) -> None:
    """End a call that has drawn."""
    state.copy_(torch.stack([state[0], state[1] + TICK, state[FAULTS] | faults]))
