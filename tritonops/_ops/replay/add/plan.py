"""Launch plans for a replay buffer's ledger.

A small call is one program that does all of its bookkeeping, since a launch would cost more than
the work. Its time is the number of its dependent loads, so a large call takes a launch for each
stage instead. Programs of one launch never wait for each other.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple

import torch

from tritonops._core.dtypes import ELEMENTS, Element
from tritonops._core.layout import VECTOR_BYTES, Layout, dense, gcd
from tritonops._ops.copy.tiles import Constants
from tritonops._ops.indexing import ceil_div, power_of_two
from tritonops._ops.replay.add.kernel import (
    append_kernel,
    compare_kernel,
    end_kernel,
    totals_kernel,
)
from tritonops._ops.replay.fields import REST, infinity_bits
from tritonops._ops.replay.priority_kernel import update_kernel
from tritonops._ops.replay.state import TOTAL, AddArguments, Ledger, Sizes, sizes_of, stack_fault
from tritonops._ops.sampling.sum_tree_kernel import (
    one_program_can_refresh,
    plan_refresh,
    plan_settle,
)
from tritonops._runtime.call import Call, Pointer, address, pointer, raw_pointer
from tritonops._runtime.monitor import host_record

Layouts = Sequence[Layout]

WARPS, BLOCK = 4, 128  # of a program among many
LONE_WARPS, LONE_BLOCK = 16, 512  # of a program that does a whole call's bookkeeping
FEW_ENVS = 32  # up to here it needs only WARPS
MOST_LONE_TILES = 4  # of observations that it compares
TOTALS_BLOCK = 4096


def pointers(ledger: Ledger[Layout]) -> Ledger[Pointer]:
    return Ledger(*map(raw_pointer, ledger))


class SharedField(NamedTuple):
    """A field of shared observations. All three have one dtype and dense rows."""

    obs: Layout
    next_obs: Layout
    store: Layout
    frames: int


class Compared(NamedTuple):
    """The run-time half of a field's comparison. Sizes count words."""

    obs: Pointer
    next_obs: Pointer
    store: Pointer
    obs_stride: int
    next_stride: int
    frame_words: int
    frames: int
    tiles_across: int
    tiles: int
    first_tile: int


@dataclass(frozen=True)
class Words:
    """The compile-time half: how a field is read as integers, and the shape of a tile."""

    stored: str  # the Triton type of a word
    factor: int  # divides all addresses, strides and frames, in words
    alignment: int  # the same in bytes
    infinity: int  # see `infinity_bits`
    magnitude: int  # all bits but the sign
    rows: int
    columns: int
    fault: int  # the bit for a field that does not slide; 0 to leave that unchecked
    envs: int = 1  # for many steps: the rows that have one time
    parts: int = 1  # of a frame, each of `columns`, that one program reads


def comparison(field: SharedField, rows: int, fault: int, warps: int) -> tuple[Compared, Words]:
    """How to read so many rows of a field, with a tile of one row and as yet no tiles."""
    obs, next_obs, store, frames = field
    frame = int(prod(store.shape[1:])) * store.dtype.itemsize
    strides = [x.strides[0] * store.dtype.itemsize * (rows > 1) for x in (obs, next_obs)]
    alignment = gcd(VECTOR_BYTES, frame, *strides, *(x.alignment for x in (obs, next_obs, store)))
    infinity = infinity_bits(store.dtype)
    size = store.dtype.to_real().itemsize if infinity else min(alignment, 4)
    factor, bits = alignment // size, (infinity, 2 ** (8 * size - 1) - 1)
    addresses = (address(obs), address(next_obs), address(store))
    lengths = (strides[0] // size, strides[1] // size, frame // size)
    area = 32 * warps * min(4 * factor, 16)
    words = Words(f"int{8 * size}", factor, alignment, *bits, 1, area, fault * (frames > 1))
    return Compared(*addresses, *lengths, frames, 0, 0, 0), words


def _comparisons(
    fields: Sequence[SharedField], sizes: Sizes, checks_stacks: bool, warps: int
) -> tuple[tuple[Compared, ...], Constants, int]:
    """Each field's two halves for programs of so many warps, and the number of tiles."""
    compared, words, tiles = [], [], 0
    for number, field in enumerate(fields):
        lengths, how = comparison(field, sizes.envs, stack_fault(number) * checks_stacks, warps)
        width = lengths.frame_words * field.frames
        columns = min(power_of_two(width), how.columns)
        rows, across = how.columns // columns, ceil_div(width, columns)
        count = across * ceil_div(sizes.envs, rows)
        compared.append(lengths._replace(tiles_across=across, tiles=count, first_tile=tiles))
        words.append(replace(how, rows=rows, columns=columns))
        tiles += count
    return tuple(compared), Constants(tuple(words)), tiles


class Step(NamedTuple):
    """A pointer to, or the stride of, each number that an environment reports."""

    reward: Any
    terminated: Any
    truncated: Any
    keep: Any


@dataclass(frozen=True)
class AppendJob:
    shared: bool
    prioritised: bool
    has_state: bool
    checks_stacks: bool
    alone: bool
    block: int
    tree_block: int  # 0 unless it refreshes the tree itself
    reward: Element
    terminated: Element
    truncated: Element
    keep: Element | None = None


def plan_append(call: Call, args: AddArguments, fields: Sequence[SharedField]) -> list[Layout]:
    """Returns an index of rows for each role."""
    (ledger, state), step, frames = args.ledger_and_state(), args.step, args.frames
    sizes, prioritised = sizes_of(ledger, frames), ledger.tree.numel > 0
    checks_stacks, alone = frames > 1 and state is not None, sizes.envs <= LONE_BLOCK
    lines = 3 + sizes.most_dropped * prioritised
    targets = call.allocate(dense((lines, sizes.envs), torch.int64, call.device))
    touched = targets.narrow(0, REST, lines - REST)

    compared, words, tiles = _comparisons(fields, sizes, checks_stacks, WARPS)
    wide = _comparisons(fields, sizes, checks_stacks, LONE_WARPS)
    compares = alone and tiles > 0 and wide[2] <= MOST_LONE_TILES
    few = sizes.envs <= FEW_ENVS and touched.numel <= 2 * FEW_ENVS
    warps, block = (WARPS, FEW_ENVS if alone else BLOCK)
    if alone and not (few and (tiles <= wide[2] or not compares)):
        warps, block = LONE_WARPS, LONE_BLOCK
        compared, words, tiles = wide if compares else (compared, words, tiles)
    tree_block = 16 * warps
    refreshes = alone and one_program_can_refresh(sizes.levels, touched.numel, tree_block)

    arguments: dict[str, Any]
    if not compares:
        arguments = {"fields": compared, "cursors": pointer(ledger.cursors), "sizes": sizes}
        call.launch(compare_kernel, tiles, warps=WARPS, wide=True, WORDS=words, **arguments)
    call.launch(
        append_kernel,
        ceil_div(sizes.envs, block),
        warps=warps,
        wide=True,
        targets=pointer(targets),
        ledger=pointers(ledger),
        state=pointer(state),
        host=host_record(call, state),
        step=Step(*[*map(raw_pointer, step), pointer(None)][:4]),
        strides=Step(*[*(vector.strides[0] for vector in step), 0][:4]),
        fields=compared if compares else (0,),
        sizes=sizes,
        WORDS=words if compares else None,
        JOB=AppendJob(
            frames > 0,
            prioritised,
            state is not None,
            checks_stacks,
            alone,
            block,
            tree_block * (prioritised and refreshes),
            *(ELEMENTS[vector.dtype] for vector in step),
        ),
    )
    if not alone:
        plan_totals(call, ledger.cursors.select(0, TOTAL), ledger.cursors)
    if prioritised and not refreshes:
        plan_refresh(call, ledger.tree, sizes.levels, touched)
    return [targets.select(0, role) for role in range(3)]


def plan_totals(call: Call, totals: Layout, cursors: Layout, newest: int = 0) -> None:
    call.launch(
        totals_kernel,
        1,
        warps=LONE_WARPS,
        wide=True,
        totals=pointer(totals),
        cursors=pointer(cursors),
        envs=cursors.shape[1],
        newest=newest,
        BLOCK=TOTALS_BLOCK,
    )


def plan_end(call: Call, _: None, ring: Layouts, mask: Layout | None) -> None:
    sizes = sizes_of(ledger := Ledger(*ring))
    call.launch(
        end_kernel,
        ceil_div(sizes.envs, BLOCK),
        warps=WARPS,
        wide=True,
        ledger=pointers(ledger),
        mask=raw_pointer(mask),
        stride=mask.strides[0] if mask else 0,
        envs=sizes.envs,
        steps=sizes.steps,
        MASK=ELEMENTS[mask.dtype] if mask else None,
        BLOCK=BLOCK,
    )


def plan_update(
    call: Call,
    _: None,
    ring: Layouts,
    state: Layout,
    keys: Layout,
    priorities: Layout,
    alpha: float,
) -> None:
    sizes, count = sizes_of(ledger := Ledger(*ring)), keys.shape[0]
    if count == 0:
        return
    alone = count <= LONE_BLOCK and one_program_can_refresh(sizes.levels, count, LONE_BLOCK // 2)
    rows = call.allocate(dense((count,), torch.int64, call.device))
    leaves = None if alone else call.allocate(dense((count,), torch.float64, call.device))
    call.launch(
        update_kernel,
        1 if alone else ceil_div(count, BLOCK),
        warps=LONE_WARPS if alone else WARPS,
        wide=True,
        rows=pointer(rows),
        leaves=pointer(leaves, "fp64"),
        cursors=pointer(ledger.cursors),
        tree=pointer(ledger.tree),
        state=pointer(state),
        host=host_record(call, state),
        keys=pointer(keys),
        priorities=raw_pointer(priorities),
        sizes=sizes,
        count=count,
        key_stride=keys.strides[0],
        priority_stride=priorities.strides[0],
        alpha=alpha,
        PRIORITY=ELEMENTS[priorities.dtype],
        BLOCK=LONE_BLOCK if alone else BLOCK,
        ALONE=alone,
    )
    if leaves:
        plan_settle(call, ledger.tree, rows, leaves)
        plan_refresh(call, ledger.tree, sizes.levels, rows)
