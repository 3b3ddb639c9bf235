"""The fast paths for adding many steps on the CPU, where values are read freely."""

from functools import partial
from operator import setitem

import numpy as np
import torch
from torch import Tensor

from tritonops._core.arrays import numpy_view
from tritonops._core.dtypes import indexable
from tritonops._ops.replay.extend.reference import (
    KeptSteps,
    LedgerWrites,
    check_stacks,
    enter,
    in_parts,
    unlike_stored,
)
from tritonops._ops.replay.on_cpu import Array, differs
from tritonops._ops.replay.reference import Shared, check_flags, flags_of, kept_of, shared_fields
from tritonops._ops.replay.state import (
    ADDED,
    KEEP,
    OLDEST,
    RUNNING,
    TOTAL,
    AddArguments,
    Ledger,
    NotAStackError,
    Sizes,
    sizes_of,
)
from tritonops._ops.sampling import sum_tree
from tritonops._ops.sampling.sum_tree import Writes
from tritonops._runtime.atomic import commit

_COMPARED_BYTES = 2**18  # at once, so that the flags of their elements stay in the cache


def extend(args: AddArguments) -> None:
    (ledger, _), step, frames = args.ledger_and_state(), args.step, args.frames
    check_flags(step)
    sizes, added = sizes_of(ledger, frames), numpy_view(ledger.cursors)[ADDED]
    if not frames and (added == added[0]).all():
        keep = step[KEEP].bool() if len(step) > KEEP else None
        if keep is None or keep.all():
            return commit(_in_step(ledger, sizes, args, None))
        if keep.any() and (keep == keep[:, :1]).all():
            times = torch.from_numpy(np.flatnonzero(numpy_view(keep)[:, 0]))
            return commit(_in_step(ledger, sizes, args, times))
    check_stacks(args, _check_stacks)
    return in_parts(_extend_part, args)


def _extend_part(args: AddArguments) -> None:
    _, stores, values, step, frames, _, _ = args
    (ledger, _), shared = args.ledger_and_state(), shared_fields(args)
    sizes, wanted = sizes_of(ledger, frames), kept_of(step)
    kept = KeptSteps.of(wanted, sizes.envs)
    changed = _changed(ledger, sizes, shared, kept) if frames else None
    entered = enter(ledger, sizes, step, kept, changed)
    writes = _frame_writes(shared, sizes, kept, entered) if frames else []
    exists = numpy_view(entered.exists).T  # by time, which is the order in memory
    rows, places = numpy_view(entered.rows).T[exists], numpy_view(entered.places).T[exists]
    for store, value in zip(stores[len(shared) :], values[2 * len(shared) :]):
        writes += _moved(store, rows, value.to(store.dtype), places)
    commit(writes + entered.writes)


def _in_step(
    ledger: Ledger[Tensor], sizes: Sizes, args: AddArguments, times: Tensor | None
) -> Writes:
    """When all environments are at one step and share nothing, a field is one or two copies.

    They keep the same `times`, by default all.
    """
    _, stores, values, step, *_ = args
    envs, steps, length = sizes.envs, sizes.steps, len(step[0] if times is None else times)
    moved = numpy_view(ledger.cursors).copy()
    moved[ADDED] += length
    moved[OLDEST] = np.maximum(moved[OLDEST], moved[ADDED] - steps)
    moved[TOTAL] = (moved[ADDED] - moved[OLDEST]).cumsum()
    flags = flags_of(step).view(-1, envs)
    moved[RUNNING] = numpy_view(flags)[-1 if times is None else int(times[-1])] == 0
    pairs = [*zip(stores, values), (ledger.flags, flags), (ledger.rewards, step[0])]
    if times is not None:  # so that `index_select` needs no memory of its own
        pairs = [(indexable(x), indexable(value.to(x.dtype).contiguous())) for x, value in pairs]
    writes: Writes = [(setitem, numpy_view(ledger.cursors), ..., moved)]
    time = max(length - steps, 0)
    while time < length:
        slot = (int(moved[ADDED, 0]) - length + time) % steps
        count = min(length - time, steps - slot)
        first, end = slot * envs, (slot + count) * envs
        for store, value in pairs:
            out, some = store[first:end].view(count, *value.shape[1:]), slice(time, time + count)
            if times is None:
                writes.append((out.copy_, value[some]))
            else:
                writes.append((partial(torch.index_select, out=out), value, 0, times[some]))
        if len(ledger.tree):
            writes.append((ledger.tree[first:end].fill_, ledger.tree[-1].item()))
            writes += sum_tree.refresh_range(ledger.tree, sizes.levels, first, end)
        time += count
    return writes


def _rows_differ(a: Array, b: Array, dtype: torch.dtype) -> Array:
    found = np.zeros(len(a), bool)
    chunk = _COMPARED_BYTES // max(a[:1].nbytes, 1) + 1
    for first in range(0, len(a), chunk):
        some = slice(first, first + chunk)
        found[some] = differs(a[some], b[some], dtype)
    return found


def _check_stacks(args: AddArguments) -> None:
    wanted = kept_of(args.step)
    for number, field in enumerate(shared_fields(args)):
        if field.frames > 1:
            obs, next_obs = numpy_view(field.obs), numpy_view(field.next_obs)
            bad = _rows_differ(obs[:, 1:], next_obs[:, :-1], field.store.dtype) & numpy_view(wanted)
            if bad.any():
                raise NotAStackError(number, int(bad.argmax()))


def _changed(ledger: Ledger[Tensor], sizes: Sizes, fields: list[Shared], kept: KeptSteps) -> Tensor:
    """Neighbours in time are compared where they lie, and only the other steps are gathered."""
    envs, places = sizes.envs, numpy_view(kept.places)
    later, earlier = places[:, 1:], places[:, :-1]
    gaps = later - earlier > envs
    changed, first = np.zeros(places.size, bool), torch.zeros(envs, dtype=torch.bool, device="cpu")
    across = np.zeros(gaps.sum(), bool)
    for field in fields:
        obs, next_obs, dtype = numpy_view(field.obs), numpy_view(field.next_obs), field.store.dtype
        changed[envs:] |= _rows_differ(obs[envs:], next_obs[:-envs], dtype)
        across |= _rows_differ(obs[later[gaps]], next_obs[earlier[gaps]], dtype)
        first |= unlike_stored(ledger, sizes, field, kept)
    changed = changed[places]
    changed[:, 0], changed[:, 1:][gaps] = numpy_view(first), across
    return torch.from_numpy(changed)


def _frame_writes(
    fields: list[Shared], sizes: Sizes, kept: KeptSteps, entered: LedgerWrites
) -> Writes:
    assert entered.starts is not None and entered.held is not None
    held, starts = numpy_view(entered.held), numpy_view(entered.starts)
    restarts = np.ones_like(held)
    restarts[:, 1:] = (starts[:, 1:] - starts[:, :-1] != 1) | ~held[:, :-1]
    slots = (np.arange(sizes.envs)[:, None] * sizes.slots + starts % sizes.slots)[held]
    places, restarts = numpy_view(kept.places)[held], restarts[held]
    writes: Writes = []
    for field in fields:
        whole = slots[restarts, None] + np.arange(field.frames)
        writes += _moved(field.store, whole, field.obs, places[restarts])
        writes += _moved(field.store, slots + field.frames, field.next_obs[:, -1], places)
    return writes


def _moved(store: Tensor, rows: Array, value: Tensor, places: Array) -> Writes:
    """The write of `store[rows] = value[places]`, which holds a copy of those values."""
    if not (store.numel() and len(places)):
        return []
    source, target = numpy_view(value), numpy_view(store)
    taken = source.take(places, 0) if source.flags.c_contiguous else source[places]
    row = np.dtype((np.void, target[0].nbytes))  # as one element, a short row moves much faster
    target, taken = (array.reshape(-1).view(row) for array in (target, taken))
    return [(setitem, target, rows.reshape(-1), taken)]
