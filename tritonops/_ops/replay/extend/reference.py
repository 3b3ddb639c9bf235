"""Adding many steps in plain torch, with no value read on the host. See `kernel.py`.

The values come with the dims (time, envs), and a step's *place* counts along both. All else here
has a line for each environment, which lists its steps in order.
"""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from tritonops._ops.replay import reference
from tritonops._ops.replay.reference import Shared, Tensors, differs, put, shared_fields, take
from tritonops._ops.replay.state import (
    FRAME,
    TRUNCATED,
    AddArguments,
    Ledger,
    NotAStackError,
    Sizes,
    sizes_of,
)
from tritonops._ops.sampling import sum_tree
from tritonops._ops.sampling.sum_tree import Writes
from tritonops._runtime.atomic import commit, uninterrupted

_NEVER = 2**62
_PART_BYTES = 2**25


def flat(args: AddArguments) -> AddArguments:
    """With a row for each place."""
    ring, stores, values, step, frames, observations, stacks = args
    values, step = [x.flatten(0, 1) for x in values], [x.flatten(0, 1) for x in step]
    return AddArguments(ring, stores, values, step, frames, observations, stacks)


def parts(args: AddArguments) -> Iterator[tuple[int, AddArguments]]:
    """Stretches of time, each with its start. Frames that overlap in memory are then written out a
    part at a time. All parts take the same memory, so if the first finds room, the others do."""
    values, step = args.values, args.step
    length = max(_PART_BYTES // max(sum(value[:1].nbytes for value in values), 1), 1)
    for start in range(0, len(step[0]), length):
        some = slice(start, start + length)
        if length < len(step[0]):
            args = args._replace(values=[x[some] for x in values], step=[x[some] for x in step])
        yield start, args


def check_stacks(
    args: AddArguments, check: Callable[[AddArguments], None] = reference.check_stacks
) -> None:
    for start, part in parts(args) if args.frames > 1 else ():
        try:
            check(flat(part))
        except NotAStackError as error:
            field, place = error.args
            time, env = divmod(place, args.step[0].shape[1])
            raise NotAStackError(field, env, start + time) from None


def in_parts(add: Callable[[AddArguments], None], args: AddArguments) -> None:
    stretches = list(parts(args))
    with uninterrupted() if len(stretches) > 1 else nullcontext():
        for _, part in stretches:
            add(flat(part))


class KeptSteps(NamedTuple):
    places: Tensor  # (envs, time): of the steps that are kept, and then 0
    counts: Tensor  # (envs, 1)

    @staticmethod
    def of(kept: Tensor, envs: int) -> "KeptSteps":
        place = torch.arange(len(kept), device=kept.device).view(-1, envs).T
        kept = kept.view(-1, envs).T
        rank = kept.cumsum(1)
        places = rank.new_zeros(envs, rank.shape[1] + 1).scatter_(1, rank * kept, place)
        return KeptSteps(places[:, 1:], rank[:, -1:])


class LedgerWrites(NamedTuple):
    """The writes of the ledger, and where the steps' fields go."""

    writes: Writes
    places: Tensor  # of the newest steps that there are rows for, and then of none
    rows: Tensor
    exists: Tensor
    frame: Tensor  # (envs, 1): the new cursor
    starts: Tensor | None = None  # as `KeptSteps.places`, with _NEVER past the last
    held: Tensor | None = None


def unlike_stored(ledger: Ledger[Tensor], sizes: Sizes, field: Shared, kept: KeptSteps) -> Tensor:
    """Whether each environment's first `obs` differs from the last `next_obs` in the store."""
    frame = ledger.cursors[FRAME]
    env = torch.arange(sizes.envs, device=frame.device)
    before = env * sizes.slots + (frame - sizes.frames).clamp(min=0) % sizes.slots
    return differs(take(field.obs, kept.places[:, 0]), take(field.store, field.slots(before)))


def _ends(cost: Tensor, frame: Tensor, sizes: Sizes) -> Tensor:
    """The FRAME after each step. Before the last two laps it is only low enough to be dropped."""
    frames, slots, length = sizes.frames, sizes.slots, cost.shape[1]
    lap_cost, shift, earlier_shift = torch.zeros_like(frame), frame, frame
    lap_end = (frame + slots - 1) // slots * slots
    for _ in range(-(-length // (slots // (frames + 1)))):  # the most laps that can begin
        passes = cost[:, -1:] + shift > lap_end
        first = torch.searchsorted(cost, lap_end - shift, side="right").clamp(max=length - 1)
        lap_cost = cost.gather(1, first).where(passes, lap_cost)
        earlier_shift = shift.where(passes, earlier_shift)
        shift = (lap_end + frames + 1 - lap_cost).where(passes, shift)
        lap_end = lap_end + slots
    return cost + shift.where(cost >= lap_cost, earlier_shift)


def enter(
    ledger: Ledger[Tensor], sizes: Sizes, step: Tensors, kept: KeptSteps, changed: Tensor | None
) -> LedgerWrites:
    """With shared observations, `changed` says where `obs` is not the `next_obs` before it."""
    cursors, rewards, flags, starts, tree = ledger
    envs, steps, frames, slots, most_dropped, levels = sizes
    before, oldest, frame, running, _ = cursors[:, :, None]
    length, count = kept.places.shape[1], kept.counts
    rank, env = (torch.arange(n, device=cursors.device) for n in (length, envs))

    def rows_from(number: Tensor, width: int) -> Tensor:
        slot = number % steps + torch.arange(width, device=number.device)
        return (slot - (slot >= steps) * steps) * envs + env[:, None]

    added = before + count
    oldest = oldest.maximum(added - steps)
    lost = (count - steps).clamp(min=0)
    newest, rows = lost + rank[:steps], rows_from(before + lost, min(length, steps))
    exists, places = newest < count, kept.places.gather(1, newest)
    flag = reference.flags_of(step)[kept.places]
    writes: Writes = []
    if len(tree):
        writes += put(tree, rows, tree[-1], exists)
    touched, start, held = rows.view(-1), None, None
    if changed is not None:
        follows = torch.cat([running != 0, flag[:, :-1] == 0], 1)
        resets = follows & changed & (rank < count)
        flag[:, :-1].masked_fill_(resets[:, 1:], TRUNCATED)
        writes += put(flags, rows_from(before - 1, 1), flags.new_full((), TRUNCATED), resets[:, :1])
        cost = ((1 + frames * (resets | ~follows)) * (rank < count)).cumsum(1)
        ends = _ends(cost, frame, sizes)
        frame, start = ends[:, -1:], (ends - frames - 1).where(rank < count, _NEVER)
        writes += put(starts, rows, start.gather(1, newest), exists)

        old_rows = rows_from(oldest, min(length * most_dropped, steps))
        old = oldest - before + torch.arange(old_rows.shape[1], device=env.device)  # as a rank
        begins = starts[old_rows].where(old < 0, start.gather(1, old.clamp(0, length - 1)))
        drops = (old < count) & (begins < frame - slots)
        oldest = oldest + drops.sum(1, keepdim=True)
        held = (rank >= oldest - before) & (rank < count)
        if len(tree):
            writes += put(tree, old_rows, tree.new_zeros(()), drops)
            touched = torch.cat([touched, old_rows.view(-1)])
    writes += put(rewards, rows, step[0].reshape(-1).float()[places], exists)
    writes += put(flags, rows, flag.gather(1, newest), exists)
    if len(tree) and len(touched) * sum_tree.FAN < levels[1]:
        writes += sum_tree.refresh(tree, levels, touched)
    elif len(tree):
        writes += sum_tree.refresh_range(tree, levels, 0, levels[1])
    running = running.where(count == 0, flag.gather(1, (count - 1).clamp(min=0)) == 0)
    moved = torch.cat([added, oldest, frame, running, (added - oldest).cumsum(0)], 1).T
    return LedgerWrites([*writes, (cursors.copy_, moved)], places, rows, exists, frame, start, held)


def _frame_writes(
    fields: list[Shared], sizes: Sizes, kept: KeptSteps, entered: LedgerWrites
) -> Writes:
    """Each slot that may have been passed takes its frame from the last step that starts by it."""
    assert entered.starts is not None
    width = min(kept.places.shape[1] * (2 * sizes.frames + 1), sizes.slots)
    number = entered.frame - width + torch.arange(width, device=entered.frame.device)
    env = torch.arange(sizes.envs, device=number.device)[:, None]
    slots = env * sizes.slots + number % sizes.slots
    last = (torch.searchsorted(entered.starts, number, side="right") - 1).clamp(min=0)
    places, frame = kept.places.gather(1, last), number - entered.starts.gather(1, last)
    writes: Writes = []
    for field in fields:
        within = frame.clamp(0, field.frames - 1)
        writes += put(field.store, slots, take(field.obs, (places, within)), frame == within)
        newest = take(field.next_obs[:, -1], places)
        writes += put(field.store, slots, newest, frame == field.frames)
    return writes


def extend_part(args: AddArguments) -> None:
    _, stores, values, step, frames, _, _ = args
    (ledger, _), shared, changed = args.ledger_and_state(), shared_fields(args), None
    sizes, (wanted, writes) = sizes_of(ledger, frames), reference.without_faults(args, shared)
    kept = KeptSteps.of(wanted, sizes.envs)
    if frames:
        changed = torch.zeros_like(kept.places, dtype=torch.bool)
        later, earlier = kept.places[:, 1:].reshape(-1), kept.places[:, :-1].reshape(-1)
        for field in shared:
            changed[:, 0] |= unlike_stored(ledger, sizes, field, kept)
            unlike = differs(take(field.obs, later), take(field.next_obs, earlier))
            changed[:, 1:] |= unlike.view_as(changed[:, 1:])
    entered = enter(ledger, sizes, step, kept, changed)
    if frames:
        writes += _frame_writes(shared, sizes, kept, entered)
    for store, value in zip(stores[len(shared) :], values[2 * len(shared) :]):
        rows = take(value, entered.places).to(store.dtype)
        writes += put(store, entered.rows, rows, entered.exists)
    commit(writes + entered.writes)
