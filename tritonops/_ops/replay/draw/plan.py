"""Launch plans for drawing steps."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from tritonops._core.dtypes import ELEMENTS
from tritonops._core.layout import Layout, dense
from tritonops._ops.copy.plan import plan_moves
from tritonops._ops.copy.tiles import Move
from tritonops._ops.indexing import ceil_div, power_of_two
from tritonops._ops.replay.add.plan import LONE_BLOCK, LONE_WARPS, WARPS, plan_totals, pointers
from tritonops._ops.replay.draw.kernel import draw_kernel, weight_kernel
from tritonops._ops.replay.draw.runs_kernel import hide_kernel
from tritonops._ops.replay.state import (
    TOTAL,
    DrawArguments,
    Draws,
    Ledger,
    Sizes,
    sizes_of,
    upper_levels,
)
from tritonops._ops.sampling.sum_tree_kernel import plan_refresh
from tritonops._runtime.call import Call, pointer, raw_pointer
from tritonops._runtime.monitor import host_record

DRAW_BLOCK = 32  # small, so that a batch spreads its chains of dependent loads over many programs
WINDOW_WARPS = 8
WINDOW_COLUMNS, LONG_WINDOW_COLUMNS = 16, 256
STEPS_AT_ONCE = 4  # of an n-step transition


@dataclass(frozen=True)
class DrawJob:
    shared: bool
    prioritised: bool
    windows: bool
    across: bool
    keyed: bool
    block: int
    columns: int  # steps of a window or of a transition that are loaded together


def _plan_old_sums(call: Call, ledger: Ledger[Layout], sizes: Sizes, newest: int) -> Layout | None:
    """The tree's upper levels, as they would be without so many steps of each environment."""
    levels = upper_levels(sizes.levels)
    if len(levels) == 1:
        return None
    sums = call.allocate(dense((levels[-1],), torch.float64, call.device))
    families = call.allocate(dense((newest * sizes.envs,), torch.int64, call.device))
    plan_moves(call, [Move(sums, ledger.tree.narrow(0, sizes.levels[1], levels[-1]))])
    call.launch(
        hide_kernel,
        ceil_div(families.numel, DRAW_BLOCK),
        warps=WINDOW_WARPS,
        wide=True,
        sums=pointer(sums),
        families=pointer(families),
        ledger=pointers(ledger),
        sizes=sizes,
        newest=newest,
        BLOCK=DRAW_BLOCK,
    )
    plan_refresh(call, sums, levels, families)
    return sums


def plan_draw(call: Call, outs: Sequence[Layout], args: DrawArguments) -> None:
    """One launch that draws, and with priorities one that scales weights. `valid` may be absent."""
    out, ledger, state = Draws(*outs), Ledger(*args.ring), args.state
    frames, count, reach, windows, gamma, beta_tensor, beta, across, keys, settings = args.request
    sizes, prioritised = sizes_of(ledger, frames), ledger.tree.numel > 0 and (windows or not keys)
    totals, sums = ledger.cursors.select(0, TOTAL), None
    if across and prioritised:
        sums = _plan_old_sums(call, ledger, sizes, reach - 1)
    elif across:
        totals = call.allocate(totals)
        plan_totals(call, totals, ledger.cursors, reach - 1)
    block, columns = DRAW_BLOCK, WINDOW_COLUMNS if windows else STEPS_AT_ONCE
    if windows and reach > 4 * WINDOW_COLUMNS:
        block, columns = 2, LONG_WINDOW_COLUMNS
    elif prioritised and not windows:  # each draw holds a node's children in registers
        block //= 2
    programs, chances = ceil_div(count, block), None
    if prioritised:
        chances = call.allocate(dense((count + programs,), torch.float64, call.device))
    call.launch(
        draw_kernel,
        programs,
        warps=WINDOW_WARPS if windows else WARPS if prioritised else 1,
        wide=True,
        loads_first=prioritised,  # or ptxas spills to save registers
        out=Draws(*map(raw_pointer, out)),
        chances=pointer(chances, "fp64"),
        ledger=pointers(ledger),
        state=pointer(state),
        host=host_record(call, state),
        sizes=sizes,
        keys=pointer(keys, "int64"),
        key_stride=keys.strides[0] if keys else 0,
        totals=pointer(totals),
        sums=pointer(sums, "fp64"),
        sum_levels=upper_levels(sizes.levels) if sums else (0,),
        first_jump=power_of_two(sizes.envs) // 2,
        count=count,
        reach=reach,
        gamma=gamma,
        settings=pointer(settings, "fp64"),
        settings_count=settings.numel if settings else 0,
        JOB=DrawJob(frames > 0, prioritised, windows, across, bool(keys), block, columns),
    )
    if prioritised:
        length = reach if windows else 1
        call.launch(
            weight_kernel,
            # Each program reads all minima, so their number must not grow without end.
            min(ceil_div(count * length, LONE_BLOCK), 4 * call.hardware.multiprocessors),
            warps=LONE_WARPS,
            wide=True,
            weights=pointer(out.weight),
            chances=pointer(chances),
            keys=pointer(out.key),
            beta_tensor=raw_pointer(beta_tensor),
            beta=beta,
            count=count,
            length=length,
            minima=programs,
            BETA=ELEMENTS[beta_tensor.dtype] if beta_tensor else None,
            BLOCK=LONE_BLOCK,
        )
