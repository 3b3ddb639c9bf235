"""The launches that enter many steps in a replay buffer's ledger: one for each stage."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from tritonops._core.dtypes import ELEMENTS, Element
from tritonops._core.layout import Layout, dense
from tritonops._ops.copy.tiles import Constants
from tritonops._ops.indexing import ceil_div, power_of_two
from tritonops._ops.replay.add.plan import WARPS, SharedField, Step, comparison, plan_totals
from tritonops._ops.replay.extend.kernel import (
    advance_kernel,
    count_kernel,
    drop_kernel,
    place_kernel,
)
from tritonops._ops.replay.extend.links_kernel import (
    clear_kernel,
    compare_steps_kernel,
    join_kernel,
    link_kernel,
)
from tritonops._ops.replay.state import (
    KEEP,
    TOTAL,
    AddArguments,
    Ledger,
    Sizes,
    sizes_of,
    stack_fault,
)
from tritonops._ops.sampling.sum_tree_kernel import plan_refresh
from tritonops._runtime.call import Call, Pointer, pointer, raw_pointer
from tritonops._runtime.monitor import host_record

CHUNK_AREA, CHUNK_WARPS = 1024, 8  # the steps of one program, and its warps
MOST_WIDTH = 32  # environments in a chunk, whose flags then fill a sector
COMPARED_TIMES = 16  # in a tile at least: the `next_obs` before them is read a second time
MOST_PARTS = 4  # of a short frame
SECTOR_BYTES = 32
DROP_BLOCK = 512


class Numbers(NamedTuple):
    """A reward or a flag."""

    first: Pointer
    time_stride: int
    env_stride: int


class Run(NamedTuple):
    length: int  # in time
    envs: int
    chunks: int
    first_stride: int  # of a search among the times


class Comparisons(NamedTuple):
    """What comparing observations leaves for each step."""

    findings: Pointer
    links: Pointer
    cuts: Pointer  # TRUNCATED if an unflagged reset follows


class Sums(NamedTuple):
    tallies: Pointer  # of each step
    within: Pointer  # the last tally of each chunk
    before: Pointer  # the counts of all earlier chunks


class EnvironmentTotals(NamedTuple):
    """Of each environment. A step's cost and its lap's shift add up to the FRAME after it."""

    kept: Pointer  # steps
    oldest: Pointer  # before any step is dropped for its frames
    lap_cost: Pointer  # of the last lap's first step
    shift: Pointer
    earlier_shift: Pointer


@dataclass(frozen=True)
class Chunks:
    height: int  # in time
    width: int
    scan_height: int  # chunks that a program sums at once
    scan_width: int


@dataclass(frozen=True)
class ExtendJob:
    shared: bool
    reward: Element
    terminated: Element
    truncated: Element
    keep: Element | None = None


class _Stages:
    """What all the launches of one call have in common."""

    def __init__(
        self, call: Call, ledger: Ledger[Layout], step: Sequence[Layout], sizes: Sizes
    ) -> None:
        length, width = step[0].shape[0], min(power_of_two(sizes.envs), MOST_WIDTH)
        chunks = ceil_div(length, CHUNK_AREA // width)
        scan_width = width if chunks <= CHUNK_AREA // width else 1
        scan_height, stride = CHUNK_AREA // scan_width, 1
        while stride * scan_height < length:
            stride *= scan_height
        self.call, self.run = call, Run(length, sizes.envs, chunks, stride)
        self.by_chunk = chunks * ceil_div(sizes.envs, width)
        self.by_env = ceil_div(sizes.envs, scan_width)
        job = ExtendJob(sizes.frames > 0, *(ELEMENTS[numbers.dtype] for numbers in step))
        numbers = [Numbers(raw_pointer(x), *x.strides) for x in step]
        self._arguments: dict[str, Any] = {
            "ledger": Ledger(*map(raw_pointer, ledger)),
            "cursors": pointer(ledger.cursors),
            "step": Step._make([*numbers[:3], numbers[-1]]),
            "keep": numbers[-1],  # only read if there is one
            "run": self.run,
            "sizes": sizes._replace(levels=(0,)),  # each depth of tree would be a compilation
            "KEEP": job.keep,
            "PRIORITISED": ledger.tree.numel > 0,
            "JOB": job,
            "CHUNKS": Chunks(CHUNK_AREA // width, width, scan_height, scan_width),
        }

    def scratch(self, lines: int, dtype: torch.dtype = torch.int32) -> Layout:
        """With an entry for each environment in each line."""
        return self.call.allocate(dense((lines, self.run.envs), dtype, self.call.device))

    def launch(self, kernel: Any, programs: int, warps: int = CHUNK_WARPS, **own: Any) -> None:
        """The kernel takes what it names of the common arguments."""
        self.call.launch(kernel, programs, warps=warps, wide=True, **self._arguments, **own)


def _comparisons(fields: Sequence[SharedField], run: Run) -> tuple[dict[str, Any], int]:
    """The kernel's arguments for the fields, and the number of tiles."""
    compared, words, tiles = [], [], 0
    for number, field in enumerate(fields):
        sizes, how = comparison(field, run.length * run.envs, stack_fault(number), WARPS)
        columns = min(power_of_two(sizes.frame_words), how.columns // COMPARED_TIMES)
        parts, frame_bytes = 1, sizes.frame_words * how.alignment // how.factor
        if sizes.frame_words <= columns and frame_bytes > SECTOR_BYTES:  # so that more rows fit
            columns = max(columns // MOST_PARTS, SECTOR_BYTES * how.factor // how.alignment)
            parts = ceil_div(sizes.frame_words, columns)
        rows = how.columns // columns
        envs = min(power_of_two(run.envs), rows // COMPARED_TIMES)
        across = ceil_div(sizes.frame_words, columns * parts)
        count = across * ceil_div(run.envs, envs) * ceil_div(run.length, rows // envs)
        compared.append(sizes._replace(tiles_across=across, tiles=count, first_tile=tiles))
        words.append(replace(how, rows=rows, columns=columns, envs=envs, parts=parts))
        tiles += count
    return {"fields": tuple(compared), "WORDS": Constants(tuple(words))}, tiles


def _plan_findings(stages: _Stages, fields: Sequence[SharedField], state: Layout) -> Comparisons:
    run = stages.run
    zeroed, links = stages.scratch(2 * run.length), pointer(stages.scratch(run.length))
    found = Comparisons(pointer(zeroed), links, pointer(zeroed.select(0, run.length)))
    blocks = ceil_div(zeroed.numel, CHUNK_AREA)
    stages.launch(clear_kernel, blocks, words=pointer(zeroed), count=zeroed.numel, BLOCK=CHUNK_AREA)
    comparing, tiles = _comparisons(fields, run)
    comparing.update(found._asdict(), state=pointer(state), host=host_record(stages.call, state))
    edges: dict[str, Any] = {x: pointer(stages.scratch(run.chunks)) for x in ("firsts", "lasts")}
    stages.launch(compare_steps_kernel, tiles, WARPS, GAPS=False, **comparing)
    stages.launch(link_kernel, stages.by_chunk, links=links, findings=found.findings, **edges)
    stages.launch(join_kernel, stages.by_env, links=links, **edges)
    stages.launch(compare_steps_kernel, tiles, WARPS, GAPS=True, loads_first=True, **comparing)
    return found


def plan_extend(call: Call, args: AddArguments, fields: Sequence[SharedField]) -> list[Layout]:
    """As `plan_append`, for a `step` with the dims (time, envs), which `fields` have as one."""
    (ledger, state), step, frames = args.ledger_and_state(), args.step, args.frames
    sizes = sizes_of(ledger, frames)
    stages, null = _Stages(call, ledger, step, sizes), pointer(None)
    length, envs, chunks, _ = stages.run
    shared, prioritised = frames > 0, ledger.tree.numel > 0
    counted = shared or len(step) > KEEP  # or else a step's rank follows from its time
    found = _plan_findings(stages, fields, state) if shared else Comparisons(null, null, null)
    sums = Sums(null, null, null)
    if counted:
        parts = stages.scratch(length), stages.scratch(chunks), stages.scratch(chunks, torch.int64)
        sums = Sums(*map(raw_pointer, parts))
        stages.launch(count_kernel, stages.by_chunk, sums=sums, found=found)
    lines = stages.scratch(len(EnvironmentTotals._fields), torch.int64)
    outcome = EnvironmentTotals(
        *(pointer(lines.select(0, i)) for i in range(len(EnvironmentTotals._fields)))
    )
    options: dict[str, Any] = {"SHARED": shared, "COUNTED": counted, "loads_first": shared}
    stages.launch(advance_kernel, stages.by_env, outcome=outcome, sums=sums, **options)

    index = torch.int32 if envs * sizes.slots < 2**31 else torch.int64
    count, at_risk = length * envs, min(length * sizes.most_dropped, sizes.steps) * envs

    def listing(size: int) -> Layout:
        return call.allocate(dense((size,), index, call.device))

    touched = listing(count + at_risk * prioritised)  # the new steps' rows, and the dropped
    rows = touched.narrow(0, 0, count)
    targets = [listing(count), listing(count), rows] if shared else [rows] * 3
    stages.launch(
        place_kernel,
        stages.by_chunk,
        targets=tuple(map(raw_pointer, targets)),
        outcome=outcome,
        sums=sums,
        cuts=found.cuts,
        state=pointer(state),
        host=host_record(call, state),
        highest=pointer(ledger.tree.select(0, sizes.levels[-1])),
    )
    stages.launch(
        drop_kernel,
        ceil_div(at_risk, DROP_BLOCK),
        dropped=pointer(touched.select(0, count)),
        oldest=outcome.oldest,
        count=at_risk,
        BLOCK=DROP_BLOCK,
    )
    plan_totals(call, ledger.cursors.select(0, TOTAL), ledger.cursors)
    if prioritised:
        plan_refresh(call, ledger.tree, sizes.levels, touched)
    return targets
